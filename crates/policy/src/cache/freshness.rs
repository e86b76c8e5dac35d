//! Whether a response may be stored, for which requests, and for how long.

use std::time::Duration;

use fastrand::Rng;
use http::{HeaderMap, StatusCode, header};

use super::directives::Directives;
use super::{iter_list_items, parse_date_header, parse_digits};
use crate::Time;

/// Heuristic freshness: a response with only `Last-Modified` is fresh for its age divided by this
/// (RFC 9111, 4.2.2).
const HEURISTIC_DIVISOR: u32 = 10;
/// The heuristic lifetime is short, because neither the origin nor the config requested caching.
const MAX_HEURISTIC_LIFETIME: Duration = Duration::from_secs(60);
/// A hot entry is refreshed ahead of expiry, within its lifetime divided by this.
const REFRESH_WINDOW_DIVISOR: u32 = 10;

/// The route settings that supplement the origin's cache directives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FreshnessOptions {
    /// The maximum lifetime of a response without an explicit one.
    pub ttl: Option<Duration>,
    /// The maximum lifetime of such a 404 or 410, if shorter than `ttl`.
    pub negative_ttl: Duration,
    /// Such lifetimes are shortened at random by up to this ratio, from 0 to 1, so that entries do
    /// not expire together.
    pub jitter: f64,
    /// Stores a successful response even if it is never fresh, for use as a fallback.
    pub keep_last_good: bool,
}

impl Default for FreshnessOptions {
    fn default() -> Self {
        Self {
            ttl: None,
            negative_ttl: Duration::from_secs(30),
            jitter: 0.2,
            keep_last_good: false,
        }
    }
}

impl FreshnessOptions {
    fn apply_jitter(&self, max_lifetime: Duration, rng: &mut Rng) -> Duration {
        max_lifetime.mul_f64(1.0 - self.jitter.clamp(0.0, 1.0) * rng.f64())
    }

    /// The jittered lifetime of a value without cache directives, or of a negative entry if
    /// `exists` is false.
    pub fn sample_lifetime(&self, exists: bool, rng: &mut Rng) -> Duration {
        let ttl = self.ttl.unwrap_or_default();
        self.apply_jitter(if exists { ttl } else { ttl.min(self.negative_ttl) }, rng)
    }
}

/// The strongest credentials of a request, excluding those that are part of its cache key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Credentials {
    /// The request is anonymous.
    None,
    /// Cookies, which browsers also send where they have no effect.
    Cookie,
    /// An API key, or any other value that identifies a caller.
    Caller,
    /// An `Authorization` header.
    Authorization,
}

/// Which requests may receive a stored response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SharingScope {
    /// Requests with exactly the credentials of the request that fetched it.
    SameCredentials,
    /// Requests with credentials no stronger than these.
    UpTo(Credentials),
}

/// An upstream response, and the request that fetched it.
#[derive(Clone, Copy)]
pub struct ResponseMetadata<'a> {
    /// The headers of the request.
    pub request_headers: &'a HeaderMap,
    /// The credentials of the request.
    pub credentials: Credentials,
    /// When the request was sent.
    pub sent_at: Time,
    /// When the response headers arrived.
    pub received_at: Time,
    /// The same instant on the wall clock, which HTTP dates are compared with.
    pub received_at_wall: Time,
    /// The status of the response.
    pub status: StatusCode,
    /// The headers of the response.
    pub headers: &'a HeaderMap,
}

/// The freshness state of a stored response.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Freshness {
    /// When the origin generated the response, on the local clock.
    pub generated_at: Time,
    /// The freshness lifetime, from `generated_at`.
    pub lifetime: Duration,
    /// How long after expiry it may be served during revalidation (RFC 5861, 3).
    pub stale_while_revalidate: Duration,
    /// How long after expiry it may be served in place of an error (RFC 5861, 4).
    pub stale_if_error: Duration,
    /// The origin forbids serving it stale, beyond the two periods above.
    pub must_revalidate: bool,
    /// Which requests may receive it.
    pub scope: SharingScope,
}

/// How a stored response may be used at one instant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FreshnessState {
    /// It may be served without revalidation.
    Fresh,
    /// It is fresh, and close enough to expiry to be refreshed if it is hot.
    NearExpiry,
    /// It may be served while it is being revalidated.
    StaleWhileRevalidate,
    /// It must be revalidated with the origin.
    Stale,
}

impl Freshness {
    /// Returns `None` if `response` must not be stored, or could never be reused.
    pub fn from_response(
        response: &ResponseMetadata<'_>,
        options: &FreshnessOptions,
        rng: &mut Rng,
    ) -> Option<Self> {
        let headers = response.headers;
        let directives = Directives::from_headers(headers);
        if !may_store(response, &directives) {
            return None;
        }
        let is_shared = directives.public || directives.s_maxage.is_some();
        let generated_at =
            parse_date_header(headers, &header::DATE).unwrap_or(response.received_at_wall);
        let explicit_lifetime = get_explicit_lifetime(&directives, headers, generated_at);
        if headers.contains_key(header::SET_COOKIE) && !(is_shared && explicit_lifetime.is_some()) {
            return None;
        }
        let allows_implicit_lifetime =
            is_cacheable_by_default(response.status) || directives.public;

        let scope = match response.credentials {
            // An implicit lifetime does not permit sharing with callers that have credentials.
            Credentials::None if explicit_lifetime.is_none() => {
                SharingScope::UpTo(Credentials::None)
            }
            _ if explicit_lifetime.is_none() => return None,
            _ if is_shared => SharingScope::UpTo(Credentials::Authorization),
            // RFC 9111, 3.5, would also allow sharing this response with other callers.
            Credentials::Authorization if directives.must_revalidate => {
                SharingScope::SameCredentials
            }
            Credentials::Authorization => return None,
            Credentials::None => SharingScope::UpTo(Credentials::Cookie),
            Credentials::Cookie | Credentials::Caller => SharingScope::SameCredentials,
        };
        let (local_generated_at, lifetime) = match explicit_lifetime {
            None if !allows_implicit_lifetime => return None,
            _ if directives.no_cache => (response.sent_at, Duration::ZERO),
            Some(lifetime) => (estimate_generation_time(response, generated_at), lifetime),
            None => (response.sent_at, get_implicit_lifetime(response, generated_at, options, rng)),
        };

        let must_revalidate =
            directives.no_cache || directives.must_revalidate || directives.proxy_revalidate;
        let get_stale_period =
            |period: Option<Duration>| period.filter(|_| !must_revalidate).unwrap_or_default();
        let freshness = Self {
            generated_at: local_generated_at,
            lifetime,
            stale_while_revalidate: get_stale_period(directives.stale_while_revalidate),
            stale_if_error: get_stale_period(directives.stale_if_error),
            // `s-maxage` also forbids stale use, except for the periods that the origin allows.
            must_revalidate: must_revalidate || directives.s_maxage.is_some(),
            scope,
        };
        let can_validate =
            headers.contains_key(header::ETAG) || headers.contains_key(header::LAST_MODIFIED);
        let is_fallback =
            options.keep_last_good && response.status.is_success() && !freshness.must_revalidate;
        (can_validate || is_fallback || response.received_at < freshness.get_stale_deadline())
            .then_some(freshness)
    }

    /// The freshness of a value that is not an HTTP response.
    pub fn new(generated_at: Time, lifetime: Duration, stale_if_error: Duration) -> Self {
        Self {
            generated_at,
            lifetime,
            stale_while_revalidate: Duration::ZERO,
            stale_if_error,
            must_revalidate: false,
            scope: SharingScope::UpTo(Credentials::None),
        }
    }

    /// Shortens the lifetime to end by `deadline`, for a response that may already be outdated.
    pub fn expire_by(&mut self, deadline: Time) {
        self.lifetime = self.lifetime.min(deadline - self.generated_at);
    }

    /// The age of the response at `now`.
    pub fn get_age(&self, now: Time) -> Duration {
        now - self.generated_at
    }

    /// When the response becomes stale.
    pub fn get_expiry(&self) -> Time {
        self.generated_at + self.lifetime
    }

    /// The end of both stale periods. After it, the response is only usable for revalidation.
    pub fn get_stale_deadline(&self) -> Time {
        self.get_expiry() + self.stale_while_revalidate.max(self.stale_if_error)
    }

    /// The final part of the lifetime, in which the state is [`FreshnessState::NearExpiry`].
    pub fn get_refresh_window(&self) -> Duration {
        self.lifetime / REFRESH_WINDOW_DIVISOR
    }

    /// How the response may be used at `now`.
    pub fn get_state(&self, now: Time) -> FreshnessState {
        match self.get_age(now) {
            age if age < self.lifetime - self.get_refresh_window() => FreshnessState::Fresh,
            age if age < self.lifetime => FreshnessState::NearExpiry,
            _ if now < self.get_expiry() + self.stale_while_revalidate => {
                FreshnessState::StaleWhileRevalidate
            }
            _ => FreshnessState::Stale,
        }
    }

    /// Whether the origin allows serving it in place of an error.
    pub fn may_serve_on_error(&self, now: Time) -> bool {
        now < self.get_stale_deadline()
    }

    /// Whether it may be served at `now`, if the operator allows up to `max_stale` past its expiry.
    pub fn allows_stale(&self, now: Time, max_stale: Duration) -> bool {
        let stale_allowance = if self.must_revalidate { Duration::ZERO } else { max_stale };
        now < self.get_expiry() + stale_allowance || self.may_serve_on_error(now)
    }
}

/// RFC 9111, 4.2.1. `generated_at` is the response's `Date`.
fn get_explicit_lifetime(
    directives: &Directives,
    headers: &HeaderMap,
    generated_at: Time,
) -> Option<Duration> {
    let from_expires = || {
        let has_expires = !directives.is_targeted && headers.contains_key(header::EXPIRES);
        let expires_at = has_expires.then(|| parse_date_header(headers, &header::EXPIRES))?;
        Some(expires_at.map_or(Duration::ZERO, |expires_at| expires_at - generated_at))
    };
    directives.s_maxage.or(directives.max_age).or_else(from_expires)
}

/// Whether the origin allows a shared cache to reuse this response without revalidation.
///
/// Any other response is reused only because of `ttl`, heuristic freshness, a validator or the
/// `stale` fallback. The origin has then said nothing about who may see it, so it is private
/// unless the request is provably anonymous.
pub fn is_declared_cacheable(headers: &HeaderMap, wall_time: Time) -> bool {
    let directives = Directives::from_headers(headers);
    let generated_at = parse_date_header(headers, &header::DATE).unwrap_or(wall_time);
    let lifetime = get_explicit_lifetime(&directives, headers, generated_at).unwrap_or_default();
    directives.public
        || directives.s_maxage.is_some()
        || !lifetime.is_zero() && !directives.no_cache
}

fn may_store(response: &ResponseMetadata<'_>, directives: &Directives) -> bool {
    let is_no_store = |item: &[u8]| item.eq_ignore_ascii_case(b"no-store");
    let is_status_known = response.status.canonical_reason().is_some();
    // The statuses above 1xx respond to one request's range or precondition, or report that one
    // caller exceeded a limit.
    !matches!(response.status.as_u16(), ..200 | 206 | 304 | 412 | 416 | 428 | 429 | 431 | 511)
        && !directives.private
        && if directives.must_understand { is_status_known } else { !directives.no_store }
        && !iter_list_items(response.request_headers, &header::CACHE_CONTROL).any(is_no_store)
}

/// RFC 9110, 15.1.
fn is_cacheable_by_default(status: StatusCode) -> bool {
    matches!(status.as_u16(), 200 | 203 | 204 | 300 | 301 | 308 | 404 | 405 | 410 | 414 | 501)
}

/// Converts the response's age (RFC 9111, 4.2.3) to a time on the local clock. `Date` is truncated
/// to a second, so one second of the apparent age is ignored.
fn estimate_generation_time(response: &ResponseMetadata<'_>, generated_at: Time) -> Time {
    let age_seconds =
        iter_list_items(response.headers, &header::AGE).next().and_then(parse_digits).unwrap_or(0);
    let apparent_seconds = (response.received_at_wall - generated_at).as_secs().saturating_sub(1);
    let response_delay = response.received_at - response.sent_at;
    let corrected_age = Duration::from_secs(age_seconds).saturating_add(response_delay);
    let age = Duration::from_secs(apparent_seconds).max(corrected_age);
    Time::default() + (response.received_at - Time::default()).saturating_sub(age)
}

fn get_implicit_lifetime(
    response: &ResponseMetadata<'_>,
    generated_at: Time,
    options: &FreshnessOptions,
    rng: &mut Rng,
) -> Duration {
    let max_lifetime = match (options.ttl, response.status.as_u16()) {
        (Some(_), 404 | 410) => return options.sample_lifetime(false, rng),
        (Some(_), ..400) => return options.sample_lifetime(true, rng),
        _ => parse_date_header(response.headers, &header::LAST_MODIFIED).map_or(
            Duration::ZERO,
            |last_modified| {
                MAX_HEURISTIC_LIFETIME.min((generated_at - last_modified) / HEURISTIC_DIVISOR)
            },
        ),
    };
    options.apply_jitter(max_lifetime, rng)
}
