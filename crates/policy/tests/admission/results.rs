//! The output of a simulation, and its scores.

use std::collections::BTreeMap;

use seawall_policy::admission::Status;

use crate::scenario::{Flow, Scenario};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RequestOutcome {
    Served,
    Shed,
    Failed,
    Cancelled,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RequestRecord {
    pub(crate) phase: usize,
    pub(crate) flow: usize,
    pub(crate) sent_at: f64,
    pub(crate) is_critical: bool,
    pub(crate) is_slow: bool,
    /// The closed-loop client that sent it.
    pub(crate) client: Option<u32>,
    /// The index of the caller among its flow's senders.
    pub(crate) sender: u64,
    pub(crate) session: Option<usize>,
    /// `None` if it never ended.
    pub(crate) outcome: Option<RequestOutcome>,
    pub(crate) latency: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SessionRecord {
    pub(crate) flow: usize,
    pub(crate) sender: u64,
    /// The index of the current step, and the number of its requests that have not succeeded yet.
    pub(crate) step: usize,
    pub(crate) pending_count: u32,
    pub(crate) is_completed: bool,
}

pub(crate) struct Run {
    pub(crate) scenario: Scenario,
    pub(crate) requests: Vec<RequestRecord>,
    pub(crate) sessions: Vec<SessionRecord>,
    /// The first gateway's status at the end of each phase.
    pub(crate) statuses: Vec<Status>,
}

/// What a flow competes for.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Resource {
    Pool(usize),
    Unlimited { flow: usize },
}

impl Run {
    pub(crate) fn iter_scored(&self) -> impl Iterator<Item = &RequestRecord> {
        self.requests
            .iter()
            .filter(|request| request.phase > 0 && !self.get_flow(request).is_unscored)
    }

    pub(crate) fn count_shed(&self) -> usize {
        self.iter_scored().filter(|request| request.outcome == Some(RequestOutcome::Shed)).count()
    }

    /// The work that was served in time over the work that was possible, at the worst resource.
    pub(crate) fn compute_goodput(&self) -> f64 {
        let phases = &self.scenario.phases;
        let mut work = BTreeMap::new();
        for request in self.iter_scored() {
            let flow = self.get_flow(request);
            let resource =
                flow.pool.map_or(Resource::Unlimited { flow: request.flow }, Resource::Pool);
            let (served, offered) = work.entry(resource).or_insert((0.0, vec![0.0; phases.len()]));
            let cost = flow.service_time * if request.is_slow { flow.slow_factor } else { 1.0 };
            offered[request.phase] += cost;
            *served += cost * f64::from(self.is_in_time(request));
        }
        let goodputs = work.iter().map(|(resource, (served, offered))| {
            let possible = phases.iter().zip(offered).map(|(phase, &offered)| match resource {
                Resource::Pool(pool) => {
                    (phase.duration * phase.pools[*pool].worker_count as f64).min(offered)
                }
                Resource::Unlimited { .. } => offered,
            });
            served / possible.sum::<f64>()
        });
        goodputs.fold(f64::INFINITY, f64::min)
    }

    /// The ratio of the matching requests that were served in time.
    pub(crate) fn compute_success_ratio(&self, filter: impl Fn(&RequestRecord) -> bool) -> f64 {
        let requests = || self.iter_scored().filter(|request| filter(request));
        let missed_count = requests().filter(|request| !self.is_in_time(request)).count();
        1.0 - missed_count as f64 / requests().count().max(1) as f64
    }

    /// The ratio of the capacity that went to sessions that were completed, after the warm-up.
    pub(crate) fn compute_session_goodput(&self) -> f64 {
        let phase = &self.scenario.phases[1];
        let start = self.scenario.phases[0].duration;
        let is_useful = |request: &&RequestRecord| {
            (start..start + phase.duration).contains(&(request.sent_at + request.latency))
                && request.session.is_some_and(|index| self.sessions[index].is_completed)
        };
        self.requests.iter().filter(is_useful).count() as f64
            / (phase.get_capacity() * phase.duration)
    }

    pub(crate) fn get_max_latency(&self) -> f64 {
        self.iter_scored().map(|request| request.latency).fold(0.0, f64::max)
    }

    pub(crate) fn is_in_time(&self, request: &RequestRecord) -> bool {
        request.outcome == Some(RequestOutcome::Served)
            && request.latency <= self.get_flow(request).deadline.unwrap_or(self.scenario.deadline)
    }

    fn get_flow(&self, request: &RequestRecord) -> &Flow {
        &self.scenario.phases[request.phase].flows[request.flow]
    }
}
