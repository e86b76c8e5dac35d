//! Requests that Seawall originates, whose bodies are buffered in memory.

use std::rc::Rc;
use std::sync::LazyLock;

use bytes::Bytes;
use http::{HeaderMap, Method, Response};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use tokio::time::Instant;

use crate::{Error, IncomingBody, Pool, Protocol, RequestBody, RequestHead};

static EMPTY_HEADERS: LazyLock<HeaderMap> = LazyLock::new(HeaderMap::new);

impl<'a> RequestHead<'a> {
    /// Creates an HTTP/1.1 request head without headers. `target` is the path and query.
    pub fn new(method: &'a Method, target: &'a str) -> Self {
        let headers = &*EMPTY_HEADERS;
        Self {
            protocol: Protocol::Http1,
            method,
            at_most_once: false,
            path: target,
            query: None,
            host: None,
            headers,
            extra_headers: &[],
            on_interim_response: None,
            decoded_response_headers: None,
        }
    }
}

impl Pool {
    /// Like [`Pool::send`], with an in-memory request body.
    pub async fn send_buffered(
        self: &Rc<Self>,
        head: &RequestHead<'_>,
        body: Option<Vec<u8>>,
    ) -> Result<Response<IncomingBody>, Error> {
        let body = body.map(|bytes| Box::pin(Full::from(bytes).map_err(Into::into)) as RequestBody);
        self.send(head, body, Instant::now()).await
    }
}

impl IncomingBody {
    /// Reads the complete body into memory. Fails if it is larger than `max_bytes`.
    pub async fn read_to_bytes(self, max_bytes: usize) -> std::io::Result<Bytes> {
        match Limited::new(self, max_bytes).collect().await {
            Ok(collected) => Ok(collected.to_bytes()),
            Err(error) if error.is::<LengthLimitError>() => Err(std::io::Error::other(format!(
                "the response body is over the limit of {} KiB",
                max_bytes >> 10
            ))),
            Err(error) => Err(std::io::Error::other(error)),
        }
    }
}
