//! Tracks how many gateways enforce a rate limit, and this gateway's ratio of the total demand.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use seawall_policy::rate_limit::QuotaPartition;

use super::redis_sync::SyncState;
use crate::hashing::generate_unique_id;
use crate::redis::{ConnectionClass, Reply, Script, ScriptInvocation};

static DEMAND_SCRIPT: Script = Script::new(include_str!("demand_sync.lua"));

/// It also bounds the delay until a limiter uses Redis again after a failure.
const SYNC_INTERVAL: Duration = Duration::from_millis(250);

/// A gateway that has not reported for this long is no longer counted.
const GATEWAY_TTL: Duration = Duration::from_secs(3);

/// Demand is an EWMA of the request count, kept as an unnormalized integer sum. Each interval
/// decays it by `1 / DECAY_DIVISOR`, which gives a time constant of about two seconds.
const DECAY_DIVISOR: u64 = 8;

pub(super) async fn sync_demand(state: Arc<SyncState>, limiter_id: u128) {
    let gateway_id = generate_unique_id();
    let key = state.client.build_key("fleet", limiter_id as u8, limiter_id);
    let mut previous_request_count = 0;
    let mut demand = 0_u64;
    loop {
        let stats = state.local_state.get_stats();
        let request_count = stats.allowed_count + stats.rejected_count;
        demand = demand - demand.div_ceil(DECAY_DIVISOR) + (request_count - previous_request_count);
        previous_request_count = request_count;

        let arguments = [gateway_id, demand.into(), GATEWAY_TTL.as_millis()];
        let invocation = ScriptInvocation {
            script: &DEMAND_SCRIPT,
            keys: vec![key.clone()],
            arguments: arguments.map(|number| number.to_string().into_bytes()).into(),
            connection_class: ConnectionClass::NonBlocking,
        };
        if let Ok(reply) = state.client.invoke_script(&invocation).await
            && let &[Reply::Integer(gateway_count), Reply::Integer(total_demand)] = reply.as_array()
        {
            let partition =
                QuotaPartition::new(gateway_count as u32, demand as f64, total_demand as f64);
            state.local_state.set_partition(partition);
            state.is_redis_healthy.store(true, Relaxed);
        }
        tokio::time::sleep(SYNC_INTERVAL).await;
    }
}
