//! The access log record of one request, and its two line formats.

use crate::cache::status::CacheStatus;
use crate::config::LogFormat;
use crate::downstream::peer::Peer;
use crate::runtime_config::{RequestOutcome, Route, UpstreamTiming};
use crate::spans::TraceContext;
use crate::state::access_log::LogBatch;
use crate::state::access_log::MAX_BATCH_BYTES;
use crate::state::worker::Worker;
use crate::state::worker_context::WorkerContext;
use crate::upstream::Endpoint;
use crate::util::log::line_formatter::LineFormatter;
use http::HeaderValue;
use http::Method;
use http::StatusCode;
use http::Uri;
use http::Version;
use seawall_policy::admission::Standing;
use seawall_policy::request_class::RequestClass;
use std::borrow::Cow;
use std::net::IpAddr;
use std::rc::Rc;
use tokio::time::Instant;

const MAX_CACHED_CLASS_COUNT: usize = 4096;

/// The access log record of one request. `Drop` writes it, after the response has been sent.
pub(crate) struct AccessLogRecord {
    pub outcome: &'static str,
    /// The size of the response body.
    pub body_bytes: u64,
    pub worker_context: Rc<WorkerContext>,
    pub worker: Rc<Worker>,
    pub peer: Rc<Peer>,
    pub client_address: IpAddr,
    pub started_at: Instant,
    pub method: Method,
    pub uri: Uri,
    pub version: Version,
    pub host: Option<HeaderValue>,
    pub referer: Option<HeaderValue>,
    pub user_agent: Option<HeaderValue>,
    pub traceparent: Option<HeaderValue>,
    pub request_id: HeaderValue,
    pub status: StatusCode,
    pub route_index: Option<usize>,
    pub endpoint: Option<Endpoint>,
    pub retry_reason: Option<&'static str>,
    pub shed_standing: Option<Standing>,
    /// The size of the request body, as far as it was read before the response head.
    pub request_bytes: u64,
    pub timing: UpstreamTiming,
    pub class: Option<RequestClass>,
    pub cache_status: Option<CacheStatus>,
    pub trace: Option<Rc<TraceContext>>,
}

impl AccessLogRecord {
    pub(super) fn get_route(&self) -> Option<&Route> {
        Some(&self.worker_context.runtime_config.routes[self.route_index?])
    }

    pub(super) fn get_host(&self) -> Option<&[u8]> {
        let uri_host = self.uri.authority().map(|authority| authority.host().as_bytes());
        uri_host.or(get_header_bytes(&self.host))
    }

    pub(super) fn format_class(&self) -> Option<String> {
        self.get_route()?.as_proxy_action()?.classifier.lookup_class_text(self.class?)
    }

    pub(super) fn format_client_address(&self) -> Cow<'_, str> {
        match self.client_address == self.peer.address {
            true => self.peer.address_text.as_str().into(),
            false => self.client_address.to_string().into(),
        }
    }

    pub(super) fn get_target(&self) -> &[u8] {
        self.uri.path_and_query().map_or("-", |target| target.as_str()).as_bytes()
    }

    pub(super) fn get_protocol_name(&self) -> &'static str {
        match self.version {
            Version::HTTP_10 => "HTTP/1.0",
            Version::HTTP_2 => "HTTP/2.0",
            _ => "HTTP/1.1",
        }
    }
}

impl Drop for AccessLogRecord {
    fn drop(&mut self) {
        // A request that outlives a reload is written to the current log, which may be a new file.
        for batch in &self.worker.get_context().log_batches {
            batch.borrow_mut().append_record(self);
        }
        if let Some(trace) = &self.trace {
            self.worker_context.stores.spans.push(self.build_server_span(trace));
        }
    }
}

fn get_header_bytes(value: &Option<HeaderValue>) -> Option<&[u8]> {
    value.as_ref().map(HeaderValue::as_bytes)
}

impl LineFormatter<'_> {
    fn write_json(
        &mut self,
        record: &AccessLogRecord,
        timestamp: &str,
        millis: u64,
        duration_micros: u64,
        class_text: Option<&str>,
    ) -> &mut Self {
        let host = record.get_host();
        let route = record.get_route().map(|route| route.name.as_bytes());
        self.write_raw(r#"{"time":""#).write_raw(timestamp).write_thousandths(millis);
        self.write_raw(r#"Z","client":""#).write_raw(&record.format_client_address());
        self.write_raw(r#"","method":""#).write_escaped(record.method.as_str().as_bytes());
        self.write_raw(r#"","path":""#).write_url(record.get_target());
        self.write_raw(r#"","protocol":""#).write_raw(record.get_protocol_name());
        self.write_raw(r#"","status":"#).write_raw(record.status.as_str());
        self.write_raw(r#","bytes":"#).write_number(record.body_bytes);
        self.write_raw(r#","request_bytes":"#).write_number(record.request_bytes);
        for (key, micros) in [
            (r#","duration_ms":"#, Some(duration_micros)),
            (r#","queue_ms":"#, record.timing.queue_micros),
            (r#","upstream_ms":"#, record.timing.upstream_micros),
        ] {
            if let Some(micros) = micros {
                self.write_raw(key).write_number(micros / 1000).write_thousandths(micros % 1000);
            }
        }
        self.write_raw(r#","outcome":""#).write_raw(record.outcome);
        let endpoint = record.endpoint.as_ref().map(|endpoint| endpoint.name().as_bytes());
        let own_trace_id = record.trace.as_ref().map(|trace| trace.format_trace_id());
        let trace_id = own_trace_id.as_ref().map(String::as_bytes).or_else(|| {
            get_header_bytes(&record.traceparent).and_then(|traceparent| traceparent.get(3..35))
        });
        for (key, value) in [
            (r#"","host":""#, host),
            (r#"","route":""#, route),
            (r#"","class":""#, class_text.map(str::as_bytes)),
            (r#"","endpoint":""#, endpoint),
            (r#"","retried":""#, record.retry_reason.map(str::as_bytes)),
            (r#"","standing":""#, record.shed_standing.map(|standing| standing.label().as_bytes())),
            (r#"","request_id":""#, Some(record.request_id.as_bytes())),
            (r#"","trace_id":""#, trace_id),
            (r#"","user_agent":""#, get_header_bytes(&record.user_agent)),
        ] {
            if let Some(value) = value {
                self.write_raw(key).write_escaped(value);
            }
        }
        if let Some(referer) = get_header_bytes(&record.referer) {
            self.write_raw(r#"","referer":""#).write_url(referer);
        }
        self.write_raw("\"}\n")
    }

    /// Apache's combined format, followed by the outcome unless it is `served`, by any retry
    /// reason, and by the caller's standing if the request was shed.
    fn write_combined(&mut self, record: &AccessLogRecord, timestamp: &str) -> &mut Self {
        let referer = get_header_bytes(&record.referer).unwrap_or(b"-");
        let user_agent = get_header_bytes(&record.user_agent).unwrap_or(b"-");
        self.write_raw(&record.format_client_address());
        self.write_raw(" - - [").write_raw(timestamp).write_raw("] \"");
        self.write_escaped(record.method.as_str().as_bytes());
        self.write_raw(" ").write_url(record.get_target());
        self.write_raw(" ").write_raw(record.get_protocol_name());
        self.write_raw("\" ").write_raw(record.status.as_str());
        self.write_raw(" ").write_number(record.body_bytes);
        self.write_raw(" \"").write_url(referer);
        self.write_raw("\" \"").write_escaped(user_agent).write_raw("\"");
        if record.outcome != RequestOutcome::Served.label() {
            self.write_raw(" outcome=").write_raw(record.outcome);
        }
        if let Some(reason) = record.retry_reason {
            self.write_raw(" retried=").write_raw(reason);
        }
        if let Some(standing) = record.shed_standing {
            self.write_raw(" standing=").write_raw(standing.label());
        }
        self.write_raw("\n")
    }
}

impl LogBatch {
    fn append_record(&mut self, record: &AccessLogRecord) {
        let duration = record.started_at.elapsed();
        let started_at = jiff::Timestamp::now() - duration;
        if self.timestamp_second != started_at.as_second() {
            let pattern = match self.format {
                LogFormat::Json => "%Y-%m-%dT%H:%M:%S",
                LogFormat::Combined => "%d/%b/%Y:%H:%M:%S +0000",
            };
            self.timestamp_second = started_at.as_second();
            self.timestamp_text = started_at.strftime(pattern).to_string();
        }
        if self.class_texts.len() >= MAX_CACHED_CLASS_COUNT {
            self.class_texts.clear();
        }
        let class_text =
            record.class.filter(|_| self.format == LogFormat::Json).and_then(|class| {
                self.class_texts.entry(class).or_insert_with(|| record.format_class()).as_deref()
            });
        let mut formatter = LineFormatter { bytes: &mut self.bytes, format: self.format };
        let timestamp = &self.timestamp_text;
        let duration_micros = duration.as_micros() as u64;
        match self.format {
            LogFormat::Json => formatter.write_json(
                record,
                timestamp,
                started_at.subsec_millisecond() as u64,
                duration_micros,
                class_text,
            ),
            LogFormat::Combined => formatter.write_combined(record, timestamp),
        };
        self.line_count += 1;
        if self.bytes.len() >= MAX_BATCH_BYTES {
            self.flush();
        }
    }
}
