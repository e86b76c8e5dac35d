//! Lock-free counts of the successes that a circuit breaker has not recorded yet.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use seawall_policy::request_class::RequestClass;

const SLOT_COUNT: usize = 64;
/// A class's successes are recorded in batches of this size, or before any failure.
const BATCH_SIZE: u32 = 32;

/// A direct-mapped table of success counts by request class.
///
/// Slots are reassigned and drained only under the breaker's lock. An increment that races with a
/// reassignment is credited to the slot's new class, which cannot open a circuit.
#[derive(Debug)]
pub(crate) struct SuccessBatches([Slot; SLOT_COUNT]);

#[derive(Debug, Default)]
struct Slot {
    class_hash: AtomicU64,
    success_count: AtomicU32,
}

impl SuccessBatches {
    pub(crate) fn new() -> Self {
        Self(std::array::from_fn(|_| Slot::default()))
    }

    /// Counts one success. Returns false, without counting it, if the batch is full or the slot
    /// belongs to another class.
    #[inline]
    pub(crate) fn try_add(&self, class: RequestClass) -> bool {
        let slot = self.get_slot(class);
        let has_capacity = slot.class_hash.load(Relaxed) == class.as_hash()
            && slot.success_count.load(Relaxed) < BATCH_SIZE;
        if has_capacity {
            slot.success_count.fetch_add(1, Relaxed);
        }
        has_capacity
    }

    /// Assigns its slot to `class`, and returns the slot's previous batch.
    pub(crate) fn assign_slot(&self, class: RequestClass) -> Option<(RequestClass, u32)> {
        let slot = self.get_slot(class);
        let batch = slot.take_batch();
        slot.class_hash.store(class.as_hash(), Relaxed);
        batch
    }

    /// Removes and returns every non-empty batch.
    pub(crate) fn drain_batches(&self) -> impl Iterator<Item = (RequestClass, u32)> {
        self.0.iter().filter_map(Slot::take_batch)
    }

    #[inline]
    fn get_slot(&self, class: RequestClass) -> &Slot {
        &self.0[class.as_hash() as usize % SLOT_COUNT]
    }
}

impl Slot {
    fn take_batch(&self) -> Option<(RequestClass, u32)> {
        (self.success_count.load(Relaxed) > 0).then(|| {
            (
                RequestClass::from_hash(self.class_hash.load(Relaxed)),
                self.success_count.swap(0, Relaxed),
            )
        })
    }
}
