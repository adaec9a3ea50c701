//! The subjects and headers that callers and workers agree on.

pub const QUEUE_GROUP: &str = "whisperq";

pub const ACCEPT: &str = "Accept";
pub const CONTENT_TYPE: &str = "Content-Type";
pub const OPTIONS: &str = "Whisperq-Options";
pub const ERROR: &str = "Nats-Service-Error";
pub const ERROR_CODE: &str = "Nats-Service-Error-Code";

pub fn transcribe(prefix: &str) -> String {
    format!("{prefix}.transcribe")
}

/// Whether `text` is safe as one token of a subject and as a stream, bucket or key name.
pub fn is_token(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
    (1..=128).contains(&text.len()) && text.bytes().all(allowed)
}
