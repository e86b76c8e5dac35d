//! A worker thread's event loop: commands, timers and connection tasks.

use crate::state::worker::TICK_INTERVAL;
use crate::state::worker::Worker;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_local};
use tokio::time::Instant;

use super::connection;
use super::listener;
use crate::sockets::{AcceptedSocket, ListenerKind};
use crate::sockets::{Acceptor, Listener};
use crate::state::shared_state::SharedState;
use crate::state::shared_state::WorkerCommand;
use crate::util::clock;

const TICKS_PER_SWEEP: u32 = 4;

impl Worker {
    pub(super) async fn run(self: Rc<Self>, mut commands: mpsc::UnboundedReceiver<WorkerCommand>) {
        let mut acceptors = JoinSet::new();
        let mut tick_interval = tokio::time::interval(TICK_INTERVAL);
        tick_interval.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let command = tokio::select! {
                command = commands.recv() => command.unwrap_or(WorkerCommand::Stop),
                _ = tick_interval.tick() => {
                    self.on_tick();
                    let worker = self.clone();
                    let spawned_at = self.last_tick_at.get();
                    spawn_local(async move { worker.record_scheduling_delay(spawned_at) });
                    continue;
                }
            };
            match command {
                WorkerCommand::Listen(listeners, ack_sender) => {
                    acceptors.shutdown().await;
                    for Listener { socket, kind: listener_kind } in listeners {
                        match Acceptor::new(socket) {
                            Ok(acceptor) => {
                                let accept_loop = listener::distribute_connections(
                                    self.clone(),
                                    acceptor,
                                    listener_kind,
                                );
                                acceptors.spawn_local(accept_loop);
                            }
                            Err(error) => tracing::error!("cannot register a listener: {error}"),
                        }
                    }
                    let _ = ack_sender.send(());
                }
                WorkerCommand::Serve(accepted, listener_kind) => {
                    self.spawn_connection(accepted, listener_kind)
                }
                WorkerCommand::Wake => {
                    for (_, waker) in self.connection_wakers.borrow().iter() {
                        if let Some(waker) = waker {
                            waker.wake_by_ref();
                        }
                    }
                }
                WorkerCommand::Stop => return,
            }
        }
    }

    fn on_tick(&self) {
        self.last_tick_at.set(Instant::now());
        self.shared.record_heartbeat(self.index);
        let worker_context = self.get_context();
        for batch in &worker_context.log_batches {
            batch.borrow_mut().flush();
        }
        let mut usage_recorder = worker_context.usage_recorder.borrow_mut();
        if !usage_recorder.is_empty() {
            self.shared.usage_history.lock().drain_recorder(clock::now(), &mut usage_recorder);
        }
        if self
            .tick_count
            .replace(self.tick_count.get().wrapping_add(1))
            .is_multiple_of(TICKS_PER_SWEEP)
        {
            worker_context.sweep_pools();
        }
    }

    /// Spawns the task for a connection that is already counted against this worker.
    pub(super) fn spawn_connection(
        self: &Rc<Self>,
        accepted: AcceptedSocket,
        listener_kind: ListenerKind,
    ) {
        let guard = ConnectionGuard {
            key: self.connection_wakers.borrow_mut().insert(None),
            worker: self.clone(),
        };
        spawn_local(async move {
            let waker = std::future::poll_fn(|cx| cx.waker().clone().into()).await;
            guard.worker.connection_wakers.borrow_mut()[guard.key] = Some(waker);
            match listener_kind {
                ListenerKind::Http(handshake_options) => {
                    connection::serve_connection(&guard.worker, accepted, handshake_options).await
                }
                ListenerKind::TcpProxy(tcp_proxy) => {
                    if let Ok(socket) = accepted.register() {
                        Box::pin(tcp_proxy.serve(socket)).await;
                    }
                }
            }
        });
    }
}

/// Removes a connection from its worker's count and waker list when dropped.
struct ConnectionGuard {
    worker: Rc<Worker>,
    key: usize,
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        let Worker { index, shared, connection_wakers, .. } = &*self.worker;
        connection_wakers.borrow_mut().remove(self.key);
        shared.release_connection(*index);
    }
}

/// Starts one thread for each command queue.
pub(crate) fn spawn_workers(
    shared: &Arc<SharedState>,
    command_queues: Vec<mpsc::UnboundedReceiver<WorkerCommand>>,
) -> std::io::Result<Vec<std::thread::JoinHandle<()>>> {
    let spawn_worker = |(index, commands)| {
        let shared = shared.clone();
        std::thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
            let runtime =
                tokio::runtime::LocalRuntime::new().expect("cannot create a worker runtime");
            shared.register_runtime(index, runtime.metrics());
            runtime.block_on(async { Worker::new(index, shared).run(commands).await });
        })
    };
    command_queues.into_iter().enumerate().map(spawn_worker).collect()
}
