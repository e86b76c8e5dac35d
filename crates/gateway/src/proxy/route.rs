//! Handles to the route that a request matched.
//!
//! A handle keeps its config snapshot alive, so a task that outlives its request can own one.
//! Cloning increments a worker-local `Rc`, which no other thread contends for.

use std::rc::Rc;
use std::sync::Arc;

use crate::buffer::BufferBudget;
use crate::runtime_config::{CachePolicy, ProxyAction, Route, RuntimeConfig};
use crate::state::worker_context::WorkerContext;

/// A route that forwards requests to upstreams.
///
/// Invariant: the route at `index` has a proxy action. [`Self::new`] checks that, and a runtime
/// config's routes are immutable.
#[derive(Clone)]
pub(super) struct ProxyRoute {
    worker_context: Rc<WorkerContext>,
    index: usize,
}

impl ProxyRoute {
    /// Returns `None` unless the route at `index` has a proxy action.
    pub(super) fn new(worker_context: &Rc<WorkerContext>, index: usize) -> Option<Self> {
        worker_context.runtime_config.routes.get(index)?.as_proxy_action()?;
        Some(Self { worker_context: worker_context.clone(), index })
    }

    /// The index into the runtime config's `routes`.
    pub(super) fn get_index(&self) -> usize {
        self.index
    }

    pub(super) fn get_name(&self) -> &str {
        &self.get_route().name
    }

    pub(super) fn get_action(&self) -> &ProxyAction {
        self.get_route().as_proxy_action().expect("ProxyRoute::new checked the route's action")
    }

    /// The runtime config that contains the route.
    pub(super) fn get_runtime_config(&self) -> &RuntimeConfig {
        &self.worker_context.runtime_config
    }

    pub(super) fn get_buffer_budget(&self) -> &Arc<BufferBudget> {
        &self.worker_context.stores.buffers
    }

    /// Returns `None` unless the route has a cache policy.
    pub(super) fn to_cached(&self) -> Option<CachedRoute> {
        self.get_action().cache.is_some().then(|| CachedRoute { route: self.clone() })
    }

    fn get_route(&self) -> &Route {
        &self.get_runtime_config().routes[self.index]
    }
}

/// A [`ProxyRoute`] that stores responses.
///
/// Invariant: the route has a cache policy. [`ProxyRoute::to_cached`] checks that.
#[derive(Clone)]
pub(super) struct CachedRoute {
    route: ProxyRoute,
}

impl CachedRoute {
    pub(super) fn as_proxy_route(&self) -> &ProxyRoute {
        &self.route
    }

    pub(super) fn get_action(&self) -> &ProxyAction {
        self.route.get_action()
    }

    pub(super) fn get_policy(&self) -> &CachePolicy {
        self.get_action().cache.as_ref().expect("ProxyRoute::to_cached checked the cache policy")
    }
}
