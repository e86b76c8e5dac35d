//! The trie of a route's templates, stored as a map from each prefix's key to its node.

use std::iter::successors;

use rustc_hash::{FxHashMap, FxHashSet};

use super::segment_window::SegmentWindow;
use super::target::MAX_DEPTH;
use crate::Time;

/// A literal is displayed only after this many distinct callers have used it. A reset token may be
/// opened by its owner on two devices, and by a mail scanner.
const MIN_DISPLAY_CALLERS: usize = 4;

/// The last element of a template prefix.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(super) enum Label {
    /// A method label, or a literal that may be displayed.
    Text(String),
    /// A literal that may be a secret, with the hashes of its callers. Its text is not stored.
    Hidden(Vec<u64>),
    Wildcard,
}

/// One template prefix.
#[derive(Debug)]
pub(super) struct Node {
    pub(super) parent_key: u64,
    pub(super) label: Label,
    /// Whether requests that end at this node have their own class.
    pub(super) is_class: bool,
    /// Whether the next segment has too many values for a new one to be a literal by default.
    pub(super) is_high_cardinality: bool,
    /// The number of sampled requests that reached this node.
    pub(super) hit_count: u64,
    /// The part of `hit_count` that is in the current period of the parent's `window`.
    pub(super) period_hit_count: u64,
    /// When a sampled request last ended at this node.
    pub(super) last_used_at: Time,
    /// The latest values of the next segment that were neither literals nor identifiers.
    pub(super) window: SegmentWindow,
}

impl Node {
    pub(super) fn new(now: Time, parent_key: u64, label: Label, hit_count: u64) -> Self {
        Self {
            parent_key,
            label,
            is_class: false,
            is_high_cardinality: false,
            hit_count,
            period_hit_count: hit_count,
            last_used_at: now,
            window: SegmentWindow::default(),
        }
    }

    pub(super) fn record_hit(&mut self, segment: &[u8], caller_hash: u64) {
        self.hit_count = self.hit_count.saturating_add(1);
        self.period_hit_count = self.period_hit_count.saturating_add(1);
        if let Label::Hidden(callers) = &mut self.label
            && !callers.contains(&caller_hash)
        {
            callers.push(caller_hash);
            if callers.len() >= MIN_DISPLAY_CALLERS {
                self.label = Label::Text(segment.escape_ascii().to_string());
            }
        }
    }

    pub(super) fn is_literal_child_of(&self, parent_key: u64) -> bool {
        self.parent_key == parent_key && !matches!(self.label, Label::Wildcard)
    }
}

/// Invariant: after `prune`, every node is a class or an ancestor of one.
#[derive(Debug, Default)]
pub(super) struct Trie {
    pub(super) nodes: FxHashMap<u64, Node>,
}

impl Trie {
    pub(super) fn iter_classes(&self) -> impl Iterator<Item = (u64, &Node)> {
        self.nodes.iter().filter(|(_, node)| node.is_class).map(|(&key, node)| (key, node))
    }

    /// Removes the classes for whose key and node `predicate` is true. Returns whether any were.
    pub(super) fn remove_classes(&mut self, predicate: impl Fn(u64, &Node) -> bool) -> bool {
        let mut is_changed = false;
        for (&key, node) in &mut self.nodes {
            if node.is_class && predicate(key, node) {
                node.is_class = false;
                is_changed = true;
            }
        }
        is_changed
    }

    /// Removes the nodes for which `predicate` is true, with their descendants. Returns whether
    /// any were.
    pub(super) fn remove_subtrees(&mut self, predicate: impl Fn(&Node) -> bool) -> bool {
        let is_removed = |&key: &u64| self.iter_ancestors(key).any(|(_, node)| predicate(node));
        let removed_keys: Vec<_> = self.nodes.keys().copied().filter(is_removed).collect();
        for key in &removed_keys {
            self.nodes.remove(key);
        }
        !removed_keys.is_empty()
    }

    /// Removes the nodes that lead to no class.
    pub(super) fn prune(&mut self) {
        let ancestors = self.iter_classes().flat_map(|(key, _)| self.iter_ancestors(key));
        let used_keys: FxHashSet<_> = ancestors.map(|(key, _)| key).collect();
        self.nodes.retain(|key, _| used_keys.contains(key));
    }

    /// Formats the template of `key`, as in `GET /users/*`.
    pub(super) fn format_template(&self, key: u64) -> Option<String> {
        let labels = self.iter_ancestors(key).map(|(_, node)| match &node.label {
            Label::Text(text) => text.as_str(),
            Label::Hidden(_) => "{hidden}",
            Label::Wildcard => "*",
        });
        let mut labels: Vec<_> = labels.collect();
        let method = labels.pop()?;
        labels.reverse();
        Some(format!("{method} /{}", labels.join("/")))
    }

    /// The node of `key` and its ancestors. The depth bound ends a cycle in a corrupt snapshot.
    fn iter_ancestors(&self, key: u64) -> impl Iterator<Item = (u64, &Node)> {
        let find_node = |key| Some((key, self.nodes.get(&key)?));
        successors(find_node(key), move |(_, node)| find_node(node.parent_key)).take(MAX_DEPTH + 1)
    }
}
