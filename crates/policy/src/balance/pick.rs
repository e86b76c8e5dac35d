//! Picks the endpoint for one attempt.

use std::hash::Hash;
use std::time::Duration;

use fastrand::Rng;

use super::endpoint::Endpoint;
use super::{Balancer, EjectionReason, InFlightAttempt, PickContext, RoutingMode, Strategy};
use crate::Time;

/// Random samples before a retry falls back to scanning all endpoints.
const MAX_SAMPLE_COUNT: usize = 4;
/// While probes fail, one is allowed after this many requests or after [`PROBE_INTERVAL`],
/// whichever comes first.
const REQUESTS_PER_PROBE: u32 = 100;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Rate limiter for the recovery probes of a whole upstream, so that a large failed zone costs few
/// requests.
#[derive(Debug, Default)]
pub(super) struct RecoveryProbeLimiter {
    /// The indexes of the endpoints that are due for a probe: by a read, then by a write.
    pub(super) due_endpoints: [Vec<usize>; 2],
    requests_until_probe: u32,
    next_probe_at: Time,
}

impl RecoveryProbeLimiter {
    /// Allows the next probe immediately, after one has succeeded.
    pub(super) fn allow_next_probe(&mut self) {
        self.requests_until_probe = 0;
    }
}

impl<E: Clone + Eq + Hash> Balancer<E> {
    /// Picks an endpoint. Returns `None` if there are no endpoints, if a retry has no usable
    /// endpoint left, or if the owner of a strictly hashed key was already tried or fails its
    /// health checks.
    pub fn pick(
        &mut self,
        now: Time,
        rng: &mut Rng,
        context: PickContext<'_, E>,
    ) -> Option<InFlightAttempt<E>> {
        let (index, is_probe) =
            if self.has_single_healthy_endpoint() && context.tried_endpoints.is_empty() {
                (0, false)
            } else {
                let index = self.pick_index(now, rng, &context)?;
                (index, self.record_sent(now, index, &context))
            };
        Some(self.start_attempt(now, index, &context, is_probe))
    }

    /// Starts a new attempt on an `endpoint` that already has the request, as when a slow upload
    /// ends, so that the client's time does not count as endpoint latency. Returns `None` if the
    /// endpoint was removed.
    pub fn resume_attempt(
        &mut self,
        now: Time,
        endpoint: &E,
        context: PickContext<'_, E>,
    ) -> Option<InFlightAttempt<E>> {
        let index = *self.endpoint_indexes.get(endpoint)?;
        let is_probe =
            !self.has_single_healthy_endpoint() && self.record_sent(now, index, &context);
        Some(self.start_attempt(now, index, &context, is_probe))
    }

    fn start_attempt(
        &mut self,
        now: Time,
        index: usize,
        context: &PickContext<'_, E>,
        is_probe: bool,
    ) -> InFlightAttempt<E> {
        let is_long_lived_class = self.long_lived_classes.contains(context.class);
        let is_long_lived = context.expects_stream || is_long_lived_class;
        let picked = &mut self.endpoints[index];
        picked.long_lived_count += u32::from(is_long_lived);
        picked.in_flight = picked.in_flight.saturating_add(1);
        let is_hashed = matches!(self.options.strategy, Strategy::Hash { .. });
        InFlightAttempt {
            endpoint: picked.config.endpoint.clone(),
            index: index as u32,
            class: context.class,
            generation: picked.generation,
            sent_at: now,
            hash_key: context.hash_key.filter(|_| is_hashed),
            is_write: context.is_write,
            is_retry: !context.tried_endpoints.is_empty(),
            is_probe,
            is_long_lived,
            is_classified: false,
            is_timed: !is_long_lived_class,
            has_head: false,
        }
    }

    /// Whether a retry with `context` would find an endpoint.
    pub fn has_untried_endpoint(&self, context: &PickContext<'_, E>) -> bool {
        match (self.options.strategy, context.hash_key) {
            (Strategy::Hash { strict: true }, Some(key)) => {
                self.get_key_owner(key, context).is_some()
            }
            _ => self.endpoints.iter().any(|endpoint| is_fallback(endpoint, context)),
        }
    }

    fn pick_index(
        &mut self,
        now: Time,
        rng: &mut Rng,
        context: &PickContext<'_, E>,
    ) -> Option<usize> {
        self.probe_limiter.requests_until_probe =
            self.probe_limiter.requests_until_probe.saturating_sub(1);
        let may_probe = context.tried_endpoints.is_empty()
            && (self.probe_limiter.requests_until_probe == 0
                || now >= self.probe_limiter.next_probe_at);
        let picked = match (self.options.strategy, context.hash_key) {
            (Strategy::Hash { strict: true }, Some(key)) => {
                return self.get_key_owner(key, context);
            }
            (Strategy::Hash { .. }, Some(key)) => self.ring.iter_from(key).find(|&index| {
                let endpoint = &self.endpoints[index];
                let may_probe_endpoint = may_probe && !endpoint.config.is_standby;
                is_eligible(endpoint, context)
                    && (endpoint.traffic_ratio > 0.0
                        || (may_probe_endpoint
                            && endpoint.health.is_probe_due(now, context.is_write)))
            }),
            _ if may_probe && let Some(index) = self.pick_probe(now, rng, context) => Some(index),
            (Strategy::RoundRobin, _) if context.tried_endpoints.is_empty() => {
                self.pick_round_robin(context)
            }
            _ if context.expects_stream || self.long_lived_classes.contains(context.class) => {
                self.pick_least_connections(rng, context)
            }
            _ => self.pick_p2c(now, rng, context),
        };
        picked.or_else(|| self.pick_fallback(rng, context))
    }

    fn pick_round_robin(&mut self, context: &PickContext<'_, E>) -> Option<usize> {
        (0..self.endpoints.len()).find_map(|_| {
            self.round_robin_counter = self.round_robin_counter.wrapping_add(1);
            self.alias_table
                .select_round_robin(self.round_robin_counter)
                .filter(|&index| is_eligible(&self.endpoints[index], context))
        })
    }

    /// The endpoint that owns `key`. No other can serve the key, so only health checks exclude it.
    fn get_key_owner(&self, key: u64, context: &PickContext<'_, E>) -> Option<usize> {
        let index =
            self.ring.iter_from(key).find(|&index| !self.endpoints[index].config.is_standby)?;
        let owner = &self.endpoints[index];
        let is_down = owner.health.get_ejection_reason()
            == Some(EjectionReason::FailedHealthChecks)
            && self.mode != RoutingMode::AllUnhealthy;
        (!is_down && is_untried(owner, context)).then_some(index)
    }

    fn pick_probe(
        &mut self,
        now: Time,
        rng: &mut Rng,
        context: &PickContext<'_, E>,
    ) -> Option<usize> {
        let due_indexes = &mut self.probe_limiter.due_endpoints[usize::from(context.is_write)];
        let index = due_indexes.swap_remove(rng.choice(0..due_indexes.len())?);
        let endpoint = &self.endpoints[index];
        (endpoint.health.is_probe_due(now, context.is_write) && is_eligible(endpoint, context))
            .then_some(index)
    }

    /// A random eligible endpoint, weighted by traffic ratio.
    pub(super) fn sample_eligible(
        &self,
        rng: &mut Rng,
        context: &PickContext<'_, E>,
    ) -> Option<usize> {
        (0..MAX_SAMPLE_COUNT)
            .filter_map(|_| self.alias_table.sample(rng.u64(..)))
            .find(|&index| is_eligible(&self.endpoints[index], context))
    }

    /// Power of two choices, with weighted samples. The first sample wins unless the second is
    /// clearly cheaper, which preserves the configured weights.
    fn pick_p2c(&self, now: Time, rng: &mut Rng, context: &PickContext<'_, E>) -> Option<usize> {
        let is_candidate = |&index: &usize| is_eligible(&self.endpoints[index], context);
        let first = self.sample_eligible(rng, context)?;
        let second = self.alias_table.sample_other(rng.u64(..), first).filter(is_candidate);
        let is_cheaper =
            |&other: &usize| self.endpoints[first].is_costlier_than(&self.endpoints[other], now);
        second.filter(is_cheaper).or(Some(first))
    }

    /// The best remaining endpoint for a retry, whatever its traffic ratio. A random start index
    /// breaks ties.
    fn pick_fallback(&self, rng: &mut Rng, context: &PickContext<'_, E>) -> Option<usize> {
        let count = self.endpoints.len();
        let start = rng.choice(0..count)?;
        ((start..count).chain(0..start))
            .filter(|&index| is_fallback(&self.endpoints[index], context))
            .min_by_key(|&index| {
                let endpoint = &self.endpoints[index];
                (!endpoint.health.is_healthy(), endpoint.tier)
            })
    }

    /// Records that a request is sent to the endpoint, and returns whether it is a recovery probe.
    fn record_sent(&mut self, now: Time, index: usize, context: &PickContext<'_, E>) -> bool {
        let endpoint = &mut self.endpoints[index];
        if endpoint.health.is_healthy() {
            // No prompt response is expected to a long poll.
            if !self.long_lived_classes.contains(context.class) {
                endpoint.stats.unanswered.record_sent(now);
                self.unanswered_by_zone[endpoint.zone_index].record_sent(now);
            }
            return false;
        }
        let is_probe = context.tried_endpoints.is_empty()
            && endpoint.health.is_probe_due(now, context.is_write);
        if is_probe {
            endpoint.health.schedule_next_probe(now, &self.options);
            self.probe_limiter.requests_until_probe = REQUESTS_PER_PROBE;
            self.probe_limiter.next_probe_at = now + PROBE_INTERVAL;
        }
        is_probe
    }
}

fn is_untried<E: Eq>(endpoint: &Endpoint<E>, context: &PickContext<'_, E>) -> bool {
    !context.tried_endpoints.contains(&endpoint.config.endpoint)
}

pub(super) fn is_eligible<E: Eq>(endpoint: &Endpoint<E>, context: &PickContext<'_, E>) -> bool {
    (!endpoint.is_excluded_from_reads || context.is_write || context.is_idempotent_write)
        && is_untried(endpoint, context)
}

fn is_fallback<E: Eq>(endpoint: &Endpoint<E>, context: &PickContext<'_, E>) -> bool {
    (endpoint.traffic_ratio > 0.0 || endpoint.is_responsive()) && is_eligible(endpoint, context)
}
