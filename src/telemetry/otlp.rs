//! Export over OTLP, set up by the standard `OTEL_*` variables. It runs on the SDK's own threads,
//! behind queues that drop what a slow collector does not take.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{MetricExporter, SpanExporter, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;

use super::{INSTANCE, metrics};
use whisperq_engine::variable;

/// Returns the provider of traces, if they are wanted.
pub fn start(service: &'static str, problems: &mut Vec<String>) -> Option<SdkTracerProvider> {
    let given = Resource::builder().build();
    let is_unnamed = |key: &'static str| {
        given.get(&key.into()).is_none_or(|value| value.as_str().starts_with("unknown_service"))
    };
    let own = [
        ("service.name", service),
        ("service.version", env!("CARGO_PKG_VERSION")),
        ("service.instance.id", &INSTANCE),
    ];
    let own =
        own.into_iter().filter(|(key, _)| is_unnamed(key)).map(|(key, value)| KeyValue::new(key, value));
    let resource = Resource::builder().with_attributes(own).build();

    let metrics = exporter("METRICS", problems, |http| {
        MetricExporter::builder().with_http().with_http_client(http).build()
    });
    metrics::start(resource.clone(), metrics);
    let spans = exporter("TRACES", problems, |http| {
        SpanExporter::builder().with_http().with_http_client(http).build()
    });
    Some(SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(spans?).build())
}

fn exporter<T, E: ToString>(
    signal: &str,
    problems: &mut Vec<String>,
    build: impl FnOnce(Http) -> Result<T, E>,
) -> Option<T> {
    let setting = |name: &str| {
        variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}"))
            .or(variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
    };
    let wanted = variable(&format!("OTEL_{signal}_EXPORTER"))
        .map_or(setting("ENDPOINT").is_some(), |names| names.to_ascii_lowercase().contains("otlp"));
    if !wanted || variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return None;
    }
    let timeout = Duration::from_millis(setting("TIMEOUT").and_then(|ms| ms.parse().ok()).unwrap_or(10_000));
    let built = match setting("PROTOCOL").as_deref() {
        None | Some("http/protobuf") => build(Http::new(timeout)).map_err(|error| error.to_string()),
        Some(_) => {
            Err("OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, which collectors take on port 4318"
                .into())
        }
    };
    built.map_err(|problem| problems.push(problem)).ok()
}

/// The exporter's own choices would bring in a second HTTP and TLS stack.
#[derive(Debug)]
struct Http {
    agent: ureq::Agent,
    failing: AtomicBool,
}

impl Http {
    fn new(timeout: Duration) -> Self {
        let config = ureq::Agent::config_builder()
            .tls_config(whisperq_engine::https::tls())
            .timeout_global(Some(timeout));
        Self { agent: config.http_status_as_error(false).build().into(), failing: AtomicBool::new(false) }
    }

    fn post(&self, request: Request<Bytes>) -> Result<Response<Bytes>, ureq::Error> {
        let (head, mut body) = self.agent.run(request.map(Vec::from))?.into_parts();
        Ok(Response::from_parts(head, body.read_to_vec()?.into()))
    }
}

#[async_trait::async_trait]
impl HttpClient for Http {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let response = self.post(request);
        let fault = match &response {
            Ok(response) => (!response.status().is_success()).then(|| response.status().to_string()),
            Err(error) => Some(error.to_string()),
        };
        if !self.failing.swap(fault.is_some(), Ordering::Relaxed)
            && let Some(cause) = fault
        {
            tracing::warn!(cause, "the OTLP collector does not take our data");
        }
        Ok(response?)
    }
}
