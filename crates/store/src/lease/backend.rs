//! Storage backends for leases. Each operation is atomic.

use std::sync::Arc;
use std::time::Duration;

use redb::{Database, ReadableTable, TableDefinition};
use seawall_policy::Time;
use seawall_policy::lease::{AcquireError, LeaseRecord, MAX_CLOCK_SKEW};

use super::LeaseError;
use crate::redis::{Client, CommandError, ConnectionClass, Redis, Reply, Script, ScriptInvocation};
use crate::{EmbeddedStore, clock};

static APPLY_SCRIPT: Script = Script::new(include_str!("apply.lua"));

/// Maps a lease ID to its owner, expiry time, last fencing token and last tick.
const LEASES_TABLE: TableDefinition<u128, (u128, u64, u64, u64)> =
    TableDefinition::new("leases.v1");

/// How long Redis keeps the last fencing token and tick. By then its clock is far past both.
const HISTORY_TTL: Duration = Duration::from_hours(7 * 24);

#[derive(Clone, Copy)]
pub(super) enum LeaseOperation {
    /// Acquires the lease, optionally for one tick of a schedule.
    Acquire(Option<Time>),
    Renew,
    Release,
}

#[derive(Clone)]
pub(super) enum LeaseBackend {
    Redis(Redis),
    Embedded(Arc<EmbeddedStore>),
}

impl LeaseBackend {
    /// Spawns `task` on a runtime on which [`Self::apply_operation`] may be called.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        drop(match self {
            Self::Redis(redis) => redis.thread.spawn(task),
            Self::Embedded(_) => tokio::spawn(task),
        });
    }

    /// Returns the fencing token of `owner`.
    pub(super) async fn apply_operation(
        &self,
        lease_id: u128,
        owner: u128,
        ttl: Duration,
        operation: LeaseOperation,
    ) -> Result<u64, LeaseError> {
        let store = match self {
            Self::Redis(redis) => {
                return apply_in_redis(&redis.client, lease_id, owner, ttl, operation).await;
            }
            Self::Embedded(store) => store.clone(),
        };
        let update = move |record: &mut LeaseRecord, now| match operation {
            LeaseOperation::Acquire(tick) => record.try_acquire(now, owner, ttl, tick),
            LeaseOperation::Renew => record.try_renew(now, owner, ttl),
            LeaseOperation::Release => record.try_renew(now, owner, Duration::ZERO),
        };
        let write_record = move |store: &EmbeddedStore| {
            Ok(store.with_database(|database| update_record(database, lease_id, update))?)
        };
        store.run_with_timeout(write_record).await?.map_err(LeaseError::Denied)
    }
}

async fn apply_in_redis(
    client: &Client,
    lease_id: u128,
    owner: u128,
    ttl: Duration,
    operation: LeaseOperation,
) -> Result<u64, LeaseError> {
    let (action, tick) = match operation {
        LeaseOperation::Acquire(tick) => ("take", tick),
        LeaseOperation::Renew => ("renew", None),
        LeaseOperation::Release => ("release", None),
    };
    let format_ms = |duration: Duration| duration.as_millis().to_string();
    let tick_ms = tick.map(|tick| format_ms(tick - Time::default())).unwrap_or_default();
    let arguments = [
        action.into(),
        owner.to_string(),
        format_ms(ttl),
        tick_ms,
        format_ms(MAX_CLOCK_SKEW),
        format_ms(HISTORY_TTL),
    ];
    let invocation = ScriptInvocation {
        script: &APPLY_SCRIPT,
        keys: ["lease", "fence"]
            .map(|kind| client.build_key(kind, lease_id as u8, lease_id))
            .into(),
        arguments: arguments.map(String::into_bytes).into(),
        connection_class: ConnectionClass::Lease,
    };
    let denial = match client.invoke_script(&invocation).await? {
        Reply::Integer(fencing_token) => return Ok(fencing_token.unsigned_abs()),
        Reply::Bytes(reason) if reason == b"held" => AcquireError::HeldByOther,
        Reply::Bytes(reason) if reason == b"claimed" => AcquireError::TickClaimed,
        Reply::Bytes(reason) if reason == b"early" => AcquireError::ClockSkew,
        Reply::Bytes(reason) if reason == b"forgotten" => AcquireError::StateLost,
        _ => return Err(CommandError::unexpected_reply().into()),
    };
    Err(LeaseError::Denied(denial))
}

/// Runs `update` in one transaction, and commits only if it modified the record.
fn update_record<T>(
    database: &Database,
    lease_id: u128,
    update: impl FnOnce(&mut LeaseRecord, Time) -> T,
) -> Result<T, redb::Error> {
    let transaction = database.begin_write()?;
    let mut table = transaction.open_table(LEASES_TABLE)?;
    let (owner, expires_at_nanos, fencing_token, tick_nanos) =
        table.get(lease_id)?.map(|row| row.value()).unwrap_or_default();
    let previous = LeaseRecord {
        owner,
        expires_at: Time::from_nanos(expires_at_nanos),
        fencing_token,
        last_tick: Time::from_nanos(tick_nanos),
    };
    let mut record = previous;
    let output = update(&mut record, clock::read_wall_clock());
    if record != previous {
        let row = (
            record.owner,
            record.expires_at.as_nanos(),
            record.fencing_token,
            record.last_tick.as_nanos(),
        );
        table.insert(lease_id, row)?;
        drop(table);
        transaction.commit()?;
    }
    Ok(output)
}
