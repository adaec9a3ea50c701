//! Every metric. Labels come from fixed sets and from the settings, never from callers.

use std::sync::{LazyLock, OnceLock};

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, MeterProvider, UpDownCounter};
use opentelemetry_otlp::MetricExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use prometheus::{Registry, TextEncoder};

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

static READERS: OnceLock<(SdkMeterProvider, Registry)> = OnceLock::new();

pub struct Metrics {
    pub requests: Counter<u64>,
    pub duration: Histogram<f64>,
    pub consumed: Counter<u64>,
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
    pub refused_subjects: Counter<u64>,
    pub dropped: Counter<u64>,
    pub handoffs: Counter<u64>,
    pub naks: Counter<u64>,
    pub redeliveries: Counter<u64>,
    pub live_streams: UpDownCounter<i64>,
    pub live_lag: Histogram<f64>,
    pub live_ended: Counter<u64>,
    pub http_duration: Histogram<f64>,
    pub http_active: UpDownCounter<i64>,
}

pub fn label(key: &'static str, value: &'static str) -> [KeyValue; 1] {
    [KeyValue::new(key, value)]
}

/// It must come before the first use of `METRICS`, which otherwise records nothing.
pub(super) fn start(resource: Resource, otlp: Option<MetricExporter>) {
    let registry = Registry::new();
    let scraped = opentelemetry_prometheus::exporter()
        .with_registry(registry.clone())
        .scope_info_enabled(false)
        .build();
    let provider = SdkMeterProvider::builder()
        .with_resource(resource)
        .with_reader(scraped.expect("the registry is new"));
    let provider = otlp.into_iter().fold(provider, |provider, otlp| provider.with_periodic_exporter(otlp));
    READERS.get_or_init(|| (provider.build(), registry));
}

pub(super) fn finish() {
    let _ = READERS.get().map(|(provider, _)| provider.shutdown());
}

impl Metrics {
    fn new() -> Self {
        let meter = READERS
            .get()
            .map_or_else(SdkMeterProvider::default, |readers| readers.0.clone())
            .meter("whisperq");
        let count =
            |name: &'static str, help: &'static str| meter.u64_counter(name).with_description(help).build();
        let seconds = |name: &'static str, help: &'static str| {
            meter.f64_counter(name).with_unit("s").with_description(help).build()
        };
        let durations = |name: &'static str| {
            meter
                .f64_histogram(name)
                .with_unit("s")
                .with_description("From a request's arrival to its answer")
                .with_boundaries(vec![0.01, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0])
                .build()
        };
        Self {
            requests: count("whisperq.requests", "Answers, by outcome"),
            duration: durations("messaging.process.duration"),
            consumed: count("messaging.client.consumed.messages", "Requests and jobs that were answered"),
            audio: seconds("whisperq.audio", "Audio transcribed"),
            queue_depth: meter
                .i64_up_down_counter("whisperq.queue.depth")
                .with_description("Requests admitted and not yet answered")
                .build(),
            queue_wait: meter
                .f64_histogram("whisperq.queue.wait")
                .with_unit("s")
                .with_description("A window's time in its lane")
                .with_boundaries(vec![0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0])
                .build(),
            batches: count("whisperq.batches", "Micro-batches, by why they left their lane"),
            batch_size: meter
                .u64_histogram("whisperq.batch.size")
                .with_description("Windows in a micro-batch")
                .with_boundaries(vec![1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0])
                .build(),
            inference_time: seconds("whisperq.inference", "The engine's working time"),
            model_audio: seconds(
                "whisperq.model.audio",
                "Audio in the windows that a model finished, by model",
            ),
            model_time: seconds("whisperq.model.inference", "The engine's working time, by model"),
            fallbacks: count(
                "whisperq.fallbacks",
                "Windows decoded again, unfolded or at a higher temperature",
            ),
            oom_retries: count("whisperq.oom_retries", "Batches halved for lack of memory"),
            voice_model_missing: meter
                .i64_up_down_counter("whisperq.voice_model.missing")
                .with_description("1 while the simpler voice detector stands in for audio.voice_model")
                .build(),
            refused_subjects: count(
                "whisperq.refused_subjects",
                "Messages whose reply subject is not allowed",
            ),
            dropped: count("whisperq.dropped", "Times that the NATS client dropped messages"),
            handoffs: count(
                "whisperq.handoffs",
                "Requests that this worker had no room for, by whether a peer took them",
            ),
            naks: count("whisperq.naks", "Jobs given back to the stream"),
            redeliveries: count("whisperq.redeliveries", "Jobs that had been delivered before"),
            live_streams: meter
                .i64_up_down_counter("whisperq.live.streams")
                .with_description("Open live streams, each channel counted")
                .build(),
            live_lag: meter
                .f64_histogram("whisperq.live.lag")
                .with_unit("s")
                .with_description("From the arrival of an utterance's end to its final")
                .with_boundaries(vec![0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 5.0, 10.0, 30.0])
                .build(),
            live_ended: count("whisperq.live.ended", "Live streams that ended or were refused, by outcome"),
            http_duration: durations("http.server.request.duration"),
            http_active: meter
                .i64_up_down_counter("http.server.active_requests")
                .with_description("The gateway's requests in progress")
                .build(),
        }
    }

    /// A series that begins with its first event hides that event from every rate.
    pub fn start_at_zero(&self) {
        for counter in [
            &self.fallbacks,
            &self.oom_retries,
            &self.refused_subjects,
            &self.dropped,
            &self.naks,
            &self.redeliveries,
        ] {
            counter.add(0, &[]);
        }
        self.audio.add(0.0, &[]);
        self.queue_depth.add(0, &[]);
        self.live_streams.add(0, &[]);
        self.voice_model_missing.add(0, &[]);
        let outcomes =
            ["ok", "bad_request", "too_large", "bad_audio", "busy", "internal", "timeout", "cancelled"];
        for (counter, key, values) in [
            (&self.requests, "outcome", &outcomes[..]),
            (&self.live_ended, "outcome", &outcomes[..]),
            (&self.batches, "reason", &["size", "deadline", "memory"]),
            (&self.handoffs, "outcome", &["taken", "no_room"]),
        ] {
            values.iter().for_each(|value| counter.add(0, &label(key, value)));
        }
    }

    /// In Prometheus's text format.
    pub fn render(&self) -> prometheus::Result<String> {
        TextEncoder::new()
            .encode_to_string(&READERS.get().map_or_else(Vec::new, |(_, registry)| registry.gather()))
    }
}
