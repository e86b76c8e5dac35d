//! An upstream service: its settings, and the state that is preserved across reloads.

mod balancer;
pub(crate) mod discovery;
pub(crate) mod health;
pub(crate) mod overrides;
mod server_detector;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use seawall_policy::Time;
use seawall_policy::balance::{self, Strategy};
use seawall_policy::retry::RetryBudget;
use seawall_policy::utilization::{self, UtilizationEstimator};

pub(crate) use balancer::{Endpoint, EndpointStatus, InFlightGuard, SharedBalancer};
use discovery::{ConfiguredEndpoint, DnsCache};
use health::CheckHeaders;
pub(crate) use seawall_store::admission::{AdmissionController, AdmissionPermit};

use crate::config;
use crate::config::Balance;
use crate::faults::ActiveFaults;
use crate::rate_limit::RateLimit;
use crate::upstream::overrides::UpstreamOverrides;
use crate::util::log::LogThrottle;

pub(crate) struct Upstream {
    pub name: String,
    pub settings: config::UpstreamConfig,
    pub rate_limits: Vec<Arc<RateLimit>>,
    pub retry_budget: Arc<RetryBudget>,
    pub state: Arc<UpstreamState>,
    pub configured_endpoints: Vec<ConfiguredEndpoint>,
    pub check_headers: CheckHeaders,
    /// The zone of this gateway.
    pub zone: Option<String>,
}

/// The state of an upstream that is preserved across reloads.
#[derive(Default)]
pub(crate) struct UpstreamState {
    pub admission: Arc<AdmissionController>,
    pub balancer: SharedBalancer,
    /// The number of failed attempts, by the label of their retry decision.
    pub retry_decision_counts: Mutex<BTreeMap<&'static str, u64>>,
    pub overrides: Mutex<UpstreamOverrides>,
    pub utilization: Mutex<UtilizationEstimator>,
    /// The local resource for lack of which a connection has failed since the last diagnosis.
    pub exhausted_resource: Mutex<Option<&'static str>>,
    /// The injected faults, for health checks. Requests read them from the `WorkerContext`.
    pub faults: Mutex<ActiveFaults>,
    /// The configured addresses whose replica exceeds `max_lag`.
    lagging_addresses: Mutex<Vec<String>>,
    is_all_lagging: AtomicBool,
    dns_cache: DnsCache,
    warning_throttle: LogThrottle,
}

impl UpstreamState {
    pub(crate) fn record_retry_decision(&self, decision: &'static str) {
        *self.retry_decision_counts.lock().entry(decision).or_default() += 1;
    }
}

impl Upstream {
    /// Applies the settings and the overrides to the shared state.
    pub(crate) fn activate(&self) {
        let settings = &self.settings;
        self.state.admission.configure(seawall_policy::admission::Options {
            concurrency: settings.concurrency.0,
            observe: self.is_observe_only(),
        });
        self.state.balancer.configure(balance::BalancerOptions {
            strategy: match (&settings.shard, settings.balance) {
                (Some(shard), _) => Strategy::Hash { strict: shard.strict },
                (None, Balance::LeastLoad) => Strategy::LeastLoad,
                (None, Balance::RoundRobin) => Strategy::RoundRobin,
            },
            local_zone: self.zone.clone(),
            uses_health_checks: settings.health.is_some(),
            slow_start: settings.slow_start.0,
            max_ejected_ratio: settings.max_ejected.0,
            ..balance::BalancerOptions::default()
        });
        self.update_members();
    }

    /// Whether admission control only counts the requests that it would reject.
    pub(crate) fn is_observe_only(&self) -> bool {
        self.settings.observe || self.state.overrides.lock().observe
    }

    pub(crate) fn apply_overrides(&self, overrides: UpstreamOverrides) {
        let previous = std::mem::replace(&mut *self.state.overrides.lock(), overrides.clone());
        if previous != overrides {
            self.activate();
        }
    }

    /// Updates the estimate of how much of the upstream's capacity is in use.
    pub(crate) fn update_utilization(&self, now: Time) -> Option<utilization::UtilizationEvent> {
        let configured_capacity = self.settings.capacity.map(config::Rate::per_second);
        let count_instances = || {
            self.state
                .balancer
                .lock()
                .iter_snapshots()
                .filter(|status| status.traffic_ratio > 0.0)
                .count()
        };
        self.state.utilization.lock().update(
            now,
            self.state.admission.get_totals(),
            configured_capacity,
            count_instances,
        )
    }

    /// Logs a request's failure. The rate is limited, so an outage cannot flood the log.
    pub(crate) fn log_warning(&self, message: fmt::Arguments<'_>) {
        self.state.warning_throttle.warn(format_args!("upstream {}: {message}", self.name));
    }
}
