//! Fairness among callers: whose request is served first when not all can be.
//!
//! A client can make up any number of keys, but not addresses. So a request is ranked by its
//! address, and its key only ranks it among the other requests of an address that is over its share.

mod cohort;
mod demand;
mod meter;
mod table;
mod top_callers;

use std::net::IpAddr;
use std::num::NonZeroU64;
use std::time::Duration;

use cohort::compute_cohort;
pub(super) use cohort::{CohortThreshold, MIN_HOLD_SECONDS, Pressure};
use demand::Arrival;
use meter::Meter;
pub(super) use meter::MeterId;
use table::{CallerTable, Entry, Tenure, USAGE_MEMORY};
pub(super) use top_callers::TopCallers;

use super::Priority;
use crate::Time;
use crate::hash::{derive_hash, hash_key};

/// A caller is over its share if it has asked for this ratio of the recent work,
const SHARE_RATIO: f32 = 0.05;
/// and has been given this ratio. So much is never withheld for the benefit of other callers.
const MIN_SHARE_RATIO: f32 = 0.0025;
/// The known users of one address rank as callers of their own, up to this ratio of the work.
const SHARED_ADDRESS_RATIO: f32 = 0.2;
/// Demand above this many requests, which a page load stays below, worsens a caller's rank.
const FREE_DEMAND: f32 = 32.0;
/// A caller is expensive if its mean request costs this many times the others',
const EXPENSIVE_FACTOR: f32 = 3.0;
/// and it has asked for this ratio of the recent work, in more than a few requests.
const EXPENSIVE_SHARE_RATIO: f32 = SHARE_RATIO / 2.0;
const MIN_EXPENSIVE_REQUEST_COUNT: f32 = 2.0;
/// It also has this ratio of all excess cost, which one of many unlucky callers does not.
const MIN_EXCESS_RATIO: f32 = 0.1;
/// Costs are compared only if the other callers have this many recent requests.
const MIN_OTHER_REQUEST_COUNT: f32 = 64.0;
/// Callers are tested for being expensive for this long after one was found to be.
const EXPENSIVE_TTL: Duration = Duration::from_secs(10);
/// Stands for several addresses. Their flow is served last.
const MERGED_HASH: u64 = u64::MAX;

/// The identity of a request's sender. The default is one anonymous caller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Caller {
    address_hash: u64,
    /// The hash of the address and the key together.
    key_hash: Option<NonZeroU64>,
}

impl Caller {
    /// Identifies a caller by its address, an IPv6 one by its /64 prefix, and by the hash of a key
    /// that it chose itself, such as an API key or a session cookie.
    pub fn new(address: IpAddr, key_hash: Option<u64>) -> Self {
        let address_hash = match address.to_canonical() {
            IpAddr::V4(address) => hash_key(&address.octets()),
            IpAddr::V6(address) => hash_key(&address.octets()[..8]),
        };
        let key_hash = key_hash.and_then(|hash| NonZeroU64::new(derive_hash(hash, address_hash)));
        Self { address_hash, key_hash }
    }

    /// Identifies a caller by the hash of an identity that it cannot choose, such as an account.
    pub fn from_identity(hash: u64) -> Self {
        Self { address_hash: derive_hash(hash, 0), key_hash: None }
    }

    fn iter_hashes(self) -> impl Iterator<Item = u64> {
        std::iter::once(self.address_hash).chain(self.key_hash.map(NonZeroU64::get))
    }
}

/// How a caller ranks against others of its priority. The first is served first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Standing {
    /// It was admitted recently, or its cohort is admitted, and it is within its share.
    Established,
    /// It has not been admitted recently.
    New,
    /// It asks for much more service time than the other callers.
    OverShare,
}

impl Standing {
    /// All standings, in the order of their discriminants.
    pub const ALL: [Self; 3] = [Self::Established, Self::New, Self::OverShare];

    /// The name in metrics and logs.
    pub fn label(self) -> &'static str {
        match self {
            Self::Established => "established",
            Self::New => "new",
            Self::OverShare => "over_share",
        }
    }
}

/// The callers whose requests share a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Flow {
    /// Set if the address is over its share. `standing` is then that of the key.
    heavy_address: Option<u64>,
    /// Set if the key is over its share as well.
    heavy_key: Option<u64>,
    pub(super) standing: Standing,
}

impl Flow {
    pub(super) fn within_share(standing: Standing) -> Self {
        Self { heavy_address: None, heavy_key: None, standing }
    }

    /// Puts a flow that is over its share into one that all such flows have in common.
    pub(super) fn merge_heavy_callers(self) -> Self {
        match self.heavy_address {
            Some(_) => {
                Self { heavy_address: Some(MERGED_HASH), heavy_key: None, standing: Standing::New }
            }
            None => self,
        }
    }

    /// The standing among all callers, and not only among those of the same address.
    pub(super) fn get_overall_standing(&self) -> Standing {
        if self.heavy_address.is_some() { Standing::OverShare } else { self.standing }
    }
}

/// Where a request waits.
pub(super) struct Placement {
    pub(super) flow: Flow,
    /// The position among the flow's callers. A lower one is served earlier.
    pub(super) rank: f64,
    /// If set, the request is admitted from this flow only if [`Callers::is_confirmed`] holds by
    /// its turn. Otherwise it goes on waiting as that of a new caller, with this rank.
    pub(super) fallback_rank: Option<f64>,
}

/// The service time that a flow has received. It is zero for callers within their share.
#[derive(Clone, Copy, Default)]
pub(super) struct FlowUsage {
    pub(super) of_address: f32,
    pub(super) of_key: f32,
}

#[derive(Default)]
pub(super) struct Callers {
    table: CallerTable,
    pub(super) threshold: CohortThreshold,
    meter: Meter,
    next_metering_at: Time,
    /// The sum over all callers.
    total: Entry,
    expensive_until: Time,
}

impl Callers {
    /// Places a request that found no permit.
    pub(super) fn place_request(
        &mut self,
        now: Time,
        caller: Caller,
        priority: Priority,
    ) -> Placement {
        let (standing, rank) = self.evaluate(now, caller.address_hash, priority);
        if standing != Standing::OverShare {
            self.record_arrival(now, caller);
            // Another gateway may have admitted it. It yields to the callers that this one has.
            let is_in_cohort = standing == Standing::New && rank < self.threshold.get_upper_bound();
            let is_tentative =
                is_in_cohort && rank >= self.threshold.get() && priority != Priority::Critical;
            let standing = if is_in_cohort { Standing::Established } else { standing };
            let flow = Flow::within_share(standing);
            let must_yield = is_in_cohort && !self.threshold.is_at_minimum();
            let fallback_rank = is_tentative.then_some(rank);
            return Placement { flow, rank: rank + f64::from(must_yield), fallback_rank };
        }
        // Requests with no key may come from many users, so they rank as an average new caller.
        let key_hash = caller.key_hash.map(NonZeroU64::get);
        let (standing, rank) =
            key_hash.map_or((Standing::New, 0.5), |hash| self.evaluate(now, hash, priority));
        if standing == Standing::Established && self.is_known_user(now, caller) {
            let flow = Flow::within_share(standing);
            return Placement { flow, rank, fallback_rank: None };
        }
        let heavy_key = key_hash.filter(|_| standing == Standing::OverShare);
        let flow = Flow { heavy_address: Some(caller.address_hash), heavy_key, standing };
        Placement { flow, rank: if heavy_key.is_some() { 0.0 } else { rank }, fallback_rank: None }
    }

    /// Whether the caller's key was in repeated use before the overload, so that it is most likely
    /// one of many users behind a NAT address. Such keys have a bounded share, in case it is not.
    fn is_known_user(&self, now: Time, caller: Caller) -> bool {
        let Some(key) = caller.key_hash.map(|hash| self.table.get(hash.get())) else {
            return false;
        };
        key.demand < FREE_DEMAND
            && key.has_returned
            && key.get_tenure(now, self.threshold.get_epoch(now)) == Tenure::Earlier
            && self.table.get(caller.address_hash).get_granted_cost()
                < SHARED_ADDRESS_RATIO * USAGE_MEMORY
    }

    /// Whether a caller has sent several requests. If this gateway has not admitted it, they are
    /// most likely the sub-requests of a page that another gateway has served.
    pub(super) fn is_confirmed(&self, caller: Caller) -> bool {
        self.table.get(caller.address_hash).demand > 1.0
    }

    /// The standing and the rank of an address or a key.
    fn evaluate(&self, now: Time, hash: u64, priority: Priority) -> (Standing, f64) {
        let entry = self.table.get(hash);
        let cohort = compute_cohort(now, hash);
        if entry.demand > SHARE_RATIO * USAGE_MEMORY {
            // A large client's critical requests yield only if it has really received a large share.
            let min_ratio =
                if priority == Priority::Critical { SHARE_RATIO } else { MIN_SHARE_RATIO };
            let has_share = entry.get_granted_cost() > min_ratio * USAGE_MEMORY;
            return (if has_share { Standing::OverShare } else { Standing::Established }, cohort);
        }
        let get_penalty = |cost: f32| f64::from((cost / FREE_DEMAND).max(1.0).ln());
        match entry.get_tenure(now, self.threshold.get_epoch(now)) {
            // Retries cost a new caller nothing.
            Tenure::New => (Standing::New, cohort + get_penalty(entry.get_granted_cost())),
            Tenure::Recent | Tenure::Earlier => {
                (Standing::Established, cohort + get_penalty(entry.demand))
            }
        }
    }

    fn describe_arrival(&self, now: Time, caller: Caller) -> Arrival {
        let hash = caller.address_hash;
        let entry = self.table.get(hash);
        Arrival {
            hash,
            cohort: compute_cohort(now, hash),
            tenure: entry.get_tenure(now, self.threshold.get_epoch(now)),
            idle_time: entry.get_idle_time(now),
        }
    }

    fn record_arrival(&mut self, now: Time, caller: Caller) {
        self.threshold.record_arrival(&self.describe_arrival(now, caller));
    }

    /// Critical requests count for less, unless their address alone could fill the upstream.
    pub(super) fn get_flow_usage(&self, flow: &Flow, priority: Priority) -> FlowUsage {
        if flow.heavy_address == Some(MERGED_HASH) {
            return FlowUsage { of_address: f32::INFINITY, of_key: 0.0 };
        }
        let get_entry =
            |hash: Option<u64>| hash.map_or(Entry::default(), |hash| self.table.get(hash));
        let address = get_entry(flow.heavy_address);
        let weight = if priority == Priority::Critical {
            (address.demand / USAGE_MEMORY).min(1.0)
        } else {
            1.0
        };
        FlowUsage {
            of_address: weight * address.get_granted_cost(),
            of_key: get_entry(flow.heavy_key).get_granted_cost(),
        }
    }

    #[inline]
    pub(super) fn record_immediate_admission(&mut self, now: Time, caller: Caller) {
        let is_overloaded = self.threshold.is_active(now);
        if is_overloaded
            && self.evaluate(now, caller.address_hash, Priority::Normal).0 != Standing::OverShare
        {
            self.record_arrival(now, caller);
        }
        self.count_admission(now, caller);
        for hash in caller.iter_hashes() {
            self.table
                .insert(now, hash)
                .record_arrival()
                .record_admission(now, self.threshold.get_epoch(now));
        }
    }

    /// Charges a request when it is queued, so that nobody fills a queue before paying.
    pub(super) fn record_enqueue(&mut self, now: Time, caller: Caller) {
        for hash in caller.iter_hashes() {
            self.table.insert(now, hash).record_arrival().add_waiter();
        }
    }

    pub(super) fn record_dequeue(&mut self, now: Time, caller: Caller) {
        self.count_admission(now, caller);
        for hash in caller.iter_hashes() {
            self.table
                .insert(now, hash)
                .remove_waiter()
                .record_admission(now, self.threshold.get_epoch(now));
        }
    }

    #[inline]
    fn count_admission(&mut self, now: Time, caller: Caller) {
        self.table.advance_clock();
        self.total.decay(self.table.get_clock()).record_admission(now, None);
        if self.threshold.is_active(now) {
            self.threshold.record_admission(&self.describe_arrival(now, caller));
        }
    }

    /// Refunds a queued request that was never admitted.
    pub(super) fn record_removal(&mut self, caller: Caller) {
        for hash in caller.iter_hashes() {
            self.table.find(hash).map(Entry::remove_waiter);
        }
    }

    fn test_expensive(&mut self, now: Time, caller: Caller) -> bool {
        let is_expensive = caller.iter_hashes().any(|hash| {
            let entry = self.table.get(hash);
            let other_count = self.total.admission_count - entry.admission_count;
            let other_cost = 1.0 + (self.total.excess_cost - entry.excess_cost) / other_count;
            let cost = 1.0 + entry.excess_cost / entry.admission_count;
            entry.demand > EXPENSIVE_SHARE_RATIO * USAGE_MEMORY
                && entry.admission_count > MIN_EXPENSIVE_REQUEST_COUNT
                && entry.excess_cost > MIN_EXCESS_RATIO * self.total.excess_cost
                && other_count >= MIN_OTHER_REQUEST_COUNT
                && cost > EXPENSIVE_FACTOR * other_cost.max(1.0)
        });
        if is_expensive {
            self.expensive_until = now + EXPENSIVE_TTL;
        }
        is_expensive
    }

    /// Whether the caller has a large share, in requests that cost far more than the others'.
    #[inline]
    pub(super) fn is_expensive(&mut self, now: Time, caller: Caller) -> bool {
        now < self.expensive_until && self.test_expensive(now, caller)
    }

    /// Counts an immediate rejection as demand. It adds no caller to the table.
    pub(super) fn record_rejection(&mut self, caller: Caller) {
        for hash in caller.iter_hashes() {
            self.table.find(hash).map(Entry::record_arrival);
        }
    }

    #[inline]
    pub(super) fn start_metering(
        &mut self,
        now: Time,
        caller: Caller,
        class_index: usize,
        parent_index: usize,
    ) -> MeterId {
        self.meter.start(now, caller, class_index, parent_index)
    }

    /// `get_unit` returns the hold time that costs 1 in a class, or `None` if the class is not
    /// contended. A request that nobody waits for, such as a long poll, costs 1 however long it takes.
    #[inline]
    pub(super) fn stop_metering(
        &mut self,
        now: Time,
        id: MeterId,
        get_unit: impl Fn(usize) -> Option<Duration>,
    ) {
        if let Some(reading) = self.meter.stop(id)
            && let Some(unit) = get_unit(reading.parent_index)
        {
            self.add_cost(now, reading.caller, reading.get_balance(now, unit));
        }
    }

    /// Charges the requests in flight for their time so far, if that is due.
    pub(super) fn charge_running_requests(
        &mut self,
        now: Time,
        get_unit: impl Fn(usize) -> Option<Duration>,
    ) {
        if now < self.next_metering_at {
            return;
        }
        self.next_metering_at = now + self.meter.get_scan_interval();
        let mut meter = std::mem::take(&mut self.meter);
        for reading in meter.iter_mut() {
            let balance =
                get_unit(reading.parent_index).map_or(0.0, |unit| reading.get_balance(now, unit));
            if balance >= 1.0 {
                reading.add_charge(balance);
                self.add_cost(now, reading.caller, balance);
            }
        }
        self.meter = meter;
    }

    fn add_cost(&mut self, now: Time, caller: Caller, cost: f32) {
        self.total.add_cost(cost);
        for hash in caller.iter_hashes() {
            if let Some(entry) = self.table.find(hash) {
                entry.add_cost(cost);
            }
        }
        if cost >= 1.0 {
            self.test_expensive(now, caller);
        }
    }
}
