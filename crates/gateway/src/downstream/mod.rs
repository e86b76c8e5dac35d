//! The state of a client connection, which both the server and the request stages use.

pub(crate) mod access_log_record;
pub(crate) mod connection_auth;
pub(crate) mod connection_state;
pub(crate) mod interim;
pub(crate) mod peer;
pub(crate) mod queued_chunk;
mod server_span;
pub(crate) mod tunnel;
