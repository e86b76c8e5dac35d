//! Health status, error counters and state-change events of a Redis deployment.

use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use seawall_policy::idempotency::StorageSpace;

use super::CommandError;
use super::info::ReplicaState;
use super::topology::TopologySnapshot;

/// Capacity of the event queue. When it is full, the oldest event is dropped.
const MAX_EVENTS: usize = 64;

/// Health of a Redis deployment as of the last topology refresh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    /// Every primary passed the last check, and accepts writes.
    pub is_up: bool,
    /// Every primary responds, though one may reject writes.
    pub is_reachable: bool,
    /// A primary has neither an append-only file nor a replica, so its crash loses recent writes.
    pub is_volatile: bool,
    /// The sum over the primaries that have a `maxmemory`.
    pub memory: Option<StorageSpace>,
    /// Number of failed script invocations and health checks.
    pub error_count: u64,
    /// Number of rate limit decisions that fell back to local state.
    pub fallback_count: u64,
}

/// A state change to report to the operator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// Every primary responds and accepts writes.
    Up,
    /// A primary is unreachable or rejects writes.
    Down(CommandError),
    /// Redis is up but rejected a command, for example with `NOPERM` or `OOM`.
    CommandRejected(CommandError),
    /// Redis has this `maxmemory-policy`, which evicts keys when its memory is full.
    EvictionEnabled(String),
    /// Another process is now a primary, and may lack recent writes.
    PrimaryReplaced,
}

impl Event {
    /// Returns the event's stable name, as used in logs and in the API.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Up => "redis_up",
            Self::Down(_) => "redis_down",
            Self::CommandRejected(_) => "redis_refuses",
            Self::EvictionEnabled(_) => "redis_evicts",
            Self::PrimaryReplaced => "redis_replaced",
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Up => write!(f, "Redis is up"),
            Self::Down(error) => write!(f, "Redis is down: {error}"),
            Self::CommandRejected(error) => write!(f, "Redis rejects commands: {error}"),
            Self::EvictionEnabled(policy) => write!(
                f,
                "Redis has maxmemory-policy {policy}, which can evict claims and let a request \
                 run twice: set it to noeviction"
            ),
            Self::PrimaryReplaced => write!(
                f,
                "Redis has restarted or failed over: writes that it had not persisted or \
                 replicated are lost"
            ),
        }
    }
}

#[derive(Default)]
pub(crate) struct HealthTracker {
    error_count: AtomicU64,
    fallback_count: AtomicU64,
    state: Mutex<HealthState>,
}

#[derive(Default)]
struct HealthState {
    /// `None` before the first topology refresh.
    is_up: Option<bool>,
    is_reachable: bool,
    is_volatile: bool,
    memory: Option<StorageSpace>,
    /// The primaries' `run_id` values, from the last refresh in which all of them responded.
    run_ids: Vec<String>,
    eviction_policy: Option<String>,
    /// The error codes that have been reported since `is_up` last changed.
    reported_error_codes: Vec<String>,
    events: VecDeque<Event>,
}

impl HealthState {
    fn push_event(&mut self, event: Event) {
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }
}

impl HealthTracker {
    pub(crate) fn record_fallback(&self) {
        self.fallback_count.fetch_add(1, Relaxed);
    }

    pub(super) fn record_error(&self) {
        self.error_count.fetch_add(1, Relaxed);
    }

    /// Emits one event for each distinct `error_code`.
    pub(super) fn record_rejection(&self, error_code: &str, error: &CommandError) {
        let mut state = self.state.lock();
        let is_reported = state.reported_error_codes.iter().any(|code| code == error_code);
        if !is_reported && state.reported_error_codes.len() < MAX_EVENTS {
            state.reported_error_codes.push(error_code.into());
            state.push_event(Event::CommandRejected(error.clone()));
        }
    }

    /// Updates the status, and emits an event for each change since the previous snapshot.
    pub(super) fn apply_snapshot(&self, snapshot: &TopologySnapshot) {
        let primaries = &snapshot.primaries;
        let error = snapshot.reachability_error.as_ref().or(snapshot.write_error.as_ref());
        let is_up = error.is_none();
        let mut state = self.state.lock();
        if state.is_up != Some(is_up) {
            state.is_up = Some(is_up);
            state.reported_error_codes.clear();
            state.push_event(error.cloned().map_or(Event::Up, Event::Down));
        }
        if !is_up {
            self.record_error();
        }
        state.is_reachable = snapshot.reachability_error.is_none();
        if !state.is_reachable {
            return;
        }
        state.is_volatile = primaries
            .iter()
            .any(|primary| !primary.has_aof && primary.replica_state == ReplicaState::Absent);
        state.memory =
            primaries.iter().filter_map(|primary| primary.memory).reduce(|sum, memory| {
                StorageSpace { used: sum.used + memory.used, max: sum.max + memory.max }
            });
        let run_ids: Vec<_> = primaries.iter().map(|primary| primary.run_id.clone()).collect();
        if state.run_ids.iter().any(|run_id| !run_ids.contains(run_id)) {
            state.push_event(Event::PrimaryReplaced);
        }
        state.run_ids = run_ids;
        let eviction_policy = primaries.iter().find_map(|primary| primary.eviction_policy.clone());
        if eviction_policy != state.eviction_policy
            && let Some(policy) = &eviction_policy
        {
            state.push_event(Event::EvictionEnabled(policy.clone()));
        }
        state.eviction_policy = eviction_policy;
    }

    /// Accounts for `bytes` written since the last refresh. Otherwise a fast writer could exhaust
    /// the memory between two refreshes.
    pub(crate) fn add_used_memory(&self, bytes: u64) {
        if let Some(memory) = &mut self.state.lock().memory {
            memory.used += bytes;
        }
    }

    pub(crate) fn get_status(&self) -> Status {
        let state = self.state.lock();
        Status {
            is_up: state.is_up == Some(true),
            is_reachable: state.is_reachable,
            is_volatile: state.is_volatile,
            memory: state.memory,
            error_count: self.error_count.load(Relaxed),
            fallback_count: self.fallback_count.load(Relaxed),
        }
    }

    pub(super) fn drain_events(&self) -> Vec<Event> {
        self.state.lock().events.drain(..).collect()
    }
}
