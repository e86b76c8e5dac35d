//! Compares the delays of request classes, to tell which of them share a queue.

use std::time::Duration;

use super::{CongestionGroup, TIME_SCALE_FACTOR};
use crate::Time;
use crate::admission::adaptive_limit::TARGET_LOAD;
use crate::admission::baseline::Baseline;
use crate::admission::class_state::ClassState;
use crate::admission::latency_history::WindowPart;
use crate::admission::latency_stats::{ClassStats, LatencyStats};
use crate::admission::window::MIN_SAMPLE_COUNT;

/// Classes do not share a queue if their delays differ by this factor, and their inflations by the
/// next. A FIFO queue adds the same delay to all, and a shared processor the same inflation.
const DELAY_FACTOR: f64 = 2.0;
const INFLATION_FACTOR: f64 = 1.6;
/// Classes whose lowest baselines differ by more than this are not in one group.
const MIN_LATENCY_FACTOR: f64 = 1.5 * TIME_SCALE_FACTOR;
/// A class is not behind a queue whose members take this many times as long as it does.
const BYPASS_FACTOR: f64 = 8.0;
/// For this long, a group is also compared by its members' baselines from before it.
const YOUNG_GROUP_AGE: Duration = Duration::from_secs(2);

/// The confidence interval of a class's latency over its baseline.
#[derive(Clone, Copy)]
struct Delay {
    min_inflation: f64,
    max_inflation: f64,
    /// The baseline, in seconds.
    typical_latency: f64,
}

impl Delay {
    fn from_stats(stats: &LatencyStats, baseline: &Baseline, log_scale: f64) -> Self {
        let log_baseline = baseline.estimate.log_latency + log_scale;
        let log_inflation = stats.estimate.log_latency - log_baseline;
        let margin = baseline.get_margin(stats.estimate);
        Self {
            min_inflation: (log_inflation - margin).exp(),
            max_inflation: (log_inflation + margin).exp(),
            typical_latency: log_baseline.exp(),
        }
    }

    fn from_classes(classes: &[ClassStats], group_baseline: &Baseline) -> Option<Self> {
        let stats = LatencyStats::pool(classes)
            .filter(|stats| stats.estimate.sample_count >= MIN_SAMPLE_COUNT)?;
        let delay = Self::from_stats(&stats, group_baseline, 0.0);
        let get_log_sum = |class: &ClassStats| {
            class.stats.estimate.sample_count * class.baseline.estimate.log_latency
        };
        let log_latency =
            classes.iter().map(get_log_sum).sum::<f64>() / stats.estimate.sample_count;
        Some(Self { typical_latency: delay.typical_latency * log_latency.exp(), ..delay })
    }

    fn get_min_seconds(&self) -> f64 {
        (self.min_inflation - 1.0) * self.typical_latency
    }

    fn get_max_seconds(&self) -> f64 {
        (self.max_inflation - 1.0).max(0.0) * self.typical_latency
    }

    /// Whether one queue cannot explain both this delay and the smaller one of `other`.
    fn is_far_above(&self, other: &Self) -> bool {
        self.get_min_seconds() > DELAY_FACTOR * other.get_max_seconds()
            && self.min_inflation > INFLATION_FACTOR * other.max_inflation
    }
}

impl CongestionGroup {
    /// Whether the delay of the late `class` could be caused by this group's queue.
    pub(in crate::admission) fn can_explain(
        &self,
        now: Time,
        classes: &[ClassState],
        class: &ClassState,
    ) -> bool {
        // An assumed baseline says nothing about the group's delay.
        if self.iter_members(classes).any(|member| member.recovery.is_active()) {
            return false;
        }
        if !self.has_time_scale_of(now, classes, class) || self.is_bypassed_by(now, classes, class)
        {
            return false;
        }
        if self.limit.is_onset() || !class.history.is_established {
            return true;
        }
        if self.limit.is_overwhelmed() {
            return false;
        }
        let Some(delay) = get_recent_delay(now, class, 0.0) else { return true };
        let log_scale = self.limit.baseline.estimate.log_latency;
        let mut member_delays = self
            .iter_members(classes)
            .filter_map(|member| get_recent_delay(now, member, log_scale));
        (self.is_surge && self.limit.is_load_high())
            || member_delays.any(|member_delay| !delay.is_far_above(&member_delay))
    }

    /// One limit steers at one pace, so it cannot serve classes of very different latencies.
    fn has_time_scale_of(&self, now: Time, classes: &[ClassState], class: &ClassState) -> bool {
        let is_similar = |latency: f64| {
            (class.history.get_typical_latency() / latency).ln().abs() < TIME_SCALE_FACTOR.ln()
        };
        let log_sum = self.sum_members(classes, |member| member.history.get_typical_latency().ln());
        let log_latency =
            log_sum / self.members.len() as f64 + self.limit.baseline.estimate.log_latency;
        let has_similar_baseline = !class.history.is_established
            || is_similar(log_latency.exp())
            || (now - self.created_at < YOUNG_GROUP_AGE
                && is_similar(self.get_ungrouped_latency(classes)));
        let min_latencies = self.iter_members(classes).map(|member| member.min_latency);
        let ratio = class.min_latency / min_latencies.fold(f64::INFINITY, f64::min);
        has_similar_baseline && !(ratio.is_normal() && ratio.ln().abs() > MIN_LATENCY_FACTOR.ln())
    }

    /// Whether `class` finishes its requests in a small part of every member's delay.
    fn is_bypassed_by(&self, now: Time, classes: &[ClassState], class: &ClassState) -> bool {
        let get_stats = |class: &ClassState| {
            class.history.get_recent_stats(now).filter(|stats| stats.estimate.sample_count >= 2.0)
        };
        let Some(stats) = get_stats(class).filter(LatencyStats::is_complete) else { return false };
        let Some(baseline) = class.history.get_baseline() else { return false };
        let delay = Delay::from_stats(&stats, &baseline, 0.0);
        let min_member_latency = BYPASS_FACTOR * delay.max_inflation * delay.typical_latency;
        self.iter_members(classes).all(|member| {
            get_stats(member).zip(member.ungrouped_baseline).is_some_and(|(stats, baseline)| {
                stats.mean_latency > min_member_latency
                    && baseline.is_exceeded(stats.estimate, DELAY_FACTOR)
            })
        })
    }

    /// The members that are on time while another is certainly delayed by much more.
    pub(super) fn find_undelayed_members(&self, now: Time, classes: &[ClassState]) -> Vec<usize> {
        if self.members.len() < 2 {
            return Vec::new();
        }
        let measure = |&index: &usize| {
            let class = &classes[index];
            let stats = class.history.get_recent_stats(now)?;
            Some((index, Delay::from_stats(&stats, &class.ungrouped_baseline?, 0.0)))
        };
        let delays: Vec<_> = self.members.iter().filter_map(measure).collect();
        let longest = delays.iter().map(|(_, delay)| delay.get_min_seconds()).fold(0.0, f64::max);
        let is_undelayed = |delay: &Delay| {
            delay.max_inflation < TARGET_LOAD && DELAY_FACTOR * delay.get_max_seconds() < longest
        };
        delays.iter().filter(|(_, delay)| is_undelayed(delay)).map(|&(index, _)| index).collect()
    }

    /// The members whose delay in the closed window is far above the smallest. Such a class is
    /// slower itself, or has a queue of its own. At the onset, its ramp tells which.
    pub(super) fn find_outliers(&self, now: Time, classes: &[ClassState]) -> Vec<usize> {
        if self.members.len() < 2 {
            return Vec::new();
        }
        let log_scale = self.limit.baseline.estimate.log_latency;
        let part = if self.limit.is_onset() { WindowPart::RampEnd } else { WindowPart::All };
        let members: Vec<_> = (self.members.iter())
            .filter_map(|&index| Some((index, classes[index].history.get_class_stats(now, part)?)))
            .collect();
        let is_outlier = |&&(index, candidate): &&(usize, ClassStats)| {
            let delay = Delay::from_stats(&candidate.stats, &candidate.baseline, log_scale);
            if candidate.stats.degrees_of_freedom == 0.0 || delay.min_inflation < INFLATION_FACTOR {
                return false;
            }
            let others = members
                .iter()
                .filter(|(other, class)| *other != index && class.stats.is_complete());
            let others: Vec<_> = others.map(|&(_, class)| class).collect();
            Delay::from_classes(&others, &self.limit.baseline)
                .is_some_and(|others| delay.is_far_above(&others))
        };
        members.iter().filter(is_outlier).map(|&(index, _)| index).collect()
    }
}

fn get_recent_delay(now: Time, class: &ClassState, log_scale: f64) -> Option<Delay> {
    let stats = class.history.get_recent_stats(now)?;
    Some(Delay::from_stats(&stats, &class.history.get_baseline()?, log_scale))
}
