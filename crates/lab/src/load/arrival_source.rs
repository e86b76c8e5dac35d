//! Ordered arrivals of an open loop, shared by all workers.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Mutex, mpsc};

use crate::replay::{LogReader, ReplayEntry, ReplayStats};
use crate::scenario::{Request, RequestMix, Scenario, Schedule};

/// Capacity of the channel from the log reader thread.
const READ_AHEAD_ENTRIES: usize = 1024;
/// Time limit for counting the remaining log entries that were scheduled but never sent.
const BACKLOG_COUNT_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) enum ArrivalSource {
    Schedule { schedule: Schedule, next_index: AtomicU64 },
    Replay(ReplaySource),
}

pub(super) struct ReplaySource {
    entries: Mutex<mpsc::Receiver<ReplayEntry>>,
    /// Number of entries whose scheduled time was reached after a worker received them.
    arrival_count: AtomicU64,
    stats: Arc<parking_lot::Mutex<ReplayStats>>,
}

pub(super) struct Arrival {
    /// Scheduled time, relative to the start of the run. `None`: as soon as a connection is free.
    pub offset: Option<Duration>,
    replay_entry: Option<ReplayEntry>,
}

impl Arrival {
    pub(super) fn into_request(self, request_mix: &RequestMix) -> Cow<'_, Request> {
        match self.replay_entry {
            Some(entry) => {
                Cow::Owned(request_mix.build_replay_request(entry.method, &entry.target))
            }
            None => request_mix.sample_request(),
        }
    }
}

impl ArrivalSource {
    /// Returns `None` for a closed loop.
    pub(super) fn new(
        scenario: &Scenario,
        reader: Option<LogReader>,
    ) -> anyhow::Result<Option<Self>> {
        let Some(mut reader) = reader else {
            let to_source = |schedule| Self::Schedule { schedule, next_index: AtomicU64::new(0) };
            return Ok(Schedule::from_scenario(scenario)?.map(to_source));
        };
        let (sender, receiver) = mpsc::channel(READ_AHEAD_ENTRIES);
        let stats = reader.stats.clone();
        std::thread::Builder::new().name("log".into()).spawn(move || {
            while let Some(entry) = reader.next_entry() {
                if sender.blocking_send(entry).is_err() {
                    break;
                }
            }
        })?;
        Ok(Some(Self::Replay(ReplaySource {
            entries: Mutex::new(receiver),
            arrival_count: AtomicU64::new(0),
            stats,
        })))
    }

    pub(super) async fn next_arrival(&self) -> Option<Arrival> {
        Some(match self {
            Self::Schedule { schedule, next_index } => {
                let offset = schedule.get_arrival_offset(next_index.fetch_add(1, Relaxed))?;
                Arrival { offset: Some(offset), replay_entry: None }
            }
            Self::Replay(replay) => {
                let entry = replay.entries.lock().await.recv().await?;
                Arrival { offset: entry.offset, replay_entry: Some(entry) }
            }
        })
    }

    /// Records that an arrival's scheduled time was reached, whether or not it will be sent.
    pub(super) fn record_arrival(&self) {
        if let Self::Replay(replay) = self {
            replay.arrival_count.fetch_add(1, Relaxed);
        }
    }

    /// Closes the source and returns the number of requests scheduled before `end_offset`.
    pub(super) async fn close(&self, end_offset: Duration) -> u64 {
        let replay = match self {
            Self::Schedule { schedule, .. } => return schedule.count_arrivals_before(end_offset),
            Self::Replay(replay) => replay,
        };
        let mut entries = replay.entries.lock().await;
        let count_backlog = async {
            while let Some(entry) = entries.recv().await
                && entry.offset.is_some_and(|offset| offset < end_offset)
            {
                self.record_arrival();
            }
        };
        let _ = tokio::time::timeout(BACKLOG_COUNT_TIMEOUT, count_backlog).await;
        entries.close();
        replay.arrival_count.load(Relaxed)
    }

    pub(super) fn get_replay_stats(&self) -> Option<ReplayStats> {
        match self {
            Self::Schedule { .. } => None,
            Self::Replay(replay) => Some(replay.stats.lock().clone()),
        }
    }
}
