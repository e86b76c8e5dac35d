//! Route matching, and the request target that the upstream receives.

use std::os::unix::net::{UnixListener, UnixStream};

use crate::support::{
    ConfigBuilder, Gateway, GatewayFixture, MockUpstream, RawConnection, allocate_address,
    build_response, build_seawall_command,
};

#[test]
fn run_to_needs_no_config() {
    let upstream = MockUpstream::with_name("hello");
    let fixture = GatewayFixture::new();
    let listen_address = fixture.address.to_string();
    let admin_address = fixture.admin_address.to_string();
    let state_home = fixture.resolve_path("xdg");
    let mut command = build_seawall_command();
    command.args([
        "run",
        "--to",
        &format!("http://{upstream}/"),
        "--listen",
        &listen_address,
        "--admin",
        &admin_address,
    ]);
    let gateway = fixture.start_with_command(
        command.env_remove("STATE_DIRECTORY").env("XDG_STATE_HOME", &state_home),
    );
    assert_eq!(gateway.get("/a?b").get_body_text(), "hello");
    assert_eq!(upstream.get_last_request().start_line, "GET /a?b HTTP/1.1");
    assert!(
        state_home
            .join("seawall")
            .join(admin_address.replace(':', "_"))
            .join("admin-token")
            .exists()
    );
}

#[test]
fn routes_match_by_most_specific_host_then_longest_path_then_method() {
    let routes = [
        ("root", ""),
        ("api", "path = '/api/'"),
        ("orders", "path = '/api/orders'"),
        ("writes", "path = '/api/orders'\nmethods = ['post', 'PUT']"),
        ("reads", "path = '/reads'\nmethods = 'GET'"),
        ("shop", "host = 'Shop.example.com'\npath = '/cart'"),
        ("tenants", "host = ['*.example.com', 'example.org']"),
    ];
    let format_route = |(name, route_keys)| {
        format!("[[route]]\n{route_keys}\nrespond = {{}}\nresponse_headers.set.route = '{name}'\n")
    };
    let gateway = Gateway::start(&routes.map(format_route).concat());
    for (request_line, host, expected_route) in [
        ("GET /apis", "test", "root"),
        ("GET /api", "test", "api"),
        ("GET /%61pi/orders/7?x=/y", "test", "orders"),
        ("POST /api/orders", "test", "writes"),
        ("HEAD /reads", "test", "reads"),
        ("POST /reads", "test", "root"),
        ("GET /cart", "SHOP.example.com.:8080", "shop"),
        ("GET /api", "shop.example.com", "tenants"),
        ("GET /", "a.b.example.com", "tenants"),
        ("GET /", "example.com", "root"),
        ("GET http://example.org", "test", "tenants"),
    ] {
        let response = gateway.send_request(request_line, &[&format!("Host: {host}")]);
        assert_eq!(response.get_header("route"), Some(expected_route), "{request_line} at {host}");
    }
}

fn start_with_api_and_admin_routes(api: &MockUpstream, admin: &MockUpstream) -> Gateway {
    Gateway::start(&format!(
        "upstream.api.endpoints = '{api}'\nupstream.admin.endpoints = '{admin}'
         [[route]]\npath = '/api'\nupstream = 'api'\nstrip_prefix = true
         [[route]]\npath = '/api/private'\nupstream = 'admin'
         [[route]]\npath = '/admin'\nupstream = 'admin'"
    ))
}

#[test]
fn strip_prefix_preserves_the_rest_of_the_target() {
    let api = MockUpstream::with_name("api");
    let admin = MockUpstream::with_name("admin");
    let gateway = start_with_api_and_admin_routes(&api, &admin);
    for (target, expected_target) in [
        ("/api/a%2Fb?q=%20+", "/a%2Fb?q=%20+"),
        ("/api/api/x", "/api/x"),
        ("/api/a//b", "/a//b"),
        ("/api", "/"),
        ("/api?", "/?"),
        ("/api/.well-known/a;b=1/..c?x=/../", "/.well-known/a;b=1/..c?x=/../"),
        ("/api/{é}|%zz", "/{é}|%zz"),
    ] {
        assert_eq!(gateway.get(target).get_body_text(), "api", "{target}");
        assert_eq!(api.get_last_request().get_target(), expected_target);
        assert_eq!(api.get_last_request().get_header("x-forwarded-prefix"), Some("/api"));
    }
    assert_eq!(gateway.get("/other").get_refusal(), (404, "no_route"));
}

#[test]
fn ambiguous_path_is_rejected() {
    let api = MockUpstream::with_name("api");
    let admin = MockUpstream::with_name("admin");
    let gateway = start_with_api_and_admin_routes(&api, &admin);
    for path in [
        "/api/../admin/x",
        "/api/%2e%2E/admin",
        "/api/..%2fadmin",
        "/api/..;/admin",
        "/api/..\\admin",
        "/api/./private",
        "/api//private",
        "/api/private%2Fx",
        "/api/private;x/y",
        "/api/private%00",
        "/api/;a%2Fb/private",
        "//admin",
    ] {
        assert_eq!(gateway.get(path).get_refusal(), (400, "ambiguous_path"), "{path}");
    }
    assert_eq!(api.count_requests() + admin.count_requests(), 0);
}

#[test]
fn gateway_is_not_an_open_proxy() {
    let upstream = MockUpstream::with_name("ours");
    let other_server = MockUpstream::with_name("other");
    let gateway = Gateway::start_with_upstream(&upstream);
    assert_eq!(
        gateway.send_request(&format!("CONNECT {other_server}"), &[]).get_refusal(),
        (501, "connect")
    );
    assert_eq!(gateway.get(&format!("http://{other_server}/x")).get_body_text(), "ours");
    assert_eq!(
        (upstream.get_last_request().get_target(), upstream.get_last_request().get_header("host")),
        ("/x", Some(&*other_server.to_string()))
    );
    assert_eq!(other_server.count_connections(), 0);
}

#[test]
fn request_requires_exactly_one_valid_host() {
    let upstream = MockUpstream::start_echo();
    let gateway = Gateway::start_with_upstream(&upstream);
    for headers in [
        "",
        "Host:\r\n",
        "Host: a\r\nHost: b\r\n",
        "Host: a/b\r\n",
        "Host: u@a\r\n",
        "Host: a:b\r\n",
    ] {
        assert_eq!(
            gateway.send_raw_request(format!("GET / HTTP/1.1\r\n{headers}\r\n")).get_refusal(),
            (400, "bad_host"),
            "{headers}"
        );
    }
    for request_line in ["GET *", "GET ftp://a/", "GET http://u@a/", "GET a:80"] {
        assert_eq!(gateway.send_request(request_line, &[]).get_status(), 400, "{request_line}");
    }
    assert_eq!(upstream.count_requests(), 0);
    assert_eq!(gateway.send_request("OPTIONS *", &[]).get_status(), 200);
    assert_eq!(upstream.get_last_request().start_line, "OPTIONS * HTTP/1.1");
}

#[test]
fn proxy_loop_is_detected() {
    let fixture = GatewayFixture::new();
    let config = ConfigBuilder::new(&fixture.address).build();
    assert_eq!(fixture.start(&config).get("/").get_refusal(), (502, "loop"));
}

#[test]
fn route_can_respond_or_redirect_without_an_upstream() {
    let gateway = Gateway::start(
        "[[route]]\npath = '/empty'\nrespond = { status = 410, body = '[]' }
         [[route]]\nhost = 'local'\nredirect = '{path}'
         [[route]]\nredirect = { to = 'https://{host}{path}', status = 301 }",
    );
    let direct_response = gateway.get("/empty");
    assert_eq!(
        (direct_response.get_status(), direct_response.get_header("content-type")),
        (410, Some("application/json"))
    );
    assert_eq!(direct_response.get_body_text(), "[]");
    let redirect = gateway.send_request("GET /a?b={host}", &["Host: example.com:80"]);
    assert_eq!(
        (redirect.get_status(), redirect.get_header("location")),
        (301, Some("https://example.com/a?b={host}"))
    );
    assert_eq!(
        gateway.send_request("GET //elsewhere", &["Host: local"]).get_header("location"),
        Some("/elsewhere")
    );
}

#[test]
fn unix_sockets_work_downstream_and_upstream() {
    let fixture = GatewayFixture::new();
    let upstream_listener = UnixListener::bind(fixture.resolve_path("app.sock")).unwrap();
    drop(UnixListener::bind(fixture.resolve_path("left-behind.sock")));
    let gateway = fixture.start(
        &ConfigBuilder::new(&"unix:app.sock").global("listen = 'unix:left-behind.sock'").build(),
    );
    let mut client = RawConnection::from_transport(
        UnixStream::connect(gateway.resolve_path("left-behind.sock")).unwrap(),
    );
    client.send_request_head("GET /", &[]);
    let (stream, _) = upstream_listener.accept().unwrap();
    let mut upstream_connection = RawConnection::from_transport(stream);
    assert_eq!(
        upstream_connection.read_head().unwrap().get_header("x-forwarded-for"),
        Some("127.0.0.1")
    );
    upstream_connection.send_bytes(build_response(200, &[], "unix"));
    assert_eq!(client.read_response().get_body_text(), "unix");
}

#[test]
fn unreachable_upstream_returns_problem_details_with_the_reason() {
    let response = Gateway::start_with_upstream(&allocate_address()).get("/");
    assert_eq!(
        response.get_header("proxy-status"),
        Some(r#"seawall; error=connection_refused; details="unreachable""#)
    );
    assert_eq!(response.get_header("content-type"), Some("application/problem+json"));
    let problem: serde_json::Value = serde_json::from_slice(&response.body).unwrap();
    assert_eq!((&problem["status"], &problem["reason"]), (&502.into(), &"unreachable".into()));
}
