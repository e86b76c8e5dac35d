//! HTTP/1 and HTTP/2 on the wire: the upstream client with its DNS, TLS and connection pools, and
//! the server side of a client connection.
//!
//! Everything here runs on a single-threaded [`tokio::runtime::LocalRuntime`]. A [`Pool`] and its
//! connections belong to one thread, and an HTTP/1.1 exchange runs in its caller's task.

#![warn(missing_docs)]

mod buffered_request;
mod buffered_stream;
mod connector;
mod deadline_timer;
mod descriptors;
mod dns;
mod error;
mod flush_queue;
mod guarded_bytes;
pub mod headers;
mod http1;
mod http2;
mod incoming_body;
mod metered_buffer;
mod pool;
mod read_buffer;
mod relay;
mod request;
mod stream;
pub mod tls;

pub use buffered_stream::{BufferedStream, WriteProgress};
pub use connector::{Address, ConnectTarget};
pub use deadline_timer::DeadlineTimer;
pub use descriptors::DescriptorBudget;
pub use dns::{connect_any, lookup_host, resolve_endpoints, resolve_reachable};
pub use error::{BoxError, Error};
pub use guarded_bytes::attach_guard;
pub use http1::{
    EncodedHeaders, InvalidRequest, RawTarget, ReceivedRequest, RequestReader, ResponseOptions,
    ResponseWriter, SyntaxError, recycle_headers, send_interim_response, take_recycled_headers,
};
pub use http2::{
    DATA_FRAME_BUDGET, Http2Io, Http2Receiver, UploadHandle, prepare_http2_headers, send_http2_body,
};
pub use incoming_body::{IncomingBody, Upgraded};
pub use metered_buffer::{ReadReservation, ReserveRead};
pub use pool::Pool;
pub use read_buffer::MAX_READ_BYTES;
pub use relay::Relay;
pub use request::{HeaderFilter, InterimSink, Protocol, RequestBody, RequestHead};
pub use stream::{Socket, Stream};

/// The maximum size of a request or response head, in bytes.
pub const MAX_HEAD_BYTES: usize = 64 * 1024;

/// Bounds the 1xx responses from an endpoint that never sends a final response.
const MAX_INTERIM_RESPONSES: u8 = 32;
