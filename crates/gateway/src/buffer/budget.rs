//! Accounts for the memory and the disk space of all buffered bodies.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use seawall_wire::ReadReservation;

use super::block_file::{Block, BlockFile};
use super::{BLOCK_BYTES, PushError};
use crate::util::log::LogThrottle;

/// One client's queues may take one part in this many of what all queues may take.
const CLIENT_SHARE_DIVISOR: usize = 4;

/// How much of the memory limit a use may reach.
#[derive(Clone, Copy)]
pub(crate) enum MemoryClass {
    /// Half of it. The use has an alternative, such as the disk or an uncompressed response.
    Optional,
    /// Three quarters of it, so that full queues do not slow down large transfers.
    LargeRead,
    /// All of it, so that slow clients cannot prevent cache fills and keyed writes.
    Required,
}

#[derive(Default)]
pub(crate) struct BufferBudget {
    max_memory_bytes: AtomicUsize,
    max_disk_bytes: AtomicUsize,
    memory_bytes: AtomicUsize,
    queue_state: Mutex<QueueState>,
    pub(super) warnings: LogThrottle,
}

#[derive(Default)]
struct QueueState {
    /// Only the clients that hold something.
    by_client: HashMap<IpAddr, ClientUsage>,
    block_file: BlockFile,
    /// The sum of [`ClientUsage::waiting_bytes`].
    waiting_bytes: u64,
}

#[derive(Default, PartialEq)]
struct ClientUsage {
    memory_bytes: usize,
    disk_bytes: usize,
    /// The length of the queues that free nothing until they get more space.
    waiting_bytes: u64,
    has_overflow_permit: bool,
}

impl QueueState {
    fn update_client<T>(
        &mut self,
        client: IpAddr,
        update: impl FnOnce(&mut ClientUsage) -> T,
    ) -> T {
        let usage = self.by_client.entry(client).or_default();
        let result = update(usage);
        if *usage == ClientUsage::default() {
            self.by_client.remove(&client);
        }
        result
    }

    fn replace_waiting_bytes(&mut self, client: IpAddr, previous: u64, current: u64) {
        self.waiting_bytes = self.waiting_bytes - previous + current;
        self.update_client(client, |usage| {
            usage.waiting_bytes = usage.waiting_bytes - previous + current;
        });
    }
}

impl BufferBudget {
    pub(crate) fn set_limits(&self, max_memory_bytes: usize, max_disk_bytes: usize) {
        self.max_memory_bytes.store(max_memory_bytes, Relaxed);
        self.max_disk_bytes.store(max_disk_bytes, Relaxed);
    }

    pub(crate) fn get_memory_bytes(&self) -> usize {
        self.memory_bytes.load(Relaxed)
    }

    pub(crate) fn get_disk_bytes(&self) -> usize {
        self.queue_state.lock().block_file.count_used_bytes()
    }

    /// Gives the disk space back if it has not been needed since the previous call.
    pub(crate) fn release_unused_file(&self) {
        let file = self.queue_state.lock().block_file.take_unused_file();
        if let Some(file) = file {
            tokio::task::spawn_blocking(move || drop(file));
        }
    }

    /// Returns a reservation of no bytes.
    pub(crate) fn create_reservation(self: &Arc<Self>, class: MemoryClass) -> MemoryReservation {
        MemoryReservation { budget: self.clone(), class, bytes: 0 }
    }

    /// Reserves `bytes` for one read of a response body.
    pub(crate) fn try_reserve_read(self: &Arc<Self>, bytes: usize) -> Option<ReadReservation> {
        let mut reservation = self.create_reservation(MemoryClass::LargeRead);
        reservation.try_grow_to(bytes).then(|| Arc::new(reservation) as ReadReservation)
    }

    fn get_memory_limit(&self, class: MemoryClass) -> usize {
        match class {
            MemoryClass::Optional => self.max_memory_bytes.load(Relaxed) / 2,
            MemoryClass::LargeRead => self.max_memory_bytes.load(Relaxed) / 4 * 3,
            MemoryClass::Required => self.max_memory_bytes.load(Relaxed),
        }
    }

    fn try_take_memory(&self, bytes: usize, class: MemoryClass) -> bool {
        let limit = self.get_memory_limit(class);
        let add = |used: usize| used.checked_add(bytes).filter(|&total| total <= limit);
        self.memory_bytes.try_update(Relaxed, Relaxed, add).is_ok()
    }

    pub(super) fn try_take_client_memory(&self, client: IpAddr, bytes: usize) -> bool {
        let max_bytes = self.get_memory_limit(MemoryClass::Optional) / CLIENT_SHARE_DIVISOR;
        self.queue_state.lock().update_client(client, |usage| {
            let is_granted = usage.memory_bytes + bytes <= max_bytes
                && self.try_take_memory(bytes, MemoryClass::Optional);
            usage.memory_bytes += if is_granted { bytes } else { 0 };
            is_granted
        })
    }

    pub(super) fn release_client_memory(&self, client: IpAddr, bytes: usize) {
        self.memory_bytes.fetch_sub(bytes, Relaxed);
        self.queue_state.lock().update_client(client, |usage| usage.memory_bytes -= bytes);
    }

    pub(super) fn allocate_block(&self, client: IpAddr) -> Result<Block, PushError> {
        let max_bytes = self.max_disk_bytes.load(Relaxed);
        let state = &mut *self.queue_state.lock();
        let client_bytes = state.by_client.get(&client).map_or(0, |usage| usage.disk_bytes);
        if state.block_file.count_used_bytes() + BLOCK_BYTES > max_bytes
            || client_bytes + BLOCK_BYTES > max_bytes / CLIENT_SHARE_DIVISOR
        {
            return Err(PushError::OverBudget);
        }
        let block = state.block_file.allocate_block()?;
        state.update_client(client, |usage| usage.disk_bytes += BLOCK_BYTES);
        Ok(block)
    }

    pub(super) fn free_block(&self, client: IpAddr, block: &Block) {
        let mut state = self.queue_state.lock();
        state.block_file.free_block(block);
        state.update_client(client, |usage| usage.disk_bytes -= BLOCK_BYTES);
    }

    /// The memory and disk space that the limits of the process and of `client` leave.
    pub(super) fn count_available_bytes(&self, client: IpAddr) -> usize {
        let count_available = |limit: usize, used: usize, used_by_client: usize| {
            let client_limit = limit / CLIENT_SHARE_DIVISOR;
            limit.saturating_sub(used).min(client_limit.saturating_sub(used_by_client))
        };
        let max_memory_bytes = self.get_memory_limit(MemoryClass::Optional);
        let max_disk_bytes = self.max_disk_bytes.load(Relaxed);
        let state = self.queue_state.lock();
        let no_usage = ClientUsage::default();
        let usage = state.by_client.get(&client).unwrap_or(&no_usage);
        count_available(max_memory_bytes, self.get_memory_bytes(), usage.memory_bytes)
            + count_available(max_disk_bytes, state.block_file.count_used_bytes(), usage.disk_bytes)
    }

    /// The most that one client's queues can hold, in memory and, if `has_disk`, on disk.
    pub(super) fn get_client_capacity(&self, has_disk: bool) -> u64 {
        let memory_bytes = self.get_memory_limit(MemoryClass::Optional) / CLIENT_SHARE_DIVISOR;
        let block_count = self.max_disk_bytes.load(Relaxed) / CLIENT_SHARE_DIVISOR / BLOCK_BYTES;
        (memory_bytes + if has_disk { block_count * BLOCK_BYTES } else { 0 }) as u64
    }

    /// Changes the length with which one queue of `client` is counted as waiting.
    pub(super) fn replace_waiting_bytes(&self, client: IpAddr, previous: u64, current: u64) {
        self.queue_state.lock().replace_waiting_bytes(client, previous, current);
    }

    /// Deadlock detection for a queue of `client` that waits with `held_bytes`. If it must be
    /// dropped, returns `true` and stops counting it, so that no other is dropped needlessly.
    ///
    /// Waiting queues block each other once they hold half of a client's or of the process's
    /// capacity. One that has the majority of those bytes is kept, so the last one always is.
    pub(super) fn select_deadlock_victim(
        &self,
        client: IpAddr,
        held_bytes: u64,
        has_disk: bool,
    ) -> bool {
        let client_capacity = self.get_client_capacity(has_disk);
        let state = &mut *self.queue_state.lock();
        let client_bytes = state.by_client.get(&client).map_or(0, |usage| usage.waiting_bytes);
        let blocks_others = |waiting_bytes: u64, capacity: u64| {
            waiting_bytes >= capacity / 2 && (1..=waiting_bytes / 2).contains(&held_bytes)
        };
        let is_victim = blocks_others(client_bytes, client_capacity)
            || blocks_others(state.waiting_bytes, client_capacity * CLIENT_SHARE_DIVISOR as u64);
        if is_victim {
            state.replace_waiting_bytes(client, held_bytes, 0);
        }
        is_victim
    }

    /// Returns the previous state.
    pub(super) fn replace_overflow_permit(&self, client: IpAddr, is_held: bool) -> bool {
        let mut state = self.queue_state.lock();
        state.update_client(client, |usage| {
            std::mem::replace(&mut usage.has_overflow_permit, is_held)
        })
    }
}

/// Memory that its owner has allocated outside a queue. `Drop` releases it.
pub(crate) struct MemoryReservation {
    budget: Arc<BufferBudget>,
    class: MemoryClass,
    bytes: usize,
}

impl MemoryReservation {
    /// Changes nothing if it fails.
    pub(crate) fn try_grow_to(&mut self, bytes: usize) -> bool {
        let is_granted =
            bytes <= self.bytes || self.budget.try_take_memory(bytes - self.bytes, self.class);
        if is_granted {
            self.bytes = self.bytes.max(bytes);
        }
        is_granted
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.budget.memory_bytes.fetch_sub(self.bytes, Relaxed);
    }
}
