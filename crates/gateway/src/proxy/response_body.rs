//! The body of a response.

use std::cell::{RefCell, RefMut};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use seawall_policy::response_progress::ResponseKind;
use seawall_wire::Error;

use super::static_files::FileBody;
use super::streaming_body::StreamingBody;
use crate::cache::shared_body::{FrameResult, SharedBodyReader};

pub(crate) enum ResponseBody {
    Buffered(Bytes),
    /// This is the only strong reference. The body monitor has a weak one.
    Streaming(Rc<RefCell<StreamingBody>>),
    File(FileBody),
}

impl From<Bytes> for ResponseBody {
    fn from(bytes: Bytes) -> Self {
        Self::Buffered(bytes)
    }
}

impl From<SharedBodyReader> for ResponseBody {
    fn from(reader: SharedBodyReader) -> Self {
        Self::Streaming(StreamingBody::from_shared(reader, ResponseKind::Finite))
    }
}

impl ResponseBody {
    pub(super) fn as_streaming(&self) -> Option<RefMut<'_, StreamingBody>> {
        match self {
            Self::Buffered(_) | Self::File(_) => None,
            Self::Streaming(streaming) => Some(streaming.borrow_mut()),
        }
    }

    /// Returns the body if its request's outcome depends on how it ends. A tunnel has succeeded
    /// with its handshake.
    pub(super) fn as_undecided(&self) -> Option<RefMut<'_, StreamingBody>> {
        self.as_streaming().filter(|streaming| {
            streaming.get_kind() != ResponseKind::Tunnel && !streaming.has_ended()
        })
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<FrameResult> {
        match self.get_mut() {
            Self::Buffered(bytes) if bytes.is_empty() => Poll::Ready(None),
            Self::Buffered(bytes) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Self::Streaming(streaming) => streaming.borrow_mut().poll_frame(cx),
            Self::File(file) if file.count_unsent_bytes() == 0 => Poll::Ready(None),
            Self::File(file) => {
                let chunk = file.read_chunk().map_err(|error| Error::ConnectionLost(error.into()));
                Poll::Ready(Some(chunk.map(Frame::data)))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Buffered(bytes) => bytes.is_empty(),
            Self::Streaming(streaming) => streaming.borrow().is_end_stream(),
            Self::File(file) => file.count_unsent_bytes() == 0,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Buffered(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Streaming(streaming) => streaming.borrow().size_hint(),
            Self::File(file) => SizeHint::with_exact(file.count_unsent_bytes()),
        }
    }
}
