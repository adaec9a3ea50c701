//! What a process reports of its load and of the work that it has done.

use std::time::Duration;

use whisperq_api::WorkerStatus;
use whisperq_protocol::ErrorCode;

use super::{INSTANCE, Pipeline};
use crate::telemetry::{METRICS, label};

/// Since the process started.
#[derive(Clone, Default)]
pub struct Totals {
    pub requests: u64,
    pub errors: u64,
    pub last_error: &'static str,
    pub time: Duration,
    pub audio_seconds: f64,
}

impl Pipeline {
    pub fn count(&self, took: Duration, audio_seconds: f64, error: Option<ErrorCode>) {
        METRICS.requests.add(1, &label("outcome", error.map_or("ok", ErrorCode::name)));
        METRICS.audio.add(audio_seconds, &[]);
        let mut totals = self.totals.lock();
        totals.requests += 1;
        totals.time += took;
        totals.audio_seconds += audio_seconds;
        if let Some(code) = error {
            totals.errors += 1;
            totals.last_error = code.name();
        }
    }

    pub fn totals(&self) -> Totals {
        self.totals.lock().clone()
    }

    pub fn status(&self) -> WorkerStatus {
        let engines = self.runner.engines();
        let Totals { requests, errors, .. } = self.totals();
        WorkerStatus {
            worker: INSTANCE.clone(),
            model: engines[0].model.name().to_owned(),
            models: engines.iter().map(|info| info.model.name().to_owned()).collect(),
            engine: engines[0].name.to_owned(),
            device: engines[0].device.clone(),
            depth: self.runner.depth() as u64,
            max_depth: self.settings.schedule.max_depth as u64,
            audio_s_per_s: self.runner.throughput(),
            requests,
            errors,
            streams: self.open_streams() as u64,
            max_streams: self.max_streams() as u64,
            lag_s: self.lag_s(),
            voice_model_missing: self.voice.is_missing(),
        }
    }
}
