//! What a cache fill passes to the requests that wait for it.

use crate::cache::entry::CacheEntry;
use crate::cache::shared_body::SharedBody;
use http::HeaderName;
use seawall_policy::refusal::Refusal;
use std::sync::Arc;

/// An entry with its variant key, which determines whether it matches another request.
pub(crate) struct KeyedEntry {
    pub(crate) entry: Arc<CacheEntry>,
    pub(crate) vary: Arc<[HeaderName]>,
    pub(crate) key: Vec<u8>,
}

/// A cacheable response whose body is still arriving.
pub(crate) struct StreamingFill {
    /// Its entry has an empty body.
    pub(crate) head: KeyedEntry,
    pub(crate) body: SharedBody,
}

/// The result that a single-flight leader publishes to its followers.
#[derive(Clone)]
pub(crate) enum FillResult {
    Stored(Arc<KeyedEntry>),
    /// An interim result: the fetch is still in flight.
    Streaming(Arc<StreamingFill>),
    /// Each follower must fetch its own response.
    NotShareable,
    /// The upstream returned an error, which may be specific to the leader's request.
    Failed,
    /// Seawall refused the request for a reason that applies to the followers too.
    Refused(Refusal),
}
