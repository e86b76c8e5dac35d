//! Integration tests of the public API.

mod cache;
mod cost;
#[cfg(feature = "redis")]
mod distributed;
mod fairness;
mod guards;
mod layers;
mod response_lifetime;
mod surge;
mod surge_fixture;

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_hours(1);

fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// Polls `future` once and asserts that it is pending. The bound checks that it is `Send`.
#[track_caller]
fn start_pending<F: Future + Send>(future: F) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    assert!(poll_once(future.as_mut()).is_pending());
    future
}

#[track_caller]
fn expect_ready<F: Future>(future: F) -> F::Output {
    let Poll::Ready(output) = poll_once(pin!(future)) else { panic!("the future was not ready") };
    output
}

async fn return_after<T>(delay: Duration, value: T) -> T {
    tokio::time::sleep(delay).await;
    value
}
