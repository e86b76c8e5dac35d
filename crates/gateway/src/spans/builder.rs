//! Builds a span of an HTTP request.

use std::time::Duration;

use http::Method;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{Span, Status};

use crate::util::clock;

/// Client-supplied values are truncated to this length, which bounds the size of a span.
const MAX_VALUE_BYTES: usize = 1024;
/// Any other method would give span names an unbounded cardinality.
const KNOWN_METHODS: [&str; 10] =
    ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "QUERY", "TRACE", "CONNECT"];

pub(super) fn build_attribute(key: &str, value: Value) -> KeyValue {
    KeyValue {
        key: key.into(),
        value: Some(AnyValue { value: Some(value) }),
        ..KeyValue::default()
    }
}

#[derive(Default)]
pub(crate) struct SpanBuilder(Span);

impl SpanBuilder {
    pub(super) fn new(
        mut span: Span,
        method: &Method,
        path_template: Option<&str>,
        age: Duration,
    ) -> Self {
        let known_method = Some(method.as_str()).filter(|method| KNOWN_METHODS.contains(method));
        span.name = known_method.unwrap_or("HTTP").into();
        span.name.extend(path_template.into_iter().flat_map(|template| [" ", template]));
        span.start_time_unix_nano =
            clock::read_wall_clock().as_nanos().saturating_sub(age.as_nanos() as u64);
        let mut builder = Self(span);
        builder.set_text("http.request.method", known_method.unwrap_or("_OTHER").as_bytes());
        builder
    }

    pub(crate) fn set_text(&mut self, key: &str, text: &[u8]) {
        let text = String::from_utf8_lossy(&text[..text.len().min(MAX_VALUE_BYTES)]);
        self.0.attributes.push(build_attribute(key, Value::StringValue(text.into())));
    }

    pub(crate) fn set_number(&mut self, key: &str, number: i64) {
        self.0.attributes.push(build_attribute(key, Value::IntValue(number)));
    }

    pub(crate) fn set_milliseconds(&mut self, key: &str, micros: u64) {
        self.0.attributes.push(build_attribute(key, Value::DoubleValue(micros as f64 / 1000.0)));
    }

    /// Splits `authority` into its host and its port, if it has one.
    pub(crate) fn set_address(&mut self, host_key: &str, port_key: &str, authority: &str) {
        let parts =
            authority.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
        let host = parts.map_or(authority, |(host, _): (_, u16)| host);
        self.set_text(host_key, host.trim_matches(['[', ']']).as_bytes());
        if let Some((_, port)) = parts {
            self.set_number(port_key, port.into());
        }
    }

    pub(crate) fn set_error(&mut self, error_type: &str) {
        self.set_text("error.type", error_type.as_bytes());
        self.0.status = Some(Status { code: StatusCode::Error.into(), message: String::new() });
    }

    /// Ends the span now.
    pub(super) fn finish(self) -> Span {
        let now = clock::read_wall_clock().as_nanos();
        Span { end_time_unix_nano: now.max(self.0.start_time_unix_nano), ..self.0 }
    }
}
