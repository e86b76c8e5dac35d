//! Tests of the tower layers, with axum and hyper.

use std::convert::Infallible;
use std::future::{IntoFuture, pending};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use axum::Router;
use axum::body::Body;
use axum::response::IntoResponse;
use axum::routing::{any, get};
use http::{Request, Response, StatusCode, Version};
use http_body::Body as _;
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use seawall_tower::{Breaker, Call, Guard, Quota, RateLimit, Refusal, protect};
use tower::{Layer, ServiceExt, service_fn};

use crate::{HOUR, SECOND, return_after, start_pending};

fn build_request(method: &str, uri: &str) -> http::request::Builder {
    Request::builder().method(method).uri(uri)
}

async fn send_request(app: &Router, request: http::request::Builder) -> Response<Body> {
    app.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn refusal_matches_the_gateway_response_in_http_and_grpc() {
    let guard =
        protect("api").rate_limit_per_caller(RateLimit::new(Quota::token_bucket(1, HOUR, 1)));
    let layer = guard
        .build()
        .server_layer()
        .classify(|request: &Request<Body>| Call::new().caller(request.uri().path().as_bytes()));
    let app =
        Router::new().fallback(|| async {}).layer(layer.fallback(|| "cached".into_response()));
    for path in ["/a", "/b"] {
        assert_eq!(send_request(&app, build_request("GET", path)).await.status(), 200);
    }
    let (head, body) = send_request(&app, build_request("GET", "/a")).await.into_parts();
    assert_eq!(head.status, 429);
    let retry_after: u32 = head.headers["retry-after"].to_str().unwrap().parse().unwrap();
    assert!(retry_after > 3000);
    assert_eq!(head.headers["ratelimit"], format!(r#""default";a=0;w={retry_after}"#));
    assert_eq!(head.headers["ratelimit-policy"], r#""default";q=1;w=3600"#);
    assert!(head.headers["proxy-status"].to_str().unwrap().contains("rate_limited"));
    assert_eq!(body.collect().await.unwrap().to_bytes(), Refusal::RateLimited.problem());

    let grpc_request = build_request("POST", "/a")
        .version(Version::HTTP_2)
        .header("content-type", "application/grpc");
    let response = send_request(&app, grpc_request).await;
    assert!(response.status() == 200 && response.body().is_end_stream());
    assert_eq!(response.headers()["grpc-status"], "8");
}

#[tokio::test(start_paused = true)]
async fn timeout_header_sets_the_deadline_and_only_safe_methods_fall_back() {
    let layer =
        protect("api").build().server_layer().fallback(|| StatusCode::NO_CONTENT.into_response());
    let app = Router::new().route("/", any(|| return_after(2 * SECOND, ()))).layer(layer);
    for (method, timeout_header, status) in
        [("POST", "1000", 504), ("GET", "1000", 204), ("GET", "soon", 200)]
    {
        let request = build_request(method, "/").header("x-request-timeout-ms", timeout_header);
        assert_eq!(send_request(&app, request).await.status(), status);
    }
}

#[tokio::test(start_paused = true)]
async fn failing_handler_opens_the_breaker_only_for_itself() {
    let app = Router::new()
        .route("/failing", get(|| async { StatusCode::INTERNAL_SERVER_ERROR }))
        .route("/healthy", get(|| async {}))
        .layer(protect("api").build().server_layer());
    for _ in 0..200 {
        assert_eq!(send_request(&app, build_request("GET", "/failing")).await.status(), 500);
    }
    assert_eq!(send_request(&app, build_request("GET", "/failing")).await.status(), 503);
    assert_eq!(send_request(&app, build_request("GET", "/healthy")).await.status(), 200);
}

#[tokio::test(start_paused = true)]
async fn batched_successes_are_credited_to_their_own_request_class() {
    let breaker = Breaker::with_threshold("api", 0.5, 20);
    let app = Router::new()
        .route("/users/{id}/failing", get(|| async { StatusCode::INTERNAL_SERVER_ERROR }))
        .route("/users/{id}/healthy", get(|| async {}))
        .layer(Guard::builder("api").breaker(breaker).build().server_layer());
    for id in 0..25 {
        for _ in 0..5 {
            let request = build_request("GET", &format!("/users/{id}/healthy"));
            assert_eq!(send_request(&app, request).await.status(), 200);
        }
        let request = build_request("GET", &format!("/users/{id}/failing"));
        assert_eq!(send_request(&app, request).await.status(), if id < 20 { 500 } else { 503 });
    }
}

#[tokio::test]
async fn hyper_client_retries_only_idempotent_methods_and_gets_typed_refusals() {
    let request_count = Arc::new(AtomicU32::new(0));
    let handler_count = request_count.clone();
    let succeed_every_third_request = move || async move {
        if handler_count.fetch_add(1, Relaxed) % 3 == 2 {
            StatusCode::OK
        } else {
            StatusCode::BAD_GATEWAY
        }
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, Router::new().fallback(succeed_every_third_request)).into_future(),
    );

    let guard = protect("peer").rate_limit(RateLimit::new(Quota::fixed_window(2, HOUR))).build();
    let client = Client::builder(TokioExecutor::new()).build_http::<String>();
    let client = guard.client_layer().retrying().layer(client);
    let send =
        |method| client.clone().oneshot(build_request(method, &url).body(String::new()).unwrap());
    assert_eq!(
        (send("GET").await.unwrap().status().as_u16(), request_count.load(Relaxed)),
        (200, 3)
    );
    assert_eq!(
        (send("POST").await.unwrap().status().as_u16(), request_count.load(Relaxed)),
        (502, 4)
    );
    assert_eq!(send("GET").await.unwrap_err().refusal(), Some(Refusal::RateLimited));
}

#[tokio::test(start_paused = true)]
async fn queued_request_runs_after_an_earlier_one_is_dropped() {
    let guard = Guard::builder("api").bulkhead(1).build();
    let service = guard.layer().layer(service_fn(|never_completes| async move {
        if never_completes { pending().await } else { Ok::<_, Infallible>("done") }
    }));
    let [running, cancelled, waiting] = [true, true, false]
        .map(|never_completes| start_pending(service.clone().oneshot(never_completes)));
    assert_eq!((guard.in_flight(), guard.queued()), (1, 2));
    drop((cancelled, running));
    assert_eq!(waiting.await, Ok("done"));
    assert_eq!((guard.in_flight(), guard.queued()), (0, 0));
}
