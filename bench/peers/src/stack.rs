//! Benchmarks the layers against those of tower-resilience, around a service that responds
//! immediately.

use std::future::ready;
use std::time::Duration;

use seawall_tower::{Breaker, Guard, GuardBuilder, Quota, RateLimit, protect};
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_resilience::bulkhead::BulkheadLayer;
use tower_resilience::circuitbreaker::CircuitBreakerLayer;
use tower_resilience::ratelimiter::RateLimiterLayer;
use tower_resilience::retry::RetryLayer;
use tower_resilience::timelimiter::TimeLimiterLayer;

use crate::decisions::UNLIMITED_RATE;
use crate::race::{Runner, build_runner, compare_runners};

const SECOND: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(60);
const MAX_CONCURRENCY: u32 = 100;

fn build_service_runner<S: Service<usize> + Clone + Sync + 'static>(service: S) -> Runner<'static> {
    build_runner(move || {
        let mut service = service.clone();
        async move |call_index| match service.ready().await {
            Ok(service) => service.call(call_index).await.is_ok(),
            Err(_) => false,
        }
    })
}

pub fn run_benchmarks() {
    let echo = service_fn(|call_index: usize| ready(Ok::<_, ()>(call_index)));
    let compare = |label, guard_builder: GuardBuilder, peer_runner| {
        compare_runners(
            label,
            build_service_runner(guard_builder.build().layer().retrying().layer(echo)),
            &[("tower-resilience", peer_runner)],
        );
    };
    let empty_guard = || Guard::builder("bench");
    let build_rate_limit =
        || RateLimit::new(Quota::token_bucket(UNLIMITED_RATE, SECOND, UNLIMITED_RATE));
    let rate_limit_layer = || {
        RateLimiterLayer::builder()
            .limit_for_period(UNLIMITED_RATE as usize)
            .refresh_period(SECOND)
            .build()
            .unwrap()
    };
    let breaker_layer = || CircuitBreakerLayer::builder().build().unwrap();
    let bulkhead_layer =
        || BulkheadLayer::builder().max_concurrent_calls(MAX_CONCURRENCY as usize).build().unwrap();
    let deadline_layer = || TimeLimiterLayer::builder().timeout_duration(DEADLINE).build();
    let retry_layer = || RetryLayer::builder().max_attempts(3).build();
    let peer_stack = || {
        let layers = ServiceBuilder::new()
            .layer(deadline_layer())
            .layer(rate_limit_layer())
            .layer(breaker_layer());
        build_service_runner(layers.layer(bulkhead_layer()).layer(retry_layer()).service(echo))
    };
    let equivalent_guard = empty_guard()
        .rate_limit(build_rate_limit())
        .breaker(Breaker::new("bench"))
        .bulkhead(MAX_CONCURRENCY)
        .deadline(DEADLINE);

    compare(
        "rate limit layer",
        empty_guard().rate_limit(build_rate_limit()),
        build_service_runner(rate_limit_layer().layer(echo)),
    );
    compare(
        "breaker layer",
        empty_guard().breaker(Breaker::new("bench")),
        build_service_runner(breaker_layer().layer(echo)),
    );
    compare(
        "bulkhead layer",
        empty_guard().bulkhead(MAX_CONCURRENCY),
        build_service_runner(bulkhead_layer().layer(echo)),
    );
    compare(
        "deadline layer",
        empty_guard().deadline(DEADLINE),
        build_service_runner(deadline_layer().layer(echo)),
    );
    compare("retry layer", empty_guard(), build_service_runner(retry_layer().layer(echo)));
    compare("all five", equivalent_guard, peer_stack());
    compare(
        "all five, and admission",
        protect("bench").rate_limit(build_rate_limit()).bulkhead(MAX_CONCURRENCY),
        peer_stack(),
    );
}
