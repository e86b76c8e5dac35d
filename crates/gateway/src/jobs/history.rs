//! The run history of a job on this gateway.

use std::collections::VecDeque;
use std::time::Duration;

pub(crate) use seawall_api::RunOutcome;
use seawall_api::{JobRun, JobStatus};
use seawall_policy::Time;
use seawall_store::clock;

use super::Job;
use crate::util::clock::to_timestamp;

/// Number of runs retained for `seawall ctl`. It also bounds the runs that are not logged yet.
const MAX_RUNS: usize = 20;

#[derive(Default)]
pub(super) struct RunHistory {
    /// The latest tick that this process has tried to claim.
    pub last_tick: Time,
    pub running_count: u32,
    runs: VecDeque<JobRun>,
    unreported_count: usize,
}

impl RunHistory {
    pub(super) fn record_run(
        &mut self,
        tick: Time,
        outcome: RunOutcome,
        detail: String,
        duration: Duration,
    ) {
        let tick = to_timestamp(tick).to_string();
        let seconds = duration.as_millis() as f64 / 1e3;
        self.runs.truncate(MAX_RUNS - 1);
        self.runs.push_front(JobRun { tick, outcome, detail, seconds });
        self.unreported_count += 1;
    }
}

impl Job {
    pub(crate) fn get_status(&self) -> JobStatus {
        let next_tick =
            to_timestamp(self.schedule.get_tick(clock::read_wall_clock()).next_at).to_string();
        let history = self.history.lock();
        JobStatus {
            next_tick,
            is_running: history.running_count > 0,
            runs: history.runs.clone().into(),
        }
    }

    /// Returns the runs that have finished since the previous call, oldest first.
    pub(crate) fn take_finished_runs(&self) -> Vec<JobRun> {
        let mut history = self.history.lock();
        let unreported_count = std::mem::take(&mut history.unreported_count);
        history.runs.iter().take(unreported_count).rev().cloned().collect()
    }
}
