//! Idempotency keys: how the record of a request determines the response to its duplicates.

mod quota;

use std::time::Duration;

use http::{HeaderMap, StatusCode, header};
pub use quota::{StorageQuota, StorageSpace};

use crate::Time;

/// Two consecutive renewals may be lost before a lease expires.
const RENEWALS_PER_LEASE: u32 = 3;

/// The record of the first request with an idempotency key.
#[derive(Debug)]
pub struct IdempotencyRecord {
    /// A hash of the request, which detects reuse of the key for a different one.
    pub fingerprint: u128,
    /// Until when the record's owner is assumed to be alive.
    pub lease_expires_at: Time,
    /// The encoded response, once the request has completed.
    pub response: Option<Vec<u8>>,
}

/// The result for a duplicate request. It is never executed, because the first request may have
/// taken effect.
#[derive(Debug, PartialEq, Eq)]
pub enum DuplicateStatus {
    /// The first request is still in progress.
    InProgress,
    /// The first request completed with this encoded response.
    Completed(Vec<u8>),
    /// The key was used for a different request.
    FingerprintMismatch,
    /// The owner's lease expired without a response.
    OutcomeUnknown,
}

impl IdempotencyRecord {
    /// The result for a duplicate request with `fingerprint`.
    pub fn classify_duplicate(self, now: Time, fingerprint: u128) -> DuplicateStatus {
        match self.response {
            _ if self.fingerprint != fingerprint => DuplicateStatus::FingerprintMismatch,
            Some(response) => DuplicateStatus::Completed(response),
            None if now < self.lease_expires_at => DuplicateStatus::InProgress,
            None => DuplicateStatus::OutcomeUnknown,
        }
    }
}

/// The interval at which an owner renews a lease of `lease_ttl`.
pub fn get_renewal_interval(lease_ttl: Duration) -> Duration {
    lease_ttl / RENEWALS_PER_LEASE
}

/// Whether a response states that the request was not processed, so that its key is free again.
///
/// A bare 503 does not: a proxy also sends it after a connection broke in mid-request.
pub fn is_unprocessed(status: StatusCode, headers: &HeaderMap) -> bool {
    const GRPC_UNAUTHENTICATED: &str = "16";
    match status.as_u16() {
        401 | 403 | 407 | 408 | 421 | 425 | 429 => true,
        503 => headers.contains_key(header::RETRY_AFTER),
        _ => headers.get("grpc-status").is_some_and(|code| code == GRPC_UNAUTHENTICATED),
    }
}

/// Whether an idempotency key contains a UUID or a similar random token, so that two users do not
/// choose it by coincidence, as they may choose `order-1`.
pub fn is_random_key(key: &[u8]) -> bool {
    let get_longest_run = |is_member: fn(&u8) -> bool| {
        key.split(|byte| !is_member(byte)).map(<[u8]>::len).max().unwrap_or_default()
    };
    get_longest_run(u8::is_ascii_alphanumeric) >= 16
        || get_longest_run(|byte| byte.is_ascii_hexdigit() || *byte == b'-') >= 32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_explicit_rejection_is_unprocessed() {
        let retry_after = HeaderMap::from_iter([(header::RETRY_AFTER, 1.into())]);
        let list_unprocessed = |headers: &HeaderMap| -> Vec<u16> {
            let is_listed = |code: &u16| is_unprocessed((*code).try_into().unwrap(), headers);
            (200..600).filter(is_listed).collect()
        };
        assert_eq!(list_unprocessed(&HeaderMap::new()), [401, 403, 407, 408, 421, 425, 429]);
        assert_eq!(list_unprocessed(&retry_after), [401, 403, 407, 408, 421, 425, 429, 503]);
    }

    #[test]
    fn counters_and_dates_are_not_random_keys() {
        for key in ["1", "order-1042", "daily-bonus-2027-01-07"] {
            assert!(!is_random_key(key.as_bytes()), "{key}");
        }
        for key in ["pay-8e03978e-40d5-43e8-bc93-6894a57f9324", "01ARZ3NDEKTSV4RRFFQ69G5FAV"] {
            assert!(is_random_key(key.as_bytes()), "{key}");
        }
    }
}
