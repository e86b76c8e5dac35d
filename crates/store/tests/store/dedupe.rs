//! Idempotency records: the suite that every backend must pass, and the embedded size limit.

use seawall_store::dedupe::{Claim, ClaimResult, DEFAULT_LEASE_TTL, IdempotencyStoreError};

use super::*;

pub(crate) async fn try_claim(
    store: &IdempotencyStore,
    key: &str,
) -> Result<ClaimResult, IdempotencyStoreError> {
    store.claim_key(key.as_bytes(), b"body", HOUR).await
}

pub(crate) async fn acquire_claim(store: &IdempotencyStore, key: &str) -> Claim {
    match try_claim(store, key).await {
        Ok(ClaimResult::Acquired(acquired)) => acquired,
        other => panic!("expected to acquire key={key}, got {other:?}"),
    }
}

pub(crate) async fn wait_until_claimable(store: &IdempotencyStore, key: &str) {
    let is_acquired = async || matches!(try_claim(store, key).await, Ok(ClaimResult::Acquired(_)));
    wait_until_async("the key can be claimed", is_acquired).await;
}

pub(crate) async fn wait_until_unknown(store: &IdempotencyStore, key: &str) {
    let is_unknown = async || match try_claim(store, key).await {
        Ok(ClaimResult::Unknown) => true,
        Ok(ClaimResult::Running) | Err(_) => false,
        other => panic!("{other:?}"),
    };
    wait_until_async("the outcome is unknown", is_unknown).await;
}

/// `open_store` takes a gateway index and a lease TTL.
pub(crate) async fn run_suite(open_store: impl Fn(usize, Duration) -> IdempotencyStore) {
    let store_a = open_store(0, DEFAULT_LEASE_TTL);
    let store_b = open_store(1, DEFAULT_LEASE_TTL);

    let first_claim = acquire_claim(&store_a, "done").await;
    assert!(matches!(try_claim(&store_b, "done").await, Ok(ClaimResult::Running)));
    assert!(matches!(store_b.claim_key(b"done", b"other", HOUR).await, Ok(ClaimResult::Mismatch)));
    first_claim.complete(b"\0\r\n").await.unwrap();
    let result = try_claim(&store_b, "done").await;
    assert!(matches!(result, Ok(ClaimResult::Completed(response)) if response == b"\0\r\n"));

    acquire_claim(&store_a, "released").await.release().await.unwrap();
    drop(acquire_claim(&store_b, "released").await);
    wait_until_unknown(&store_a, "released").await;

    let mut tasks = tokio::task::JoinSet::new();
    for store in [&store_a, &store_b].into_iter().cycle().take(20) {
        let store = store.clone();
        tasks.spawn(async move { try_claim(&store, "race").await.unwrap() });
    }
    let results = tasks.join_all().await;
    assert_eq!(
        results.iter().filter(|result| matches!(result, ClaimResult::Acquired(_))).count(),
        1
    );

    // The future is polled once and dropped. The store's thread may have answered by then.
    tokio::select! {
        biased;
        claim = acquire_claim(&store_a, "cancelled") => claim.release().await.unwrap(),
        () = async {} => {}
    }
    wait_until_claimable(&store_a, "cancelled").await;

    // Lease renewal keeps a running claim alive after a later, completed record has expired.
    let short_lease_store = open_store(0, 2 * SECOND);
    let _slow_claim = acquire_claim(&short_lease_store, "slow").await;
    let result = short_lease_store.claim_key(b"quick", b"body", SECOND).await;
    let Ok(ClaimResult::Acquired(quick_claim)) = result else {
        panic!("expected to acquire key=quick")
    };
    quick_claim.complete(b"").await.unwrap();
    wait_until_claimable(&store_b, "quick").await;
    assert!(matches!(try_claim(&store_b, "slow").await, Ok(ClaimResult::Running)));
}

#[tokio::test]
async fn embedded_records_survive_a_restart_and_respect_max_bytes() {
    let directory = tempfile::tempdir().unwrap();
    let open_store = || {
        IdempotencyStore::with_embedded_store(
            open_embedded_store(&directory),
            1000,
            DEFAULT_LEASE_TTL,
        )
        .unwrap()
    };
    acquire_claim(&open_store(), "stored").await.complete(&[7; 700]).await.unwrap();

    let store = open_store();
    let result = try_claim(&store, "stored").await;
    assert!(matches!(result, Ok(ClaimResult::Completed(response)) if response == [7; 700]));
    assert_eq!(
        acquire_claim(&store, "large").await.complete(&[7; 700]).await,
        Err(IdempotencyStoreError::Full)
    );
    let is_completed_without_response = async || {
        let result = try_claim(&store, "large").await;
        matches!(result, Ok(ClaimResult::Completed(response)) if response.is_empty())
    };
    wait_until_async("the request is recorded as completed", is_completed_without_response).await;
    assert!(matches!(try_claim(&store, "more").await, Err(IdempotencyStoreError::Full)));
}

#[tokio::test]
async fn expired_records_free_their_space() {
    let directory = tempfile::tempdir().unwrap();
    let store =
        IdempotencyStore::with_embedded_store(open_embedded_store(&directory), 200, Duration::ZERO)
            .unwrap();
    drop(store.claim_key(b"old", b"body", Duration::ZERO).await.unwrap());
    wait_until_claimable(&store, "new").await;
}
