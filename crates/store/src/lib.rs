//! State that is shared between threads or gateways, or that must survive a restart.
//!
//! Without the `redis` feature, the crate contains only the in-memory types.

#![warn(missing_docs)]

pub mod admission;
pub mod cache;
pub mod clock;
#[cfg(feature = "redis")]
pub mod dedupe;
#[cfg(feature = "redis")]
pub mod lease;
#[cfg(feature = "redis")]
pub mod membership;
#[cfg(feature = "redis")]
pub mod overrides;
pub mod rate_limit;
#[cfg(feature = "redis")]
pub mod redis;
#[cfg(feature = "redis")]
pub mod replicated_map;
pub mod request_class;
#[cfg(feature = "redis")]
pub mod shared_value;
#[cfg(feature = "redis")]
pub mod spool;
#[cfg(feature = "redis")]
pub mod waiting_room;

#[cfg(feature = "redis")]
mod embedded;
mod hashing;
#[cfg(feature = "redis")]
mod runtime_thread;

#[cfg(feature = "redis")]
pub use embedded::{EmbeddedStore, EmbeddedStoreError};
