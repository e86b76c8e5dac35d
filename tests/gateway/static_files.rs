//! Routes that serve files.

use std::os::unix::fs::symlink;

use crate::bodies::generate_body;
use crate::support::{Gateway, GatewayFixture, build_curl_command, capture_stdout};

fn start_site(settings: &str) -> Gateway {
    let fixture = GatewayFixture::new();
    for name in [
        "index.html",
        "a b.txt",
        "docs/index.html",
        "app.js",
        "app.js.br",
        "app.js.gz",
        ".env",
        ".git/config",
        ".well-known/id",
    ] {
        fixture.write_file(&format!("release/{name}"), name);
    }
    fixture.write_file("release/large.bin", generate_body(3_000_000));
    fixture.write_file("secret", "secret");
    for (target, link) in [
        ("release", "www"),
        ("../secret", "release/outside"),
        ("app.js", "release/inside.js"),
        ("..", "release/up"),
    ] {
        symlink(target, fixture.resolve_path(link)).unwrap();
    }
    capture_stdout(std::process::Command::new("mkfifo").arg(fixture.resolve_path("release/fifo")));
    fixture.start(&format!("[[route]]\npath = '/app'\nstatic_files = {{ root = 'www'{settings} }}"))
}

#[test]
fn only_visible_files_in_the_root_are_served() {
    let gateway = start_site("");
    for (path, expected) in [
        ("/", "index.html"),
        ("/a%20b.txt?x", "a b.txt"),
        ("/docs/", "docs/index.html"),
        ("/inside.js", "app.js"),
        ("/.well-known/id", ".well-known/id"),
    ] {
        assert_eq!(gateway.get(&format!("/app{path}")).get_body_text(), expected);
    }
    for path in [
        "/.env",
        "/%2Eenv",
        "/.git/config",
        "/outside",
        "/up/secret",
        "/docs%2Findex.html",
        "/fifo",
        "/app.js/",
        "/missing",
    ] {
        assert_eq!(gateway.get(&format!("/app{path}")).get_refusal(), (404, "no_file"), "{path}");
    }
    for path in ["/../secret", "/%2e%2e/secret", "/..%2Fsecret", "/a%00"] {
        assert_eq!(gateway.get(&format!("/app{path}")).get_status(), 400, "{path}");
    }
    assert_eq!(gateway.get("/app/docs?x").get_header("location"), Some("/app/docs/?x"));
    assert_eq!(gateway.send_request("POST /app/", &[]).get_refusal(), (405, "method_not_allowed"));
}

#[test]
fn fallback_replaces_a_missing_file_and_no_hidden_one() {
    let gateway = start_site(", fallback = 'index.html'");
    let response = gateway.get("/app/orders/7");
    assert_eq!(
        (&*response.get_body_text(), response.get_header("cache-control")),
        ("index.html", Some("no-cache"))
    );
    assert_eq!(gateway.get("/app/.env").get_status(), 404);
}

#[test]
fn ranges_and_validators_select_the_response() {
    let gateway = start_site("");
    let body = generate_body(3_000_000);
    let mut client = gateway.connect();
    let full = client.send_request("GET /app/large.bin", &[]);
    assert!(full.body == body);
    let tag = full.get_header("etag").unwrap();
    let since = format!("If-Modified-Since: {}", full.get_header("last-modified").unwrap());
    for (headers, status, range) in [
        (&["Range: bytes=5-9"][..], 206, 5..10),
        (&["Range: bytes=-2000000", &format!("If-Range: {tag}")], 206, 1_000_000..3_000_000),
        (&["Range: bytes=5-9", "If-Range: \"old\""], 200, 0..3_000_000),
        (&["Range: bytes=3000000-"], 416, 0..0),
        (&[&format!("If-None-Match: {tag}")], 304, 0..0),
        (&[&since], 304, 0..0),
        (&["If-Match: \"old\""], 412, 0..0),
    ] {
        let response = client.send_request("GET /app/large.bin", headers);
        assert!(response.get_status() == status && response.body == body[range], "{headers:?}");
    }
    client.send_request_head("HEAD /app/large.bin", &[]);
    assert_eq!(client.read_head().unwrap().get_header("content-length"), Some("3000000"));
    let url = gateway.format_url("/app/large.bin");
    assert!(
        build_curl_command().args(["--http2-prior-knowledge", &url]).output().unwrap().stdout
            == body
    );
}

#[test]
fn precompressed_variant_is_served_to_a_client_that_accepts_it() {
    let gateway = start_site("");
    let mut tags = std::collections::BTreeSet::new();
    for (accepted, coding, body) in [
        ("gzip, br, zstd", Some("br"), "app.js.br"),
        ("gzip", Some("gzip"), "app.js.gz"),
        ("zstd", None, "app.js"),
    ] {
        let response =
            gateway.send_request("GET /app/app.js", &[&format!("Accept-Encoding: {accepted}")]);
        assert_eq!(
            (response.get_header("content-encoding"), &*response.get_body_text()),
            (coding, body)
        );
        assert_eq!(response.get_header("content-type"), Some("text/javascript"));
        assert_eq!(response.get_header("vary"), Some("Accept-Encoding"));
        tags.insert(response.get_header("etag").unwrap().to_owned());
    }
    assert!(tags.len() > 1);
}

#[test]
fn a_link_does_not_expose_a_hidden_file_and_an_exact_path_serves_an_index() {
    let fixture = GatewayFixture::new();
    for name in [".env", "..data/mounted.txt", "docs/index.html"] {
        fixture.write_file(&format!("www/{name}"), name);
    }
    for (target, name) in [(".env", "www/env.txt"), ("..data/mounted.txt", "www/mounted.txt")] {
        std::os::unix::fs::symlink(target, fixture.resolve_path(name)).unwrap();
    }
    let gateway = fixture.start(
        "[[route]]\nstatic_files = 'www'\n[[route]]\npath_exact = '/about'\nrewrite = '/docs'\nstatic_files = 'www'",
    );
    assert_eq!(
        ["/env.txt", "/mounted.txt", "/about"].map(|path| gateway.get(path).get_status()),
        [404, 200, 200]
    );
}
