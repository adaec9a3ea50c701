//! What spans have in common. Without an exporter every span is disabled.

use opentelemetry::trace::{Status, TraceContextExt};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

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
