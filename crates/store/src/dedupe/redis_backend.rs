//! Idempotency records in Redis.

use std::time::Duration;

use seawall_policy::Time;
use seawall_policy::idempotency::{DuplicateStatus, IdempotencyRecord};

use super::{ClaimRequest, ClaimUpdate, IdempotencyStoreError};
use crate::redis::{Client, CommandError, ConnectionClass, Reply, Script, ScriptInvocation};

static WRITE_SCRIPT: Script = Script::new(include_str!("write.lua"));

/// Exceeds the time for which the kernel retransmits the data of a closed socket.
const TOMBSTONE_TTL: Duration = Duration::from_mins(3);

pub(super) async fn apply_update(
    client: &Client,
    request: ClaimRequest,
    update: &ClaimUpdate,
) -> Result<Option<DuplicateStatus>, IdempotencyStoreError> {
    let (action, lease_ttl, ttl, response) = match update {
        ClaimUpdate::SetLease(lease_ttl) => ("write", *lease_ttl, request.ttl, None),
        ClaimUpdate::Complete(response) => {
            ("write", Duration::ZERO, request.ttl, Some(response.to_vec()))
        }
        ClaimUpdate::Release => ("release", Duration::ZERO, TOMBSTONE_TTL, None),
    };
    let encode_ms = |duration: Duration| duration.as_millis().to_string().into_bytes();
    let mut arguments: Vec<Vec<u8>> = vec![
        action.into(),
        request.owner.to_le_bytes().into(),
        request.fingerprint.to_le_bytes().into(),
        encode_ms(lease_ttl),
        encode_ms(ttl),
    ];
    arguments.extend(response);
    let hash_tag = request.key_hash as u8;
    let keys = vec![
        client.build_key("claim", hash_tag, request.key_hash),
        client.build_key("released", hash_tag, request.owner),
    ];

    match client
        .invoke_script(&ScriptInvocation {
            script: &WRITE_SCRIPT,
            keys,
            arguments,
            connection_class: ConnectionClass::Durable,
        })
        .await?
    {
        Reply::Nil => Ok(None),
        reply => {
            let (now, record) = decode_record(reply).ok_or_else(CommandError::unexpected_reply)?;
            Ok(Some(record.classify_duplicate(now, request.fingerprint)))
        }
    }
}

/// Returns Redis's current time and the record.
fn decode_record(reply: Reply) -> Option<(Time, IdempotencyRecord)> {
    let Reply::Array(fields) = reply else { return None };
    let [Reply::Integer(now_ms), Reply::Bytes(fingerprint), Reply::Integer(lease_end_ms), response] =
        <[Reply; 4]>::try_from(fields).ok()?
    else {
        return None;
    };
    let to_time = |millis: i64| Time::default() + Duration::from_millis(millis.unsigned_abs());
    let record = IdempotencyRecord {
        fingerprint: u128::from_le_bytes(fingerprint.try_into().ok()?),
        lease_expires_at: to_time(lease_end_ms),
        response: if let Reply::Bytes(response) = response { Some(response) } else { None },
    };
    Some((to_time(now_ms), record))
}
