//! Updates the SLI history of each SLO, and persists it across restarts.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use seawall_policy::error_budget::{SliBucket, SliHistory};
use seawall_store::EmbeddedStore;

use crate::state::shared_state::SharedState;
use crate::util::clock;
use crate::util::log::LogThrottle;

const RECORD_KIND: &str = "budget";
const RECORD_KEY: &str = "all";
const UPDATE_INTERVAL: Duration = Duration::from_secs(1);

/// A crash loses at most this many updates.
const UPDATES_PER_SAVE: u32 = 10;

/// Bucket index, request count, bad request count, and outage seconds. It is a tuple because the
/// storage format is a JSON array.
type StoredBucket = (u64, f64, f64, f64);

/// The minute buckets and the day buckets, by route name. Part of the storage format. A route that
/// is removed from the config keeps its entry, in case it is added again.
type StoredBudgets = BTreeMap<String, [Vec<StoredBucket>; 2]>;

pub(super) struct ErrorBudgetStore {
    store: Arc<EmbeddedStore>,
    shared: Arc<SharedState>,
    /// Held across the write, so that an older snapshot cannot overwrite a newer one.
    record: tokio::sync::Mutex<StoredBudgets>,
    is_dirty: Cell<bool>,
    /// False after an upgrade, when the new process owns the record.
    owns_record: Cell<bool>,
    failure_log: LogThrottle,
}

impl ErrorBudgetStore {
    pub(super) fn open(
        store: Arc<EmbeddedStore>,
        shared: Arc<SharedState>,
    ) -> anyhow::Result<Self> {
        let record: Option<StoredBudgets> =
            store.get_record(RECORD_KIND, RECORD_KEY).context("cannot read the error budgets")?;
        Ok(Self {
            store,
            shared,
            record: record.unwrap_or_default().into(),
            is_dirty: false.into(),
            owns_record: true.into(),
            failure_log: LogThrottle::default(),
        })
    }

    /// Loads the stored history into each SLO that has none in this process.
    pub(super) async fn restore_histories(&self) {
        let record = self.record.lock().await;
        let runtime_config = self.shared.get_runtime_config();
        for (route, budget) in runtime_config.iter_error_budgets() {
            let history = &mut budget.state.lock().history;
            if history.days.is_empty()
                && let Some([minutes, days]) = record.get(&*route.name)
            {
                *history = SliHistory::from_buckets(
                    minutes.iter().map(decode_bucket).collect(),
                    days.iter().map(decode_bucket).collect(),
                );
            }
        }
    }

    pub(super) async fn update_periodically(self: Rc<Self>) {
        loop {
            for _ in 0..UPDATES_PER_SAVE {
                tokio::time::sleep(UPDATE_INTERVAL).await;
                self.update_histories();
            }
            self.save().await;
        }
    }

    fn update_histories(&self) {
        for (route, budget) in self.shared.get_runtime_config().iter_error_budgets() {
            let has_new_requests = budget.record_requests(clock::now(), &route.stats);
            if has_new_requests {
                self.is_dirty.set(true);
            }
        }
    }

    pub(super) async fn save(&self) {
        let mut record = self.record.lock().await;
        self.update_histories();
        if !self.owns_record.get() || !self.is_dirty.take() {
            return;
        }
        for (route, budget) in self.shared.get_runtime_config().iter_error_budgets() {
            let history = &budget.state.lock().history;
            let buckets = [encode_buckets(&history.minutes), encode_buckets(&history.days)];
            record.insert(route.name.to_string(), buckets);
        }
        let snapshot = record.clone();
        let write =
            move |store: &EmbeddedStore| store.put_record(RECORD_KIND, RECORD_KEY, &snapshot);
        if let Err(error) = self.store.run_with_timeout(write).await {
            self.is_dirty.set(true);
            self.failure_log.warn(format_args!("cannot save the error budgets: {error}"));
        }
    }

    pub(super) fn stop_saving(&self) {
        self.owns_record.set(false);
    }
}

fn encode_buckets(buckets: &VecDeque<SliBucket>) -> Vec<StoredBucket> {
    buckets
        .iter()
        .map(|bucket| (bucket.index, bucket.request_count, bucket.bad_count, bucket.outage_seconds))
        .collect()
}

fn decode_bucket(&(index, request_count, bad_count, outage_seconds): &StoredBucket) -> SliBucket {
    SliBucket { index, request_count, bad_count, outage_seconds }
}
