//! Reads an access log as a stream of requests, in bounded memory.

mod record;

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use flate2::bufread::MultiGzDecoder;
use http::Method;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;

use crate::units::MAX_DURATION;
use record::LogRecord;

/// Servers accept no longer request. The remainder of a longer line is skipped.
const MAX_LINE_BYTES: u64 = 64 * 1024;
/// Servers log a request when it finishes, so records are sorted in a buffer of this size.
const REORDER_BUFFER_RECORDS: usize = 32 * 1024;
const REORDER_BUFFER_BYTES: usize = 8 * 1024 * 1024;
/// A longer gap between timestamps is skipped: it is a clock error or a boundary between files.
const MAX_TIMESTAMP_GAP: Duration = Duration::from_secs(3600);
/// After this much input without a valid record, the remainder is not a log and may be infinite.
const MAX_UNREADABLE_BYTES: u64 = 64 << 20;
const MAX_UNREADABLE_LINES: u64 = 100_000;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];

/// The limit is the number of bytes that may still be read before the next valid record.
type LimitedReader = io::Take<Box<dyn BufRead + Send>>;

/// Statistics of the part of the log that was read.
#[derive(Clone, Default, Serialize)]
pub struct ReplayStats {
    /// Number of non-blank lines.
    pub lines: u64,
    /// Number of lines that could not be parsed.
    pub unreadable: u64,
    /// Line number of the first of those, starting at 1.
    pub first_unreadable_line: Option<u64>,
    /// Number of write requests that were not replayed.
    pub writes_skipped: u64,
    /// Number of records with an earlier timestamp than the previous record.
    pub out_of_order: u64,
    /// Number of timestamp gaps over one hour, which the replay skips.
    pub gaps_skipped: u64,
    /// Error that ended reading before the end of the log.
    #[serde(rename = "cut_short")]
    pub read_error: Option<String>,
}

pub(crate) struct ReplayEntry {
    /// Scheduled time, relative to the start of the run. `None` at unlimited speed.
    pub offset: Option<Duration>,
    pub method: Method,
    pub target: String,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SortKey {
    timestamp: Timestamp,
    line_number: u64,
}

/// Maps log timestamps to offsets in the replay at normal speed.
struct ReplayClock {
    /// Latest timestamp removed from the reorder buffer.
    timestamp: Timestamp,
    offset: Duration,
}

/// Streaming reader of an access log.
///
/// Invariant: entries are returned in the order of their scheduled times.
pub struct LogReader {
    /// `None` after the end of the file or a read error.
    input: Option<LimitedReader>,
    speed: f64,
    include_writes: bool,
    pub(crate) stats: Arc<Mutex<ReplayStats>>,
    line_number: u64,
    last_valid_line_number: u64,
    last_timestamp: Timestamp,
    reorder_buffer: BTreeMap<SortKey, LogRecord>,
    buffered_bytes: usize,
    clock: Option<ReplayClock>,
    last_offset: Duration,
    ready_entries: VecDeque<ReplayEntry>,
}

impl LogReader {
    /// Opens a plain or gzipped log for replay at `speed` times its rate. `speed` may be infinite.
    /// Unless `include_writes` is set, only GET, HEAD and OPTIONS requests are replayed.
    pub fn open(path: &Path, speed: f64, include_writes: bool) -> anyhow::Result<Self> {
        let file_name = path.display();
        let input = open_decoded(path).with_context(|| format!("cannot read {file_name}"))?;
        let mut reader = Self {
            input: Some(input),
            speed,
            include_writes,
            stats: Arc::default(),
            line_number: 0,
            last_valid_line_number: 0,
            last_timestamp: Timestamp::MIN,
            reorder_buffer: BTreeMap::new(),
            buffered_bytes: 0,
            clock: None,
            last_offset: Duration::ZERO,
            ready_entries: VecDeque::new(),
        };
        reader.fill_reorder_buffer();
        let stats = reader.stats.lock().clone();
        let cause = stats.read_error.map(|error| format!(": {error}")).unwrap_or_default();
        ensure!(
            stats.lines > stats.unreadable,
            "{file_name} has no line in the common or the combined log format, or in that of \
             HAProxy, AWS ALB, Caddy or Seawall{cause}"
        );
        ensure!(
            !reader.reorder_buffer.is_empty(),
            "{file_name} has {} write requests and no read requests: add --writes to replay them",
            stats.writes_skipped
        );
        Ok(reader)
    }

    pub(crate) fn next_entry(&mut self) -> Option<ReplayEntry> {
        if self.ready_entries.is_empty() {
            self.fill_reorder_buffer();
            self.schedule_earliest_records();
        }
        self.ready_entries.pop_front()
    }

    fn fill_reorder_buffer(&mut self) {
        let mut line = Vec::new();
        while self.reorder_buffer.len() < REORDER_BUFFER_RECORDS
            && self.buffered_bytes < REORDER_BUFFER_BYTES
        {
            let Some(input) = &mut self.input else { return };
            match self.line_number - self.last_valid_line_number {
                0 => input.set_limit(MAX_UNREADABLE_BYTES),
                MAX_UNREADABLE_LINES.. => input.set_limit(0),
                _ => {}
            }
            match read_line(input, &mut line) {
                Ok(true) => self.buffer_line(&line),
                result => {
                    self.stats.lock().read_error = result.err().map(|error| error.to_string());
                    self.input = None;
                }
            }
        }
    }

    fn buffer_line(&mut self, line: &[u8]) {
        self.line_number += 1;
        if line.trim_ascii().is_empty() {
            return;
        }
        let record = LogRecord::parse(line);
        let mut stats = self.stats.lock();
        stats.lines += 1;
        let Some(record) = record else {
            stats.unreadable += 1;
            stats.first_unreadable_line.get_or_insert(self.line_number);
            return;
        };
        stats.out_of_order += u64::from(record.timestamp < self.last_timestamp);
        self.last_timestamp = record.timestamp;
        self.last_valid_line_number = self.line_number;
        let is_read = matches!(record.method, Method::GET | Method::HEAD | Method::OPTIONS);
        if self.include_writes || is_read {
            self.buffered_bytes += estimate_size_bytes(&record);
            let key = SortKey { timestamp: record.timestamp, line_number: self.line_number };
            self.reorder_buffer.insert(key, record);
        } else {
            stats.writes_skipped += 1;
        }
    }

    /// Moves the records with the earliest timestamp to `ready_entries`. Records with one-second
    /// resolution are spread evenly over that second, because they did not arrive in one burst.
    fn schedule_earliest_records(&mut self) {
        let Some(&SortKey { timestamp, .. }) = self.reorder_buffer.keys().next() else { return };
        let last_key = SortKey { timestamp, line_number: u64::MAX };
        let earliest = self.reorder_buffer.extract_if(..=last_key, |_, _| true);
        let records: Vec<_> = earliest.map(|(_, record)| record).collect();
        let start_offset = self.advance_clock(timestamp);
        let spacing = Duration::from_secs(1) / records.len() as u32;
        for (index, record) in (0..).zip(records) {
            self.buffered_bytes -= estimate_size_bytes(&record);
            let log_offset = if record.has_second_resolution {
                start_offset + spacing * index
            } else {
                start_offset
            };
            let scaled_offset = Duration::try_from_secs_f64(log_offset.as_secs_f64() / self.speed);
            self.last_offset =
                scaled_offset.unwrap_or(MAX_DURATION).clamp(self.last_offset, MAX_DURATION);
            self.ready_entries.push_back(ReplayEntry {
                offset: self.speed.is_finite().then_some(self.last_offset),
                method: record.method,
                target: record.target,
            });
        }
    }

    /// Returns the offset of `timestamp` in the log. A record that is out of order by more than the
    /// reorder buffer gets the current offset, so it is sent immediately.
    fn advance_clock(&mut self, timestamp: Timestamp) -> Duration {
        let clock = self.clock.get_or_insert(ReplayClock { timestamp, offset: Duration::ZERO });
        let gap = timestamp.duration_since(clock.timestamp).unsigned_abs();
        if gap > MAX_TIMESTAMP_GAP {
            self.stats.lock().gaps_skipped += 1;
            clock.timestamp = timestamp;
        } else if timestamp > clock.timestamp {
            clock.timestamp = timestamp;
            clock.offset += gap;
        }
        clock.offset
    }
}

fn estimate_size_bytes(record: &LogRecord) -> usize {
    record.method.as_str().len() + record.target.len()
}

/// Opens `path`, decompresses it if it is gzipped, and decodes its text encoding.
fn open_decoded(path: &Path) -> io::Result<LimitedReader> {
    let mut file = BufReader::new(File::open(path)?);
    let is_gzipped = file.fill_buf()?.starts_with(GZIP_MAGIC);
    let decompressed: Box<dyn Read + Send> =
        if is_gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let decoded: Box<dyn BufRead + Send> =
        Box::new(BufReader::new(seawall_text::create_decoder(decompressed)));
    Ok(decoded.take(MAX_UNREADABLE_BYTES))
}

/// Returns `false` at the end of the input.
fn read_line(input: &mut LimitedReader, line: &mut Vec<u8>) -> io::Result<bool> {
    line.clear();
    input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', line)?;
    if !line.ends_with(b"\n") {
        input.skip_until(b'\n')?;
    }
    if line.is_empty() && input.limit() == 0 {
        return Err(io::Error::other("over 64 MiB or 100,000 lines in a row are unreadable"));
    }
    Ok(!line.is_empty())
}
