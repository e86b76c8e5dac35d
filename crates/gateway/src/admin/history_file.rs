//! Keeps the recent events and traffic samples across a restart or an upgrade.
//!
//! The file has one JSON object per line. It is appended to, and rewritten once most of its lines
//! have expired. A line that cannot be parsed, such as one that a crash has cut, is skipped.

use std::fs::OpenOptions;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use seawall_api::{Event, TrafficSample};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::AdminState;
use crate::util::blocking::{FILE_TIMEOUT, run_blocking};
use crate::util::system::write_atomically;

const FILE_NAME: &str = "history.jsonl";
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(1);
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
/// Samples wait until there are this many, or until there is an event.
const MIN_SAMPLE_BATCH: usize = 10;
/// About twice the number of events and samples that are kept.
const MAX_LINE_COUNT: usize = 10_000;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Record {
    Event(Event),
    Sample(TrafficSample),
}

#[derive(Default)]
struct SaveState {
    /// `None` if the file must be rewritten, because its end is unknown.
    line_count: Option<usize>,
    published_event_count: u64,
    last_sample_time: i64,
}

pub(crate) struct HistoryFile {
    directory: PathBuf,
    state: Mutex<SaveState>,
    is_stopped: AtomicBool,
}

impl HistoryFile {
    pub(super) fn new(directory: &Path) -> Self {
        Self { directory: directory.into(), state: Mutex::default(), is_stopped: false.into() }
    }
}

impl AdminState {
    pub(crate) async fn load_history(&self) {
        let path = self.history_file.directory.join(FILE_NAME);
        let read = move || Ok(std::fs::read(path)?);
        let Ok(bytes) = run_blocking("reading the history", FILE_TIMEOUT, read).await else {
            return;
        };
        for line in bytes.split(|&byte| byte == b'\n') {
            match serde_json::from_slice(line) {
                Ok(Record::Event(event)) => self.events.restore(event),
                Ok(Record::Sample(sample)) => self.traffic_history.push_sample(sample),
                Err(_) => {}
            }
        }
    }

    pub(crate) async fn save_history_periodically(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SAVE_INTERVAL).await;
            self.write_history(MIN_SAMPLE_BATCH).await;
        }
    }

    /// Saves everything, and then leaves the file to the next process until [`Self::resume_history`].
    pub(crate) async fn hand_over_history(&self) {
        let _ = tokio::time::timeout(HANDOVER_TIMEOUT, self.write_history(1)).await;
        self.history_file.is_stopped.store(true, Relaxed);
    }

    pub(crate) fn resume_history(&self) {
        self.history_file.is_stopped.store(false, Relaxed);
    }

    /// A failure is not reported: the history is a convenience, and a full disk has its own finding.
    async fn write_history(&self, min_sample_count: usize) {
        let mut state = self.history_file.state.lock().await;
        let (mut events, published_event_count) =
            self.events.list_since(state.published_event_count);
        let mut samples = self.traffic_history.list_samples(state.last_sample_time, usize::MAX);
        if self.history_file.is_stopped.load(Relaxed)
            || events.is_empty() && samples.len() < min_sample_count
        {
            return;
        }
        let kept_line_count = state.line_count.filter(|&count| count < MAX_LINE_COUNT);
        if kept_line_count.is_none() {
            events = self.events.list_recent(usize::MAX);
            samples = self.traffic_history.list_samples(0, usize::MAX);
        }
        state.published_event_count = published_event_count;
        state.last_sample_time =
            samples.last().map_or(state.last_sample_time, |sample| sample.time);
        let line_count = kept_line_count.unwrap_or(0) + events.len() + samples.len();
        let directory = self.history_file.directory.clone();
        let write = move || {
            let records = events
                .into_iter()
                .map(Record::Event)
                .chain(samples.into_iter().map(Record::Sample));
            let lines: Result<Vec<_>, _> =
                records.map(|record| serde_json::to_string(&record)).collect();
            let text = lines?.join("\n");
            if kept_line_count.is_none() {
                return Ok(write_atomically(&directory, FILE_NAME, &text)?);
            }
            let mut options = OpenOptions::new();
            let mut file = options.append(true).open(directory.join(FILE_NAME))?;
            Ok(file.write_all((text + "\n").as_bytes())?)
        };
        // Without a timeout, a hung disk holds only one thread.
        let result: Result<anyhow::Result<()>, _> = tokio::task::spawn_blocking(write).await;
        state.line_count = matches!(result, Ok(Ok(()))).then_some(line_count);
    }
}
