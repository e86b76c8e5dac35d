//! Accuracy and cost of token leasing under load.

use super::*;

/// The rate limit script calls `MGET` exactly once.
fn count_script_calls(deployment: &Deployment) -> u32 {
    let stats = deployment.servers[0].run_command("INFO commandstats");
    let (_, mget_stats) = stats.split_once("cmdstat_mget:calls=").unwrap();
    mget_stats.split(',').next().unwrap().parse().unwrap()
}

#[tokio::test]
async fn skewed_load_at_four_times_the_limit_is_allowed_up_to_the_quota() {
    let deployment = Deployment::start_standalone();
    let limiters = [(); 3].map(|()| create_limiter(&connect_redis(build_options(&deployment))));
    let quota = Quota::token_bucket(1000, SECOND, 1000);
    let started_at = Instant::now();
    let mut sent_count = 0_u32;
    let mut allowed_count = 0.0;
    // The loop ends on a rejection, so that a stall near the end leaves no unused tokens.
    loop {
        tokio::time::sleep_until((started_at + sent_count * SECOND / 4000).into()).await;
        let index = [0, 0, 1, 0, 0, 2, 0, 0, 1, 0][sent_count as usize % 10];
        sent_count += 1;
        match acquire_tokens(&limiters[index], "", &quota, 1).await {
            Ok(_) => allowed_count += 1.0,
            Err(_) if started_at.elapsed() > 4 * SECOND => break,
            Err(_) => {}
        }
    }
    let ratio = allowed_count / (1000.0 + 1000.0 * started_at.elapsed().as_secs_f64());
    println!("allowed {ratio:.4} of the quota in {} calls", count_script_calls(&deployment));
    assert!((0.97..=1.01).contains(&ratio), "{ratio}");
}

#[tokio::test]
async fn load_below_the_limit_is_never_rejected_and_rarely_calls_redis() {
    let deployment = Deployment::start_standalone();
    let limiters = [create_limiter(&connect_redis(build_options(&deployment)))];
    let quota = Quota::token_bucket(1_000_000, SECOND, 1_000_000);
    assert_eq!(count_allowed(&limiters, "", &quota, 60_000).await, 60_000);
    assert!(count_script_calls(&deployment) < 60);
}
