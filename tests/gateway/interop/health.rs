//! Active health checks against upstreams that require a specific `Host`, or support only gRPC.

use super::build_python_command;
use crate::support::{
    ChildGuard, ConfigBuilder, Gateway, GatewayFixture, MockUpstream, allocate_address,
    build_response, wait_until,
};

const SERVING: &str = "1";
const NOT_SERVING: &str = "2";

fn wait_for_endpoint(gateway: &Gateway, is_up: bool) {
    gateway.wait_for_metric("endpoint_up", "", is_up.into());
}

#[test]
fn a_health_check_sends_the_same_host_and_headers_as_proxied_requests() {
    let secret_header_key = "request_headers.set.x-origin-key = 'key'";
    for (health_keys, route_keys, is_up_expected) in [
        ("", format!("host = ['*.shop.test', 'shop.test']\n{secret_header_key}"), true),
        ("", format!("host = 'public.test'\nsend_host = 'shop.test'\n{secret_header_key}"), true),
        ("health.host = 'shop.test'", secret_header_key.into(), true),
        ("", format!("host = 'shop.test'\nsend_host = 'endpoint'\n{secret_header_key}"), false),
    ] {
        let upstream = MockUpstream::new(|request| {
            let is_accepted = request.get_header("host") == Some("shop.test")
                && request.get_header("x-origin-key") == Some("key");
            build_response(if is_accepted { 200 } else { 400 }, &[], "")
        });
        let upstream_keys = format!("health.every = '50ms'\n{health_keys}");
        let gateway =
            ConfigBuilder::new(&upstream).upstream(&upstream_keys).route(&route_keys).start();
        wait_until("the upstream receives three health checks", || upstream.count_requests() >= 3);
        wait_for_endpoint(&gateway, is_up_expected);
    }
}

#[test]
fn a_grpc_server_is_checked_with_grpc_health_v1() {
    let directory = GatewayFixture::new();
    let set_status = |service: &str, status| {
        std::fs::write(directory.resolve_path(&format!("status.{service}")), status).unwrap();
    };
    let address = allocate_address();
    let _server = ChildGuard::spawn_server(
        build_python_command()
            .args(["grpc_health_server.py", &address.to_string()])
            .arg(directory.resolve_path("")),
        address,
    );
    for (upstream_keys, service) in
        [("", ""), ("protocol = 'http2'", ""), ("health.grpc_service = 'shop.Cart'", "shop.Cart")]
    {
        set_status(service, NOT_SERVING);
        let upstream_keys = format!("health.every = '50ms'\n{upstream_keys}");
        let gateway = ConfigBuilder::new(&address).upstream(&upstream_keys).start();
        wait_for_endpoint(&gateway, false);
        set_status(service, SERVING);
        wait_for_endpoint(&gateway, true);
        set_status(service, NOT_SERVING);
        wait_for_endpoint(&gateway, false);
    }
}

#[test]
fn a_grpc_server_without_a_health_service_is_up_unless_a_service_is_named() {
    let address = allocate_address();
    let gateway = ConfigBuilder::new(&address).upstream("health.every = '50ms'").start();
    wait_for_endpoint(&gateway, false);
    let _server = ChildGuard::spawn_server(
        build_python_command().args(["grpc_peer.py", "serve", &address.to_string()]),
        address,
    );
    wait_for_endpoint(&gateway, true);
    let gateway =
        ConfigBuilder::new(&address).upstream("health.grpc_service = 'shop.Cart'").start();
    wait_for_endpoint(&gateway, false);
}
