//! The server span of a request, with the attributes of OpenTelemetry's HTTP conventions.

use super::access_log_record::AccessLogRecord;
use crate::runtime_config::RequestOutcome;
use crate::spans::{SpanBuilder, TraceContext};
use crate::util::log::line_formatter::redact_secrets;

impl AccessLogRecord {
    #[cold]
    pub(super) fn build_server_span(&self, trace: &TraceContext) -> SpanBuilder {
        let class_text = self.format_class();
        let template = class_text.as_deref().and_then(|text| Some(text.split_once(' ')?.1));
        let mut span = trace.start_server_span(&self.method, template, self.started_at.elapsed());
        let target = redact_secrets(&String::from_utf8_lossy(self.get_target()));
        let (path, query) =
            target.split_once('?').map_or((&*target, None), |(path, query)| (path, Some(query)));
        let client_address = self.format_client_address();
        let scheme = if self.peer.is_tls { "https" } else { "http" };
        let version = self.get_protocol_name().trim_start_matches("HTTP/").replace("2.0", "2");
        for (key, text) in [
            ("url.scheme", Some(scheme)),
            ("url.path", Some(path)),
            ("url.query", query),
            ("http.route", template),
            ("client.address", Some(&*client_address)),
            ("network.protocol.version", Some(&*version)),
            ("seawall.route", self.get_route().map(|route| &*route.name)),
            ("seawall.outcome", Some(self.outcome)),
            ("seawall.cache", self.cache_status.map(|status| status.label())),
            ("seawall.standing", self.shed_standing.map(|standing| standing.label())),
        ] {
            if let Some(text) = text {
                span.set_text(key, text.as_bytes());
            }
        }
        span.set_text("seawall.request_id", self.request_id.as_bytes());
        if let Some(host) = self.get_host() {
            span.set_address("server.address", "server.port", &String::from_utf8_lossy(host));
        }
        if let Some(user_agent) = &self.user_agent {
            span.set_text("user_agent.original", user_agent.as_bytes());
        }
        if let Some(micros) = self.timing.queue_micros {
            span.set_milliseconds("seawall.queue_ms", micros);
        }
        span.set_number("http.response.status_code", self.status.as_u16().into());
        let has_failed_body =
            [RequestOutcome::UpstreamError.label(), "cut_short"].contains(&self.outcome);
        if self.status.is_server_error() || has_failed_body {
            span.set_error(self.outcome);
        }
        span
    }
}
