//! Compresses a body while it is being sent.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame};
use seawall_policy::content_coding::ContentCoding;
use seawall_wire::Error;

use super::encoder::{Encoder, estimate_memory_bytes};
use crate::buffer::MemoryReservation;
use crate::cache::shared_body::FrameResult;
use crate::cache::state::{L1Cache, L1Value};
use crate::proxy::ResponseBody;

/// Other tasks run after this much input, which takes about a millisecond.
pub(super) const MAX_BYTES_PER_POLL: usize = 128 * 1024;

/// Where the result is stored, so that the same content is compressed once.
pub(super) struct CacheSlot {
    pub(super) cache: Arc<L1Cache>,
    pub(super) key: Vec<u8>,
}

impl CacheSlot {
    pub(super) fn store_body(&self, body: &[u8]) {
        self.cache.insert(&self.key, L1Value::Compressed(Bytes::copy_from_slice(body)), body.len());
    }
}

pub(crate) struct Compressor {
    coding: ContentCoding,
    /// `None` after the end of the input.
    encoder: Option<Encoder>,
    /// The part of the current frame that the encoder has not taken.
    input: Bytes,
    bytes_since_yield: usize,
    needs_flush: bool,
    trailers: Option<Frame<Bytes>>,
    /// All output so far, if it is to be stored.
    copy: Option<(CacheSlot, Vec<u8>)>,
    reservation: MemoryReservation,
}

impl Compressor {
    /// Returns `None` if the buffer budget has no space for it.
    pub(super) fn new(
        coding: ContentCoding,
        length: Option<u64>,
        slot: Option<CacheSlot>,
        mut reservation: MemoryReservation,
    ) -> Option<Self> {
        reservation.try_grow_to(estimate_memory_bytes(coding)).then_some(())?;
        Some(Self {
            coding,
            encoder: Some(Encoder::new(coding, length).ok()?),
            input: Bytes::new(),
            bytes_since_yield: 0,
            needs_flush: false,
            trailers: None,
            copy: slot.map(|slot| (slot, Vec::new())),
            reservation,
        })
    }

    /// Whenever `source` pauses, the client gets all that it has yielded.
    pub(in crate::proxy) fn poll_frame(
        &mut self,
        source: &mut ResponseBody,
        cx: &mut Context<'_>,
    ) -> Poll<FrameResult> {
        let convert_error = |error: io::Error| Error::ConnectionLost(error.into());
        while let Some(encoder) = &mut self.encoder {
            if self.bytes_since_yield >= MAX_BYTES_PER_POLL {
                self.bytes_since_yield = 0;
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            if self.input.is_empty() {
                match Pin::new(&mut *source).poll_frame(cx)? {
                    Poll::Pending if !std::mem::take(&mut self.needs_flush) => {
                        return Poll::Pending;
                    }
                    Poll::Pending => encoder.as_writer().flush().map_err(convert_error)?,
                    Poll::Ready(Some(frame)) if frame.is_data() => {
                        self.input = frame.into_data().unwrap_or_default();
                    }
                    Poll::Ready(trailers) => {
                        self.trailers = trailers;
                        return Poll::Ready(Some(self.finish().map_err(convert_error)));
                    }
                }
            }
            let slice = self.input.split_to(self.input.len().min(MAX_BYTES_PER_POLL));
            self.bytes_since_yield += slice.len();
            self.needs_flush |= !slice.is_empty();
            encoder.as_writer().write_all(&slice).map_err(convert_error)?;
            let output = encoder.take_output();
            if !output.is_empty() {
                return Poll::Ready(Some(Ok(self.emit_output(output))));
            }
        }
        Poll::Ready(self.trailers.take().map(Ok))
    }

    fn emit_output(&mut self, output: Vec<u8>) -> Frame<Bytes> {
        if let Some((_, copy)) = &mut self.copy {
            copy.extend_from_slice(&output);
            if !self.reservation.try_grow_to(estimate_memory_bytes(self.coding) + copy.capacity()) {
                self.copy = None;
            }
        }
        Frame::data(output.into())
    }

    fn finish(&mut self) -> io::Result<Frame<Bytes>> {
        let output = self.encoder.take().map(Encoder::finish).transpose()?;
        let frame = self.emit_output(output.unwrap_or_default());
        if let Some((slot, copy)) = self.copy.take() {
            slot.store_body(&copy);
        }
        Ok(frame)
    }
}
