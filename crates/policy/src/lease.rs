//! Leases with fencing tokens: ownership, renewal times and expiry.

use std::time::Duration;

use crate::Time;

/// A lease is renewed after its TTL divided by this, which leaves time for several retries.
const RENEWAL_DIVISOR: u32 = 3;

/// The holder stops early by the TTL divided by this, to allow for clock drift and shutdown time.
const SAFETY_MARGIN_DIVISOR: u32 = 10;

/// A failed attempt is retried after the TTL divided by this.
const RETRY_DIVISOR: u32 = 30;

/// The maximum interval between attempts, which bounds how long a released lease stays unowned.
const MAX_RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// A tick further ahead of the store's clock than this comes from an incorrect clock. Recording it
/// would block every earlier tick.
pub const MAX_CLOCK_SKEW: Duration = Duration::from_mins(1);

/// The deadlines of a lease, on its holder's clock.
///
/// Invariant: the holder stops before the lease expires in the store, because the holder measures
/// from when it sent the request, and the store from when the request arrived.
#[derive(Clone, Copy, Debug)]
pub struct LeaseTiming {
    /// How long the store keeps the lease after an acquisition or renewal.
    pub ttl: Duration,
}

impl LeaseTiming {
    /// When to renew a lease whose last successful request was sent at `sent_at`.
    pub fn get_renewal_time(self, sent_at: Time) -> Time {
        sent_at + self.ttl / RENEWAL_DIVISOR
    }

    /// When the holder must stop if no renewal has succeeded since `sent_at`.
    pub fn get_stop_deadline(self, sent_at: Time) -> Time {
        sent_at + (self.ttl - self.ttl / SAFETY_MARGIN_DIVISOR)
    }

    /// The interval between attempts to acquire or renew.
    pub fn get_retry_interval(self) -> Duration {
        (self.ttl / RETRY_DIVISOR).min(MAX_RETRY_INTERVAL)
    }
}

/// Why a lease was not granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AcquireError {
    /// Another owner holds the lease. The requested tick is consumed nevertheless.
    HeldByOther,
    /// This tick, or a later one, has already been claimed.
    TickClaimed,
    /// The tick is more than [`MAX_CLOCK_SKEW`] ahead of the store's clock.
    ClockSkew,
    /// The store started after the tick and has no record of the lease, so it may have lost a
    /// claim.
    StateLost,
}

/// The stored state of one lease. The Redis script implements the same rules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LeaseRecord {
    /// The id of the current or last holder.
    pub owner: u128,
    /// When the lease expires.
    pub expires_at: Time,
    /// The fencing token of the current or last holder. It increases with each acquisition.
    pub fencing_token: u64,
    /// The latest claimed tick.
    pub last_tick: Time,
}

impl LeaseRecord {
    /// Acquires the lease for `ttl`, and returns its fencing token. A repeated request from the
    /// same `owner`, as after a lost reply, returns the same token.
    pub fn try_acquire(
        &mut self,
        now: Time,
        owner: u128,
        ttl: Duration,
        tick: Option<Time>,
    ) -> Result<u64, AcquireError> {
        if let Ok(fencing_token) = self.try_renew(now, owner, ttl) {
            return Ok(fencing_token);
        }
        match tick {
            Some(tick) if tick > now + MAX_CLOCK_SKEW => return Err(AcquireError::ClockSkew),
            Some(tick) if tick <= self.last_tick => return Err(AcquireError::TickClaimed),
            Some(tick) => self.last_tick = tick,
            None => {}
        }
        if now < self.expires_at {
            return Err(AcquireError::HeldByOther);
        }
        // Deriving tokens from the clock keeps them increasing even if the record is lost.
        let now_micros = (now - Time::default()).as_micros() as u64;
        self.fencing_token = now_micros.max(self.fencing_token.saturating_add(1));
        self.owner = owner;
        self.expires_at = now + ttl;
        Ok(self.fencing_token)
    }

    /// Extends the lease of `owner` by `ttl`, and returns its fencing token. A zero `ttl` releases
    /// it.
    pub fn try_renew(
        &mut self,
        now: Time,
        owner: u128,
        ttl: Duration,
    ) -> Result<u64, AcquireError> {
        if self.owner != owner || self.expires_at <= now {
            return Err(AcquireError::HeldByOther);
        }
        self.expires_at = now + ttl;
        Ok(self.fencing_token)
    }
}
