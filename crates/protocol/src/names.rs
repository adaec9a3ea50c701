//! The subjects and headers that callers and workers agree on.

pub const QUEUE_GROUP: &str = "whisperq";

pub const SERVICE: &str = "whisperq";
pub const CONSUMER: &str = "workers";

/// The `model` that OpenAI's clients send. It leaves the choice to the pool.
pub const ANY_MODEL: &str = "whisper-1";

pub const ACCEPT: &str = "Accept";
pub const CONTENT_TYPE: &str = "Content-Type";
pub const OPTIONS: &str = "Whisperq-Options";
pub const REPLY_TO: &str = "Whisperq-Reply-To";
pub const PROGRESS_TO: &str = "Whisperq-Progress-To";
pub const CANCEL_TOKEN: &str = "Whisperq-Cancel-Token";
pub const HEARTBEAT: &str = "Whisperq-Heartbeat";
pub const KEEP_ALIVE: &str = "Whisperq-Keep-Alive";
pub const EXPEDITE: &str = "Whisperq-Expedite";
pub const VERSION: &str = "Whisperq-Version";
pub const ERROR: &str = "Nats-Service-Error";
pub const ERROR_CODE: &str = "Nats-Service-Error-Code";

pub fn transcribe(prefix: &str) -> String {
    format!("{prefix}.transcribe")
}

/// The start of a job's subject. Its id follows.
pub fn jobs(prefix: &str) -> String {
    format!("{prefix}.jobs.")
}

/// The start of a status request's subject. The job's id follows.
pub fn status(prefix: &str) -> String {
    format!("{prefix}.status.")
}

/// Streams are opened here, and each then gets a subject under it.
pub fn live(prefix: &str) -> String {
    format!("{prefix}.live")
}

/// The start of a cancellation's subject. An id or a token follows.
pub fn cancel(prefix: &str) -> String {
    format!("{prefix}.cancel.")
}

pub fn internal(prefix: &str, rest: &str) -> String {
    format!("{prefix}.internal.v1.{rest}")
}

pub fn jobs_stream(prefix: &str) -> String {
    format!("{prefix}-jobs")
}

pub fn results_bucket(prefix: &str) -> String {
    format!("{prefix}-results")
}

pub fn attempts_bucket(prefix: &str) -> String {
    format!("{prefix}-attempts")
}

/// What gateways know of the jobs that came over HTTP.
pub fn gateway_bucket(prefix: &str) -> String {
    format!("{prefix}-gateway")
}

pub fn usage_bucket(prefix: &str) -> String {
    format!("{prefix}-usage")
}

pub fn audio_bucket(prefix: &str) -> String {
    format!("{prefix}-audio")
}

pub fn replies_bucket(prefix: &str) -> String {
    format!("{prefix}-replies")
}

/// A name for a request, a job or an object that was given none.
pub fn new_id() -> String {
    uuid::Uuid::new_v4().to_string()
}

/// A job's key in the buckets.
pub fn job_key(id: &str) -> String {
    use sha2::{Digest, Sha256};
    if is_token(id) { id.to_owned() } else { format!("sha256={:x}", Sha256::digest(id)) }
}

/// Whether `subject` can be published to, and has no wildcards.
pub fn is_literal(subject: &str) -> bool {
    let is_plain = |token: &str| {
        !matches!(token, "" | "*" | ">")
            && !token.contains(|letter: char| letter.is_whitespace() || letter.is_control())
    };
    subject.len() <= 1024 && subject.split('.').all(is_plain)
}

/// Whether `text` is safe as one token of a subject and as a stream, bucket or key name.
pub fn is_token(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
    (1..=128).contains(&text.len()) && text.bytes().all(allowed)
}
