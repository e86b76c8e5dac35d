//! A request together with its downstream connection: response finalization, metrics and logging.

use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header};
use seawall_policy::response_progress::BodyEnd;
use seawall_wire::IncomingBody;

use super::compression::compress_response;
use super::refusal::build_response;
use super::request_body::ReplayBody;
use super::request_stats::RequestStats;
use super::response_headers::add_response_headers;
use super::streaming_body::StreamingBody;
use super::{DownstreamBody, ProxyResult, RequestContext, ResponseBody};
use crate::buffer::ByteQueue;
use crate::downstream::access_log_record::AccessLogRecord;
use crate::downstream::connection_state::{ActiveRequestGuard, ConnectionState};
use crate::downstream::interim::InterimSender;
use crate::downstream::tunnel::Tunnel;
use crate::runtime_config::{RequestOutcome, Route};
use crate::spans::TraceContext;
use crate::util::request_key::mask_to_subscriber;

/// Invariant: a request is counted and logged exactly once, by `finish`, or as abandoned by `Drop`.
pub(super) struct DownstreamRequest<'a> {
    pub(super) context: RequestContext,
    connection: &'a ConnectionState,
    is_recorded: bool,
}

impl<'a> DownstreamRequest<'a> {
    #[inline]
    pub(super) fn new(
        request: Request<IncomingBody>,
        connection: &'a std::rc::Rc<ConnectionState>,
        interim_sender: InterimSender,
    ) -> Self {
        let (head, body) = request.into_parts();
        let mut context =
            RequestContext::new(connection.worker.get_context(), connection.peer.clone(), head);
        context.interim_sender = interim_sender;
        context.accepts_encoded_headers =
            context.head.version != Version::HTTP_2 && context.head.method != Method::HEAD;
        context.request_body = ReplayBody::new(body, &context, connection);
        if let Some(tracing) = &context.worker_context.runtime_config.config.tracing {
            let rng = &mut context.worker_context.rng.borrow_mut();
            context.trace =
                TraceContext::sample(&context.head.headers, tracing.sample_ratio.0, rng);
        }
        Self { context, connection, is_recorded: false }
    }

    pub(super) fn finish(
        &mut self,
        result: ProxyResult,
        request_guard: ActiveRequestGuard,
    ) -> Response<DownstreamBody> {
        let (outcome, mut should_close) = match result {
            Ok(_) => (self.context.state.outcome.get(), false),
            Err(refusal) => (RequestOutcome::Refused(refusal), refusal.ends_connection()),
        };
        should_close |= self.connection.worker.is_draining();
        let mut response = result.unwrap_or_else(|refusal| build_response(refusal, &self.context));
        // A HEAD response has no body, so it ends here.
        if self.context.head.method == Method::HEAD
            && let Some(mut body) = response.body().as_undecided()
        {
            body.finish(BodyEnd::Complete(None));
        }
        let status = response.status();
        let mut log_record = self.record_outcome(outcome, status, Some(response.body()));

        let context = &mut self.context;
        let upgraded = response.body().as_streaming().and_then(|mut body| body.take_upgraded());
        let tunnel_permits = upgraded
            .is_some()
            .then(|| Box::new(std::mem::replace(response.body_mut(), bytes::Bytes::new().into())));
        let headers = response.headers_mut();
        if let Some(((upstream, idle_timeout), permits)) = upgraded.zip(tunnel_permits) {
            headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
            let tunnel =
                Tunnel { upstream, idle_timeout, log_record: log_record.take(), _permits: permits };
            self.connection.tunnel.replace(Some(Box::new(tunnel)));
        } else if should_close && context.head.version != Version::HTTP_2 {
            headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        let (mut head, mut body) = response.into_parts();
        add_response_headers(&mut head, context, outcome);
        let route = context.get_route();
        if let ResponseBody::Streaming(streaming) = &body
            && route.and_then(Route::as_proxy_action).is_some_and(|action| action.buffers_bodies)
        {
            let budget = context.worker_context.stores.buffers.clone();
            let client = mask_to_subscriber(context.info.client_address);
            StreamingBody::enable_read_ahead(streaming, ByteQueue::new(budget, client));
        }
        let is_refusal = matches!(outcome, RequestOutcome::Refused(_));
        let compressor = (route.is_some_and(|route| route.compresses_responses) && !is_refusal)
            .then(|| {
                compress_response(
                    context,
                    &mut head,
                    &mut body,
                    self.connection.worker.is_short_of_cpu(),
                )
            })
            .flatten();
        seawall_wire::recycle_headers(std::mem::take(&mut context.head.headers));
        if context.head.method == Method::HEAD
            && let ResponseBody::Buffered(bytes) = &mut body
            && let length @ 1.. = std::mem::take(bytes).len()
        {
            head.headers.insert(header::CONTENT_LENGTH, length.into());
        }
        Response::from_parts(head, DownstreamBody::new(body, compressor, log_record, request_guard))
    }

    /// A successful response is counted when its `body` ends.
    fn record_outcome(
        &mut self,
        outcome: RequestOutcome,
        status: StatusCode,
        body: Option<&ResponseBody>,
    ) -> Option<Box<AccessLogRecord>> {
        self.is_recorded = true;
        let context = &self.context;
        let worker = &self.connection.worker;
        let stats = RequestStats::new(context, worker.index, body.is_some().then_some(status));
        let timing = stats.record.timing;
        match body.and_then(ResponseBody::as_undecided) {
            Some(mut body) if outcome == RequestOutcome::Served => body.stats = Some(stats),
            _ => stats.record(outcome),
        }
        context
            .needs_record()
            .then(|| AccessLogRecord::new(context, worker, outcome, status, timing))
    }
}

impl Drop for DownstreamRequest<'_> {
    fn drop(&mut self) {
        if !self.is_recorded {
            // 499 is nginx's status for a client disconnect, which log tools recognize.
            self.record_outcome(
                RequestOutcome::Abandoned,
                StatusCode::from_u16(499).unwrap_or_default(),
                None,
            );
        }
    }
}
