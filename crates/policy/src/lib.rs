//! Seawall's decision logic, without I/O.
//!
//! No type here owns a clock, a lock, a task or a socket. Callers pass `now` and a random number
//! generator and act on the result, so the gateway and the simulations run the same code.

#![warn(missing_docs)]

pub mod admission;
pub mod alert;
pub mod balance;
pub mod breaker;
pub mod cache;
pub mod canary;
pub mod capacity_plan;
pub mod capacity_search;
pub mod content_coding;
pub mod delivery;
pub mod dependency;
pub mod diagnosis;
pub mod dns;
pub mod drill;
pub mod error_budget;
pub mod fallback;
pub mod hash;
pub mod http_semantics;
pub mod idempotency;
pub mod identity;
pub mod lease;
pub mod overrides;
pub mod percent;
pub mod pressure;
pub mod rate_limit;
pub mod read_your_writes;
pub mod refusal;
pub mod request_class;
pub mod response_progress;
pub mod retry;
pub mod slo;
pub mod tick;
pub mod usage;
pub mod utilization;
pub mod waiting_room;

mod event_queue;
mod failure_attribution;
mod failure_counts;
mod outcome;
mod time;

pub use outcome::Outcome;
pub use time::Time;
