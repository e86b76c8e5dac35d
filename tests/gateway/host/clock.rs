//! A gateway starts while its wall clock is a day behind, and the clock is then corrected.

use std::process::Command;

use super::{clear_fault, parse_json, post_order, set_fault, start_with_faults};
use crate::degrade::{run_ctl, run_ctl_json};
use crate::support::redis::Deployment;
use crate::support::{
    ConfigBuilder, Gateway, GatewayFixture, MockUpstream, capture_stdout, wait_until,
};

fn start_before_clock_step(config: &str) -> Gateway {
    let fixture = GatewayFixture::new();
    set_fault(&fixture, "clock-behind");
    let gateway = start_with_faults(fixture, config);
    clear_fault(&gateway, "clock-behind");
    gateway
}

fn format_upstreams(first: &MockUpstream, second: &MockUpstream) -> String {
    format!("upstream.first.endpoints = '{first}'\nupstream.second.endpoints = '{second}'")
}

#[test]
fn reads_follow_writes_between_a_stepped_and_an_unstepped_gateway() {
    let [primary, replica] = ["primary", "replica"].map(MockUpstream::with_name);
    let config = format!(
        "{}\n[[route]]\nupstream = 'first'\nreads = {{ upstream = 'second', follow_writes = '1m' }}",
        format_upstreams(&primary, &replica)
    );
    let stepped = start_before_clock_step(&config);
    let unstepped = Gateway::start(&config);
    for (writer, reader) in [(&stepped, &unstepped), (&unstepped, &stepped)] {
        let write = writer.send_request("POST /", &[]);
        let header = format!("X-Seawall-Wrote: {}", write.get_header("x-seawall-wrote").unwrap());
        assert_eq!(reader.send_request("GET /", &[&header]).get_body_text(), "primary");
        assert_eq!(reader.get("/").get_body_text(), "replica");
    }
}

#[test]
fn a_timed_override_and_a_ticket_stay_valid_across_a_fleet_with_a_stepped_clock() {
    let redis = Deployment::start_standalone();
    let upstream = MockUpstream::with_status(200);
    let waiting_room_route =
        "[[route]]\npath = '/room'\nrespond = {}\nwaiting_room = { rate = '1/m' }";
    let global_keys = format!("redis.url = '{}'\n{waiting_room_route}", redis.url);
    let config =
        ConfigBuilder::new(&upstream).global(&global_keys).route("name = 'orders'").build();
    let stepped = start_before_clock_step(&config);
    let unstepped = Gateway::start(&config);

    run_ctl(&stepped, "degrade orders --for 30m");
    wait_until("the override applies on both", || unstepped.get("/").get_status() == 503);

    let mut responses = std::iter::repeat_with(|| stepped.get("/room")).take(5);
    let waiting = responses.find(|response| response.get_status() == 429).unwrap();
    let ticket = waiting.get_header("seawall-ticket").unwrap();
    let repeated = unstepped.send_request("GET /room", &[&format!("Seawall-Ticket: {ticket}")]);
    assert_eq!(parse_json(&repeated)["ticket"], ticket);
}

#[test]
fn a_canary_keeps_its_step_over_an_upgrade_after_a_clock_step() {
    let [main, canary] = ["main", "canary"].map(MockUpstream::with_name);
    let config = format!(
        "{}\n[[route]]\nupstream = 'first'
         canary = {{ upstream = 'second', steps = ['25%', '100%'], every = '1h' }}",
        format_upstreams(&main, &canary)
    );
    let mut gateway = start_before_clock_step(&config);
    assert_eq!(gateway.get_metric("canary_share", ""), 0.25);
    gateway.upgrade_binary();
    assert_eq!(gateway.get_metric("canary_share", ""), 0.25);
}

#[test]
fn a_deferred_write_shows_the_wall_clock_time_of_its_arrival() {
    let upstream = MockUpstream::with_status(400);
    let config = ConfigBuilder::new(&upstream).route("name = 'orders'\nfallback = 'defer'").build();
    let gateway = start_before_clock_step(&config);
    let get_utc_date =
        || capture_stdout(Command::new("date").args(["-u", "+%F"])).trim().to_owned();
    run_ctl(&gateway, "degrade orders");
    let date_before = get_utc_date();
    assert_eq!(post_order(&gateway, "order").get_status(), 202);
    let dates = [date_before, get_utc_date()];
    run_ctl(&gateway, "restore orders");
    gateway.wait_for_metric("deferred_writes", "set_aside", 1.0);
    let list = run_ctl_json(&gateway, "deferred");
    let received = list["writes"][0]["received"].as_str().unwrap();
    assert!(dates.iter().any(|date| received.starts_with(date)), "{received}");
}
