//! Calls a pool of whisperq workers. It needs a Tokio runtime.
//!
//! ```no_run
//! use whisperq_client::{Client, Options};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::connect("nats://127.0.0.1:4222").await?;
//! let mut options = Options::default();
//! options.language = Some("en".into());
//! let file = tokio::fs::File::open("meeting.mp3").await?;
//! println!("{}", client.transcribe(file, &options).await?.text);
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

mod jobs;
#[doc(hidden)]
pub mod nats;
#[doc(hidden)]
pub mod objects;
mod request;
#[doc(hidden)]
pub mod settings;
mod workers;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use whisperq_protocol::{self as protocol, Options};

pub use jobs::Job;
use objects::ObjectStores;
use settings::{Reader, Settings};
#[doc(hidden)]
pub use workers::WorkerStatus;

/// A connection to a pool. Clones share it.
#[derive(Clone)]
pub struct Client {
    nats: async_nats::Client,
    objects: Arc<ObjectStores>,
    settings: Arc<Settings>,
    retry_for: Duration,
}

/// Why a call gave no transcript.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The pool answered with an error.
    #[error(transparent)]
    Refused(#[from] protocol::Error),
    /// The server cannot be reached, no worker is there, or none answered.
    #[error("{0}")]
    Unavailable(String),
    /// The settings or the options are wrong.
    #[error("{0}")]
    Invalid(String),
    /// The audio could not be read.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl Client {
    /// Connects to the pool `whisperq`. The URL may carry a token, or a user and password.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Self::with_reader(Reader::new(None, [], &[("nats.url".into(), url.into())])).await
    }

    /// Connects as the `whisperq` command would, by a TOML file and the `WHISPERQ_*` variables. They
    /// can give another prefix, credentials and TLS.
    pub async fn from_settings(file: Option<&Path>) -> Result<Self, Error> {
        Self::with_reader(Reader::new(file, settings::environment(), &[])).await
    }

    async fn with_reader(reader: anyhow::Result<Reader>) -> Result<Self, Error> {
        let settings = reader.and_then(|mut reader| Settings::read(&mut reader));
        Self::with_settings(&settings.map_err(invalid)?, false).await
    }

    /// Sets for how long `busy` is retried. The default is ten minutes.
    #[must_use]
    pub fn retry_busy_for(self, patience: Duration) -> Self {
        Self { retry_for: patience, ..self }
    }

    /// If `patient`, the server may come later.
    #[doc(hidden)]
    pub async fn with_settings(settings: &Settings, patient: bool) -> Result<Self, Error> {
        let options = nats::connect_options(&settings.nats).map_err(unavailable)?.name("whisperq client");
        let options = if patient { options.retry_on_initial_connect() } else { options };
        let nats = options.connect(nats::servers(&settings.nats).map_err(unavailable)?).await.map_err(|error| {
            unavailable(format!(
                "cannot connect to the NATS server at {} ({error}); start one with `nats-server -js`, or check --nats-url",
                nats::addresses(&settings.nats)
            ))
        })?;
        Ok(Self {
            objects: ObjectStores::new(nats.clone(), settings).into(),
            settings: settings.clone().into(),
            retry_for: Duration::from_secs(600),
            nats,
        })
    }

    /// The NATS client would hold a message until the server is back.
    #[doc(hidden)]
    pub fn check_connection(&self) -> Result<(), Error> {
        nats::is_up(&self.nats).then_some(()).ok_or_else(|| unavailable("the NATS server cannot be reached"))
    }

    fn no_worker(&self) -> Error {
        let subject = protocol::names::transcribe(&self.settings.nats.prefix);
        unavailable(format!(
            "no worker is listening on {subject}; start one with `whisperq serve`, and wait for it to be ready"
        ))
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_struct("Client").field("prefix", &self.settings.nats.prefix).finish_non_exhaustive()
    }
}

fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("{cause:#}"))
}

fn unavailable(cause: impl std::fmt::Display) -> Error {
    Error::Unavailable(format!("{cause:#}"))
}
