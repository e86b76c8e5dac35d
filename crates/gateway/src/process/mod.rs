//! The control thread: startup, config reload, binary upgrade and graceful shutdown.

mod admin_endpoint;
mod background_tasks;
mod canary_store;
mod error_budget_store;
mod file_watcher;
mod handover;
mod redis_monitor;
mod sockets;
mod startup;
pub(crate) mod state_directory;
pub(crate) mod stores;
mod systemd;
mod upgrade;

use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::util::blocking::{CONFIG_TIMEOUT, FILE_TIMEOUT, run_blocking};
use crate::util::events::Event;
pub use admin_endpoint::AdminEndpoint;
use canary_store::CanaryStore;
use error_budget_store::ErrorBudgetStore;
use handover::HandoverSender;
use sockets::ListenSockets;
use startup::{LoadedConfig, StartupResources};
use state_directory::StateDirectory;
use systemd::notify_manager;
use upgrade::InheritedFds;

use crate::admin::AdminState;
use crate::config::{ConfigSource, DrainConfig, ListenAddress};
use crate::runtime_config::RuntimeConfig;
use crate::sockets::Listener;
use crate::state::access_log::AccessLog;
use crate::state::shared_state::{ConfigSnapshot, LifecyclePhase, SharedState, WorkerCommand};
use crate::state::worker_context::WorkerContextCache;
use crate::upstream::Upstream;

/// Interval of the control thread's periodic work.
const TICK_INTERVAL: Duration = Duration::from_millis(100);

/// Long enough for the recovery of a large database after a crash.
const START_TIMEOUT: Duration = Duration::from_mins(5);

/// Timeout for a worker to execute a command.
const WORKER_TIMEOUT: Duration = Duration::from_secs(5);

/// Timeout for sending the remaining spans at shutdown.
const EXPORT_TIMEOUT: Duration = Duration::from_secs(2);

/// Options of a [`Gateway`] that are not part of its config.
#[derive(Clone, Copy, Default)]
pub struct RunOptions {
    /// Whether to reload when the config file is replaced.
    pub watch_config: bool,
}

/// A running gateway. It runs on a [`tokio::runtime::LocalRuntime`], and stops when dropped.
pub struct Gateway {
    options: RunOptions,
    shared: Arc<SharedState>,
    workers: Vec<JoinHandle<()>>,
    sockets: ListenSockets,
    state_directory: StateDirectory,
    admin: Arc<AdminState>,
    canary_store: Rc<CanaryStore>,
    budget_store: Rc<ErrorBudgetStore>,
    /// The control thread's context for subrequests.
    context_cache: Rc<WorkerContextCache>,
    /// Background tasks that do not depend on the config.
    process_tasks: JoinSet<()>,
    /// The accept loop of the admin port.
    admin_task: JoinSet<()>,
    /// Background tasks of the current config. A reload replaces them.
    config_tasks: JoinSet<()>,
    /// The job schedulers, which stop first on shutdown. A run in progress continues.
    scheduler_tasks: JoinSet<()>,
    /// The file watcher sends the config to apply after a file has changed.
    reload_sender: mpsc::Sender<ConfigSource>,
    reload_receiver: mpsc::Receiver<ConfigSource>,
    /// Set once a new process has replaced this one.
    handover_sender: Option<HandoverSender>,
}

#[derive(Clone, Copy, PartialEq)]
enum ShutdownReason {
    /// SIGTERM.
    Terminated,
    /// SIGINT.
    Interrupted,
    /// A binary upgrade has succeeded.
    Replaced,
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
    reload: Signal,
    reopen: Signal,
    upgrade: Signal,
}

impl Signals {
    async fn wait_for_shutdown(&mut self) -> ShutdownReason {
        tokio::select! {
            _ = self.terminate.recv() => ShutdownReason::Terminated,
            _ = self.interrupt.recv() => ShutdownReason::Interrupted,
        }
    }

    /// Cancels `operation` if a shutdown signal arrives first.
    async fn run_unless_stopped<T>(
        &mut self,
        operation: impl Future<Output = T>,
    ) -> Result<T, ShutdownReason> {
        tokio::select! {
            biased;
            output = operation => Ok(output),
            reason = self.wait_for_shutdown() => Err(reason),
        }
    }
}

impl Gateway {
    /// Starts a gateway, and runs it until a shutdown signal or a binary upgrade.
    pub async fn run(source: &ConfigSource, options: RunOptions) -> anyhow::Result<()> {
        let mut signals = Signals {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            reload: signal(SignalKind::hangup())?,
            reopen: signal(SignalKind::user_defined1())?,
            upgrade: signal(SignalKind::user_defined2())?,
        };
        let Ok(start_result) = signals.run_unless_stopped(Self::start(source, options)).await
        else {
            tracing::warn!("stopping on a signal during startup");
            return Ok(());
        };
        let mut gateway = start_result?;
        let reason = gateway.handle_signals(&mut signals).await;
        tokio::select! {
            () = gateway.drain(reason) => {}
            _ = signals.wait_for_shutdown() => tracing::warn!("stopping immediately on a second signal"),
        }
        let runtime_config = gateway.shared.get_runtime_config();
        let export_spans = gateway.shared.stores.spans.export_all(&runtime_config.config);
        let _ =
            tokio::join!(gateway.admin.hand_over_history(), timeout(EXPORT_TIMEOUT, export_spans));
        if let Some(sender) = &gateway.handover_sender {
            sender.flush().await;
        } else {
            tokio::join!(
                gateway.budget_store.save(),
                gateway.admin.override_manager.save_overrides()
            );
        }
        Ok(())
    }

    /// Starts a gateway. Returns once the admin port and then the traffic ports accept connections.
    pub async fn start(source: &ConfigSource, options: RunOptions) -> anyhow::Result<Self> {
        let fd_limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: fd_limit.maximum, ..fd_limit });

        let source = source.clone();
        let open = move || StartupResources::open(&source, options);
        let StartupResources {
            config,
            mut inherited_fds,
            mut sockets,
            state_directory,
            canary_store,
            stores,
            replicated_map,
            delivery_lock,
        } = run_blocking("opening the config and the state directory", START_TIMEOUT, open).await?;
        let LoadedConfig { runtime_config, access_log, watcher } = config;
        Upstream::resolve_new_names(&runtime_config.upstreams).await;
        runtime_config.activate(&stores);

        let (shared, command_queues) =
            SharedState::new(ConfigSnapshot::new(runtime_config.clone(), access_log), stores)?;
        let workers = crate::server::spawn_workers(&shared, command_queues)?;
        let open_budgets = {
            let store = state_directory.store.clone();
            let shared = shared.clone();
            move || ErrorBudgetStore::open(store, shared)
        };
        let budget_store =
            run_blocking("reading the error budgets", START_TIMEOUT, open_budgets).await?;
        let mut process_tasks = JoinSet::new();
        if let Some(descriptor) = inherited_fds.take(handover::DESCRIPTOR_NAME) {
            handover::receive_state(descriptor, &shared, &mut process_tasks).await;
        }
        let tokens = state_directory.tokens.clone();
        let admin = Arc::new(AdminState::new(
            shared.clone(),
            tokens,
            replicated_map,
            &state_directory.path,
        ));
        admin.load_history().await;
        admin.override_manager.sync_at_startup().await;
        let mut admin_task = JoinSet::new();
        admin_task.spawn_local(admin.clone().serve(sockets.create_admin_acceptor()?));
        tracing::info!(
            "admin on {}, state in {}",
            sockets.get_admin_address(),
            state_directory.path.display()
        );
        let listeners =
            sockets.apply_config(&runtime_config, inherited_fds.take_remaining()).await?;

        let (reload_sender, reload_receiver) = mpsc::channel(1);
        let mut gateway = Self {
            options,
            budget_store: Rc::new(budget_store),
            context_cache: Rc::new(WorkerContextCache::new(shared.clone())),
            process_tasks,
            scheduler_tasks: JoinSet::new(),
            shared,
            workers,
            sockets,
            state_directory,
            admin,
            canary_store: Rc::new(canary_store),
            admin_task,
            config_tasks: JoinSet::new(),
            reload_sender,
            reload_receiver,
            handover_sender: None,
        };
        gateway.spawn_process_tasks(delivery_lock);
        gateway.start_config_tasks(&runtime_config, listeners, watcher).await;
        if let Err(error) = gateway.state_directory.write_pid().await {
            tracing::warn!("the pid file is not up to date: {error:#}");
        }
        gateway.admin.is_ready.store(true, Relaxed);
        notify_manager(&[NotifyState::MainPid(std::process::id()), NotifyState::Ready]).await;
        inherited_fds.confirm_ready();
        tracing::info!(
            "ready: process {}, {} workers",
            std::process::id(),
            runtime_config.worker_count
        );
        Ok(gateway)
    }

    /// Returns the bound addresses of the traffic listeners, with the assigned port for port 0.
    pub fn get_listen_addresses(&self) -> Vec<ListenAddress> {
        self.sockets.get_traffic_addresses()
    }

    /// Creates a single-use login link for the dashboard.
    pub fn create_dashboard_link(&self) -> String {
        format!(
            "http://{}{}",
            self.sockets.get_admin_address(),
            self.admin.dashboard.create_login_path()
        )
    }

    /// Shows a dashboard button for each of `labels`. The receiver yields the index of each pressed
    /// button. Only the first call has an effect.
    pub fn register_buttons(&self, labels: &[&str]) -> mpsc::Receiver<usize> {
        let (press_sender, press_receiver) = mpsc::channel(8);
        let labels = labels.iter().map(|&label| label.to_owned()).collect();
        self.admin.dashboard.set_buttons(labels, press_sender);
        press_receiver
    }

    /// Handles signals and file changes until this process must shut down.
    async fn handle_signals(&mut self, signals: &mut Signals) -> ShutdownReason {
        let (request_sender, mut reload_requests) = mpsc::channel(1);
        let _ = self.admin.reload_sender.set(request_sender);
        loop {
            let result = tokio::select! {
                _ = signals.terminate.recv() => Err(ShutdownReason::Terminated),
                _ = signals.interrupt.recv() => Err(ShutdownReason::Interrupted),
                _ = signals.upgrade.recv() => self.upgrade(signals).await,
                _ = signals.reload.recv() => self.reload(None, signals).await.map(drop),
                Some(source) = self.reload_receiver.recv() => self.reload(Some(source), signals).await.map(drop),
                Some(result_sender) = reload_requests.recv() => {
                    self.reload(None, signals).await.map(|result| drop(result_sender.send(result)))
                }
                _ = signals.reopen.recv() => signals.run_unless_stopped(self.reopen_access_log()).await,
            };
            if let Err(reason) = result {
                return reason;
            }
        }
    }

    async fn reopen_access_log(&self) {
        let runtime_config = self.shared.get_runtime_config();
        let open = move || AccessLog::open(&runtime_config);
        match run_blocking("opening the access log", FILE_TIMEOUT, open).await {
            Ok(access_log) => {
                self.shared.publish(|snapshot| snapshot.access_log = access_log);
                tracing::info!("reopened the access log");
            }
            Err(error) => tracing::error!("{error}"),
        }
    }

    /// Graceful shutdown: waits `drain.delay` for clients to move to other instances, and then
    /// until `drain.deadline` for requests in flight.
    async fn drain(&mut self, reason: ShutdownReason) {
        let DrainConfig { delay, deadline: drain_timeout } =
            self.shared.get_runtime_config().config.drain;
        let delay = delay.0.min(drain_timeout.0);
        let deadline = Instant::now() + drain_timeout.0;
        self.shared.enter_phase(LifecyclePhase::Draining);
        self.scheduler_tasks.shutdown().await;
        if reason != ShutdownReason::Replaced {
            self.admin.is_ready.store(false, Relaxed);
            notify_manager(&[NotifyState::Stopping]).await;
        }
        tracing::info!("draining");
        self.admin.send_heartbeat().await;
        match reason {
            // A load balancer keeps sending connections until its readiness check fails.
            ShutdownReason::Terminated => sleep(delay).await,
            // An idle connection may be about to carry a request, whose response will close it.
            ShutdownReason::Replaced => drop(timeout(delay, self.wait_until_idle()).await),
            ShutdownReason::Interrupted => {}
        }
        self.set_listeners(Vec::new()).await;
        self.sockets.close_traffic_sockets();
        self.shared.enter_phase(LifecyclePhase::Closing);
        if timeout_at(deadline, self.wait_until_idle()).await.is_err() {
            let connection_count: usize = self.shared.iter_connection_counts().sum();
            tracing::warn!(
                "drain.deadline={drain_timeout} expired: closing {connection_count} connections"
            );
        }
    }

    /// Waits until there is no client connection and no subrequest in progress.
    async fn wait_until_idle(&self) {
        while self.shared.iter_connection_counts().any(|count| count > 0)
            || !self.shared.stores.subrequest_tracker.is_empty()
        {
            sleep(TICK_INTERVAL / 10).await;
        }
    }

    /// If `source` is `None`, reads the running config's file again. The inner error is the
    /// diagnostic of a rejected config.
    async fn reload(
        &mut self,
        source: Option<ConfigSource>,
        signals: &mut Signals,
    ) -> Result<Result<(), String>, ShutdownReason> {
        let result = match signals.run_unless_stopped(self.prepare_reload(source)).await? {
            Ok((config, listeners)) => {
                self.apply_reload(config, listeners).await;
                Ok(())
            }
            Err(error) => Err(format!("{error:#}")),
        };
        *self.admin.diagnosis.reload_error.lock() = result.clone().err();
        self.admin.events.publish([match &result {
            Ok(()) => Event::info("config", "", "reloaded", "reloaded"),
            Err(error) => {
                let text = format!("reload refused, keeping the previous config: {error}");
                Event::warning("config", "", "refused", text)
            }
        }]);
        Ok(result)
    }

    /// Changes nothing if it fails or is cancelled.
    async fn prepare_reload(
        &mut self,
        source: Option<ConfigSource>,
    ) -> anyhow::Result<(LoadedConfig, Vec<Listener>)> {
        let running_config = self.shared.get_runtime_config();
        let options = self.options;
        let config = run_blocking("reading the config and its files", CONFIG_TIMEOUT, move || {
            let source = match (source, &running_config.source.file) {
                (Some(source), _) => source,
                (None, Some(file)) => ConfigSource::read(file)?,
                (None, None) => running_config.source.clone(),
            };
            LoadedConfig::open(
                Arc::new(RuntimeConfig::build(&source, Some(&running_config))?),
                options,
            )
        })
        .await?;
        Upstream::resolve_new_names(&config.runtime_config.upstreams).await;
        let listeners =
            self.sockets.apply_config(&config.runtime_config, InheritedFds::default()).await?;
        Ok((config, listeners))
    }

    async fn apply_reload(&mut self, config: LoadedConfig, listeners: Vec<Listener>) {
        let LoadedConfig { runtime_config, access_log, watcher } = config;
        self.config_tasks.shutdown().await;
        self.scheduler_tasks.shutdown().await;
        runtime_config.activate(&self.shared.stores);
        let overrides = self.admin.override_manager.apply_overrides(&runtime_config);
        self.shared.publish(|snapshot| {
            snapshot.runtime_config = runtime_config.clone();
            snapshot.overrides = overrides;
            snapshot.access_log = access_log;
        });
        self.start_config_tasks(&runtime_config, listeners, watcher).await;
    }

    async fn set_listeners(&self, listeners: Vec<Listener>) {
        let (ack_sender, ack_receiver) = oneshot::channel();
        self.shared.send_command(0, WorkerCommand::Listen(listeners, ack_sender));
        if timeout(WORKER_TIMEOUT, ack_receiver).await.is_err() {
            tracing::warn!("worker 0 did not switch listeners within timeout={WORKER_TIMEOUT:?}");
        }
    }

    /// Returns [`ShutdownReason::Replaced`] if a new process has replaced this one.
    async fn upgrade(&mut self, signals: &mut Signals) -> Result<(), ShutdownReason> {
        tracing::info!("upgrading: starting a new process");
        match signals.run_unless_stopped(self.start_successor()).await? {
            Ok((pid, handover_sender)) => {
                self.canary_store.stop_saving();
                self.budget_store.stop_saving();
                self.admin_task.shutdown().await;
                self.set_listeners(Vec::new()).await;
                self.handover_sender.insert(handover_sender).flush().await;
                tracing::info!("upgraded: process {pid} has taken over");
                Err(ShutdownReason::Replaced)
            }
            Err(error) => {
                self.admin.resume_history();
                let text = format!("upgrade failed, keeping the old process: {error:#}");
                self.admin.events.publish([Event::warning("process", "", "upgrade_failed", text)]);
                Ok(())
            }
        }
    }

    async fn start_successor(&self) -> anyhow::Result<(u32, HandoverSender)> {
        let runtime_config = self.shared.get_runtime_config();
        tokio::join!(
            self.canary_store.save(&runtime_config),
            self.admin.hand_over_history(),
            self.budget_store.save(),
            self.admin.override_manager.save_overrides()
        );
        let (handover_sender, handover_socket) = HandoverSender::start(&self.shared)?;
        let extra_descriptors = [
            self.state_directory.export_lock_fd(),
            (handover::DESCRIPTOR_NAME.into(), handover_socket.as_fd()),
        ];
        let descriptors = self.sockets.export_fds().chain(extra_descriptors).collect();
        Ok((upgrade::start_successor(descriptors).await?, handover_sender))
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.shared.broadcast_command(|| WorkerCommand::Stop);
        // Joining has no timeout, and a stuck worker must not keep the process alive.
        let deadline = std::time::Instant::now() + WORKER_TIMEOUT;
        while !self.workers.iter().all(JoinHandle::is_finished)
            && std::time::Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.shared.access_sink.wait_for_flush();
    }
}
