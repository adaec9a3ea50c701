//! The metrics of the worker and the gateway, and the readers of all metrics. Labels come from fixed sets, never from callers.

use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use opentelemetry::metrics::{Counter, Gauge, Histogram, UpDownCounter};
use opentelemetry_otlp::MetricExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use prometheus::{Registry, TextEncoder};
use whisperq_runtime::telemetry::{counter, gauge, histogram, label, meter};

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

static READERS: OnceLock<(SdkMeterProvider, Registry)> = OnceLock::new();

pub struct Metrics {
    pub duration: Histogram<f64>,
    pub consumed: Counter<u64>,
    pub refused_subjects: Counter<u64>,
    pub dropped: Counter<u64>,
    pub handoffs: Counter<u64>,
    pub naks: Counter<u64>,
    pub redeliveries: Counter<u64>,
    pub jobs_waiting: Gauge<u64>,
    pub job_backlog: Gauge<f64>,
    pub callbacks: Counter<u64>,
    pub http_duration: Histogram<f64>,
    pub http_active: UpDownCounter<i64>,
}

/// Must come before the first use of any metric, which otherwise records nothing.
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
    let (provider, _) = READERS.get_or_init(|| (provider.build(), registry));
    opentelemetry::global::set_meter_provider(provider.clone());
}

/// `backlog` is asked whenever the metrics are read.
pub fn observe_backlog(backlog: impl Fn() -> Option<Duration> + Send + Sync + 'static) {
    let meter = meter();
    let gauge = meter.f64_observable_gauge("whisperq.backlog").with_unit("s");
    let gauge = gauge.with_description("The engine's time for the requests and jobs that this worker holds");
    gauge
        .with_callback(move |gauge| {
            backlog().into_iter().for_each(|time| gauge.observe(time.as_secs_f64(), &[]))
        })
        .build();
}

pub(super) fn finish() {
    let _ = READERS.get().map(|(provider, _)| provider.shutdown());
}

impl Metrics {
    fn new() -> Self {
        let durations = |name| {
            let boundaries = [0.01, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0];
            histogram(name, "From a request's arrival to its answer", &boundaries)
        };
        Self {
            duration: durations("messaging.process.duration"),
            consumed: counter("messaging.client.consumed.messages", "Requests and jobs that were answered"),
            refused_subjects: counter(
                "whisperq.refused_subjects",
                "Messages whose reply subject is not allowed",
            ),
            dropped: counter("whisperq.dropped", "Times that the NATS client dropped messages"),
            handoffs: counter(
                "whisperq.handoffs",
                "Requests that this worker had no room for, by whether a peer took them",
            ),
            naks: counter("whisperq.naks", "Jobs given back to the stream"),
            redeliveries: counter("whisperq.redeliveries", "Jobs that had been delivered before"),
            jobs_waiting: meter()
                .u64_gauge("whisperq.jobs.waiting")
                .with_description("The pool's jobs that no worker has yet")
                .build(),
            job_backlog: meter()
                .f64_gauge("whisperq.jobs.backlog")
                .with_unit("s")
                .with_description("This worker's time for the pool's waiting jobs")
                .build(),
            callbacks: counter("whisperq.callbacks", "Attempts to send a callback, by outcome"),
            http_duration: durations("http.server.request.duration"),
            http_active: gauge("http.server.active_requests", "The gateway's requests in progress"),
        }
    }

    /// A series that begins with its first event hides that event from every rate.
    pub fn start_at_zero(&self) {
        for counter in [&self.refused_subjects, &self.dropped, &self.naks, &self.redeliveries] {
            counter.add(0, &[]);
        }
        for outcome in ["taken", "no_room"] {
            self.handoffs.add(0, &label("outcome", outcome));
        }
    }

    /// In Prometheus's text format.
    pub fn render(&self) -> prometheus::Result<String> {
        TextEncoder::new()
            .encode_to_string(&READERS.get().map_or_else(Vec::new, |(_, registry)| registry.gather()))
    }
}
