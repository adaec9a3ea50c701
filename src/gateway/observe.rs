//! A request's span and metrics, by OpenTelemetry's conventions for HTTP servers.

use std::time::Instant;

use axum::extract::Request;
use opentelemetry::KeyValue;
use tracing::{Span, info_span};

use super::common::access_log::CALLER_LEFT;
use crate::telemetry::{METRICS, trace};

const METHODS: [&str; 9] = ["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE"];

/// A request is recorded when this is dropped, which is all that happens if the caller disconnects.
pub struct Observation {
    pub span: Span,
    pub status: u16,
    /// The code of a fault that is not the caller's.
    pub error: Option<&'static str>,
    labels: Vec<KeyValue>,
    route: String,
    began: Instant,
}

impl Observation {
    /// `route` is empty if none matched.
    pub fn begin(request: &Request, route: &str) -> Self {
        let method = METHODS.into_iter().find(|method| request.method() == method);
        let span = info_span!(
            parent: None,
            "http",
            otel.name = format!("{} {route}", method.unwrap_or("HTTP")).trim_end(),
            otel.kind = "server",
            http.request.method = method.unwrap_or("_OTHER"),
            http.route = Some(route).filter(|route| !route.is_empty()),
            url.path = request.uri().path(),
            url.scheme = "http",
        );
        let labels = vec![
            KeyValue::new("http.request.method", method.unwrap_or("_OTHER")),
            KeyValue::new("url.scheme", "http"),
        ];
        METRICS.http_active.add(1, &labels);
        let span = trace::resume(span, |name| request.headers().get(name)?.to_str().ok());
        Self {
            span,
            status: CALLER_LEFT,
            error: None,
            labels,
            route: route.to_owned(),
            began: Instant::now(),
        }
    }
}

impl Drop for Observation {
    fn drop(&mut self) {
        METRICS.http_active.add(-1, &self.labels);
        trace::note(&self.span, "http.response.status_code", i64::from(self.status));
        self.labels.push(KeyValue::new("http.response.status_code", i64::from(self.status)));
        self.labels.extend((!self.route.is_empty()).then(|| KeyValue::new("http.route", self.route.clone())));
        if let Some(error) = self.error {
            trace::fail(&self.span, error);
            self.labels.push(KeyValue::new("error.type", error));
        }
        METRICS.http_duration.record(self.began.elapsed().as_secs_f64(), &self.labels);
    }
}
