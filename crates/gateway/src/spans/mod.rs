//! OpenTelemetry tracing: W3C trace context, spans, and their export over OTLP/HTTP.

mod builder;
mod context;
mod exporter;

pub(crate) use builder::SpanBuilder;
pub(crate) use context::{SpanId, TraceContext};
pub(crate) use exporter::SpanQueue;
