//! Fuzzes the verification of waiting room tickets.

#![no_main]

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use seawall_policy::Time;
use seawall_policy::waiting_room::WaitingRoomPolicy;
use seawall_store::EmbeddedStore;
use seawall_store::waiting_room::{EntryDecision, TicketSigner, WaitingRoom};
use tokio::runtime::LocalRuntime;

static TEMP_DIRECTORY: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());
const NOW: Time = Time::from_nanos(1_800_000_000_000_000_000);

thread_local!(static RUNTIME: LocalRuntime = LocalRuntime::new().unwrap());

libfuzzer_sys::fuzz_target!(|text: &str| {
    RUNTIME.with(|runtime| runtime.block_on(verify_ticket(text)));
});

/// Asserts that an unsigned ticket never lets a caller bypass the queue.
async fn verify_ticket(text: &str) {
    static SIGNER: LazyLock<TicketSigner> = LazyLock::new(|| {
        TicketSigner::open(
            Arc::new(EmbeddedStore::open(&TEMP_DIRECTORY.path().join("store")).unwrap()),
            None,
        )
        .unwrap()
    });
    let room = WaitingRoom::new("sale", &SIGNER, None);
    let policy = WaitingRoomPolicy::new(1, Duration::from_hours(1), 1, Duration::from_hours(9));
    while room.check_entry(NOW, &policy, 1, None).await == EntryDecision::Admitted {}
    assert!(room.check_entry(NOW, &policy, 2, Some(text)).await != EntryDecision::Admitted);
}
