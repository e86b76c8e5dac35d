#![doc = include_str!("../README.md")]
#![warn(missing_docs, missing_debug_implementations)]

mod breaker;
mod cache;
mod call;
#[cfg(feature = "redis")]
mod distributed;
mod error;
mod guard;
mod interval;
pub mod layer;
mod rate_limit;
mod success_batches;

pub use seawall_policy::admission::Priority;
pub use seawall_policy::rate_limit::Quota;
pub use seawall_policy::refusal::Refusal;

pub use self::breaker::{Breaker, Pass};
pub use self::cache::{Cache, CacheBuilder};
pub use self::call::Call;
#[cfg(feature = "redis")]
pub use self::distributed::{Lease, Lost, Redis, RedisBuilder, SetupError, Switches};
pub use self::error::{Error, Refused};
pub use self::guard::{Guard, GuardBuilder, protect};
pub use self::rate_limit::RateLimit;
