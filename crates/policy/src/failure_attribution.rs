//! Attributes failures either to one caller or to the upstream.

use std::time::Duration;

use crate::Time;

/// How long one caller's success counts as evidence that the upstream is healthy.
const SUCCESS_TTL: Duration = Duration::from_secs(60);
/// The vote count at which a caller is dominant, so that two callers that fail alternately both
/// count against the upstream.
const DOMINANT_VOTES: u8 = 2;
/// Upper bound on the vote count, so that a new failing caller soon replaces the previous one.
const MAX_VOTES: u8 = 16;

/// Distinguishes one caller's invalid requests from an unhealthy upstream, in constant memory.
///
/// A Boyer-Moore majority vote, with a bounded counter, finds the caller with most of the failures.
/// Its failures are not attributed to the upstream while another caller has a recent success.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FailureAttribution {
    candidate: u64,
    votes: u8,
    /// The last two distinct callers with a success, newest first.
    recent_successes: [RecentSuccess; 2],
}

#[derive(Clone, Copy, Debug, Default)]
struct RecentSuccess {
    caller: u64,
    expires_at: Time,
}

impl FailureAttribution {
    /// Records a result of `caller`, and returns whether it is attributed to the upstream.
    pub(crate) fn attribute_result(&mut self, now: Time, caller: u64, is_failure: bool) -> bool {
        if !is_failure {
            if self.recent_successes[0].caller != caller {
                self.recent_successes[1] = self.recent_successes[0];
            }
            self.recent_successes[0] = RecentSuccess { caller, expires_at: now + SUCCESS_TTL };
            return true;
        }
        let is_dominant = self.candidate == caller && self.votes >= DOMINANT_VOTES;
        if self.votes == 0 || self.candidate == caller {
            self.candidate = caller;
            self.votes = MAX_VOTES.min(self.votes + 1);
        } else {
            self.votes -= 1;
        }
        let is_from_other_caller =
            |success: &RecentSuccess| success.caller != caller && now < success.expires_at;
        !(is_dominant && self.recent_successes.iter().any(is_from_other_caller))
    }
}
