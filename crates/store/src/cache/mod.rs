//! Building blocks of a two-level cache, generic over the value type.

mod l1;
#[cfg(feature = "redis")]
mod l2;
#[cfg(feature = "redis")]
mod lock_wait;
mod purge_index;
mod single_flight;

pub use l1::{CacheUsage, MemoryCache};
#[cfg(feature = "redis")]
pub use l2::{CacheLock, L2Lookup, L2Value, L2Write, LockState, RedisCache};
#[cfg(feature = "redis")]
pub use lock_wait::{LockWait, LockWaitResult};
pub use purge_index::{PurgeBucket, PurgeIndex};
pub use single_flight::{FlightGuard, FlightRole, MAX_FILL_WAIT, SingleFlight};
