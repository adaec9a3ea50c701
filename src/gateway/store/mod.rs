//! What gateways keep in JetStream, so that any one can answer for any other. `docs/guarantees.md` gives the formats.

mod jobs;
mod record;
mod usage;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_nats::jetstream::consumer::{PullConsumer, pull};
use parking_lot::Mutex;
use tokio::sync::watch;
use whisperq_client::Client;
use whisperq_protocol::names;

use crate::nats::{bucket_config, ensure_consumer, ensure_stream};
use crate::settings::{self, Settings};
pub use jobs::JobStore;
pub use record::{Job, Record, job_id};
pub use usage::{Count, DayRecord, Usage, UsageStore, date};

const VERSION: u32 = 1;
/// The consumer that gives each result to one gateway.
const CONSUMER: &str = "gateways";
/// A result goes to another gateway after this long, which is more than a callback may take.
const ACK_WAIT: Duration = Duration::from_secs(20);
/// An account that requires a size reserves all of it.
const MAX_BUCKET_BYTES: usize = 256 << 20;
/// How often the buckets and the consumer are checked while they are there, and at first while they cannot be made.
const RECHECK: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

pub struct Store {
    pub client: Client,
    pub jobs: JobStore,
    pub usage: UsageStore,
    prefix: String,
    settings: settings::Jobs,
    /// Whether the buckets have ever been there. `None` until that has been tried.
    has_buckets: watch::Sender<Option<bool>>,
    /// `None` when it is due to be checked.
    consumer: Mutex<Option<Results>>,
}

/// The consumer of the results bucket.
#[derive(Clone)]
pub struct Results {
    pub consumer: PullConsumer,
    /// How long the bucket keeps a result, if not for ever.
    pub max_age: Option<Duration>,
}

impl Store {
    pub fn start(client: &Client, settings: &Settings) -> Arc<Self> {
        let prefix = settings.pool.nats.prefix.clone();
        let store = Arc::new(Self {
            client: client.clone(),
            jobs: JobStore::new(client, settings),
            usage: UsageStore::new(client.parts().1, &prefix),
            prefix,
            settings: settings.jobs.clone(),
            has_buckets: watch::Sender::new(None),
            consumer: Mutex::default(),
        });
        tokio::spawn(store.clone().keep_buckets());
        store
    }

    /// Waits for the first try to make them.
    pub async fn has_buckets(&self) -> bool {
        self.has_buckets.subscribe().wait_for(Option::is_some).await.is_ok_and(|has| *has == Some(true))
    }

    pub async fn until_has_buckets(&self) {
        let _ = self.has_buckets.subscribe().wait_for(|has| *has == Some(true)).await;
    }

    async fn keep_buckets(self: Arc<Self>) {
        let mut retry = RETRY;
        loop {
            while self.client.check_connection().is_err() {
                tokio::time::sleep(RETRY / 50).await;
            }
            self.doubt_consumer();
            let Err(error) = self.ensure_buckets().await else {
                retry = RETRY;
                tokio::time::sleep(RECHECK).await;
                continue;
            };
            if self.has_buckets.borrow().is_none() {
                self.has_buckets.send_replace(Some(false));
                tracing::warn!(
                    cause = format!("{error:#}"),
                    "cannot use JetStream, so there are no jobs over HTTP and usage is counted in memory; it needs a server with -js, and the permissions of `gateway` in config/nats-server.conf"
                );
            }
            tokio::time::sleep(retry).await;
            retry = (2 * retry).min(LONGEST_RETRY);
        }
    }

    async fn ensure_buckets(&self) -> Result<()> {
        let size = self.settings.results_max_bytes.map(|bytes| bytes.min(MAX_BUCKET_BYTES));
        for bucket in [names::usage_bucket(&self.prefix), names::gateway_bucket(&self.prefix)] {
            let config = bucket_config(&bucket, Duration::ZERO, size);
            ensure_stream(self.client.parts().1, &self.settings, config, "jobs.results_max_bytes").await?;
        }
        self.has_buckets.send_replace(Some(true));
        Ok(())
    }

    /// Has the next `consumer` ask the server.
    pub fn doubt_consumer(&self) {
        *self.consumer.lock() = None;
    }

    /// The consumer of results, once all that a job needs is there. It fails until a worker has made the results bucket.
    pub async fn consumer(&self) -> Result<Results> {
        self.client.check_connection()?;
        if let Some(consumer) = &*self.consumer.lock() {
            return Ok(consumer.clone());
        }
        if *self.has_buckets.borrow() != Some(true) {
            self.ensure_buckets().await?;
        }
        let results =
            self.client.parts().1.stream(&format!("KV_{}", names::results_bucket(&self.prefix))).await?;
        let config = pull::Config {
            durable_name: Some(CONSUMER.into()),
            headers_only: true,
            ack_wait: ACK_WAIT,
            max_deliver: -1,
            // A result stays unacknowledged while its callback fails, and must not keep others back.
            max_ack_pending: -1,
            ..Default::default()
        };
        let consumer = ensure_consumer(&results, CONSUMER, config).await?;
        let max_age = Some(results.get_info().await?.config.max_age).filter(|age| !age.is_zero());
        Ok(self.consumer.lock().insert(Results { consumer, max_age }).clone())
    }
}
