//! Cache fills: fetching a response from L2 or the upstream, and storing it.

use crate::cache::fill_result::FillResult;
use crate::cache::fill_result::StreamingFill;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderName, Method, Response, StatusCode, header};
use http_body::Body;
use seawall_policy::Time;
use seawall_policy::cache::{self, Freshness, FreshnessState, ResponseMetadata, SharingScope};
use seawall_store::cache::{CacheLock, FlightGuard, LockState, LockWait, LockWaitResult};
use tokio::time::Instant;

use super::cache_key::{CacheKey, build_language_key, build_variant_key};
use super::fill_budget::FillBudget;
use super::fill_leader::{FillLeader, FillSender};
use super::l2::L2Result;
use super::{MAX_FILL_WAIT, l2, purge};
use crate::cache::entry::{self, CacheEntry};
use crate::cache::fill_result::KeyedEntry;
use crate::cache::state::L1Value;
use crate::cache::status::{CacheStatus, ForwardReason};
use crate::proxy::body_copy::BodyCopy;
use crate::proxy::route::CachedRoute;
use crate::proxy::upstream_stages::fetch_upstream;
use crate::proxy::{ProxyResult, RequestContext, ResponseBody};
use crate::runtime_config::{Backend, CachePolicy};
use crate::util::clock;
use seawall_policy::refusal::Refusal;

/// A body that takes longer is streamed to the waiting requests. A faster one is stored first, so
/// that a failure or an oversized body affects only the leader.
const STREAMING_DELAY: Duration = Duration::from_millis(100);

/// After a body has taken this much longer, other gateways stop waiting and fetch it themselves.
const FLEET_LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// One cache fill. It is independent of any client, so a disconnect cannot cancel it for the
/// followers.
pub(super) struct CacheFill {
    pub(super) context: RequestContext,
    route: CachedRoute,
    backend: Arc<Backend>,
    pub(super) cache_key: CacheKey,
    stale_entry: Option<Arc<CacheEntry>>,
    pub(super) started_at: Time,
    lock: Option<CacheLock>,
    /// The distributed lock was released early, so the entry is stored in L1 only.
    is_local_only: bool,
}

/// An upstream response and, if it is cacheable, the pending copy of it.
struct FetchedResponse {
    response: Response<ResponseBody>,
    cacheable: Option<CacheableResponse>,
}

struct CacheableResponse {
    head: CacheableHead,
    body: BodyCopy,
}

struct CacheableHead {
    parts: Parts,
    freshness: Freshness,
    vary: Arc<[HeaderName]>,
}

/// Sends the request unmodified and without coalescing, and stores the response if it is cacheable.
pub(super) async fn fetch_uncoalesced(
    context: &mut RequestContext,
    route: &CachedRoute,
    backend: &Arc<Backend>,
    cache_key: &CacheKey,
) -> ProxyResult {
    let stale_entry = cache_key.lookup_entry(context).filter(|_| {
        !context.head.headers.keys().any(crate::proxy::cache::response::is_conditional_or_range)
    });
    let mut cache_fill = CacheFill::new(context.fork(), route, backend, cache_key, stale_entry);
    let fetched = cache_fill.fetch_and_revalidate().await;
    context.state = std::mem::take(&mut cache_fill.context.state);
    let FetchedResponse { response, cacheable } = fetched?;
    let is_buffered = matches!(response.body(), ResponseBody::Buffered(_));
    let status = response.status();
    let store = async move { drop(cache_fill.store(status, cacheable).await) };
    if is_buffered {
        store.await;
    } else {
        tokio::task::spawn_local(store);
    }
    Ok(response)
}

impl CacheFill {
    pub(super) fn new(
        context: RequestContext,
        route: &CachedRoute,
        backend: &Arc<Backend>,
        cache_key: &CacheKey,
        stale_entry: Option<Arc<CacheEntry>>,
    ) -> Self {
        Self {
            started_at: clock::now(),
            context,
            route: route.clone(),
            backend: backend.clone(),
            cache_key: cache_key.clone(),
            stale_entry,
            lock: None,
            is_local_only: false,
        }
    }

    pub(super) fn get_policy(&self) -> &CachePolicy {
        self.route.get_policy()
    }

    /// Runs the fill for all followers of `flight`. Without `sender`, it is a background refresh.
    pub(super) async fn run_as_leader(
        mut self,
        flight: FlightGuard<FillResult>,
        sender: Option<FillSender>,
    ) {
        let mut leader = FillLeader { sender, headers: self.context.head.headers.clone() };
        if let Some(keyed_entry) = self.lookup_l2_or_lock(leader.sender.is_none()).await {
            leader.respond(&mut self.context, |context| {
                Some(keyed_entry.entry.to_response(context, CacheStatus::RedisHit))
            });
            return flight.complete(FillResult::Stored(keyed_entry));
        }

        // The followers need the full response, regardless of the leader's method, conditions and
        // timeout.
        self.context.head.method = Method::GET;
        self.context.info.client_timeout = None;
        let mut is_unconditional = true;
        for name in leader
            .headers
            .keys()
            .filter(|name| crate::proxy::cache::response::is_conditional_or_range(name))
        {
            self.context.head.headers.remove(name);
            is_unconditional = false;
        }
        let FetchedResponse { response, mut cacheable } = match self.fetch_and_revalidate().await {
            Ok(fetched) => fetched,
            Err(refusal) => {
                leader.send_result(&mut self.context, Some(Err(refusal)));
                let applies_to_followers = refusal.status().is_server_error();
                let fill_result = if applies_to_followers {
                    FillResult::Refused(refusal)
                } else {
                    FillResult::Failed
                };
                return flight.complete(fill_result);
            }
        };

        let status = response.status();
        let mut response = Some(response);
        if is_unconditional {
            leader.send_result(&mut self.context, response.take().map(Ok));
        }
        let cache_status = self.context.state.cache_status.get().unwrap_or(CacheStatus::Miss);
        if let Some(cacheable) = &mut cacheable
            && let Some(body) = cacheable.body.run_for(STREAMING_DELAY).await
        {
            let head = self.build_entry(&cacheable.head, None);
            // From here on the leader's client reads through a reader of its own.
            leader.respond(&mut self.context, |context| {
                head.entry.to_streaming_response(context, cache_status, &body)
            });
            response = None;
            if self.is_shareable(&head.entry) {
                flight.publish(FillResult::Streaming(Arc::new(StreamingFill { head, body })));
            }
            if cacheable.body.run_for(FLEET_LOCK_TIMEOUT).await.is_some()
                && !self.get_policy().settings.local.0.is_zero()
            {
                self.is_local_only = self.lock.take().is_some();
            }
        }
        let (fill_result, entry) = self.store(status, cacheable).await;
        match entry {
            Some(entry) => leader.respond(&mut self.context, |context| {
                Some(entry.to_response(context, cache_status))
            }),
            // For a large body, forwarding the range request is cheaper than slicing the full
            // response.
            None if status.is_success() && leader.headers.contains_key(header::RANGE) => {
                leader.send_result(&mut self.context, None)
            }
            None => leader.send_result(&mut self.context, response.map(Ok)),
        }
        flight.complete(fill_result);
    }

    /// Returns a usable L2 entry. Otherwise the fill holds the distributed lock, if Redis granted
    /// it within `MAX_FILL_WAIT`.
    async fn lookup_l2_or_lock(&mut self, is_refresh: bool) -> Option<Arc<KeyedEntry>> {
        let wait = LockWait::new(clock::now() + MAX_FILL_WAIT);
        let min_ttl = self
            .stale_entry
            .as_ref()
            .filter(|_| is_refresh)
            .map(|entry| entry.freshness.get_refresh_window());
        loop {
            self.started_at = clock::now();
            let L2Result { entry: found, lock_state } =
                l2::lookup_entry(self, min_ttl.unwrap_or_default()).await?;
            self.context.now = clock::now();
            let has_entry = found.is_some();
            let usable =
                found.filter(|keyed_entry| self.cache_key.is_entry_shareable(&keyed_entry.entry));
            if let Some(keyed_entry) = &usable {
                self.store_in_l1(keyed_entry);
                self.stale_entry = Some(keyed_entry.entry.clone());
            }
            // The result of another gateway's fetch is unlikely to be shareable if the last was not.
            let should_wait =
                matches!(lock_state, LockState::HeldByOther) && (usable.is_some() || !has_entry);
            let now = self.context.now;
            let usable = usable.filter(|keyed_entry| {
                keyed_entry.entry.freshness.get_state(now) != FreshnessState::Stale
            });
            match wait.resolve_lookup(now, lock_state, usable, should_wait).await {
                ControlFlow::Break(LockWaitResult::Hit(keyed_entry)) => return Some(keyed_entry),
                ControlFlow::Break(LockWaitResult::Miss(lock)) => {
                    self.lock = lock;
                    return None;
                }
                ControlFlow::Continue(()) => {}
            }
        }
    }

    async fn fetch_and_revalidate(&mut self) -> Result<FetchedResponse, Refusal> {
        let validators = [
            (header::ETAG, header::IF_NONE_MATCH),
            (header::LAST_MODIFIED, header::IF_MODIFIED_SINCE),
        ];
        let mut stale_entry = None;
        for (validator, condition) in &validators {
            if let Some(entry) = &self.stale_entry
                && let Some(value) = entry.response.headers.get(validator)
            {
                self.context.head.headers.insert(condition, value.clone());
                stale_entry = self.stale_entry.as_ref();
            }
        }
        let sent_at = clock::now();
        self.context.now = sent_at;
        let (mut head, mut body) =
            fetch_upstream(&mut self.context, self.route.as_proxy_route(), &self.backend)
                .await?
                .into_parts();
        self.context.now = clock::now();
        self.context.state.update_cache_details(|details| {
            details.upstream_status = Some(head.status);
            if self.stale_entry.is_some() && self.get_policy().serves_hits {
                details.forward_reason = Some(ForwardReason::Stale);
            }
        });
        if let Some(stale_entry) = stale_entry.filter(|_| head.status == StatusCode::NOT_MODIFIED) {
            if !cache::validates_stored_response(&stale_entry.response.headers, &head.headers) {
                for (_, condition) in &validators {
                    self.context.head.headers.remove(condition);
                }
                self.stale_entry = None;
                return Box::pin(self.fetch_and_revalidate()).await;
            }
            head.status = stale_entry.response.status;
            body = stale_entry.response.body.clone().into();
            head.headers =
                cache::merge_not_modified_headers(&stale_entry.response.headers, &head.headers);
            head.extensions.clear();
            self.context.state.cache_status.set(Some(CacheStatus::Revalidated));
        }

        let Some((freshness, vary)) = self.evaluate_cacheability(sent_at, &head) else {
            if self.stale_entry.is_some()
                && cache::invalidates_stored_response(
                    head.status,
                    self.cache_key.identity.credentials,
                )
            {
                purge::purge_request_url(&self.context, self.get_policy()).await;
            }
            return Ok(FetchedResponse {
                response: Response::from_parts(head, body),
                cacheable: None,
            });
        };
        let (body, body_copy) = self.tee_body(body);
        let cacheable_head = CacheableHead { parts: head.clone(), freshness, vary: vary.into() };
        let cacheable = Some(CacheableResponse { head: cacheable_head, body: body_copy });
        Ok(FetchedResponse { response: Response::from_parts(head, body), cacheable })
    }

    /// Returns the freshness and the `Vary` header names of the response, if it is cacheable.
    fn evaluate_cacheability(
        &self,
        sent_at: Time,
        head: &Parts,
    ) -> Option<(Freshness, Vec<HeaderName>)> {
        let context = &self.context;
        let Parts { status, headers, .. } = head;
        let is_event_stream = seawall_policy::http_semantics::is_event_stream(headers);
        // A server error never replaces an entry that could be served stale instead.
        if context.head.method != Method::GET
            || is_event_stream
            || status.is_server_error() && self.stale_entry.is_some()
        {
            return None;
        }
        let request = &context.head.headers;
        let credentials = self.cache_key.identity.credentials;
        let metadata = ResponseMetadata {
            request_headers: request,
            credentials,
            sent_at,
            received_at: context.now,
            received_at_wall: clock::to_wall(context.now),
            status: *status,
            headers,
        };
        let mut freshness = Freshness::from_response(
            &metadata,
            &self.get_policy().options,
            &mut context.worker_context.rng.borrow_mut(),
        )?;
        if let Some(name) =
            self.cache_key.identity.find_private_header(headers, clock::read_wall_clock)
        {
            let hash = seawall_policy::hash::hash_key(name.as_ref());
            self.get_policy().private_headers.lock().record_key(hash.into(), || name.to_string());
            context
                .state
                .update_cache_details(|details| details.private_header = Some(name.clone()));
            return None;
        }
        if let Some(lag) = self.get_replica_lag_bound(sent_at) {
            freshness.expire_by(sent_at + lag);
        }
        Some((freshness, cache::parse_vary(headers)?))
    }

    /// The maximum replication lag, if the response came from a replica that may not have applied a
    /// recent write to this URL.
    fn get_replica_lag_bound(&self, sent_at: Time) -> Option<Duration> {
        let worker_context = &self.context.worker_context;
        let read_split = self.route.get_action().backends.read_split.as_ref()?;
        let lag = Arc::ptr_eq(&read_split.backend, &self.backend)
            .then_some(read_split.read_your_writes_window)?;
        let replicated_until = Time::default() + (sent_at - (Time::default() + lag));
        (!worker_context.stores.cache.purge_index.is_possibly_valid(
            &self.cache_key.compute_purge_buckets(&self.context, self.get_policy()),
            replicated_until,
        ))
        .then_some(lag)
    }

    fn tee_body(&self, body: ResponseBody) -> (ResponseBody, BodyCopy) {
        // A body of known length is reserved in full and must end, so it may take any time.
        let has_length = body.size_hint().exact().is_some();
        let deadline =
            (!has_length).then(|| Instant::now() + self.backend.upstream.settings.get_timeout());
        crate::proxy::body_copy::tee(body, FillBudget::new(&self.context), deadline)
    }

    /// Reads the body to its end and stores the entry, then releases the distributed lock.
    async fn store(
        &mut self,
        status: StatusCode,
        cacheable: Option<CacheableResponse>,
    ) -> (FillResult, Option<Arc<CacheEntry>>) {
        let keyed_entry = match cacheable {
            Some(cacheable) => self.store_entry(cacheable).await,
            None => None,
        };
        self.lock = None;
        let Some(keyed_entry) = keyed_entry else {
            if status.is_server_error() {
                return (FillResult::Failed, None);
            }
            self.cache_key.set_hit_for_pass(&self.context);
            return (FillResult::NotShareable, None);
        };
        let entry = keyed_entry.entry.clone();
        if self.is_shareable(&entry) {
            self.cache_key.clear_hit_for_pass(&self.context);
            (FillResult::Stored(keyed_entry), Some(entry))
        } else {
            self.cache_key.set_hit_for_pass(&self.context);
            (FillResult::NotShareable, Some(entry))
        }
    }

    fn is_shareable(&self, entry: &CacheEntry) -> bool {
        entry.freshness.scope != SharingScope::SameCredentials
            && entry.freshness.get_state(self.context.now) != FreshnessState::Stale
    }

    async fn store_entry(&mut self, cacheable: CacheableResponse) -> Option<Arc<KeyedEntry>> {
        let body = cacheable.body.finish().await?;
        let keyed_entry = Arc::new(self.build_entry(&cacheable.head, Some(body)));
        self.store_in_l1(&keyed_entry);
        let is_private = cacheable.head.freshness.scope == SharingScope::SameCredentials;
        if let Some(lock) = self.lock.as_ref().filter(|_| !is_private) {
            l2::store_entry(self, lock, &keyed_entry).await;
        }
        Some(keyed_entry)
    }

    /// `body` is `None` while it is still arriving.
    fn build_entry(&mut self, head: &CacheableHead, body: Option<Bytes>) -> KeyedEntry {
        let CacheableHead { parts, freshness, vary } = head;
        self.context.now = clock::now();
        let stored = entry::build_stored_response(parts.status, &parts.headers, body);
        let purge_buckets = self
            .cache_key
            .compute_purge_buckets(&self.context, self.get_policy())
            .into_iter()
            .chain(purge::compute_tag_buckets(&parts.headers));
        let l1_expires_at = self.compute_l1_expiry(freshness.scope);
        let entry = CacheEntry::new(
            stored,
            *freshness,
            self.started_at,
            purge_buckets.collect(),
            l1_expires_at,
        );
        let key = build_variant_key(
            &self.cache_key.build_scoped_key(&self.context, freshness.scope),
            vary,
            &self.context,
        );
        KeyedEntry { entry: Arc::new(entry), vary: vary.clone(), key }
    }

    /// A private entry is never written to L2, so it has no L1 expiry.
    pub(super) fn compute_l1_expiry(&self, scope: SharingScope) -> Time {
        let has_l2 = self.context.worker_context.stores.cache.l2.is_some();
        if has_l2 && scope != SharingScope::SameCredentials && !self.is_local_only {
            clock::now() + self.get_policy().settings.local.0
        } else {
            Time::NEVER
        }
    }

    fn store_in_l1(&self, KeyedEntry { entry, vary, key }: &KeyedEntry) {
        let worker_context = &self.context.worker_context;
        let scope = entry.freshness.scope;
        if !vary.is_empty() {
            let bytes = size_of_val(&**vary) * 2;
            let base_key = self.cache_key.build_scoped_key(&self.context, scope);
            worker_context.runtime_config.l1_cache.insert(
                &base_key,
                L1Value::Vary(vary.clone()),
                bytes,
            );
            let get_language =
                |request: &_| cache::get_content_language(request, &entry.response.headers);
            if let Some(alias_key) =
                build_language_key(&base_key, vary, &self.context, get_language)
            {
                worker_context.runtime_config.l1_cache.insert(
                    &alias_key,
                    L1Value::Alias(key[..].into()),
                    key.len(),
                );
            }
        }
        let is_l1_disabled = worker_context.stores.cache.l2.is_some()
            && self.get_policy().settings.local.0.is_zero();
        if !is_l1_disabled && entry.is_valid(&self.context) {
            worker_context.runtime_config.l1_cache.insert(
                key,
                L1Value::Entry(entry.clone()),
                entry.estimate_size_bytes(),
            );
        }
    }
}
