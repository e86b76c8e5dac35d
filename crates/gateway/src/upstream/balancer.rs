//! The load balancer that all workers share, with RAII guards for in-flight attempts.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};
use seawall_policy::balance::{
    self, Balancer, BalancerOptions, BalancerSnapshot, EjectionReason, EndpointSnapshot,
    PickContext,
};
use seawall_policy::{Outcome, Time, hash};
use seawall_wire::ConnectTarget;

use super::server_detector::ServerDetector;
use crate::util::clock;

/// One resolved address of one upstream. Its id is stable across reloads, so its health state is
/// preserved.
#[derive(Clone)]
pub(crate) struct Endpoint {
    id: u64,
    inner: Arc<EndpointInner>,
}

struct EndpointInner {
    name: String,
    target: ConnectTarget,
    server_detector: ServerDetector,
}

impl Endpoint {
    pub(super) fn new(upstream_name: &str, target: ConnectTarget) -> Self {
        let name = target.address.to_string();
        let id = hash::hash_key(format!("{upstream_name} {name}").as_bytes());
        Self {
            id,
            inner: Arc::new(EndpointInner {
                name,
                target,
                server_detector: ServerDetector::default(),
            }),
        }
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn name(&self) -> &str {
        &self.inner.name
    }

    pub(crate) fn target(&self) -> &ConnectTarget {
        &self.inner.target
    }

    pub(crate) fn get_server_detector(&self) -> &ServerDetector {
        &self.inner.server_detector
    }
}

impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Endpoint {}

impl Hash for Endpoint {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

/// The status of an endpoint, copied so that the balancer's lock is not held while it is displayed.
pub(crate) struct EndpointStatus {
    pub endpoint: Endpoint,
    pub zone: Option<String>,
    pub ejection_reason: Option<EjectionReason>,
    pub traffic_ratio: f32,
    pub in_flight: u32,
    pub latency: Option<Duration>,
    pub unanswered_since: Option<Time>,
}

pub(crate) struct SharedBalancer(Mutex<Balancer<Endpoint>>);

impl Default for SharedBalancer {
    fn default() -> Self {
        Self(Mutex::new(Balancer::new(BalancerOptions::default())))
    }
}

impl SharedBalancer {
    /// Locks the balancer. Workers block while the guard is held.
    pub(crate) fn lock(&self) -> MutexGuard<'_, Balancer<Endpoint>> {
        self.0.lock()
    }

    pub(super) fn configure(&self, options: BalancerOptions) {
        self.lock().reconfigure(clock::now(), options);
    }

    pub(crate) fn capture_snapshot(&self) -> BalancerSnapshot {
        self.lock().capture_snapshot(clock::now(), |endpoint| endpoint.name().into())
    }

    pub(crate) fn restore_snapshot(&self, snapshot: &BalancerSnapshot) {
        self.lock().restore_snapshot(clock::now(), snapshot, |endpoint| endpoint.name().into());
    }

    pub(crate) fn pick_endpoint(
        &self,
        now: Time,
        rng: &mut Rng,
        context: PickContext<'_, Endpoint>,
    ) -> Option<InFlightGuard<'_>> {
        let attempt = self.lock().pick(now, rng, context)?;
        Some(InFlightGuard {
            balancer: self,
            endpoint: attempt.endpoint().clone(),
            attempt: Some(attempt),
        })
    }

    /// Starts an attempt on `endpoint` without balancing. Returns `None` if it has been removed or
    /// ejected.
    pub(crate) fn pick_pinned(
        &self,
        now: Time,
        endpoint: &Endpoint,
        context: PickContext<'_, Endpoint>,
    ) -> Option<InFlightGuard<'_>> {
        let mut balancer = self.lock();
        balancer
            .iter_snapshots()
            .find(|status| status.endpoint == endpoint && status.ejection_reason.is_none())?;
        let attempt = balancer.resume_attempt(now, endpoint, context)?;
        Some(InFlightGuard { balancer: self, endpoint: endpoint.clone(), attempt: Some(attempt) })
    }

    pub(crate) fn list_statuses(&self) -> Vec<EndpointStatus> {
        let copy_status = |status: EndpointSnapshot<'_, Endpoint>| EndpointStatus {
            endpoint: status.endpoint.clone(),
            zone: status.zone.map(Into::into),
            ejection_reason: status.ejection_reason,
            traffic_ratio: status.traffic_ratio,
            in_flight: status.in_flight,
            latency: status.latency,
            unanswered_since: status.unanswered_since,
        };
        self.lock().iter_snapshots().map(copy_status).collect()
    }

    pub(crate) fn has_alternative(&self, context: &PickContext<'_, Endpoint>) -> bool {
        self.lock().has_untried_endpoint(context)
    }
}

/// Counts one attempt as in flight on its endpoint. `Drop` reports an unfinished attempt as
/// `Abandoned`, which means that the client disconnected.
pub(crate) struct InFlightGuard<'a> {
    balancer: &'a SharedBalancer,
    endpoint: Endpoint,
    attempt: Option<balance::InFlightAttempt<Endpoint>>,
}

impl InFlightGuard<'_> {
    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub(crate) fn finish(&mut self, now: Time, outcome: Outcome, is_unreachable: bool) {
        match self.attempt.take() {
            Some(attempt) if is_unreachable => {
                self.balancer.lock().record_connect_failure(now, attempt)
            }
            Some(attempt) => self.balancer.lock().finish_attempt(now, attempt, outcome),
            None => {}
        }
    }

    /// Counts a finished attempt as in flight again, on the same endpoint.
    pub(crate) fn resume(&mut self, now: Time, context: PickContext<'_, Endpoint>) {
        if self.attempt.is_none() {
            self.attempt = self.balancer.lock().resume_attempt(now, &self.endpoint, context);
        }
    }

    pub(crate) fn exclude_from_latency(&mut self) {
        if let Some(attempt) = &mut self.attempt {
            attempt.exclude_from_latency();
        }
    }

    /// Extracts the attempt, for an owner that must pass it back to the balancer.
    pub(crate) fn detach(&mut self) -> Option<balance::InFlightAttempt<Endpoint>> {
        self.attempt.take()
    }
}

impl Drop for InFlightGuard<'_> {
    fn drop(&mut self) {
        if self.attempt.is_some() {
            self.finish(clock::now(), Outcome::Abandoned, false);
        }
    }
}
