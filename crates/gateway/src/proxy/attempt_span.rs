//! The client span of one attempt at an upstream. It ends at the response head.

use std::rc::Rc;

use http::{HeaderMap, StatusCode};
use seawall_policy::refusal::Refusal;

use super::RequestContext;
use crate::spans::{SpanBuilder, SpanId, TraceContext};
use crate::state::worker_context::WorkerContext;
use crate::upstream::{Endpoint, Upstream};

/// `Drop` exports it, so an attempt that is cancelled has a span too.
pub(super) struct AttemptSpan {
    span: SpanBuilder,
    id: SpanId,
    trace: Rc<TraceContext>,
    worker_context: Rc<WorkerContext>,
    is_finished: bool,
}

impl AttemptSpan {
    /// Returns `None` unless the request is sampled.
    #[cold]
    pub(super) fn start(
        context: &RequestContext,
        upstream: &Upstream,
        endpoint: &Endpoint,
        previous_attempt_count: u32,
    ) -> Option<Box<Self>> {
        let trace = context.trace.clone()?;
        let worker_context = context.worker_context.clone();
        let id = SpanId::generate(&mut worker_context.rng.borrow_mut());
        let mut span = trace.start_client_span(id, &context.head.method);
        span.set_address("server.address", "server.port", endpoint.name());
        span.set_text("seawall.upstream", upstream.name.as_bytes());
        if previous_attempt_count > 0 {
            span.set_number("http.request.resend_count", previous_attempt_count.into());
        }
        Some(Box::new(Self { span, id, trace, worker_context, is_finished: false }))
    }

    /// Makes this span the parent of the upstream's spans.
    pub(super) fn inject_context(&self, headers: &mut HeaderMap) {
        self.trace.inject_context(self.id, headers);
    }

    pub(super) fn finish(mut self: Box<Self>, result: Result<StatusCode, Refusal>) {
        self.is_finished = true;
        match result {
            Ok(status) => {
                self.span.set_number("http.response.status_code", status.as_u16().into());
                if status.is_client_error() || status.is_server_error() {
                    self.span.set_error(status.as_str());
                }
            }
            Err(refusal) => self.span.set_error(refusal.label()),
        }
    }
}

impl Drop for AttemptSpan {
    fn drop(&mut self) {
        if !self.is_finished {
            self.span.set_error("abandoned");
        }
        self.worker_context.stores.spans.push(std::mem::take(&mut self.span));
    }
}
