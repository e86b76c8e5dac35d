//! Refusals, and the error type of a guarded call.

use std::fmt;
use std::num::NonZeroU64;
use std::time::Duration;

use http::{HeaderMap, Response, header};
use seawall_policy::http_semantics::round_up_seconds;
use seawall_policy::rate_limit::headers::{
    RATE_LIMIT, RATE_LIMIT_POLICY, format_policy, format_service_limit,
};

use crate::Refusal;

/// A call that a protection rejected, or cancelled at its deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refused {
    reason: Refusal,
    /// In nanoseconds, so that creating a refusal needs no division.
    retry_after: Option<NonZeroU64>,
    /// The quota of the rate limit that refused the call.
    quota: Option<AdvertisedQuota>,
}

/// A quota as the `RateLimit-Policy` header states it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AdvertisedQuota {
    pub(crate) count: u32,
    pub(crate) window_seconds: u32,
}

/// Converts `duration` to nanoseconds, clamped to the range of `NonZeroU64`.
pub(crate) fn to_nonzero_nanos(duration: Duration) -> NonZeroU64 {
    NonZeroU64::new(duration.as_nanos().try_into().unwrap_or(u64::MAX)).unwrap_or(NonZeroU64::MIN)
}

impl Refused {
    #[inline]
    pub(crate) fn new(reason: Refusal, retry_after: Option<Duration>) -> Self {
        Self { reason, retry_after: retry_after.map(to_nonzero_nanos), quota: None }
    }

    #[inline]
    pub(crate) fn rate_limited(quota: AdvertisedQuota, retry_after_nanos: NonZeroU64) -> Self {
        Self {
            reason: Refusal::RateLimited,
            retry_after: Some(retry_after_nanos),
            quota: Some(quota),
        }
    }

    /// One of `RateLimited`, `BreakerOpen`, `RouteFull` (the bulkhead), `Overloaded` and `Timeout`.
    /// The call may have run only if it is `Timeout`.
    pub fn reason(&self) -> Refusal {
        self.reason
    }

    /// The delay before a retry, if it is known.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after.map(|nanos| Duration::from_nanos(nanos.get()))
    }

    /// Builds the HTTP response that the gateway sends for this refusal.
    pub fn to_response<B: From<&'static str>>(&self) -> Response<B> {
        self.build_response(false).map(B::from)
    }

    pub(crate) fn build_response(&self, is_grpc: bool) -> Response<&'static str> {
        let mut response = self.reason.response(is_grpc, HeaderMap::new());
        let Some(retry_after) = self.retry_after() else { return response };
        let headers = response.headers_mut();
        headers.insert(header::RETRY_AFTER, round_up_seconds(retry_after).into());
        if let Some(AdvertisedQuota { count, window_seconds }) = self.quota {
            headers.insert(RATE_LIMIT_POLICY, format_policy("default", count, window_seconds));
            headers.insert(RATE_LIMIT, format_service_limit("default", 0, retry_after));
        }
        response
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "refused: {}", self.reason.label())
    }
}

impl std::error::Error for Refused {}

/// The error of a guarded call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error<E> {
    /// A protection refused the call.
    Refused(Refused),
    /// The call ran and returned this error.
    Failed(E),
}

impl<E> Error<E> {
    /// The reason, if a protection refused the call.
    pub fn refusal(&self) -> Option<Refusal> {
        match self {
            Self::Refused(refused) => Some(refused.reason),
            Self::Failed(_) => None,
        }
    }
}

impl<E> From<Refused> for Error<E> {
    fn from(refused: Refused) -> Self {
        Self::Refused(refused)
    }
}

impl<E: fmt::Display> fmt::Display for Error<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(refused) => refused.fmt(f),
            Self::Failed(error) => error.fmt(f),
        }
    }
}

impl<E: std::error::Error> std::error::Error for Error<E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Refused(_) => None,
            Self::Failed(error) => error.source(),
        }
    }
}
