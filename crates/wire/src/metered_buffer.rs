//! The read buffer of a response body, whose large allocations need a reservation.
//!
//! A frame is a slice of an allocation, and keeps all of it in memory for as long as a stalled
//! client has not taken it. So each frame of a large allocation shares its reservation, and the
//! buffer itself keeps no reference to an allocation that it has drained.

use std::cell::Cell;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use tokio::io::AsyncReadExt;

use crate::read_buffer::{MAX_READ_BYTES, ReadBuffer};
use crate::{BufferedStream, attach_guard};

/// The size of a read without a reservation.
const UNRESERVED_READ_BYTES: usize = 32 * 1024;
/// Up to this much is copied out of its allocation, so that a small frame does not retain that.
const MAX_COPIED_BYTES: usize = 8 * 1024;

thread_local! {
    /// The latest large allocation. The next read reuses it, unless a frame of it is still alive.
    static RECYCLED_ALLOCATION: Cell<Option<BytesMut>> = const { Cell::new(None) };
}

/// A guard that is dropped when no frame of one large read is alive.
pub type ReadReservation = Arc<dyn Send + Sync>;

/// Reserves the given number of bytes for one read, or returns `None` to keep the read small.
pub type ReserveRead<'a> = &'a dyn Fn(usize) -> Option<ReadReservation>;

pub(crate) struct MeteredBuffer {
    buffer: ReadBuffer,
    /// Set while `buffer` refers to an allocation of `MAX_READ_BYTES`.
    reservation: Option<ReadReservation>,
}

impl MeteredBuffer {
    pub(crate) fn new(buffer: ReadBuffer) -> Self {
        Self { buffer, reservation: None }
    }

    pub(crate) fn get_bytes(&mut self) -> &mut BytesMut {
        &mut self.buffer.bytes
    }

    /// Reads from `stream` and returns the byte count. Zero means that the peer closed.
    /// `remaining_bytes` is the unread length of the body, if that is known.
    pub(crate) fn poll_fill(
        &mut self,
        stream: &mut BufferedStream,
        cx: &mut Context<'_>,
        remaining_bytes: Option<u64>,
        reserve: ReserveRead<'_>,
    ) -> Poll<io::Result<usize>> {
        if !self.buffer.has_grown() {
            return self.buffer.poll_fill(stream, cx);
        }
        self.release_allocation();
        ready!(stream.poll_input(cx));
        if remaining_bytes.is_none_or(|bytes| bytes > UNRESERVED_READ_BYTES as u64) {
            self.reservation = reserve(MAX_READ_BYTES);
        }
        let mut allocation = match self.reservation {
            Some(_) => take_large_allocation(),
            None => BytesMut::with_capacity(self.buffer.bytes.len() + UNRESERVED_READ_BYTES),
        };
        allocation.extend_from_slice(&self.buffer.bytes);
        self.buffer.bytes = allocation;
        let read_result = pin!(stream.read_buf(&mut self.buffer.bytes)).poll(cx);
        if self.buffer.bytes.len() <= MAX_COPIED_BYTES {
            self.release_allocation();
        }
        read_result
    }

    /// Returns `data`, which has just been split off the buffer, with its reservation.
    pub(crate) fn attach_reservation(&mut self, data: Bytes) -> Bytes {
        let Some(reservation) = self.reservation.clone() else { return data };
        if self.buffer.bytes.len() <= MAX_COPIED_BYTES {
            self.release_allocation();
        }
        attach_guard(data, reservation)
    }

    /// Frees the buffer at the end of the body, which may be long before its reader is dropped.
    pub(crate) fn finish(&mut self) {
        self.buffer.recycle_if_empty();
        self.buffer.bytes.clear();
        self.release_allocation();
    }

    /// Moves the unread bytes into an allocation of their own size.
    fn release_allocation(&mut self) {
        let remainder = BytesMut::from(&self.buffer.bytes[..]);
        let mut allocation = std::mem::replace(&mut self.buffer.bytes, remainder);
        if self.reservation.take().is_some() {
            allocation.clear();
            RECYCLED_ALLOCATION.set(Some(allocation));
        }
    }
}

fn take_large_allocation() -> BytesMut {
    let mut allocation = RECYCLED_ALLOCATION.take().unwrap_or_default();
    match allocation.try_reclaim(MAX_READ_BYTES) {
        true => allocation,
        false => BytesMut::with_capacity(MAX_READ_BYTES),
    }
}
