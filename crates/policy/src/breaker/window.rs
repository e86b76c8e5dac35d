//! A sliding window of request and failure counts.

use std::time::Duration;

use crate::Time;
use crate::failure_counts::FailureCounts;

const BUCKET_COUNT: u32 = 10;

/// A time window that advances by one bucket, a tenth of its length, at a time.
#[derive(Debug, Default)]
pub(super) struct Window {
    /// Newest first.
    buckets: [FailureCounts; BUCKET_COUNT as usize],
    newest_ends_at: Time,
}

impl Window {
    /// Adds `counts` at `now` to a window whose length is `length`.
    pub(super) fn add_counts(&mut self, now: Time, length: Duration, counts: FailureCounts) {
        if now >= self.newest_ends_at {
            self.advance_to(now, length / BUCKET_COUNT);
        }
        self.buckets[0] = self.buckets[0] + counts;
    }

    pub(super) fn sum_buckets(&self) -> FailureCounts {
        self.buckets.iter().fold(FailureCounts::default(), |sum, &bucket| sum + bucket)
    }

    pub(super) fn get_newest_bucket(&self) -> FailureCounts {
        self.buckets[0]
    }

    fn advance_to(&mut self, now: Time, bucket_length: Duration) {
        for _ in 0..BUCKET_COUNT {
            self.buckets.rotate_right(1);
            self.buckets[0] = FailureCounts::default();
            self.newest_ends_at = self.newest_ends_at + bucket_length;
            if now < self.newest_ends_at {
                return;
            }
        }
        self.newest_ends_at = now + bucket_length;
    }
}
