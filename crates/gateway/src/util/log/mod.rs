//! Logging. A thread that serves requests never blocks on a log write.

pub(crate) mod line_formatter;
mod sink;

use std::fmt;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub(crate) use sink::LogSink;

use crate::util::clock;

/// A non-blocking writer to standard error, for Seawall's own messages. Lines are dropped while its
/// queue is full.
#[derive(Clone)]
pub struct StderrLogger {
    sink: LogSink,
    stderr: Arc<File>,
}

impl StderrLogger {
    /// Starts the writer thread.
    pub fn start() -> io::Result<Self> {
        let stderr = Arc::new(io::stderr().as_fd().try_clone_to_owned()?.into());
        Ok(Self { sink: LogSink::start("log")?, stderr })
    }

    /// Waits up to one second for the queued lines to be written.
    pub fn wait_for_flush(&self) {
        self.sink.wait_for_flush();
    }
}

impl io::Write for StderrLogger {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.sink.send(self.stderr.clone(), line.to_vec(), 1);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Limits a warning that every request could trigger to one per second.
#[derive(Default)]
pub(crate) struct LogThrottle {
    next_allowed_nanos: AtomicU64,
    suppressed_count: AtomicU64,
}

impl LogThrottle {
    pub(crate) fn warn(&self, message: fmt::Arguments<'_>) {
        let now = clock::now();
        let next_nanos = (now + Duration::from_secs(1)).as_nanos();
        let advance_if_due = |due_nanos: u64| (due_nanos <= now.as_nanos()).then_some(next_nanos);
        if self.next_allowed_nanos.try_update(Relaxed, Relaxed, advance_if_due).is_err() {
            self.suppressed_count.fetch_add(1, Relaxed);
            return;
        }
        match self.suppressed_count.swap(0, Relaxed) {
            0 => tracing::warn!("{message}"),
            suppressed_count => {
                tracing::warn!("{message} (and {suppressed_count} more since the last such line)")
            }
        }
    }
}
