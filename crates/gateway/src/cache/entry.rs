//! A cache entry: a stored response with its freshness.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use seawall_policy::Time;
use seawall_policy::cache::{Freshness, HitRate};
use seawall_store::cache::PurgeBucket;
use seawall_wire::EncodedHeaders;

use crate::cache::stored_response::StoredResponse;

/// A hot entry is reloaded from L2 this long before it expires from L1.
const L1_REFRESH_MARGIN: Duration = Duration::from_millis(500);

/// The memory overhead of one header in a `HeaderMap`, and of one entry.
const HEADER_OVERHEAD_BYTES: usize = 112;
const ENTRY_OVERHEAD_BYTES: usize = 424;

static NEXT_ID: AtomicU64 = AtomicU64::new(0);

pub(crate) struct CacheEntry {
    /// Unique in the process.
    pub(crate) id: u64,
    pub(crate) response: StoredResponse,
    /// The response's headers for HTTP/1 clients. They are encoded at the first hit.
    pub(crate) encoded_headers: OnceLock<EncodedHeaders>,
    pub(crate) freshness: Freshness,
    /// A purge of one of `purge_buckets` after this time invalidates the entry.
    pub(crate) fetch_started_at: Time,
    pub(crate) purge_buckets: Box<[PurgeBucket]>,
    /// After this time, the entry must be reloaded from L2.
    pub(crate) l1_expires_at: Time,
    pub(crate) hit_rate: HitRate,
    pub(crate) next_refresh_nanos: AtomicU64,
}

/// The storable part of a response. Headers that are specific to one client are removed.
///
/// `body` is `None` while it is still arriving.
pub(crate) fn build_stored_response(
    status: StatusCode,
    headers: &HeaderMap,
    body: Option<Bytes>,
) -> StoredResponse {
    let has_length = body.is_some() && status != StatusCode::NO_CONTENT;
    let mut stored = StoredResponse::new(status, headers, body.unwrap_or_default());
    for name in ["set-cookie", "set-cookie2", "authentication-info", "proxy-authentication-info"] {
        stored.headers.remove(name);
    }
    if has_length {
        stored.headers.insert(header::CONTENT_LENGTH, stored.body.len().into());
    }
    if let Ok(now) = HeaderValue::try_from(httpdate::fmt_http_date(SystemTime::now())) {
        stored.headers.entry(header::DATE).or_insert(now);
    }
    stored.headers.remove(header::AGE);
    stored
}

impl CacheEntry {
    pub(crate) fn new(
        stored: StoredResponse,
        freshness: Freshness,
        fetch_started_at: Time,
        purge_buckets: Box<[PurgeBucket]>,
        l1_expires_at: Time,
    ) -> Self {
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            response: stored,
            encoded_headers: OnceLock::new(),
            freshness,
            fetch_started_at,
            purge_buckets,
            l1_expires_at,
            hit_rate: HitRate::default(),
            next_refresh_nanos: 0.into(),
        }
    }

    pub(crate) fn is_near_l1_expiry(&self, now: Time) -> bool {
        now + L1_REFRESH_MARGIN >= self.l1_expires_at
    }

    pub(crate) fn estimate_size_bytes(&self) -> usize {
        let StoredResponse { headers, body, .. } = &self.response;
        let header_bytes: usize =
            headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 4).sum();
        ENTRY_OVERHEAD_BYTES
            + headers.capacity() * HEADER_OVERHEAD_BYTES
            + 2 * header_bytes
            + body.len()
            + size_of_val(&*self.purge_buckets)
    }
}
