//! The usage in a period, and the rankings that are derived from it.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;
use std::net::IpAddr;

use super::Usage;
use crate::request_class::RequestClass;

/// A map is truncated to this many keys when it has more than twice as many.
pub(super) const RETAINED_KEY_COUNT: usize = 256;
/// An untrusted proxy is reported if it forwards at least one in this many of all requests.
const PROXY_REQUEST_DIVISOR: u64 = 16;
/// Fewer requests are too small a sample to report an untrusted proxy.
const MIN_FORWARDED_COUNT: u64 = 20;

/// The usage in one period.
#[derive(Default)]
pub struct UsageSummary {
    /// The usage of all requests.
    pub total: Usage,
    /// By client address.
    pub addresses: UsageMap<IpAddr>,
    /// By the hash of the caller key, from any address.
    pub keys: UsageMap<u64>,
    /// By request class.
    pub classes: UsageMap<RequestClass>,
    pub(super) untrusted_proxies: UsageMap<IpAddr>,
}

impl UsageSummary {
    /// Returns the few untrusted peers that together forwarded most requests, in ascending order.
    /// Their clients are indistinguishable. The list is empty if there are no such peers.
    pub fn list_untrusted_proxies(&self) -> Vec<IpAddr> {
        let mut addresses = Vec::new();
        let mut forwarded_count = 0;
        for (&address, usage) in &self.untrusted_proxies.0 {
            if usage.request_count * PROXY_REQUEST_DIVISOR >= self.total.request_count {
                addresses.push(address);
                forwarded_count += usage.request_count;
            }
        }
        if forwarded_count < MIN_FORWARDED_COUNT || forwarded_count <= self.total.request_count / 2
        {
            return Vec::new();
        }
        addresses.sort_unstable();
        addresses
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.total += other.total;
        self.addresses.merge(&other.addresses);
        self.keys.merge(&other.keys);
        self.classes.merge(&other.classes);
        self.untrusted_proxies.merge(&other.untrusted_proxies);
    }

    pub(super) fn evict_light_keys(&mut self) {
        self.addresses.evict_light_keys(self.total);
        self.keys.evict_light_keys(self.total);
        self.classes.evict_light_keys(self.total);
        self.untrusted_proxies.evict_light_keys(self.total);
    }
}

/// The usage of each heavy key. Clients choose the keys, so the hasher is randomly seeded.
pub struct UsageMap<K>(pub(super) HashMap<K, Usage>);

impl<K> Default for UsageMap<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Copy + Ord + Hash> UsageMap<K> {
    /// Returns the keys that are among the first `count` by requests, by service time or by
    /// rejections, in descending order of requests.
    pub fn list_top(&self, count: usize) -> Vec<(K, Usage)> {
        let mut entries: Vec<_> = self.0.iter().map(|(&key, &usage)| (key, usage)).collect();
        let mut top = Vec::new();
        for index in 0..Usage::default().to_measures().len() {
            let get_measure = |usage: Usage| usage.to_measures()[index];
            if entries.len() > count {
                entries.select_nth_unstable_by_key(count, |&(key, usage)| {
                    (Reverse(get_measure(usage)), key)
                });
            }
            top.extend(entries.iter().take(count).filter(|(_, usage)| get_measure(*usage) > 0));
        }
        top.sort_unstable_by_key(|&(key, usage): &(K, Usage)| (Reverse(usage.request_count), key));
        top.dedup();
        top
    }

    pub(super) fn add_usage(&mut self, key: K, usage: Usage) {
        *self.0.entry(key).or_default() += usage;
    }

    fn merge(&mut self, other: &Self) {
        for (&key, &usage) in &other.0 {
            self.add_usage(key, usage);
        }
    }

    fn evict_light_keys(&mut self, total: Usage) {
        if self.0.len() <= 2 * RETAINED_KEY_COUNT {
            return;
        }
        let compute_score = Usage::build_scorer(total);
        let mut entries: Vec<_> = self.0.drain().collect();
        entries.select_nth_unstable_by(RETAINED_KEY_COUNT, |(_, left), (_, right)| {
            compute_score(*right).total_cmp(&compute_score(*left))
        });
        self.0.extend(entries.into_iter().take(RETAINED_KEY_COUNT));
    }
}
