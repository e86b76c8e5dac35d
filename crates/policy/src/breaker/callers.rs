//! Decides whether a class fails for a few callers or for all.

use std::time::Duration;

use crate::Time;

/// The largest number of callers that is "a few".
const MAX_TRACKED_CALLERS: usize = 8;
/// The failure count from which a caller is a failing caller.
const MIN_FAILURE_COUNT: u8 = 3;
/// Upper bound on a caller's count, so that a caller that recovers is soon removed.
const MAX_FAILURE_COUNT: u8 = 16;
/// Upper bound on the spread, so that a few failures by one caller reverse it.
const MAX_SPREAD: usize = 12;
/// How long one caller's success is evidence that the class works.
const SUCCESS_TTL: Duration = Duration::from_secs(60);

/// The callers with the most failures in one class, by the Misra-Gries heavy hitters algorithm. A
/// success cancels one failure of its caller.
#[derive(Debug, Default)]
pub(super) struct FailingCallers {
    counters: [CallerCounter; MAX_TRACKED_CALLERS],
    /// Rises with each failure of an untracked caller, and falls with each of a failing caller.
    spread: usize,
    /// The last two distinct callers with a success, newest first.
    recent_successes: [RecentSuccess; 2],
}

#[derive(Clone, Copy, Debug, Default)]
struct CallerCounter {
    caller_hash: u64,
    /// Zero if the counter is unused.
    failure_count: u8,
}

#[derive(Clone, Copy, Debug, Default)]
struct RecentSuccess {
    caller_hash: u64,
    expires_at: Time,
}

impl FailingCallers {
    pub(super) fn record_success(&mut self, now: Time, caller_hash: u64) {
        if self.recent_successes[0].caller_hash != caller_hash {
            self.recent_successes[1] = self.recent_successes[0];
        }
        self.recent_successes[0] = RecentSuccess { caller_hash, expires_at: now + SUCCESS_TTL };
        if let Some(index) = self.find_counter(caller_hash) {
            self.counters[index].failure_count -= 1;
        }
    }

    pub(super) fn record_failure(&mut self, caller_hash: u64) {
        if self.is_failing(caller_hash) {
            self.spread = self.spread.saturating_sub(2);
        }
        if let Some(index) = self.find_counter(caller_hash) {
            let count = &mut self.counters[index].failure_count;
            *count = MAX_FAILURE_COUNT.min(*count + 1);
            return;
        }
        self.spread = MAX_SPREAD.min(self.spread + 1);
        match self.counters.iter_mut().find(|counter| counter.failure_count == 0) {
            Some(counter) => *counter = CallerCounter { caller_hash, failure_count: 1 },
            None => self.counters.iter_mut().for_each(|counter| counter.failure_count -= 1),
        }
    }

    /// Whether `caller_hash` is a failing caller while the class works for another caller.
    pub(super) fn is_caller_fault(&self, now: Time, caller_hash: u64) -> bool {
        let is_evidence = |success: &RecentSuccess| {
            now < success.expires_at && !self.is_failing(success.caller_hash)
        };
        self.is_failing(caller_hash) && self.recent_successes.iter().any(is_evidence)
    }

    /// Whether an open circuit applies to `caller_hash`: it is a failing caller, or more than a few
    /// callers fail.
    pub(super) fn is_affected(&self, caller_hash: u64) -> bool {
        self.spread > MAX_TRACKED_CALLERS || self.is_failing(caller_hash)
    }

    fn is_failing(&self, caller_hash: u64) -> bool {
        self.find_counter(caller_hash)
            .is_some_and(|index| self.counters[index].failure_count >= MIN_FAILURE_COUNT)
    }

    fn find_counter(&self, caller_hash: u64) -> Option<usize> {
        let is_match = |counter: &CallerCounter| {
            counter.caller_hash == caller_hash && counter.failure_count > 0
        };
        self.counters.iter().position(is_match)
    }
}
