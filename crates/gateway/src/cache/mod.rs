//! The HTTP cache's entries and shared state. The request stage that uses them is `proxy::cache`.

pub(crate) mod entry;
pub(crate) mod fill_result;
pub(crate) mod shared_body;
pub(crate) mod state;
pub(crate) mod status;
pub(crate) mod stored_response;
pub(crate) mod tags;
