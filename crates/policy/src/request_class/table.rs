//! The read-only form of a route's templates.

use rustc_hash::FxHashMap;

use super::RequestClass;
use super::target::{RequestTarget, derive_literal_key, derive_wildcard_key};

/// Classifies requests with one hash lookup for each path segment, and no allocation.
#[derive(Debug)]
pub struct TemplateTable {
    pub(super) route_key: u64,
    /// Whether each known template prefix is itself a class.
    pub(super) is_class_by_key: FxHashMap<u64, bool>,
}

impl TemplateTable {
    /// Returns the class of `target`. A segment that is not a learned literal is a wildcard, and
    /// all templates that are not in the table share the route's overflow class.
    #[inline]
    pub fn classify(&self, target: RequestTarget<'_>) -> RequestClass {
        let mut key = derive_literal_key(self.route_key, target.get_method_label().as_bytes());
        for segment in target.iter_segments() {
            let literal_key = derive_literal_key(key, segment);
            let is_literal = self.is_class_by_key.contains_key(&literal_key);
            key = if is_literal { literal_key } else { derive_wildcard_key(key) };
        }
        let is_class = self.is_class_by_key.get(&key) == Some(&true);
        RequestClass::from_hash(if is_class { key } else { self.route_key })
    }
}
