//! The pages that browsers get in place of JSON rejections.

use crate::support::{Browser, ConfigBuilder, GatewayFixture, MockUpstream, allocate_address};

const ACCEPT_HTML: &str = "Accept: text/html,application/xhtml+xml,*/*;q=0.8";

#[test]
fn chromium_shows_the_page_and_reloads_until_the_upstream_is_up() {
    let address = allocate_address();
    let gateway = ConfigBuilder::new(&address).start();
    let mut browser = Browser::open_url(&gateway.format_url("/"));
    browser.wait_for_text("This page will try again by itself");
    let _upstream = MockUpstream::with_name_at(address, "the shop");
    browser.wait_for_text("the shop");
}

#[test]
fn page_says_whether_a_write_may_have_run_and_never_repeats_it() {
    let dropping_upstream = MockUpstream::with_handler(|_, _, _| false);
    for (endpoint, expected) in [
        (dropping_upstream.to_string(), "may have been processed"),
        (allocate_address().to_string(), "was not processed"),
    ] {
        let gateway = ConfigBuilder::new(&endpoint).start();
        let page = gateway
            .send_request("POST /", &[ACCEPT_HTML, "X-Request-Id: <script>"])
            .get_body_text();
        assert!(
            page.contains(expected) && !page.contains("refresh") && !page.contains("<script"),
            "{page}"
        );
    }
}

#[test]
fn custom_pages_replace_only_the_rejections_of_browsers() {
    let upstream = MockUpstream::with_status(500);
    let fixture = GatewayFixture::new();
    fixture.write_file("errors/429.html", "\u{feff}slow down");
    fixture.write_file("errors/4XX.HTML", "client error");
    let config = ConfigBuilder::new(&upstream)
        .global("error_pages = 'errors'\nlimit.once.rate = '1/m'")
        .route("path = '/app'\nlimits = 'once'");
    let gateway = fixture.start(&config.build());
    assert_eq!(gateway.send_request("GET /app", &[ACCEPT_HTML]).get_header("proxy-status"), None);
    let limited = gateway.send_request("GET /app", &[ACCEPT_HTML]);
    assert_eq!((limited.get_status(), &*limited.get_body_text()), (429, "slow down"));
    assert!(limited.get_header("refresh").is_some());
    assert_eq!(gateway.send_request("GET /", &[ACCEPT_HTML]).get_body_text(), "client error");
    let api_response = gateway.send_request("GET /app", &["Accept: application/json, text/html"]);
    assert_eq!(api_response.get_header("content-type"), Some("application/problem+json"));
}
