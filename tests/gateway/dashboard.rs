//! End-to-end tests of the dashboard in a real browser.

use rustix::process::Signal;
use serde_json::json;

use crate::degrade::{run_ctl, run_ctl_json};
use crate::support::redis::Deployment;
use crate::support::{
    Browser, ConfigBuilder, Gateway, MockUpstream, RawConnection, start_fleet, wait_until,
};

const XSS_PAYLOAD: &str = "<img/src=x/onerror=document.title=1>";

#[test]
fn login_link_is_single_use_and_a_route_can_be_degraded_and_restored_by_keyboard() {
    let upstream = MockUpstream::with_status(200);
    let redis = Deployment::start_standalone();
    let global_keys = "limit.quota = { rate = '1/h', key = 'query:q' }\n[[route]]\npath = '/limited'\nrespond = {}\nlimits = 'quota'";
    let [gateway, other_gateway] = start_fleet(
        &redis,
        &ConfigBuilder::new(&upstream)
            .global(global_keys)
            .route("name = 'web'\ncache.ttl = '1h'")
            .build(),
    );
    gateway.get("/");
    let link = run_ctl(&gateway, "open");
    assert!(!link.contains(&gateway.read_admin_token()));
    let mut browser = Browser::open_url(link.trim());
    browser.wait_for_text("All is well.");
    browser.wait_for_text(&format!("process {}", other_gateway.pid));
    let login_code = link.trim().split_once("#code=").unwrap().1;
    assert_eq!(
        RawConnection::connect(gateway.admin_address)
            .send_request_with_body("POST /login", &[], login_code.as_bytes())
            .get_status(),
        401
    );

    browser.press_button("Degrade web?");
    browser.submit_text(XSS_PAYLOAD);
    browser.wait_for_text("web is off for 100% of callers.");
    browser.wait_for_text(XSS_PAYLOAD);
    wait_until("the other gateway applies the override", || {
        other_gateway.get("/").get_status() == 503
    });
    assert_eq!(run_ctl_json(&gateway, "history")["history"][0]["why"], XSS_PAYLOAD);
    assert_eq!(browser.evaluate_script("document.activeElement.innerText"), "Undo");
    browser.submit_text("");
    browser.wait_for_text("All is well.");

    let path = "/%3Cb%3E'&lt;";
    wait_until("the path and the key are shown", || {
        for _ in 0..20 {
            gateway.get(path);
            gateway.get("/limited?q=%3Cimg%20src=x%3E");
        }
        browser.evaluate_script(&format!("document.body.innerText.includes({})", json!(path)))
            == true
    });
    assert_eq!(browser.evaluate_script("document.querySelectorAll('img').length"), 0);
    assert_eq!(
        browser.evaluate_script(
            "performance.getEntriesByType('resource').every(entry => entry.name.startsWith(origin))"
        ),
        true
    );

    gateway.send_signal(Signal::STOP);
    browser.wait_for_text("No word from the gateway");
}

#[test]
fn dashboard_prompts_for_the_token_and_fits_1000_routes_in_a_mobile_viewport() {
    let upstream = MockUpstream::with_status(200);
    let routes: String = (0..1000)
        .map(|index| format!("[[route]]\npath = '/thing{index}'\nupstream = 'app'\n"))
        .collect();
    let gateway = ConfigBuilder::new(&upstream).global(&routes).start();
    let mut browser = Browser::open_url(&format!("http://{}/", gateway.admin_address));
    browser.call_method(
        "Emulation.setDeviceMetricsOverride",
        json!({ "width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": false }),
    );
    browser.wait_for_text("paste its admin token");
    browser.submit_text("wrong");
    browser.wait_for_text("not this gateway's admin token");
    browser.submit_text("wro“ng");
    browser.wait_for_text("not this gateway's admin token");
    browser.submit_text(&format!("“{}” ", gateway.read_admin_token()));
    browser.wait_for_text("and 976 more");
    let table_top =
        browser.evaluate_script("document.querySelector('table').getBoundingClientRect().top");
    assert!(table_top.as_f64().unwrap() < 350.0, "{table_top}");
    browser.evaluate_script("document.querySelector('[type=search]').focus()");
    browser.submit_text("thing777");
    browser.wait_for_text("/thing777");
    assert_eq!(browser.evaluate_script("document.documentElement.scrollWidth <= innerWidth"), true);
}

fn open_dashboard(gateway: &Gateway) -> Browser {
    let mut browser = Browser::open_url(run_ctl(gateway, "open").trim());
    browser.wait_for_text("Routes");
    browser
}

/// About 400 kbit/s, with a round trip of 800 ms.
fn throttle_link(browser: &mut Browser) {
    browser.call_method("Network.enable", json!({}));
    let conditions = json!({
        "offline": false, "latency": 800, "downloadThroughput": 50_000, "uploadThroughput": 50_000,
    });
    browser.call_method("Network.emulateNetworkConditions", conditions);
}

#[test]
fn a_double_click_on_a_slow_link_makes_one_change_that_the_history_can_undo() {
    let upstream = MockUpstream::with_status(200);
    let gateway = ConfigBuilder::new(&upstream).route("name = 'web'").start();
    let mut browser = open_dashboard(&gateway);
    throttle_link(&mut browser);
    browser.press_button("Degrade web?");
    browser.evaluate_script(
        "reason.value = 'hot'; for (const _ of 'ab') document.getElementById('confirm').click()",
    );
    browser.wait_for_text("web is off for 100% of callers.");
    assert_eq!(
        browser.evaluate_script("performance.getEntriesByName(origin + '/api/set').length"),
        1
    );

    browser.evaluate_script("document.body.replaceChildren(); location.reload()");
    browser.wait_for_text("the dashboard, ");
    browser.press_button("Undo degrade web 100%");
    browser.wait_for_text("Done: undo");
    assert_eq!(gateway.get("/").get_status(), 200);
}

#[test]
fn a_change_that_times_out_is_reported_once_it_has_applied() {
    let upstream = MockUpstream::with_status(200);
    let gateway = ConfigBuilder::new(&upstream).route("name = 'web'").start();
    let mut browser = open_dashboard(&gateway);
    browser.press_button("Degrade web?");
    gateway.send_signal(Signal::STOP);
    browser.submit_text("");
    browser.wait_for_text("The change may still apply");
    gateway.send_signal(Signal::CONT);
    browser.wait_for_text("It has applied: degrade web");
}

#[test]
fn ejected_and_drained_endpoints_come_first_and_a_plan_shows_its_actions() {
    let upstreams: Vec<_> = (0..29).map(|_| MockUpstream::with_status(200)).collect();
    let dead_address = crate::support::allocate_address();
    let mut endpoints: Vec<&dyn std::fmt::Display> =
        upstreams.iter().map(|upstream| upstream as _).collect();
    endpoints.insert(27, &dead_address);
    let gateway = ConfigBuilder::with_endpoints(&endpoints)
        .global("plan.sale.actions = [{ action = 'degrade', target = 'web', share = '25%' }]")
        .upstream("health.path = '/'")
        .route("name = 'web'")
        .start();
    let drained_address = upstreams[28].address;
    run_ctl(&gateway, &format!("drain {drained_address}"));
    let mut browser = open_dashboard(&gateway);
    browser.wait_for_text("degrade web 25%");
    let script = "[...document.querySelectorAll('[data-key=\"Upstream app\"] tbody tr')]\
        .slice(0, 2).map(row => row.cells[0].firstChild.data)";
    wait_until("the problems are listed first", || {
        browser.evaluate_script(script) == json!([dead_address, drained_address])
    });
    browser.press_button(&format!("Undrain {drained_address}?"));
    browser.submit_text("");
    browser.wait_for_text("Done: lift drain");
}

#[test]
fn the_chart_has_a_gap_while_the_gateway_was_stopped() {
    let gateway = Gateway::start("[[route]]\nrespond = {}");
    let mut browser = open_dashboard(&gateway);
    let mut wait_for_runs = |gateway: &Gateway, expected_count: u64| {
        let script =
            "document.querySelector('path.line.good')?.getAttribute('d').match(/M/g).length";
        wait_until("the line has the expected number of runs", || {
            gateway.get("/");
            browser.evaluate_script(script).as_u64() >= Some(expected_count)
        });
    };
    wait_for_runs(&gateway, 1);
    let fixture = gateway.crash();
    let stopped_at = std::time::Instant::now();
    wait_until("several samples are missing", || stopped_at.elapsed().as_secs() >= 4);
    wait_for_runs(&fixture.start("[[route]]\nrespond = {}"), 2);
}

#[test]
fn a_second_tab_shares_the_login_and_the_logout() {
    let gateway = Gateway::start("[[route]]\nrespond = {}");
    let mut browser = open_dashboard(&gateway);
    let first_tab = browser.open_tab(&format!("http://{}/", gateway.admin_address));
    browser.wait_for_text("Routes");
    browser.press_button("Log out");
    browser.wait_for_text("paste its admin token");
    browser.switch_to_tab(first_tab);
    browser.wait_for_text("paste its admin token");
    assert_eq!(browser.evaluate_script("sessionStorage.length"), 0);
}
