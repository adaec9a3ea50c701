//! Export over OTLP, set up by the standard `OTEL_*` variables. It runs on the SDK's own threads,
//! behind queues that drop what a slow collector does not take.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use opentelemetry::KeyValue;
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{MetricExporter, SpanExporter, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;
use reqwest::{Certificate, Identity};

use super::metrics;
use whisperq_hub::variable;
use whisperq_runtime::pipeline::INSTANCE;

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
    let built = match setting("PROTOCOL").as_deref() {
        None | Some("http/protobuf") => Http::new(setting)
            .map_err(|error| format!("{error:#}"))
            .and_then(|http| build(http).map_err(|error| error.to_string())),
        Some(_) => {
            Err("OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, which collectors take on port 4318"
                .into())
        }
    };
    built.map_err(|problem| problems.push(problem)).ok()
}

/// The exporter's own client neither reads the certificate variables nor says when it fails.
#[derive(Debug)]
struct Http {
    client: reqwest::blocking::Client,
    failing: AtomicBool,
}

impl Http {
    /// `setting` gives an `OTEL_EXPORTER_OTLP_*` variable by the end of its name.
    fn new(setting: impl Fn(&str) -> Option<String>) -> anyhow::Result<Self> {
        let timeout =
            Duration::from_millis(setting("TIMEOUT").and_then(|ms| ms.parse().ok()).unwrap_or(10_000));
        let file = |name: &str| {
            let read = setting(name).map(std::fs::read).transpose();
            read.with_context(|| format!("cannot read the file that OTEL_EXPORTER_OTLP_{name} names"))
        };
        let roots = file("CERTIFICATE")?.map(|pem| {
            let roots = Certificate::from_pem_bundle(&pem).ok().filter(|roots| !roots.is_empty());
            roots.context("OTEL_EXPORTER_OTLP_CERTIFICATE must name a PEM file")
        });
        let roots = roots.transpose()?;
        let identity = match (file("CLIENT_CERTIFICATE")?, file("CLIENT_KEY")?) {
            (None, None) => None,
            (certificate, key) => {
                let pem = [certificate.unwrap_or_default(), key.unwrap_or_default()].join(&b'\n');
                let pair = "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY must name PEM files";
                Some(Identity::from_pem(&pem).context(pair)?)
            }
        };
        let client = whisperq_hub::https::blocking_client(|builder| {
            let builder = roots
                .iter()
                .cloned()
                .fold(builder.timeout(timeout), |builder, roots| builder.tls_certs_only(roots));
            identity.iter().cloned().fold(builder, |builder, identity| builder.identity(identity))
        })?;
        Ok(Self { client, failing: AtomicBool::new(false) })
    }

    fn post(&self, request: Request<Bytes>) -> anyhow::Result<Response<Bytes>> {
        // The endpoint may hold a password.
        let response = self.client.execute(request.try_into()?).map_err(reqwest::Error::without_url)?;
        let mut answer = Response::new(Bytes::new());
        (*answer.status_mut(), *answer.headers_mut()) = (response.status(), response.headers().clone());
        *answer.body_mut() = response.bytes()?;
        Ok(answer)
    }
}

#[async_trait::async_trait]
impl HttpClient for Http {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let response = self.post(request);
        let fault = match &response {
            Ok(response) => (!response.status().is_success()).then(|| response.status().to_string()),
            Err(error) => Some(format!("{error:#}")),
        };
        if !self.failing.swap(fault.is_some(), Ordering::Relaxed)
            && let Some(cause) = fault
        {
            tracing::warn!(cause, "the OTLP collector does not take our data");
        }
        Ok(response?)
    }
}
