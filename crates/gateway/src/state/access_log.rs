//! The access log. Each worker formats lines into a batch, and a separate thread writes the
//! batches.

use std::fs::{File, OpenOptions};
use std::io::{self};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use rustix::fs::OFlags;
use seawall_policy::request_class::RequestClass;
use tokio::sync::broadcast;

use crate::config::LogFormat;
use crate::runtime_config::RuntimeConfig;
use crate::util::log::LogSink;

pub(crate) const MAX_BATCH_BYTES: usize = 64 * 1024;

#[derive(Clone)]
pub(crate) struct AccessLog {
    file: Arc<File>,
    format: LogFormat,
}

impl AccessLog {
    pub(crate) fn open(runtime_config: &RuntimeConfig) -> anyhow::Result<Option<Self>> {
        let Some(settings) = &runtime_config.config.access_log else { return Ok(None) };
        let file = if settings.path == Path::new("-") {
            io::stdout().as_fd().try_clone_to_owned().map(File::from)
        } else {
            open_for_append(&runtime_config.source.resolve_path(&settings.path))
        };
        let file = file.map_err(|error| {
            let problem = format!("cannot open the access log: {error}");
            let help = "set access_log.path to a file in a directory that Seawall can write to";
            runtime_config.source.render_diagnostic(settings.to_diagnostic(problem, help))
        })?;
        Ok(Some(Self { file: Arc::new(file), format: settings.format }))
    }
}

fn open_for_append(path: &Path) -> io::Result<File> {
    // Opening a FIFO for writing blocks until it has a reader, so this provides one briefly.
    // Until a real reader connects, writes fail and their lines are counted as dropped.
    let is_fifo = path.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo());
    let nonblocking = OFlags::NONBLOCK.bits().cast_signed();
    let _reader =
        is_fifo.then(|| OpenOptions::new().read(true).custom_flags(nonblocking).open(path));
    OpenOptions::new().create(true).append(true).mode(0o640).open(path)
}

/// One worker's log lines that have not been submitted yet.
pub(crate) struct LogBatch {
    pub format: LogFormat,
    /// Receives the bytes of a batch and its line count.
    pub submit: Box<dyn Fn(Vec<u8>, u64)>,
    pub bytes: Vec<u8>,
    pub line_count: u64,
    /// The Unix time, in seconds, that `timestamp_text` represents.
    pub timestamp_second: i64,
    /// Formatted at most once per second.
    pub timestamp_text: String,
    /// Spares each line the classifier's lock.
    pub class_texts: FxHashMap<RequestClass, Option<String>>,
}

impl LogBatch {
    pub(crate) fn for_file(AccessLog { file, format }: AccessLog, sink: LogSink) -> Self {
        Self::new(
            format,
            Box::new(move |bytes, line_count| sink.send(file.clone(), bytes, line_count)),
        )
    }

    pub(crate) fn for_tail(tail: broadcast::Sender<Bytes>) -> Self {
        Self::new(LogFormat::Json, Box::new(move |bytes, _| drop(tail.send(bytes.into()))))
    }

    fn new(format: LogFormat, submit: Box<dyn Fn(Vec<u8>, u64)>) -> Self {
        Self {
            format,
            submit,
            bytes: Vec::new(),
            line_count: 0,
            timestamp_second: 0,
            timestamp_text: String::new(),
            class_texts: FxHashMap::default(),
        }
    }

    pub(crate) fn flush(&mut self) {
        if self.line_count > 0 {
            (self.submit)(self.bytes.clone(), std::mem::take(&mut self.line_count));
            self.bytes.clear();
        }
    }
}

impl Drop for LogBatch {
    fn drop(&mut self) {
        self.flush();
    }
}
