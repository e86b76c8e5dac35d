//! The state of alerts, and the notification of receivers. `admin::diagnosis` evaluates them.

mod receiver;

use parking_lot::Mutex;
use seawall_api::{AlertName, FiringAlert};
use seawall_policy::Time;
use seawall_policy::alert::{self, AlertSet};
use seawall_policy::diagnosis::{Cause, Finding};

pub(crate) use receiver::AlertReceivers;

use crate::util::clock;

type Alert = alert::Alert<Finding>;

/// The identity of an alert.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AlertKey {
    pub name: AlertName,
    pub subject: String,
    /// Whether the alert requires immediate action.
    pub is_urgent: bool,
}

/// A copy of the alert state, which includes recently resolved alerts.
struct AlertSnapshot {
    version: u64,
    alerts: Vec<(AlertKey, Alert)>,
}

#[derive(Default)]
pub(crate) struct AlertEvaluator {
    state: Mutex<AlertSet<AlertKey, Finding>>,
}

/// Returns `None` for a state that an operator or a deploy has chosen.
fn get_alert_name(cause: Cause) -> Option<AlertName> {
    Some(match cause {
        Cause::BreakerOpen => AlertName::BreakerOpen,
        Cause::CacheRedisDown => AlertName::CacheRedisDown,
        Cause::CanaryRolledBack => AlertName::CanaryRolledBack,
        Cause::CapacityHigh => AlertName::CapacityHigh,
        Cause::CertificateExpiring => AlertName::CertificateExpiring,
        Cause::CertificateNotRenewed => AlertName::CertificateNotRenewed,
        Cause::ClassFailing => AlertName::ClassFailing,
        Cause::ClassHanging => AlertName::ClassHanging,
        Cause::ClassSlow => AlertName::ClassSlow,
        Cause::ClientsDenied => AlertName::ClientsDenied,
        Cause::CriticalRouteFailing | Cause::RouteFailing => AlertName::RouteFailing,
        Cause::DependencyDown => AlertName::DependencyDown,
        Cause::DrainOverload | Cause::UpstreamOverloaded => AlertName::UpstreamOverloaded,
        Cause::EndpointsEjected | Cause::EndpointsLost | Cause::UpstreamDown => {
            AlertName::EndpointsEjected
        }
        Cause::FastBurn => AlertName::FastBurn,
        Cause::GatewayCpu => AlertName::GatewayCpu,
        Cause::GatewayDescriptors => AlertName::GatewayDescriptors,
        Cause::GatewayDisk => AlertName::GatewayDisk,
        Cause::GatewayLost => AlertName::GatewayLost,
        Cause::HeavyCaller => AlertName::HeavyCaller,
        Cause::LimitRejecting => AlertName::LimitRejecting,
        Cause::NodeDown => AlertName::NodeDown,
        Cause::RedisDown => AlertName::RedisDown,
        Cause::ReloadRejected => AlertName::ReloadRejected,
        Cause::ReplicaLagging => AlertName::ReplicaLagging,
        Cause::RpoAtRisk => AlertName::RpoAtRisk,
        Cause::RtoMissed => AlertName::RtoMissed,
        Cause::SlowBurn => AlertName::SlowBurn,
        Cause::SplitBrain => AlertName::SplitBrain,
        Cause::UpstreamFailing => AlertName::UpstreamFailing,
        Cause::UpstreamSlow => AlertName::UpstreamSlow,
        Cause::UpstreamUnresponsive => AlertName::UpstreamUnresponsive,
        Cause::WritesDeadLettered => AlertName::WritesDeadLettered,
        Cause::EndpointsDrained
        | Cause::NotReady
        | Cause::RouteDegraded
        | Cause::UntrustedProxy => {
            return None;
        }
    })
}

impl AlertEvaluator {
    /// Raises an alert for each of `findings`, and resolves those that have been absent for long.
    pub(crate) fn update(&self, now: Time, findings: impl Iterator<Item = Finding>) {
        let conditions = findings.filter_map(|finding| {
            let key = AlertKey {
                name: get_alert_name(finding.cause)?,
                subject: finding.subject.clone(),
                is_urgent: finding.is_urgent,
            };
            Some((key, finding))
        });
        let mut state = self.state.lock();
        state.update(now, conditions);
        state.resolve_superseded(now, Finding::supersedes);
    }

    /// Returns the finding and the start of each unresolved alert. An urgent alert hides the
    /// warning that it has replaced.
    pub(crate) fn list_findings(&self) -> Vec<(Finding, Time)> {
        let mut alerts = self.take_snapshot().alerts;
        alerts.retain(|(_, alert)| alert.resolved_at.is_none());
        alerts.reverse();
        alerts.dedup_by_key(|(key, _)| (key.name, key.subject.clone()));
        alerts.into_iter().rev().map(|(_, alert)| (alert.condition, alert.started_at)).collect()
    }

    fn take_snapshot(&self) -> AlertSnapshot {
        let state = self.state.lock();
        AlertSnapshot {
            version: state.version(),
            alerts: state.iter().map(|(key, alert)| (key.clone(), alert.clone())).collect(),
        }
    }

    /// Returns the unresolved alerts.
    pub(crate) fn list_firing(&self) -> Vec<FiringAlert> {
        self.take_snapshot()
            .alerts
            .into_iter()
            .filter(|(_, alert)| alert.resolved_at.is_none())
            .map(|(key, alert)| FiringAlert {
                name: key.name,
                subject: key.subject,
                is_urgent: key.is_urgent,
                text: alert.condition.description,
                started_at: clock::to_timestamp(clock::to_wall(alert.started_at)),
            })
            .collect()
    }
}
