//! Primary election, replication lag and session routing for a dependency, on a fake clock.

use std::time::Duration;

use seawall_policy::Time;
use seawall_policy::dependency::{
    AccessMode, DependencyOptions, LagTrend, NodeSet, ProbeResult, Role,
};

const SECOND: Duration = Duration::from_secs(1);

fn create_node_set() -> NodeSet<char> {
    NodeSet::new(
        DependencyOptions { probe_interval: SECOND, max_lag: 30 * SECOND, needs_primary: true },
        ['a', 'b'],
    )
}

fn record_probe(node_set: &mut NodeSet<char>, second: u32, node: char, role: Role, position: u64) {
    let result = ProbeResult {
        role,
        is_replicating: true,
        position: Some(position),
        ..ProbeResult::default()
    };
    node_set.record_probe(Time::default() + SECOND * second, &node, Ok(result));
}

#[test]
fn lag_is_the_age_of_the_oldest_missing_write_and_is_detected_by_the_second_probe() {
    let mut node_set = create_node_set();
    for (second, primary_position, replica_position, trend, expected_reader) in [
        (0, 5, 5, LagTrend::Steady, 'a'),
        (1, 5, 5, LagTrend::Steady, 'b'),
        (3600, 6, 5, LagTrend::Steady, 'b'),
        (3601, 7, 5, LagTrend::Growing, 'b'),
        (3631, 8, 5, LagTrend::Growing, 'a'),
        (3632, 8, 7, LagTrend::Growing, 'b'),
    ] {
        record_probe(&mut node_set, second, 'a', Role::Primary, primary_position);
        record_probe(&mut node_set, second, 'b', Role::Replica, replica_position);
        assert_eq!(node_set.nodes()[1].trend().unwrap_or(LagTrend::Steady), trend, "{second}");
        assert_eq!(node_set.pick_node(AccessMode::Read, |_| 0), Some(&expected_reader), "{second}");
    }
}

#[test]
fn a_stopped_replica_loses_new_reads_at_the_first_probe() {
    let mut node_set = create_node_set();
    record_probe(&mut node_set, 0, 'a', Role::Primary, 0);
    let running = ProbeResult {
        role: Role::Replica,
        is_replicating: true,
        lag: Some(SECOND),
        ..ProbeResult::default()
    };
    for (result, expected_reader) in
        [(running, 'b'), (ProbeResult { is_replicating: false, ..running }, 'a')]
    {
        node_set.record_probe(Time::default(), &'b', Ok(result));
        assert_eq!(node_set.pick_node(AccessMode::Read, |_| 0), Some(&expected_reader));
    }
}

#[test]
fn election_waits_for_all_probes_and_probes_of_a_down_node_back_off() {
    let mut node_set = create_node_set();
    record_probe(&mut node_set, 0, 'a', Role::Primary, 0);
    assert_eq!((node_set.primary(), node_set.is_up()), (None, true));
    let delays =
        [(); 40].map(|()| node_set.record_probe(Time::default(), &'b', Err("refused".into())));
    assert_eq!([0, 1, 9, 39].map(|index| delays[index].as_millis()), [100, 1000, 2000, 4000]);
    assert_eq!(node_set.primary(), Some(&'a'));
}

fn mark_down(node_set: &mut NodeSet<char>, node: char) {
    for _ in 0..2 {
        node_set.record_probe(Time::default(), &node, Err("timeout".into()));
    }
}

/// `a` is the primary, and `b` is a fresh replica.
fn create_replicated_set() -> NodeSet<char> {
    let mut node_set = create_node_set();
    for second in 0..2 {
        record_probe(&mut node_set, second, 'a', Role::Primary, 0);
        record_probe(&mut node_set, second, 'b', Role::Replica, 0);
    }
    node_set
}

#[test]
fn write_sessions_outlive_a_stall_and_end_when_the_role_moves() {
    for (node, role) in [('b', Role::Primary), ('a', Role::Replica)] {
        let mut node_set = create_replicated_set();
        mark_down(&mut node_set, 'a');
        assert!(!node_set.is_up() && node_set.pick_node(AccessMode::Write, |_| 0).is_none());
        assert!(node_set.may_keep_session(AccessMode::Write, &'a'));
        record_probe(&mut node_set, 2, node, role, 0);
        assert!(!node_set.may_keep_session(AccessMode::Write, &'a'), "{node} became {role:?}");
    }
}

#[test]
fn read_sessions_on_a_down_node_end_only_if_another_node_can_serve_reads() {
    let mut node_set = create_replicated_set();
    mark_down(&mut node_set, 'a');
    mark_down(&mut node_set, 'b');
    assert!(node_set.may_keep_session(AccessMode::Read, &'b'));
    record_probe(&mut node_set, 2, 'a', Role::Primary, 0);
    assert!(!node_set.may_keep_session(AccessMode::Read, &'b'));
}

#[test]
fn a_saturated_primary_keeps_the_role_until_another_node_claims_it() {
    let mut node_set = create_replicated_set();
    for _ in 0..20 {
        assert_eq!(node_set.record_saturation(&'a', "too many connections".into()), SECOND);
    }
    assert!(node_set.is_up() && node_set.may_keep_session(AccessMode::Write, &'a'));
    assert_eq!(node_set.primary(), Some(&'a'));
    record_probe(&mut node_set, 2, 'b', Role::Primary, 0);
    assert_eq!(node_set.primary(), Some(&'b'));
}

#[test]
fn a_node_that_is_saturated_from_the_start_is_up_and_does_not_delay_the_election() {
    let mut node_set = create_node_set();
    node_set.record_saturation(&'b', "too many connections".into());
    record_probe(&mut node_set, 0, 'a', Role::Primary, 0);
    assert!(!node_set.nodes()[1].is_down());
    assert_eq!(node_set.primary(), Some(&'a'));
    mark_down(&mut node_set, 'a');
    assert!(!node_set.is_up());
}

#[test]
fn a_pin_to_the_primary_ends_when_a_replica_is_fresh_again() {
    let mut node_set = create_replicated_set();
    mark_down(&mut node_set, 'b');
    assert_eq!(node_set.pick_pinned(|&node| node == 'a'), Some(&'a'));
    record_probe(&mut node_set, 2, 'b', Role::Replica, 0);
    assert_eq!(node_set.pick_pinned(|&node| node == 'a'), None);
    assert!(
        node_set.may_keep_session(AccessMode::Read, &'a')
            && !node_set.may_keep_pinned_session(&'a')
    );
}

#[test]
fn a_received_position_is_compared_only_within_the_log_of_the_primary() {
    for (source_id, expected_lag) in [(1, 9 * SECOND), (2, Duration::ZERO)] {
        let mut node_set = create_node_set();
        let replica = ProbeResult {
            role: Role::Replica,
            is_replicating: true,
            lag: Some(Duration::ZERO),
            position: Some(0),
            log_id: Some(source_id),
            ..ProbeResult::default()
        };
        for second in 0..=10 {
            let now = Time::default() + SECOND * second;
            let position = Some(second.into());
            let primary = ProbeResult {
                role: Role::Primary,
                position,
                log_id: Some(1),
                ..ProbeResult::default()
            };
            node_set.record_probe(now, &'a', Ok(primary));
            node_set.record_probe(now, &'b', Ok(replica));
        }
        assert_eq!(node_set.nodes()[1].last_probe().unwrap().lag, Some(expected_lag));
    }
}

#[test]
fn two_claims_are_a_split_brain_only_once_the_old_primary_repeats_its_own() {
    let mut node_set = create_replicated_set();
    record_probe(&mut node_set, 2, 'b', Role::Primary, 0);
    node_set.record_probe(Time::default(), &'a', Err("refused".into()));
    assert_eq!((node_set.is_split_brain(), node_set.primary()), (false, Some(&'a')));
    record_probe(&mut node_set, 3, 'a', Role::Primary, 0);
    assert_eq!((node_set.is_split_brain(), node_set.primary()), (true, Some(&'a')));
}
