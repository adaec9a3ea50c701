//! `$SRV.PING`, `.INFO` and `.STATS`. The client's service API is not used: its endpoints cannot be
//! drained, and do not count a reply with a body as an error.

use std::sync::Arc;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use whisperq_protocol::{Encoding, names};

use crate::nats::Executor;

pub struct Discovery {
    executor: Arc<Executor>,
    started: Option<String>,
}

impl Discovery {
    pub async fn start(executor: Arc<Executor>) -> Result<()> {
        let bus = executor.bus.clone();
        let shutdown = executor.shutdown.clone();
        let mut subscriptions = Vec::new();
        for verb in ["PING", "INFO", "STATS"] {
            for scope in
                [String::new(), format!(".{}", names::SERVICE), format!(".{}.{}", names::SERVICE, bus.worker)]
            {
                let subscription = bus.connection.client.subscribe(format!("$SRV.{verb}{scope}")).await?;
                subscriptions.push(subscription.map(move |message| (verb, message)));
            }
        }
        // The Python client reads only a fraction of one to six digits.
        let now = async_nats::datetime::now();
        let now = now.replace_microsecond(now.microsecond().max(1)).unwrap_or(now);
        let started = now.format(&time::format_description::well_known::Rfc3339).ok();
        let discovery = Self { executor, started };
        let mut questions = stream::select_all(subscriptions);
        shutdown.tasks.spawn(async move {
            while let Some(Some((verb, message))) = shutdown.stop.run_until_cancelled(questions.next()).await
            {
                if let Some(reply) = bus.reply_subject(&message) {
                    let body = Encoding::Json.encode(&discovery.describe(verb));
                    bus.publish(&reply, body, None, Encoding::Json).await;
                }
            }
        });
        Ok(())
    }

    fn describe(&self, verb: &str) -> Value {
        let pipeline = &self.executor.pipeline;
        let prefix = &self.executor.bus.prefix;
        let status = pipeline.status();
        let mut service = json!({
            "type": format!("io.nats.micro.v1.{}_response", verb.to_lowercase()),
            "name": names::SERVICE,
            "id": self.executor.bus.worker,
            "version": env!("CARGO_PKG_VERSION"),
            "metadata": {"prefix": prefix, "model": status.model, "engine": status.engine, "device": status.device},
        });
        // The service API allows only text in metadata.
        for (place, other) in (2..).zip(&status.models[1..]) {
            service["metadata"][format!("model_{place}")] = other.as_str().into();
        }
        let mut endpoint = json!({"name": "transcribe", "subject": names::transcribe(prefix), "queue_group": names::QUEUE_GROUP});
        match verb {
            "INFO" => {
                service["description"] = env!("CARGO_PKG_DESCRIPTION").into();
                endpoint["metadata"] = json!({});
            }
            "STATS" => {
                let totals = pipeline.totals();
                let nanoseconds = totals.time.as_nanos().min(i64::MAX as u128) as u64;
                service["started"] = self.started.clone().into();
                endpoint["num_requests"] = totals.requests.into();
                endpoint["num_errors"] = totals.errors.into();
                endpoint["last_error"] = totals.last_error.into();
                endpoint["processing_time"] = nanoseconds.into();
                endpoint["average_processing_time"] = (nanoseconds / totals.requests.max(1)).into();
                endpoint["data"] = json!({
                    "depth": status.depth,
                    "max_depth": status.max_depth,
                    "audio_seconds": totals.audio_seconds,
                    "audio_s_per_s": status.audio_s_per_s,
                    "streams": status.streams,
                    "max_streams": status.max_streams,
                    "lag_s": status.lag_s,
                    "voice_model_missing": status.voice_model_missing,
                });
            }
            _ => return service,
        }
        service["endpoints"] = json!([endpoint]);
        service
    }
}
