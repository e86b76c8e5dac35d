//! Sends one table of requests to the pair of configs in `docs/nginx.md`.

use std::net::SocketAddr;

use crate::auth::start_auth_service;
use crate::docs::read_page;
use crate::support::{
    CertificateAuthority, GatewayFixture, MockUpstream, Nginx, allocate_address,
    build_curl_command, build_response, capture_stdout,
};

const COMPARED_HEADERS: [&str; 7] = [
    "location",
    "content-encoding",
    "content-range",
    "x-frame-options",
    "access-control-allow-origin",
    "www-authenticate",
    "x-seen",
];

/// The expected status, the URL and curl's options.
const REQUESTS: [(u16, &str, &[&str]); 21] = [
    (301, "http://example.com/cart?a=1", &[]),
    (200, "/", &["--compressed", "-H", "Accept-Encoding: gzip"]),
    (200, "/a%20b?q=%26", &["-d", "form"]),
    (200, "/upload", &["-d", "data", "-H", "Transfer-Encoding: chunked"]),
    (413, "/upload", &["-d", "data", "-H", "Content-Length: 99000000"]),
    (200, "/health", &[]),
    (200, "/health/deep", &[]),
    (200, "/blog/42?page=2", &[]),
    (200, "/blog/first", &[]),
    (301, "/old/a/b", &[]),
    (200, "/app/app.css", &[]),
    (200, "/app/app.css", &["--compressed", "-H", "Accept-Encoding: gzip"]),
    (206, "/app/app.css", &["-r", "2-5"]),
    (200, "/app/orders/7", &[]),
    (404, "/app/.env", &[]),
    (302, "/api/redirect", &[]),
    (200, "/api/items", &["-H", "Origin: https://app.example.com"]),
    (
        204,
        "/api/items",
        &[
            "-X",
            "OPTIONS",
            "-H",
            "Origin: https://app.example.com",
            "-H",
            "Access-Control-Request-Method: PUT",
        ],
    ),
    (401, "/admin/users", &["-H", "X-User: forged"]),
    (200, "/admin/users", &["-b", "user=ann", "-H", "X-User: forged"]),
    (502, "/reports/", &["-H", "Accept: text/html"]),
];

struct Site {
    plain_address: SocketAddr,
    tls_address: SocketAddr,
}

impl Site {
    fn new() -> Self {
        Self { plain_address: allocate_address(), tls_address: allocate_address() }
    }

    /// Writes the site's files, and returns the example in `language` with the test's addresses.
    fn prepare_config(
        &self,
        fixture: &GatewayFixture,
        language: &str,
        services: [&MockUpstream; 2],
    ) -> String {
        CertificateAuthority::new().write_certificate(&fixture.resolve_path("site"), "example.com");
        for name in ["www/index.html", "www/app.css", "www/.env", "errors/50x.html"] {
            fixture.write_file(name, name.repeat(100));
        }
        let page = read_page("docs/nginx.md");
        let example =
            page.split(&format!("```{language}\n")).nth(1).unwrap().split("```").next().unwrap();
        (example.replace("[::]:443", &self.tls_address.to_string()))
            .replace("[::]:80", &self.plain_address.to_string())
            .replace("127.0.0.1:3000", &services[0].to_string())
            .replace("127.0.0.1:4180", &services[1].to_string())
            .replace("127.0.0.1:3001", &allocate_address().to_string())
    }

    /// Returns the status, the compared headers, and the body unless it is a built-in page.
    fn fetch(&self, url: &str, options: &[&str]) -> (u16, Vec<String>, String) {
        let url =
            if url.starts_with('/') { format!("https://example.com{url}") } else { url.into() };
        let mut command = build_curl_command();
        command.args(["-ik", "--http1.1", "--connect-to", &format!(":443:{}", self.tls_address)]);
        let output = capture_stdout(
            command
                .args(["--connect-to", &format!(":80:{}", self.plain_address), &url])
                .args(options),
        );
        // Seawall redirects to the port of its TLS listener, which is 443 in the example.
        let output =
            output.replace(&format!("example.com:{}", self.tls_address.port()), "example.com");
        let (head, body) = output.split_once("\r\n\r\n").unwrap();
        let status = head[9..12].parse().unwrap();
        let is_compared =
            |line: &String| COMPARED_HEADERS.contains(&line.split(':').next().unwrap());
        let mut headers: Vec<_> = head.lines().map(str::to_lowercase).filter(is_compared).collect();
        headers.sort();
        (status, headers, if (300..500).contains(&status) { String::new() } else { body.into() })
    }
}

#[test]
fn documented_configs_give_the_same_results() {
    let app = MockUpstream::new(|request| {
        if request.get_target() == "/redirect" {
            return build_response(
                302,
                &[&format!("Location: http://{}/login", request.get_header("host").unwrap())],
                "",
            );
        }
        let names = ["host", "x-real-ip", "x-forwarded-proto", "x-user", "content-length"];
        let seen = format!(
            "X-Seen: {} {:?}",
            request.get_target(),
            names.map(|name| request.get_header(name))
        );
        build_response(
            200,
            &[&seen, "Content-Type: text/html"],
            request.get_body_text() + &"<p>".repeat(200),
        )
    });
    let auth = start_auth_service();
    let [nginx_site, seawall_site] = [Site::new(), Site::new()];
    let fixture = GatewayFixture::new();
    let config = nginx_site.prepare_config(&fixture, "nginx", [&app, &auth]);
    let _nginx = Nginx::start(fixture, nginx_site.tls_address, &config);
    let fixture = GatewayFixture::new();
    let config = seawall_site.prepare_config(&fixture, "toml", [&app, &auth]);
    let _gateway = fixture.start(&config);

    for (status, url, options) in REQUESTS {
        let expected = nginx_site.fetch(url, options);
        assert_eq!(expected.0, status, "{url} {options:?}");
        assert_eq!(seawall_site.fetch(url, options), expected, "{url} {options:?}");
    }
}
