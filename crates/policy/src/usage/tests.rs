//! Tests of the recorder and the history together, on a fake clock.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use super::summary::RETAINED_KEY_COUNT;
use super::*;
use crate::Time;
use crate::hash::derive_hash;
use crate::request_class::RequestClass;

const START: Time = Time::from_nanos(1_800_000_000_000_000_000);

fn build_address(index: u32) -> IpAddr {
    Ipv4Addr::from_bits(index).into()
}

fn build_sample(caller_index: u32, service_micros: u64) -> UsageSample {
    UsageSample {
        address: build_address(caller_index),
        key_hash: Some(derive_hash(caller_index.into(), 0)),
        class: Some(RequestClass::from_hash(1)),
        untrusted_proxy: None,
        usage: Usage {
            request_count: 1,
            service_micros,
            rejection_count: (service_micros == 0).into(),
        },
    }
}

fn record_samples(
    history: &mut UsageHistory,
    now: Time,
    samples: impl IntoIterator<Item = UsageSample>,
) {
    let mut recorder = UsageRecorder::default();
    for sample in samples {
        recorder.record_sample(&sample);
    }
    history.drain_recorder(now, &mut recorder);
    assert!(recorder.is_empty());
}

#[test]
fn usage_of_several_recorders_is_summed_and_expires_after_a_minute() {
    let mut history = UsageHistory::default();
    for seconds in [0, 0, 30] {
        let samples = [build_sample(1, 1000), build_sample(1, 0)];
        record_samples(&mut history, START + Duration::from_secs(seconds), samples);
    }
    let list_top = |history: &UsageHistory, seconds| {
        history.summarize_window(START + Duration::from_secs(seconds)).addresses.list_top(8)
    };
    let build_row = |count| {
        let usage = Usage {
            request_count: 2 * count,
            service_micros: 1000 * count,
            rejection_count: count,
        };
        (build_address(1), usage)
    };
    assert_eq!(list_top(&history, 59), [build_row(3)]);
    assert_eq!(list_top(&history, 60), [build_row(1)]);
    assert_eq!(list_top(&history, 90), []);

    let samples = [build_sample(1, 1000), build_sample(1, 0)];
    record_samples(&mut history, START + Duration::from_secs(90), samples);
    assert_eq!(list_top(&history, 90), [build_row(1)]);
}

#[test]
fn ten_million_callers_neither_grow_memory_nor_hide_the_top_caller_of_each_measure() {
    const TICK_COUNT: u32 = 200;
    const CALLERS_PER_TICK: u32 = 50_000;
    let mut history = UsageHistory::default();
    let mut now = START;
    for tick in 0..TICK_COUNT {
        now = now + Duration::from_millis(250);
        let samples = (0..CALLERS_PER_TICK).flat_map(|index| {
            let heavy_sample = match index {
                25_000 => Some(build_sample(2, 1_000_000)),
                _ if index % 50 == 1 => Some(build_sample(1, 100)),
                _ if index % 5000 == 2 => Some(build_sample(3, 0)),
                _ => None,
            };
            let service_micros = 500 + derive_hash(index.into(), tick.into()) % 1000;
            let sample = build_sample(10 + tick * CALLERS_PER_TICK + index, service_micros);
            std::iter::once(sample).chain(heavy_sample)
        });
        record_samples(&mut history, now, samples);
        for bucket in &history.buckets {
            assert!(bucket.summary.addresses.0.capacity() <= 8 * RETAINED_KEY_COUNT);
            assert!(bucket.summary.keys.0.capacity() <= 8 * RETAINED_KEY_COUNT);
        }
    }
    let summary = history.summarize_window(now);
    assert_eq!(summary.classes.list_top(1), [(RequestClass::from_hash(1), summary.total)]);
    let top = summary.addresses.list_top(1);
    let expected_counts = [(1, 200_000), (3, 2000), (2, 200)];
    assert_eq!(top.len(), expected_counts.len(), "{top:?}");
    for ((address, usage), (caller_index, expected_count)) in top.into_iter().zip(expected_counts) {
        assert_eq!(address, build_address(caller_index));
        let expected_range = expected_count * 95 / 100..=expected_count;
        assert!(expected_range.contains(&usage.request_count), "{address}: {usage:?}");
    }
}

#[test]
fn caller_is_dominant_with_most_requests_or_most_service_time_of_a_large_sample() {
    let build_usage =
        |request_count, service_micros| Usage { request_count, service_micros, rejection_count: 0 };
    let total = build_usage(100, 1000);
    assert!(build_usage(51, 0).is_dominant(&total));
    assert!(build_usage(1, 501).is_dominant(&total));
    assert!(!build_usage(50, 500).is_dominant(&total));
    assert!(!build_usage(99, 1000).is_dominant(&build_usage(99, 1000)));
}

#[test]
fn untrusted_proxies_are_listed_only_if_a_few_forward_most_requests() {
    let count_listed = |proxy_count: u32, forwarded_count: u32, direct_count: u32| {
        let samples = (0..forwarded_count + direct_count).map(|index| UsageSample {
            untrusted_proxy: (index < forwarded_count).then(|| build_address(index % proxy_count)),
            ..build_sample(index, 1000)
        });
        let mut history = UsageHistory::default();
        record_samples(&mut history, START, samples);
        history.summarize_window(START).list_untrusted_proxies().len()
    };
    assert_eq!(count_listed(1, 100, 0), 1);
    assert_eq!(count_listed(3, 60, 40), 3);
    assert_eq!(count_listed(1, 40, 60), 0);
    assert_eq!(count_listed(50, 100, 0), 0);
    assert_eq!(count_listed(1, 5, 0), 0);
}
