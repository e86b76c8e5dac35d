//! What the workers and the control thread share, and each worker's view of it.

pub(crate) mod access_log;
pub(crate) mod overrides;
pub(crate) mod shared_state;
pub(crate) mod worker;
pub(crate) mod worker_context;
