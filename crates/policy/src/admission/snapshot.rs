//! What a controller has learned, in the form that a binary upgrade passes to the new process.

use serde::{Deserialize, Serialize};

use super::baseline::Baseline;
use super::limits::{Congestion, Limits};
use super::standby::StandbyLimit;
use super::stream_timing::StreamProfile;
use crate::Time;
use crate::request_class::RequestClass;

/// The baselines and limits of a [`Controller`](super::Controller). It contains no timestamp.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Snapshot {
    classes: Vec<ClassSnapshot>,
    groups: Vec<GroupSnapshot>,
    backpressure_limit: Option<u32>,
}

#[derive(Clone, Serialize, Deserialize)]
struct ClassSnapshot {
    id: RequestClass,
    baseline: Baseline,
    baseline_skew: f64,
    hold_seconds: f64,
    standby: StandbyLimit,
    stream_profile: StreamProfile,
    has_backpressure: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct GroupSnapshot {
    members: Vec<RequestClass>,
    limit: u32,
}

impl Snapshot {
    pub(super) fn capture(limits: &Limits) -> Self {
        let classes = limits.table.classes.iter().filter_map(|class| {
            let mut baseline =
                class.history.get_baseline().filter(|_| class.history.is_established)?;
            if let Some(group) = limits.get_group(class) {
                baseline.estimate.log_latency += group.limit.baseline.estimate.log_latency;
            }
            Some(ClassSnapshot {
                id: class.id,
                baseline,
                baseline_skew: class.baseline_skew,
                hold_seconds: class.hold_seconds,
                standby: class.standby,
                stream_profile: class.history.stream_profile,
                has_backpressure: class.has_backpressure,
            })
        });
        let groups = (limits.groups.values())
            .filter(|group| group.get_congestion() != Congestion::Unproven)
            .map(|group| GroupSnapshot {
                members: group.members.iter().map(|&index| limits.get_class(index).id).collect(),
                limit: group.limit.get_outside_probe(),
            });
        Self {
            classes: classes.collect(),
            groups: groups.collect(),
            backpressure_limit: limits.backpressure.get(),
        }
    }

    /// Applies the snapshot to the classes that have no baseline and no request yet.
    pub(super) fn restore(&self, now: Time, limits: &mut Limits) {
        for snapshot in &self.classes {
            let index = limits.table.find_or_insert(now, snapshot.id);
            let class = limits.get_class_mut(index);
            if !class.history.has_baseline() && class.permit_count == 0 {
                class.history.set_baseline(Some(snapshot.baseline));
                class.history.is_established = true;
                class.history.stream_profile = snapshot.stream_profile;
                class.baseline_skew = snapshot.baseline_skew;
                class.hold_seconds = snapshot.hold_seconds;
                class.standby = snapshot.standby;
                class.has_backpressure = snapshot.has_backpressure;
            }
        }
        for snapshot in &self.groups {
            let mut group_id = None;
            for &id in &snapshot.members {
                let index = limits.table.find_or_insert(now, id);
                let class = limits.get_class(index);
                if class.history.has_baseline() && class.group_id.is_none() {
                    let group_id = *group_id.get_or_insert_with(|| limits.create_group(now, index));
                    limits.add_member(now, group_id, index);
                }
            }
            if let Some(group) = group_id.and_then(|id| limits.groups.get_mut(&id)) {
                group.start_limiting(now, &mut limits.table.classes, snapshot.limit);
            }
        }
        if let Some(limit) = self.backpressure_limit {
            limits.backpressure.set_limit(now, limit.max(1));
        }
    }
}
