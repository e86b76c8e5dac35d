//! Learns which path segments are literals.
//!
//! | A new value of a segment | Becomes |
//! |---|---|
//! | An identifier by its syntax | A wildcard |
//! | One of the first 16 values after its prefix | A literal. At the 17th value, the rare ones are merged into the wildcard. |
//! | Any later value, or one after an unknown value | A wildcard, until it is a heavy hitter in the wildcard's window |

use std::time::Duration;

use super::target::{RequestTarget, derive_literal_key, derive_wildcard_key};
use super::trie::{Label, Node, Trie};
use super::{RequestClass, TemplateTable};
use crate::{Time, hash};

/// The maximum number of classes of one route, excluding its overflow class.
pub const MAX_CLASSES: usize = 128;
/// The number of values after one prefix that become literals without evidence of frequency.
const MAX_INITIAL_LITERALS: usize = 16;
/// A literal or class with fewer hits may be noise, such as a scanner's path.
const MIN_CONFIRMED_HITS: u64 = 3;
/// A literal with this many hits is never merged, so no volume of other paths can merge it.
const MIN_PERMANENT_HITS: u64 = 32;
/// Any other literal is merged unless it is this many times as frequent as a typical value.
const MIN_FREQUENCY_FACTOR: f64 = 2.0;
/// The sustained rate of new classes is one in this interval.
const CREATION_INTERVAL: Duration = Duration::from_secs(5);
/// The burst of new classes that need no evidence of frequency.
const CREATION_BURST: u32 = 64;
/// The burst for heavy hitters. It is larger, so random paths cannot exhaust it.
const FREQUENT_CREATION_BURST: u32 = 96;
const IDLE_TIMEOUT: Duration = Duration::from_mins(15);
const IDLE_CHECK_INTERVAL: Duration = Duration::from_mins(1);

/// The templates of one route.
///
/// Invariant: there are at most [`MAX_CLASSES`] classes, and new ones are limited by a GCRA.
#[derive(Debug)]
pub struct TemplateLearner {
    /// The parent of the method nodes, and the id of the overflow class.
    route_key: u64,
    pub(super) trie: Trie,
    /// The GCRA's theoretical arrival time of the next new class.
    next_creation_at: Time,
    next_idle_check_at: Time,
}

/// The state of one request's descent through the trie.
struct Descent {
    now: Time,
    key: u64,
    /// Whether the request may create a class. It is evaluated at the first missing node.
    may_create: Option<bool>,
    /// Whether a previous segment was neither a literal nor an identifier.
    is_after_unknown_value: bool,
    is_changed: bool,
}

impl TemplateLearner {
    /// Creates a learner with no templates. Class ids depend only on `route_name` and the template.
    pub fn new(route_name: &str) -> Self {
        Self {
            route_key: hash::hash_key(route_name.as_bytes()),
            trie: Trie::default(),
            next_creation_at: Time::default(),
            next_idle_check_at: Time::default(),
        }
    }

    /// Learns from one request. Returns whether the templates changed, in which case the previous
    /// result of [`Self::build_table`] is outdated.
    pub fn observe(&mut self, now: Time, target: RequestTarget<'_>, caller_hash: u64) -> bool {
        let mut descent = Descent {
            now,
            key: self.route_key,
            may_create: None,
            is_after_unknown_value: false,
            is_changed: false,
        };
        self.descend(&mut descent, target, caller_hash);
        if now >= self.next_idle_check_at {
            self.next_idle_check_at = now + IDLE_CHECK_INTERVAL;
            descent.is_changed |=
                self.trie.remove_classes(|_, node| now - node.last_used_at > IDLE_TIMEOUT);
        }
        if descent.is_changed {
            self.trie.prune();
        }
        descent.is_changed
    }

    /// Exports the current templates.
    pub fn build_table(&self) -> TemplateTable {
        let entries = self.trie.nodes.iter().map(|(&key, node)| (key, node.is_class));
        TemplateTable { route_key: self.route_key, is_class_by_key: entries.collect() }
    }

    /// Returns the display text of `class`, as in `GET /users/*`, or `None` if it is not a current
    /// class of this route. A segment that fewer than four callers have used is `{hidden}`.
    pub fn format_class(&self, class: RequestClass) -> Option<String> {
        if class.as_hash() == self.route_key {
            return Some("other requests".into());
        }
        self.trie.format_template(class.as_hash())
    }

    /// Follows `target` through the trie. Returns `None` if it stops at a node that it may not
    /// create.
    fn descend(
        &mut self,
        descent: &mut Descent,
        target: RequestTarget<'_>,
        caller_hash: u64,
    ) -> Option<()> {
        let method = target.get_method_label();
        let method_key = derive_literal_key(descent.key, method.as_bytes());
        self.enter_node(descent, method_key, || Label::Text(method.into()))?
            .record_hit(method.as_bytes(), caller_hash);
        for segment in target.iter_segments() {
            let literal_key = derive_literal_key(descent.key, segment);
            let is_literal = self.trie.nodes.contains_key(&literal_key)
                || !target.is_identifier(segment)
                    && self.learn_value(descent, literal_key, target.is_grpc);
            let node = if is_literal {
                self.enter_node(descent, literal_key, || Label::Hidden(Vec::new()))?
            } else {
                self.enter_node(descent, derive_wildcard_key(descent.key), || Label::Wildcard)?
            };
            node.record_hit(segment, caller_hash);
        }
        if !self.trie.nodes.get(&descent.key)?.is_class {
            self.may_create(descent).then_some(())?;
            self.reserve_class(descent.now);
            descent.is_changed = true;
        }
        let node = self.trie.nodes.get_mut(&descent.key)?;
        node.is_class = true;
        node.last_used_at = descent.now;
        Some(())
    }

    /// Moves `descent` to its child `key`, which is created if necessary and allowed.
    fn enter_node(
        &mut self,
        descent: &mut Descent,
        key: u64,
        build_label: impl FnOnce() -> Label,
    ) -> Option<&mut Node> {
        if !self.trie.nodes.contains_key(&key) && !self.may_create(descent) {
            return None;
        }
        let parent_key = std::mem::replace(&mut descent.key, key);
        let build_node = || Node::new(descent.now, parent_key, build_label(), 0);
        Some(self.trie.nodes.entry(key).or_insert_with(build_node))
    }

    /// Records an unknown value of the next segment, and returns whether it becomes a literal.
    fn learn_value(&mut self, descent: &mut Descent, literal_key: u64, is_grpc: bool) -> bool {
        let parent_key = descent.key;
        let is_open = !descent.is_after_unknown_value
            && self.trie.nodes.get(&parent_key).is_some_and(|node| !node.is_high_cardinality)
            && self.may_create(descent);
        if is_open {
            let siblings =
                self.trie.nodes.values().filter(|node| node.is_literal_child_of(parent_key));
            if is_grpc || siblings.count() < MAX_INITIAL_LITERALS {
                return true;
            }
            descent.is_changed |= self.trie.remove_subtrees(|node| {
                node.is_literal_child_of(parent_key) && node.hit_count < MIN_CONFIRMED_HITS
            });
        }
        let Some(parent) = self.trie.nodes.get_mut(&parent_key) else { return false };
        parent.is_high_cardinality |= is_open;
        let frequent_count = parent.window.record_value(literal_key);
        if let Some(typical_count) = parent.window.finish_period()
            && !is_grpc
        {
            descent.is_changed |= self.merge_typical_literals(parent_key, typical_count);
        }
        match frequent_count {
            Some(count) if self.has_creation_token(descent.now, FREQUENT_CREATION_BURST) => {
                let node = Node::new(descent.now, parent_key, Label::Hidden(Vec::new()), count - 1);
                self.trie.nodes.insert(literal_key, node);
                descent.may_create = Some(true);
                true
            }
            _ => {
                descent.is_after_unknown_value = true;
                false
            }
        }
    }

    /// Merges the literals after `parent_key` whose count in the period was near `typical_count`.
    fn merge_typical_literals(&mut self, parent_key: u64, typical_count: f64) -> bool {
        let is_changed = self.trie.remove_subtrees(|node| {
            node.is_literal_child_of(parent_key)
                && node.hit_count < MIN_PERMANENT_HITS
                && (node.period_hit_count as f64) < MIN_FREQUENCY_FACTOR * typical_count
        });
        for node in self.trie.nodes.values_mut().filter(|node| node.parent_key == parent_key) {
            node.period_hit_count = 0;
        }
        is_changed
    }

    /// Whether a class may be created without evidence of frequency. It may evict only noise.
    fn may_create(&self, descent: &mut Descent) -> bool {
        *descent.may_create.get_or_insert_with(|| {
            self.has_creation_token(descent.now, CREATION_BURST)
                && self
                    .find_eviction_victim()
                    .is_none_or(|(_, node)| node.hit_count < MIN_CONFIRMED_HITS)
        })
    }

    fn has_creation_token(&self, now: Time, burst: u32) -> bool {
        self.next_creation_at - now < CREATION_INTERVAL * burst
    }

    /// Consumes a creation token, and evicts a class if the table is full.
    fn reserve_class(&mut self, now: Time) {
        self.next_creation_at = self.next_creation_at.max(now) + CREATION_INTERVAL;
        if let Some((victim_key, _)) = self.find_eviction_victim() {
            self.trie.remove_classes(|key, _| key == victim_key);
        }
    }

    /// Returns the least frequently used class if the table is full.
    fn find_eviction_victim(&self) -> Option<(u64, &Node)> {
        if self.trie.iter_classes().count() < MAX_CLASSES {
            return None;
        }
        self.trie.iter_classes().min_by_key(|(_, node)| node.hit_count)
    }
}
