//! Goodput under overload, in simulated time.

use axum::Router;
use axum::body::Body;
use http::Request;
use seawall_tower::Guard;
use tower::ServiceExt;

use crate::surge_fixture;

async fn measure_app_goodput(app: Router) -> f64 {
    let send_request = || {
        let response = app.clone().oneshot(Request::new(Body::empty()));
        async { response.await.unwrap().status() == 200 }
    };
    surge_fixture::measure_goodput(20, send_request).await
}

#[tokio::test(start_paused = true)]
async fn admission_control_keeps_90_percent_goodput_under_overload() {
    let guard = Guard::builder("api").admission().build();
    let guarded_goodput =
        measure_app_goodput(surge_fixture::build_service().layer(guard.server_layer())).await;
    let unguarded_goodput = measure_app_goodput(surge_fixture::build_service()).await;
    println!("goodput: {guarded_goodput:.3} with admission, {unguarded_goodput:.3} without");
    assert!(
        guarded_goodput >= 0.9 && unguarded_goodput < 0.1,
        "{guarded_goodput} with admission, {unguarded_goodput} without"
    );
}
