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
mod live;
#[doc(hidden)]
pub mod nats;
#[doc(hidden)]
pub mod objects;
mod references;
mod request;
mod service;
#[doc(hidden)]
pub mod settings;
mod workers;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_nats::ConnectErrorKind;
use tokio::sync::broadcast;
pub use whisperq_api::{Error, LiveAudio, LiveEvents, LiveOptions};
pub use whisperq_protocol::{self as protocol, Options};
use whisperq_settings::{Layers, environment};

pub use jobs::Job;
#[doc(hidden)]
pub use jobs::{JobState, NO_JOBS, Staged};
use nats::cleanup::Cleanup;
use nats::jetstream::JetStream;
use objects::ObjectStores;
use settings::Settings;

/// A connection to a pool. Clones share it.
#[derive(Clone)]
pub struct Client {
    nats: async_nats::Client,
    jetstream: JetStream,
    objects: Arc<ObjectStores>,
    cleanup: Cleanup,
    settings: Arc<Settings>,
    retry_for: Duration,
    is_service: bool,
    keeps_alive: bool,
    /// Subjects for which the server refuses permission.
    refusals: broadcast::Sender<String>,
}

impl Client {
    /// Connects to the pool `whisperq`. The URL may carry a token, or a user and password.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Self::with_layers(Layers::new(None, [], &[("nats.url".into(), url.into())])).await
    }

    /// Connects as the `whisperq` command would, by a TOML file and the `WHISPERQ_*` variables. They
    /// can give another prefix, credentials and TLS.
    pub async fn from_settings(file: Option<&Path>) -> Result<Self, Error> {
        Self::with_layers(Layers::new(file, environment(), &[])).await
    }

    async fn with_layers(layers: anyhow::Result<Layers>) -> Result<Self, Error> {
        let settings = layers.and_then(|layers| Settings::read(&layers));
        Self::with_settings(&settings.map_err(Error::invalid)?, false).await
    }

    /// Sets for how long `busy` is retried. The default is ten minutes.
    #[must_use]
    pub fn retry_busy_for(self, max_wait: Duration) -> Self {
        Self { retry_for: max_wait, ..self }
    }

    /// Requests have no deadline of the pool's, and are waited for as long as a worker says that it has them.
    #[doc(hidden)]
    #[must_use]
    pub fn keep_alive(self) -> Self {
        Self { keeps_alive: true, ..self }
    }

    /// With `is_service`, the server may come up later, the connection is watched closely, and a request that may
    /// have been lost with it is given up.
    #[doc(hidden)]
    pub async fn with_settings(settings: &Settings, is_service: bool) -> Result<Self, Error> {
        let options =
            nats::connect_options(&settings.nats).map_err(Error::unavailable)?.name("whisperq client");
        let refusals = broadcast::Sender::new(16);
        let refused = refusals.clone();
        let options = options.event_callback(move |event| {
            let _ = nats::refused_subject(&event).map(|subject| refused.send(subject.to_owned()));
            std::future::ready(())
        });
        let options = if is_service { nats::persistent(options, Duration::from_secs(2)) } else { options };
        let nats = options
            .connect(nats::servers(&settings.nats).map_err(Error::unavailable)?)
            .await
            .map_err(|error| {
                let advice = match error.kind() {
                    ConnectErrorKind::AuthorizationViolation | ConnectErrorKind::Authentication => {
                        "check the token, or the user and password, in the [nats] settings"
                    }
                    _ => "start one with `nats-server -js`, or check its address, --nats-url or nats.url",
                };
                Error::unavailable(format!(
                    "cannot connect to the NATS server at {} ({error}); {advice}",
                    nats::addresses(&settings.nats)
                ))
            })?;
        let jetstream = JetStream::new(nats.clone(), &settings.nats);
        let cleanup = Cleanup::default();
        Ok(Self {
            objects: ObjectStores::new(&jetstream, settings, &cleanup).into(),
            jetstream,
            cleanup,
            is_service,
            keeps_alive: false,
            refusals,
            settings: settings.clone().into(),
            retry_for: Duration::from_secs(600),
            nats,
        })
    }

    /// Before the process ends: lets dropped calls cancel their requests and remove their uploads.
    #[doc(hidden)]
    pub async fn finish(&self) {
        self.cleanup.finish().await;
    }

    /// From now on, the subjects for which the server refuses permission. A call that needs one only times out.
    #[doc(hidden)]
    pub fn refusals(&self) -> broadcast::Receiver<String> {
        self.refusals.subscribe()
    }

    #[doc(hidden)]
    pub fn parts(&self) -> (&async_nats::Client, &JetStream) {
        (&self.nats, &self.jetstream)
    }

    /// Fails while there is no connection. The NATS client would hold a message until the server is back.
    #[doc(hidden)]
    pub fn check_connection(&self) -> Result<(), Error> {
        nats::is_up(&self.nats)
            .then_some(())
            .ok_or_else(|| Error::unavailable("the NATS server cannot be reached"))
    }

    fn transcribe_subject(&self) -> String {
        protocol::names::transcribe(&self.settings.nats.prefix)
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_struct("Client").field("prefix", &self.settings.nats.prefix).finish_non_exhaustive()
    }
}

impl From<objects::Fault> for Error {
    fn from(fault: objects::Fault) -> Self {
        match fault {
            objects::Fault::Io(error) => Self::Io(error),
            other => Self::Refused(other.into()),
        }
    }
}

fn no_worker(subject: &str) -> Error {
    Error::unavailable(format!(
        "no worker is listening on {subject}; start one with `whisperq serve`, and wait for it to be ready"
    ))
}
