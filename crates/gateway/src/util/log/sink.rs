//! The thread that writes log lines.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

const MAX_QUEUED_COMMANDS: usize = 256;

/// How long a shutdown waits for a blocked log.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

enum WriterCommand {
    Write { file: Arc<File>, bytes: Vec<u8>, line_count: u64 },
    Flush(SyncSender<()>),
}

/// A writer thread behind a bounded queue. Lines that do not fit are dropped and counted.
#[derive(Clone)]
pub(crate) struct LogSink {
    queue: SyncSender<WriterCommand>,
    dropped_line_count: Arc<AtomicU64>,
}

impl LogSink {
    pub(crate) fn start(thread_name: &str) -> io::Result<Self> {
        let (queue, commands) = mpsc::sync_channel(MAX_QUEUED_COMMANDS);
        let sink = Self { queue, dropped_line_count: Arc::default() };
        let dropped_line_count = sink.dropped_line_count.clone();
        std::thread::Builder::new().name(thread_name.into()).spawn(move || {
            for command in commands {
                match command {
                    WriterCommand::Write { file, bytes, line_count } => {
                        if (&*file).write_all(&bytes).is_err() {
                            dropped_line_count.fetch_add(line_count, Relaxed);
                        }
                    }
                    WriterCommand::Flush(ack_sender) => drop(ack_sender.send(())),
                }
            }
        })?;
        Ok(sink)
    }

    pub(crate) fn send(&self, file: Arc<File>, bytes: Vec<u8>, line_count: u64) {
        if self.queue.try_send(WriterCommand::Write { file, bytes, line_count }).is_err() {
            self.dropped_line_count.fetch_add(line_count, Relaxed);
        }
    }

    pub(crate) fn get_dropped_line_count(&self) -> u64 {
        self.dropped_line_count.load(Relaxed)
    }

    pub(crate) fn wait_for_flush(&self) {
        let (ack_sender, ack_receiver) = mpsc::sync_channel(1);
        if self.queue.try_send(WriterCommand::Flush(ack_sender)).is_ok() {
            let _ = ack_receiver.recv_timeout(FLUSH_TIMEOUT);
        }
    }
}
