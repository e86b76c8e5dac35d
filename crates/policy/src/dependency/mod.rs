//! The nodes of a dependency: their health, the choice of the primary, and session routing.

mod event;
mod node;
mod position_history;

use std::time::Duration;

pub use self::event::NodeSetEvent;
pub use self::node::{LagTrend, Node, ProbeResult, Role};
use self::position_history::PositionHistory;
use crate::Time;
use crate::event_queue::EventQueue;

/// The monitoring settings of one dependency.
#[derive(Clone, Copy, Debug)]
pub struct DependencyOptions {
    /// The interval between probes of a node.
    pub probe_interval: Duration,
    /// The replication lag above which a replica gets no reads.
    pub max_lag: Duration,
    /// The dependency is down without a primary, even if replicas respond.
    pub needs_primary: bool,
}

/// The access that a session needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessMode {
    /// It must go to the primary.
    Write,
    /// It may go to a replica.
    Read,
}

/// The state of one dependency according to its probes. `K` identifies a node.
///
/// Invariant: at most one node gets writes. It keeps them while it is up and claims the primary
/// role, and is replaced only by a node that is the sole claimant.
#[derive(Debug)]
pub struct NodeSet<K> {
    options: DependencyOptions,
    nodes: Vec<Node<K>>,
    primary: Option<K>,
    /// The node that may have write sessions: the primary, or the last one while it is down and no
    /// other node claims the role.
    write_session_node: Option<K>,
    position_history: PositionHistory,
    is_up: bool,
    is_split_brain: bool,
    events: EventQueue<NodeSetEvent<K>>,
}

impl<K: Clone + PartialEq> NodeSet<K> {
    /// Creates a set with an unprobed node for each of `keys`.
    pub fn new(options: DependencyOptions, keys: impl IntoIterator<Item = K>) -> Self {
        Self {
            options,
            nodes: keys.into_iter().map(Node::new).collect(),
            primary: None,
            write_session_node: None,
            position_history: PositionHistory::default(),
            is_up: true,
            is_split_brain: false,
            events: EventQueue::new(),
        }
    }

    /// Replaces the options and the nodes. Nodes that remain keep their state.
    pub fn configure(&mut self, options: DependencyOptions, keys: impl IntoIterator<Item = K>) {
        let mut previous_nodes = std::mem::take(&mut self.nodes);
        let reuse_or_create = |key| match previous_nodes.iter().position(|node| node.key == key) {
            Some(index) => previous_nodes.swap_remove(index),
            None => Node::new(key),
        };
        self.nodes = keys.into_iter().map(reuse_or_create).collect();
        self.options = options;
        self.update_state(None);
    }

    /// Records the `result` of probing the node `key`, and returns the delay until its next probe.
    pub fn record_probe(
        &mut self,
        now: Time,
        key: &K,
        result: Result<ProbeResult, String>,
    ) -> Duration {
        let primary = self.primary.as_ref().and_then(|key| self.find_node(key));
        let primary_log_id = primary.and_then(|node| node.last_probe()?.log_id);
        let Some(node) = self.nodes.iter_mut().find(|node| node.key == *key) else {
            return self.options.probe_interval;
        };
        let probed_key = result.is_ok().then_some(key);
        match result {
            Ok(mut probe) => {
                match probe.position {
                    Some(position) if probe.role == Role::Replica => {
                        let measured_lag =
                            self.position_history.estimate_lag(now, position, probe.lag);
                        if probe.log_id.is_none() {
                            probe.lag = measured_lag;
                        } else if probe.log_id == primary_log_id {
                            probe.lag = probe.lag.max(measured_lag);
                        }
                    }
                    Some(position) if self.primary.as_ref() == Some(key) => {
                        self.position_history.record_position(now, position);
                    }
                    _ => {}
                }
                node.record_success(now, probe, &self.options, &mut self.events);
            }
            Err(reason) => node.record_failure(reason, &mut self.events),
        }
        let probe_delay = node.get_probe_delay(self.options.probe_interval);
        self.update_state(probed_key);
        probe_delay
    }

    /// Records a probe that the node refused for too many connections, which shows that it is
    /// alive. Returns the delay until the next probe.
    pub fn record_saturation(&mut self, key: &K, reason: String) -> Duration {
        if let Some(node) = self.nodes.iter_mut().find(|node| node.key == *key) {
            node.record_saturation(reason, &mut self.events);
        }
        self.update_state(None);
        self.options.probe_interval
    }

    fn find_node(&self, key: &K) -> Option<&Node<K>> {
        self.nodes.iter().find(|node| node.key == *key)
    }

    fn has_unprobed_node(&self) -> bool {
        self.nodes.iter().any(|node| node.is_unknown() && !node.is_saturated())
    }

    /// Whether a node that has no free connection for its probe could be the primary.
    fn may_have_saturated_primary(&self) -> bool {
        self.nodes.iter().any(|node| {
            node.is_saturated()
                && node.is_unknown()
                && self.write_session_node.as_ref().is_none_or(|key| *key == node.key)
        })
    }

    fn update_write_session_node(&mut self) {
        let has_claimant = self.nodes.iter().any(|node| node.role() == Some(Role::Primary));
        let previous = self.write_session_node.take().filter(|key| {
            !has_claimant && self.find_node(key).is_some_and(|node| node.role().is_none())
        });
        self.write_session_node = self.primary.clone().or(previous);
    }

    /// `probed_key` is the node whose probe has just succeeded.
    fn update_state(&mut self, probed_key: Option<&K>) {
        self.elect_primary(probed_key);
        self.update_write_session_node();
        let is_up = if self.options.needs_primary {
            self.primary.is_some()
                || (self.has_unprobed_node() && self.is_up)
                || self.may_have_saturated_primary()
        } else {
            self.nodes.iter().any(|node| !node.is_down())
        };
        if std::mem::replace(&mut self.is_up, is_up) != is_up {
            self.events.push(if is_up { NodeSetEvent::Up } else { NodeSetEvent::Down });
        }
    }

    fn elect_primary(&mut self, probed_key: Option<&K>) {
        let with_role = |role| self.nodes.iter().filter(move |node| node.role() == Some(role));
        let list_keys = |role| with_role(role).map(|node| node.key.clone()).collect::<Vec<_>>();
        let mut claimants = list_keys(Role::Primary);
        let peers = list_keys(Role::Peer);
        // A saturated node cannot report that it was demoted, so its claim yields to a new one.
        let is_verified = |key: &K| self.find_node(key).is_some_and(|node| !node.is_saturated());
        if !self.is_split_brain && claimants.iter().any(is_verified) {
            claimants.retain(is_verified);
        }
        let incumbent =
            self.primary.clone().filter(|key| claimants.contains(key) || peers.contains(key));
        // A node that has not been probed yet may be the actual primary.
        let are_all_probed = !self.has_unprobed_node();
        let successor = match &claimants[..] {
            [only] => Some(only),
            _ => peers.first(),
        };
        let primary = incumbent.or(successor.filter(|_| are_all_probed).cloned());
        if primary != self.primary {
            if peers.is_empty() || self.primary.is_some() {
                self.events.push(
                    primary.clone().map_or(NodeSetEvent::NoPrimary, NodeSetEvent::PrimaryChanged),
                );
            }
            self.primary = primary;
            self.position_history = PositionHistory::default();
        }
        // After a failover, the old primary's claim remains until its next probe.
        let is_overlap_confirmed =
            self.is_split_brain || self.primary.is_none() || self.primary.as_ref() == probed_key;
        let is_split_brain = claimants.len() > 1 && is_overlap_confirmed;
        if std::mem::replace(&mut self.is_split_brain, is_split_brain) != is_split_brain {
            self.events.push(if is_split_brain {
                NodeSetEvent::SplitBrain(claimants)
            } else {
                NodeSetEvent::SplitBrainResolved
            });
        }
    }

    /// Whether the dependency is available. It is assumed to be until probes show otherwise.
    pub fn is_up(&self) -> bool {
        self.is_up
    }

    /// Whether several nodes claim to be the primary.
    pub fn is_split_brain(&self) -> bool {
        self.is_split_brain
    }

    /// The node that gets writes.
    pub fn primary(&self) -> Option<&K> {
        self.primary.as_ref()
    }

    /// All nodes, in configured order.
    pub fn nodes(&self) -> &[Node<K>] {
        &self.nodes
    }

    /// Whether new reads may go to `node`. A node that has not been probed yet counts as fresh.
    pub fn is_fresh(&self, node: &Node<K>) -> bool {
        match node.last_probe() {
            // Its lag cannot be measured, and it would refuse a new session.
            _ if node.is_saturated() => self.primary() == Some(&node.key),
            None => node.is_unknown(),
            Some(probe) => match probe.role {
                Role::Peer => true,
                Role::Primary => !self.is_split_brain || self.primary() == Some(&node.key),
                // Without a primary there is nothing to replicate, and no other node can serve
                // reads.
                Role::Replica => {
                    !node.is_lagging() && (probe.is_replicating || self.primary.is_none())
                }
            },
        }
    }

    /// The node for a new session. Reads go to the fresh replica with the lowest `get_load`.
    pub fn pick_node<L: Ord>(&self, mode: AccessMode, get_load: impl Fn(&K) -> L) -> Option<&K> {
        let replicas = self.nodes.iter().filter(|node| {
            mode == AccessMode::Read
                && matches!(node.role(), Some(Role::Replica | Role::Peer))
                && self.is_fresh(node)
        });
        replicas.map(|node| &node.key).min_by_key(|key| get_load(key)).or(self.primary())
    }

    /// Whether an open session on the node `key` may continue. A node that is down may only have
    /// stalled, so it keeps its sessions until another node can take them.
    pub fn may_keep_session(&self, mode: AccessMode, key: &K) -> bool {
        let is_readable = |node: &Node<K>| match node.role() {
            Some(Role::Replica) => !node.is_lagging(),
            Some(Role::Peer) => true,
            Some(Role::Primary) => self.is_fresh(node),
            None => self.pick_node(AccessMode::Read, |_| ()).is_none(),
        };
        match mode {
            AccessMode::Write => self.write_session_node.as_ref() == Some(key),
            AccessMode::Read => self.nodes.iter().any(|node| node.key == *key && is_readable(node)),
        }
    }

    /// Whether a read session that pins its client to the node `key` may continue. On the primary
    /// it must end once a replica is fresh, or the client's reads would never return to the
    /// replicas.
    pub fn may_keep_pinned_session(&self, key: &K) -> bool {
        let is_primary = self.find_node(key).and_then(Node::role) == Some(Role::Primary);
        self.may_keep_session(AccessMode::Read, key)
            && (!is_primary
                || self.pick_node(AccessMode::Read, |_| ()).is_none_or(|picked| picked == key))
    }

    /// The node for a new read session of a client that `is_pinned` to a node by an open session.
    pub fn pick_pinned(&self, is_pinned: impl Fn(&K) -> bool) -> Option<&K> {
        let keys = self.nodes.iter().filter(|node| !node.is_down()).map(|node| &node.key);
        keys.filter(|key| is_pinned(key)).find(|key| self.may_keep_pinned_session(key))
    }

    /// Removes and returns the pending events, oldest first.
    pub fn drain_events(&mut self) -> impl Iterator<Item = NodeSetEvent<K>> {
        self.events.drain()
    }
}
