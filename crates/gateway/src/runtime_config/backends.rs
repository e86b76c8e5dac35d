//! The backends of a route: its upstreams, each with a circuit breaker.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use seawall_policy::Time;
use seawall_policy::breaker::{self, Breaker};
use seawall_policy::canary::{self, Canary};

use super::RuntimeConfigBuilder;
use crate::config::{self, Diagnostic, RequestKey, ResourceName, SpannedValue};
use crate::upstream::Upstream;
use crate::util::clock;

/// All backends that one route can send a request to.
pub(crate) struct RouteBackends {
    /// The backend of the route's `upstream`. It can be `None` only if the route has cells.
    pub primary: Option<Arc<Backend>>,
    pub cells: Option<CellBackends>,
    pub read_split: Option<ReadSplit>,
    pub rollout: Option<Rollout>,
    /// The backends of the route's fallbacks, by upstream name.
    pub(super) fallback_backends: HashMap<String, Arc<Backend>>,
    /// All of the above, deduplicated.
    backends: Vec<Arc<Backend>>,
}

/// An upstream, with one route's circuit breaker for it.
pub(crate) struct Backend {
    pub upstream: Arc<Upstream>,
    pub breaker: Option<BackendBreaker>,
}

/// A circuit breaker, with the options that it takes when its runtime config is activated.
pub(crate) struct BackendBreaker {
    /// Shared with the previous runtime config.
    pub state: Arc<Mutex<Breaker>>,
    pub options: breaker::Options,
}

pub(crate) struct CellBackends {
    pub key: RequestKey,
    /// The backend for each value of `key`, in lower case.
    pub backends_by_key: HashMap<Vec<u8>, Arc<Backend>>,
}

pub(crate) struct ReadSplit {
    pub backend: Arc<Backend>,
    pub read_your_writes_window: Duration,
}

/// A canary release in progress.
pub(crate) struct Rollout {
    pub backend: Arc<Backend>,
    /// The canary's upstream and release. The rollout restarts when this changes.
    pub id: String,
    pub options: canary::CanaryOptions,
    pub state: Arc<Mutex<RolloutState>>,
}

/// The state of a rollout, which is preserved across reloads.
pub(crate) struct RolloutState {
    pub started_at: Time,
    pub canary: Canary,
}

impl RolloutState {
    pub(crate) fn new(
        options: &canary::CanaryOptions,
        started_at: Time,
        is_rolled_back: bool,
    ) -> Self {
        Self { started_at, canary: Canary::new(options.clone(), started_at, is_rolled_back) }
    }
}

impl RouteBackends {
    pub(super) fn build(
        route: &config::RouteConfig,
        builder: &RuntimeConfigBuilder<'_>,
        previous: Option<&Self>,
    ) -> Result<Self, Diagnostic> {
        let previous_backends: HashMap<_, _> = previous
            .iter()
            .flat_map(|previous| previous.iter_backends())
            .map(|backend| (&backend.upstream.name, backend))
            .collect();
        let mut backends = BTreeMap::new();
        let mut get_backend = |name: &SpannedValue<ResourceName>| {
            let upstream = builder.resolve_upstream(name)?;
            let build = || Backend::build(route, upstream, previous_backends.get(&name.0).copied());
            Ok::<_, Diagnostic>(Arc::clone(backends.entry(name.0.clone()).or_insert_with(build)))
        };
        let primary = route.upstream.as_ref().map(&mut get_backend).transpose()?;

        let mut cells = None;
        if let Some(settings) = &route.stamps {
            if route.reads.is_some() || route.canary.is_some() {
                let message = "`stamps` cannot be combined with `reads` or `canary`";
                let help = "give each stamp that needs `reads` or `canary` a separate route";
                return Err(settings.to_diagnostic(message, help));
            }
            let mut backends_by_key = HashMap::<Vec<u8>, _>::new();
            for (value, name) in &settings.upstreams {
                let backend = get_backend(name)?;
                if backends_by_key.insert(value.to_ascii_lowercase().into(), backend).is_some() {
                    let help = "the values in `stamps.upstreams` are case-insensitive";
                    return Err(name.to_diagnostic("this value is listed twice", help));
                }
            }
            cells = Some(CellBackends { key: settings.key.clone(), backends_by_key });
        }

        let mut read_split = None;
        if let Some(settings) = &route.reads {
            let backend = get_backend(&settings.upstream)?;
            read_split =
                Some(ReadSplit { backend, read_your_writes_window: settings.follow_writes.0 });
        }

        let mut rollout = None;
        if let Some(canary) = &route.canary {
            if route.upstream.as_deref() == Some(&canary.upstream) {
                let help = "remove `canary` once it has become the route's upstream";
                return Err(canary
                    .upstream
                    .to_diagnostic("the canary is the route's own upstream", help));
            }
            let previous_rollout = previous.and_then(|previous| previous.rollout.as_ref());
            let backend = get_backend(&canary.upstream)?;
            rollout = Some(Rollout::build(canary, backend, previous_rollout));
        }

        let mut fallback_backends = HashMap::new();
        for name in route.fallback.iter().filter_map(|fallback| fallback.upstream.as_ref()) {
            let backend = get_backend(&route.fallback.with_value(name.clone()))?;
            fallback_backends.insert(name.0.clone(), backend);
        }
        Ok(Self {
            primary,
            cells,
            read_split,
            rollout,
            fallback_backends,
            backends: backends.into_values().collect(),
        })
    }

    pub(crate) fn iter_backends(&self) -> impl Iterator<Item = &Backend> {
        self.backends.iter().map(Arc::as_ref)
    }

    pub(super) fn activate(&self) {
        for breaker in self.iter_backends().filter_map(|backend| backend.breaker.as_ref()) {
            breaker.state.lock().reconfigure(breaker.options.clone());
        }
        if let Some(rollout) = &self.rollout {
            rollout.state.lock().canary.reconfigure(rollout.options.clone());
        }
    }
}

impl Backend {
    fn build(
        route: &config::RouteConfig,
        upstream: Arc<Upstream>,
        previous: Option<&Self>,
    ) -> Arc<Self> {
        let settings = route.breaker.as_ref().unwrap_or(&upstream.settings.breaker);
        // With `observe` in the config, Seawall rejects no request to protect the upstream.
        let is_enabled = settings.enabled && !upstream.settings.observe;
        let breaker = is_enabled.then(|| {
            let options = breaker::Options::from(settings);
            let state = match previous.and_then(|previous| previous.breaker.as_ref()) {
                Some(breaker) => breaker.state.clone(),
                None => Arc::new(Mutex::new(Breaker::new(options.clone()))),
            };
            BackendBreaker { state, options }
        });
        Arc::new(Self { upstream, breaker })
    }
}

impl Rollout {
    fn build(
        settings: &config::CanaryConfig,
        backend: Arc<Backend>,
        previous: Option<&Self>,
    ) -> Self {
        let id = format!("{} {}", *settings.upstream, settings.release);
        let options = canary::CanaryOptions::from(settings);
        let state = match previous.filter(|previous| previous.id == id) {
            Some(previous) => previous.state.clone(),
            None => Arc::new(Mutex::new(RolloutState::new(&options, clock::now(), false))),
        };
        Self { backend, id, options, state }
    }
}
