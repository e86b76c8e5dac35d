//! Alert state: derives firing and resolved alerts from the conditions that are currently true.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Time;

/// How long a condition must be absent before its alert resolves, so that a flapping condition
/// produces one alert.
const RESOLVE_DELAY: Duration = Duration::from_secs(5);

/// How long a resolved alert stays listed, for a receiver that was unavailable when it resolved.
const RESOLVED_RETENTION: Duration = Duration::from_mins(15);

/// Alert threshold for the ratio of requests that a rate limit rejects. Above it, the limit is too
/// low or a client is abusing it.
pub const MAX_REJECTED_RATIO: f64 = 0.001;

/// Whether a failover could lose more than `rpo` of writes. `lags_seconds` holds the replication
/// lag of each running replica.
pub fn is_rpo_at_risk(
    rpo: Duration,
    is_synchronous: bool,
    mut lags_seconds: impl Iterator<Item = f64>,
) -> bool {
    // A lag of zero shows only that no write is in transit at this instant.
    !is_synchronous && (rpo.is_zero() || lags_seconds.all(|lag| lag > rpo.as_secs_f64()))
}

/// A firing or recently resolved alert.
#[derive(Clone, Debug, PartialEq)]
pub struct Alert<V> {
    /// The latest description of the condition.
    pub condition: V,
    /// When the alert started firing.
    pub started_at: Time,
    /// When the alert resolved, or `None` while it is firing.
    pub resolved_at: Option<Time>,
    last_seen_at: Time,
}

/// Alerts by key.
///
/// This is level-triggered state and not a queue, so a slow or unavailable receiver costs no memory
/// and receives the current state when it recovers.
pub struct AlertSet<K, V> {
    by_key: BTreeMap<K, Alert<V>>,
    version: u64,
}

impl<K, V> Default for AlertSet<K, V> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), version: 0 }
    }
}

impl<K: Ord, V> AlertSet<K, V> {
    /// Updates the alerts from all `conditions` that are true at `now`, each with its description.
    pub fn update(&mut self, now: Time, conditions: impl IntoIterator<Item = (K, V)>) {
        for (key, condition) in conditions {
            let firing = self.by_key.get(&key).filter(|alert| alert.resolved_at.is_none());
            let started_at = firing.map(|alert| alert.started_at);
            self.version += u64::from(started_at.is_none());
            let alert = Alert {
                condition,
                started_at: started_at.unwrap_or(now),
                resolved_at: None,
                last_seen_at: now,
            };
            self.by_key.insert(key, alert);
        }
        self.by_key.retain(|_, alert| {
            if alert.resolved_at.is_none() && now - alert.last_seen_at >= RESOLVE_DELAY {
                alert.resolved_at = Some(now);
                self.version += 1;
            }
            alert.resolved_at.is_none_or(|resolved_at| now - resolved_at < RESOLVED_RETENTION)
        });
    }

    /// After [`Self::update`], resolves at once each alert whose condition is absent and that
    /// `supersedes(current, absent)` says a current one replaces.
    pub fn resolve_superseded(&mut self, now: Time, supersedes: impl Fn(&V, &V) -> bool) {
        let firing = self.by_key.values_mut().filter(|alert| alert.resolved_at.is_none());
        let (current, absent): (Vec<_>, Vec<_>) =
            firing.partition(|alert| alert.last_seen_at == now);
        for alert in absent {
            if current.iter().any(|other| supersedes(&other.condition, &alert.condition)) {
                alert.resolved_at = Some(now);
                self.version += 1;
            }
        }
    }

    /// A counter that increments when an alert starts firing or resolves.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Iterates over the firing and recently resolved alerts, in key order.
    pub fn iter(&self) -> impl Iterator<Item = (&K, &Alert<V>)> {
        self.by_key.iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rpo_requires_synchronous_commits_or_a_replica_with_low_lag() {
        let is_at_risk = |rpo_seconds, is_synchronous, lags: &[f64]| {
            is_rpo_at_risk(Duration::from_secs(rpo_seconds), is_synchronous, lags.iter().copied())
        };
        assert!(!is_at_risk(0, true, &[]));
        assert!(!is_at_risk(5, false, &[9.0, 1.0]));
        assert!(is_at_risk(0, false, &[0.0]));
        assert!(is_at_risk(5, false, &[9.0]));
        assert!(is_at_risk(5, false, &[]));
    }

    #[test]
    fn flapping_condition_fires_and_resolves_once() {
        let mut alerts = AlertSet::default();
        let at_second = |second| Time::default() + Duration::from_secs(second);
        for second in 0..100 {
            let is_down = second % 3 == 0 && second <= 30;
            alerts.update(at_second(second), is_down.then_some(("db", "down")));
        }
        let (_, alert) = alerts.iter().next().unwrap();
        assert_eq!(alert.started_at, at_second(0));
        assert_eq!(alert.resolved_at, Some(at_second(35)));
        assert_eq!(alerts.version(), 2);
        alerts.update(at_second(35) + RESOLVED_RETENTION, []);
        assert_eq!(alerts.iter().count(), 0);
    }
}
