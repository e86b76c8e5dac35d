//! HTTP/1: the exchange with an endpoint, and the server side of a client connection. Both use one
//! codec.
//!
//! Framing is strict: an ambiguous message is an error, and its connection is never reused.

mod connection;
mod encoded_headers;
mod exchange;
mod framing;
mod head;
mod request_head;
mod request_reader;
mod request_writer;
mod response_head;
mod response_writer;

pub(crate) use connection::Http1Connection;
pub use encoded_headers::EncodedHeaders;
pub(crate) use exchange::{BodyReader, Exchange};
pub use head::{SyntaxError, recycle_headers, take_recycled_headers};
pub use request_head::{InvalidRequest, RawTarget};
pub(crate) use request_reader::BodyHandle;
pub use request_reader::{ReceivedRequest, RequestReader};
pub use response_writer::{ResponseOptions, ResponseWriter, send_interim_response};
