//! Long-lived attempts: tunnels, streams and long polls.
//!
//! They are balanced by least connections, separately from short requests. A request's headers
//! announce a tunnel or an event stream. Other kinds are learned for each request class.

use std::hash::Hash;

use fastrand::Rng;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::pick::is_eligible;
use super::{Balancer, InFlightAttempt, PickContext};
use crate::request_class::RequestClass;

const MAX_CLASS_COUNT: usize = 64;
/// A class is long-lived from this score on.
const LONG_LIVED_SCORE: u8 = 3;
const MAX_SCORE: u8 = 8;

/// A 32-bit hash of a request class. A collision affects only how two classes are balanced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ClassKey(u32);

impl From<RequestClass> for ClassKey {
    fn from(class: RequestClass) -> Self {
        Self(std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, class) as u32)
    }
}

/// A saturating counter for each class: long-lived attempts increment it, and short ones decrement
/// it. A class at zero is removed, so the table is empty for most upstreams.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct LongLivedClasses {
    scores: FxHashMap<ClassKey, u8>,
}

impl LongLivedClasses {
    pub(super) fn contains(&self, class: ClassKey) -> bool {
        self.scores.get(&class).is_some_and(|&score| score >= LONG_LIVED_SCORE)
    }

    /// A full table decrements every score instead, as the Misra-Gries summary does.
    pub(super) fn record_long(&mut self, class: ClassKey) {
        if self.scores.len() < MAX_CLASS_COUNT || self.scores.contains_key(&class) {
            let score = self.scores.entry(class).or_default();
            *score = score.saturating_add(1).min(MAX_SCORE);
        } else {
            self.scores.retain(|_, score| {
                *score = score.saturating_sub(1);
                *score > 0
            });
        }
    }

    pub(super) fn record_short(&mut self, class: ClassKey) {
        match self.scores.get_mut(&class) {
            Some(score @ 2..) => *score -= 1,
            Some(_) => drop(self.scores.remove(&class)),
            None => {}
        }
    }
}

impl<E: Clone + Eq + Hash> Balancer<E> {
    /// Records that `attempt` has become a tunnel or a stream. It remains in flight, but no longer
    /// diverts short requests from its endpoint.
    pub fn mark_long_lived(&mut self, attempt: &mut InFlightAttempt<E>) {
        if !std::mem::replace(&mut attempt.is_classified, true) {
            self.long_lived_classes.record_long(attempt.class);
        }
        if !std::mem::replace(&mut attempt.is_long_lived, true)
            && let Some(index) = self.find_endpoint_index(attempt)
        {
            self.endpoints[index].long_lived_count += 1;
        }
    }

    /// Weighted least connections over all endpoints, so that a new endpoint fills up.
    ///
    /// A weighted random sample wins ties. It is also the only way to pick an endpoint whose last attempt
    /// failed, which may have the fewest only because it fails fast.
    pub(super) fn pick_least_connections(
        &self,
        rng: &mut Rng,
        context: &PickContext<'_, E>,
    ) -> Option<usize> {
        let sampled_index = self.sample_eligible(rng, context)?;
        let candidates = (0..self.endpoints.len()).filter(|&index| {
            let endpoint = &self.endpoints[index];
            endpoint.traffic_ratio > 0.0
                && !endpoint.stats.last_attempt_failed
                && is_eligible(endpoint, context)
        });
        let compute_load = |index: usize| {
            self.endpoints[index].long_lived_count as f32 / self.endpoints[index].traffic_ratio
        };
        std::iter::once(sampled_index)
            .chain(candidates)
            .min_by(|&left, &right| compute_load(left).total_cmp(&compute_load(right)))
    }
}
