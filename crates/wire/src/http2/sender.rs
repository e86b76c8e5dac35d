//! Sends the headers and the body of a message on an HTTP/2 stream.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;

use bytes::{Buf, Bytes};
use h2::{Reason, SendStream};
use http::{HeaderMap, HeaderName, header};
use http_body::Body;

use crate::headers;

/// Removes the headers that HTTP/2 forbids (RFC 9113, 8.2.2), and declares a known `body_length`.
pub fn prepare_http2_headers(headers: &mut HeaderMap, body_length: Option<u64>) {
    let is_forbidden = |name: &HeaderName| {
        headers::is_hop_by_hop(name) && !name.as_str().starts_with("proxy-auth")
    };
    let forbidden_names: Vec<_> = (headers.iter())
        .filter(|&(name, value)| is_forbidden(name) && !(name == header::TE && value == "trailers"))
        .map(|(name, _)| name.clone())
        .collect();
    for name in forbidden_names {
        headers.remove(name);
    }
    if let Some(length @ 1..) = body_length {
        headers.entry(header::CONTENT_LENGTH).or_insert_with(|| length.into());
    }
}

/// Sends `body` until its end, or until the stream is reset. If the body fails, resets the stream.
/// `wrap_data` converts each frame's data to what h2 queues.
pub async fn send_http2_body<D: Buf>(
    stream: &mut SendStream<D>,
    body: &mut (impl Body<Data = Bytes> + Unpin),
    wrap_data: impl Fn(Bytes) -> D,
) -> Result<(), h2::Error> {
    loop {
        let next = poll_fn(|cx| match Pin::new(&mut *body).poll_frame(cx) {
            Poll::Ready(next) => Poll::Ready(Ok(next)),
            Poll::Pending => stream.poll_reset(cx).map(|reason| Err(h2::Error::from(reason?))),
        });
        let frame = match next.await? {
            Some(Ok(frame)) => frame,
            None => return stream.send_data(wrap_data(Bytes::new()), true),
            Some(Err(_)) => {
                // A reset discards the queued frames, so the connection's task runs first.
                tokio::task::yield_now().await;
                stream.send_reset(Reason::INTERNAL_ERROR);
                return Ok(());
            }
        };
        match frame.into_data() {
            Ok(data) if body.is_end_stream() => return stream.send_data(wrap_data(data), true),
            // Peers take many empty frames for a flood.
            Ok(data) if data.is_empty() => {}
            Ok(data) => {
                wait_for_capacity(stream).await?;
                stream.send_data(wrap_data(data), false)?;
            }
            Err(frame) => return stream.send_trailers(frame.into_trailers().unwrap_or_default()),
        }
    }
}

/// Waits until the data that h2 has queued is within the peer's window and the send buffer.
async fn wait_for_capacity<D: Buf>(stream: &mut SendStream<D>) -> Result<(), h2::Error> {
    stream.reserve_capacity(1);
    while stream.capacity() == 0 {
        poll_fn(|cx| stream.poll_capacity(cx)).await.ok_or(Reason::CANCEL)??;
    }
    Ok(())
}
