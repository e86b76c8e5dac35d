//! Fallback eligibility: which fallbacks may handle a request that its upstream did not serve.
//!
//! Invariant: a write falls back only while it provably has had no side effect, and a write that
//! failed is never reported as successful.

use http::StatusCode;

/// The type of a fallback.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FallbackKind {
    /// Serves an expired response from the cache.
    Stale,
    /// Sends the request to another upstream.
    Upstream,
    /// Sends a fixed response with this status.
    Respond(StatusCode),
    /// Spools the request for later delivery.
    Defer,
}

/// The properties of a request that determine which fallbacks are eligible.
#[derive(Clone, Copy, Debug)]
pub struct FallbackRequest {
    /// Whether its method is unsafe (RFC 9110, 9.2.1).
    pub is_write: bool,
    /// Whether an upstream may already have executed it.
    pub may_have_side_effect: bool,
    /// Whether its body, if any, can be sent again.
    pub is_replayable: bool,
}

impl FallbackKind {
    /// The name in the `Seawall-Degraded` header.
    pub fn label(self) -> &'static str {
        match self {
            Self::Stale => "stale",
            Self::Upstream => "upstream",
            Self::Respond(_) => "fixed",
            Self::Defer => "deferred",
        }
    }

    /// Whether a fallback of this type may handle `request`.
    pub fn is_eligible(self, request: FallbackRequest) -> bool {
        if request.is_write && request.may_have_side_effect {
            return false;
        }
        match self {
            Self::Stale => !request.is_write,
            Self::Upstream => request.is_replayable,
            Self::Respond(status) => !request.is_write || status.as_u16() >= 400,
            Self::Defer => request.is_write,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const READ: FallbackRequest =
        FallbackRequest { is_write: false, may_have_side_effect: false, is_replayable: true };
    const WRITE: FallbackRequest = FallbackRequest { is_write: true, ..READ };

    const FIXED_SUCCESS: FallbackKind = FallbackKind::Respond(StatusCode::OK);
    const FIXED_ERROR: FallbackKind = FallbackKind::Respond(StatusCode::BAD_REQUEST);

    fn list_eligible(request: FallbackRequest) -> Vec<FallbackKind> {
        [
            FallbackKind::Stale,
            FallbackKind::Upstream,
            FIXED_SUCCESS,
            FIXED_ERROR,
            FallbackKind::Defer,
        ]
        .into_iter()
        .filter(|kind| kind.is_eligible(request))
        .collect()
    }

    #[test]
    fn read_is_eligible_for_everything_except_deferral_even_after_it_was_sent() {
        let expected = [FallbackKind::Stale, FallbackKind::Upstream, FIXED_SUCCESS, FIXED_ERROR];
        assert_eq!(list_eligible(READ), expected);
        assert_eq!(list_eligible(FallbackRequest { may_have_side_effect: true, ..READ }), expected);
    }

    #[test]
    fn failed_write_is_never_reported_as_successful() {
        assert_eq!(
            list_eligible(WRITE),
            [FallbackKind::Upstream, FIXED_ERROR, FallbackKind::Defer]
        );
    }

    #[test]
    fn write_that_may_have_executed_has_no_fallback() {
        assert_eq!(list_eligible(FallbackRequest { may_have_side_effect: true, ..WRITE }), []);
    }

    #[test]
    fn another_upstream_requires_a_replayable_body() {
        for request in [READ, WRITE] {
            let request = FallbackRequest { is_replayable: false, ..request };
            assert!(!FallbackKind::Upstream.is_eligible(request));
        }
    }
}
