//! The caller's side.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use async_nats::{HeaderMap, Request, RequestErrorKind};
use bytes::Bytes;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::nats::{Connection, ObjectStores};
use crate::protocol::{Answer, Encoding, Pointer, Reply, names};
use crate::settings::Settings;

pub type Fields = serde_json::Map<String, serde_json::Value>;

/// Left free in a message for the header's name and framing.
const FRAMING: usize = 64;
/// No codec for speech needs fewer bytes a second.
const LEAST_BYTE_RATE: u64 = 500;

pub struct Client {
    connection: Connection,
    objects: ObjectStores,
    subject: String,
    patience: Duration,
    longest: Duration,
}

impl Client {
    pub async fn connect(settings: &Settings) -> Result<Self> {
        let connection = Connection::for_caller(&settings.nats).await?;
        Ok(Self {
            objects: ObjectStores::new(&connection, settings),
            subject: names::transcribe(&settings.nats.prefix),
            patience: settings.limits.request_timeout,
            longest: settings.limits.max_audio,
            connection,
        })
    }

    pub async fn transcribe_file(&self, path: &Path, fields: &Fields) -> Result<Reply> {
        self.transcribe(tokio::fs::File::open(path).await?, fields).await
    }

    /// A file that does not fit a message is streamed into the object store.
    pub async fn transcribe(&self, mut file: impl AsyncRead + Unpin, fields: &Fields) -> Result<Reply> {
        let mut fields = fields.clone();
        fields.insert("accept_object".into(), true.into());
        let options = serde_json::to_string(&fields)?;
        let room = self.connection.client.max_payload().saturating_sub(options.len() + FRAMING);
        let mut start = Vec::new();
        (&mut file).take(room as u64 + 1).read_to_end(&mut start).await?;
        if start.is_empty() {
            bail!("the file is empty");
        }
        if start.len() <= room {
            let mut headers = HeaderMap::new();
            headers.insert(names::OPTIONS, options);
            let longest = Duration::from_secs(start.len() as u64 / LEAST_BYTE_RATE);
            return self.request(headers, start.into(), longest).await;
        }
        let object = self.objects.put_audio(&mut start.as_slice().chain(file)).await;
        let object = object
            .context("the file is larger than the server's max_payload, and cannot be sent as an object")?;
        fields.insert("audio".into(), json!({"object": object}));
        let reply =
            self.request(HeaderMap::new(), Encoding::MessagePack.encode(&fields).into(), self.longest).await;
        // If this fails, the object expires.
        let _ = self.objects.delete_audio(&object).await;
        reply
    }

    /// Retries `busy` for as long as the request may take.
    async fn request(&self, headers: HeaderMap, body: Bytes, audio_at_most: Duration) -> Result<Reply> {
        let (began, timeout) = (Instant::now(), 2 * self.patience + audio_at_most.min(self.longest));
        loop {
            let request =
                Request::new().headers(headers.clone()).payload(body.clone()).timeout(Some(timeout));
            let mut answer = match self.connection.client.send_request(self.subject.clone(), request).await {
                Ok(message) => message.payload,
                Err(error) if error.kind() == RequestErrorKind::NoResponders => {
                    bail!("no worker is listening on {}; start one with `whisperq serve`", self.subject)
                }
                Err(error) => return Err(error.into()),
            };
            if let Ok(Pointer { object, .. }) = rmp_serde::from_slice(&answer) {
                answer = self.objects.get_reply(&object).await?.into();
            }
            match rmp_serde::from_slice(&answer)? {
                Answer::Reply(reply) => return Ok(*reply),
                Answer::Failure(failure) => match failure.error.retry_after_ms {
                    Some(ms) if began.elapsed() < timeout => {
                        tokio::time::sleep(Duration::from_millis(ms).mul_f64(1.0 + fastrand::f64() / 2.0))
                            .await
                    }
                    _ => return Err(failure.error.into()),
                },
                Answer::Results(_) => bail!("the worker answered one file with a list"),
            }
        }
    }
}
