//! W3C trace context, and what spans have in common. Without an exporter every span is disabled.

use std::collections::HashMap;

use opentelemetry::Context;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Status, TraceContextExt};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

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

pub fn is_sampled(span: &Span) -> bool {
    !span.is_disabled() && span.context().span().span_context().is_sampled()
}

pub fn link(from: &Span, to: &Span) {
    if is_sampled(to) {
        from.add_link(to.context().span().span_context().clone());
    }
}

/// Only the kind is recorded, since a message may quote the caller's values.
pub fn fail(span: &Span, kind: &'static str) {
    span.set_attribute("error.type", kind);
    span.set_status(Status::error(kind));
}

pub fn note(span: &Span, key: &'static str, value: impl Into<opentelemetry::Value>) {
    span.set_attribute(key, value);
}
