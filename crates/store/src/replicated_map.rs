//! A small last-writer-wins (LWW) map, replicated to every gateway and usable without Redis.
//!
//! Each gateway has a replica on disk, and Redis holds one more. Replicas are merged entry by
//! entry, so they converge after a network partition and after Redis has lost its data.
//!
//! Other processes read its timestamps, so every `now` parameter is a wall clock time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use seawall_policy::Time;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::EmbeddedStore;
use crate::hashing::generate_unique_id;
use crate::redis::{ConnectionClass, Redis, Reply, Script, ScriptInvocation};

static SYNC_SCRIPT: Script = Script::new(include_str!("replicated_map.lua"));

const RECORD_KIND: &str = "board";
const RECORD_NAME: &str = "all";

const MAX_ENTRIES: usize = 10_000;
const MAX_AUDIT_RECORDS: usize = 256;

/// How long an expired entry is kept as a tombstone, so that a stale replica cannot restore it.
const TOMBSTONE_TTL: Duration = Duration::from_hours(30 * 24);

/// Interval between calls to [`ReplicatedMap::sync_with_redis`]. It sets the propagation delay.
pub const SYNC_INTERVAL: Duration = Duration::from_millis(200);

const REPLY_TIMEOUT: Duration = Duration::from_millis(500);

/// Each compare-and-swap conflict with another gateway costs one more round trip.
const MAX_SYNC_ROUNDS: usize = 5;

/// Removals are backdated by this much, so that they apply at once on a gateway whose clock lags.
const MAX_CLOCK_SKEW: Duration = Duration::from_hours(1);

/// Error of [`ReplicatedMap::apply_update`].
#[derive(Debug, thiserror::Error)]
pub enum ReplicatedMapError {
    /// The map has reached its maximum number of unexpired entries.
    #[error("the maximum of {MAX_ENTRIES} overrides is reached: remove some")]
    Full,
}

/// A release that changes this layout must use another Redis key and migrate the replica on disk.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Replica {
    #[serde(rename = "notes")]
    entries: BTreeMap<String, LwwEntry>,
    /// Keyed by write ID, which sorts chronologically.
    #[serde(rename = "log")]
    audit_log: BTreeMap<String, Value>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct LwwEntry {
    #[serde(rename = "written")]
    write_id: String,
    value: Value,
    /// Since the Unix epoch. A removal is an entry that has already expired.
    #[serde(rename = "over_at")]
    expires_at_nanos: u64,
}

impl LwwEntry {
    fn is_live(&self, now: Time) -> bool {
        now.as_nanos() < self.expires_at_nanos
    }
}

impl Replica {
    fn merge(&mut self, other: &Self, now: Time) {
        for (key, entry) in &other.entries {
            if self.entries.get(key).is_none_or(|local| local.write_id < entry.write_id) {
                self.entries.insert(key.clone(), entry.clone());
            }
        }
        self.entries
            .retain(|_, entry| now - Time::from_nanos(entry.expires_at_nanos) < TOMBSTONE_TTL);
        let mut tombstones: Vec<_> = self
            .entries
            .iter()
            .filter(|(_, entry)| !entry.is_live(now))
            .map(|(key, entry)| (entry.expires_at_nanos, key.clone()))
            .collect();
        tombstones.sort();
        for (_, key) in tombstones.iter().rev().skip(MAX_ENTRIES) {
            self.entries.remove(key);
        }
        self.audit_log.extend(other.audit_log.clone());
        while self.audit_log.len() > MAX_AUDIT_RECORDS {
            self.audit_log.pop_first();
        }
    }

    /// Hybrid logical clock: the ID exceeds that of every write in this replica, despite skew.
    fn generate_write_id(&self, now: Time) -> String {
        let last_id = self.audit_log.keys().next_back();
        let last_ms = last_id.and_then(|id| u64::from_str_radix(id.get(..12)?, 16).ok());
        let min_ms = last_ms.map_or(0, |last_ms| last_ms + 1);
        let timestamp_ms = (now.as_nanos() / 1_000_000).max(min_ms);
        format!("{timestamp_ms:012x}{:04x}", generate_unique_id() as u16)
    }
}

/// An insertion, replacement or removal of one entry.
pub struct MapUpdate {
    /// Key of the entry.
    pub key: String,
    /// The new value. `None` removes the entry.
    pub value: Option<Value>,
    /// Wall clock time at which `value` expires.
    pub expires_at: Time,
}

/// The contents of Redis as of the last reply.
#[derive(Default)]
struct RemoteState {
    version: Vec<u8>,
    replica: Replica,
}

/// This process's replica of the map and of its audit log.
pub struct ReplicatedMap {
    replica: Arc<Mutex<Replica>>,
    /// Incremented after each change of `replica`.
    revision: AtomicU64,
    saved_revision: AtomicU64,
    store: Option<Arc<EmbeddedStore>>,
    redis: Option<Redis>,
    remote: tokio::sync::Mutex<RemoteState>,
}

impl ReplicatedMap {
    /// Loads the replica from `store`. Blocks on disk I/O.
    pub fn open(
        store: Arc<EmbeddedStore>,
        redis: Option<Redis>,
    ) -> Result<Self, crate::EmbeddedStoreError> {
        let replica = store.get_record::<Replica>(RECORD_KIND, RECORD_NAME)?.unwrap_or_default();
        Ok(Self::new(replica, Some(store), redis))
    }

    /// Creates a replica without persistence, for a service that reads its gateways' entries.
    pub fn new_in_memory(redis: Redis) -> Self {
        Self::new(Replica::default(), None, Some(redis))
    }

    fn new(replica: Replica, store: Option<Arc<EmbeddedStore>>, redis: Option<Redis>) -> Self {
        Self {
            replica: Arc::new(replica.into()),
            revision: AtomicU64::new(0),
            saved_revision: AtomicU64::new(0),
            store,
            redis,
            remote: Default::default(),
        }
    }

    /// Writes the replica to disk if it has changed since the last successful call.
    pub async fn save_to_disk(&self) -> Result<(), crate::EmbeddedStoreError> {
        let Some(store) = &self.store else { return Ok(()) };
        let revision = self.revision.load(SeqCst);
        if self.saved_revision.load(SeqCst) < revision {
            let replica = self.replica.clone();
            let write_snapshot = move |store: &EmbeddedStore| {
                let snapshot = replica.lock().clone();
                store.put_record(RECORD_KIND, RECORD_NAME, &snapshot)
            };
            store.run_with_timeout(write_snapshot).await?;
            self.saved_revision.fetch_max(revision, SeqCst);
        }
        Ok(())
    }

    /// Returns an opaque value that changes whenever [`get_entries`](Self::get_entries) would.
    pub fn get_version(&self, now: Time) -> impl PartialEq + use<> {
        let replica = self.replica.lock();
        let live_entries = replica.entries.values().filter(|entry| entry.is_live(now));
        live_entries.map(|entry| entry.write_id.clone()).collect::<Vec<_>>()
    }

    /// Returns the entries that have not expired at `now`.
    pub fn get_entries(&self, now: Time) -> BTreeMap<String, Value> {
        let replica = self.replica.lock();
        let live_entries = replica.entries.iter().filter(|(_, entry)| entry.is_live(now));
        live_entries.map(|(key, entry)| (key.clone(), entry.value.clone())).collect()
    }

    /// Returns the write ID and audit record of each recent write, oldest first.
    pub fn get_audit_log(&self) -> Vec<(String, Value)> {
        self.replica.lock().audit_log.clone().into_iter().collect()
    }

    /// Applies `update`, appends `audit_record` to the log, and returns the write ID.
    ///
    /// Both take effect in memory at once. [`save_to_disk`](Self::save_to_disk) persists them.
    pub fn apply_update(
        &self,
        now: Time,
        update: Option<MapUpdate>,
        audit_record: Value,
    ) -> Result<String, ReplicatedMapError> {
        let mut replica = self.replica.lock();
        let mut updated = Replica::default();
        let write_id = replica.generate_write_id(now);
        if let Some(MapUpdate { key, value, expires_at }) = update {
            let other_live_entries = replica
                .entries
                .iter()
                .filter(|(other_key, entry)| **other_key != key && entry.is_live(now));
            if value.is_some() && other_live_entries.count() >= MAX_ENTRIES {
                return Err(ReplicatedMapError::Full);
            }
            let expires_at = if value.is_some() {
                expires_at
            } else {
                Time::default() + (now - Time::default()).saturating_sub(MAX_CLOCK_SKEW)
            };
            let entry = LwwEntry {
                write_id: write_id.clone(),
                value: value.unwrap_or_default(),
                expires_at_nanos: expires_at.as_nanos(),
            };
            updated.entries.insert(key, entry);
        }
        updated.audit_log.insert(write_id.clone(), audit_record);
        updated.merge(&replica, now);
        *replica = updated;
        self.revision.fetch_add(1, SeqCst);
        Ok(write_id)
    }

    /// Merges the local replica and the one in Redis into each other.
    ///
    /// Returns whether they are now equal. Without Redis it returns `true`.
    pub async fn sync_with_redis(&self, now: Time) -> bool {
        let Some(redis) = &self.redis else { return true };
        let mut remote = self.remote.lock().await;
        for round in 0..MAX_SYNC_ROUNDS {
            let snapshot = self.replica.lock().clone();
            let new_replica = if round > 0 && snapshot != remote.replica {
                serde_json::to_vec(&snapshot).ok()
            } else {
                None
            };
            let is_write = new_replica.is_some();
            let invocation = ScriptInvocation {
                script: &SYNC_SCRIPT,
                keys: vec![redis.client.build_key("steering", 0, 0)],
                arguments: [remote.version.clone()].into_iter().chain(new_replica).collect(),
                connection_class: ConnectionClass::NonBlocking,
            };
            let Some(reply) = redis.invoke_with_timeout(invocation, REPLY_TIMEOUT).await else {
                return false;
            };
            match reply.as_array() {
                [Reply::Bytes(version)] if is_write => {
                    remote.version = version.clone();
                    remote.replica = snapshot;
                }
                [Reply::Bytes(version), Reply::Bytes(json)] => {
                    remote.version = version.clone();
                    remote.replica = serde_json::from_slice(json).unwrap_or_default();
                    self.merge_remote(&remote.replica, now);
                }
                _ => {}
            }
            if *self.replica.lock() == remote.replica {
                return true;
            }
        }
        false
    }

    fn merge_remote(&self, remote: &Replica, now: Time) {
        let mut replica = self.replica.lock();
        let previous = replica.clone();
        replica.merge(remote, now);
        if *replica != previous {
            self.revision.fetch_add(1, SeqCst);
        }
    }
}
