//! The L2 cache: the encoding, lookup and storage of entries in Redis.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;
use seawall_policy::Time;
use seawall_policy::cache::{Credentials, Freshness, SharingScope};
use seawall_store::cache::{CacheLock, L2Write, LockState, PurgeBucket};
use serde::{Deserialize, Serialize};

use super::cache_key::build_variant_key;
use super::fill::CacheFill;
use crate::cache::entry::CacheEntry;
use crate::cache::fill_result::KeyedEntry;
use crate::cache::stored_response::StoredResponse;
use crate::util::clock;

/// How long an entry is retained for revalidation after it can no longer be served.
const REVALIDATION_TTL: Duration = Duration::from_mins(10);

/// A release that changes a layout adds a variant. A record that cannot be decoded is a miss.
#[derive(Serialize, Deserialize)]
enum L2Record<'a> {
    VaryV1(Vec<&'a str>),
    EntryV1(#[serde(borrow)] EntryRecordV1<'a>),
}

/// The order of the fields is a stored format. Their names are not stored.
#[derive(Serialize, Deserialize)]
struct EntryRecordV1<'a> {
    /// A duration rather than a timestamp, because the gateways' clocks may be skewed.
    age: Duration,
    lifetime: Duration,
    stale_while_revalidate: Duration,
    stale_if_error: Duration,
    must_revalidate: bool,
    scope_index: u8,
    purge_buckets: Box<[PurgeBucket]>,
    encoded_response: &'a [u8],
}

const CREDENTIALS_BY_SCOPE_INDEX: [Credentials; 4] =
    [Credentials::None, Credentials::Cookie, Credentials::Caller, Credentials::Authorization];

pub(super) struct L2Result {
    pub(super) entry: Option<Arc<KeyedEntry>>,
    pub(super) lock_state: LockState,
}

/// Looks up the request's variant, and tries to acquire the fill lock unless the entry stays fresh
/// for `min_ttl`. Returns `None` if L2 is not configured or unavailable.
pub(super) async fn lookup_entry(cache_fill: &CacheFill, min_ttl: Duration) -> Option<L2Result> {
    let context = &cache_fill.context;
    let cache_key = &cache_fill.cache_key;
    let l2 = context.worker_context.stores.cache.l2.as_ref()?;
    let purge_buckets = cache_key.compute_purge_buckets(context, cache_fill.get_policy());
    let mut key = cache_key.bytes.clone();
    let mut vary = Arc::<[HeaderName]>::default();
    let mut found = l2.lookup_entry(&key, &purge_buckets, min_ttl).await?;
    if let Some(Ok(L2Record::VaryV1(names))) =
        found.value.as_ref().map(|value| postcard::from_bytes(&value.bytes))
    {
        vary = names.into_iter().map(|name| name.parse().ok()).collect::<Option<_>>()?;
        key = build_variant_key(&key, &vary, context);
        found = l2.lookup_entry(&key, &purge_buckets, min_ttl).await?;
    }
    let entry = found.value.and_then(|value| decode_entry(cache_fill, &value.bytes, value.age));
    let entry = entry.map(|entry| Arc::new(KeyedEntry { entry: entry.into(), vary, key }));
    Some(L2Result { entry, lock_state: found.lock_state })
}

fn decode_entry(
    cache_fill: &CacheFill,
    bytes: &[u8],
    resident_time: Duration,
) -> Option<CacheEntry> {
    let L2Record::EntryV1(record) = postcard::from_bytes(bytes).ok()? else { return None };
    let generated_at =
        Time::default() + (clock::now() - (Time::default() + record.age + resident_time));
    let scope =
        SharingScope::UpTo(*CREDENTIALS_BY_SCOPE_INDEX.get(usize::from(record.scope_index))?);
    let freshness = Freshness {
        generated_at,
        lifetime: record.lifetime,
        stale_while_revalidate: record.stale_while_revalidate,
        stale_if_error: record.stale_if_error,
        must_revalidate: record.must_revalidate,
        scope,
    };
    let mut response = StoredResponse::decode(record.encoded_response)?;
    if response.body.len() > crate::buffer::BLOCK_BYTES {
        let worker_context = &cache_fill.context.worker_context;
        let memory_bytes = worker_context.runtime_config.config.cache.memory.to_bytes();
        // This gateway's L1 may be much smaller than that of the one that stored the entry.
        let memory_bytes = memory_bytes.max(response.body.len());
        let mut retention = worker_context.stores.cache.reserve_retention(memory_bytes);
        retention.try_grow_to(response.body.len()).then_some(())?;
        response.body = seawall_wire::attach_guard(response.body, retention);
    }
    Some(CacheEntry::new(
        response,
        freshness,
        cache_fill.started_at,
        record.purge_buckets,
        cache_fill.compute_l1_expiry(scope),
    ))
}

pub(super) async fn store_entry(
    cache_fill: &CacheFill,
    lock: &CacheLock,
    KeyedEntry { entry, vary, key }: &KeyedEntry,
) {
    let now = clock::now();
    let freshness = &entry.freshness;
    let purge_buckets = &entry.purge_buckets;
    let SharingScope::UpTo(scope) = freshness.scope else { return };
    let ttl = (freshness.get_stale_deadline() - now)
        + REVALIDATION_TTL.max(cache_fill.get_policy().max_stale);
    let build_write = |value: L2Record<'_>, fresh_ttl| L2Write {
        value: postcard::to_vec(&value).expect("serializing to a Vec cannot fail"),
        purge_buckets,
        fresh_ttl,
        storage_ttl: ttl,
    };
    let encoded_response = &entry.response.encode();
    let value = L2Record::EntryV1(EntryRecordV1 {
        age: freshness.get_age(now),
        lifetime: freshness.lifetime,
        stale_while_revalidate: freshness.stale_while_revalidate,
        stale_if_error: freshness.stale_if_error,
        must_revalidate: freshness.must_revalidate,
        scope_index: scope as u8,
        purge_buckets: purge_buckets.clone(),
        encoded_response,
    });
    lock.store_entry(key, build_write(value, freshness.get_expiry() - now)).await;
    if !vary.is_empty() {
        let names = L2Record::VaryV1(vary.iter().map(HeaderName::as_str).collect());
        lock.store_entry(&cache_fill.cache_key.bytes, build_write(names, ttl)).await;
    }
}
