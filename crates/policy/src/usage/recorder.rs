//! One thread's usage since it was last drained.

use std::hash::{BuildHasher, Hash};
use std::net::IpAddr;

use rustc_hash::FxBuildHasher;

use super::{Usage, UsageMap, UsageSummary};
use crate::request_class::RequestClass;

const SET_COUNT: usize = 64;
const ENTRIES_PER_SET: usize = 4;

/// One finished request.
#[derive(Clone, Copy, Debug)]
pub struct UsageSample {
    /// The client's address, masked to /64 if it is IPv6.
    pub address: IpAddr,
    /// The hash of the caller key, if the request has one.
    pub key_hash: Option<u64>,
    /// `None` if the request ended before it was classified.
    pub class: Option<RequestClass>,
    /// The peer's address, if it sent a forwarding header and is not a trusted proxy.
    pub untrusted_proxy: Option<IpAddr>,
    /// What the request used.
    pub usage: Usage,
}

/// Counts the requests of one thread.
#[derive(Default)]
pub struct UsageRecorder {
    total: Usage,
    addresses: UsageTable<IpAddr>,
    keys: UsageTable<u64>,
    classes: UsageTable<RequestClass>,
    untrusted_proxies: UsageTable<IpAddr>,
}

impl UsageRecorder {
    /// Counts one request.
    #[inline]
    pub fn record_sample(&mut self, sample: &UsageSample) {
        self.total += sample.usage;
        self.addresses.add_usage(sample.address, sample.usage, &self.total);
        if let Some(key_hash) = sample.key_hash {
            self.keys.add_usage(key_hash, sample.usage, &self.total);
        }
        if let Some(class) = sample.class {
            self.classes.add_usage(class, sample.usage, &self.total);
        }
        if let Some(address) = sample.untrusted_proxy {
            self.untrusted_proxies.add_usage(address, sample.usage, &self.total);
        }
    }

    /// Whether no request was counted since the last drain.
    pub fn is_empty(&self) -> bool {
        self.total.request_count == 0
    }

    pub(super) fn drain_into(&mut self, summary: &mut UsageSummary) {
        summary.total += std::mem::take(&mut self.total);
        self.addresses.drain_into(&mut summary.addresses);
        self.keys.drain_into(&mut summary.keys);
        self.classes.drain_into(&mut summary.classes);
        self.untrusted_proxies.drain_into(&mut summary.untrusted_proxies);
    }
}

#[derive(Clone, Copy)]
struct Entry<K> {
    key: K,
    usage: Usage,
}

/// A set-associative variant of Space-Saving: a new key replaces the lightest entry of its set.
///
/// Unlike in Space-Saving, it does not inherit that entry's usage, so no caller is charged for
/// another's requests. Inheritance displaces keys that were heavy once; here the drain does that.
struct UsageTable<K> {
    /// Invariant: the used entries of a set precede the unused ones.
    sets: Box<[[Option<Entry<K>>; ENTRIES_PER_SET]; SET_COUNT]>,
}

impl<K: Copy> Default for UsageTable<K> {
    fn default() -> Self {
        Self { sets: Box::new([[None; _]; _]) }
    }
}

impl<K: Copy + Ord + Hash> UsageTable<K> {
    #[inline]
    fn add_usage(&mut self, key: K, usage: Usage, total: &Usage) {
        let set = &mut self.sets[FxBuildHasher.hash_one(key) as usize % SET_COUNT];
        match set.iter_mut().find(|entry| entry.as_ref().is_none_or(|entry| entry.key == key)) {
            Some(entry) => {
                entry.get_or_insert(Entry { key, usage: Usage::default() }).usage += usage
            }
            None => {
                let compute_score = Usage::build_scorer(*total);
                // The bits of non-negative floats have the same order as their values.
                let lightest = set
                    .iter_mut()
                    .flatten()
                    .min_by_key(|entry| compute_score(entry.usage).to_bits());
                if let Some(entry) = lightest {
                    *entry = Entry { key, usage };
                }
            }
        }
    }

    fn drain_into(&mut self, map: &mut UsageMap<K>) {
        for entry in self.sets.as_flattened_mut().iter_mut().filter_map(Option::take) {
            map.add_usage(entry.key, entry.usage);
        }
    }
}
