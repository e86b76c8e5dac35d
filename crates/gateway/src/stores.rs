//! The stores that a gateway opens at startup and uses until it exits.

use std::sync::Arc;

use seawall_store::dedupe::IdempotencyStore;
use seawall_store::redis::Redis;
use seawall_store::spool::Spool;
use seawall_store::waiting_room::TicketSigner;
use tokio_util::task::TaskTracker;

use crate::buffer::BufferBudget;
use crate::cache::state::CacheState;
use crate::spans::SpanQueue;
use crate::util::log::LogThrottle;

pub(crate) struct Stores {
    pub redis: Option<Redis>,
    /// The fleet's Redis client and the L2 cache's.
    pub redis_clients: Vec<Redis>,
    pub ticket_signer: TicketSigner,
    pub dedupe: IdempotencyStore,
    pub cache: CacheState,
    pub buffers: Arc<BufferBudget>,
    pub spool: Spool,
    pub spans: SpanQueue,
    /// Work that outlives its client. A drain waits until none is left.
    pub subrequest_tracker: TaskTracker,
    pub warning_throttle: LogThrottle,
}
