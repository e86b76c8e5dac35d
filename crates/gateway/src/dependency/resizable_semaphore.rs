//! The connection limit of a TCP proxy.

use parking_lot::Mutex;
use tokio::sync::Semaphore;

/// A FIFO semaphore whose capacity can change while permits are held.
pub(super) struct ResizableSemaphore {
    available: Semaphore,
    counts: Mutex<PermitCounts>,
}

#[derive(Default)]
struct PermitCounts {
    capacity: usize,
    /// Held permits above a lowered `capacity`. They are discarded when released.
    excess: usize,
}

pub(super) struct ConnectionPermit<'a> {
    semaphore: &'a ResizableSemaphore,
}

impl ResizableSemaphore {
    /// The capacity is zero until it is set.
    pub(super) fn new() -> Self {
        Self { available: Semaphore::new(0), counts: Mutex::default() }
    }

    pub(super) fn set_capacity(&self, capacity: usize) {
        let mut counts = self.counts.lock();
        let existing_count = counts.capacity + counts.excess;
        let surplus_count = existing_count.saturating_sub(capacity);
        self.available.add_permits(capacity.saturating_sub(existing_count));
        let excess = surplus_count - self.available.forget_permits(surplus_count);
        *counts = PermitCounts { capacity, excess };
    }

    pub(super) async fn acquire(&self) -> Option<ConnectionPermit<'_>> {
        self.available.acquire().await.ok()?.forget();
        Some(ConnectionPermit { semaphore: self })
    }

    pub(super) fn count_held_permits(&self) -> usize {
        let counts = self.counts.lock();
        (counts.capacity + counts.excess).saturating_sub(self.available.available_permits())
    }
}

impl Drop for ConnectionPermit<'_> {
    fn drop(&mut self) {
        let mut counts = self.semaphore.counts.lock();
        match counts.excess {
            0 => self.semaphore.available.add_permits(1),
            _ => counts.excess -= 1,
        }
    }
}
