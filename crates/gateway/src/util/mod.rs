//! The lowest layer: the clock, logging, and small functions that import no other gateway module.

pub(crate) mod blocking;
pub(crate) mod clock;
pub(crate) mod dns;
pub(crate) mod events;
pub(crate) mod future;
pub(crate) mod http_client;
pub(crate) mod log;
pub(crate) mod proxy_headers;
pub(crate) mod request_head;
pub(crate) mod request_key;
pub(crate) mod system;
pub(crate) mod template;
