//! The crate's overhead: allocations and dependencies.

use std::convert::Infallible;
use std::future::ready;
use std::process::Command;

use http::{Request, Response};
use seawall_policy::Time;
use seawall_policy::request_class::RequestTarget;
use seawall_store::request_class::RequestClassifier;
use seawall_tower::{Cache, Call, Quota, RateLimit, protect};
use tower::{Layer, Service, service_fn};

use crate::{HOUR, SECOND, expect_ready, poll_once};

/// Counts the allocations of 1,000 calls, after a warm-up in which admission control allocates its
/// sample buffers. The clock advances between calls, so that sample windows end and periodic
/// maintenance runs.
fn count_allocations(mut call: impl FnMut()) -> u64 {
    let mut measure_call = || {
        _ = poll_once(std::pin::pin!(tokio::time::advance(SECOND / 200)));
        allocation_counter::measure(&mut call).count_total
    };
    for _ in 0..10_000 {
        measure_call();
    }
    (0..1000).map(|_| measure_call()).sum()
}

#[tokio::test(start_paused = true)]
async fn admitted_calls_do_not_allocate() {
    assert_eq!(count_allocations(|| drop(std::hint::black_box(Box::new(1)))), 1000);
    // A low refill rate, so that the caller's bucket is not evicted as idle.
    let build_limit = || RateLimit::new(Quota::token_bucket(1, SECOND, 1_000_000));
    let guard_builder = || protect("all").bulkhead(8);
    for guard in [
        guard_builder().rate_limit(build_limit()).build(),
        guard_builder().rate_limit_per_caller(build_limit()).build(),
    ] {
        let call = || Call::new().caller(b"ada");
        let operation = || ready(Ok::<_, ()>(()));
        assert_eq!(
            count_allocations(|| expect_ready(guard.call_as(call(), operation())).unwrap()),
            0
        );
        assert_eq!(count_allocations(|| expect_ready(guard.retry(operation)).unwrap()), 0);

        // Not ready at the first poll, so that the deadline's timer is armed.
        let mut service = guard.server_layer().layer(service_fn(|_: Request<()>| {
            let mut poll_count = 0;
            std::future::poll_fn(move |_| {
                poll_count += 1;
                if poll_count == 1 {
                    std::task::Poll::Pending
                } else {
                    Ok::<_, Infallible>(Response::new(())).into()
                }
            })
        }));
        let mut requests = vec![Request::new(()); 11_000];
        let serve = || {
            let mut response = std::pin::pin!(service.call(requests.pop().unwrap()));
            assert!(poll_once(response.as_mut()).is_pending());
            assert_eq!(expect_ready(response).unwrap().status(), 200);
        };
        assert_eq!(count_allocations(serve), 0);
    }
    let cache = Cache::builder("numbers", HOUR).build();
    let lookup = || drop(expect_ready(cache.get_or_load("key", || ready(Ok::<_, ()>(Some(1))))));
    assert_eq!(count_allocations(lookup), 0);
}

#[test]
fn default_features_depend_on_no_http_redis_or_storage_crate() {
    let find_heavy_dependencies = |features: &str| {
        let arguments =
            "tree --offline --locked -p seawall-tower -e normal,build --prefix none --features";
        let tree =
            Command::new(env!("CARGO")).args(arguments.split(' ')).arg(features).output().unwrap();
        assert!(tree.status.success(), "{}", String::from_utf8_lossy(&tree.stderr));
        let tree = String::from_utf8(tree.stdout).unwrap();
        let mut names = vec!["hyper", "redis", "redb", "sqlx", "rustls"];
        names.retain(|name| tree.lines().any(|line| line.starts_with(name)));
        names
    };
    assert_eq!(find_heavy_dependencies(""), [""; 0]);
    assert_eq!(find_heavy_dependencies("redis"), ["redis", "redb", "rustls"]);
}

#[test]
fn million_distinct_paths_keep_the_classifiers_memory_flat() {
    let classifier = RequestClassifier::new("app");
    let classify_paths = |indices: std::ops::Range<u64>| {
        let mut path = String::with_capacity(64);
        for index in indices {
            let digits =
                (0..5).map(|position| char::from(b'g' + (index >> (4 * position) & 15) as u8));
            path.clear();
            path.extend((0..=index % 3).flat_map(|_| std::iter::once('/').chain(digits.clone())));
            let target = RequestTarget { method: &http::Method::GET, path: &path, is_grpc: false };
            classifier.classify(Time::from_nanos(index * 20_000), target, index);
        }
    };
    let first = allocation_counter::measure(|| classify_paths(0..100_000));
    let rest = allocation_counter::measure(|| classify_paths(100_000..1_000_000));
    assert!(first.bytes_max < 100_000 && rest.bytes_current < 10_000, "{first:?} {rest:?}");
}
