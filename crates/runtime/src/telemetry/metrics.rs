//! The runtime's metrics. Labels come from fixed sets and from the settings, never from callers.

use std::sync::LazyLock;

use opentelemetry::metrics::{Counter, Histogram, Meter, UpDownCounter};
use opentelemetry::{KeyValue, global};

/// Records nothing unless the global meter provider is set before its first use.
pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

pub struct Metrics {
    pub requests: Counter<u64>,
    pub audio: Counter<f64>,
    pub queue_depth: UpDownCounter<i64>,
    pub queue_wait: Histogram<f64>,
    pub batches: Counter<u64>,
    pub batch_size: Histogram<u64>,
    pub inference_time: Counter<f64>,
    pub model_audio: Counter<f64>,
    pub model_time: Counter<f64>,
    pub fallbacks: Counter<u64>,
    pub oom_retries: Counter<u64>,
    pub voice_model_missing: UpDownCounter<i64>,
    pub live_streams: UpDownCounter<i64>,
    pub live_ended: Counter<u64>,
    pub live_lag: Histogram<f64>,
}

impl Metrics {
    fn new() -> Self {
        Self {
            requests: counter("whisperq.requests", "Answers, by outcome"),
            audio: seconds_counter("whisperq.audio", "Audio transcribed"),
            queue_depth: gauge("whisperq.queue.depth", "Requests admitted and not yet answered"),
            queue_wait: histogram(
                "whisperq.queue.wait",
                "A window's time in its lane",
                &[0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0],
            ),
            batches: counter("whisperq.batches", "Micro-batches, by why they left their lane"),
            batch_size: meter()
                .u64_histogram("whisperq.batch.size")
                .with_description("Windows in a micro-batch")
                .with_boundaries(vec![1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0])
                .build(),
            inference_time: seconds_counter("whisperq.inference", "The engine's working time"),
            model_audio: seconds_counter(
                "whisperq.model.audio",
                "Audio in the windows that a model finished, by model",
            ),
            model_time: seconds_counter("whisperq.model.inference", "The engine's working time, by model"),
            fallbacks: counter(
                "whisperq.fallbacks",
                "Windows decoded again, unfolded or at a higher temperature",
            ),
            oom_retries: counter("whisperq.oom_retries", "Batches halved for lack of memory"),
            voice_model_missing: gauge(
                "whisperq.voice_model.missing",
                "1 while the simpler voice detector stands in for audio.voice_model",
            ),
            live_streams: gauge("whisperq.live.streams", "Open live streams, each channel counted"),
            live_ended: counter("whisperq.live.ended", "Live streams that ended or were refused, by outcome"),
            live_lag: histogram(
                "whisperq.live.lag",
                "From the arrival of an utterance's end to its final",
                &[0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 5.0, 10.0, 30.0],
            ),
        }
    }

    /// A series that begins with its first event hides that event from every rate.
    pub fn start_at_zero(&self) {
        self.fallbacks.add(0, &[]);
        self.oom_retries.add(0, &[]);
        self.queue_depth.add(0, &[]);
        self.live_streams.add(0, &[]);
        self.voice_model_missing.add(0, &[]);
        self.audio.add(0.0, &[]);
        for outcome in
            ["ok", "bad_request", "too_large", "bad_audio", "busy", "internal", "timeout", "cancelled"]
        {
            self.requests.add(0, &label("outcome", outcome));
            self.live_ended.add(0, &label("outcome", outcome));
        }
        for reason in ["size", "deadline", "memory"] {
            self.batches.add(0, &label("reason", reason));
        }
    }
}

pub fn meter() -> Meter {
    global::meter("whisperq")
}

pub fn label(key: &'static str, value: &'static str) -> [KeyValue; 1] {
    [KeyValue::new(key, value)]
}

pub fn counter(name: &'static str, help: &'static str) -> Counter<u64> {
    meter().u64_counter(name).with_description(help).build()
}

fn seconds_counter(name: &'static str, help: &'static str) -> Counter<f64> {
    meter().f64_counter(name).with_unit("s").with_description(help).build()
}

pub fn gauge(name: &'static str, help: &'static str) -> UpDownCounter<i64> {
    meter().i64_up_down_counter(name).with_description(help).build()
}

/// A histogram of seconds.
pub fn histogram(name: &'static str, help: &'static str, boundaries: &[f64]) -> Histogram<f64> {
    meter()
        .f64_histogram(name)
        .with_unit("s")
        .with_description(help)
        .with_boundaries(boundaries.into())
        .build()
}
