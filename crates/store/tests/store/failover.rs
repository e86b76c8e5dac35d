//! Discovery of the new primary after a Sentinel or Cluster failover.

use seawall_store::dedupe::{ClaimResult, DEFAULT_LEASE_TTL};
use seawall_store::lease::{DEFAULT_TTL, Lease};
use seawall_test_support::redis::{RedisServer, SelfSignedCertificate};

use super::*;
use crate::dedupe::{acquire_claim, try_claim};
use crate::faults::wait_until_limiter_uses_redis;

/// Kills the first server, and sends `failover_command` to the last.
async fn assert_state_survives_failover(mut deployment: Deployment, failover_command: &str) {
    let redis = connect_redis(build_options(&deployment));
    let limiters = [create_limiter(&redis)];
    let store = IdempotencyStore::with_redis(&redis, DEFAULT_LEASE_TTL);
    let keys = ["a", "b", "c", "d"];
    let mut open_claims = Vec::new();
    for key in keys {
        assert_eq!(count_allowed(&limiters, key, &build_hourly_quota(5), 3).await, 3);
        open_claims.push(acquire_claim(&store, key).await);
    }
    let lease = Lease::with_redis(&redis, "name", DEFAULT_TTL);
    let guard = lease.acquire().await;
    // Unlike claims and leases, rate limit writes do not wait for the replica.
    let read_offset = |server: &RedisServer| {
        let info = server.run_command("INFO replication");
        info.lines().find_map(|line| line.strip_prefix("master_repl_offset:")?.parse::<u64>().ok())
    };
    let replica =
        deployment.servers.iter().find(|server| server.run_command("ROLE").starts_with("slave"));
    let primary_offset = read_offset(&deployment.servers[0]);
    wait_until("the replica is current", || read_offset(replica.unwrap()) >= primary_offset);
    deployment.servers[0].kill();

    for open_claim in open_claims {
        drop(open_claim.complete(b"response"));
    }
    wait_until("Redis is down", || !redis.get_status().is_up);
    let last_server = deployment.servers.last().unwrap();
    wait_until("a failover starts", || last_server.run_command(failover_command) == "OK");
    wait_until("the new primary is discovered", || redis.get_status().is_up);
    wait_until_limiter_uses_redis(&redis, &limiters[0]).await;
    for key in keys {
        let is_completed = async || match try_claim(&store, key).await {
            Ok(ClaimResult::Acquired(_)) => panic!("a claim was lost"),
            result => matches!(result, Ok(ClaimResult::Completed(_))),
        };
        wait_until_async("the response is stored", is_completed).await;
        assert_eq!(
            count_allowed(&[create_limiter(&redis)], key, &build_hourly_quota(5), 9).await,
            2
        );
    }
    let previous_token = guard.fencing_token();
    guard.release().await;
    assert!(lease.acquire().await.fencing_token() > previous_token);
}

#[tokio::test]
async fn state_survives_a_sentinel_failover_over_tls() {
    let certificate = SelfSignedCertificate::new();
    let deployment = Deployment::start_sentinel_with_tls(Some(&certificate));
    assert_state_survives_failover(deployment, "SENTINEL FAILOVER main").await;
}

#[tokio::test]
async fn state_survives_a_cluster_failover_over_tls() {
    let deployment =
        Deployment::start_replicated_cluster(Some(&SelfSignedCertificate::new()), 2, 1);
    assert_state_survives_failover(deployment, "CLUSTER FAILOVER TAKEOVER").await;
}

#[tokio::test]
async fn state_survives_the_failover_of_a_single_shard_cluster() {
    let deployment = Deployment::start_replicated_cluster(None, 1, 1);
    assert_state_survives_failover(deployment, "CLUSTER FAILOVER TAKEOVER").await;
}

#[test]
fn replica_remains_a_seed_node_when_a_stale_node_omits_it() {
    let mut deployment = Deployment::start_replicated_cluster(None, 2, 1);
    let redis = connect_redis(build_options(&deployment));
    let [primary, stale_node, replica] = &mut deployment.servers[..] else { unreachable!() };
    for server in [&stale_node, &replica] {
        assert_eq!(server.run_command("CONFIG SET cluster-node-timeout 600000"), "OK");
    }
    primary.kill();
    let forget_command = format!("CLUSTER FORGET {}", replica.run_command("CLUSTER MYID"));
    assert_eq!(stale_node.run_command(&forget_command), "OK");
    wait_until("Redis is down", || !redis.get_status().is_up);
    assert_eq!(stale_node.run_command("CONFIG RESETSTAT"), "OK");
    wait_until("the stale node is queried", || {
        stale_node.run_command("INFO commandstats").contains("cluster|slots")
    });

    assert_eq!(replica.run_command("CLUSTER FAILOVER TAKEOVER"), "OK");

    wait_until("the new primary is discovered", || redis.get_status().is_up);
}

#[tokio::test]
async fn sentinel_with_a_stale_primary_address_is_skipped() {
    let mut deployment = Deployment::start_sentinel();
    let stale_sentinel = RedisServer::start("sentinel monitor main 127.0.0.1 {extra_port} 1");
    deployment.url = deployment.url.replace('@', &format!("@127.0.0.1:{},", stale_sentinel.port));
    acquire_claim(
        &IdempotencyStore::with_redis(
            &connect_redis(build_options(&deployment)),
            DEFAULT_LEASE_TTL,
        ),
        "key",
    )
    .await;
}

#[test]
fn cluster_with_a_missing_shard_or_slot_is_down() {
    let mut deployment = Deployment::start_cluster(2);
    let redis = connect_redis(build_options(&deployment));
    assert_eq!(deployment.servers[0].run_command("CLUSTER DELSLOTS 0"), "OK");
    wait_until("the missing slot is detected", || !redis.get_status().is_up);
    assert_eq!(deployment.servers[0].run_command("CLUSTER ADDSLOTS 0"), "OK");
    wait_until("Redis is up", || redis.get_status().is_up);
    deployment.servers[1].kill();
    wait_until("the missing shard is detected", || !redis.get_status().is_up);
}
