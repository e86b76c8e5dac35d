//! Tests of a guard's stages, through direct calls.

use std::cell::Cell;
use std::future::{pending, ready};
use std::sync::Mutex;
use std::time::Duration;

use seawall_tower::{Breaker, Call, Error, Guard, Priority, Quota, RateLimit, Refusal, protect};
use tokio::time::{Instant, sleep};

use crate::{HOUR, SECOND, expect_ready, return_after, start_pending};

type CallResult = Result<(), &'static str>;
const SUCCESS: CallResult = Ok(());
const FAILURE: CallResult = Err("broken");

fn get_refusal<T, E>(result: Result<T, Error<E>>) -> Option<Refusal> {
    result.err()?.refusal()
}

#[tokio::test(start_paused = true)]
async fn dropped_call_releases_its_permits_at_every_stage() {
    let guard = protect("db").bulkhead(1).build();
    let start_pending_call = || start_pending(guard.call(pending::<CallResult>()));
    let running = start_pending_call();
    let granted = start_pending_call();
    let waiting = start_pending_call();
    assert_eq!((guard.in_flight(), guard.queued()), (1, 2));
    drop(waiting);
    // Its permit is granted to a queued call, which is dropped before it is polled again.
    drop(running);
    assert_eq!((guard.in_flight(), guard.queued()), (1, 0));
    drop(granted);
    let in_backoff = start_pending(guard.retry(|| ready(FAILURE)));
    assert_eq!(guard.in_flight(), 1);
    drop(in_backoff);
    assert_eq!((guard.in_flight(), guard.queued()), (0, 0));
    assert_eq!(expect_ready(guard.call(ready(SUCCESS))), Ok(()));
}

#[tokio::test(start_paused = true)]
async fn bulkhead_admits_by_priority_and_refuses_after_the_queue_timeout() {
    let guard = Guard::builder("db").bulkhead(1).build();
    let order = Mutex::new(Vec::new());
    let call = |priority| {
        let order = &order;
        guard.call_as(Call::new().priority(priority), async move {
            order.lock().unwrap().push(priority);
            return_after(Duration::from_millis(5), SUCCESS).await
        })
    };
    let results =
        tokio::join!(biased; call(Priority::Normal), call(Priority::Low), call(Priority::Critical));
    assert_eq!(results, (Ok(()), Ok(()), Ok(())));
    assert_eq!(*order.lock().unwrap(), [Priority::Normal, Priority::Critical, Priority::Low]);

    let _running = start_pending(guard.call(pending::<CallResult>()));
    assert_eq!(get_refusal(guard.call(ready(SUCCESS)).await), Some(Refusal::RouteFull));
}

#[tokio::test(start_paused = true)]
async fn a_caller_can_shorten_the_deadline_but_not_extend_it() {
    let guard = protect("db").deadline(5 * SECOND).build();
    for (timeout, expected_seconds) in [(SECOND, 1), (Duration::MAX, 5)] {
        let started_at = Instant::now();
        let call = Call::new().patience(timeout);
        assert_eq!(
            get_refusal(guard.call_as(call, pending::<CallResult>()).await),
            Some(Refusal::Timeout)
        );
        assert_eq!((started_at.elapsed().as_secs(), guard.in_flight()), (expected_seconds, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn retries_stay_within_the_budget() {
    let guard = Guard::builder("db").build();
    let attempt_count = Cell::new(0);
    let failing_operation = || {
        attempt_count.set(attempt_count.get() + 1);
        ready(FAILURE)
    };
    assert_eq!(
        (guard.retry(failing_operation).await, attempt_count.take()),
        (Err(Error::Failed("broken")), 3)
    );
    for _ in 0..1000 {
        guard.retry(failing_operation).await.unwrap_err();
    }
    assert!((1100..=1120).contains(&attempt_count.get()), "{}", attempt_count.get());
}

#[tokio::test(start_paused = true)]
async fn breaker_opens_on_failure_ratio_and_closes_despite_a_dropped_probe() {
    let breaker = Breaker::with_threshold("db", 0.5, 20);
    let guard = Guard::builder("db").breaker(breaker.clone()).build();
    for _ in 0..50 {
        breaker.admit().unwrap().succeed();
    }
    for _ in 0..50 {
        breaker.admit().unwrap().fail();
    }
    assert!(breaker.is_closed(), "successes in a partial batch must be counted");
    assert_eq!(guard.call(ready(FAILURE)).await, Err(Error::Failed("broken")));
    assert_eq!(breaker.admit().unwrap_err().retry_after(), Some(SECOND));
    assert_eq!(get_refusal(guard.call(ready(SUCCESS)).await), Some(Refusal::BreakerOpen));

    sleep(SECOND).await;
    drop(start_pending(guard.call(pending::<CallResult>())));
    for _ in 0..3000 {
        _ = guard.call(ready(SUCCESS)).await;
        sleep(Duration::from_millis(1)).await;
    }
    assert!(breaker.is_closed());
}

#[tokio::test(start_paused = true)]
async fn one_callers_failures_do_not_open_the_breaker_for_others() {
    let guard = protect("db").build();
    let call = |caller: &'static [u8], result: CallResult| {
        guard.call_as(Call::new().caller(caller), ready(result))
    };
    call(b"ada", SUCCESS).await.unwrap();
    for _ in 0..1000 {
        call(b"mallory", FAILURE).await.unwrap_err();
    }
    assert_eq!(call(b"ada", SUCCESS).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn rate_limit_is_global_or_per_caller() {
    for quota in [Quota::token_bucket(1, HOUR, 2), Quota::sliding_window(2, HOUR)] {
        let get_admissions = |guard: Guard| {
            let call = |caller| {
                expect_ready(guard.call_as(Call::new().caller(vec![caller]), ready(SUCCESS)))
            };
            b"aaab".map(|caller| get_refusal(call(caller)) != Some(Refusal::RateLimited))
        };
        let guard = || Guard::builder("db");
        let limit = || RateLimit::new(quota);
        assert_eq!(get_admissions(guard().rate_limit(limit()).build()), [true, true, false, false]);
        assert_eq!(
            get_admissions(guard().rate_limit_per_caller(limit()).build()),
            [true, true, false, true]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_leaky_bucket_delays_a_call_until_its_deadline_at_most() {
    let limit = RateLimit::new(Quota::leaky_bucket(1, HOUR, 5 * HOUR));
    let guard = protect("db").rate_limit(limit).deadline(3 * HOUR / 2).build();
    let started_at = Instant::now();
    assert_eq!([guard.call(ready(SUCCESS)).await, guard.call(ready(SUCCESS)).await], [Ok(()); 2]);
    assert!(started_at.elapsed() > HOUR / 2);
    assert_eq!(get_refusal(guard.call(ready(SUCCESS)).await), Some(Refusal::RateLimited));
}

#[test]
fn calls_are_counted_through_the_metrics_facade() {
    use std::collections::HashMap;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};

    #[derive(Default)]
    struct Recorder(Mutex<HashMap<String, Arc<AtomicU64>>>);

    impl metrics::Recorder for Recorder {
        fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
            let name =
                key.labels().fold(key.name().to_owned(), |name, label| name + " " + label.value());
            Counter::from_arc(self.0.lock().unwrap().entry(name).or_default().clone())
        }
        fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
            Gauge::noop()
        }
        fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
            Histogram::noop()
        }
    }

    let recorder = Recorder::default();
    let limit = RateLimit::new(Quota::fixed_window(3, HOUR));
    let guard = metrics::with_local_recorder(&recorder, || protect("db").rate_limit(limit).build());
    for result in [SUCCESS, SUCCESS, FAILURE, SUCCESS] {
        _ = expect_ready(guard.call(ready(result)));
    }
    let get_count = |outcome| {
        recorder.0.lock().unwrap()[&format!("seawall_calls_total db {outcome}")].load(Relaxed)
    };
    assert_eq!(["served", "failed", "rate_limited", "timeout"].map(get_count), [2, 1, 1, 0]);
}
