//! A route's service level objective (SLO), and the consumption of its error budget.

use std::sync::Arc;

use parking_lot::Mutex;
use seawall_policy::Time;
use seawall_policy::error_budget::{BudgetStatus, Objective, SliHistory};

use super::route_stats::{RouteStats, SliCounts};
use crate::config::{self, Diagnostic, SpannedValue};
use crate::util::clock;

pub(crate) struct ErrorBudget {
    pub settings: config::SloConfig,
    objective: Objective,
    /// Preserved across reloads.
    pub state: Arc<Mutex<BudgetState>>,
}

pub(crate) struct BudgetState {
    /// Indexed by wall clock time, because its buckets are persisted.
    pub history: SliHistory,
    /// The route's counts that are already in `history`, or that predate the objective.
    recorded_counts: SliCounts,
}

impl ErrorBudget {
    pub(super) fn build(
        settings: &SpannedValue<config::SloConfig>,
        stats: &RouteStats,
        previous: Option<&Self>,
    ) -> Result<Self, Diagnostic> {
        let create_state = || {
            Arc::new(Mutex::new(BudgetState {
                history: SliHistory::default(),
                recorded_counts: stats.get_sli_counts(),
            }))
        };
        Ok(Self {
            objective: settings.to_objective()?,
            settings: (**settings).clone(),
            state: previous.map_or_else(create_state, |previous| previous.state.clone()),
        })
    }

    /// Records the requests since the previous call, and returns whether there were any.
    pub(crate) fn record_requests(&self, now: Time, stats: &RouteStats) -> bool {
        let mut state = self.state.lock();
        let current = stats.get_sli_counts();
        let previous = std::mem::replace(&mut state.recorded_counts, current);
        let request_count = current.total - previous.total;
        state.history.record_requests(
            clock::to_wall(now),
            request_count,
            current.bad - previous.bad,
        );
        current.total > previous.total
    }

    pub(crate) fn get_status(&self, now: Time) -> BudgetStatus {
        self.state.lock().history.get_status(clock::to_wall(now), self.objective)
    }
}
