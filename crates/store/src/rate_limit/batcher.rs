//! Batches the token requests of many HTTP requests into few Redis calls.
//!
//! One batch is in flight at a time. Requests that arrive meanwhile form the next batch, so the
//! batch size grows with the load.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use seawall_policy::Time;
use seawall_policy::rate_limit::{Quota, TokenRequest, TokenResponse, UsageCounter};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::TokenDebit;
use super::redis_sync::{SyncOperation, SyncRequest, SyncResponse, SyncState};
use crate::redis::{ConnectionClass, Reply, Script, ScriptInvocation};

static ACQUIRE_SCRIPT: Script = Script::new(include_str!("acquire_tokens.lua"));

/// Limits the time for which one script blocks Redis to a few milliseconds.
const MAX_BATCH_SIZE: usize = 512;

/// A script's keys must be in one Cluster slot. This many hash tags spread the keys over the shards
/// and still allow batching.
const HASH_TAG_COUNT: u8 = 16;

/// A batch that contains only renewals is delayed this long, so that more requests can join it.
const RENEWAL_BATCH_DELAY: Duration = Duration::from_millis(1);

/// The script's time unit is the microsecond.
const MICROS_PER_SECOND: f64 = 1e6;

/// The script's response for one key: four `f64` values.
const RESPONSE_BYTES: usize = 32;

pub(super) async fn process_requests(
    state: Arc<SyncState>,
    mut receiver: mpsc::Receiver<SyncRequest>,
) {
    let mut requests = Vec::<SyncRequest>::new();
    while !requests.is_empty() || receiver.recv_many(&mut requests, MAX_BATCH_SIZE).await > 0 {
        if requests.len() < MAX_BATCH_SIZE
            && requests.iter().all(|request| matches!(request.operation, SyncOperation::RenewLease))
        {
            tokio::time::sleep(RENEWAL_BATCH_DELAY).await;
        }
        let free_capacity = MAX_BATCH_SIZE.saturating_sub(requests.len());
        requests.extend(std::iter::from_fn(|| receiver.try_recv().ok()).take(free_capacity));

        let mut batches_by_hash_tag = HashMap::<_, Vec<_>>::new();
        for batch in build_key_batches(&state, requests.drain(..)) {
            let hash_tag = state.client.is_cluster().then(|| batch.get_hash_tag());
            batches_by_hash_tag.entry(hash_tag).or_default().push(batch);
        }
        let tasks: JoinSet<_> = batches_by_hash_tag
            .into_values()
            .map(|batches| execute_batches(state.clone(), batches))
            .collect();
        requests.extend(tasks.join_all().await.into_iter().flatten());
    }
}

/// The requests of one batch that have the same key and quota.
struct KeyBatch {
    key_hash: u128,
    quota: Quota,
    /// When the first request was made, on the caller's clock.
    requested_at: Time,
    /// The same point in time on this thread's clock.
    queued_at: Instant,
    token_request: TokenRequest,
    /// The cost of each waiting request, in the order of `response_senders`.
    costs: Vec<u32>,
    response_senders: Vec<oneshot::Sender<SyncResponse>>,
}

impl KeyBatch {
    fn new(request: &SyncRequest) -> Self {
        let debit = &request.debit;
        Self {
            key_hash: debit.key_hash,
            quota: debit.quota,
            requested_at: debit.charged_at,
            queued_at: request.queued_at,
            token_request: TokenRequest::default(),
            costs: Vec::new(),
            response_senders: Vec::new(),
        }
    }

    /// Returns the current time on the caller's clock.
    fn read_clock(&self) -> Time {
        self.requested_at + self.queued_at.elapsed()
    }

    fn get_hash_tag(&self) -> u8 {
        self.key_hash as u8 % HASH_TAG_COUNT
    }

    fn encode_argument(&self) -> Vec<u8> {
        let Self { quota, token_request, .. } = self;
        let values = [
            f64::from(quota.algorithm() as u8),
            quota.rate() / MICROS_PER_SECOND,
            quota.period_secs() * MICROS_PER_SECOND,
            quota.capacity(token_request.min_tokens.into()),
            token_request.returned_tokens.into(),
            token_request.unsynced_tokens.into(),
            token_request.min_tokens.into(),
            token_request.max_tokens.into(),
        ];
        values.map(f64::to_le_bytes).concat()
    }
}

/// Decides the requests that the previous batch's leases cover, and groups the others by key.
fn build_key_batches(
    state: &SyncState,
    requests: impl Iterator<Item = SyncRequest>,
) -> Vec<KeyBatch> {
    let mut batches = Vec::<KeyBatch>::new();
    let mut last_index_by_key = HashMap::<u128, usize>::new();
    for request in requests {
        let TokenDebit { key_hash, quota, cost, .. } = request.debit;
        let index = match last_index_by_key.get(&key_hash).copied() {
            Some(index) if batches[index].quota == quota => index,
            _ => {
                last_index_by_key.insert(key_hash, batches.len());
                batches.push(KeyBatch::new(&request));
                batches.len() - 1
            }
        };
        let batch = &mut batches[index];
        match request.operation {
            SyncOperation::Refund => {
                batch.token_request.returned_tokens =
                    batch.token_request.returned_tokens.saturating_add(cost);
            }
            SyncOperation::Acquire(response_sender) if !response_sender.is_closed() => {
                let now = batch.read_clock();
                let decision = state.local_state.with_key_state(
                    now,
                    key_hash,
                    &quota,
                    |key_state, partition| key_state.acquire_leased(now, cost, partition),
                );
                match decision {
                    Some(decision) => {
                        _ = response_sender.send(SyncResponse { decided_at: now, decision });
                    }
                    None => {
                        batch.costs.push(cost);
                        batch.response_senders.push(response_sender);
                    }
                }
            }
            SyncOperation::Acquire(_) | SyncOperation::RenewLease => {}
        }
    }
    batches.retain_mut(|batch| {
        let now = batch.read_clock();
        batch.token_request = state.local_state.with_key_state(
            now,
            batch.key_hash,
            &batch.quota,
            |key_state, partition| {
                key_state.build_request(
                    now,
                    batch.token_request.returned_tokens,
                    &batch.costs,
                    partition,
                )
            },
        );
        let token_request = &batch.token_request;
        token_request.max_tokens > 0
            || token_request.returned_tokens > 0
            || token_request.unsynced_tokens > 0
    });
    batches
}

/// Makes one Redis call, and returns the refunds for the next batch.
///
/// On an error the response senders are dropped, so each request falls back to local state.
async fn execute_batches(state: Arc<SyncState>, batches: Vec<KeyBatch>) -> Vec<SyncRequest> {
    let invocation = ScriptInvocation {
        script: &ACQUIRE_SCRIPT,
        keys: batches
            .iter()
            .map(|batch| state.client.build_key("limit", batch.get_hash_tag(), batch.key_hash))
            .collect(),
        arguments: batches.iter().map(KeyBatch::encode_argument).collect(),
        connection_class: ConnectionClass::NonBlocking,
    };
    let Ok(Reply::Bytes(reply)) = state.client.invoke_script(&invocation).await else {
        return Vec::new();
    };

    let mut refunds = Vec::new();
    let (responses, _) = reply.as_chunks::<RESPONSE_BYTES>();
    for (batch, response) in batches.into_iter().zip(responses) {
        let now = batch.read_clock();
        let KeyBatch { key_hash, quota, token_request, costs, response_senders, .. } = batch;
        let (decisions, surplus_tokens) =
            state.local_state.with_key_state(now, key_hash, &quota, |key_state, partition| {
                let token_response = decode_response(now, response);
                key_state.apply_response(now, &token_request, token_response, &costs, partition)
            });
        for (response_sender, decision) in response_senders.into_iter().zip(decisions) {
            _ = response_sender.send(SyncResponse { decided_at: now, decision });
        }
        if surplus_tokens > 0 {
            let debit = TokenDebit { charged_at: now, key_hash, quota, cost: surplus_tokens };
            refunds.push(SyncRequest {
                debit,
                operation: SyncOperation::Refund,
                queued_at: Instant::now(),
            });
        }
    }
    refunds
}

/// Redis returns the counter's age instead of a timestamp, so the clocks need not be synchronized.
fn decode_response(now: Time, bytes: &[u8; RESPONSE_BYTES]) -> TokenResponse {
    let (fields, _) = bytes.as_chunks::<8>();
    let [granted, age_micros, level, previous] =
        std::array::from_fn(|index| f64::from_le_bytes(fields[index]));
    let age_nanos = (age_micros / MICROS_PER_SECOND * 1e9) as u64;
    let since = Time::from_nanos(now.as_nanos().saturating_sub(age_nanos));
    TokenResponse {
        counter: UsageCounter { reference_time: since, level, previous },
        granted_tokens: granted as u32,
    }
}
