//! The cache stage.
//!
//! A request is first looked up in L1 (memory). Misses are coalesced by single-flight: one leader
//! per key runs a fill in a separate task, which queries L2 (Redis) and then the upstream. The
//! followers wait for its result.

mod cache_key;
mod fill;
mod fill_budget;
mod fill_leader;
mod l2;
mod privacy;
mod purge;
pub(crate) mod response;

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderValue, Method, Response, Uri, header};
use seawall_policy::cache::FreshnessState;
use seawall_store::cache::{FlightRole, MAX_FILL_WAIT};
use tokio::sync::oneshot;

use crate::cache::entry::CacheEntry;
use crate::cache::fill_result::FillResult;
use crate::cache::status::CacheStatus;
use crate::cache::status::ForwardReason;
use cache_key::CacheKey;
use fill::CacheFill;
use fill_leader::LeaderResult;
pub(crate) use purge::describe_purge;
pub(super) use purge::invalidate_after_write;
pub(crate) use purge::purge_entries;

use super::ProxyResult;
use super::RequestContext;
use super::ResponseBody;
use super::require;
use super::route::{CachedRoute, ProxyRoute};
use super::upstream_stages::fetch_upstream;
use crate::config::host::normalize_authority;
use crate::runtime_config::Backend;
use crate::util::clock;
use crate::util::request_key;
use seawall_policy::refusal::Refusal;

/// The number of fills that a request waits for before it fetches without coalescing.
const MAX_COALESCING_ROUNDS: usize = 3;

/// The minimum interval between background refreshes of an entry that was not replaced.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(500);

pub(super) enum CacheLookup {
    Hit(Response<ResponseBody>),
    Miss(L1Miss),
}

/// A request that L1 could not serve.
pub(super) struct L1Miss {
    /// `None` if the request bypasses the cache.
    cache_key: Option<CacheKey>,
    reason: ForwardReason,
}

/// Looks up the request in L1, without waiting.
pub(super) fn lookup_l1(
    context: &mut RequestContext,
    route: &CachedRoute,
    backend: &Arc<Backend>,
) -> CacheLookup {
    if !is_cacheable(context) {
        let is_read = matches!(context.head.method, Method::GET | Method::HEAD);
        let reason = if is_read { ForwardReason::Bypass } else { ForwardReason::Method };
        return CacheLookup::Miss(L1Miss { cache_key: None, reason });
    }
    normalize_request_host(&mut context.head);
    let cache_key = CacheKey::from_request(context, route, backend);
    let entry = if route.get_policy().serves_hits && !context.info.force_refresh {
        cache_key.lookup_entry(context)
    } else {
        None
    };
    let reason = if entry.is_some() { ForwardReason::Stale } else { ForwardReason::Miss };
    match entry.and_then(|entry| serve_entry(context, route, backend, &cache_key, entry)) {
        Some(response) => CacheLookup::Hit(response),
        None => CacheLookup::Miss(L1Miss { cache_key: Some(cache_key), reason }),
    }
}

/// All spellings of a host share one entry, so the origin must see the same spelling for each.
/// Otherwise one client could store the origin's response to a spelling that it does not serve.
fn normalize_request_host(head: &mut Parts) {
    let Some(Cow::Owned(authority)) =
        crate::util::request_head::get_authority(head).map(normalize_authority)
    else {
        return;
    };
    let mut uri_parts = head.uri.clone().into_parts();
    uri_parts.authority = uri_parts.authority.and_then(|_| authority.parse().ok());
    if let (Ok(uri), Ok(host)) = (Uri::from_parts(uri_parts), HeaderValue::try_from(authority)) {
        head.uri = uri;
        head.headers.insert(header::HOST, host);
    }
}

/// Only a plain GET or HEAD is cacheable. The upstream must evaluate preconditions on the current
/// state of a resource.
fn is_cacheable(context: &RequestContext) -> bool {
    let requires_upstream = |name: &_| {
        matches!(*name, header::IF_MATCH | header::IF_UNMODIFIED_SINCE | header::UPGRADE)
    };
    matches!(context.head.method, Method::GET | Method::HEAD)
        && context.request_body.is_none()
        && !context.info.has_connection_auth
        && !context.head.headers.keys().any(requires_upstream)
}

fn serve_from_l1(
    context: &RequestContext,
    route: &CachedRoute,
    backend: &Arc<Backend>,
    cache_key: &CacheKey,
) -> Option<Response<ResponseBody>> {
    serve_entry(context, route, backend, cache_key, cache_key.lookup_entry(context)?)
}

/// Serves `entry` if it is fresh enough, and starts its background refresh if one is due.
fn serve_entry(
    context: &RequestContext,
    route: &CachedRoute,
    backend: &Arc<Backend>,
    cache_key: &CacheKey,
    entry: Arc<CacheEntry>,
) -> Option<Response<ResponseBody>> {
    let cache = &context.worker_context.stores.cache;
    let now = context.now;
    if now >= entry.l1_expires_at && cache.is_l2_available() {
        return None;
    }
    let (cache_status, needs_refresh) = match entry.freshness.get_state(now) {
        FreshnessState::Fresh => {
            (CacheStatus::Hit, entry.is_near_l1_expiry(now) && entry.hit_rate.is_hot(now))
        }
        FreshnessState::NearExpiry => (CacheStatus::Hit, entry.hit_rate.is_hot(now)),
        FreshnessState::StaleWhileRevalidate => {
            // A follower may reach this point after a miss. It was not forwarded after all.
            context.state.cache_details.take();
            (CacheStatus::Stale, true)
        }
        FreshnessState::Stale => return None,
    };
    if entry.hit_rate.record_hit(now) {
        cache.record_hot_entry(now, &context.head, &entry);
    }
    if needs_refresh && entry.next_refresh_nanos.load(Relaxed) <= now.as_nanos() {
        entry.next_refresh_nanos.store((now + MIN_REFRESH_INTERVAL).as_nanos(), Relaxed);
        if let FlightRole::Leader(flight) = cache_key.join_flight(context, route.get_policy()) {
            let cache_fill = CacheFill::new(
                context.clone_without_body(),
                route,
                backend,
                cache_key,
                Some(entry.clone()),
            );
            tokio::task::spawn_local(cache_fill.run_as_leader(flight, None));
        }
    }
    Some(entry.to_response(context, cache_status))
}

/// Produces the response to a request that missed L1.
pub(super) async fn handle_miss(
    context: &mut RequestContext,
    route: &CachedRoute,
    backend: &Arc<Backend>,

    L1Miss { cache_key, reason }: L1Miss,
) -> ProxyResult {
    context.state.update_cache_details(|details| details.forward_reason = Some(reason));
    let Some(cache_key) = cache_key else {
        context.state.cache_status.set(Some(CacheStatus::Bypass));
        return fetch_upstream(context, route.as_proxy_route(), backend).await;
    };
    context.state.cache_status.set(Some(CacheStatus::Miss));
    let policy = route.get_policy();
    let unknown_id = policy.known_ids.as_ref().and_then(|known_ids| {
        let id = request_key::extract_value(
            &known_ids.id_key,
            &context.head,
            context.info.client_address,
        )?;
        (!known_ids.may_exist(&id)).then(|| (known_ids, id.into_owned()))
    });
    require(
        unknown_id.as_ref().is_none_or(|(known_ids, _)| known_ids.try_admit_miss(context.now)),
        Refusal::UnknownId,
    )?;

    if !policy.serves_hits || context.info.force_refresh {
        return fill::fetch_uncoalesced(context, route, backend, &cache_key).await;
    }
    let result = fetch_coalesced(context, route, backend, cache_key.clone()).await;
    let status = result.as_ref().map_or_else(|refusal| refusal.status(), Response::status);
    if let Some((known_ids, id)) = unknown_id.filter(|_| status.as_u16() < 400) {
        known_ids.insert_id(&id);
    }
    // `stale-if-error` (RFC 5861, 4).
    context.now = clock::now();
    let is_error = matches!(status.as_u16(), 500 | 502..=504);
    // A lookup counts as an access, and would inflate the frequency of a newly stored entry.
    let entry_on_error = if is_error { cache_key.lookup_entry(context) } else { None };
    match entry_on_error.filter(|entry| entry.freshness.may_serve_on_error(context.now)) {
        Some(entry) => Ok(entry.to_response(context, CacheStatus::Stale)),
        None => result,
    }
}

/// Serves the last successful response to the request, if it expired at most `max_stale` ago.
pub(super) async fn serve_stale_response(
    context: &mut RequestContext,
    route: &ProxyRoute,
    backend: &Arc<Backend>,
    max_stale: Duration,
) -> Option<Response<ResponseBody>> {
    let route = route.to_cached().filter(|_| is_cacheable(context))?;
    let cache_key = CacheKey::from_request(context, &route, backend);
    let entry = match cache_key.lookup_entry(context) {
        Some(entry) => entry,
        None => {
            let cache_fill =
                CacheFill::new(context.clone_without_body(), &route, backend, &cache_key, None);
            let keyed_entry =
                l2::lookup_entry(&cache_fill, Duration::ZERO).await.and_then(|l2| l2.entry);
            let l2_entry = keyed_entry
                .map(|keyed_entry| keyed_entry.entry.clone())
                .filter(|entry| cache_key.is_entry_shareable(entry));
            l2_entry.or_else(|| cache_key.lookup_unconfirmed_entry(context))?
        }
    };
    let is_servable = entry.response.status.as_u16() < 400
        && entry.freshness.allows_stale(context.now, max_stale);
    if !is_servable {
        return None;
    }
    // A 304 would apply the fallback's headers to the client's cached copy.
    context.head.headers.remove(header::IF_NONE_MATCH);
    context.head.headers.remove(header::IF_MODIFIED_SINCE);
    Some(entry.to_response(context, CacheStatus::Stale))
}

async fn fetch_coalesced(
    context: &mut RequestContext,
    route: &CachedRoute,
    backend: &Arc<Backend>,
    mut cache_key: CacheKey,
) -> ProxyResult {
    let route_timeout =
        route.get_action().timeout.unwrap_or(backend.upstream.settings.get_timeout());
    let deadline = context.started_at
        + MAX_FILL_WAIT.min(context.info.client_timeout.unwrap_or(route_timeout));
    for _ in 0..MAX_COALESCING_ROUNDS {
        if context.head.method == Method::HEAD || cache_key.is_hit_for_pass(context) {
            break;
        }
        let fill_result = match cache_key.join_flight(context, route.get_policy()) {
            FlightRole::Follower(receiver) => {
                tokio::time::timeout_at(deadline, receiver).await.ok().flatten()
            }
            FlightRole::Leader(flight) => {
                // A fill on another thread may have completed since this request's lookup.
                if let Some(response) = serve_from_l1(context, route, backend, &cache_key) {
                    return Ok(response);
                }
                let stale_entry = cache_key.lookup_entry(context);
                let (sender, leader_receiver) = oneshot::channel();
                let cache_fill =
                    CacheFill::new(context.fork(), route, backend, &cache_key, stale_entry);
                tokio::task::spawn_local(cache_fill.run_as_leader(flight, Some(sender)));
                let LeaderResult { result, state } =
                    leader_receiver.await.or(Err(Refusal::Broken))?;
                context.state = state;
                match result {
                    Some(result) => return result,
                    None => Some(FillResult::NotShareable),
                }
            }
        };
        context.now = clock::now();
        match fill_result {
            Some(FillResult::Stored(keyed_entry))
                if cache_key.matches_entry(context, &keyed_entry) =>
            {
                return Ok(keyed_entry.entry.to_response(context, CacheStatus::Collapsed));
            }
            Some(FillResult::Streaming(fill)) => {
                let entry = &fill.head.entry;
                if entry.freshness.get_state(context.now) == FreshnessState::Stale {
                    cache_key.skip_flights_until(entry.fetch_started_at);
                } else if !cache_key.matches_entry(context, &fill.head) {
                    cache_key.set_vary(fill.head.vary.clone());
                } else if let Some(response) =
                    entry.to_streaming_response(context, CacheStatus::Collapsed, &fill.body)
                {
                    return Ok(response);
                }
            }
            Some(FillResult::Refused(refusal)) => return Err(refusal),
            Some(FillResult::Stored(_) | FillResult::Failed) => {}
            Some(FillResult::NotShareable) | None => break,
        }
        if let Some(response) = serve_from_l1(context, route, backend, &cache_key) {
            return Ok(response);
        }
        if cache_key
            .lookup_entry(context)
            .is_some_and(|entry| entry.freshness.may_serve_on_error(context.now))
        {
            return Err(Refusal::Broken);
        }
    }
    fill::fetch_uncoalesced(context, route, backend, &cache_key).await
}
