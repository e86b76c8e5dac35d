//! Builds the access log record of a request.

use crate::downstream::access_log_record::AccessLogRecord;
use crate::proxy::RequestContext;
use crate::runtime_config::{RequestOutcome, UpstreamTiming};
use crate::state::worker::Worker;
use http::StatusCode;
use http::header;
use std::rc::Rc;

impl AccessLogRecord {
    pub(crate) fn new(
        context: &RequestContext,
        worker: &Rc<Worker>,
        outcome: RequestOutcome,
        status: StatusCode,
        timing: UpstreamTiming,
    ) -> Box<Self> {
        let clone_header = |name| context.head.headers.get(name).cloned();
        Box::new(Self {
            outcome: outcome.label(),
            body_bytes: 0,
            worker_context: context.worker_context.clone(),
            worker: worker.clone(),
            peer: context.peer.clone(),
            client_address: context.info.client_address,
            started_at: context.started_at,
            method: context.head.method.clone(),
            uri: context.head.uri.clone(),
            version: context.head.version,
            host: clone_header(header::HOST),
            referer: clone_header(header::REFERER),
            user_agent: clone_header(header::USER_AGENT),
            traceparent: clone_header(crate::util::request_head::TRACEPARENT),
            request_id: context.info.request_id.clone(),
            status,
            route_index: context.route_index,
            endpoint: context.state.endpoint.take(),
            retry_reason: context.state.retry_reason.get(),
            shed_standing: context.state.shed_standing,
            request_bytes: context.count_request_bytes(),
            timing,
            class: context.state.class,
            cache_status: context.state.cache_status.get(),
            trace: context.trace.clone(),
        })
    }
}
