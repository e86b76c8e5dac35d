//! The cache status of a request: its metric label and its `Cache-Status` header (RFC 9211).

use std::fmt::Write;

use http::{HeaderName, HeaderValue, StatusCode};

/// The result of a cache lookup.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CacheStatus {
    Hit,
    RedisHit,
    Stale,
    Collapsed,
    Revalidated,
    Miss,
    Bypass,
}

const LABELS: [&str; 7] =
    ["hit", "redis_hit", "stale", "collapsed", "revalidated", "miss", "bypass"];

impl CacheStatus {
    pub(crate) const COUNT: usize = LABELS.len();

    pub(crate) fn label(self) -> &'static str {
        LABELS[self as usize]
    }

    /// The metric label of each variant, in order.
    pub(crate) fn iter_labels() -> impl Iterator<Item = &'static str> {
        LABELS.into_iter()
    }
}

/// The reason why a request was forwarded: the `fwd` parameter.
#[derive(Clone, Copy)]
pub(crate) enum ForwardReason {
    Bypass,
    Method,
    Miss,
    Stale,
}

impl ForwardReason {
    fn as_str(self) -> &'static str {
        match self {
            Self::Bypass => "bypass",
            Self::Method => "method",
            Self::Miss => "miss",
            Self::Stale => "stale",
        }
    }
}

/// The parameters of `Cache-Status` that a fresh hit does not have.
#[derive(Default)]
pub(crate) struct StatusDetails {
    pub(crate) forward_reason: Option<ForwardReason>,
    pub(crate) upstream_status: Option<StatusCode>,
    /// How long ago the served entry expired, in seconds.
    pub(crate) stale_seconds: Option<u64>,
    /// The unrecognized request header that prevented storing the response.
    pub(crate) private_header: Option<HeaderName>,
}

/// The `Cache-Status` member for a response with `status`.
pub(crate) fn format_cache_status(
    cache_status: CacheStatus,
    details: Option<&StatusDetails>,
    status: StatusCode,
) -> HeaderValue {
    let details = match (cache_status, details) {
        (CacheStatus::RedisHit, _) => {
            return HeaderValue::from_static("seawall; hit; detail=redis");
        }
        (CacheStatus::Hit, _) | (_, None) => {
            return const { HeaderValue::from_static("seawall; hit") };
        }
        (_, Some(details)) => details,
    };
    let mut text = match (details.forward_reason, cache_status) {
        (None, _) => "seawall; hit".to_owned(),
        (Some(_), CacheStatus::Stale | CacheStatus::Revalidated) => "seawall; fwd=stale".to_owned(),
        (Some(reason), _) => ["seawall; fwd=", reason.as_str()].concat(),
    };
    let is_revalidated = cache_status == CacheStatus::Revalidated;
    if let Some(upstream_status) = details.upstream_status
        && (upstream_status != status || is_revalidated)
    {
        _ = write!(text, "; fwd-status={}", upstream_status.as_str());
    }
    if cache_status == CacheStatus::Collapsed {
        text += "; collapsed";
    }
    if let Some(stale_seconds) = details.stale_seconds {
        _ = write!(text, "; ttl={}; detail=stale", -stale_seconds.cast_signed());
    } else if let Some(name) = &details.private_header {
        _ = write!(text, "; detail=\"private: {name}\"");
    }
    text.try_into().expect("tokens and digits form a valid header value")
}
