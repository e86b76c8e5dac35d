//! Decides how long the addresses of a DNS name stay in use when lookups stop returning them.

use std::time::Duration;

use crate::Time;

/// How long addresses outlive the first negative response. It covers a record that is deleted and
/// created again, and is short because the addresses may be reassigned to another service.
pub const NEGATIVE_GRACE_PERIOD: Duration = Duration::from_secs(5);

/// The result of one lookup.
#[derive(Debug)]
pub enum Lookup<A> {
    /// The name resolved to these addresses.
    Found(Vec<A>),
    /// NXDOMAIN, or a response without addresses.
    NotFound,
    /// A timeout or SERVFAIL, which says nothing about the name.
    ResolverFailed,
}

/// The addresses in use for one name.
#[derive(Debug)]
pub struct AddressCache<A> {
    addresses: Vec<A>,
    /// Set by the first negative response since the name last had addresses.
    expires_at: Option<Time>,
}

impl<A> Default for AddressCache<A> {
    fn default() -> Self {
        Self { addresses: Vec::new(), expires_at: None }
    }
}

impl<A: PartialEq> AddressCache<A> {
    /// The current addresses. Empty if the name never resolved or has expired.
    pub fn addresses(&self) -> &[A] {
        &self.addresses
    }

    /// Records the result of a lookup, and returns whether the addresses changed.
    pub fn record_lookup(&mut self, now: Time, lookup: Lookup<A>) -> bool {
        match lookup {
            Lookup::Found(addresses) => {
                let has_changed = addresses != self.addresses;
                *self = Self { addresses, expires_at: None };
                return has_changed;
            }
            Lookup::NotFound if !self.addresses.is_empty() => {
                self.expires_at.get_or_insert(now + NEGATIVE_GRACE_PERIOD);
            }
            Lookup::NotFound | Lookup::ResolverFailed => {}
        }
        let has_expired = self.expires_at.is_some_and(|expires_at| now >= expires_at);
        if has_expired {
            *self = Self::default();
        }
        has_expired
    }

    /// The delay until the next lookup: `interval`, or less if the addresses expire sooner.
    pub fn get_refresh_delay(&self, now: Time, interval: Duration) -> Duration {
        self.expires_at.map_or(interval, |expires_at| interval.min(expires_at - now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at_second(second: u64) -> Time {
        Time::default() + Duration::from_secs(second)
    }

    fn create_cache() -> AddressCache<char> {
        let mut cache = AddressCache::default();
        assert!(cache.record_lookup(at_second(0), Lookup::Found(vec!['a'])));
        cache
    }

    #[test]
    fn addresses_expire_after_a_negative_response_even_with_a_long_refresh_interval() {
        let mut cache = create_cache();
        assert!(!cache.record_lookup(at_second(10), Lookup::NotFound));
        assert!(!cache.record_lookup(at_second(14), Lookup::NotFound));
        let delay = cache.get_refresh_delay(at_second(14), Duration::from_hours(1));
        assert_eq!(delay, Duration::from_secs(1));
        assert!(cache.record_lookup(at_second(15), Lookup::ResolverFailed));
        assert_eq!(cache.addresses(), []);
        assert!(!cache.record_lookup(at_second(30), Lookup::NotFound));
    }

    #[test]
    fn addresses_survive_resolver_failures_and_a_record_that_is_created_again() {
        let mut cache = create_cache();
        cache.record_lookup(at_second(1), Lookup::NotFound);
        assert!(!cache.record_lookup(at_second(2), Lookup::Found(vec!['a'])));
        assert!(!cache.record_lookup(at_second(86_400), Lookup::ResolverFailed));
        assert_eq!(cache.addresses(), ['a']);
    }
}
