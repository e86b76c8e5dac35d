//! Consistent hashing in the balancer.

use fastrand::Rng;
use seawall_policy::balance::{Balancer, BalancerEndpoint, BalancerOptions, PickContext, Strategy};
use seawall_policy::{Outcome, hash};

use crate::at_millis;
use crate::balance::create_balancer;
use crate::simulation::create_endpoint;

const KEY_COUNT: u32 = 10_000;

fn create_hash_options(strict: bool) -> BalancerOptions {
    BalancerOptions {
        strategy: Strategy::Hash { strict },
        uses_health_checks: true,
        ..BalancerOptions::default()
    }
}

fn send_request(
    balancer: &mut Balancer<usize>,
    key: u32,
    get_outcome: impl Fn(usize) -> Outcome,
) -> Option<usize> {
    let context = PickContext {
        hash_key: Some(hash::hash_key(&key.to_le_bytes())),
        ..PickContext::default()
    };
    let attempt = balancer.pick(at_millis(0), &mut Rng::with_seed(key.into()), context)?;
    let endpoint = *attempt.endpoint();
    balancer.finish_attempt(at_millis(0), attempt, get_outcome(endpoint));
    Some(endpoint)
}

fn list_owners(balancer: &mut Balancer<usize>) -> Vec<Option<usize>> {
    (0..KEY_COUNT).map(|key| send_request(balancer, key, |_| Outcome::Success)).collect()
}

fn get_key_ratio(owners: &[Option<usize>], endpoint: usize) -> f64 {
    owners.iter().filter(|&&owner| owner == Some(endpoint)).count() as f64 / f64::from(KEY_COUNT)
}

#[test]
fn key_to_shard_mapping_is_stable_across_releases() {
    assert_eq!(hash::hash_key(b""), 0x2D06_8005_38D3_94C2, "the published XXH3 of no bytes");
    let first: Vec<_> = list_owners(&mut create_balancer(5, create_hash_options(true)))
        .into_iter()
        .flatten()
        .collect();
    assert_eq!(first[..12], [3, 4, 1, 1, 3, 3, 3, 0, 0, 1, 1, 4]);
}

#[test]
fn mapping_is_independent_of_local_zone_and_endpoint_order() {
    let mut other = Balancer::new(BalancerOptions {
        local_zone: Some("0".into()),
        ..create_hash_options(false)
    });
    let create_zoned_endpoint =
        |index: usize| BalancerEndpoint { zone: Some(index.to_string()), ..create_endpoint(index) };
    other.set_endpoints(at_millis(0), (0..5).rev().map(create_zoned_endpoint));
    assert!(
        list_owners(&mut other) == list_owners(&mut create_balancer(5, create_hash_options(false)))
    );
}

#[test]
fn added_endpoint_takes_keys_by_weight_and_no_other_key_moves() {
    let mut balancer = create_balancer(7, create_hash_options(false));
    let before = list_owners(&mut balancer);
    balancer.set_endpoints(
        at_millis(0),
        (0..7).map(create_endpoint).chain([BalancerEndpoint { weight: 3, ..create_endpoint(7) }]),
    );
    let after = list_owners(&mut balancer);
    assert!((get_key_ratio(&after, 7) - 0.3).abs() < 0.03);
    assert!(before.iter().zip(&after).all(|(old, new)| old == new || *new == Some(7)));
}

#[test]
fn keys_of_an_unhealthy_endpoint_move_unless_hashing_is_strict() {
    for strict in [false, true] {
        let mut balancer = create_balancer(4, create_hash_options(strict));
        let before = list_owners(&mut balancer);
        balancer.record_health_check(at_millis(0), &0, false);
        for (old, new) in before.into_iter().zip(list_owners(&mut balancer)) {
            match old {
                Some(0) => assert!(new != old && new.is_none() == strict),
                _ => assert_eq!(new, old),
            }
        }
    }
}

#[test]
fn a_strict_key_never_crosses_shards_for_errors_or_retries() {
    let mut balancer = create_balancer(3, create_hash_options(true));
    let before = list_owners(&mut balancer);
    let get_outcome = |endpoint| if endpoint == 0 { Outcome::Failure } else { Outcome::Success };
    assert!(
        (0..KEY_COUNT)
            .map(|key| send_request(&mut balancer, key, get_outcome))
            .eq(before.iter().copied())
    );
    let hash_key = Some(hash::hash_key(&0u32.to_le_bytes()));
    let retry =
        PickContext { hash_key, tried_endpoints: before[0].as_slice(), ..PickContext::default() };
    assert!(!balancer.has_untried_endpoint(&retry));
    assert!(balancer.pick(at_millis(0), &mut Rng::with_seed(1), retry).is_none());
}

#[test]
fn failures_of_one_key_do_not_eject_its_endpoint() {
    let mut balancer = create_balancer(3, create_hash_options(false));
    list_owners(&mut balancer);
    for key in 1..1000 {
        send_request(&mut balancer, 0, |_| Outcome::Failure);
        send_request(&mut balancer, key, |_| Outcome::Success);
    }
    assert_eq!(balancer.drain_events().count(), 0);
}
