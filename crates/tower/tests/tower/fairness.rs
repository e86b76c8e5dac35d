//! Tests of fairness among the callers that a layer's `classify` returns.

use std::convert::Infallible;
use std::future::pending;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use http::{Request, Response};
use seawall_tower::{Call, Error, Guard, Refusal};
use tokio::task::JoinSet;
use tower::{Layer, ServiceExt, service_fn};

use crate::start_pending;

fn build_request(caller: &str) -> Request<Body> {
    Request::builder().header("account", caller).body(Body::empty()).unwrap()
}

fn classify_request(request: &Request<Body>) -> Call<'_> {
    Call::new().caller(request.headers()["account"].as_bytes())
}

#[tokio::test(start_paused = true)]
async fn established_caller_is_admitted_before_new_callers_and_a_flood_is_admitted_last() {
    let guard = Guard::builder("api").bulkhead(1).build();
    let admitted_callers = Arc::new(Mutex::new(Vec::new()));
    let handler_callers = admitted_callers.clone();
    let handler = service_fn(move |request: Request<Body>| {
        handler_callers.lock().unwrap().push(request.headers()["account"].clone());
        async { Ok::<_, Infallible>(Response::new(Body::empty())) }
    });
    let service = guard.server_layer().classify(classify_request).layer(handler);
    for caller in ["flood"; 400].into_iter().chain(["established"]) {
        service.clone().oneshot(build_request(caller)).await.unwrap();
    }
    admitted_callers.lock().unwrap().clear();

    let permit_holder = start_pending(guard.call(pending::<Result<(), ()>>()));
    // Neither FIFO nor LIFO gives the expected order.
    let mut callers: Vec<_> = (0..17).map(|index| format!("new-{index}")).collect();
    callers.splice(7..10, ["flood", "established", "flood"].map(String::from));
    let mut responses = JoinSet::new();
    for caller in &callers {
        let response = start_pending(service.clone().oneshot(build_request(caller)));
        responses.spawn(async { response.await.unwrap().status() });
    }
    assert_eq!(guard.queued(), 17);
    drop(permit_holder);
    assert_eq!(responses.join_all().await, [200; 17]);

    let order = admitted_callers.lock().unwrap();
    // A few new callers are in the cohort that counts as established.
    assert!(order[..5].iter().any(|caller| caller == "established"), "{order:?}");
    assert_eq!(order[15..], ["flood", "flood"]);
}

#[tokio::test(start_paused = true)]
async fn retry_delay_rises_with_the_overload_in_the_error_and_in_the_response() {
    let guard = Guard::builder("api").bulkhead(1).build();
    let _permit_holder = start_pending(guard.call(pending::<Result<(), ()>>()));
    let mut delays = Vec::new();
    for _ in 0..1000 {
        let result = guard.call(pending::<Result<(), ()>>()).await;
        let Err(Error::Refused(refused)) = result else { panic!("expected a refusal: {result:?}") };
        assert_eq!(refused.reason(), Refusal::RouteFull);
        delays.push(refused.retry_after().unwrap().as_secs());
    }
    assert!(delays[0] >= 1 && delays[999] > 2 * delays[0], "{delays:?}");

    let handler = service_fn(|_| async { Ok::<_, Infallible>(Response::new(Body::empty())) });
    let service = guard.server_layer().classify(classify_request).layer(handler);
    let response = service.oneshot(build_request("new")).await.unwrap();
    let header_seconds: u64 = response.headers()["retry-after"].to_str().unwrap().parse().unwrap();
    assert!(response.status() == 503 && header_seconds > 2 * delays[0], "{header_seconds}");
}
