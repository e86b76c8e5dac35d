//! Scheduled jobs.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Resource;
use crate::labeled_enum::labeled_enum;

/// The configured jobs.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct JobList {
    /// The jobs, by name.
    pub jobs: BTreeMap<String, JobStatus>,
}

impl Resource for JobList {
    const PATH: &str = "/api/jobs";
}

/// A job's next tick, and its recent runs on this gateway.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct JobStatus {
    /// The next scheduled time, in RFC 3339 format.
    #[serde(rename = "next")]
    pub next_tick: String,
    /// Whether a run is in progress.
    #[serde(rename = "running")]
    pub is_running: bool,
    /// Newest first. Ticks that other gateways claimed are in their statuses.
    pub runs: Vec<JobRun>,
}

/// One run of a job.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct JobRun {
    /// The scheduled time, in RFC 3339 format.
    pub tick: String,
    /// How the run ended.
    pub outcome: RunOutcome,
    /// A description of the outcome.
    pub detail: String,
    /// The duration of the run, in seconds.
    pub seconds: f64,
}

impl fmt::Display for JobRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tick, outcome, detail, seconds } = self;
        write!(f, "tick {tick} {} after {seconds} s: {detail}", outcome.label().replace('_', " "))
    }
}

labeled_enum! {
    /// How a run ended.
    RunOutcome {
        /// The run succeeded.
        Succeeded = "succeeded",
        /// The run failed.
        Failed = "failed",
        /// The run exceeded the job's timeout.
        TimedOut = "timed_out",
        /// The previous run was still in progress.
        Skipped = "skipped",
        /// The tick could not be claimed in time.
        Missed = "missed",
    }
}
