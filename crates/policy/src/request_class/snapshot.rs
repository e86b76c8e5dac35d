//! The serializable form of a route's templates, for a binary upgrade.

use serde::{Deserialize, Serialize};

use super::target::MAX_DEPTH;
use super::trie::{Label, Node};
use super::{MAX_CLASSES, TemplateLearner};
use crate::Time;

/// The learned templates of one route. It contains no text of a hidden segment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TemplateSnapshot {
    nodes: Vec<NodeSnapshot>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct NodeSnapshot {
    key: u64,
    parent_key: u64,
    label: Label,
    is_class: bool,
    is_high_cardinality: bool,
    hit_count: u64,
}

impl TemplateLearner {
    /// Copies the current templates.
    pub fn capture_snapshot(&self) -> TemplateSnapshot {
        let nodes = self.trie.nodes.iter().map(|(&key, node)| NodeSnapshot {
            key,
            parent_key: node.parent_key,
            label: node.label.clone(),
            is_class: node.is_class,
            is_high_cardinality: node.is_high_cardinality,
            hit_count: node.hit_count,
        });
        TemplateSnapshot { nodes: nodes.collect() }
    }

    /// Replaces the templates with those of `snapshot`, which must be from a route of the same
    /// name. Their idle timeouts restart at `now`. Classes beyond [`MAX_CLASSES`] are dropped.
    pub fn restore_snapshot(&mut self, now: Time, snapshot: TemplateSnapshot) {
        self.trie.nodes.clear();
        let mut class_count = 0;
        for saved in snapshot.nodes.into_iter().take(MAX_CLASSES * (MAX_DEPTH + 1)) {
            class_count += usize::from(saved.is_class);
            let node = Node {
                is_class: saved.is_class && class_count <= MAX_CLASSES,
                is_high_cardinality: saved.is_high_cardinality,
                ..Node::new(now, saved.parent_key, saved.label, saved.hit_count)
            };
            self.trie.nodes.insert(saved.key, node);
        }
        self.trie.prune();
    }
}
