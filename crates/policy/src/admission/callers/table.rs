//! The recent usage of each caller, in a set-associative table of bounded size.
//!
//! Usage is measured in mean requests. It decays exponentially with the work that the upstream is
//! given and not with time, so a share means the same at every request rate and latency.

use std::num::NonZeroU16;
use std::time::Duration;

use crate::Time;

/// Usage falls by a factor of e while this many requests are admitted, so it is the sum of all.
pub(super) const USAGE_MEMORY: f32 = 2400.0;
/// A caller is established for this long after an admission, which covers reading a page.
const ESTABLISHED_TTL: Duration = Duration::from_mins(5);
const ENTRIES_PER_SET: usize = 4;
/// The table doubles between these sizes. The largest takes 2.5 MiB, for 65,536 callers.
const MIN_SET_COUNT: usize = 4;
const MAX_SET_COUNT: usize = 16_384;
/// Usage is decayed in steps of at least this many requests, which spares a busy caller an `exp`.
const MIN_DECAY_STEP: u32 = 8;

/// What a caller within its share is to the current overload.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tenure {
    /// It has not been admitted.
    New,
    /// It was first admitted during the overload.
    Recent,
    /// It was admitted before.
    Earlier,
}

/// A caller's usage. An unused entry is equivalent to a caller that has sent nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Entry {
    hash: u64,
    established_until: Time,
    /// The table's clock when the usage was last decayed.
    clock: u32,
    /// All that the caller has asked for, rejected requests included.
    pub(super) demand: f32,
    /// The admitted requests, and the amount by which their cost exceeds 1 each.
    pub(super) admission_count: f32,
    pub(super) excess_cost: f32,
    /// The requests that wait now.
    pub(super) waiter_count: u16,
    /// Whether the caller has been admitted again while it was established.
    pub(super) has_returned: bool,
    /// The overload in which it was first admitted, if any.
    epoch: Option<NonZeroU16>,
}

impl Entry {
    /// `epoch` identifies the current overload.
    pub(super) fn get_tenure(&self, now: Time, epoch: Option<NonZeroU16>) -> Tenure {
        if now >= self.established_until {
            Tenure::New
        } else if epoch.is_some() && epoch == self.epoch {
            Tenure::Recent
        } else {
            Tenure::Earlier
        }
    }

    /// The time since an established caller's latest admission, unless it has a waiter.
    pub(super) fn get_idle_time(&self, now: Time) -> Duration {
        if self.waiter_count > 0 {
            return Duration::ZERO;
        }
        now + ESTABLISHED_TTL - self.established_until
    }

    /// The cost of the requests that were admitted, or are queued.
    pub(super) fn get_granted_cost(&self) -> f32 {
        self.admission_count + self.excess_cost + f32::from(self.waiter_count)
    }

    #[inline]
    pub(super) fn record_arrival(&mut self) -> &mut Self {
        self.demand += 1.0;
        self
    }

    pub(super) fn add_waiter(&mut self) {
        self.waiter_count = self.waiter_count.saturating_add(1);
    }

    pub(super) fn remove_waiter(&mut self) -> &mut Self {
        self.waiter_count = self.waiter_count.saturating_sub(1);
        self
    }

    /// Corrects the charge for an admitted request. `cost` may be negative.
    pub(super) fn add_cost(&mut self, cost: f32) {
        self.demand = (self.demand + cost).max(0.0);
        self.excess_cost = (self.excess_cost + cost).max(-self.admission_count);
    }

    #[inline]
    pub(super) fn record_admission(&mut self, now: Time, epoch: Option<NonZeroU16>) {
        self.admission_count += 1.0;
        self.has_returned =
            now < std::mem::replace(&mut self.established_until, now + ESTABLISHED_TTL);
        if !self.has_returned {
            self.epoch = epoch;
        }
    }

    #[inline]
    pub(super) fn decay(&mut self, clock: u32) -> &mut Self {
        let elapsed = clock.wrapping_sub(self.clock);
        if elapsed >= MIN_DECAY_STEP {
            let factor = (-(elapsed as f32) / USAGE_MEMORY).exp();
            self.demand *= factor;
            self.admission_count *= factor;
            self.excess_cost *= factor;
            self.clock = clock;
        }
        self
    }

    /// The entry with the lowest value is evicted: one that is neither established nor waiting,
    /// then one with a single admission, and among those the least recently admitted.
    fn get_retention(&self, now: Time) -> (u8, Time) {
        let is_established = now < self.established_until;
        let is_repeated = (is_established && self.has_returned) || self.demand > 3.0;
        let is_live = is_established || self.waiter_count > 0;
        (u8::from(is_live) + u8::from(is_repeated), self.established_until)
    }
}

#[derive(Default)]
pub(super) struct CallerTable {
    /// The length is zero or a power of two.
    sets: Vec<[Entry; ENTRIES_PER_SET]>,
    /// The number of admitted requests, which wraps around.
    clock: u32,
}

impl CallerTable {
    #[inline]
    pub(super) fn advance_clock(&mut self) {
        self.clock = self.clock.wrapping_add(1);
    }

    pub(super) fn get(&self, hash: u64) -> Entry {
        let mut entries = self.sets.get(self.get_set_index(hash)).into_iter().flatten();
        let entry = entries.find(|entry| entry.hash == hash);
        *entry.copied().unwrap_or_default().decay(self.clock)
    }

    pub(super) fn get_clock(&self) -> u32 {
        self.clock
    }

    pub(super) fn find(&mut self, hash: u64) -> Option<&mut Entry> {
        let set_index = self.get_set_index(hash);
        let mut entries = self.sets.get_mut(set_index).into_iter().flatten();
        Some(entries.find(|entry| entry.hash == hash)?.decay(self.clock))
    }

    /// Returns the caller's entry, which replaces another if it is new.
    #[inline]
    pub(super) fn insert(&mut self, now: Time, hash: u64) -> &mut Entry {
        let mut entries = self.sets.get(self.get_set_index(hash)).into_iter().flatten();
        let position = entries
            .position(|entry| entry.hash == hash)
            .unwrap_or_else(|| self.allocate(now, hash));
        let set_index = self.get_set_index(hash);
        let entry = &mut self.sets[set_index][position];
        entry.decay(self.clock);
        entry
    }

    /// Returns the position of a new entry within its set.
    fn allocate(&mut self, now: Time, hash: u64) -> usize {
        let is_full =
            |set: &[Entry; ENTRIES_PER_SET]| set.iter().all(|entry| entry.get_retention(now).0 > 0);
        while self.sets.len() < MAX_SET_COUNT
            && self.sets.get(self.get_set_index(hash)).is_none_or(is_full)
        {
            self.grow();
        }
        let set_index = self.get_set_index(hash);
        let set = &mut self.sets[set_index];
        let position = (0..ENTRIES_PER_SET)
            .min_by_key(|&position| set[position].get_retention(now))
            .unwrap_or(0);
        set[position] = Entry { hash, clock: self.clock, ..Entry::default() };
        position
    }

    /// Doubles the table. Each set splits in two by one more bit of its hashes.
    #[cold]
    fn grow(&mut self) {
        let set_count = (2 * self.sets.len()).max(MIN_SET_COUNT);
        let previous_sets = std::mem::replace(&mut self.sets, vec![Default::default(); set_count]);
        for set in previous_sets {
            for (position, entry) in
                set.into_iter().enumerate().filter(|(_, entry)| entry.hash != 0)
            {
                let set_index = self.get_set_index(entry.hash);
                self.sets[set_index][position] = entry;
            }
        }
    }

    #[inline]
    fn get_set_index(&self, hash: u64) -> usize {
        hash as usize & self.sets.len().wrapping_sub(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hash::derive_hash;

    #[test]
    fn ten_million_callers_neither_grow_the_table_nor_evict_returning_ones() {
        let now = Time::from_nanos(1 << 60);
        let mut table = CallerTable::default();
        let returning: Vec<_> = (0..1000).map(|index| derive_hash(index, 1)).collect();
        for &hash in returning.iter().chain(&returning) {
            table.insert(now, hash).record_arrival().record_admission(now, None);
        }
        for index in 0..10_000_000 {
            table.advance_clock();
            table.insert(now, derive_hash(index, 2)).record_arrival().record_admission(now, None);
        }
        assert_eq!(size_of_val(table.sets.as_slice()), 5 << 19);
        assert!(returning.iter().all(|&hash| table.get(hash).get_tenure(now, None) != Tenure::New));
    }
}
