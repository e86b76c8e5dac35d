//! The state of one worker thread.

use crate::state::shared_state::LifecyclePhase;
use crate::state::shared_state::SharedState;
use crate::state::worker_context::WorkerContext;
use crate::state::worker_context::WorkerContextCache;
use slab::Slab;
use std::cell::Cell;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;
use tokio::time::Instant;

pub(crate) const TICK_INTERVAL: Duration = Duration::from_millis(250);

/// A longer wait for the CPU is a delay that clients notice.
const MAX_SCHEDULING_DELAY: Duration = Duration::from_millis(100);
/// How long such a wait counts as a shortage.
const SHORTAGE_DURATION: Duration = Duration::from_secs(1);

pub(crate) struct Worker {
    pub index: usize,
    pub shared: Arc<SharedState>,
    pub context_cache: WorkerContextCache,
    /// The wakers of the open connections' tasks.
    pub connection_wakers: RefCell<Slab<Option<Waker>>>,
    pub tick_count: Cell<u32>,
    pub last_tick_at: Cell<Instant>,
    /// When a task of this thread last waited longer than `MAX_SCHEDULING_DELAY` to run.
    overloaded_at: Cell<Option<Instant>>,
}

impl Worker {
    pub(crate) fn new(index: usize, shared: Arc<SharedState>) -> Rc<Self> {
        Rc::new(Self {
            index,
            context_cache: WorkerContextCache::new(shared.clone()),
            shared,
            connection_wakers: RefCell::default(),
            tick_count: Cell::new(0),
            last_tick_at: Instant::now().into(),
            overloaded_at: Cell::new(None),
        })
    }

    /// Approximates the current time, up to `TICK_INTERVAL` ahead, without a clock read.
    pub(crate) fn get_next_tick_time(&self) -> Instant {
        self.last_tick_at.get() + TICK_INTERVAL
    }

    /// Called by a task that was due at `due_at`, and was queued behind all ready tasks.
    pub(crate) fn record_scheduling_delay(&self, due_at: Instant) {
        let now = Instant::now();
        if now - due_at > MAX_SCHEDULING_DELAY {
            self.overloaded_at.set(Some(now));
        }
    }

    pub(crate) fn is_short_of_cpu(&self) -> bool {
        self.overloaded_at.get().is_some_and(|time| time.elapsed() < SHORTAGE_DURATION)
    }

    pub(crate) fn get_context(&self) -> Rc<WorkerContext> {
        self.context_cache.get_context()
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.shared.has_reached_phase(LifecyclePhase::Draining)
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.shared.has_reached_phase(LifecyclePhase::Closing)
    }
}
