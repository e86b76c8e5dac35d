//! The state of a simulated worker pool.

use std::collections::VecDeque;

use crate::scenario::Pool;

const MAX_SLOWDOWN: f64 = 10.0;

#[derive(Default)]
pub(crate) struct WorkerPool {
    /// When each worker is next free, in ascending order.
    free_at: VecDeque<f64>,
    /// The streams in progress, if the pool is shared.
    pub(crate) stream_count: usize,
}

impl WorkerPool {
    pub(crate) fn resize(&mut self, now: f64, worker_count: usize) {
        let mut index = 0;
        while self.free_at.len() > worker_count {
            index = (index + 7919) % self.free_at.len();
            self.free_at.remove(index);
        }
        while self.free_at.len() < worker_count {
            self.insert_worker(now);
        }
    }

    pub(crate) fn has_free_worker(&self, now: f64) -> bool {
        self.free_at[0] <= now
    }

    /// Takes the next free worker, and returns when it starts. Pass the end to `insert_worker`.
    pub(crate) fn take_worker(&mut self, now: f64, pool: &Pool) -> f64 {
        let start = self.free_at.pop_front().expect("a pool has a worker").max(now);
        let start = start.max(pool.initial_backlog);
        let until_period_end = pool.pause_period - start % pool.pause_period;
        if until_period_end < pool.pause { start + until_period_end } else { start }
    }

    pub(crate) fn insert_worker(&mut self, free_at: f64) {
        self.free_at.insert(self.free_at.partition_point(|&other| other <= free_at), free_at);
    }
}

/// The factor on the service time of a request that has waited for `wait` service times.
pub(crate) fn get_slowdown(pool: &Pool, wait: f64) -> f64 {
    (1.0 + pool.thrash * wait).min(MAX_SLOWDOWN)
}
