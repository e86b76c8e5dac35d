//! Heartbeat-based membership: the live gateways and the latest status of each.

use std::time::Duration;

use crate::redis::{ConnectionClass, Redis, Reply, Script, ScriptInvocation};

static HEARTBEAT_SCRIPT: Script = Script::new(include_str!("membership.lua"));

const REPLY_TIMEOUT: Duration = Duration::from_millis(500);

/// Publishes this gateway's `status`, and returns the status of every gateway that has sent a
/// heartbeat in the last 5 seconds. Returns `None` if Redis is unavailable.
pub async fn send_heartbeat(
    redis: &Redis,
    gateway_name: &str,
    status: Vec<u8>,
) -> Option<Vec<Vec<u8>>> {
    let invocation = ScriptInvocation {
        script: &HEARTBEAT_SCRIPT,
        keys: vec![redis.client.build_key("roster", 0, 0)],
        arguments: vec![gateway_name.into(), status],
        connection_class: ConnectionClass::NonBlocking,
    };
    let reply = redis.invoke_with_timeout(invocation, REPLY_TIMEOUT).await?;
    let statuses = reply.as_array().iter().filter_map(|element| match element {
        Reply::Bytes(status) => Some(status.clone()),
        _ => None,
    });
    Some(statuses.collect())
}
