//! Request-reply, and the message that jobs share with it.

use std::time::Duration;

use async_nats::{HeaderMap, HeaderName, HeaderValue, RequestErrorKind};
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::Instant;
use whisperq_protocol::wire::{self, Audio, Input};

use super::{Client, Error, Options, no_worker};
use crate::nats::{connections_made, headers_size, is_up};
use crate::objects::{Fault, Upload};
use whisperq_protocol::{
    self as protocol, Answer, Encoding, Heartbeat, Pointer, Progress, Reply, names, quoted,
};

/// Left free in a message for the length of the audio.
const FRAMING: usize = 8;
/// A message must have room for the name of an object in place of the audio.
const MIN_AUDIO_ROOM: usize = 128;
/// After a break in its connection, a service waits this long to hear from the worker.
const RECONNECT_GRACE: Duration = Duration::from_secs(3);

pub(super) struct Prepared {
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The uploaded audio, which the worker deletes after a success.
    pub objects: Vec<Upload>,
}

/// Cancels a request or stream that a worker may be running, unless it is disarmed first.
pub(super) struct CancelOnDrop {
    client: Client,
    token: Option<String>,
}

impl CancelOnDrop {
    pub fn new(client: &Client, token: &str) -> Self {
        Self { client: client.clone(), token: Some(token.to_owned()) }
    }

    pub fn disarm(&mut self) {
        self.token = None;
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        let Some(token) = &self.token else { return };
        let nats = self.client.nats.clone();
        let subject = names::cancel(&self.client.settings.nats.prefix) + token;
        let request = async_nats::Request::new().inbox(nats.new_inbox()).payload(Bytes::new());
        self.client.cleanup.spawn(async move { drop(nats.send_request(subject, request).await) });
    }
}

impl Client {
    /// Transcribes a file, which goes through the Object Store if it does not fit a message.
    /// `busy` is retried, with jitter. Dropping the future cancels the request and removes its upload.
    pub async fn transcribe(&self, file: impl AsyncRead + Unpin, options: &Options) -> Result<Reply, Error> {
        self.transcribe_with_progress(file, options, drop).await
    }

    /// Like [`transcribe`](Self::transcribe), and passes on the chunks as they finish.
    pub async fn transcribe_with_progress(
        &self,
        file: impl AsyncRead + Unpin,
        options: &Options,
        mut on_progress: impl FnMut(Progress),
    ) -> Result<Reply, Error> {
        // Ids need not be unique, and a job may have the same, so the request is cancelled by a token.
        let token = names::new_id();
        let inbox = self.nats.new_inbox();
        let mut headers = vec![
            (names::PROGRESS_TO, inbox.as_str()),
            (names::CANCEL_TOKEN, &token),
            (names::HEARTBEAT, "true"),
        ];
        headers.extend(self.keeps_alive.then_some((names::KEEP_ALIVE, "true")));
        let prepared = self.prepare(file, options, &headers).await?;
        let began = std::time::Instant::now();
        let outcome = loop {
            let mut guard = CancelOnDrop::new(self, &token);
            let outcome = match self.request(&prepared, options, &inbox, &mut on_progress).await {
                Ok(answer) => {
                    guard.disarm();
                    self.read_answer(&answer).await
                }
                Err(error) => Err(error),
            };
            match outcome.as_ref().err().and_then(|error| error.busy_pause(began, self.retry_for)) {
                Some(pause) => tokio::time::sleep(pause).await,
                None => break outcome,
            }
        };
        for object in prepared.objects {
            if outcome.is_ok() {
                object.keep();
            } else if is_up(&self.nats) {
                object.discard().await;
            }
        }
        outcome
    }

    pub(super) async fn prepare(
        &self,
        mut file: impl AsyncRead + Unpin,
        options: &Options,
        own_headers: &[(&str, &str)],
    ) -> Result<Prepared, Error> {
        self.check_connection()?;
        let headers = headers(options, own_headers)?;
        let mut options = options.clone();
        let mut objects = self.upload_references(&mut options).await?;
        let encode = |audio: Audio| {
            let mut request = wire::Request { input: Input::Audio { audio }, options: options.clone() };
            request.options.accept_object = Some(true);
            Bytes::from(Encoding::MessagePack.encode(&request))
        };
        let others = encode(Audio::File(Bytes::new())).len() + headers_size(&headers) + FRAMING;
        let max_message = self.jetstream.max_message();
        let room = max_message.saturating_sub(others);
        if room < MIN_AUDIO_ROOM {
            let message =
                format!("the options take {others} bytes and the server's max_payload leaves {max_message}");
            return Err(protocol::Error::too_large(message).into());
        }

        let mut start = Vec::new();
        (&mut file).take(room as u64 + 1).read_to_end(&mut start).await?;
        if start.len() <= room {
            return Ok(Prepared { headers, body: encode(Audio::File(start.into())), objects });
        }
        let object = self.upload(start.as_slice().chain(file), "the file").await?;
        let body = encode(Audio::Object { object: object.name.clone(), delete_after: Some(true) });
        objects.push(object);
        Ok(Prepared { headers, body, objects })
    }

    /// `what` names the audio in an error.
    pub(super) async fn upload(&self, audio: impl AsyncRead + Unpin, what: &str) -> Result<Upload, Error> {
        match self.objects.audio.upload(audio).await {
            Ok(object) => Ok(object),
            Err(fault @ Fault::NoJetStream) => {
                let error = protocol::Error::from(fault);
                let message =
                    format!("{what} is larger than the server's max_payload, and {}", error.message);
                Err(protocol::Error::too_large(message).into())
            }
            // Workers create the store.
            Err(Fault::Unreachable(_)) if self.workers().await?.is_empty() => {
                Err(no_worker(&self.transcribe_subject()))
            }
            Err(fault) => Err(fault.into()),
        }
    }

    /// A worker that dies says nothing, so the wait ends soon after the request's deadline. That
    /// depends on the audio's length, which the first report of progress gives. It ends sooner if
    /// heartbeats stop, and with `keep_alive` only then.
    async fn request(
        &self,
        prepared: &Prepared,
        options: &Options,
        inbox: &str,
        on_progress: &mut impl FnMut(Progress),
    ) -> Result<Bytes, Error> {
        let limits = &self.settings.limits;
        let sent = Instant::now();
        let deadline = |audio: Duration| {
            let allowed = options.timeout().map(|timeout| timeout.min(Duration::from_secs(1 << 30)));
            sent + allowed.unwrap_or(limits.request_timeout + audio) + limits.request_timeout
        };
        let mut updates = self.nats.subscribe(inbox.to_owned()).await.map_err(Error::unavailable)?;
        let request =
            async_nats::Request::new().headers(prepared.headers.clone()).payload(prepared.body.clone());
        let mut reply =
            std::pin::pin!(self.nats.send_request(self.transcribe_subject(), request.timeout(None)));
        // Until the first report, the audio may be waiting for its turn to be fetched or converted.
        let mut until = deadline(limits.ffmpeg_timeout * if prepared.objects.is_empty() { 1 } else { 6 });
        let mut next_heartbeat: Option<Instant> = None;
        let reply = loop {
            let give_up =
                next_heartbeat.map_or(until, |next| if self.keeps_alive { next } else { next.min(until) });
            tokio::select! {
                biased;
                Some(message) = updates.next() => if let Ok(progress) = rmp_serde::from_slice::<Progress>(&message.payload) {
                    // Channels that are split each count.
                    let streams = if options.splits() { 8.0 } else { 1.0 };
                    let audio = progress.duration.map(|seconds| (seconds * streams).min(1e9));
                    until = deadline(audio.and_then(|audio| Duration::try_from_secs_f64(audio).ok()).unwrap_or(limits.max_audio));
                    on_progress(progress);
                } else if let Ok(Heartbeat { timeout_ms }) = rmp_serde::from_slice(&message.payload) {
                    next_heartbeat = Some(Instant::now() + Duration::from_millis(timeout_ms.min(1 << 40)));
                },
                reply = &mut reply => break reply,
                () = self.broken(), if self.is_service => {
                    return Err(Error::unavailable("the connection to the NATS server broke; send the request again"));
                }
                () = tokio::time::sleep_until(give_up) => {
                    return Err(Error::unavailable("the worker did not answer in time and may have died; send it again, or as a job"));
                }
            }
        };
        match reply {
            Ok(message) => Ok(message.payload),
            Err(error) if error.kind() == RequestErrorKind::NoResponders => {
                Err(no_worker(&self.transcribe_subject()))
            }
            Err(error) => Err(Error::unavailable(error)),
        }
    }

    /// Returns some time after the connection has broken, even if it is back: the reply may have been lost.
    async fn broken(&self) {
        let connections = connections_made(&self.nats);
        while is_up(&self.nats) && connections_made(&self.nats) == connections {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        tokio::time::sleep(RECONNECT_GRACE).await;
    }

    pub(super) async fn read_answer(&self, body: &[u8]) -> Result<Reply, Error> {
        let answer = match rmp_serde::from_slice(body) {
            Ok(Pointer { object, .. }) => rmp_serde::from_slice(&self.objects.replies.read(&object).await?),
            Err(_) => rmp_serde::from_slice(body),
        };
        match answer {
            Ok(Answer::Reply(reply)) => Ok(*reply),
            Ok(Answer::Failure(failure)) => Err(failure.error.into()),
            Ok(Answer::Results(_)) => Err(Error::invalid(
                "the answer is to a request with `items`, which this client does not read",
            )),
            Err(_) => Err(Error::unavailable("what answered is not a whisperq worker")),
        }
    }
}

pub(super) fn headers(options: &Options, own_headers: &[(&str, &str)]) -> Result<HeaderMap, Error> {
    let mut headers = HeaderMap::new();
    let given = options.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    for (name, value) in given.chain(own_headers.iter().copied()) {
        let header = name.parse::<HeaderName>().ok().zip(value.parse::<HeaderValue>().ok());
        let (name, value) =
            header.ok_or_else(|| Error::invalid(format!("the header {} cannot be sent", quoted(name))))?;
        headers.insert(name, value);
    }
    Ok(headers)
}
