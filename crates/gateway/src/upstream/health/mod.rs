//! Active health checks.

mod checker;
pub(crate) mod grpc;
mod headers;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{MissedTickBehavior, interval, timeout};

use self::checker::{Checker, is_healthy_status};
pub(crate) use self::headers::CheckHeaders;
use super::{Endpoint, EndpointStatus, Upstream};
use crate::config::HealthCheckConfig;
use crate::faults::{self, FaultOutcome};
use crate::util::clock;

/// The maximum delay before an endpoint that DNS added gets a checker.
const MEMBERSHIP_POLL_INTERVAL: Duration = Duration::from_millis(500);

impl Upstream {
    /// Runs one checker task for each endpoint, if the upstream has health checks.
    #[expect(clippy::mutable_key_type, reason = "an `Endpoint` hashes only its immutable id")]
    pub(crate) async fn run_health_checks(self: Arc<Self>) {
        let Some(health) = &self.settings.health else { return };
        let mut tasks = JoinSet::new();
        let mut checkers = HashMap::<Endpoint, AbortHandle>::new();
        loop {
            let members = self.state.balancer.list_statuses();
            let mut previous_checkers = std::mem::take(&mut checkers);
            let member_count = members.len() as u32;
            for (index, EndpointStatus { endpoint, .. }) in (0..).zip(members) {
                let checker = previous_checkers.remove(&endpoint).unwrap_or_else(|| {
                    // Stagger the checks of a large upstream across the interval.
                    let offset =
                        (health.every.0 / member_count.max(100) * index).min(health.every.0);
                    tasks.spawn_local(self.clone().check_endpoint_periodically(
                        endpoint.clone(),
                        health.clone(),
                        offset,
                    ))
                });
                checkers.insert(endpoint, checker);
            }
            for checker in previous_checkers.values() {
                checker.abort();
            }
            while tasks.try_join_next().is_some() {}
            tokio::time::sleep(MEMBERSHIP_POLL_INTERVAL).await;
        }
    }

    async fn check_endpoint_periodically(
        self: Arc<Self>,
        endpoint: Endpoint,
        health: HealthCheckConfig,
        offset: Duration,
    ) {
        tokio::time::sleep(offset).await;
        let mut checker =
            Checker::new(&endpoint, &health, self.settings.protocol, &self.check_headers);
        let mut ticks = interval(health.every.0);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let check = async {
                let effect = self
                    .state
                    .faults
                    .lock()
                    .find_request_effect(endpoint.name(), &HeaderMap::new());
                if let Some(effect) = effect {
                    match faults::apply_to_request(effect).await {
                        FaultOutcome::Proceed => {}
                        FaultOutcome::Respond(response) => {
                            return is_healthy_status(response.status());
                        }
                        FaultOutcome::Fail(_) => return false,
                    }
                }
                checker.run_check().await
            };
            let is_healthy = timeout(health.timeout.0, check).await.unwrap_or(false);
            self.state.balancer.lock().record_health_check(clock::now(), &endpoint, is_healthy);
        }
    }
}
