//! Finds the few addresses whose requests fill a class.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::{Caller, Callers};
use crate::Time;

/// A top caller has at least this many requests, as permits or waiters.
const MIN_REQUEST_COUNT: u32 = 4;
/// If more callers have had a backlog, the class has a surge or page loads.
const MAX_TOP_CALLER_COUNT: usize = 4;
/// A caller counts toward that number for this long.
const BACKLOG_TTL: Duration = Duration::from_secs(10);

/// The addresses that have the most requests in a class.
#[derive(Default)]
pub(in crate::admission) struct TopCallers {
    members: Vec<TopCaller>,
    /// When each address last had many waiters, or the most requests. The length is at most
    /// [`MAX_TOP_CALLER_COUNT`] + 1.
    backlogged_at: BTreeMap<u64, Time>,
    next_scan_at: Time,
}

struct TopCaller {
    address_hash: u64,
    /// As of the latest scan.
    permit_count: u32,
}

impl TopCallers {
    fn is_surge(&self) -> bool {
        self.backlogged_at.len() > MAX_TOP_CALLER_COUNT
    }

    /// Returns whether the address is new. In a surge, it replaces the oldest one.
    fn record_backlog(&mut self, now: Time, address_hash: u64) -> bool {
        let is_new = self.backlogged_at.insert(address_hash, now).is_none();
        if self.backlogged_at.len() > MAX_TOP_CALLER_COUNT + 1
            && let Some((&oldest, _)) = self.backlogged_at.iter().min_by_key(|&(_, at)| at)
        {
            self.backlogged_at.remove(&oldest);
        }
        is_new
    }
}

impl Callers {
    /// Updates the top callers of a class, in which a request of `caller` has found no permit.
    pub(in crate::admission) fn update_top_callers(
        &self,
        now: Time,
        class_index: usize,
        class_waiter_count: u32,
        caller: Caller,
        top: &mut TopCallers,
    ) {
        let Caller { address_hash, .. } = caller;
        top.backlogged_at.retain(|_, &mut at| now - at < BACKLOG_TTL);
        let is_backlogged =
            self.count_waiters(address_hash).min(class_waiter_count) >= MIN_REQUEST_COUNT;
        let is_new = is_backlogged && top.record_backlog(now, address_hash);
        if now < top.next_scan_at && (!is_new || top.is_surge()) {
            return;
        }
        top.next_scan_at = now + self.meter.get_scan_interval();
        let count_requests =
            |member: &TopCaller| member.permit_count + self.count_waiters(member.address_hash);
        top.members = self.count_permits(class_index, top);
        top.members.retain(|member| count_requests(member) >= MIN_REQUEST_COUNT);
        top.members.sort_by_key(|member| Reverse(count_requests(member)));
        top.members.truncate(MAX_TOP_CALLER_COUNT);
        if let Some(heaviest) = top.members.first() {
            top.record_backlog(now, heaviest.address_hash);
        }
    }

    /// The permits and waiters of a class's top callers other than `caller`. It is 0 in a surge,
    /// and while they hold no permit, so that requests that bypass them cannot starve them.
    pub(in crate::admission) fn count_top_requests(
        &self,
        top: &TopCallers,
        class_waiter_count: u32,
        caller: Caller,
    ) -> u32 {
        let members = (top.members.iter())
            .filter(|member| !top.is_surge() && member.address_hash != caller.address_hash);
        let permit_count: u32 = members.clone().map(|member| member.permit_count).sum();
        let waiter_count: u32 = members.map(|member| self.count_waiters(member.address_hash)).sum();
        if permit_count == 0 { 0 } else { permit_count + waiter_count.min(class_waiter_count) }
    }

    pub(in crate::admission) fn has_waiter(&self, caller: Caller) -> bool {
        self.count_waiters(caller.address_hash) > 0
    }

    /// Counts the permits of each address that holds one in the class, and of the backlogged ones,
    /// which may have many waiters and no permit.
    fn count_permits(&self, class_index: usize, top: &TopCallers) -> Vec<TopCaller> {
        let mut counts: BTreeMap<u64, u32> =
            top.backlogged_at.keys().map(|&hash| (hash, 0)).collect();
        for caller in self.meter.iter_callers(class_index) {
            *counts.entry(caller.address_hash).or_default() += 1;
        }
        let build_member = |(address_hash, permit_count)| TopCaller { address_hash, permit_count };
        counts.into_iter().map(build_member).collect()
    }

    /// The waiters of an address, in all classes.
    fn count_waiters(&self, address_hash: u64) -> u32 {
        self.table.get(address_hash).waiter_count.into()
    }
}
