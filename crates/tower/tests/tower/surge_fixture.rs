//! An axum service of known capacity, and a load generator that offers 15 times that capacity.
//! `bench/peers` uses it too.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until, timeout};

const WORKER_COUNT: u32 = 4;
const SERVICE_TIME: Duration = Duration::from_millis(40);
const CAPACITY_PER_SECOND: u32 = WORKER_COUNT * 1000 / SERVICE_TIME.as_millis() as u32;
const CLIENT_TIMEOUT: Duration = Duration::from_millis(500);
const WARM_UP_SECONDS: u32 = 2;

/// Like a database, the service completes its work even after the client has cancelled.
pub(crate) fn build_service() -> Router {
    let workers = Arc::new(Semaphore::new(WORKER_COUNT as usize));
    let handler = move || async move {
        let task = tokio::spawn(async move {
            let _worker = workers.acquire().await;
            sleep(SERVICE_TIME).await;
        });
        task.await.expect("the worker task does not panic");
    };
    Router::new().route("/", get(handler))
}

/// Returns the successful responses within the timeout during the surge, as a ratio of capacity.
/// `send_request` resolves to whether the status was 200.
pub(crate) async fn measure_goodput<F>(seconds: u32, send_request: impl Fn() -> F) -> f64
where
    F: Future<Output = bool> + Send + 'static,
{
    let success_count = Arc::new(AtomicU32::new(0));
    let mut next_send_at = Instant::now();
    let mut count_before_phase = 0;
    for (rate, seconds) in
        [(CAPACITY_PER_SECOND / 2, WARM_UP_SECONDS), (15 * CAPACITY_PER_SECOND, seconds)]
    {
        count_before_phase = success_count.load(Relaxed);
        for _ in 0..rate * seconds {
            next_send_at += Duration::from_secs(1) / rate;
            if next_send_at > Instant::now() {
                sleep_until(next_send_at).await;
            }
            let response = timeout(CLIENT_TIMEOUT, send_request());
            let success_count = success_count.clone();
            tokio::spawn(async move {
                success_count.fetch_add((response.await == Ok(true)).into(), Relaxed)
            });
        }
    }
    f64::from(success_count.load(Relaxed) - count_before_phase)
        / f64::from(CAPACITY_PER_SECOND * seconds)
}
