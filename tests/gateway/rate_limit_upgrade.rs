//! Local rate limits and waiting rooms across a binary upgrade.

use crate::support::{Gateway, wait_until};

fn count_allowed(gateway: &Gateway, key: &str, request_count: usize) -> usize {
    let header = format!("X-Api-Key: {key}");
    (0..request_count)
        .filter(|_| gateway.send_request("GET /", &[&header]).get_status() == 200)
        .count()
}

fn format_config(algorithm: &str) -> String {
    format!(
        "limits = 'daily'
         limit.daily = {{ rate = '20/day', key = 'header:x-api-key', algorithm = '{algorithm}' }}
         [[route]]\nrespond = {{}}"
    )
}

#[test]
fn a_daily_quota_survives_two_upgrades() {
    for algorithm in ["token-bucket", "sliding-window", "fixed-window"] {
        let mut gateway = Gateway::start(&format_config(algorithm));
        assert_eq!(count_allowed(&gateway, "exhausted", 25), 20);
        for _ in 0..2 {
            assert_eq!(count_allowed(&gateway, "partial", 6), 6);
            gateway.upgrade_binary();
        }
        let allowed = ["exhausted", "partial", "new"].map(|key| count_allowed(&gateway, key, 25));
        assert_eq!(allowed, [0, 8, 20], "{algorithm}");
    }
}

#[test]
fn a_request_that_the_draining_process_admits_is_charged_in_the_new_one() {
    let config = format!("drain.delay = '20s'\n{}", format_config("fixed-window"));
    let mut gateway = Gateway::start(&config);
    let mut old_connection = gateway.connect();
    assert_eq!(old_connection.send_request("GET /", &["X-Api-Key: first"]).get_status(), 200);
    gateway.upgrade_binary();
    assert_eq!(old_connection.send_request("GET /", &["X-Api-Key: late"]).get_status(), 200);
    drop(old_connection);
    assert!(gateway.wait_for_exit().success());
    wait_until("both keys are known", || gateway.get_metric("rate_limit_keys", "") == 2.0);
    assert_eq!(count_allowed(&gateway, "late", 25), 19);
}

#[test]
fn waiting_room_keeps_its_queue_and_used_tickets_across_an_upgrade() {
    let mut gateway = Gateway::start("[[route]]\nrespond = {}\nwaiting_room = { rate = '1/2s' }");
    let mut responses = std::iter::repeat_with(|| gateway.get("/")).take(100);
    let queued_response = responses.find(|response| response.get_status() == 429).unwrap();
    let ticket =
        format!("Seawall-Ticket: {}", queued_response.get_header("seawall-ticket").unwrap());
    for _ in 0..100 {
        assert_eq!(gateway.get("/").get_status(), 429);
    }
    wait_until("the ticket is admitted", || {
        gateway.send_request("GET /", &[&ticket]).get_status() == 200
    });

    gateway.upgrade_binary();
    assert_eq!(gateway.send_request("GET /", &[&ticket]).get_status(), 429);
    assert_eq!(gateway.get("/").get_status(), 429);
}
