//! Rate limiters: the suite that local and distributed limiters must pass, and the key limit.

use super::*;

pub(crate) async fn run_suite(limiters: &[RateLimiter]) {
    assert_small_quotas_are_exact(limiters).await;
    assert_any_string_is_a_valid_key(limiters).await;
    assert_refund_is_visible_to_all_gateways(limiters).await;
    assert_leaky_bucket_spaces_requests(limiters).await;
    assert_no_algorithm_exceeds_its_quota(limiters).await;
}

async fn assert_small_quotas_are_exact(limiters: &[RateLimiter]) {
    for quota in
        [build_hourly_quota(5), Quota::sliding_window(5, HOUR), Quota::fixed_window(5, HOUR)]
    {
        let key = format!("{:?}", quota.algorithm());
        assert_eq!(
            acquire_tokens(&limiters[0], &key, &quota, 1).await.unwrap().quota_status.remaining,
            4
        );
        let mut tasks = tokio::task::JoinSet::new();
        for rate_limiter in limiters.iter().cycle().take(30) {
            let rate_limiter = rate_limiter.clone();
            let key = key.clone();
            tasks
                .spawn(async move { acquire_tokens(&rate_limiter, &key, &quota, 1).await.is_ok() });
        }
        assert_eq!(tasks.join_all().await.into_iter().filter(|&is_allowed| is_allowed).count(), 4);
    }
    let retry_after =
        acquire_tokens(&limiters[0], "TokenBucket", &build_hourly_quota(5), 1).await.unwrap_err();
    assert!((HOUR / 5 - TEST_TIMEOUT..=HOUR / 5).contains(&retry_after));
    assert!(limiters[0].list_top_rejected_keys().iter().any(|(label, _)| label == "TokenBucket"));
    let allowed_count = count_allowed(limiters, "TokenBucket", &build_hourly_quota(7), 9).await;
    assert_eq!(allowed_count, 2, "a quota change must not refill the bucket");
}

async fn assert_any_string_is_a_valid_key(limiters: &[RateLimiter]) {
    for key in ["a", "{a}b", "}{", "{}", "", "\r\n", &"long".repeat(1000)] {
        assert_eq!(count_allowed(limiters, key, &build_hourly_quota(3), 4).await, 3);
    }
}

async fn assert_refund_is_visible_to_all_gateways(limiters: &[RateLimiter]) {
    let first_limiter = &limiters[0];
    let last_limiter = limiters.last().unwrap();
    let quota = build_hourly_quota(5);
    let grant = acquire_tokens(first_limiter, "refund", &quota, 3).await.unwrap();
    assert!(acquire_tokens(last_limiter, "refund", &quota, 3).await.is_err());
    first_limiter.refund(now(), grant);
    let is_refunded = async || acquire_tokens(last_limiter, "refund", &quota, 5).await.is_ok();
    wait_until_async("the refund is applied", is_refunded).await;
    assert_eq!(count_allowed(limiters, "refund", &quota, 3).await, 0);
}

async fn assert_leaky_bucket_spaces_requests(limiters: &[RateLimiter]) {
    let quota = Quota::leaky_bucket(1, HOUR, 3 * HOUR);
    for (index, rate_limiter) in (0..4).zip(limiters.iter().cycle()) {
        let delay =
            acquire_tokens(rate_limiter, "leaky", &quota, 1).await.unwrap().quota_status.delay;
        assert!(delay.abs_diff(index * HOUR) < TEST_TIMEOUT);
    }
    assert_eq!(count_allowed(limiters, "leaky", &quota, 3).await, 0);
}

/// Each gateway's clock is 10 seconds ahead of the previous gateway's.
async fn assert_no_algorithm_exceeds_its_quota(limiters: &[RateLimiter]) {
    let period = SECOND / 20;
    for seed in 0..8 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let count = if seed < 4 { rng.u32(5..50) } else { rng.u32(1000..2000) };
        let quota = [
            Quota::token_bucket(count, period, count),
            Quota::leaky_bucket(count, period, period),
            Quota::sliding_window(count, period),
            Quota::fixed_window(count, period),
        ][seed as usize % 4];
        let started_at = Instant::now();
        let max_cost = count / 5;
        let mut total_cost = 0;
        wait_until_async("three times the quota is consumed", async || {
            for _ in 0..40 {
                let index = rng.usize(..limiters.len());
                let cost = rng.u32(1..=max_cost);
                let skewed_now = now() + 10 * SECOND * index as u32;
                let result =
                    limiters[index].acquire(skewed_now, &[seed as u8], &quota, cost, String::new);
                total_cost += result.into_decision().await.map_or(0, |_| cost);
                let refilled_tokens = quota.rate() * started_at.elapsed().as_secs_f64();
                let bound = quota.capacity(max_cost.into()) + refilled_tokens.ceil();
                assert!(f64::from(total_cost) <= bound, "seed {seed}: {total_cost} > {bound}");
            }
            total_cost > 3 * count
        })
        .await;
    }
}

#[tokio::test]
async fn key_flood_respects_max_keys_and_idle_keys_expire() {
    let deployment = Deployment::start_standalone();
    let redis = connect_redis(build_options(&deployment));
    for redis in [None, Some(&redis)] {
        let limiters = [RateLimiter::new("flood", 1000, redis)];
        assert_eq!(count_allowed(&limiters, "limited", &build_hourly_quota(1), 2).await, 1);
        let quota = Quota::token_bucket(10, SECOND, 10);
        for batch_index in 0..100_u8 {
            let acquire =
                |key| limiters[0].acquire(now(), &[batch_index, key], &quota, 1, String::new);
            for result in (0..200).map(acquire).collect::<Vec<_>>() {
                assert!(result.into_decision().await.is_ok());
            }
            assert!(limiters[0].get_stats().key_count <= 1000);
        }
        assert_eq!(count_allowed(&limiters, "limited", &build_hourly_quota(1), 1).await, 0);
        wait_until("idle keys are evicted", || {
            limiters[0].evict_idle_keys(now());
            limiters[0].get_stats().key_count == 1
        });
    }
    wait_until("only the limited key remains", || {
        deployment.servers[0].run_command("DBSIZE") == "1"
    });
}
