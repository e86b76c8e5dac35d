//! The usage of all threads in a sliding window of one minute.

use std::time::Duration;

use super::{UsageRecorder, UsageSummary};
use crate::Time;

const BUCKET_DURATION: Duration = Duration::from_secs(5);
const BUCKET_COUNT: usize = 12;

/// A ring of buckets. The newest is incomplete, so the window covers 55 to 60 seconds.
#[derive(Default)]
pub struct UsageHistory {
    pub(super) buckets: [Bucket; BUCKET_COUNT],
}

#[derive(Default)]
pub(super) struct Bucket {
    /// The number of bucket durations from the Unix epoch to the bucket's start.
    number: u64,
    pub(super) summary: UsageSummary,
}

fn get_bucket_number(now: Time) -> u64 {
    now.as_nanos() / BUCKET_DURATION.as_nanos() as u64
}

impl UsageHistory {
    /// Moves everything that `recorder` has counted into the bucket of `now`.
    pub fn drain_recorder(&mut self, now: Time, recorder: &mut UsageRecorder) {
        let number = get_bucket_number(now);
        let bucket = &mut self.buckets[(number % BUCKET_COUNT as u64) as usize];
        if bucket.number != number {
            *bucket = Bucket { number, summary: UsageSummary::default() };
        }
        recorder.drain_into(&mut bucket.summary);
        bucket.summary.evict_light_keys();
    }

    /// Returns the usage in the minute before `now`.
    pub fn summarize_window(&self, now: Time) -> UsageSummary {
        self.summarize_from((get_bucket_number(now) + 1).saturating_sub(BUCKET_COUNT as u64))
    }

    /// Returns the usage in the last 1 to 6 seconds before `now`.
    pub fn summarize_latest(&self, now: Time) -> UsageSummary {
        let second_ago = Time::from_nanos(now.as_nanos().saturating_sub(1_000_000_000));
        self.summarize_from(get_bucket_number(second_ago))
    }

    fn summarize_from(&self, first_number: u64) -> UsageSummary {
        let mut summary = UsageSummary::default();
        for bucket in &self.buckets {
            if bucket.number >= first_number {
                summary.merge(&bucket.summary);
            }
        }
        summary
    }
}
