//! The part of a response that has been read from the upstream, and that its client has not taken.

use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http_body::Frame;
use seawall_wire::{Error, MAX_READ_BYTES};
use tokio::task::JoinHandle;

use crate::buffer::ByteQueue;
use crate::cache::shared_body::FrameResult;

/// The task yields after this much, because disk writes block its thread.
const MAX_BYTES_PER_POLL: usize = 512 * 1024;

/// Invariant: the client gets `queue`, `overflow` and `end`, in that order.
pub(super) struct ReadAhead {
    queue: ByteQueue,
    /// The rest of a frame that the budget had no space for. Reading waits until it is gone.
    overflow: Bytes,
    /// The trailers, the error or the end that follows the data. It is `Some(None)` once taken.
    end: Option<FrameResult>,
    client_waker: Option<Waker>,
    task_waker: Option<Waker>,
    /// It calls [`Self::poll_fill`].
    task: JoinHandle<()>,
}

impl ReadAhead {
    pub(super) fn new(queue: ByteQueue, task: JoinHandle<()>) -> Self {
        Self {
            queue,
            overflow: Bytes::new(),
            end: None,
            client_waker: None,
            task_waker: None,
            task,
        }
    }

    pub(super) fn count_unread_bytes(&self) -> u64 {
        self.queue.get_length() + self.overflow.len() as u64
    }

    /// Stores the frames of `poll_source`. Ready after the last one.
    pub(super) fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        mut poll_source: impl FnMut(&mut Context<'_>) -> Poll<FrameResult>,
    ) -> Poll<()> {
        let mut read_bytes = 0;
        while self.end.is_none() {
            let is_stored = self.queue.push_back(&mut self.overflow).is_ok();
            if is_stored {
                // An empty slice would keep its allocation.
                self.overflow = Bytes::new();
            }
            // A read that neither the queue nor the client can take would only wait in memory.
            if !is_stored || self.client_waker.is_none() && !self.queue.has_space(MAX_READ_BYTES) {
                self.task_waker = Some(cx.waker().clone());
                return Poll::Pending;
            }
            if read_bytes >= MAX_BYTES_PER_POLL {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            match ready!(poll_source(cx)) {
                Some(Ok(frame)) if frame.is_data() => {
                    self.overflow = frame.into_data().unwrap_or_default()
                }
                end => self.end = Some(end),
            }
            read_bytes += self.overflow.len();
            if let Some(waker) = self.client_waker.take() {
                waker.wake();
            }
        }
        Poll::Ready(())
    }

    pub(super) fn poll_frame(&mut self, cx: &Context<'_>) -> Poll<FrameResult> {
        let queued = self.queue.pop_front().map_err(|error| Error::ConnectionLost(error.into()))?;
        if let Some(waker) = self.task_waker.take() {
            waker.wake();
        }
        let take_overflow =
            || (!self.overflow.is_empty()).then(|| std::mem::take(&mut self.overflow));
        match (queued.or_else(take_overflow), &mut self.end) {
            (Some(data), _) => Poll::Ready(Some(Ok(Frame::data(data)))),
            (None, Some(end)) => Poll::Ready(end.take()),
            (None, None) => {
                self.client_waker = Some(cx.waker().clone());
                Poll::Pending
            }
        }
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        self.task.abort();
    }
}
