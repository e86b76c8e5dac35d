//! Sends interim responses, such as 100 Continue and 103 Early Hints (RFC 9110, 15.2).

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use h2::server::SendResponse;
use http::{HeaderMap, Response, StatusCode};

use super::connection_state::ConnectionState;
use super::queued_chunk::QueuedChunk;

/// Sends interim responses for one request, until its final response begins. The references are
/// weak, because a cache fill or a keyed write outlives its client.
#[derive(Clone, Default)]
pub(crate) enum InterimSender {
    /// For a subrequest, and for HTTP/1.0, which has no interim responses.
    #[default]
    Disabled,
    Http1 {
        connection: Weak<ConnectionState>,
        request_number: u64,
    },
    Http2(Weak<RefCell<SendResponse<QueuedChunk>>>),
}

impl InterimSender {
    /// For the request that `connection` has just begun, which must be HTTP/1.1.
    pub(crate) fn for_http1(connection: &Rc<ConnectionState>) -> Self {
        let request_number = connection.request_count.get();
        connection.unanswered_request.set(Some(request_number));
        Self::Http1 { connection: Rc::downgrade(connection), request_number }
    }

    pub(crate) fn send(&self, status: StatusCode, headers: HeaderMap) {
        match self {
            Self::Http1 { connection, request_number }
                if let Some(connection) = connection.upgrade()
                    && connection.unanswered_request.get() == Some(*request_number) =>
            {
                seawall_wire::send_interim_response(&connection.stream, status, &headers);
            }
            Self::Http2(responder) if let Some(responder) = responder.upgrade() => {
                let mut response = Response::new(());
                *response.status_mut() = status;
                *response.headers_mut() = headers;
                // This fails if the client has reset the stream.
                let _ = responder.borrow_mut().send_informational(response);
            }
            _ => {}
        }
    }
}
