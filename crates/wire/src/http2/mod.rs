//! HTTP/2 on h2: the pool of connections to an endpoint, and the parts that a server also uses.

mod body;
mod connection;
mod pool;
mod receiver;
mod sender;

pub(crate) use body::Http2Body;
pub use body::UploadHandle;
pub(crate) use pool::Http2Pool;
pub use receiver::{DATA_FRAME_BUDGET, Http2Io, Http2Receiver};
pub use sender::{prepare_http2_headers, send_http2_body};
