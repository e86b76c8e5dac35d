//! The response body that is sent downstream.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, SizeHint};
use seawall_policy::response_progress::BodyEnd;
use seawall_wire::{BufferedStream, Error};

use super::ResponseBody;
use super::compression::Compressor;
use crate::cache::shared_body::FrameResult;
use crate::downstream::access_log_record::AccessLogRecord;
use crate::downstream::connection_state::ActiveRequestGuard;
use crate::runtime_config::RequestOutcome;

pub(crate) struct DownstreamBody {
    body: ResponseBody,
    compressor: Option<Box<Compressor>>,
    /// Written to the access log when the body is dropped.
    log_record: Option<Box<AccessLogRecord>>,
    request_guard: ActiveRequestGuard,
}

impl DownstreamBody {
    pub(super) fn new(
        body: ResponseBody,
        compressor: Option<Box<Compressor>>,
        log_record: Option<Box<AccessLogRecord>>,
        request_guard: ActiveRequestGuard,
    ) -> Self {
        Self { body, compressor, log_record, request_guard }
    }

    /// Sends the whole body, if it is a file that `stream` can send unchanged.
    #[inline]
    pub(crate) fn poll_send_file(
        &mut self,
        stream: &BufferedStream,
        cx: &mut Context<'_>,
    ) -> Option<Poll<io::Result<()>>> {
        let ResponseBody::File(file) = &mut self.body else { return None };
        if self.compressor.is_some() || !stream.can_send_files() {
            return None;
        }
        let previous_bytes = file.count_unsent_bytes();
        let poll = file.poll_send(stream, cx);
        if let Some(log_record) = &mut self.log_record {
            log_record.body_bytes += previous_bytes - file.count_unsent_bytes();
        }
        Some(poll)
    }

    /// Whether the whole body is in memory.
    pub(crate) fn is_buffered(&self) -> bool {
        self.compressor.is_none() && matches!(self.body, ResponseBody::Buffered(_))
    }
}

impl Drop for DownstreamBody {
    fn drop(&mut self) {
        if let Some(log_record) = &mut self.log_record
            && let Some(mut body) = self.body.as_streaming()
            && log_record.outcome == RequestOutcome::Served.label()
        {
            log_record.outcome = body.finish(BodyEnd::Disconnect).label();
        }
    }
}

impl Body for DownstreamBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<FrameResult> {
        let Self { body, compressor, log_record, request_guard } = &mut *self;
        request_guard.set_backpressured(false);
        let next = ready!(match compressor {
            Some(compressor) => compressor.poll_frame(body, cx),
            None => Pin::new(body).poll_frame(cx),
        });
        request_guard.set_backpressured(true);
        match (log_record, &next) {
            (Some(log_record), Some(Ok(frame))) => {
                log_record.body_bytes += frame.data_ref().map_or(0, Bytes::len) as u64;
            }
            (Some(log_record), Some(Err(_))) => log_record.outcome = "cut_short",
            _ => {}
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.compressor.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        if self.compressor.is_some() { SizeHint::new() } else { self.body.size_hint() }
    }
}
