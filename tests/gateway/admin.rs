//! Authentication, `Host` and `Origin` validation, metrics and the OpenAPI document on the admin port.

use serde_json::{Value, json};

use crate::support::{ConfigBuilder, Gateway, MockUpstream, build_response};

#[test]
fn api_requires_the_token_and_probes_do_not() {
    let gateway = Gateway::start_with_upstream(&MockUpstream::start_echo());
    for path in ["/livez", "/readyz", "/metrics"] {
        assert_eq!(gateway.send_admin_get(path, &[]).get_status(), 200);
    }
    let valid_header = format!("Authorization: Bearer {}", gateway.read_admin_token());
    let invalid_header = "Authorization: Bearer guess";
    for path in ["/api/status", "/api/events"] {
        let statuses = [&[][..], &[invalid_header], &[&valid_header]]
            .map(|headers| gateway.send_admin_get(path, headers).get_status());
        assert_eq!(statuses, [401, 401, 200]);
    }
    assert_eq!(gateway.send_admin_get("/api/unknown", &[]).get_status(), 401);
}

#[test]
fn cross_origin_and_dns_rebinding_requests_are_rejected() {
    let gateway = ConfigBuilder::new(&MockUpstream::start_echo())
        .global("admin_hosts = '*.ops.example.com'")
        .start();
    for (headers, expected_status) in [
        (&["Host: rebound.example.com:9090"][..], 403),
        (&["Host: localhost:9090", "Origin: https://example.com"], 403),
        (&["Host: localhost:9090", "Origin: http://localhost:3000"], 403),
        (&["Host: localhost:9090", "Origin: null"], 403),
        (&["Host: localhost:9090", "Origin: http://localhost:9090"], 200),
        (&["Host: [::1]:9090"], 200),
        (&["Host: seawall.shop.svc.cluster.local"], 200),
        (&["Host: edge.ops.example.com"], 200),
    ] {
        assert_eq!(
            gateway.send_admin_get("/metrics", headers).get_status(),
            expected_status,
            "{headers:?}"
        );
    }
}

#[test]
fn metrics_count_requests_by_route_and_outcome() {
    let upstream = MockUpstream::new(|request| {
        build_response(request.get_target()[3..].parse().unwrap(), &[], "")
    });
    let gateway = ConfigBuilder::new(&upstream)
        .upstream("concurrency = 7")
        .route("path = '/a'\nname = 'shop'")
        .start();
    for path in ["/a/200", "/a/404", "/a/500", "/b"] {
        gateway.get(path);
    }
    for (name, labels, expected) in [
        ("requests_total", r#"route="shop",outcome="served""#, 2.0),
        ("requests_total", r#"route="shop",outcome="service_error""#, 1.0),
        ("requests_total", r#"route="",outcome="no_route""#, 1.0),
        ("request_duration_seconds_bucket", r#"route="shop",le="+Inf""#, 3.0),
        ("request_duration_seconds_count", "", 3.0),
        ("limit", r#"upstream="app""#, 7.0),
    ] {
        assert_eq!(gateway.get_metric(name, labels), expected, "{name} {labels}");
    }
}

/// Asserts that each object in `value` has all the required keys of its schema, and no others.
fn assert_keys_match_schema(value: &Value, schema: &Value, location: &str) {
    match value {
        Value::Array(items) => {
            for item in items {
                assert_keys_match_schema(item, &schema["items"], &format!("{location}[]"));
            }
        }
        Value::Object(object) => {
            for key in schema["required"].as_array().into_iter().flatten() {
                assert!(object.contains_key(key.as_str().unwrap()), "{location} has no {key}");
            }
            for (key, child) in object {
                let child_schema =
                    schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]);
                assert!(child_schema.is_object(), "{location}.{key} is not in the schema");
                assert_keys_match_schema(child, child_schema, &format!("{location}.{key}"));
            }
        }
        _ => {}
    }
}

#[test]
fn responses_match_their_openapi_schemas() {
    let upstream = MockUpstream::start_echo();
    let gateway = Gateway::start_with_upstream(&upstream);
    gateway.get("/");
    let request = json!({ "set": { "action": "switch", "target": "search" }, "for": "1h" });
    assert_eq!(gateway.call_api("POST /api/set", &request).get_status(), 200);
    let document = gateway.call_api_json("GET /api/openapi.json");
    for name in [
        "status", "overview", "events", "history", "switches", "jobs", "alerts", "deferred",
        "drills",
    ] {
        let path = format!("/api/{name}");
        let content = &document["paths"][&path]["get"]["responses"]["200"]["content"];
        let response = gateway.call_api_json(&format!("GET {path}"));
        assert_keys_match_schema(&response, &content["application/json"]["schema"], &path);
    }
    let content = &document["paths"]["/api/set"]["post"]["requestBody"]["content"];
    assert_keys_match_schema(&request, &content["application/json"]["schema"], "/api/set");
}
