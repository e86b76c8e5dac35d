//! Waiting rooms: queue order, ticket validation and operation without Redis.

use seawall_policy::waiting_room::WaitingRoomPolicy;
use seawall_store::waiting_room::{EntryDecision, TicketSigner, WaitingRoom};

use super::*;

struct QueuedCaller {
    ticket: String,
    position: u64,
    retry_after: Duration,
}

fn expect_queued(decision: EntryDecision) -> QueuedCaller {
    let EntryDecision::Queued { ticket, position, retry_after } = decision else {
        panic!("expected the caller to be queued, got {decision:?}")
    };
    QueuedCaller { ticket, position, retry_after }
}

pub(crate) async fn run_suite(handles: Option<[&Redis; 2]>) {
    let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let open_room = |name, gateway_index: usize| {
        let redis = handles.map(|handles| handles[gateway_index]);
        WaitingRoom::new(
            name,
            &TicketSigner::open(open_embedded_store(&directories[gateway_index]), redis).unwrap(),
            redis,
        )
    };
    let room = open_room("sale", 0);
    let remote_room = handles.map(|_| open_room("sale", 1));
    let peer_room = remote_room.as_ref().unwrap_or(&room);
    let policy = WaitingRoomPolicy::new(1, HOUR, 2, 3 * HOUR);
    let check_entry = async |room: &WaitingRoom, time, caller, ticket: Option<&str>| {
        room.check_entry(time, &policy, caller, ticket).await
    };

    assert_eq!(check_entry(&room, now(), 0, None).await, EntryDecision::Admitted);
    assert_eq!(check_entry(peer_room, now(), 0, None).await, EntryDecision::Admitted);
    let first_caller = expect_queued(check_entry(&room, now(), 1, None).await);
    let ticket = Some(first_caller.ticket.as_str());
    let valid_from = now() + first_caller.retry_after;
    assert_eq!(first_caller.position, 1);
    assert_eq!(expect_queued(check_entry(peer_room, now(), 2, None).await).position, 2);
    let retry = expect_queued(check_entry(peer_room, now(), 1, ticket).await);
    assert_eq!(retry.position, 1, "an early retry must keep its position");
    let other_caller = expect_queued(check_entry(&room, now(), 3, ticket).await);
    assert_eq!(other_caller.position, 3, "another caller's ticket must be ignored");
    let backdated_ticket = format!("0{}", &first_caller.ticket[1..]);
    for forged_ticket in [&backdated_ticket, "", "ééééééééééééééééééé"] {
        let decision = check_entry(&room, now(), 1, Some(forged_ticket)).await;
        assert!(matches!(decision, EntryDecision::Full { .. }));
    }
    let in_other_room = check_entry(&open_room("other", 0), now(), 1, ticket).await;
    assert_eq!(
        in_other_room,
        EntryDecision::Admitted,
        "an empty room must ignore another room's ticket"
    );
    let after_restart = check_entry(&open_room("sale", 0), now(), 1, ticket).await;
    assert_eq!(expect_queued(after_restart).position, 1);

    assert_eq!(check_entry(peer_room, valid_from, 1, ticket).await, EntryDecision::Admitted);
    assert_ne!(check_entry(&room, valid_from, 1, ticket).await, EntryDecision::Admitted);
}

#[tokio::test]
async fn waiting_room_works_while_redis_is_down() {
    let mut deployment = Deployment::start_standalone();
    let directory = tempfile::tempdir().unwrap();
    deployment.servers[0].kill();
    let redis = Redis::start(build_options(&deployment)).unwrap();
    let signer = TicketSigner::open(open_embedded_store(&directory), Some(&redis)).unwrap();
    let room = WaitingRoom::new("sale", &signer, Some(&redis));
    let policy = WaitingRoomPolicy::new(1, HOUR, 1, HOUR);
    assert_eq!(room.check_entry(now(), &policy, 0, None).await, EntryDecision::Admitted);
    let QueuedCaller { ticket, retry_after, .. } =
        expect_queued(room.check_entry(now(), &policy, 1, None).await);
    assert_eq!(
        room.check_entry(now() + retry_after, &policy, 1, Some(&ticket)).await,
        EntryDecision::Admitted
    );
    assert_ne!(
        room.check_entry(now() + retry_after, &policy, 1, Some(&ticket)).await,
        EntryDecision::Admitted
    );
}
