//! Rate limits, for one process or for several gateways that share a store.
//!
//! A [`Quota`] is the limit of a key, and a [`UsageCounter`] is its usage. A [`KeyState`] holds
//! both, with the tokens leased from the shared store. A [`KeyTable`] bounds the number of keys.

mod gcra;
pub mod headers;
mod heavy_hitters;
mod key_state;
mod key_table;
mod quota;
mod quota_partition;
mod usage_counter;

pub use gcra::{Gcra, GcraKeyState, WaitNanos};
pub use heavy_hitters::HeavyHitters;
pub use key_state::{KeyState, TokenRequest, TokenResponse};
pub use key_table::{KeyTable, RetentionPriority};
pub use quota::{Algorithm, Quota};
pub use quota_partition::QuotaPartition;
pub use usage_counter::{QuotaStatus, RateDecision, UsageCounter};
