//! Dependencies of an upstream, such as databases: health probes of each node, and TCP proxies that
//! route by the probe results.

mod delayed_stream;
mod node;
mod postgres_startup;
pub(crate) mod probe;
mod prober;
mod resizable_semaphore;
mod session;
pub(crate) mod status;
mod tcp_proxy;
#[cfg(test)]
pub(crate) mod tests;
mod validation;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use seawall_policy::dependency::{self as policy, AccessMode, DependencyOptions, NodeSet};
use tokio::sync::watch;

pub(crate) use self::node::Node;
use self::prober::Prober;
pub(crate) use self::tcp_proxy::{TCP_KEEPALIVE, TcpProxy};
use self::validation::validate_settings;
use crate::config::dependency::{self as config, NodeProtocol, NodeUrl, UpWhen};
use crate::config::{Diagnostic, ListenAddress, SpannedValue};

pub(crate) type DependencyEvent = policy::NodeSetEvent<Arc<Node>>;

pub(crate) struct Dependency {
    pub name: String,
    settings: config::DependencyConfig,
    kind: NodeProtocol,
    /// In the order of `settings.nodes`.
    nodes: Vec<Arc<Node>>,
    state: Arc<DependencyState>,
    primary_proxy: Arc<TcpProxy>,
    replica_proxy: Arc<TcpProxy>,
}

/// The state that is preserved across reloads.
struct DependencyState {
    is_up: AtomicBool,
    /// Notifies sessions only when the primary or a node's eligibility changes.
    node_set: watch::Sender<NodeSet<Arc<Node>>>,
    /// One for each node. They stop when the last config and session drop this state.
    probers: Mutex<Vec<Prober>>,
}

impl Dependency {
    /// Has no side effects on `previous`: the settings take effect in [`Self::activate`].
    pub(crate) fn build(
        name: &str,
        settings: &SpannedValue<config::DependencyConfig>,
        previous: Option<&Self>,
    ) -> Result<Self, Diagnostic> {
        let kind = validate_settings(settings)?;
        let get_or_create_node = |url: &NodeUrl| {
            let existing = previous.and_then(|previous| previous.find_node(&url.to_string()));
            existing.cloned().unwrap_or_else(|| Arc::new(Node::new(url)))
        };
        let nodes: Vec<_> = settings.nodes.iter().map(get_or_create_node).collect();
        let state = match previous {
            Some(previous) => previous.state.clone(),
            None => Arc::new(DependencyState {
                is_up: true.into(),
                node_set: watch::Sender::new(NodeSet::new(build_options(settings), nodes.clone())),
                probers: Mutex::default(),
            }),
        };
        let create_proxy = |access_mode| Arc::new(TcpProxy::new(state.clone(), access_mode, kind));
        let primary_proxy = match previous {
            Some(previous) => previous.primary_proxy.clone(),
            None => create_proxy(AccessMode::Write),
        };
        let replica_proxy = match previous {
            Some(previous) => previous.replica_proxy.clone(),
            None => create_proxy(AccessMode::Read),
        };
        let settings = config::DependencyConfig::clone(settings);
        Ok(Self { name: name.into(), settings, kind, nodes, state, primary_proxy, replica_proxy })
    }

    /// Applies the settings. A node whose URL is unchanged keeps its prober and its connection,
    /// which a server at its connection limit would not grant again.
    pub(crate) async fn activate(self: Arc<Self>) {
        self.state.update_node_set(|node_set| {
            node_set.configure(build_options(&self.settings), self.nodes.clone())
        });
        for (settings, proxy) in self.list_enabled_proxies() {
            proxy.configure(settings, self.kind);
        }
        let timeout = self.settings.timeout.0;
        let mut probers = self.state.probers.lock();
        let mut previous_probers = std::mem::take(&mut *probers);
        for (url, node) in self.settings.nodes.iter().zip(&self.nodes) {
            let unchanged = previous_probers.extract_if(.., |prober| prober.has_url(url)).next();
            probers.push(match unchanged {
                Some(prober) => prober.with_timeout(timeout),
                None => Prober::spawn(&self.state, node.clone(), url, timeout),
            });
        }
    }

    /// True until probes fail.
    pub(crate) fn is_up(&self) -> bool {
        self.state.is_up.load(Relaxed)
    }

    /// Whether the dependency is down and has `readiness = true`.
    pub(crate) fn blocks_readiness(&self) -> bool {
        self.settings.readiness && !self.is_up()
    }

    pub(crate) fn nodes(&self) -> &[Arc<Node>] {
        &self.nodes
    }

    /// Finds the node whose `address` is `host:port`.
    pub(crate) fn find_node(&self, address: &str) -> Option<&Arc<Node>> {
        self.nodes.iter().find(|node| node.address.eq_ignore_ascii_case(address))
    }

    /// Returns each enabled proxy with its listen address. A reload preserves the proxies.
    pub(crate) fn list_listeners(&self) -> impl Iterator<Item = (ListenAddress, Arc<TcpProxy>)> {
        self.list_enabled_proxies()
            .map(|(settings, proxy)| (settings.listen.clone(), proxy.clone()))
    }

    fn list_enabled_proxies(
        &self,
    ) -> impl Iterator<Item = (&config::TcpProxyConfig, &Arc<TcpProxy>)> {
        [
            (&self.settings.primary, &self.primary_proxy),
            (&self.settings.replicas, &self.replica_proxy),
        ]
        .into_iter()
        .filter_map(|(settings, proxy)| Some((&***settings.as_ref()?, proxy)))
    }

    /// Returns the events since the previous call, oldest first.
    pub(crate) fn drain_events(&self) -> Vec<DependencyEvent> {
        self.state.update_node_set(|node_set| node_set.drain_events().collect())
    }
}

/// The part of a node set that determines where sessions may go.
#[derive(PartialEq)]
struct RoutingSnapshot {
    primary: Option<Arc<Node>>,
    nodes: Vec<NodeEligibility>,
}

#[derive(PartialEq)]
struct NodeEligibility {
    node: Arc<Node>,
    is_fresh: bool,
    keeps_write_sessions: bool,
    keeps_read_sessions: bool,
    keeps_pinned_sessions: bool,
}

impl RoutingSnapshot {
    fn from_node_set(node_set: &NodeSet<Arc<Node>>) -> Self {
        let nodes = node_set.nodes().iter().map(|node| NodeEligibility {
            node: node.key.clone(),
            is_fresh: node_set.is_fresh(node),
            keeps_write_sessions: node_set.may_keep_session(AccessMode::Write, &node.key),
            keeps_read_sessions: node_set.may_keep_session(AccessMode::Read, &node.key),
            keeps_pinned_sessions: node_set.may_keep_pinned_session(&node.key),
        });
        Self { primary: node_set.primary().cloned(), nodes: nodes.collect() }
    }
}

impl DependencyState {
    /// Applies `modify` to the node set, and publishes the result to the request path and sessions.
    fn update_node_set<T: Default>(&self, modify: impl FnOnce(&mut NodeSet<Arc<Node>>) -> T) -> T {
        let mut output = T::default();
        self.node_set.send_if_modified(|node_set| {
            let previous_snapshot = RoutingSnapshot::from_node_set(node_set);
            output = modify(node_set);
            self.is_up.store(node_set.is_up(), Relaxed);
            for node in node_set.nodes().iter() {
                node.key.set_fresh(node_set.is_fresh(node));
            }
            RoutingSnapshot::from_node_set(node_set) != previous_snapshot
        });
        output
    }
}

fn build_options(settings: &config::DependencyConfig) -> DependencyOptions {
    DependencyOptions {
        probe_interval: settings.every.0,
        max_lag: settings.max_lag.0,
        needs_primary: (settings.up_when)
            .map_or(settings.primary.is_some(), |when| when == UpWhen::Primary),
    }
}
