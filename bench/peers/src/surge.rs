//! The overload scenario of the crate's tests, in real time and over loopback.

#[path = "../../../crates/tower/tests/tower/surge_fixture.rs"]
mod surge_fixture;

use axum::Router;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use seawall_tower::Guard;

const SURGE_SECONDS: u32 = 15;

async fn measure_app_goodput(app: Router) -> f64 {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let url = format!("http://{}/", listener.local_addr().expect("an address"));
    tokio::spawn(axum::serve(listener, app).into_future());
    let client = Client::builder(TokioExecutor::new()).build_http::<String>();
    let send_request = || {
        let response = client.get(url.parse().expect("a URL"));
        async {
            let Ok((head, body)) = response.await.map(|response| response.into_parts()) else {
                return false;
            };
            axum::body::to_bytes(axum::body::Body::new(body), 4096).await.is_ok()
                && head.status == 200
        }
    };
    surge_fixture::measure_goodput(SURGE_SECONDS, send_request).await
}

pub fn run_benchmark() {
    let guarded_app = surge_fixture::build_service()
        .layer(Guard::builder("api").admission().build().server_layer());
    println!(
        "Responses in time, as a fraction of capacity, over {SURGE_SECONDS} s at 15 times that capacity:"
    );
    for (name, app) in
        [("with admission", guarded_app), ("without", surge_fixture::build_service())]
    {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        println!(
            "{name:<16}{:>6.1}%",
            100.0 * runtime.expect("a runtime").block_on(measure_app_goodput(app))
        );
    }
}
