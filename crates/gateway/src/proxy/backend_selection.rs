//! Backend selection: cell routing, read/write splitting, canary rollouts and sharding.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderName, HeaderValue, header};
use parking_lot::Mutex;
use seawall_policy::canary::CanaryGroup;
use seawall_policy::{Outcome, Time, hash, read_your_writes};
use seawall_wire::headers;

use super::{ProxyResult, RequestContext};
use crate::cache::status::CacheStatus;
use crate::runtime_config::{Backend, Rollout, RolloutState, RouteBackends};
use crate::upstream::Upstream;
use crate::util::clock;
use crate::util::request_key;
use seawall_policy::refusal::Refusal;

/// The time of a caller's last write, in milliseconds since the Unix epoch. Browsers return the
/// cookie, and other clients can echo the header.
const WRITE_TIME_COOKIE: &str = "seawall-wrote";
const WRITE_TIME_HEADER: HeaderName = HeaderName::from_static("x-seawall-wrote");

/// The cell or read replica that the request selects. `None` selects the route's main backend.
pub(crate) fn select_backend_by_request<'a>(
    head: &Parts,
    client_address: IpAddr,
    backends: &'a RouteBackends,
    now: Time,
) -> Option<&'a Arc<Backend>> {
    if let Some(cells) = &backends.cells {
        let value = request_key::extract_value(&cells.key, head, client_address)?;
        return cells.backends_by_key.get(&value.to_ascii_lowercase());
    }
    let read_split = backends.read_split.as_ref().filter(|_| head.method.is_safe())?;
    if read_split.backend.upstream.is_lagging() {
        return None;
    }
    let timestamps = [
        head.headers.get(WRITE_TIME_HEADER).map(HeaderValue::as_bytes),
        request_key::find_cookie(head, WRITE_TIME_COOKIE),
    ];
    let mut write_times_ms = timestamps.into_iter().flatten().filter_map(headers::parse_decimal);
    let is_recent = |write_time_ms| {
        read_your_writes::is_recent_write(
            clock::to_wall(now),
            Time::default() + Duration::from_millis(write_time_ms),
            read_split.read_your_writes_window,
        )
    };
    (!write_times_ms.any(is_recent)).then_some(&read_split.backend)
}

pub(super) fn select_backend<'a>(
    context: &RequestContext,
    backends: &'a RouteBackends,
) -> Result<(&'a Arc<Backend>, Option<CanarySample<'a>>), Refusal> {
    let now = context.now;
    let caller = context.caller_hash;
    if let Some(backend) =
        select_backend_by_request(&context.head, context.info.client_address, backends, now)
    {
        return Ok((backend, None));
    }
    let main = backends.primary.as_ref().ok_or(Refusal::MissingKey)?;
    let Some(rollout) = &backends.rollout else { return Ok((main, None)) };
    let group = rollout.state.lock().canary.get_group(now, caller);
    let canary_sample =
        CanarySample { rollout, group, caller, started_at: now, outcome: Outcome::Abandoned };
    Ok((if group == CanaryGroup::Canary { &rollout.backend } else { main }, Some(canary_sample)))
}

/// One request's sample for the canary analysis of a rollout. `Drop` records it.
pub(super) struct CanarySample<'a> {
    rollout: &'a Rollout,
    group: CanaryGroup,
    caller: u64,
    started_at: Time,
    outcome: Outcome,
}

impl CanarySample<'_> {
    /// Excludes the sample. A response from the cache or the spool measures neither release.
    pub(super) fn ignore(&mut self) {
        self.outcome = Outcome::Ignored;
    }

    /// Classifies `result`. A stale response counts as a failure of the release that it masks. A
    /// streaming body takes the sample over.
    pub(super) fn finish(&mut self, context: &RequestContext, result: &ProxyResult) {
        let cache_status = context.state.cache_status.get();
        self.outcome = match result {
            Ok(_) if cache_status == Some(CacheStatus::Stale) => Outcome::Failure,
            Ok(_)
                if matches!(
                    cache_status,
                    Some(CacheStatus::Hit | CacheStatus::RedisHit | CacheStatus::Collapsed)
                ) =>
            {
                Outcome::Ignored
            }
            Ok(response) if context.is_upstream_error(response) => Outcome::Failure,
            Ok(response) if let Some(mut body) = response.body().as_undecided() => {
                body.canary_sample = Some(PendingCanarySample {
                    state: self.rollout.state.clone(),
                    group: self.group,
                    caller: self.caller,
                    started_at: self.started_at,
                });
                Outcome::Ignored
            }
            Ok(_) => Outcome::Success,
            Err(Refusal::SwitchedOff | Refusal::UnderPressure | Refusal::DependencyDown) => {
                Outcome::Ignored
            }
            Err(refusal) if refusal.status().is_server_error() => Outcome::Failure,
            Err(_) => Outcome::Ignored,
        };
    }
}

impl Drop for CanarySample<'_> {
    fn drop(&mut self) {
        if self.outcome == Outcome::Ignored {
            return;
        }
        let now = clock::now();
        let canary = &mut self.rollout.state.lock().canary;
        canary.record_outcome(now, self.group, self.caller, self.outcome, now - self.started_at);
    }
}

/// A [`CanarySample`] whose outcome depends on how the response body ends.
pub(super) struct PendingCanarySample {
    state: Arc<Mutex<RolloutState>>,
    group: CanaryGroup,
    caller: u64,
    started_at: Time,
}

impl PendingCanarySample {
    /// The latency is measured to `responded_at`, which excludes the waits for the client.
    pub(super) fn record(self, now: Time, outcome: Outcome, responded_at: Time) {
        let latency = responded_at - self.started_at;
        self.state.lock().canary.record_outcome(now, self.group, self.caller, outcome, latency);
    }
}

/// Sends the write time to the caller, so that its reads go to the primary (read-your-writes). The
/// write may have run whatever its response is.
pub(super) fn record_write_time(context: &mut RequestContext, backends: &RouteBackends) {
    let Some(read_split) = &backends.read_split else { return };
    if read_split.read_your_writes_window.is_zero() {
        return;
    }
    let now_ms = clock::read_wall_clock().as_nanos() / 1_000_000;
    let max_age_seconds = read_split.read_your_writes_window.as_secs() + 1;
    let cookie = format!(
        "{WRITE_TIME_COOKIE}={now_ms}; Max-Age={max_age_seconds}; Path=/; HttpOnly; SameSite=Lax"
    );
    context.add_response_header(header::SET_COOKIE, cookie);
    context.add_response_header(WRITE_TIME_HEADER, now_ms);
}

/// The consistent-hashing key that selects the endpoint, if `upstream` is sharded.
pub(crate) fn compute_shard_hash(
    head: &Parts,
    client_address: IpAddr,
    upstream: &Upstream,
) -> Result<Option<u64>, Refusal> {
    let Some(shard) = &upstream.settings.shard else { return Ok(None) };
    match request_key::extract_value(&shard.key, head, client_address) {
        None if shard.strict => Err(Refusal::MissingKey),
        value => Ok(value.map(|value| hash::hash_key(&value))),
    }
}
