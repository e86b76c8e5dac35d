//! The body of a response from an endpoint, or of a request from a client.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use crate::{BufferedStream, Error, ReserveRead, http1, http2};

/// A body that is being received. The default is empty. Dropping a response body before its end
/// closes the HTTP/1.1 connection or resets the HTTP/2 stream.
pub struct IncomingBody(pub(crate) BodyKind);

pub(crate) enum BodyKind {
    /// The complete body, which arrived with the head.
    Buffered(Bytes),
    Http1Response(Box<http1::BodyReader>),
    Http1Request(http1::BodyHandle),
    Http2(http2::Http2Body),
    Upgraded(Box<Upgraded>),
}

impl Default for IncomingBody {
    fn default() -> Self {
        Bytes::new().into()
    }
}

/// A connection that has switched to another protocol after a 101 response.
pub struct Upgraded {
    /// The connection to the endpoint.
    pub stream: BufferedStream,
    /// Bytes of the new protocol that were read together with the response head.
    pub read_ahead: Bytes,
}

impl IncomingBody {
    /// Returns `None` unless this is the unfinished body of an HTTP/2 stream.
    pub fn get_upload_handle(&self) -> Option<crate::UploadHandle> {
        match &self.0 {
            BodyKind::Http2(body) => Some(body.get_upload_handle()),
            _ => None,
        }
    }

    /// Returns the complete body if it is already in memory, and otherwise `self`.
    pub fn try_into_bytes(self) -> Result<Bytes, Self> {
        match self.0 {
            BodyKind::Buffered(bytes) => Ok(bytes),
            _ => Err(self),
        }
    }

    /// Whether the exchange continues after the head, as a body or as an upgraded connection.
    #[inline]
    pub fn is_pending(&self) -> bool {
        match self.0 {
            BodyKind::Buffered(_) => false,
            BodyKind::Upgraded(_) => true,
            _ => !self.is_end_stream(),
        }
    }

    /// Like [`Body::poll_frame`], but each large read of an HTTP/1 response calls `reserve` first.
    pub fn poll_metered_frame(
        &mut self,
        cx: &mut Context<'_>,
        reserve: ReserveRead<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        match &mut self.0 {
            BodyKind::Buffered(bytes) if !bytes.is_empty() => {
                Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes)))))
            }
            BodyKind::Buffered(_) | BodyKind::Upgraded(_) => Poll::Ready(None),
            BodyKind::Http1Response(reader) => {
                reader.poll_frame(cx, reserve).map(Result::transpose)
            }
            BodyKind::Http1Request(handle) => handle.poll_frame(cx).map(Result::transpose),
            BodyKind::Http2(body) => (body.poll_frame(cx))
                .map_err(|error| Error::ConnectionLost(error.into()))
                .map(Result::transpose),
        }
    }

    /// Takes the connection of a 101 response. Returns `None` for any other response.
    pub fn take_upgraded(&mut self) -> Option<Box<Upgraded>> {
        match std::mem::replace(&mut self.0, BodyKind::Buffered(Bytes::new())) {
            BodyKind::Upgraded(upgraded) => return Some(upgraded),
            other => self.0 = other,
        }
        None
    }
}

impl From<Bytes> for IncomingBody {
    fn from(bytes: Bytes) -> Self {
        Self(BodyKind::Buffered(bytes))
    }
}

impl Body for IncomingBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        self.poll_metered_frame(cx, &|_| Some(Arc::new(())))
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match &self.0 {
            BodyKind::Http2(body) => body.is_end_stream(),
            _ => self.size_hint().exact() == Some(0),
        }
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        let length = match &self.0 {
            BodyKind::Buffered(bytes) => Some(bytes.len() as u64),
            BodyKind::Http1Response(reader) => reader.remaining_bytes(),
            BodyKind::Http1Request(handle) => handle.remaining_bytes,
            BodyKind::Http2(body) => body.remaining_bytes,
            BodyKind::Upgraded(_) => Some(0),
        };
        length.map(SizeHint::with_exact).unwrap_or_default()
    }
}
