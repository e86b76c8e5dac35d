//! Waiting for the L2 fetch lock: a process polls L2 while another one fetches the value.

use std::ops::ControlFlow;
use std::time::Duration;

use seawall_policy::Time;

use super::{CacheLock, LockState};

/// The interval between L2 lookups while another process holds the lock.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The bounded wait of one cache fill for another process's fetch.
pub struct LockWait {
    deadline: Time,
}

/// The result of a [`LockWait`].
pub enum LockWaitResult<T> {
    /// L2 has an entry that the caller can use.
    Hit(T),
    /// The caller must fetch the value. Without a lock, it does not write the value to L2.
    Miss(Option<CacheLock>),
}

impl LockWait {
    /// Creates a wait that ends at `deadline`.
    pub fn new(deadline: Time) -> Self {
        Self { deadline }
    }

    /// Evaluates a lookup that completed at `now`. Returns the result, or sleeps for one poll
    /// interval and returns `Continue`, after which the caller repeats the lookup.
    ///
    /// An acquired lock takes precedence over `usable_entry`, because it means that a refresh is
    /// due. `should_wait` is `false` if a later lookup cannot yield a usable entry either.
    pub async fn resolve_lookup<T>(
        &self,
        now: Time,
        lock_state: LockState,
        usable_entry: Option<T>,
        should_wait: bool,
    ) -> ControlFlow<LockWaitResult<T>> {
        if let LockState::Acquired(lock) = lock_state {
            return ControlFlow::Break(LockWaitResult::Miss(Some(lock)));
        }
        if let Some(entry) = usable_entry {
            return ControlFlow::Break(LockWaitResult::Hit(entry));
        }
        if !should_wait || now >= self.deadline {
            return ControlFlow::Break(LockWaitResult::Miss(None));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        ControlFlow::Continue(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn polling_ends_at_a_usable_entry_or_the_deadline() {
        let started_at = Time::default();
        let deadline = started_at + Duration::from_secs(5);
        let wait = LockWait::new(deadline);
        let resolve = |now, entry: Option<u8>, should_wait| {
            wait.resolve_lookup(now, LockState::HeldByOther, entry, should_wait)
        };
        assert!(resolve(started_at, None, true).await.is_continue());
        let hit = resolve(deadline, Some(7), true).await;
        assert!(matches!(hit, ControlFlow::Break(LockWaitResult::Hit(7))));
        for miss in [resolve(deadline, None, true).await, resolve(started_at, None, false).await] {
            assert!(matches!(miss, ControlFlow::Break(LockWaitResult::Miss(None))));
        }
    }
}
