//! Load balancing: picks an endpoint for each request, and avoids unhealthy endpoints and zones.
//!
//! The load distribution assigns each endpoint a ratio of the traffic from its weight, health and
//! zone. Picking samples by those ratios, and outlier detection turns results into ejections. Only
//! the distribution update visits every endpoint, and it runs on a tick or a health change.

mod alias_table;
mod endpoint;
mod endpoint_stats;
mod event;
mod health;
mod load_distribution;
mod long_lived;
mod options;
mod outlier_detection;
mod pick;
mod ring;
mod snapshot;

use std::collections::HashMap;
use std::hash::Hash;
use std::time::Duration;

use self::alias_table::AliasTable;
use self::endpoint::{Endpoint, EndpointStats, LocalityTier};
use self::endpoint_stats::UnansweredRequests;
pub use self::event::{BalancerEvent, EjectionReason, RoutingMode};
use self::health::Health;
pub use self::long_lived::ClassKey;
use self::long_lived::LongLivedClasses;
pub use self::options::{BalancerEndpoint, BalancerOptions, PickContext, Strategy};
use self::outlier_detection::UpstreamStats;
use self::pick::RecoveryProbeLimiter;
use self::ring::{HashRing, RingNode};
pub use self::snapshot::BalancerSnapshot;
use crate::Time;
use crate::event_queue::EventQueue;

/// The load balancer of one upstream. `E` is the caller's handle for an endpoint.
///
/// Invariant: if there are endpoints, at least one receives traffic, even if all are unhealthy.
#[derive(Debug)]
pub struct Balancer<E> {
    options: BalancerOptions,
    endpoints: Vec<Endpoint<E>>,
    endpoint_indexes: HashMap<E, usize>,
    last_generation: u64,
    /// A large zone is detectably unresponsive long before each of its endpoints has a backlog.
    unanswered_by_zone: Vec<UnansweredRequests>,
    zone_indexes: HashMap<ZoneKey, usize>,
    alias_table: AliasTable,
    ring: HashRing,
    round_robin_counter: u64,
    mode: RoutingMode,
    /// Whether one more endpoint may be ejected for errors or latency.
    can_eject_outlier: bool,
    upstream_stats: UpstreamStats,
    probe_limiter: RecoveryProbeLimiter,
    long_lived_classes: LongLivedClasses,
    events: EventQueue<BalancerEvent<E>>,
}

/// Standby endpoints form zones of their own.
#[derive(Debug, PartialEq, Eq, Hash)]
struct ZoneKey {
    name: Option<String>,
    is_standby: bool,
}

/// One attempt at one endpoint. It counts as load until it is passed back to the balancer.
#[derive(Debug)]
#[must_use]
pub struct InFlightAttempt<E> {
    endpoint: E,
    index: u32,
    class: ClassKey,
    generation: u64,
    sent_at: Time,
    hash_key: Option<u64>,
    is_write: bool,
    is_retry: bool,
    is_probe: bool,
    /// It is included in its endpoint's `long_lived_count`.
    is_long_lived: bool,
    /// It has incremented the score of its class.
    is_classified: bool,
    /// The time to its response head measures the endpoint.
    is_timed: bool,
    /// [`Balancer::record_response_head`] was called.
    has_head: bool,
}

impl<E> InFlightAttempt<E> {
    /// The endpoint that was picked.
    pub fn endpoint(&self) -> &E {
        &self.endpoint
    }

    /// Whether [`Balancer::mark_long_lived`] would have no effect.
    pub fn is_marked_long_lived(&self) -> bool {
        self.is_long_lived && self.is_classified
    }

    /// Takes no latency sample, as for a response that precedes the end of its upload.
    pub fn exclude_from_latency(&mut self) {
        self.is_timed = false;
    }
}

/// The current state of one endpoint.
#[derive(Debug)]
pub struct EndpointSnapshot<'a, E> {
    /// The caller's handle.
    pub endpoint: &'a E,
    /// The configured zone.
    pub zone: Option<&'a str>,
    /// Why it receives no regular traffic, or `None` if it is healthy.
    pub ejection_reason: Option<EjectionReason>,
    /// Its planned ratio of the traffic, from 0 to 1.
    pub traffic_ratio: f32,
    /// Attempts that were picked and have not finished, including tunnels and streams.
    pub in_flight: u32,
    /// The geometric mean of recent latencies. It is not measured for an upstream's only endpoint.
    pub latency: Option<Duration>,
    /// When the first request after its last response was sent, if several have been.
    pub unanswered_since: Option<Time>,
}

impl<E: Clone + Eq + Hash> Balancer<E> {
    /// Creates a balancer without endpoints.
    pub fn new(options: BalancerOptions) -> Self {
        Self {
            options,
            endpoints: Vec::new(),
            endpoint_indexes: HashMap::new(),
            last_generation: 0,
            unanswered_by_zone: Vec::new(),
            zone_indexes: HashMap::new(),
            alias_table: AliasTable::default(),
            ring: HashRing::default(),
            round_robin_counter: 0,
            mode: RoutingMode::Normal,
            can_eject_outlier: false,
            upstream_stats: UpstreamStats::default(),
            probe_limiter: RecoveryProbeLimiter::default(),
            long_lived_classes: LongLivedClasses::default(),
            events: EventQueue::new(),
        }
    }

    /// Replaces the endpoints. Those that remain keep their state, and duplicates are ignored.
    ///
    /// New endpoints get slow start, except the initial ones, whose load nothing else can take.
    pub fn set_endpoints(
        &mut self,
        now: Time,
        configs: impl IntoIterator<Item = BalancerEndpoint<E>>,
    ) {
        let mut previous: Vec<_> = self.endpoints.drain(..).map(Some).collect();
        let previous_indexes = std::mem::take(&mut self.endpoint_indexes);
        for config in configs {
            if self.endpoint_indexes.contains_key(&config.endpoint) {
                continue;
            }
            self.endpoint_indexes.insert(config.endpoint.clone(), self.endpoints.len());
            self.last_generation += 1;
            let previous_index = previous_indexes.get(&config.endpoint);
            let endpoint = match previous_index.and_then(|&index| previous[index].take()) {
                Some(existing) => Endpoint { config, ..existing },
                None if previous.is_empty() => {
                    Endpoint::new(config, self.last_generation, Health::default())
                }
                None => {
                    self.events.push(BalancerEvent::Added(config.endpoint.clone()));
                    Endpoint::new(config, self.last_generation, Health::with_slow_start(now))
                }
            };
            self.endpoints.push(endpoint);
        }
        for removed in previous.into_iter().flatten() {
            self.events.push(BalancerEvent::Removed(removed.config.endpoint));
        }
        self.rebuild_topology(now);
    }

    /// Replaces the options, and keeps the state of the endpoints.
    pub fn reconfigure(&mut self, now: Time, options: BalancerOptions) {
        self.options = options;
        if !self.options.uses_health_checks {
            for index in 0..self.endpoints.len() {
                self.update_health(now, index, |health, _| health.reset_health_checks());
            }
        }
        self.rebuild_topology(now);
    }

    /// Marks the endpoints whose replica is not fresh. They receive reads only if no other endpoint
    /// responds, and writes as usual.
    pub fn set_lagging(&mut self, now: Time, is_lagging: impl Fn(&E) -> bool) {
        for endpoint in &mut self.endpoints {
            endpoint.is_lagging = is_lagging(&endpoint.config.endpoint);
        }
        self.update_distribution(now);
    }

    /// Records the result of an active health check.
    pub fn record_health_check(&mut self, now: Time, endpoint: &E, is_healthy: bool) {
        if self.options.uses_health_checks
            && let Some(&index) = self.endpoint_indexes.get(endpoint)
            && self.update_health(now, index, |health, _| health.record_health_check(is_healthy))
        {
            self.update_distribution(now);
        }
    }

    /// Runs the periodic work that visits every endpoint. Call it about every 100 ms.
    pub fn tick(&mut self, now: Time) {
        self.upstream_stats.update(now, &self.endpoints);
        self.eject_unresponsive(now);
        self.update_distribution(now);
    }

    /// Removes and returns the pending events, oldest first.
    pub fn drain_events(&mut self) -> impl Iterator<Item = BalancerEvent<E>> {
        self.events.drain()
    }

    /// Iterates over the state of all endpoints, in configured order.
    pub fn iter_snapshots(&self) -> impl Iterator<Item = EndpointSnapshot<'_, E>> {
        self.endpoints.iter().map(|endpoint| EndpointSnapshot {
            endpoint: &endpoint.config.endpoint,
            zone: endpoint.config.zone.as_deref(),
            ejection_reason: endpoint.health.get_ejection_reason(),
            traffic_ratio: endpoint.traffic_ratio,
            in_flight: endpoint.in_flight,
            latency: endpoint.stats.latency.map(|mean| Duration::from_secs_f32(mean.as_seconds())),
            unanswered_since: endpoint.stats.unanswered.get_start_time(),
        })
    }

    /// Rebuilds the tiers, zones and hash ring, which depend only on the configuration.
    fn rebuild_topology(&mut self, now: Time) {
        let previous_indexes = std::mem::take(&mut self.zone_indexes);
        let previous_zones = std::mem::take(&mut self.unanswered_by_zone);
        for endpoint in &mut self.endpoints {
            endpoint.tier = LocalityTier::from_config(&endpoint.config, &self.options);
            let zone_key = ZoneKey {
                name: endpoint.config.zone.clone(),
                is_standby: endpoint.config.is_standby,
            };
            endpoint.zone_index =
                *self.zone_indexes.entry(zone_key).or_insert_with_key(|zone_key| {
                    let previous =
                        previous_indexes.get(zone_key).map(|&index| previous_zones[index]);
                    self.unanswered_by_zone.push(previous.unwrap_or_default());
                    self.unanswered_by_zone.len() - 1
                });
        }
        if let [only] = &mut self.endpoints[..] {
            // A single endpoint is not measured, so its stats would be stale when another is added.
            only.stats = EndpointStats::default();
            self.unanswered_by_zone[only.zone_index].reset();
        }
        let to_ring_node = |endpoint: &Endpoint<E>| RingNode {
            identity: endpoint.config.identity,
            weight: endpoint.get_weight(),
        };
        self.ring.set_nodes(match self.options.strategy {
            Strategy::Hash { .. } => self.endpoints.iter().map(to_ring_node).collect(),
            _ => Vec::new(),
        });
        self.update_distribution(now);
    }

    /// Applies `update` and emits an event if the health changed. All health changes go through
    /// this method. Returns `true` on a change, after which the load distribution is stale.
    fn update_health(
        &mut self,
        now: Time,
        index: usize,
        update: impl FnOnce(&mut Health, &BalancerOptions),
    ) -> bool {
        let endpoint = &mut self.endpoints[index];
        let previous_reason = endpoint.health.get_ejection_reason();
        update(&mut endpoint.health, &self.options);
        let handle = &endpoint.config.endpoint;
        match (previous_reason, endpoint.health.get_ejection_reason()) {
            (Some(reason), None) => {
                self.events.push(BalancerEvent::Restored(handle.clone(), reason));
                endpoint.health.begin_slow_start(now);
                endpoint.stats = EndpointStats::default();
                self.unanswered_by_zone[endpoint.zone_index].reset();
            }
            (_, Some(reason)) if previous_reason != Some(reason) => {
                self.events.push(BalancerEvent::Ejected(handle.clone(), reason));
            }
            _ => return false,
        }
        true
    }

    /// The index of the endpoint of `attempt`, unless it was removed.
    fn find_endpoint_index(&self, attempt: &InFlightAttempt<E>) -> Option<usize> {
        let is_same_endpoint = |&index: &usize| {
            self.endpoints
                .get(index)
                .is_some_and(|endpoint| endpoint.generation == attempt.generation)
        };
        let lookup_index =
            || self.endpoint_indexes.get(&attempt.endpoint).copied().filter(is_same_endpoint);
        Some(attempt.index as usize).filter(is_same_endpoint).or_else(lookup_index)
    }

    /// Whether the only endpoint is healthy, so that there is nothing to pick or compare.
    fn has_single_healthy_endpoint(&self) -> bool {
        matches!(&self.endpoints[..], [only] if only.health.is_healthy())
    }
}
