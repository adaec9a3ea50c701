//! Every metric. Labels come from fixed sets, never from callers.

use std::sync::LazyLock;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, MeterProvider, UpDownCounter};
use opentelemetry_prometheus_text_exporter::PrometheusExporter;
use opentelemetry_sdk::metrics::SdkMeterProvider;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

pub struct Metrics {
    pub requests: Counter<u64>,
    pub audio: Counter<f64>,
    pub queue_depth: UpDownCounter<i64>,
    pub queue_wait: Histogram<f64>,
    pub batches: Counter<u64>,
    pub batch_size: Histogram<u64>,
    pub inference_time: Counter<f64>,
    pub fallbacks: Counter<u64>,
    pub oom_retries: Counter<u64>,
    pub refused_subjects: Counter<u64>,
    pub dropped: Counter<u64>,
    pub handoffs: Counter<u64>,
    pub naks: Counter<u64>,
    pub redeliveries: Counter<u64>,
    exporter: PrometheusExporter,
    _provider: SdkMeterProvider,
}

pub fn label(key: &'static str, value: &'static str) -> [KeyValue; 1] {
    [KeyValue::new(key, value)]
}

impl Metrics {
    fn new() -> Self {
        let exporter = PrometheusExporter::builder().without_scope_info().build();
        let provider = SdkMeterProvider::builder().with_reader(exporter.clone()).build();
        let meter = provider.meter("whisperq");
        let count =
            |name: &'static str, help: &'static str| meter.u64_counter(name).with_description(help).build();
        let seconds = |name: &'static str, help: &'static str| {
            meter.f64_counter(name).with_unit("s").with_description(help).build()
        };
        Self {
            requests: count("whisperq.requests", "Answers, by outcome"),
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
            inference_time: seconds("whisperq.inference", "The engine's working time, by stage"),
            fallbacks: count(
                "whisperq.fallbacks",
                "Windows decoded again, unfolded or at a higher temperature",
            ),
            oom_retries: count("whisperq.oom_retries", "Batches halved for lack of memory"),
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
            exporter,
            _provider: provider,
        }
    }

    /// In Prometheus's text format.
    pub fn render(&self) -> std::io::Result<Vec<u8>> {
        let mut text = Vec::new();
        self.exporter.export(&mut text)?;
        Ok(text)
    }
}
