//! Request classes: groups of requests that run the same upstream code.
//!
//! A class is a route, a method and a path template, such as `GET /users/*`. A route's
//! [`TemplateLearner`] learns the templates from a sample of its requests, and exports them as an
//! immutable [`TemplateTable`], which classifies every request.

mod learner;
mod segment_window;
mod snapshot;
mod table;
mod target;
mod trie;

pub use self::learner::{MAX_CLASSES, TemplateLearner};
pub use self::snapshot::TemplateSnapshot;
pub use self::table::TemplateTable;
pub use self::target::RequestTarget;

/// A class whose requests stay open for this long is taken for long polls.
pub(crate) const MIN_LONG_POLL_TIME: std::time::Duration = std::time::Duration::from_secs(10);

/// Identifies a route, a method and a path template. It is equal on every gateway.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct RequestClass(u64);

impl RequestClass {
    /// Creates a class from a hash that is equal for all of its requests.
    pub const fn from_hash(hash: u64) -> Self {
        Self(hash)
    }

    /// The hash that identifies the class.
    pub const fn as_hash(self) -> u64 {
        self.0
    }
}
