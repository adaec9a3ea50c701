//! Request-reply, and the message that jobs share with it.

use std::time::Duration;

use async_nats::{HeaderMap, HeaderName, HeaderValue, RequestErrorKind};
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::Instant;
use whisperq_protocol::wire::{self, Audio, Input};

use super::{Client, Error, Options, invalid, unavailable};
use crate::nats::headers_size;
use whisperq_protocol::{
    self as protocol, Answer, Encoding, ErrorCode, Pointer, Progress, Reply, names, quoted,
};

/// Left free in a message for the length of the audio.
const FRAMING: usize = 8;

pub(super) struct Prepared {
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The worker deletes it after a success.
    object: Option<String>,
}

impl Client {
    /// Transcribes a file, which goes through the Object Store if it does not fit a message.
    /// `busy` is retried, with jitter.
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
        let inbox = self.nats.new_inbox();
        let prepared = self.prepare(file, options, Some(&inbox)).await?;
        let began = Instant::now();
        loop {
            let outcome = self.request(&prepared, options, &inbox, &mut on_progress).await;
            match &outcome {
                Ok(_) => return outcome,
                Err(Error::Refused(protocol::Error { retry_after_ms: Some(ms), .. }))
                    if began.elapsed() < self.retry_for =>
                {
                    tokio::time::sleep(Duration::from_millis(*ms).mul_f64(1.0 + fastrand::f64() / 2.0)).await
                }
                Err(_) => {
                    self.discard(&prepared).await;
                    return outcome;
                }
            }
        }
    }

    pub(super) async fn prepare(
        &self,
        mut file: impl AsyncRead + Unpin,
        options: &Options,
        progress_to: Option<&str>,
    ) -> Result<Prepared, Error> {
        self.check_connection()?;
        let mut headers = HeaderMap::new();
        let given = options.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        for (name, value) in given.chain(progress_to.map(|subject| (names::PROGRESS_TO, subject))) {
            let header = name.parse::<HeaderName>().ok().zip(value.parse::<HeaderValue>().ok());
            let (name, value) =
                header.ok_or_else(|| invalid(format!("the header {} cannot be sent", quoted(name))))?;
            headers.insert(name, value);
        }
        let encode = |audio: Audio| {
            let mut request = wire::Request { input: Input::Audio { audio }, options: options.clone() };
            request.options.accept_object = Some(true);
            Bytes::from(Encoding::MessagePack.encode(&request))
        };
        let others = encode(Audio::File(Bytes::new())).len() + headers_size(&headers) + FRAMING;
        let room = self.nats.max_payload().checked_sub(others + 128).map(|room| room + 128);
        let room = room.ok_or_else(|| protocol::Error::too_large("the options do not fit a message"))?;

        let mut start = Vec::new();
        (&mut file).take(room as u64 + 1).read_to_end(&mut start).await?;
        if start.len() <= room {
            return Ok(Prepared { headers, body: encode(Audio::File(start.into())), object: None });
        }
        let object = match self.objects.put_audio(&mut start.as_slice().chain(file)).await {
            Ok(object) => object,
            Err(error) if error.code == ErrorCode::BadRequest => {
                let message =
                    format!("the file is larger than the server's max_payload, and {}", error.message);
                return Err(protocol::Error::too_large(message).into());
            }
            // Workers create the store.
            Err(_) if self.workers().await?.is_empty() => return Err(self.no_worker()),
            Err(error) => return Err(error.into()),
        };
        let body = encode(Audio::Object { object: object.clone(), delete_after: Some(true) });
        Ok(Prepared { headers, body, object: Some(object) })
    }

    /// If this fails, the object expires.
    pub(super) async fn discard(&self, prepared: &Prepared) {
        if let Some(object) = &prepared.object {
            let _ = self.objects.delete_audio(object).await;
        }
    }

    /// A worker that dies says nothing, so the wait ends soon after the request's deadline. That
    /// depends on the audio's length, which the first news of progress gives.
    async fn request(
        &self,
        prepared: &Prepared,
        options: &Options,
        inbox: &str,
        on_progress: &mut impl FnMut(Progress),
    ) -> Result<Reply, Error> {
        let (client, settings, sent) = (&self.nats, &self.settings, Instant::now());
        let deadline = |audio: Duration| {
            let allowed = options.timeout().map(|timeout| timeout.min(Duration::from_secs(1 << 30)));
            sent + allowed.unwrap_or(settings.request_timeout + audio) + settings.request_timeout
        };
        let mut news = client.subscribe(inbox.to_owned()).await.map_err(unavailable)?;
        let request =
            async_nats::Request::new().headers(prepared.headers.clone()).payload(prepared.body.clone());
        let mut reply = std::pin::pin!(
            client.send_request(names::transcribe(&settings.nats.prefix), request.timeout(None))
        );
        // Until then it may be waiting for its turn to be fetched or converted.
        let mut until = deadline(settings.ffmpeg_timeout * if prepared.object.is_some() { 6 } else { 1 });
        let reply = loop {
            tokio::select! {
                biased;
                Some(message) = news.next() => if let Ok(progress) = rmp_serde::from_slice::<Progress>(&message.payload) {
                    // Channels that are split each count.
                    let streams = if options.splits() { 8.0 } else { 1.0 };
                    let audio = progress.duration.map(|seconds| (seconds * streams).min(1e9));
                    until = deadline(audio.and_then(|audio| Duration::try_from_secs_f64(audio).ok()).unwrap_or(settings.max_audio));
                    on_progress(progress);
                },
                reply = &mut reply => break reply,
                () = tokio::time::sleep_until(until) => {
                    return Err(unavailable("the worker did not answer in time and may have died; send it again, or as a job"));
                }
            }
        };
        match reply {
            Ok(message) => self.read_answer(&message.payload).await,
            Err(error) if error.kind() == RequestErrorKind::NoResponders => Err(self.no_worker()),
            Err(error) => Err(unavailable(error)),
        }
    }

    pub(super) async fn read_answer(&self, body: &[u8]) -> Result<Reply, Error> {
        let answer = match rmp_serde::from_slice(body) {
            Ok(Pointer { object, .. }) => rmp_serde::from_slice(&self.objects.get_reply(&object).await?),
            Err(_) => rmp_serde::from_slice(body),
        };
        match answer {
            Ok(Answer::Reply(reply)) => Ok(*reply),
            Ok(Answer::Failure(failure)) => Err(failure.error.into()),
            Ok(Answer::Results(_)) => {
                Err(invalid("the answer is to a request with `items`, which this client does not read"))
            }
            Err(_) => Err(unavailable("what answered is not a whisperq worker")),
        }
    }
}
