//! The context and mutable state of one request, independent of its downstream connection.

use crate::downstream::peer::Peer;
use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use seawall_policy::Time;
use seawall_policy::admission::Standing;
use seawall_policy::request_class::RequestClass;
use seawall_wire::InterimSink;
use tokio::time::Instant;

use super::header_sanitizer::RequestInfo;
use super::rate_limit::RateLimitGrants;
use super::request_body::ReplayBody;
use crate::cache::status::{CacheStatus, StatusDetails};
use crate::downstream::interim::InterimSender;
use crate::runtime_config::{HeaderRules, RequestOutcome, Route, UpstreamTiming};
use crate::spans::TraceContext;
use crate::state::worker_context::WorkerContext;
use crate::upstream::Endpoint;
use crate::util::clock;
use crate::util::proxy_headers::ProxyHeaderSet;
use crate::util::template::RequestValues;

/// The input of every stage of the request path. It owns no connection, so work that must outlive
/// the client can continue with [`RequestContext::fork`].
pub(crate) struct RequestContext {
    pub worker_context: Rc<WorkerContext>,
    pub peer: Rc<Peer>,
    pub started_at: Instant,
    /// The cached current time. Each stage updates it after waiting, which saves the other stages a
    /// clock read.
    pub now: Time,
    pub head: Parts,
    pub info: RequestInfo,
    /// The hash of the caller key, or of the address if there is no key. It is identical on all
    /// gateways, and not collision-resistant.
    pub caller_hash: u64,
    pub has_caller_key: bool,
    /// Whether the response may have [`EncodedHeaders`](seawall_wire::EncodedHeaders). A stage
    /// that reads, changes or stores the response's headers must clear this beforehand.
    pub(super) accepts_encoded_headers: bool,
    pub(super) request_body: Option<ReplayBody>,
    /// The size of the body that [`Self::fork`] has moved.
    forked_body_bytes: u64,
    pub(super) interim_sender: InterimSender,
    /// The index into the runtime config's `routes`, set by routing. It is for statistics, the
    /// access log and response header rules, which also handle unrouted requests. A stage after
    /// routing takes a `ProxyRoute` instead.
    pub route_index: Option<usize>,
    /// Set if the request is sampled for tracing.
    pub trace: Option<Rc<TraceContext>>,
    pub state: RequestState,
}

/// Whether a request may have had a side effect. At-most-once execution of writes depends on it:
/// fallbacks, idempotency claims and deferred delivery all consult it before a write can run again.
///
/// | From | Event | To |
/// |---|---|---|
/// | `NotSent` | `begin_attempt` | `InFlight` |
/// | `InFlight` | `finish_unsent_attempt` | `NotSent` |
/// | `InFlight` | `finish_sent_attempt` | `MaybeProcessed` |
/// | `InFlight` | `begin_attempt` (the previous attempt was cancelled) | `MaybeProcessed` |
/// | any | `mark_spooled` | `Spooled` |
///
/// Every other event leaves the state unchanged.
///
/// Invariant: the state is `NotSent` only if no upstream can have begun to process the request and
/// the spool cannot deliver it. An attempt leaves `NotSent` before its first byte is written, so a
/// timeout or cancellation at any `.await` preserves the invariant.
#[derive(Clone, Copy, Default, PartialEq)]
enum SideEffectState {
    /// No attempt was made, or every attempt is known to be unsent.
    #[default]
    NotSent,
    /// One attempt has begun and has no result. All previous attempts were unsent.
    InFlight,
    /// An upstream may have processed the request. A later unsent attempt does not revert this.
    MaybeProcessed,
    /// The spool has committed the request for deferred delivery, or may still commit it.
    Spooled,
}

/// The results that the stages record for one request.
#[derive(Default)]
pub(crate) struct RequestState {
    /// The outcome for metrics and logs. A refusal overrides it.
    pub outcome: Cell<RequestOutcome>,
    /// Private, so that only the transition methods below can change it.
    side_effect: Cell<SideEffectState>,
    pub cache_status: Cell<Option<CacheStatus>>,
    pub(super) cache_details: Cell<Option<Box<StatusDetails>>>,
    /// The endpoint of the last attempt. Recorded only for the access log or a trace.
    pub endpoint: Cell<Option<Endpoint>>,
    /// The reason for the last retry.
    pub retry_reason: Cell<Option<&'static str>>,
    /// Set when the request reaches the stages that protect an upstream.
    pub(super) class: Option<RequestClass>,
    /// When the request first reached admission control.
    pub(super) queued_at: Option<Time>,
    /// When the last attempt got its response head, or failed.
    pub(super) responded_at: Cell<Option<Time>>,
    /// When admission control first admitted the request.
    pub(super) admitted_at: Option<Time>,
    /// The caller's standing, if admission control or a bulkhead shed the request.
    pub(super) shed_standing: Option<Standing>,
    /// Headers to add to the response, whichever stage produces it.
    pub(super) response_headers: Vec<(HeaderName, HeaderValue)>,
    /// Whether `response_headers` has a credential, which no downstream cache may store.
    pub(super) has_session_cookie: bool,
    pub(super) rate_limit_grants: RateLimitGrants,
}

impl RequestState {
    /// A stage that has not finished counts until `now`.
    #[inline]
    pub(super) fn get_timing(&self, now: Time) -> UpstreamTiming {
        let measure_micros = |start: Option<Time>, end: Option<Time>| {
            Some(end.unwrap_or(now).as_nanos().saturating_sub(start?.as_nanos()) / 1000)
        };
        UpstreamTiming {
            queue_micros: measure_micros(self.queued_at, self.admitted_at),
            upstream_micros: measure_micros(self.admitted_at, self.responded_at.get()),
        }
    }

    /// Whether an upstream may have processed the request, or the spool may deliver it.
    pub(super) fn may_have_side_effect(&self) -> bool {
        self.side_effect.get() != SideEffectState::NotSent
    }

    /// Must be called before any byte of an attempt is written.
    pub(super) fn begin_attempt(&self) {
        self.side_effect.update(|previous| match previous {
            SideEffectState::NotSent => SideEffectState::InFlight,
            SideEffectState::InFlight => SideEffectState::MaybeProcessed,
            SideEffectState::MaybeProcessed | SideEffectState::Spooled => previous,
        });
    }

    /// Records that the endpoint provably did not process the current attempt.
    pub(super) fn finish_unsent_attempt(&self) {
        if self.side_effect.get() == SideEffectState::InFlight {
            self.side_effect.set(SideEffectState::NotSent);
        }
    }

    /// Records that the endpoint processed the current attempt, or may have.
    pub(super) fn finish_sent_attempt(&self) {
        if self.side_effect.get() == SideEffectState::InFlight {
            self.side_effect.set(SideEffectState::MaybeProcessed);
        }
    }

    /// Records that the spool has committed the request, or may still commit it.
    pub(super) fn mark_spooled(&self) {
        self.side_effect.set(SideEffectState::Spooled);
    }

    pub(super) fn has_retry_after(&self) -> bool {
        self.response_headers.iter().any(|(name, _)| name == http::header::RETRY_AFTER)
    }

    pub(super) fn update_cache_details(&self, update: impl FnOnce(&mut StatusDetails)) {
        let mut details = self.cache_details.take().unwrap_or_default();
        update(&mut details);
        self.cache_details.set(Some(details));
    }
}

impl RequestContext {
    /// Takes the place of sanitizing, for a head that the gateway has built or spooled itself.
    pub(super) fn inspect_trusted_head(&mut self) {
        self.info.present_headers = ProxyHeaderSet::from_names(self.head.headers.keys());
        self.info.has_connection_auth = self.peer.connection_auth.observe_request(&self.head, true);
    }

    #[inline]
    pub(super) fn new(worker_context: Rc<WorkerContext>, peer: Rc<Peer>, head: Parts) -> Self {
        let info = RequestInfo::from_request(&head, &peer, &worker_context);
        let started_at = Instant::now();
        let now = clock::from_instant(started_at);
        Self {
            worker_context,
            peer,
            started_at,
            now,
            caller_hash: 0,
            has_caller_key: false,
            head,
            info,
            accepts_encoded_headers: false,
            request_body: None,
            interim_sender: InterimSender::default(),
            forked_body_bytes: 0,
            route_index: None,
            trace: None,
            state: RequestState::default(),
        }
    }

    /// Clones the request for another task, and moves the body and the state into the clone.
    pub(super) fn fork(&mut self) -> Self {
        self.forked_body_bytes = self.count_request_bytes();
        Self {
            request_body: self.request_body.take(),
            state: std::mem::take(&mut self.state),
            ..self.clone_without_body()
        }
    }

    /// Clones the request with no body and a default state.
    pub(super) fn clone_without_body(&self) -> Self {
        Self {
            worker_context: self.worker_context.clone(),
            peer: self.peer.clone(),
            head: self.head.clone(),
            info: self.info.clone(),
            interim_sender: self.interim_sender.clone(),
            trace: self.trace.clone(),
            accepts_encoded_headers: false,
            request_body: None,
            state: RequestState::default(),
            ..*self
        }
    }

    pub(super) fn count_request_bytes(&self) -> u64 {
        self.request_body.as_ref().map_or(self.forked_body_bytes, ReplayBody::count_received_bytes)
    }

    /// Whether the request gets an access log record, from which its span is built too.
    pub(super) fn needs_record(&self) -> bool {
        self.worker_context.is_logging_enabled() || self.trace.is_some()
    }

    pub(super) fn get_route(&self) -> Option<&Route> {
        Some(&self.worker_context.runtime_config.routes[self.route_index?])
    }

    /// The rules for response headers, if there are any.
    pub(super) fn get_response_rules(&self) -> Option<&HeaderRules> {
        let global_rules = &self.worker_context.runtime_config.response_headers;
        let rules = self.get_route().map_or(global_rules, |route| &route.response_headers);
        Some(rules).filter(|rules| !rules.is_empty())
    }

    pub(super) fn get_values(&self) -> RequestValues<'_> {
        RequestValues {
            head: &self.head,
            client_address: self.info.client_address,
            is_tls: self.peer.is_tls,
            request_id: self.info.request_id.as_bytes(),
        }
    }

    /// Identifies the caller from what is known about the request so far.
    pub(super) fn update_caller(&mut self) {
        let caller = super::caller::identify_caller(self);
        let caller_hash = caller.hash();
        self.has_caller_key = matches!(caller, super::caller::Caller::Named(_));
        self.caller_hash = caller_hash;
    }

    pub(super) fn get_caller_key_hash(&self) -> Option<u64> {
        self.has_caller_key.then_some(self.caller_hash)
    }

    pub(super) fn add_response_header(
        &mut self,
        name: HeaderName,
        value: impl TryInto<HeaderValue>,
    ) {
        if let Ok(value) = value.try_into() {
            self.state.response_headers.push((name, value));
        }
    }

    /// Rounds `delay` up to at least one second, so that a compliant client does not retry early.
    pub(super) fn set_retry_after(&mut self, delay: Duration) {
        self.state.response_headers.retain(|(name, _)| name != http::header::RETRY_AFTER);
        self.add_response_header(http::header::RETRY_AFTER, super::round_up_seconds(delay).max(1));
    }

    pub(super) fn is_upstream_error<B>(&self, response: &Response<B>) -> bool {
        seawall_policy::http_semantics::is_upstream_error(response, self.info.is_grpc)
    }
}

impl InterimSink for RequestContext {
    fn send_interim(&self, status: StatusCode, headers: &HeaderMap) {
        let runtime_config = &self.worker_context.runtime_config;
        // nginx before 1.29 takes a 103 for the final response, and hangs.
        let is_direct =
            || !self.info.is_proxied && !runtime_config.is_trusted_proxy(self.peer.address);
        if !runtime_config.config.clients.interim_responses.unwrap_or_else(is_direct) {
            return;
        }
        let mut headers = headers.clone();
        if let Some(route_index) = self.route_index {
            for name in &runtime_config.routes[route_index].response_headers.remove {
                headers.remove(name);
            }
        }
        self.interim_sender.send(status, headers);
    }
}
