//! The state that the workers and the control thread share.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use seawall_policy::usage::UsageHistory;
use seawall_policy::{Time, pressure};
use tokio::runtime::RuntimeMetrics;
use tokio::sync::{broadcast, mpsc, oneshot};

use crate::faults::ActiveFaults;
use crate::runtime_config::{Route, RuntimeConfig};
use crate::sockets::Listener;
use crate::sockets::{AcceptedSocket, ListenerKind};
use crate::state::access_log::AccessLog;
use crate::state::overrides::RuntimeOverrides;
use crate::stores::Stores;
use crate::util::clock;
use crate::util::log::LogSink;

/// A worker with no heartbeat for this long is considered stuck.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum LifecyclePhase {
    Serving,
    /// Requests are served, and each response asks the client to reconnect.
    Draining,
    /// Connections close as soon as they are idle.
    Closing,
}

/// The command channel is unbounded, but the connection limit bounds its length.
pub(crate) enum WorkerCommand {
    /// Replaces the worker's listeners, and acknowledges through the sender.
    Listen(Vec<Listener>, oneshot::Sender<()>),
    Serve(AcceptedSocket, ListenerKind),
    /// Wakes every connection, so that it checks the lifecycle phase.
    Wake,
    Stop,
}

/// The configuration that applies to a request that begins now.
#[derive(Clone)]
pub(crate) struct ConfigSnapshot {
    pub runtime_config: Arc<RuntimeConfig>,
    pub overrides: Arc<RuntimeOverrides>,
    pub faults: ActiveFaults,
    pub pressure: pressure::DegradationLevel,
    pub access_log: Option<AccessLog>,
    /// Also receives the access log lines, while an admin client is subscribed.
    pub tail: Option<broadcast::Sender<Bytes>>,
}

impl ConfigSnapshot {
    pub(crate) fn new(runtime_config: Arc<RuntimeConfig>, access_log: Option<AccessLog>) -> Self {
        Self {
            runtime_config,
            access_log,
            overrides: Arc::default(),
            faults: ActiveFaults::default(),
            pressure: Default::default(),
            tail: None,
        }
    }

    /// The fraction of callers for which `route` is disabled, from 0 to 1.
    pub(crate) fn get_degraded_ratio(&self, route: &Route) -> f64 {
        let pressure_ratio = route
            .as_proxy_action()
            .map_or(0.0, |proxy_action| self.pressure.get_degraded_ratio(proxy_action.priority));
        self.overrides
            .degraded_ratios
            .get(&*route.name)
            .map_or(pressure_ratio, |ratio| ratio.max(pressure_ratio))
    }
}

pub(crate) struct SharedState {
    snapshot: Mutex<ConfigSnapshot>,
    /// Incremented on each update, so that a worker detects one without taking the lock.
    generation: AtomicU64,
    phase: AtomicU8,
    workers: Box<[WorkerHandle]>,
    pub stores: Arc<Stores>,
    pub access_sink: LogSink,
    /// Workers lock it on their tick, and never for a request.
    pub usage_history: Mutex<UsageHistory>,
}

/// The cross-thread handle of a worker, aligned to a cache line to avoid false sharing.
#[repr(align(64))]
struct WorkerHandle {
    command_sender: mpsc::UnboundedSender<WorkerCommand>,
    connection_count: AtomicUsize,
    last_heartbeat_nanos: AtomicU64,
    /// Set when the worker starts.
    metrics: OnceLock<RuntimeMetrics>,
}

impl SharedState {
    /// Also returns the command queue of each worker.
    pub(crate) fn new(
        snapshot: ConfigSnapshot,
        stores: Arc<Stores>,
    ) -> std::io::Result<(Arc<Self>, Vec<mpsc::UnboundedReceiver<WorkerCommand>>)> {
        let mut handles = Vec::new();
        let mut receivers = Vec::new();
        for _ in 0..snapshot.runtime_config.worker_count {
            let (sender, receiver) = mpsc::unbounded_channel();
            handles.push(WorkerHandle {
                command_sender: sender,
                connection_count: AtomicUsize::new(0),
                last_heartbeat_nanos: AtomicU64::new(clock::now().as_nanos()),
                metrics: OnceLock::new(),
            });
            receivers.push(receiver);
        }
        let shared = Arc::new(Self {
            snapshot: Mutex::new(snapshot),
            stores,
            generation: AtomicU64::new(0),
            phase: AtomicU8::new(LifecyclePhase::Serving as u8),
            workers: handles.into(),
            access_sink: LogSink::start("access-log")?,
            usage_history: Mutex::default(),
        });
        Ok((shared, receivers))
    }

    pub(crate) fn get_runtime_config(&self) -> Arc<RuntimeConfig> {
        self.snapshot.lock().runtime_config.clone()
    }

    pub(crate) fn get_snapshot(&self) -> ConfigSnapshot {
        self.snapshot.lock().clone()
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Acquire)
    }

    /// Applies `update` to the snapshot. Every request that begins after this call observes it.
    pub(crate) fn publish(&self, update: impl FnOnce(&mut ConfigSnapshot)) {
        // Holds the replaced values, so that they are freed outside the lock.
        let _previous = self.get_snapshot();
        update(&mut self.snapshot.lock());
        self.generation.fetch_add(1, Release);
    }

    pub(crate) fn enter_phase(&self, phase: LifecyclePhase) {
        self.phase.store(phase as u8, Relaxed);
        self.broadcast_command(|| WorkerCommand::Wake);
    }

    pub(crate) fn has_reached_phase(&self, phase: LifecyclePhase) -> bool {
        self.phase.load(Relaxed) >= phase as u8
    }

    pub(crate) fn send_command(&self, worker_index: usize, command: WorkerCommand) {
        let _ = self.workers[worker_index].command_sender.send(command);
    }

    pub(crate) fn broadcast_command(&self, command: impl Fn() -> WorkerCommand) {
        for worker_index in 0..self.workers.len() {
            self.send_command(worker_index, command());
        }
    }

    /// The number of downstream connections of each worker.
    pub(crate) fn iter_connection_counts(&self) -> impl Iterator<Item = usize> {
        self.workers.iter().map(|handle| handle.connection_count.load(Relaxed))
    }

    pub(crate) fn are_workers_responsive(&self) -> bool {
        self.get_max_heartbeat_age() < HEARTBEAT_TIMEOUT
    }

    pub(crate) fn get_max_heartbeat_age(&self) -> Duration {
        let heartbeats =
            self.workers.iter().map(|handle| handle.last_heartbeat_nanos.load(Relaxed));
        heartbeats.min().map_or(Duration::ZERO, |nanos| clock::now() - Time::from_nanos(nanos))
    }

    pub(crate) fn register_runtime(&self, worker_index: usize, metrics: RuntimeMetrics) {
        let _ = self.workers[worker_index].metrics.set(metrics);
    }

    /// The total time for which each worker has not been idle. It includes waits for a core.
    pub(crate) fn list_busy_times(&self) -> Vec<Duration> {
        let metrics = self.workers.iter().map(|handle| handle.metrics.get());
        metrics
            .map(|metrics| {
                metrics.map_or(Duration::ZERO, |metrics| metrics.worker_total_busy_duration(0))
            })
            .collect()
    }

    pub(crate) fn record_heartbeat(&self, worker_index: usize) {
        self.workers[worker_index].last_heartbeat_nanos.store(clock::now().as_nanos(), Relaxed);
    }

    pub(crate) fn release_connection(&self, worker_index: usize) {
        self.workers[worker_index].connection_count.fetch_sub(1, Relaxed);
    }

    /// Counts a new connection against the least loaded worker, and returns that worker's index.
    /// Returns `None` if the total has reached `max_connections`.
    pub(crate) fn assign_connection(&self, max_connections: usize) -> Option<usize> {
        if self.iter_connection_counts().sum::<usize>() >= max_connections {
            return None;
        }
        let (index, _) =
            self.iter_connection_counts().enumerate().min_by_key(|&(_, count)| count)?;
        self.workers[index].connection_count.fetch_add(1, Relaxed);
        Some(index)
    }
}
