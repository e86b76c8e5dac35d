//! `Idempotency-Key`: a write runs once, and its repeats get its response.
//!
//! Invariant: once a keyed write has been sent, it finishes without its client. Its key becomes
//! free again only if the upstream's response says that it was not processed.

mod keys;

use std::time::Duration;

use http::{HeaderName, HeaderValue, Response};
use seawall_policy::idempotency::is_unprocessed;
use seawall_store::dedupe::{Claim, ClaimResult, IdempotencyStore, IdempotencyStoreError};
use tokio::sync::oneshot;
use tokio::time::Instant;

use keys::{IdentityRules, RecordKeys};

use super::body_copy::{CopyBudget, tee};
use super::context::RequestState;
use super::request_body::ReplayBody;
use super::route::ProxyRoute;
use super::{ProxyResult, RequestContext, proxy_request};
use crate::buffer::{BLOCK_BYTES, MemoryClass, MemoryReservation};
use crate::cache::stored_response::StoredResponse;
use crate::config;
use crate::state::worker_context::WorkerContext;
use crate::util::clock;
use seawall_policy::refusal::Refusal;

pub(super) const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
const REPLAYED_HEADER: HeaderName = HeaderName::from_static("idempotent-replayed");

/// A body that takes longer is streamed to the client and not stored.
const RESPONSE_BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// Whether the request is a write that has, or must have, a key.
pub(super) fn is_keyed_write(context: &RequestContext, settings: &config::DedupeConfig) -> bool {
    !context.head.method.is_safe()
        && (settings.required || context.head.headers.contains_key(IDEMPOTENCY_KEY))
}

/// A new key, as the structured field string that the header's specification requires.
pub(super) fn generate_key(worker_context: &WorkerContext) -> HeaderValue {
    [b"\"", worker_context.generate_request_id().as_bytes(), b"\""]
        .concat()
        .try_into()
        .expect("hexadecimal digits")
}

pub(super) async fn run_once(
    context: &mut RequestContext,
    route: &ProxyRoute,
    settings: &config::DedupeConfig,
) -> ProxyResult {
    let key = keys::parse_key(&context.head.headers)?.to_vec();
    let body = ReplayBody::read_to_end(context, route, settings.max_body.to_bytes()).await?;
    let worker_context = context.worker_context.clone();
    let identity_rules = IdentityRules::from_config(route.get_runtime_config());
    let keys = RecordKeys::new(context, identity_rules, &key);
    let store = &worker_context.stores.dedupe;
    let result = claim_keys(store, keys, &body.data, context.caller_hash, settings.ttl.0).await;
    drop(body);
    context.now = clock::now();
    match result {
        Ok(ClaimOutcome::Acquired(claims)) => {
            let (sender, receiver) = oneshot::channel();
            let mut subrequest = context.fork();
            subrequest.info.at_most_once = true;
            worker_context.spawn_background_task(execute_write(
                subrequest,
                route.clone(),
                claims,
                settings.clone(),
                sender,
            ));
            let WriteResult { result: write_result, state } =
                receiver.await.or(Err(Refusal::OutcomeUnknown))?;
            context.state = state;
            write_result
        }
        Ok(ClaimOutcome::Replay(record)) => {
            let mut response = StoredResponse::decode(&record)
                .ok_or(Refusal::AnswerNotKept)?
                .into_response()
                .map(Into::into);
            response.headers_mut().insert(REPLAYED_HEADER, HeaderValue::from_static("true"));
            Ok(response)
        }
        Ok(ClaimOutcome::Rejected(refusal)) => {
            if refusal == Refusal::KeyInUse {
                context.set_retry_after(Duration::ZERO);
            }
            Err(refusal)
        }
        Err(error) => {
            worker_context
                .stores
                .warning_throttle
                .warn(format_args!("a keyed write was refused: {error}"));
            Err(Refusal::StoreUnavailable)
        }
    }
}

/// The message from the task that executes a write to the request that started it.
struct WriteResult {
    result: ProxyResult,
    state: RequestState,
}

struct RecordBudget {
    max_bytes: usize,
    memory: MemoryReservation,
}

impl CopyBudget for RecordBudget {
    fn try_reserve(&mut self, bytes: usize) -> bool {
        bytes <= self.max_bytes && (bytes <= BLOCK_BYTES || self.memory.try_grow_to(bytes))
    }

    fn into_guard(self) -> impl Send + 'static {
        self.memory
    }
}

enum ClaimOutcome {
    Acquired(Claims),
    /// The encoded response to the first request.
    Replay(Vec<u8>),
    Rejected(Refusal),
}

/// The claims on a request's [`RecordKeys`].
struct Claims {
    response: Claim,
    guards: Vec<Claim>,
}

async fn claim_keys(
    store: &IdempotencyStore,
    keys: RecordKeys,
    body: &[u8],
    caller: u64,
    ttl: Duration,
) -> Result<ClaimOutcome, IdempotencyStoreError> {
    let append_body = |head: &[u8]| [head, body].concat();
    let mut claimed =
        store.claim_key(&keys.response_key, &append_body(&keys.fingerprint), ttl).await?;
    if let (ClaimResult::Mismatch, Some(fingerprint)) = (&claimed, &keys.fingerprint_v1) {
        claimed = match store.claim_key(&keys.response_key, &append_body(fingerprint), ttl).await? {
            // The key was released meanwhile. A new record must not have this fingerprint.
            ClaimResult::Acquired(claim) => claim.release().await.map(|()| ClaimResult::Running)?,
            result => result,
        };
    }
    let response_claim = match claimed {
        ClaimResult::Acquired(claim) => Some(claim),
        ClaimResult::Mismatch => None,
        ClaimResult::Completed(record) => return Ok(ClaimOutcome::Replay(record)),
        ClaimResult::Running => return Ok(ClaimOutcome::Rejected(Refusal::KeyInUse)),
        ClaimResult::Unknown => return Ok(ClaimOutcome::Rejected(Refusal::OutcomeUnknown)),
    };
    // The guards are claimed last, so that of two identical requests one gets every claim.
    let mut guards = Vec::new();
    let is_new_caller = response_claim.is_some();
    let rejection =
        claim_guards(store, &keys, body, ttl, is_new_caller, &mut guards).await.transpose();
    let rejection = match (response_claim, rejection) {
        (Some(response), None) if store.admits_claim(caller) => {
            return Ok(ClaimOutcome::Acquired(Claims { response, guards }));
        }
        (Some(response), rejection) => {
            guards.push(response);
            rejection.unwrap_or(Err(IdempotencyStoreError::OverQuota))
        }
        (None, rejection) => rejection.unwrap_or(Ok(Refusal::KeyReused)),
    };
    _ = wait_for_all(guards.into_iter().map(Claim::release)).await;
    rejection.map(ClaimOutcome::Rejected)
}

/// Adds the claims that it acquires to `guards`, and returns the refusal of a duplicate.
/// `is_new_caller` is false if the caller has already used the key.
async fn claim_guards(
    store: &IdempotencyStore,
    keys: &RecordKeys,
    body: &[u8],
    ttl: Duration,
    is_new_caller: bool,
    guards: &mut Vec<Claim>,
) -> Result<Option<Refusal>, IdempotencyStoreError> {
    if let Some(guard) = &keys.user_guard {
        match store.claim_key(&guard.key, &[&guard.fingerprint, body].concat(), ttl).await? {
            ClaimResult::Acquired(claim) => guards.push(claim),
            ClaimResult::Running => return Ok(Some(Refusal::KeyInUse)),
            ClaimResult::Mismatch => return Ok(Some(Refusal::KeyReused)),
            _ => return Ok(Some(Refusal::KeyCredentialsChanged)),
        }
    }
    let fingerprint = keys.identity_kind.unwrap_or_default();
    let may_share = is_new_caller && keys.identity_kind.is_some();
    for key in &keys.origin_keys {
        match store.claim_key(&[key, body].concat(), fingerprint, ttl).await? {
            ClaimResult::Acquired(claim) => guards.push(claim),
            // Even another user's guard cannot be shared yet, because it may still be released.
            ClaimResult::Running => return Ok(Some(Refusal::KeyInUse)),
            // It is that of another user, with the same kind of identity.
            ClaimResult::Completed(_) | ClaimResult::Unknown if may_share => {}
            _ => return Ok(Some(Refusal::KeyCredentialsChanged)),
        }
    }
    Ok(None)
}

impl Claims {
    async fn release(self) -> Result<(), IdempotencyStoreError> {
        wait_for_all(self.guards.into_iter().chain([self.response]).map(Claim::release)).await
    }

    /// An empty `record` says that the request ran and that its response was not stored.
    async fn complete(self, record: &[u8]) -> Result<(), IdempotencyStoreError> {
        let guard_writes = self.guards.into_iter().map(|claim| claim.complete(b""));
        wait_for_all(guard_writes.chain([self.response.complete(record)])).await
    }

    async fn abandon(self) -> Result<(), IdempotencyStoreError> {
        wait_for_all(self.guards.into_iter().chain([self.response]).map(Claim::abandon)).await
    }
}

/// Starts every write before it waits for one, so that they share a commit or a round trip.
async fn wait_for_all(
    writes: impl Iterator<Item: Future<Output = Result<(), IdempotencyStoreError>>>,
) -> Result<(), IdempotencyStoreError> {
    for write in writes.collect::<Vec<_>>() {
        write.await?;
    }
    Ok(())
}

/// Runs the write and records its outcome before it responds, so that a client that has its
/// response never finds its key still in use.
async fn execute_write(
    mut context: RequestContext,
    route: ProxyRoute,
    claims: Claims,
    settings: config::DedupeConfig,
    sender: oneshot::Sender<WriteResult>,
) {
    let worker_context = context.worker_context.clone();
    let mut result = proxy_request(&mut context, &route).await;
    let record_count = 1 + claims.guards.len() as u64;
    let charge = |response_bytes: usize| {
        let store = &worker_context.stores.dedupe;
        store.charge_records(
            context.caller_hash,
            record_count,
            response_bytes as u64,
            settings.ttl.0,
        )
    };
    let recorded = match result {
        _ if !context.state.may_have_side_effect() => claims.release().await,
        Ok(ref response) if is_unprocessed(response.status(), response.headers()) => {
            claims.release().await
        }
        Ok(response) => {
            let (head, body) = response.into_parts();
            let budget = RecordBudget {
                max_bytes: settings.max_body.to_bytes(),
                memory: worker_context.stores.buffers.create_reservation(MemoryClass::Required),
            };
            let (body, copy) = tee(body, budget, Some(Instant::now() + RESPONSE_BODY_TIMEOUT));
            let stored = copy
                .finish()
                .await
                .map(|body| StoredResponse::new(head.status, &head.headers, body));
            let record = stored.map(|stored| stored.encode()).unwrap_or_default();
            result = Ok(Response::from_parts(head, body));
            claims.complete(if charge(record.len()) { &record } else { b"" }).await
        }
        Err(_) => {
            charge(0);
            claims.abandon().await
        }
    };
    if let Err(error) = recorded {
        worker_context
            .stores
            .warning_throttle
            .warn(format_args!("a keyed write is not recorded yet: {error}"));
    }
    _ = sender.send(WriteResult { result, state: context.state });
}
