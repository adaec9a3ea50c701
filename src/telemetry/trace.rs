//! W3C trace context, which joins spans across processes.

use std::collections::HashMap;

use opentelemetry::Context;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TraceContextExt;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;
pub use whisperq_runtime::telemetry::trace::{fail, note};

pub const HEADERS: [&str; 2] = ["traceparent", "tracestate"];

/// Makes a new span the child of whatever the headers name.
pub fn resume<'a>(span: Span, header: impl Fn(&str) -> Option<&'a str>) -> Span {
    if !span.is_disabled() {
        let _ = span.set_parent(context(header));
    }
    span
}

/// The messaging conventions also want a link to the span that made the message.
pub fn resume_message<'a>(span: Span, header: impl Fn(&str) -> Option<&'a str>) -> Span {
    let span = resume(span, &header);
    if !span.is_disabled() {
        span.add_link(context(header).span().span_context().clone());
    }
    span
}

fn context<'a>(header: impl Fn(&str) -> Option<&'a str>) -> Context {
    let found = HEADERS.iter().filter_map(|name| Some((name.to_string(), header(name)?.to_owned())));
    TraceContextPropagator::new().extract_with_context(&Context::new(), &found.collect::<HashMap<_, _>>())
}

/// Adds what every span that publishes a message has.
pub fn sending(span: Span, operation: &'static str) -> Span {
    note(&span, "messaging.system", "nats");
    note(&span, "messaging.operation.name", operation);
    note(&span, "messaging.operation.type", "send");
    span
}

/// The headers that make this span the parent of another process's.
pub fn headers(span: &Span) -> HashMap<String, String> {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(&span.context(), &mut headers);
    headers.retain(|_, value| !value.is_empty());
    headers
}
