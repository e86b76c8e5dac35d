//! The configuration of a balancer, and the inputs of a pick.

use std::time::Duration;

use super::ClassKey;

/// The load balancing algorithm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Strategy {
    /// Power of two choices: a weighted sample, replaced by a second sample only if that has a
    /// clearly lower cost. Long-lived requests use weighted least connections.
    #[default]
    LeastLoad,
    /// Weighted round robin.
    RoundRobin,
    /// Consistent hashing of the request's key, across all zones. A request without a key uses
    /// [`LeastLoad`](Self::LeastLoad).
    Hash {
        /// A key is never sent to an endpoint other than its owner.
        strict: bool,
    },
}

/// The load balancing settings of one upstream.
#[derive(Clone, Debug, PartialEq)]
pub struct BalancerOptions {
    /// The load balancing algorithm.
    pub strategy: Strategy,
    /// The gateway's own zone, whose endpoints are preferred.
    pub local_zone: Option<String>,
    /// Whether active health checks apply. Disabling them discards their results.
    pub uses_health_checks: bool,
    /// How long an added or restored endpoint takes to reach its full weight.
    pub slow_start: Duration,
    /// An ejection for errors or latency never raises the ratio of ejected endpoints above this.
    pub max_ejected_ratio: f64,
    /// The maximum interval between recovery probes of an ejected endpoint.
    pub max_probe_backoff: Duration,
}

impl Default for BalancerOptions {
    fn default() -> Self {
        Self {
            strategy: Strategy::default(),
            local_zone: None,
            uses_health_checks: false,
            slow_start: Duration::from_secs(10),
            max_ejected_ratio: 0.7,
            max_probe_backoff: Duration::from_secs(30),
        }
    }
}

/// The configuration of one endpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BalancerEndpoint<E> {
    /// The caller's handle.
    pub endpoint: E,
    /// Determines which keys it owns: [`crate::hash::hash_key`] of a name that all gateways share.
    pub identity: u64,
    /// Its relative weight. Zero counts as one.
    pub weight: u32,
    /// Its zone. An endpoint without one is local to every gateway.
    pub zone: Option<String>,
    /// It receives traffic only when the other endpoints cannot serve.
    pub is_standby: bool,
}

/// The properties of a request that affect [`super::Balancer::pick`].
#[derive(Debug)]
pub struct PickContext<'a, E> {
    /// For [`Strategy::Hash`]: [`crate::hash::hash_key`] of the request's shard key.
    pub hash_key: Option<u64>,
    /// The endpoints that this request has already tried.
    pub tried_endpoints: &'a [E],
    /// The request is not idempotent.
    pub is_write: bool,
    /// The request is idempotent but changes state, as PUT and DELETE do.
    pub is_idempotent_write: bool,
    /// The request asks for a tunnel or an event stream.
    pub expects_stream: bool,
    /// The request's class, from which other long-lived requests are recognized.
    pub class: ClassKey,
}

impl<E> Default for PickContext<'_, E> {
    fn default() -> Self {
        Self {
            hash_key: None,
            tried_endpoints: &[],
            is_write: false,
            is_idempotent_write: false,
            expects_stream: false,
            class: ClassKey::default(),
        }
    }
}
