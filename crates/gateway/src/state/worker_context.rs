//! The per-thread copy of the config snapshot, with that thread's connection pools and log batches.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use http::HeaderValue;
use rustc_hash::FxHashMap;
use seawall_policy::pressure;
use seawall_policy::usage::UsageRecorder;
use seawall_wire::{DescriptorBudget, Pool};
use tokio::time::Instant;

use super::shared_state::{ConfigSnapshot, SharedState};
use crate::faults::ActiveFaults;
use crate::runtime_config::RuntimeConfig;
use crate::state::access_log::LogBatch;
use crate::state::overrides::RuntimeOverrides;
use crate::stores::Stores;
use crate::upstream::Endpoint;

const REQUEST_ID_DIGITS: usize = 32;

/// Request ids are generated in batches that share one allocation.
const REQUEST_IDS_PER_BATCH: usize = 32;

/// A request keeps its worker context until it ends, even across a reload.
pub(crate) struct WorkerContext {
    pub runtime_config: Arc<RuntimeConfig>,
    pub stores: Arc<Stores>,
    pub overrides: Arc<RuntimeOverrides>,
    pub faults: ActiveFaults,
    pub pressure: pressure::DegradationLevel,
    /// One batch each for the access log and the admin port's tail, if enabled.
    pub log_batches: Vec<RefCell<LogBatch>>,
    pub rng: RefCell<fastrand::Rng>,
    /// Shared by all contexts of one thread.
    pub usage_recorder: Rc<RefCell<UsageRecorder>>,
    pub(crate) max_connections: usize,
    pub(crate) descriptor_budget: DescriptorBudget,
    generation: u64,
    unused_ids: RefCell<Bytes>,
    /// Replaced with the runtime config, whose TLS settings and timeouts the pools captured.
    pools: Rc<RefCell<FxHashMap<u64, Rc<Pool>>>>,
}

/// Caches one thread's worker context, and rebuilds it when the snapshot generation changes.
pub(crate) struct WorkerContextCache {
    shared: Arc<SharedState>,
    context: RefCell<Rc<WorkerContext>>,
}

impl WorkerContextCache {
    pub(crate) fn new(shared: Arc<SharedState>) -> Self {
        Self { context: WorkerContext::from_shared_state(&shared, None).into(), shared }
    }

    pub(crate) fn get_context(&self) -> Rc<WorkerContext> {
        if self.context.borrow().generation != self.shared.generation() {
            self.context.replace_with(|previous| {
                WorkerContext::from_shared_state(&self.shared, Some(previous))
            });
        }
        self.context.borrow().clone()
    }
}

impl WorkerContext {
    fn from_shared_state(shared: &SharedState, previous: Option<&Self>) -> Rc<Self> {
        let generation = shared.generation();
        let ConfigSnapshot { runtime_config, overrides, faults, pressure, access_log, tail } =
            shared.get_snapshot();
        let access_log = access_log.map(|log| LogBatch::for_file(log, shared.access_sink.clone()));
        let descriptor_budget = DescriptorBudget::from_process_limit();
        let configured_limit =
            runtime_config.config.clients.max_connections.map(|limit| u64::from(limit.get()));
        // By default, half of the file descriptors are left for upstream connections.
        let max_connections = configured_limit.unwrap_or(descriptor_budget.get_limit() / 2);
        // `RandomState` is seeded by the operating system, so the seed differs between gateways.
        let seed = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), generation);
        let previous_with_same_config =
            previous.filter(|previous| Arc::ptr_eq(&previous.runtime_config, &runtime_config));
        Rc::new(Self {
            stores: shared.stores.clone(),
            overrides,
            faults,
            pressure,
            log_batches: access_log
                .into_iter()
                .chain(tail.map(LogBatch::for_tail))
                .map(RefCell::new)
                .collect(),
            rng: fastrand::Rng::with_seed(seed).into(),
            usage_recorder: previous
                .map(|previous| previous.usage_recorder.clone())
                .unwrap_or_default(),
            max_connections: max_connections.try_into().unwrap_or(usize::MAX),
            descriptor_budget,
            pools: previous_with_same_config
                .map(|previous| previous.pools.clone())
                .unwrap_or_default(),
            runtime_config,
            generation,
            unused_ids: RefCell::default(),
        })
    }

    pub(crate) fn is_logging_enabled(&self) -> bool {
        !self.log_batches.is_empty()
    }

    pub(crate) fn get_pool(&self, endpoint: &Endpoint) -> Rc<Pool> {
        let mut pools = self.pools.borrow_mut();
        pools.entry(endpoint.id()).or_insert_with(|| Pool::new(endpoint.target().clone())).clone()
    }

    /// Closes expired idle connections and drops unused pools. Call it about once per second.
    pub(crate) fn sweep_pools(&self) {
        let now = Instant::now();
        self.pools
            .borrow_mut()
            .retain(|_, pool| pool.evict_idle(now) || Rc::strong_count(pool) > 1);
    }

    /// Returns a unique id. It is not cryptographically random.
    pub(crate) fn generate_request_id(&self) -> HeaderValue {
        let mut unused = self.unused_ids.borrow_mut();
        if unused.is_empty() {
            let mut bits = [0; REQUEST_IDS_PER_BATCH * REQUEST_ID_DIGITS / 2];
            self.rng.borrow_mut().fill(&mut bits);
            *unused = const_hex::encode(bits).into();
        }
        let mut id = HeaderValue::from_maybe_shared(unused.split_to(REQUEST_ID_DIGITS))
            .expect("hexadecimal digits are a valid header value");
        // An id never repeats, so this keeps it from evicting other headers from the HPACK table.
        id.set_sensitive(true);
        id
    }

    /// Spawns a task that outlives its client. A graceful shutdown waits for it.
    pub(crate) fn spawn_background_task(&self, task: impl Future<Output = ()> + 'static) {
        self.stores.subrequest_tracker.spawn_local(task);
    }
}
