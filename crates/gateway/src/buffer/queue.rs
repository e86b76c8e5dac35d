//! A FIFO queue of one body's bytes: in memory first, and then on disk.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::block_file::Block;
use super::{BLOCK_BYTES, BufferBudget};

/// Memory segments start at this size, and grow with the queue up to a block.
const MIN_SEGMENT_BYTES: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub(crate) enum PushError {
    #[error("the buffer budget of the process or of the client is exhausted")]
    OverBudget,
    #[error(transparent)]
    Disk(#[from] io::Error),
}

impl PushError {
    fn is_disk_usable(&self) -> bool {
        matches!(self, Self::OverBudget)
    }
}

enum Segment {
    /// It is still being filled, up to its capacity.
    Open(Vec<u8>),
    Sealed {
        data: Bytes,
        capacity: usize,
    },
    Disk {
        block: Block,
        length: usize,
    },
}

/// Invariant: the capacity of each segment is charged to `client` until it is removed.
pub(crate) struct ByteQueue {
    budget: Arc<BufferBudget>,
    client: IpAddr,
    segments: VecDeque<Segment>,
    length: u64,
    /// The length with which the budget counts it as waiting for space.
    waiting_bytes: u64,
    has_overflow_permit: bool,
}

impl ByteQueue {
    pub(crate) fn new(budget: Arc<BufferBudget>, client: IpAddr) -> Self {
        Self {
            budget,
            client,
            segments: VecDeque::new(),
            length: 0,
            waiting_bytes: 0,
            has_overflow_permit: false,
        }
    }

    pub(crate) fn get_length(&self) -> u64 {
        self.length
    }

    pub(crate) fn count_segments(&self) -> usize {
        self.segments.len()
    }

    /// Whether the limits leave `bytes` for it now. It reserves nothing.
    pub(crate) fn has_space(&self, bytes: usize) -> bool {
        self.budget.count_available_bytes(self.client) >= bytes
    }

    /// Moves the bytes of `data` into the queue. After an error, `data` holds the rest.
    pub(crate) fn push_back(&mut self, data: &mut Bytes) -> Result<(), PushError> {
        self.push_all(data).inspect_err(|error| {
            if let PushError::Disk(cause) = error {
                let directory = std::env::temp_dir();
                self.budget.warnings.warn(format_args!(
                    "cannot buffer in {}, so only memory is used: {cause}",
                    directory.display()
                ));
            }
        })
    }

    fn push_all(&mut self, data: &mut Bytes) -> Result<(), PushError> {
        while !data.is_empty() {
            let count = match self.segments.back_mut() {
                Some(Segment::Open(buffer)) if buffer.len() < buffer.capacity() => {
                    let count = data.len().min(buffer.capacity() - buffer.len());
                    buffer.extend_from_slice(&data[..count]);
                    count
                }
                Some(Segment::Disk { block, length }) if *length < BLOCK_BYTES => {
                    let count = data.len().min(BLOCK_BYTES - *length);
                    let offset = block.offset + *length as u64;
                    if let Err(error) = block.file.write_all_at(&data[..count], offset) {
                        self.try_add_memory_segment(data.len()).then_some(()).ok_or(error)?;
                        continue;
                    }
                    *length += count;
                    count
                }
                _ => self.add_segment(data.len()).map(|()| 0)?,
            };
            data.advance(count);
            self.length += count as u64;
        }
        Ok(())
    }

    fn add_segment(&mut self, min_bytes: usize) -> Result<(), PushError> {
        if !self.try_add_memory_segment(min_bytes) {
            let block = self.budget.allocate_block(self.client)?;
            self.segments.push_back(Segment::Disk { block, length: 0 });
        }
        Ok(())
    }

    fn try_add_memory_segment(&mut self, min_bytes: usize) -> bool {
        let capacity = self.compute_segment_capacity(min_bytes);
        let is_granted = self.budget.try_take_client_memory(self.client, capacity);
        if is_granted {
            self.segments.push_back(Segment::Open(Vec::with_capacity(capacity)));
        }
        is_granted
    }

    fn compute_segment_capacity(&self, min_bytes: usize) -> usize {
        self.length.max(min_bytes as u64).clamp(MIN_SEGMENT_BYTES as u64, BLOCK_BYTES as u64)
            as usize
    }

    /// Whether the push that left `rest_bytes` with `error` would also fail if no other queue
    /// existed.
    pub(crate) fn exceeds_client_capacity(&self, rest_bytes: usize, error: &PushError) -> bool {
        let required_bytes = rest_bytes.max(self.compute_segment_capacity(rest_bytes));
        self.length + required_bytes as u64
            > self.budget.get_client_capacity(error.is_disk_usable())
    }

    /// Sets whether its owner waits for space, and frees nothing until it gets some.
    pub(crate) fn set_waiting(&mut self, is_waiting: bool) {
        let current = if is_waiting { self.length } else { 0 };
        let previous = std::mem::replace(&mut self.waiting_bytes, current);
        if previous != current {
            self.budget.replace_waiting_bytes(self.client, previous, current);
        }
    }

    /// Whether this waiting queue must be dropped, so that other waiting ones can finish. `error`
    /// is that of its last push.
    pub(crate) fn check_deadlock(&mut self, error: &PushError) -> bool {
        let has_disk = error.is_disk_usable();
        let is_victim =
            self.budget.select_deadlock_victim(self.client, self.waiting_bytes, has_disk);
        if is_victim {
            self.waiting_bytes = 0;
        }
        is_victim
    }

    /// Returns the data of the segment at `index`, which stays in the queue.
    pub(crate) fn read_segment(&mut self, index: usize) -> io::Result<Option<Bytes>> {
        let Some(segment) = self.segments.get_mut(index) else { return Ok(None) };
        Ok(Some(match segment {
            Segment::Open(buffer) => {
                let capacity = buffer.capacity();
                let data = Bytes::from(std::mem::take(buffer));
                *segment = Segment::Sealed { data: data.clone(), capacity };
                data
            }
            Segment::Sealed { data, .. } => data.clone(),
            Segment::Disk { block, length } => {
                let mut data = vec![0; *length];
                block.file.read_exact_at(&mut data, block.offset)?;
                data.into()
            }
        }))
    }

    /// Removes the first segment, and returns its data.
    pub(crate) fn pop_front(&mut self) -> io::Result<Option<Bytes>> {
        let data = self.read_segment(0)?;
        self.length -= data.as_ref().map_or(0, Bytes::len) as u64;
        if let Some(segment) = self.segments.pop_front() {
            self.release_segment(&segment);
        }
        Ok(data)
    }

    /// Takes the client's one permit to stream a body that the budget has no space for. It is held
    /// until the queue is dropped.
    pub(crate) fn try_acquire_overflow_permit(&mut self) -> bool {
        self.has_overflow_permit |= !self.budget.replace_overflow_permit(self.client, true);
        self.has_overflow_permit
    }

    fn release_segment(&self, segment: &Segment) {
        match segment {
            Segment::Open(buffer) => {
                self.budget.release_client_memory(self.client, buffer.capacity())
            }
            Segment::Sealed { capacity, .. } => {
                self.budget.release_client_memory(self.client, *capacity)
            }
            Segment::Disk { block, .. } => self.budget.free_block(self.client, block),
        }
    }
}

impl Drop for ByteQueue {
    fn drop(&mut self) {
        self.set_waiting(false);
        self.segments.iter().for_each(|segment| self.release_segment(segment));
        if self.has_overflow_permit {
            self.budget.replace_overflow_permit(self.client, false);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAX_MEMORY_BYTES: usize = 1 << 20;
    const MAX_DISK_BYTES: usize = 2 << 20;

    #[test]
    fn a_deadlock_drops_the_smaller_queue_within_a_client_and_between_clients() {
        // One client's capacity is 640 KiB, and that of the process is four times as much.
        let one_client = [(1, 384, false), (1, 256, true)];
        let five_clients =
            [(1, 512, true), (2, 512, true), (3, 512, true), (4, 512, false), (5, 512, false)];
        let no_deadlock = [(1, 128, false), (1, 128, false), (2, 640, false)];
        for waiters in [&one_client[..], &five_clients, &no_deadlock] {
            let budget = Arc::new(BufferBudget::default());
            budget.set_limits(MAX_MEMORY_BYTES, MAX_DISK_BYTES);
            let create_waiter = |&(client, kibibytes, is_victim): &(u8, usize, bool)| {
                let mut queue = ByteQueue::new(budget.clone(), [10, 0, 0, client].into());
                queue.push_back(&mut vec![0; kibibytes << 10].into()).unwrap();
                queue.set_waiting(true);
                (queue, is_victim)
            };
            let mut queues: Vec<_> = waiters.iter().map(create_waiter).collect();
            for (queue, is_victim) in &mut queues {
                assert_eq!(queue.check_deadlock(&PushError::OverBudget), *is_victim, "{waiters:?}");
            }
        }
    }

    #[test]
    fn queues_keep_their_order_and_stay_within_the_budget() {
        for seed in 0..20 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let budget = Arc::new(BufferBudget::default());
            budget.set_limits(MAX_MEMORY_BYTES, MAX_DISK_BYTES);
            let create_queue =
                |index: u8| ByteQueue::new(budget.clone(), [10, 0, 0, index % 6].into());
            let mut queues: Vec<_> =
                (0..9).map(|index| (create_queue(index), Vec::new())).collect();
            let mut refusal_count = 0;
            for _ in 0..400 {
                let (queue, expected) = &mut queues[rng.usize(..9)];
                if rng.u8(..3) == 0 {
                    let actual = queue.pop_front().unwrap().unwrap_or_default();
                    assert!(
                        expected.starts_with(&actual) && actual.is_empty() == expected.is_empty()
                    );
                    expected.drain(..actual.len());
                } else {
                    let max_length = rng.choice([10, 5000, 200_000]).unwrap();
                    let mut input = vec![0; rng.usize(..max_length)];
                    rng.fill(&mut input);
                    let mut rest = Bytes::from(input.clone());
                    refusal_count += usize::from(queue.push_back(&mut rest).is_err());
                    expected.extend_from_slice(&input[..input.len() - rest.len()]);
                }
                assert_eq!(queue.get_length(), expected.len() as u64);
                assert!(expected.len() <= (MAX_MEMORY_BYTES / 2 + MAX_DISK_BYTES) / 4);
                assert!(budget.get_memory_bytes() <= MAX_MEMORY_BYTES / 2);
                assert!(budget.get_disk_bytes() <= MAX_DISK_BYTES);
            }
            assert!(refusal_count > 0);
            drop(queues);
            assert_eq!((budget.get_memory_bytes(), budget.get_disk_bytes()), (0, 0));
        }
    }
}
