//! Buffers for request and response bodies, under one budget for the whole process.

mod block_file;
mod budget;
mod queue;

pub(crate) use budget::{BufferBudget, MemoryClass, MemoryReservation};
pub(crate) use queue::{ByteQueue, PushError};

/// The unit in which a queue takes memory or disk space.
pub(crate) const BLOCK_BYTES: usize = 64 * 1024;
