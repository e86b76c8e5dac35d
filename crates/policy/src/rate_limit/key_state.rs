//! The rate limit state of one key, including the tokens leased from the shared store.

use std::time::Duration;

use super::{Quota, QuotaPartition, RateDecision, RetentionPriority, UsageCounter};
use crate::Time;

/// The lease size of a new key, if the quota allows it: enough that a low-rate key seldom needs a
/// store call.
const INITIAL_LEASE_TOKENS: u32 = 64;

/// The lease size doubles if a lease is used up sooner than this, and halves otherwise.
const TARGET_LEASE_DURATION: Duration = Duration::from_secs(10);

/// A lease is renewed when less than its size divided by this remains.
const RENEWAL_DIVISOR: u32 = 4;

/// An unused lease is dropped after this long, which exceeds the gaps in bursty traffic.
const LEASE_TTL: Duration = Duration::from_secs(30);

/// How long a rejection is cached. It is short because another gateway may have returned tokens.
const REJECTION_CACHE_TTL: Duration = Duration::from_secs(1);

/// After the store is exhausted, tokens accumulate for up to this long, so that one call fetches
/// many.
const MAX_REFILL_WAIT: Duration = Duration::from_millis(10);

/// A request to the shared store for the tokens of one key.
#[derive(Clone, Copy, Debug, Default)]
pub struct TokenRequest {
    /// Unused tokens to return first.
    pub returned_tokens: u32,
    /// Tokens consumed without the store, which it charges even beyond the quota.
    pub unsynced_tokens: u32,
    /// The store grants nothing unless this many tokens are available.
    pub min_tokens: u32,
    /// The store grants at most this many tokens.
    pub max_tokens: u32,
}

/// The store's response to a [`TokenRequest`].
#[derive(Clone, Copy, Debug)]
pub struct TokenResponse {
    /// The shared counter immediately before the grant.
    pub counter: UsageCounter,
    /// The tokens that the store granted.
    pub granted_tokens: u32,
}

/// The state of one key in one process.
///
/// Without a shared store, the counter is authoritative. With one, it is a copy of the store's
/// counter from the last call. Other gateways can only have consumed more since, so the store would
/// also reject whatever the copy rejects. If the store becomes unavailable, counting continues from
/// the copy, so no key gets a new burst.
#[derive(Debug)]
pub struct KeyState {
    quota: Quota,
    counter: UsageCounter,
    rejection_count: u32,
    leased_tokens: u32,
    lease_size: u32,
    /// Tokens consumed since the last request to the store, which it has not seen.
    unsynced_tokens: u32,
    synced_at: Time,
    /// The store granted fewer tokens than requested.
    is_store_exhausted: bool,
    is_renewing: bool,
}

impl KeyState {
    pub(super) fn new(quota: Quota) -> Self {
        Self {
            quota,
            counter: UsageCounter::default(),
            rejection_count: 0,
            leased_tokens: 0,
            lease_size: INITIAL_LEASE_TOKENS,
            unsynced_tokens: 0,
            synced_at: Time::default(),
            is_store_exhausted: false,
            is_renewing: false,
        }
    }

    /// Switches to `quota`. Time until `now` counts under the previous quota, and the lease is
    /// dropped because it was sized for that one.
    pub(super) fn set_quota(&mut self, now: Time, quota: &Quota) {
        if self.quota != *quota {
            self.counter.advance(now, &self.quota);
            let Self { counter, rejection_count, unsynced_tokens, .. } = *self;
            *self = Self { counter, rejection_count, unsynced_tokens, ..Self::new(*quota) };
        }
    }

    /// Acquires `cost` tokens without the store, within this gateway's partition of the quota.
    pub fn acquire_local(
        &mut self,
        now: Time,
        cost: u32,
        partition: &QuotaPartition,
    ) -> RateDecision {
        let decision =
            self.counter.try_acquire(now, &self.quota, partition.scale_cost(&self.quota, cost));
        self.count_rejection(decision)
    }

    /// Records tokens acquired locally, so that the store's recovery does not allow a new burst.
    pub fn record_unsynced(&mut self, cost: u32) {
        self.unsynced_tokens = self.unsynced_tokens.saturating_add(cost);
    }

    /// Reverts an [`acquire_local`](Self::acquire_local) made at `charged_at`.
    pub fn refund_local(&mut self, charged_at: Time, cost: u32, partition: &QuotaPartition) {
        self.counter.refund(charged_at, &self.quota, partition.scale_cost(&self.quota, cost));
        self.unsynced_tokens = self.unsynced_tokens.saturating_sub(cost);
    }

    /// Decides from the lease or a cached rejection. `None` means that the store must be called.
    pub fn acquire_leased(
        &mut self,
        now: Time,
        cost: u32,
        partition: &QuotaPartition,
    ) -> Option<RateDecision> {
        self.counter.advance(now, &self.quota);
        if let Some(remaining) = self.leased_tokens.checked_sub(cost) {
            self.leased_tokens = remaining;
            return Some(Ok(self.counter.get_status(now, &self.quota, remaining)));
        }
        let age = now - self.synced_at;
        if age >= REJECTION_CACHE_TTL {
            return None;
        }
        let quota_wait = self.counter.get_retry_after(now, &self.quota, cost.into());
        let lease_secs = f64::from(partition.get_max_lease_tokens(&self.quota)) / self.quota.rate();
        let refill_time = Duration::from_secs_f64(lease_secs).min(MAX_REFILL_WAIT);
        let refill_wait = Some(refill_time.saturating_sub(age))
            .filter(|wait| self.is_store_exhausted && !wait.is_zero());
        let retry_after = quota_wait.max(refill_wait)?;
        Some(self.count_rejection(Err(retry_after)))
    }

    /// Refunds `tokens` that the store granted. Returns how many do not fit in the lease and must
    /// be returned to the store.
    pub fn refund_leased(
        &mut self,
        charged_at: Time,
        tokens: u32,
        partition: &QuotaPartition,
    ) -> u32 {
        if !self.quota.is_bucket() && self.counter.reference_time > charged_at {
            return 0;
        }
        let free_capacity =
            partition.get_max_lease_tokens(&self.quota).saturating_sub(self.leased_tokens);
        let retained = tokens.min(free_capacity);
        self.leased_tokens += retained;
        self.counter.refund(charged_at, &self.quota, (tokens - retained).into());
        tokens - retained
    }

    /// Whether to renew the lease before it is used up. Returns `true` once per lease.
    pub fn try_start_renewal(&mut self, partition: &QuotaPartition) -> bool {
        let lease_size = self.lease_size.min(partition.get_max_lease_tokens(&self.quota));
        let is_low = self.leased_tokens < lease_size / RENEWAL_DIVISOR;
        let should_renew = is_low && !self.is_store_exhausted && !self.is_renewing;
        self.is_renewing |= should_renew;
        should_renew
    }

    /// Builds the store request for pending requests with these `costs`, plus a lease if needed.
    pub fn build_request(
        &mut self,
        now: Time,
        returned_tokens: u32,
        costs: &[u32],
        partition: &QuotaPartition,
    ) -> TokenRequest {
        let mut max_tokens = costs.iter().copied().fold(0, u32::saturating_add);
        if max_tokens > 0 || self.is_renewing {
            let is_busy = now - self.synced_at < TARGET_LEASE_DURATION;
            let size =
                if is_busy { self.lease_size.saturating_mul(2) } else { self.lease_size / 2 };
            self.lease_size =
                size.max(INITIAL_LEASE_TOKENS).min(partition.get_max_lease_tokens(&self.quota));
            max_tokens =
                max_tokens.saturating_add(self.lease_size.saturating_sub(self.leased_tokens));
        }
        // All unsynced tokens have been refilled, except this gateway's part of the current level.
        self.counter.advance(now, &self.quota);
        let unsynced_tokens = std::mem::take(&mut self.unsynced_tokens)
            .min(partition.get_local_tokens(self.counter.level));
        let min_tokens = costs.iter().copied().min().unwrap_or(1);
        TokenRequest { returned_tokens, unsynced_tokens, min_tokens, max_tokens }
    }

    /// Distributes the tokens in `response`. Returns a decision for each of `costs`, and the number
    /// of tokens to return to the store.
    pub fn apply_response(
        &mut self,
        now: Time,
        request: &TokenRequest,
        response: TokenResponse,
        costs: &[u32],
        partition: &QuotaPartition,
    ) -> (Vec<RateDecision>, u32) {
        let mut remaining = response.granted_tokens;
        self.counter = response.counter;
        self.synced_at = now;
        self.is_store_exhausted = remaining < request.max_tokens;
        self.is_renewing = false;
        let mut decisions = Vec::with_capacity(costs.len());
        for &cost in costs {
            let decision = if cost <= remaining {
                self.counter.try_acquire(now, &self.quota, cost.into())
            } else {
                Err(self
                    .counter
                    .get_retry_after(now, &self.quota, cost.into())
                    .unwrap_or(MAX_REFILL_WAIT))
            };
            if decision.is_ok() {
                remaining -= cost;
            }
            decisions.push(self.count_rejection(decision));
        }
        self.counter.level += f64::from(remaining);
        (decisions, self.refund_leased(Time::NEVER, remaining, partition))
    }

    /// The quota that currently applies to the key.
    pub fn get_quota(&self) -> Quota {
        self.quota
    }

    /// Returns the usage that another process has not received yet, or `None` if there is none.
    /// `exported` is the counter as of the last export to that process, or a default one, and is
    /// updated.
    pub fn export_usage(&self, now: Time, exported: &mut UsageCounter) -> Option<UsageCounter> {
        let mut current = self.counter;
        current.advance(now, &self.quota);
        exported.advance(now, &self.quota);
        let increase = UsageCounter {
            reference_time: current.reference_time,
            level: (current.level - exported.level).max(0.0),
            previous: (current.previous - exported.previous).max(0.0),
        };
        *exported = current;
        (!increase.is_unused()).then_some(increase)
    }

    /// Adds usage that another process has exported.
    pub fn import_usage(&mut self, now: Time, mut usage: UsageCounter) {
        usage.advance(now, &self.quota);
        self.counter.advance(now, &self.quota);
        if self.counter.is_unused() {
            self.counter = usage;
        } else {
            self.counter.level += usage.level;
            self.counter.previous += usage.previous;
        }
    }

    fn count_rejection(&mut self, decision: RateDecision) -> RateDecision {
        self.rejection_count = self.rejection_count.saturating_add(decision.is_err().into());
        decision
    }
}

impl RetentionPriority for KeyState {
    fn get_retention_priority(&self, now: Time) -> Option<f64> {
        let mut counter = self.counter;
        counter.advance(now, &self.quota);
        let used = counter.get_used_tokens(now, &self.quota);
        let in_use = used > 0.0 || (self.leased_tokens > 0 && now - self.synced_at < LEASE_TTL);
        in_use.then(|| (used / self.quota.capacity(1.0)).min(1.0) + f64::from(self.rejection_count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_exports_transfer_each_request_once() {
        let day = Duration::from_hours(24);
        for quota in [
            Quota::token_bucket(20, day, 20),
            Quota::leaky_bucket(20, day, day * 19 / 20),
            Quota::sliding_window(20, day),
            Quota::fixed_window(20, day),
        ] {
            let mut old = KeyState::new(quota);
            let mut new = KeyState::new(quota);
            let mut exported = UsageCounter::default();
            let mut now = Time::default() + 100 * day;
            let admit = |key_state: &mut KeyState, now, count| {
                (0..count)
                    .filter(|_| key_state.acquire_local(now, 1, &QuotaPartition::WHOLE).is_ok())
                    .count()
            };
            for old_count in [5, 0, 3] {
                assert_eq!(admit(&mut old, now, old_count), old_count);
                now = now + Duration::from_secs(1);
                let usage = old.export_usage(now, &mut exported);
                assert_eq!(usage.is_some(), old_count > 0);
                if let Some(usage) = usage {
                    new.import_usage(now, usage);
                }
                assert_eq!(admit(&mut new, now, 1), 1);
            }
            assert_eq!(admit(&mut new, now, 20), 20 - 8 - 3, "{quota:?}");
            assert_eq!(admit(&mut new, now + 3 * day, 30), 20, "{quota:?}");
        }
    }
}
