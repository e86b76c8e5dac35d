//! The bounded queue of finished spans, which the control thread sends to the collector.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span};
use parking_lot::Mutex;
use prost::Message;

use super::SpanBuilder;
use super::builder::build_attribute;
use crate::config::{Config, TracingConfig};
use crate::util::http_client::HttpClient;
use crate::util::log::LogThrottle;

const MAX_QUEUE_LENGTH: usize = 8192;
const MAX_BATCH_LENGTH: usize = 512;
const EXPORT_INTERVAL: Duration = Duration::from_millis(250);
const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct SpanQueue {
    spans: Mutex<VecDeque<Span>>,
    /// The spans for which the queue had no space, or that the collector did not accept.
    dropped_count: AtomicU64,
    warning_throttle: LogThrottle,
}

impl SpanQueue {
    /// Ends `span` now, and queues it unless the queue is full.
    pub(crate) fn push(&self, span: SpanBuilder) {
        let span = span.finish();
        let mut spans = self.spans.lock();
        if spans.len() < MAX_QUEUE_LENGTH {
            spans.push_back(span);
        } else {
            self.dropped_count.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn get_dropped_count(&self) -> u64 {
        self.dropped_count.load(Relaxed)
    }

    pub(crate) async fn export_periodically(&self, config: &Config) {
        loop {
            tokio::time::sleep(EXPORT_INTERVAL).await;
            self.export_all(config).await;
        }
    }

    /// Sends the spans that are queued now. It stops at the first batch that fails, and drops that.
    pub(crate) async fn export_all(&self, config: &Config) {
        let Some(settings) = &config.tracing else { return };
        let url = settings.otlp_endpoint.with_path_suffix("/v1/traces");
        let batch_count = self.spans.lock().len().div_ceil(MAX_BATCH_LENGTH);
        for _ in 0..batch_count {
            let batch = self.take_batch();
            let span_count = batch.len();
            let body = build_request(settings, batch).encode_to_vec();
            let client = HttpClient::new(&url);
            if let Err(error) =
                client.post_bytes("application/x-protobuf", body, EXPORT_TIMEOUT).await
            {
                self.dropped_count.fetch_add(span_count as u64, Relaxed);
                return self.warning_throttle.warn(format_args!(
                    "dropped {span_count} spans for tracing.otlp_endpoint={}: {error:#}",
                    url.origin()
                ));
            }
        }
    }

    fn take_batch(&self) -> Vec<Span> {
        let mut spans = self.spans.lock();
        let length = spans.len().min(MAX_BATCH_LENGTH);
        spans.drain(..length).collect()
    }
}

fn build_request(settings: &TracingConfig, spans: Vec<Span>) -> ExportTraceServiceRequest {
    let version = env!("CARGO_PKG_VERSION");
    let attributes = [
        ("service.name", settings.service_name.clone()),
        ("service.version", version.into()),
        ("host.name", crate::util::system::get_host_name()),
    ];
    let attributes = attributes.map(|(key, text)| build_attribute(key, Value::StringValue(text)));
    let scope = InstrumentationScope {
        name: "seawall".into(),
        version: version.into(),
        ..Default::default()
    };
    ExportTraceServiceRequest {
        resource_spans: vec![ResourceSpans {
            resource: Some(Resource { attributes: attributes.into(), ..Resource::default() }),
            scope_spans: vec![ScopeSpans { scope: Some(scope), spans, ..ScopeSpans::default() }],
            ..ResourceSpans::default()
        }],
    }
}
