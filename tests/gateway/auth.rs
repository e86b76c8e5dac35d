//! Forward authentication, and JSON Web Tokens.

use std::sync::Arc;

use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::{
    ConfigBuilder, Gateway, GatewayFixture, MockUpstream, allocate_address, build_response,
};

/// Allows the cookie `user=NAME`. The user `guest` gets no `X-User`.
pub(crate) fn start_auth_service() -> MockUpstream {
    MockUpstream::new(|request| {
        match request.get_header("cookie").and_then(|text| text.strip_prefix("user=")) {
            Some("guest") => build_response(202, &[], ""),
            Some("crash") => build_response(500, &[], ""),
            Some(name) => {
                build_response(200, &[&format!("X-User: {name}"), "Set-Cookie: renewed=1"], "")
            }
            None => build_response(401, &["WWW-Authenticate: Basic"], "log in"),
        }
    })
}

/// Responds with the request's `X-User`, and lets any cache store that.
fn start_user_upstream() -> MockUpstream {
    MockUpstream::new(|request| {
        let user = request.get_header("x-user").or(request.get_header("x_user"));
        build_response(200, &["Cache-Control: public, max-age=60"], user.unwrap_or("nobody"))
    })
}

fn start_with_auth(upstream: &MockUpstream, auth: &dyn std::fmt::Display, route: &str) -> Gateway {
    ConfigBuilder::new(upstream)
        .route(&format!(
            "forward_auth = {{ url = 'http://{auth}/auth?a', copy_headers = 'x-user' }}"
        ))
        .route(route)
        .start()
}

#[test]
fn forward_auth_decides_and_its_headers_cannot_be_forged() {
    let upstream = start_user_upstream();
    let auth = start_auth_service();
    let gateway = start_with_auth(&upstream, &auth, "[[route]]\npath = '/open'\nupstream = 'app'");
    let forged = [
        "X-User: admin",
        "X_User: admin",
        "X-Forwarded-Uri: /public",
        "X-Original-URL: /public",
        "Host: site.test",
    ];
    let send_as = |request_line: &str, user: &str| {
        gateway.connect().send_request_with_body(
            request_line,
            &[&forged[..], &[&format!("Cookie: {user}")]].concat(),
            b"data",
        )
    };
    let response = send_as("POST /orders?id=1", "user=ann");
    assert_eq!(
        (&*response.get_body_text(), response.get_header("set-cookie")),
        ("ann", Some("renewed=1"))
    );
    let subrequest = auth.get_last_request();
    assert_eq!(subrequest.get_target(), "/auth?a");
    assert_eq!(subrequest.get_header_values("x-forwarded-uri"), ["/orders?id=1"]);
    assert_eq!(subrequest.get_header_values("x-original-url"), ["http://site.test/orders?id=1"]);
    assert_eq!(subrequest.get_header("x-forwarded-method"), Some("POST"));
    assert_eq!(send_as("POST /", "user=guest").get_body_text(), "nobody");
    assert_eq!(send_as("POST /open", "none").get_body_text(), "nobody");

    let denied = send_as("POST /", "none");
    assert_eq!((denied.get_status(), &*denied.get_body_text()), (401, "log in"));
    assert_eq!(send_as("POST /", "user=crash").get_refusal(), (503, "auth_unavailable"));
    let without_service = start_with_auth(&upstream, &allocate_address(), "fallback.body = 'open'");
    assert_eq!(without_service.get("/").get_refusal(), (503, "auth_unavailable"));
    assert_eq!(upstream.count_requests(), 3);
}

#[test]
fn cache_and_limits_tell_authenticated_users_apart() {
    let upstream = start_user_upstream();
    let auth = start_auth_service();
    let gateway = start_with_auth(
        &upstream,
        &auth,
        "cache = {}\nlimits = 'user'\n[limit.user]\nrate = '2/h'\nkey = 'header:x-user'",
    );
    let send_as = |user: &str| gateway.send_request("GET /", &[&format!("Cookie: user={user}")]);
    for user in ["ann", "bob", "ann", "bob"] {
        assert_eq!(send_as(user).get_body_text(), user);
    }
    assert_eq!(upstream.count_requests(), 2);
    assert_eq!([send_as("ann").get_status(), gateway.get("/").get_status()], [429, 401]);
}

struct Issuer {
    key: EncodingKey,
    key_id: &'static str,
}

impl Issuer {
    fn new(key_id: &'static str) -> Self {
        Self {
            key: EncodingKey::from_ec_der(
                &rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
                    .unwrap()
                    .serialize_der(),
            ),
            key_id,
        }
    }

    fn format_jwks(&self) -> String {
        let mut jwk = Jwk::from_encoding_key(&self.key, Algorithm::ES256).unwrap();
        jwk.common.key_id = Some(self.key_id.into());
        json!({ "keys": [{ "kty": "future" }, jwk] }).to_string()
    }

    /// Returns the header for a token with valid claims, and with `overrides` on top.
    fn sign_token(&self, overrides: Value) -> String {
        let mut claims =
            json!({ "iss": "login", "aud": "shop", "sub": "ann", "exp": 9_999_999_999_u64 });
        claims.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
        let mut header = Header::new(Algorithm::ES256);
        header.kid = Some(self.key_id.into());
        format!(
            "Authorization: Bearer {}",
            jsonwebtoken::encode(&header, &claims, &self.key).unwrap()
        )
    }
}

#[test]
fn only_a_valid_token_passes_and_keys_rotate() {
    let upstream = start_user_upstream();
    let issuer = Issuer::new("1");
    let jwks = Arc::new(Mutex::new(issuer.format_jwks()));
    let served_jwks = jwks.clone();
    let key_server = MockUpstream::new(move |_| build_response(200, &[], &*served_jwks.lock()));
    let gateway = ConfigBuilder::new(&upstream)
        .global(&format!("jwt = {{ jwks = 'http://{key_server}/', issuer = 'login', audience = 'shop' }}"))
        .route("require_jwt = true\ncache = {}\nrequest_headers = { set.x-user = '{jwt:sub}', remove = 'authorization' }")
        .start();
    let send_token = |header: &str| gateway.send_request("GET /", &[header]);
    for user in ["ann", "bob"] {
        assert_eq!(send_token(&issuer.sign_token(json!({ "sub": user }))).get_body_text(), user);
    }
    let invalid_claims = [
        json!({ "exp": 1 }),
        json!({ "exp": null }),
        json!({ "nbf": 9_999_999_999_u64 }),
        json!({ "aud": "x" }),
        json!({ "iss": null }),
    ];
    let others = [
        Issuer::new("1").sign_token(json!({})),
        "Authorization: Bearer eyJhbGciOiJub25lIn0.e30.".into(),
        "Accept: */*".into(),
    ];
    for header in invalid_claims.map(|claims| issuer.sign_token(claims)).iter().chain(&others) {
        assert_eq!(send_token(header).get_refusal(), (401, "invalid_token"), "{header}");
    }

    let old_token = issuer.sign_token(json!({}));
    assert_eq!(send_token(&old_token).get_status(), 200);
    let new_issuer = Issuer::new("2");
    *jwks.lock() = new_issuer.format_jwks();
    assert_eq!(send_token(&new_issuer.sign_token(json!({}))).get_status(), 200);
    assert_eq!(send_token(&old_token).get_status(), 401);
}

#[test]
fn claims_select_the_bucket_and_the_tier_and_forged_ones_do_not() {
    let upstream = MockUpstream::start_echo();
    let issuer = Issuer::new("1");
    let fixture = GatewayFixture::new();
    fixture.write_file("jwks.json", issuer.format_jwks());
    let limit = "limits = 'user'\n[limit.user]\nrate = '1/h'\nkey = 'jwt:sub'\ntier_claim = 'account.plan'\ntier.gold.rate = '3/h'";
    let gateway = fixture.start(
        &ConfigBuilder::new(&upstream).global("jwt.jwks = 'jwks.json'").route(limit).build(),
    );
    let count_served = |issuer: &Issuer, claims: Value| {
        let is_served = |_: &_| {
            gateway.send_request("GET /", &[&issuer.sign_token(claims.clone())]).get_status() == 200
        };
        (0..5).filter(is_served).count()
    };
    assert_eq!(count_served(&issuer, json!({})), 1);
    assert_eq!(count_served(&issuer, json!({ "sub": "bob", "account": { "plan": "gold" } })), 3);
    let forger = Issuer::new("1");
    assert_eq!(count_served(&forger, json!({ "sub": "eve", "account": { "plan": "gold" } })), 1);
    assert_eq!(count_served(&forger, json!({ "sub": "eve2" })), 0);
}

#[test]
fn a_key_set_without_a_signature_key_is_rejected_with_the_cause() {
    let fixture = GatewayFixture::new();
    fixture
        .write_config(&ConfigBuilder::new(&"app.test:80").global("jwt.jwks = 'jwks.json'").build());
    for (key, expected) in [
        (json!({ "kty": "oct", "k": "c2VjcmV0", "use": "enc" }), "`use`"),
        (json!({ "kty": "oct", "k": "c2VjcmV0", "alg": "A128KW" }), "`alg`"),
        (json!({ "kty": "RSA", "n": "c2VjcmV0" }), "`kty`"),
    ] {
        fixture.write_file("jwks.json", json!({ "keys": [key] }).to_string());
        let mut command = crate::support::build_seawall_command();
        command.args(["check", "-c"]).arg(fixture.resolve_path("seawall.toml"));
        let error = String::from_utf8(command.output().unwrap().stderr).unwrap();
        assert!(error.contains(expected) && !error.contains("c2VjcmV0"), "{error}");
    }
}

#[test]
fn an_entry_that_is_keyed_by_a_claim_reaches_no_request_without_a_token() {
    let upstream = start_user_upstream();
    let fixture = GatewayFixture::new();
    let issuer = Issuer::new("1");
    fixture.write_file("jwks.json", issuer.format_jwks());
    let build_config = |route_keys| {
        ConfigBuilder::new(&upstream).global("jwt.jwks = 'jwks.json'").route(route_keys).build()
    };
    let gateway = fixture.start(&build_config("cache.key = 'jwt:sub'"));
    gateway.send_request("GET /", &["Authorization: Bearer unverified"]);
    gateway.get("/");
    assert_eq!(upstream.count_requests(), 2);

    gateway.send_request("GET /", &[&issuer.sign_token(json!({ "sub": "alice" }))]);
    gateway.reload_config(&build_config("cache = {}"));
    gateway.get("/?alice");
    assert_eq!(upstream.count_requests(), 4);
}

#[test]
fn an_array_claim_separates_cache_entries() {
    let upstream = start_user_upstream();
    let issuer = Issuer::new("1");
    let fixture = GatewayFixture::new();
    fixture.write_file("jwks.json", issuer.format_jwks());
    let gateway = fixture.start(
        &ConfigBuilder::new(&upstream)
            .global("jwt.jwks = 'jwks.json'")
            .route("cache.key = 'jwt:groups'")
            .build(),
    );
    for group in ["admins", "guests", "admins"] {
        gateway.send_request("GET /", &[&issuer.sign_token(json!({ "groups": [group] }))]);
    }
    assert_eq!(upstream.count_requests(), 2);
}

#[test]
fn a_response_with_a_renewed_session_cookie_cannot_be_stored() {
    let upstream = start_user_upstream();
    let auth = start_auth_service();
    let gateway = start_with_auth(&upstream, &auth, "");
    for (user, expected) in [("alice", "no-store"), ("guest", "public, max-age=60")] {
        let response = gateway.send_request("GET /", &[&format!("Cookie: user={user}")]);
        assert_eq!(response.get_header_values("cache-control"), [expected]);
    }
}
