//! The background tasks of the control thread.

use std::fs::File;
use std::sync::Arc;

use tokio::time::sleep;

use super::file_watcher::FileWatcher;
use super::redis_monitor::RedisMonitor;
use super::{Gateway, TICK_INTERVAL};
use crate::certificates::AcmeClient;
use crate::control::policy_tick;
use crate::control::pressure::monitor_pressure;
use crate::jobs::JobSubrequest;
use crate::proxy::deliver_deferred_writes;
use crate::proxy::subrequest::{self, SubrequestKind};
use crate::runtime_config::RuntimeConfig;
use crate::sockets::Listener;

impl Gateway {
    /// Spawns the tasks that do not depend on the config.
    pub(super) fn spawn_process_tasks(&mut self, delivery_lock: File) {
        let stores = self.shared.stores.clone();
        self.process_tasks.spawn_local(async move { stores.cache.follow_purges().await });
        let context_cache = self.context_cache.clone();
        self.process_tasks.spawn_local(async move {
            loop {
                sleep(10 * TICK_INTERVAL).await;
                let context = context_cache.get_context();
                context.sweep_pools();
                context.stores.buffers.release_unused_file();
            }
        });
        self.process_tasks.spawn_local(self.admin.override_manager.clone().sync_periodically());
        self.process_tasks.spawn_local(self.admin.override_manager.clone().save_periodically());
        self.process_tasks.spawn_local(self.budget_store.clone().update_periodically());
        self.process_tasks.spawn_local(self.admin.clone().diagnose_periodically());
        self.process_tasks.spawn_local(
            self.admin.clone().measure_disk_periodically(self.state_directory.path.clone()),
        );
        self.process_tasks.spawn_local(self.admin.clone().save_history_periodically());
        self.process_tasks.spawn_local(self.admin.clone().sample_traffic());
        self.process_tasks.spawn_local(deliver_deferred_writes(
            delivery_lock,
            self.shared.clone(),
            self.context_cache.clone(),
            self.admin.events.clone(),
        ));
        self.start_redis_monitor();
        self.start_certificate_renewal();
        self.start_canary_monitor();
    }

    /// A reload restarts it only if `[acme]` has changed, so that it keeps its backoff.
    fn start_certificate_renewal(&mut self) {
        let shared = self.shared.clone();
        let state_directory = self.state_directory.path.clone();
        self.process_tasks.spawn_local(async move {
            let get_options = || shared.get_runtime_config().get_acme_options();
            let state = shared.get_runtime_config().acme.clone();
            loop {
                let options = get_options();
                let renew = async {
                    let Some(options) = &options else { return std::future::pending().await };
                    let redis = shared.stores.redis.as_ref();
                    AcmeClient::new(options, &state, &state_directory, redis).run().await
                };
                let wait_for_change = async {
                    while get_options() == options {
                        sleep(10 * TICK_INTERVAL).await;
                    }
                };
                tokio::select! {
                    () = renew => {}
                    () = wait_for_change => {}
                }
            }
        });
    }

    fn start_redis_monitor(&mut self) {
        let shared = self.shared.clone();
        let events = self.admin.events.clone();
        self.process_tasks.spawn_local(async move {
            let mut monitor = RedisMonitor::default();
            loop {
                sleep(TICK_INTERVAL).await;
                events
                    .publish(monitor.collect_events(&shared.get_runtime_config(), &shared.stores));
            }
        });
    }

    /// This task waits for disk writes, so it is separate from the one that ticks the policies.
    fn start_canary_monitor(&mut self) {
        let shared = self.shared.clone();
        let events = self.admin.events.clone();
        let canary_store = self.canary_store.clone();
        self.process_tasks.spawn_local(async move {
            loop {
                let runtime_config = shared.get_runtime_config();
                let canary_events = policy_tick::collect_canary_events(&runtime_config);
                // A rollback is persisted before its event is published, unless the write fails.
                let is_saved = canary_store.save(&runtime_config).await;
                events.publish(canary_events);
                sleep(if is_saved { TICK_INTERVAL } else { 10 * TICK_INTERVAL }).await;
            }
        });
    }

    /// Starts the listeners and background tasks of `runtime_config`.
    pub(super) async fn start_config_tasks(
        &mut self,
        runtime_config: &Arc<RuntimeConfig>,
        listeners: Vec<Listener>,
        watcher: notify::Result<FileWatcher>,
    ) {
        self.budget_store.restore_histories().await;
        self.set_listeners(listeners).await;
        runtime_config.alert_receivers.spawn_notifiers(&self.admin.alerts, &mut self.config_tasks);
        for upstream in &runtime_config.upstreams {
            upstream.spawn_dns_refresh(&mut self.config_tasks);
            self.config_tasks.spawn_local(upstream.clone().run_health_checks());
        }
        for dependency in &runtime_config.dependencies {
            self.config_tasks.spawn_local(dependency.clone().activate());
        }
        if let Some(verifier) = runtime_config.jwt_verifier.clone() {
            self.config_tasks.spawn_local(verifier.refresh_periodically());
        }
        if runtime_config.config.tracing.is_some() {
            let stores = self.shared.stores.clone();
            let runtime_config = runtime_config.clone();
            self.config_tasks.spawn_local(async move {
                stores.spans.export_periodically(&runtime_config.config).await
            });
        }
        self.schedule_jobs(runtime_config);
        match watcher {
            Ok(watcher) => {
                self.config_tasks.spawn_local(watcher.run(self.reload_sender.clone()));
            }
            Err(error) => {
                tracing::warn!("cannot watch files, so send SIGHUP when they change: {error}")
            }
        }
        for (route, proxy_action) in runtime_config.iter_proxy_routes() {
            if let Some(known_ids) =
                proxy_action.cache.as_ref().and_then(|policy| policy.known_ids.clone())
            {
                self.config_tasks.spawn_local(known_ids.reload_periodically(route.name.clone()));
            }
        }
        self.config_tasks
            .spawn_local(monitor_pressure(self.shared.clone(), self.admin.events.clone()));
        if let Some(warmer) = runtime_config.cache_warmer.clone() {
            self.config_tasks.spawn_local(warmer.run(self.context_cache.clone()));
        }
        self.config_tasks
            .spawn_local(runtime_config.clone().evict_idle_keys(self.shared.stores.clone()));
        let task_config = runtime_config.clone();
        let events = self.admin.events.clone();
        self.config_tasks.spawn_local(async move {
            loop {
                sleep(TICK_INTERVAL).await;
                events.publish(policy_tick::tick_policies(&task_config));
            }
        });
        self.canary_store.save(runtime_config).await;
    }

    fn schedule_jobs(&mut self, runtime_config: &RuntimeConfig) {
        let stores = &self.shared.stores;
        let context_cache = self.context_cache.clone();
        // A drain waits until every clone of this guard is dropped.
        let drain_guard = stores.subrequest_tracker.token();
        let handler = async move |subrequest| {
            let _drain_guard = &drain_guard;
            match subrequest {
                JobSubrequest::Request(request) => {
                    subrequest::run_subrequest(
                        context_cache.get_context(),
                        request,
                        SubrequestKind::Request,
                    )
                    .await
                }
                JobSubrequest::Warm(request) => {
                    subrequest::run_subrequest(
                        context_cache.get_context(),
                        request,
                        SubrequestKind::Refresh,
                    )
                    .await
                }
            }
        };
        for job in &runtime_config.jobs {
            let redis = stores.redis.clone();
            let store = self.state_directory.store.clone();
            self.scheduler_tasks.spawn_local(job.clone().run_scheduler(
                redis,
                store,
                handler.clone(),
            ));
        }
    }
}
