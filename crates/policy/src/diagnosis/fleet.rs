//! Findings about gateways whose heartbeats have stopped.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Cause, Finding, MemberSample, NextStep};
use crate::Time;

/// Heartbeats are sent once per second.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);
/// A gateway that is not replaced is reported for this long.
const LOSS_RETENTION: Duration = Duration::from_mins(15);

struct Member {
    sent_at_seconds: i64,
    /// When `sent_at_seconds` last changed, by this gateway's clock.
    heard_at: Time,
    is_leaving: bool,
}

impl Member {
    fn is_lost(&self, now: Time) -> bool {
        !self.is_leaving && now - self.heard_at >= HEARTBEAT_TIMEOUT
    }
}

#[derive(Default)]
pub(super) struct FleetHistory {
    members: BTreeMap<String, Member>,
}

impl FleetHistory {
    pub(super) fn diagnose(&mut self, now: Time, samples: Option<&[MemberSample]>) -> Vec<Finding> {
        // Without Redis, nothing is known about the others.
        let Some(samples) = samples else {
            self.members.clear();
            return Vec::new();
        };
        for &MemberSample { ref name, sent_at_seconds, is_leaving } in samples {
            match self.members.get_mut(name) {
                Some(member) if member.sent_at_seconds == sent_at_seconds => {
                    member.is_leaving |= is_leaving;
                    continue;
                }
                Some(_) => {}
                None => self.replace_oldest(now),
            }
            self.members
                .insert(name.clone(), Member { sent_at_seconds, heard_at: now, is_leaving });
        }
        self.members.retain(|_, member| now - member.heard_at < LOSS_RETENTION);
        let live_members =
            self.members.values().filter(|member| !member.is_leaving && !member.is_lost(now));
        let live_count = live_members.count();
        let lost_members = self.members.iter().filter(|(_, member)| member.is_lost(now));
        let describe_loss = |(name, _): (&String, _)| {
            let description = format!("the gateway on {name} has stopped without draining");
            let next_step =
                NextStep::list_events("Check that gateway, and its connection to Redis");
            Finding::new(Cause::GatewayLost, name, description, next_step).with_evidence(format!(
                "Its heartbeats have stopped. The fleet now has {live_count}."
            ))
        };
        lost_members.map(describe_loss).collect()
    }

    /// A new gateway takes the place of one whose heartbeat is late, as after a restart.
    fn replace_oldest(&mut self, now: Time) {
        let late_members = self.members.iter_mut().filter(|(_, member)| {
            !member.is_leaving && now - member.heard_at >= HEARTBEAT_TIMEOUT / 2
        });
        if let Some((_, member)) = late_members.min_by_key(|(_, member)| member.heard_at) {
            member.is_leaving = true;
        }
    }
}
