//! Sends an admitted request upstream: endpoint selection, attempts and safe retries.

use std::future::pending;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use http::Response;
use seawall_policy::admission::Backpressure;
use seawall_policy::balance::PickContext;
use seawall_policy::breaker::FailureCause;
use seawall_policy::request_class::RequestClass;
use seawall_policy::response_progress::ResponseKind;
use seawall_policy::retry::{AttemptFailure, RetryContext};
use seawall_policy::{Outcome, Time, http_semantics};
use seawall_wire::{DeadlineTimer, Error, IncomingBody, Protocol};

use super::attempt_span::AttemptSpan;
use super::breaker_permit::BreakerPermit;
use super::deadline::Deadline;
use super::location::rewrite_redirects;
use super::request_body::ReplayBody;
use super::response_permits::ResponsePermits;
use super::route::ProxyRoute;
use super::streaming_body::StreamingBody;
use super::upstream_body::UpstreamBody;
use super::upstream_head::UpstreamHead;
use super::{ProxyResult, RequestContext, ResponseBody};
use crate::faults::{self, FaultOutcome};
use crate::runtime_config::RequestOutcome;
use crate::upstream::{AdmissionPermit, Endpoint, InFlightGuard, Upstream};
use crate::util::clock;
use seawall_policy::refusal::Refusal;

/// A streamed upload that takes longer is limited by its client and uses no upstream capacity, so its
/// permits are paused. Pausing them immediately would admit a whole queue of small uploads at
/// once.
const UPLOAD_GRACE_PERIOD: Duration = Duration::from_millis(10);

/// An endpoint that ends each connection after some requests can turn a stream away repeatedly.
const MAX_HTTP2_RESEND_COUNT: u32 = 8;

/// A request's permits from its route's bulkhead and its upstream's admission controller.
#[derive(Default)]
pub(super) struct AdmissionPermits<'a> {
    pub(super) route: Option<AdmissionPermit<'a>>,
    pub(super) upstream: Option<AdmissionPermit<'a>>,
}

impl<'a> AdmissionPermits<'a> {
    fn iter_mut(&mut self) -> impl Iterator<Item = &mut AdmissionPermit<'a>> {
        self.upstream.iter_mut().chain(&mut self.route)
    }
}

pub(super) struct UpstreamRequest<'a> {
    pub(super) context: &'a RequestContext,
    pub(super) route: &'a ProxyRoute,
    pub(super) upstream: &'a Arc<Upstream>,
    /// The path and query after the route's `rewrite`.
    pub(super) rewritten_target: Option<&'a str>,
    pub(super) shard_hash: Option<u64>,
    pub(super) class: RequestClass,
    pub(super) permits: AdmissionPermits<'a>,
    pub(super) breaker_permit: BreakerPermit<'a>,
    pub(super) deadline: Deadline,
    pub(super) now: Time,
    pub(super) attempt_span: Option<Box<AttemptSpan>>,
}

/// The reason why an attempt produced no response.
enum AttemptError {
    Transport(Error),
    /// Never retried.
    Terminal(Refusal, Outcome),
}

/// How the wait for a request body ended.
enum UploadWait<T> {
    /// The client has sent the whole body.
    BodyComplete,
    /// The attempt finished before the end of the body.
    EarlyResult(T),
}

type AttemptResult = Result<Response<IncomingBody>, AttemptError>;

/// Whether the response continues after its head, as a body or as a tunnel.
fn has_pending_body(result: &AttemptResult) -> bool {
    result.as_ref().is_ok_and(|response| response.body().is_pending())
}

impl<'a> UpstreamRequest<'a> {
    pub(super) async fn run(&mut self) -> ProxyResult {
        self.upstream.retry_budget.deposit();
        let mut tried_endpoints = Vec::new();
        let mut attempt_count = 0;
        let mut in_flight = self.pick_endpoint(&tried_endpoints).ok_or(Refusal::NoEndpoint)?;
        let (result, outcome) = loop {
            if self.context.trace.is_some() {
                let endpoint = in_flight.endpoint();
                self.attempt_span =
                    AttemptSpan::start(self.context, self.upstream, endpoint, attempt_count);
            }
            let result = self.send_attempt(&mut in_flight).await;
            self.now = clock::now();
            if let Some(span) = self.attempt_span.take() {
                span.finish(match &result {
                    Ok(response) => Ok(response.status()),
                    Err(AttemptError::Transport(error)) => {
                        Err(super::refusal::from_transport_error(error))
                    }
                    Err(AttemptError::Terminal(refusal, _)) => Err(*refusal),
                });
            }
            attempt_count += 1;
            let (outcome, failure) = self.classify_attempt(&result, in_flight.endpoint());
            let is_unreachable =
                failure == Some(AttemptFailure::NotSent) && outcome != Outcome::Ignored;
            let is_rejected = self.classify_backpressure(&result).is_some();
            self.breaker_permit.set_failure_cause(match result {
                _ if is_rejected => Some(FailureCause::Backpressure),
                Err(AttemptError::Transport(Error::Connect(_))) => {
                    Some(FailureCause::ConnectionRefused)
                }
                _ => None,
            });
            if outcome == Outcome::Success && !is_rejected && has_pending_body(&result) {
                break (result, None);
            }
            in_flight.finish(self.now, outcome, is_unreachable);
            let Some(failure) = failure else { break (result, Some(outcome)) };
            tried_endpoints.push(in_flight.endpoint().clone());
            match Box::pin(self.prepare_retry(failure, attempt_count, &tried_endpoints)).await {
                Some(next_attempt) => in_flight = next_attempt,
                None => break (result, Some(outcome)),
            }
        };
        // An error response ends at its head, because a fallback may need the same permits.
        if let Some(outcome) = outcome {
            let backpressure = self.classify_backpressure(&result);
            for permit in self.permits.iter_mut() {
                permit.mark_backpressure(backpressure);
                permit.finish(self.now, outcome);
            }
            self.breaker_permit.finish(self.now, outcome);
        }
        let state = &self.context.state;
        state.responded_at.set(Some(self.now));
        state.outcome.set(if outcome.is_none_or(|outcome| outcome == Outcome::Success) {
            RequestOutcome::Served
        } else {
            RequestOutcome::UpstreamError
        });
        match result {
            Ok(mut response) => {
                in_flight.endpoint().get_server_detector().record_response(self.now, &response);
                let action = self.route.get_action();
                rewrite_redirects(&mut response, self.context, action, in_flight.endpoint());
                Ok(self.wrap_body(response, &mut in_flight))
            }
            Err(AttemptError::Transport(Error::RequestBody(_))) => {
                let failure = self.context.request_body.as_ref().and_then(ReplayBody::get_failure);
                Err(failure.unwrap_or(Refusal::BadBody))
            }
            // This attempt was unsent, but a previous one may have been processed.
            Err(AttemptError::Transport(error))
                if error.is_unsent() && state.may_have_side_effect() =>
            {
                Err(Refusal::Broken)
            }
            Err(AttemptError::Transport(error)) => {
                Err(super::refusal::from_transport_error(&error))
            }
            Err(AttemptError::Terminal(refusal, _)) => Err(refusal),
        }
    }

    /// Moves the permits that are still held into the body of `response`, unless that is complete.
    fn wrap_body(
        &mut self,
        response: Response<IncomingBody>,
        in_flight: &mut InFlightGuard<'a>,
    ) -> Response<ResponseBody> {
        let (head, body) = response.into_parts();
        let body = match body.try_into_bytes() {
            Ok(bytes) => return Response::from_parts(head, bytes.into()),
            Err(body) => body,
        };
        let response = Response::from_parts(head, body);
        let kind = ResponseKind::from_response(&response, self.context.info.is_grpc);
        let permits = ResponsePermits {
            route: self.route.clone(),
            upstream: self.upstream.clone(),
            route_permit: self.permits.route.take().and_then(AdmissionPermit::detach),
            upstream_permit: self.permits.upstream.take().and_then(AdmissionPermit::detach),
            breaker_permit: self.breaker_permit.detach(self.now),
            attempt: in_flight.detach(),
        };
        response.map(|body| {
            let body = UpstreamBody::new(body, permits, self.context.request_body.clone());
            let caller_hash = self.context.caller_hash;
            ResponseBody::Streaming(StreamingBody::from_upstream(body, self.now, kind, caller_hash))
        })
    }

    /// Admission receives only the last attempt's backpressure. If a retry succeeds, the upstream
    /// as a whole had capacity, and one full or draining endpoint must not limit the others.
    fn classify_backpressure(&self, result: &AttemptResult) -> Option<Backpressure> {
        let RequestContext { info, caller_hash, .. } = self.context;
        match result {
            Ok(response) => {
                http_semantics::classify_backpressure(response, info.is_grpc, *caller_hash)
            }
            // `send_attempt` has already resent on a new connection, so this is not an idle close:
            // a reset at accept preceded the first write, or an HTTP/2 stream was refused.
            Err(AttemptError::Transport(Error::Unsent)) => Some(Backpressure::Unavailable),
            Err(AttemptError::Transport(error)) => {
                http_semantics::classify_connection_backpressure(error.get_io_error_kind()?)
            }
            Err(AttemptError::Terminal(..)) => None,
        }
    }

    fn build_pick_context<'b>(&self, excluded: &'b [Endpoint]) -> PickContext<'b, Endpoint> {
        let idempotent_write =
            matches!(self.context.head.method, http::Method::PUT | http::Method::DELETE);
        PickContext {
            hash_key: self.shard_hash,
            tried_endpoints: excluded,
            is_write: !self.is_repeatable(),
            is_idempotent_write: idempotent_write,
            expects_stream: http_semantics::expects_stream(&self.context.head.headers),
            class: self.class.into(),
        }
    }

    fn is_repeatable(&self) -> bool {
        self.context.head.method.is_idempotent() && !self.context.info.at_most_once
    }

    fn is_body_replayable(&self) -> bool {
        self.context.request_body.as_ref().is_none_or(ReplayBody::is_replayable)
    }

    /// Returns the outcome for health tracking, and the failure if a retry could succeed.
    fn classify_attempt(
        &self,
        result: &AttemptResult,
        endpoint: &Endpoint,
    ) -> (Outcome, Option<AttemptFailure>) {
        let error = match result {
            Ok(response) if self.context.is_upstream_error(response) => {
                return (
                    Outcome::Failure,
                    Some(AttemptFailure::Status(response.status().as_u16())),
                );
            }
            Ok(_) => return (Outcome::Success, None),
            Err(AttemptError::Terminal(_, outcome)) => {
                if *outcome == Outcome::Timeout {
                    self.upstream.log_warning(format_args!(
                        "endpoint {} sent no response headers within timeout={:?}",
                        endpoint.name(),
                        self.deadline.timeout()
                    ));
                }
                return (*outcome, None);
            }
            Err(AttemptError::Transport(Error::RequestBody(_))) => return (Outcome::Ignored, None),
            Err(AttemptError::Transport(error)) => error,
        };
        if let Some(resource) = error.exhausted_local_resource() {
            *self.upstream.state.exhausted_resource.lock() = Some(resource);
            let endpoint = endpoint.name();
            self.upstream.log_warning(format_args!(
                "cannot connect to {endpoint}: this host has no free {resource} ({error})"
            ));
            // Local ports are allocated per destination, so another endpoint may be reachable.
            return (Outcome::Ignored, Some(AttemptFailure::NotSent));
        }
        self.upstream.log_warning(format_args!("{}: {error}", endpoint.name()));
        match error {
            Error::ConnectTimeout => (Outcome::Timeout, Some(AttemptFailure::NotSent)),
            _ if error.is_unsent() => (Outcome::Failure, Some(AttemptFailure::NotSent)),
            Error::MalformedResponse(_) | Error::HeadTooLarge => (Outcome::Failure, None),
            _ => (Outcome::Failure, Some(AttemptFailure::NoResponse)),
        }
    }

    fn pick_endpoint(&self, excluded: &[Endpoint]) -> Option<InFlightGuard<'a>> {
        self.context.pick_endpoint(self.now, self.upstream, self.build_pick_context(excluded))
    }

    /// If the retry policy allows a retry, sleeps for the backoff and picks the next endpoint.
    async fn prepare_retry(
        &mut self,
        failure: AttemptFailure,
        attempt_count: u32,
        tried_endpoints: &[Endpoint],
    ) -> Option<InFlightGuard<'a>> {
        let state = &self.upstream.state;
        let retry_context = RetryContext {
            failure,
            is_idempotent: self.is_repeatable(),
            is_replayable: self.is_body_replayable(),
            attempt_count,
            has_untried_endpoint: state
                .balancer
                .has_alternative(&self.build_pick_context(tried_endpoints)),
            is_overloaded: state.admission.get_waiter_count() > 0,
            remaining_time: self.deadline.expires_at() - self.now,
        };
        let decision = self
            .upstream
            .retry_budget
            .try_retry(&mut self.context.worker_context.rng.borrow_mut(), retry_context);
        state.record_retry_decision(decision.map_or_else(|reason| reason.label(), |_| "sent"));
        let backoff = decision.ok()?;
        if !backoff.is_zero() {
            tokio::time::sleep(backoff).await;
            self.now = clock::now();
        }
        let excluded = if retry_context.has_untried_endpoint { tried_endpoints } else { &[] };
        // An HTTP/2 upload continues in another task, and may have exceeded the replay buffer
        // during the backoff.
        if !self.is_body_replayable() {
            return None;
        }
        let in_flight = self.pick_endpoint(excluded)?;
        // The failed attempt and the backoff are not part of the latency that admission samples.
        for permit in self.permits.iter_mut() {
            permit.pause(self.now);
            permit.resume(self.now);
        }
        self.context.state.retry_reason.set(Some(match failure {
            AttemptFailure::NotSent => "unsent",
            AttemptFailure::NoResponse => "no_answer",
            AttemptFailure::Status(_) => "status",
        }));
        Some(in_flight)
    }

    async fn send_attempt(&mut self, in_flight: &mut InFlightGuard<'a>) -> AttemptResult {
        let context = self.context;
        if context.needs_record() {
            context.state.endpoint.set(Some(in_flight.endpoint().clone()));
        }
        let header_rules = &self.route.get_action().request_headers;
        let pool = context.select_pool(self.upstream, in_flight.endpoint(), Some(header_rules));
        let mut resend_count = 0;
        loop {
            let timeout_header = self.deadline.build_timeout_header(self.now, context.info.is_grpc);
            let upstream_head = UpstreamHead::new(
                context,
                self.route.get_action(),
                self.upstream,
                self.rewritten_target,
                timeout_header.as_ref(),
                self.attempt_span.as_deref(),
            );
            let head = upstream_head.as_head();
            let now = clock::to_instant(self.now);
            let body = context
                .request_body
                .as_ref()
                .map(|request_body| request_body.open_reader(context, self.route, now));
            let fault = context
                .worker_context
                .faults
                .find_request_effect(in_flight.endpoint().name(), &context.head.headers);
            let mut send_future = pin!(async {
                if let Some(fault) = fault {
                    match Box::pin(faults::apply_to_request(fault)).await {
                        FaultOutcome::Proceed => {}
                        FaultOutcome::Respond(response) => return Ok(response),
                        FaultOutcome::Fail(error) => return Err(error),
                    }
                }
                pool.send(&head, body, now).await
            });

            self.breaker_permit.set_sent_at(Some(self.now));
            context.state.begin_attempt();
            let upload_wait = match &context.request_body {
                Some(request_body) if !request_body.has_ended() => {
                    Box::pin(self.wait_for_upload(request_body, send_future.as_mut(), in_flight))
                        .await?
                }
                _ => UploadWait::BodyComplete,
            };
            let result = match upload_wait {
                UploadWait::EarlyResult(result) => result,
                UploadWait::BodyComplete => tokio::select! {
                    biased;
                    result = send_future => result,
                    () = DeadlineTimer::new(clock::to_instant(self.deadline.expires_at())) => {
                        let outcome = self.deadline.get_timeout_outcome();
                        return Err(AttemptError::Terminal(Refusal::Timeout, outcome));
                    }
                },
            };
            if result.as_ref().is_err_and(Error::is_unsent) {
                context.state.finish_unsent_attempt();
            } else {
                context.state.finish_sent_attempt();
            }
            // The endpoint closed an idle connection just as it was reused. That race is not an
            // endpoint failure.
            let is_idle_close_race = matches!(result, Err(Error::Unsent))
                || matches!(result, Err(Error::StaleConnection)) && self.is_repeatable();
            let max_resend_count = match head.protocol {
                Protocol::Http1 => 1,
                Protocol::Http2 => MAX_HTTP2_RESEND_COUNT,
            };
            resend_count += 1;
            if !is_idle_close_race || resend_count > max_resend_count || !self.is_body_replayable()
            {
                return result.map_err(AttemptError::Transport);
            }
            pool.close_idle();
            context.state.retry_reason.set(Some("stale_connection"));
        }
    }

    /// Polls `send_future` until the client has sent the whole body, or until it completes first.
    async fn wait_for_upload<T>(
        &mut self,
        request_body: &ReplayBody,
        mut send_future: Pin<&mut impl Future<Output = T>>,
        in_flight: &mut InFlightGuard<'a>,
    ) -> Result<UploadWait<T>, AttemptError> {
        tokio::select! {
            biased;
            result = &mut send_future => return Ok(UploadWait::EarlyResult(result)),
            () = request_body.wait_for_end() => return Ok(UploadWait::BodyComplete),
            () = request_body.wait_for_grace_period(UPLOAD_GRACE_PERIOD) => {}
            () = DeadlineTimer::new(clock::to_instant(self.deadline.expires_at())) => {
                return Err(AttemptError::Terminal(Refusal::Timeout, self.deadline.get_timeout_outcome()));
            }
        }
        let paused_at = clock::now();
        // A buffered body is limited by the upstream, so only the deadline is paused for it.
        let is_streamed = !request_body.is_buffered();
        if is_streamed {
            for permit in self.permits.iter_mut() {
                permit.pause(paused_at);
            }
            in_flight.finish(paused_at, Outcome::Ignored, false);
            self.breaker_permit.set_sent_at(None);
        }

        let stall_timeout = self.route.get_action().stall_timeout;
        let client_deadline = async {
            match self.deadline.get_client_deadline() {
                Some(deadline) => DeadlineTimer::new(clock::to_instant(deadline)).await,
                None => pending().await,
            }
        };
        let upload_wait = tokio::select! {
            biased;
            result = send_future => UploadWait::EarlyResult(result),
            () = request_body.wait_for_end() => UploadWait::BodyComplete,
            refusal = request_body.wait_for_stall(stall_timeout, self.deadline.timeout()) => {
                let is_upstream_stall = refusal == Refusal::Timeout;
                let outcome = if is_upstream_stall { Outcome::Timeout } else { Outcome::Ignored };
                return Err(AttemptError::Terminal(refusal, outcome));
            }
            () = client_deadline => {
                return Err(AttemptError::Terminal(Refusal::Timeout, Outcome::Ignored));
            }
        };
        self.now = clock::now();
        self.deadline.extend(self.now - paused_at);
        if !is_streamed {
            return Ok(upload_wait);
        }
        in_flight.resume(self.now, self.build_pick_context(&[]));
        // A response that precedes the end of the upload yields no latency sample.
        if matches!(upload_wait, UploadWait::BodyComplete) {
            for permit in self.permits.iter_mut() {
                permit.resume(self.now);
            }
            self.breaker_permit.set_sent_at(Some(self.now));
        } else {
            in_flight.exclude_from_latency();
        }
        Ok(upload_wait)
    }
}
