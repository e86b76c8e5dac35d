//! Runs a drill's scenarios and verified writes, and counts their results on one timeline.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use seawall_policy::drill::{TimeBucket, Timeline};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::write_verifier::WriteVerifier;
use super::{DRILL_HEADER, DrillSpec, SAMPLE_INTERVAL};
use crate::load::{LoadConfig, LoadRun};
use crate::{Headers, LoadTarget, Protocol, Roots};

pub(super) struct DrillTraffic {
    pub started_at: Instant,
    pub timeline: Timeline,
    pub write_verifier: Option<Rc<WriteVerifier>>,
    load_runs: Vec<LoadRun>,
    write_tasks: JoinSet<()>,
    stop_sender: watch::Sender<bool>,
    /// Counts for the next bucket, stored here so that cancellation does not lose them.
    pending_bucket: TimeBucket,
}

impl DrillTraffic {
    pub(super) async fn start(drill: &DrillSpec, run_id: &str) -> anyhow::Result<Self> {
        let drill_header = Headers::parse(&[format!("{}: {run_id}", DRILL_HEADER)])?;
        let mut load_configs = Vec::new();
        for mut scenario in drill.traffic.iter().cloned() {
            let url = scenario.url.take().context("`traffic` requires `url`")?;
            let target = LoadTarget::resolve(url, Protocol::Http1, Roots::System).await?;
            scenario.headers = scenario.headers.with_overrides(&drill_header);
            load_configs.push(LoadConfig {
                target,
                scenario,
                replay: None,
                thread_count: 1,
                report_interval: SAMPLE_INTERVAL,
            });
        }
        let write_verifier = match &drill.writes {
            Some(config) => Some(WriteVerifier::new(config, run_id).await?),
            None => None,
        };
        let started_at = Instant::now();
        let stop_sender = watch::Sender::new(false);
        let mut write_tasks = JoinSet::new();
        let load_runs =
            load_configs.into_iter().map(LoadConfig::start).collect::<Result<_, _>>()?;
        if let Some(verifier) = &write_verifier {
            write_tasks.spawn_local(verifier.clone().write_records(stop_sender.subscribe()));
        }
        Ok(Self {
            started_at,
            timeline: Timeline::default(),
            write_verifier,
            load_runs,
            write_tasks,
            stop_sender,
            pending_bucket: TimeBucket::default(),
        })
    }

    /// Appends one bucket to the timeline. Returns `false` once every scenario has finished.
    /// Cancel safe.
    pub(super) async fn collect_bucket(&mut self) -> bool {
        let mut is_running = false;
        for run in &mut self.load_runs {
            if let Some(interval) = run.next_interval().await {
                self.pending_bucket.success_count += interval.stats.count_successes();
                self.pending_bucket.failure_count +=
                    interval.stats.count_finished() - interval.stats.count_successes();
                is_running = true;
            }
        }
        let write_counts =
            self.write_verifier.as_ref().map(|verifier| verifier.counts.take()).unwrap_or_default();
        let bucket = std::mem::take(&mut self.pending_bucket);
        self.timeline.push(TimeBucket {
            end_offset: self.started_at.elapsed(),
            success_count: write_counts.succeeded + bucket.success_count,
            failure_count: write_counts.failed + bucket.failure_count,
        });
        is_running
    }

    pub(super) fn stop(&self, grace_period: Duration) {
        for run in &self.load_runs {
            run.stop_handle().stop(grace_period);
        }
        self.stop_sender.send_replace(true);
    }

    /// Waits for the requests that were in flight at `stop`, and counts them.
    pub(super) async fn finish(&mut self) {
        while self.collect_bucket().await {}
        while self.write_tasks.join_next().await.is_some() {}
        self.collect_bucket().await;
    }
}
