//! `$SRV.PING`, `.INFO` and `.STATS`. The client's service API is not used: its endpoints cannot be
//! drained, and do not count a reply with a body as an error.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::Worker;
use crate::protocol::{Answer, Encoding, names};

pub struct Stats {
    started: Value,
    totals: Mutex<Totals>,
}

#[derive(Clone, Default)]
struct Totals {
    requests: u64,
    errors: u64,
    last_error: &'static str,
    time: Duration,
    audio_seconds: f64,
}

impl Stats {
    pub fn new() -> Self {
        // The Python client reads only a fraction of one to six digits.
        let now = async_nats::datetime::now();
        let started = now
            .replace_microsecond(now.microsecond().max(1))
            .unwrap_or(now)
            .format(&time::format_description::well_known::Rfc3339);
        Self { started: started.ok().into(), totals: Mutex::default() }
    }

    pub fn record(&self, answer: &Answer, took: Duration) {
        let mut totals = self.totals.lock().unwrap_or_else(PoisonError::into_inner);
        totals.requests += 1;
        totals.time += took;
        totals.audio_seconds += answer.audio_seconds();
        if let Some(error) = answer.error() {
            totals.errors += 1;
            totals.last_error = error.code.name();
        }
    }
}

impl Worker {
    pub(super) async fn start_discovery(self: &Arc<Self>) -> Result<()> {
        let mut subscriptions = Vec::new();
        for verb in ["PING", "INFO", "STATS"] {
            for scope in [
                String::new(),
                format!(".{}", names::SERVICE),
                format!(".{}.{}", names::SERVICE, self.pipeline.worker),
            ] {
                let subscription = self.connection.client.subscribe(format!("$SRV.{verb}{scope}")).await?;
                subscriptions.push(subscription.map(move |message| (verb, message)));
            }
        }
        let (worker, mut questions) = (self.clone(), stream::select_all(subscriptions));
        self.tasks.spawn(async move {
            while let Some(Some((verb, message))) = worker.stop.run_until_cancelled(questions.next()).await {
                if let Some(reply) = worker.reply_subject(&message) {
                    worker
                        .publish(&reply, Encoding::Json.encode(&worker.describe(verb)), None, Encoding::Json)
                        .await;
                }
            }
        });
        Ok(())
    }

    fn describe(&self, verb: &str) -> Value {
        let (about, prefix) = (self.pipeline.runner.about(), &self.settings.nats.prefix);
        let mut service = json!({
            "type": format!("io.nats.micro.v1.{}_response", verb.to_lowercase()),
            "name": names::SERVICE,
            "id": self.pipeline.worker,
            "version": env!("CARGO_PKG_VERSION"),
            "metadata": {"prefix": prefix, "model": self.pipeline.model.name, "engine": about.name, "device": about.device},
        });
        let mut endpoint = json!({"name": "transcribe", "subject": names::transcribe(prefix), "queue_group": names::QUEUE_GROUP});
        match verb {
            "INFO" => {
                service["description"] = env!("CARGO_PKG_DESCRIPTION").into();
                endpoint["metadata"] = json!({});
            }
            "STATS" => {
                let totals = self.stats.totals.lock().unwrap_or_else(PoisonError::into_inner).clone();
                let nanoseconds = totals.time.as_nanos().min(i64::MAX as u128) as u64;
                service["started"] = self.stats.started.clone();
                endpoint["num_requests"] = totals.requests.into();
                endpoint["num_errors"] = totals.errors.into();
                endpoint["last_error"] = totals.last_error.into();
                endpoint["processing_time"] = nanoseconds.into();
                endpoint["average_processing_time"] = (nanoseconds / totals.requests.max(1)).into();
                endpoint["data"] = json!({
                    "depth": self.pipeline.runner.depth(),
                    "max_depth": self.settings.queue.max_depth,
                    "audio_seconds": totals.audio_seconds,
                    "audio_s_per_s": self.pipeline.runner.throughput(),
                });
            }
            _ => return service,
        }
        service["endpoints"] = json!([endpoint]);
        service
    }
}
