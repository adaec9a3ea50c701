//! The caller's side.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use async_nats::{HeaderMap, Request, RequestErrorKind};
use bytes::Bytes;

use crate::nats::Connection;
use crate::protocol::{Answer, Reply, names};
use crate::settings::Settings;

pub type Fields = serde_json::Map<String, serde_json::Value>;

pub struct Client {
    connection: Connection,
    subject: String,
    patience: Duration,
    longest: Duration,
}

impl Client {
    pub async fn connect(settings: &Settings) -> Result<Self> {
        Ok(Self {
            connection: Connection::for_caller(&settings.nats).await?,
            subject: names::transcribe(&settings.nats.prefix),
            patience: settings.limits.request_timeout,
            longest: settings.limits.max_audio,
        })
    }

    /// Retries `busy` for as long as a request may take.
    pub async fn transcribe(&self, file: Bytes, fields: &Fields) -> Result<Reply> {
        let began = Instant::now();
        let mut headers = HeaderMap::new();
        headers.insert(names::OPTIONS, serde_json::to_string(fields)?);
        // No codec for speech goes below about 500 bytes a second.
        let timeout = 2 * self.patience + Duration::from_secs(file.len() as u64 / 500).min(self.longest);
        loop {
            let request =
                Request::new().headers(headers.clone()).payload(file.clone()).timeout(Some(timeout));
            let message = match self.connection.client.send_request(self.subject.clone(), request).await {
                Ok(message) => message,
                Err(error) => match error.kind() {
                    RequestErrorKind::NoResponders => {
                        bail!("no worker is listening on {}; start one with `whisperq serve`", self.subject)
                    }
                    RequestErrorKind::MaxPayloadExceeded => {
                        bail!("the file is larger than the server's max_payload")
                    }
                    _ => return Err(error.into()),
                },
            };
            match rmp_serde::from_slice(&message.payload)? {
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
