//! The memory limits on the copy of a response body that a cache fill stores.

use crate::buffer::{BLOCK_BYTES, MemoryClass, MemoryReservation};
use crate::cache::state::Reservation;
use crate::proxy::RequestContext;
use crate::proxy::body_copy::CopyBudget;

pub(super) struct FillBudget {
    max_bytes: usize,
    fill: Reservation,
    memory: MemoryReservation,
    retention: Reservation,
}

impl FillBudget {
    pub(super) fn new(context: &RequestContext) -> Self {
        let cache_config = &context.worker_context.runtime_config.config.cache;
        let stores = &context.worker_context.stores;
        Self {
            max_bytes: cache_config.max_body.to_bytes(),
            fill: stores.cache.reserve_fill(cache_config.memory.to_bytes()),
            memory: stores.buffers.create_reservation(MemoryClass::Required),
            retention: stores.cache.reserve_retention(cache_config.memory.to_bytes()),
        }
    }
}

impl CopyBudget for FillBudget {
    fn try_reserve(&mut self, bytes: usize) -> bool {
        // Slow clients must not prevent small responses from being cached.
        let is_small = bytes <= BLOCK_BYTES;
        bytes <= self.max_bytes
            && self.fill.try_grow_to(bytes)
            && (is_small || self.memory.try_grow_to(bytes) && self.retention.try_grow_to(bytes))
    }

    fn into_guard(self) -> impl Send + 'static {
        self.retention
    }
}
