//! The scenarios: eight fixed storms, and families that are drawn at random.

use fastrand::Rng;

use crate::scenario::{Behavior, Flow, Overflow, Phase, Scenario, Senders, SessionPlan};

/// Keeps one run to some tens of milliseconds.
const MAX_RATE: f64 = 6000.0;
const MAX_SERVICE_TIME: f64 = 1.0;

/// 8 workers at 20 ms, and a deadline of 500 ms. The first three need no shedding.
pub(crate) fn build_storms() -> [(&'static str, Scenario); 8] {
    let baseline = Phase::new(4.0, 280.0, 8, 0.02);
    let after = baseline.with_duration(2.0);
    let surge = Phase::new(10.0, 4200.0, 8, 0.02);
    let between = |phase: Phase| vec![baseline.clone(), phase, after.clone()];
    [
        (
            "calm",
            vec![baseline.clone(), baseline.with_duration(12.0).with_flow(|flow| flow.sigma = 0.7)],
        ),
        ("far", vec![baseline.clone(), Phase::new(12.0, 280.0, 200, 0.15)]),
        ("roomy", vec![Phase::new(4.0, 280.0, 200, 0.02), Phase::new(12.0, 4200.0, 200, 0.02)]),
        ("surge", between(surge.clone())),
        ("thrash", between(surge.with_pool(|pool| pool.thrash = 0.1))),
        ("brownout", between(Phase::new(10.0, 280.0, 8, 0.08))),
        ("scale-in", between(Phase::new(10.0, 280.0, 2, 0.02))),
        (
            "scale-out",
            vec![
                baseline.clone(),
                Phase::new(3.0, 3000.0, 8, 0.02),
                Phase::new(9.0, 3000.0, 48, 0.02),
            ],
        ),
    ]
    .map(|(name, phases)| (name, Scenario::new(0.5, phases)))
}

/// Turns an upstream at its baseline load into the phases of a scenario.
pub(crate) type Family = fn(Phase, &mut Rng) -> Vec<Phase>;

pub(crate) const OVERLOADS: [(&str, Family); 19] = [
    ("surge", build_surge),
    ("thrash", |baseline, rng| {
        let thrash = draw(rng, 0.03, 0.12);
        let surge = draw_surge(&baseline, rng).with_pool(|pool| pool.thrash = thrash);
        vec![baseline.clone(), surge, baseline]
    }),
    ("brownout", |baseline, rng| {
        let slow = extend(&baseline).with_flow(|flow| flow.service_time *= draw(rng, 2.5, 5.0));
        vec![baseline, slow]
    }),
    ("scale-in", |baseline, _| {
        let small =
            extend(&baseline).with_pool(|pool| pool.worker_count = pool.worker_count.div_ceil(4));
        vec![baseline.clone(), small, baseline]
    }),
    ("scale-out", |baseline, rng| {
        let surge = draw_surge(&baseline, rng);
        let large = surge.with_pool(|pool| pool.worker_count *= 4);
        vec![baseline.clone(), surge.with_duration(baseline.duration), large]
    }),
    ("slows in surge", |baseline, rng| {
        let surge = draw_surge(&baseline, rng);
        let slow = surge.with_flow(|flow| {
            flow.service_time *= 3.0;
            flow.rate = flow.rate.min(4.0 * baseline.get_capacity());
        });
        vec![baseline.clone(), surge.with_duration(baseline.duration), slow]
    }),
    ("cold start", |baseline, rng| {
        let surge = draw_surge(&baseline, rng);
        vec![surge.with_duration(baseline.duration), surge]
    }),
    ("creep", |baseline, _| {
        (0..12).map(|step| baseline.with_load(0.7 + 0.1 * f64::from(step))).collect()
    }),
    ("heavy tail", |baseline, rng| {
        build_surge(baseline.with_flow(|flow| flow.sigma = draw(rng, 0.8, 1.3)), rng)
    }),
    ("mixed", |baseline, rng| build_surge(draw_mixed(&baseline, rng), rng)),
    ("mix shifts", |baseline, rng| {
        let baseline = draw_mixed(&baseline, rng);
        vec![baseline.clone(), extend(&baseline).with_flow(|flow| flow.slow_ratio = 0.7), baseline]
    }),
    ("slow upstream", |_, rng| {
        let service_time = draw(rng, 1.0, 5.0);
        let worker_count = draw(rng, 30.0, 200.0) as usize;
        let baseline =
            Phase::new(draw(rng, 3.0, 8.0) * service_time, 0.0, worker_count, service_time)
                .with_load(0.6)
                .with_flow(|flow| flow.deadline = Some(draw(rng, 3.0, 6.0) * service_time));
        let surge = baseline.with_duration(12.0 * service_time).with_load(draw(rng, 2.0, 8.0));
        vec![baseline, surge]
    }),
    ("early head", |baseline, rng| {
        build_surge(baseline.with_flow(|flow| flow.behavior = Behavior::EarlyHead), rng)
    }),
    ("token stream", |_, rng| {
        build_surge(draw_streams(rng).with_pool(|pool| pool.overflow = Overflow::Share), rng)
    }),
    ("queued stream", |_, rng| build_surge(draw_streams(rng), rng)),
    ("self-shedding", |baseline, rng| {
        let baseline = baseline.with_pool(|pool| pool.overflow = Overflow::Reject);
        vec![baseline.clone(), draw_surge(&baseline, rng)]
    }),
    ("two pools", |baseline, rng| {
        let other = draw_baseline(rng);
        let combine = |phase: Phase, other: Phase| {
            phase.with_extra_pool(
                other.pools[0].worker_count,
                Flow { deadline: Some(20.0 * other.flows[0].service_time), ..other.flows[0] },
            )
        };
        let baseline = baseline.with_duration(baseline.duration.max(other.duration));
        let surge = combine(draw_surge(&baseline, rng), draw_surge(&other, rng));
        vec![combine(baseline, other), surge]
    }),
    ("shared pool", |_, rng| {
        let slowdown = draw(rng, 20.0, 100.0);
        build_shared_pool(rng, |flow| flow.service_time *= slowdown)
    }),
    ("locked table", |_, rng| build_shared_pool(rng, |flow| flow.behavior = Behavior::Block)),
];

pub(crate) const HEALTHY: [(&str, Family); 17] = [
    ("steady", |baseline, _| vec![baseline.clone(), extend(&baseline)]),
    ("heavy tail", |baseline, rng| {
        vec![baseline.clone(), extend(&baseline).with_flow(|flow| flow.sigma = draw(rng, 0.8, 1.3))]
    }),
    ("mixed", |baseline, rng| {
        let baseline = draw_mixed(&baseline, rng);
        vec![baseline.clone(), extend(&baseline)]
    }),
    ("mix shifts", |baseline, rng| {
        let baseline = add_workers(&draw_mixed(&baseline, rng));
        vec![baseline.clone(), extend(&baseline).with_flow(|flow| flow.slow_ratio = 0.7)]
    }),
    ("slower", |baseline, rng| {
        let factor = draw(rng, 2.0, 8.0);
        let slow = add_workers(&extend(&baseline)).with_flow(|flow| flow.service_time *= factor);
        vec![baseline, slow]
    }),
    ("drift", |baseline, _| {
        let drift =
            |step| add_workers(&baseline).with_flow(|flow| flow.service_time *= 1.2f64.powi(step));
        (0..12).map(drift).collect()
    }),
    ("busier", |baseline, rng| {
        let rate =
            draw_surge(&baseline, rng).flows[0].rate.min(1000.0 / baseline.flows[0].service_time);
        vec![
            add_workers(&baseline),
            add_workers(&extend(&baseline)).with_flow(|flow| flow.rate = rate),
        ]
    }),
    ("pauses", |_, rng| {
        let pause = draw(rng, 0.1, 1.0);
        let baseline = Phase::new(3.0, 0.0, draw(rng, 4.0, 64.0) as usize, draw(rng, 0.01, 0.06))
            .with_load(0.5)
            .with_flow(|flow| flow.deadline = Some(pause + 0.4))
            .with_pool(|pool| (pool.pause, pool.pause_period) = (pause, draw(rng, 4.0, 6.0)));
        vec![baseline.clone(), baseline.with_duration(18.0)]
    }),
    ("batching", |_, rng| {
        let max_wait = draw(rng, 0.05, 0.5);
        let behavior = Behavior::Batch { size: draw(rng, 8.0, 64.0) as usize, max_wait };
        let flow = Flow { behavior, deadline: Some(max_wait + 0.35), ..Flow::new(5.0, 0.05) };
        build_step(flow, |flow| flow.rate = draw(rng, 50.0, 400.0))
    }),
    ("cache flush", |_, rng| {
        let slow_factor = draw(rng, 30.0, 200.0);
        let flow = Flow {
            sigma: 0.1,
            slow_ratio: 0.02,
            slow_factor,
            deadline: Some(0.004 * slow_factor + 0.3),
            ..Flow::new(draw(rng, 30.0, 300.0), 0.003)
        };
        build_step(flow, |flow| flow.slow_ratio = draw(rng, 0.3, 0.8))
    }),
    ("bursts", |_, rng| {
        let service_time = draw(rng, 0.02, 1.0);
        let deadline = Some(1.3 * service_time + 0.4);
        let flow = Flow { sigma: 0.1, deadline, ..Flow::new(draw(rng, 1.0, 20.0), service_time) };
        build_bursts(vec![flow], draw(rng, 30.0, 300.0) as u32)
    }),
    ("reentrant", |_, rng| {
        let behavior = Behavior::Reentrant { call_count: rng.usize(1..=5) };
        let call = Flow { deadline: Some(10.0), ..Flow::new(0.0, draw(rng, 0.005, 0.05)) };
        let page =
            Flow { behavior, deadline: Some(0.6), ..Flow::new(10.0, draw(rng, 0.005, 0.05)) };
        build_bursts(vec![page, call], draw(rng, 10.0, 100.0) as u32)
    }),
    ("streams", |_, rng| {
        let baseline = add_workers(&draw_streams(rng));
        let longer = extend(&baseline).with_flow(|flow| {
            let factor = draw(rng, 1.0, 4.0);
            flow.service_time *= factor;
            if let Behavior::Stream { mean_chunk_count } = &mut flow.behavior {
                *mean_chunk_count *= factor;
            }
            flow.deadline = flow.deadline.map(|deadline| deadline * factor);
        });
        vec![baseline, longer]
    }),
    ("flaky", |baseline, rng| {
        let behavior = Behavior::Flaky(draw(rng, 0.02, 0.5));
        let flaky = extend(&baseline).with_flow(|flow| flow.behavior = behavior);
        vec![
            baseline.clone(),
            flaky.with_duration(flaky.duration.max(3000.0 / baseline.flows[0].rate)),
        ]
    }),
    ("page loads", |_, rng| {
        let steps = [&[1, 12][..], &[1, 6, 6, 6, 6, 6], &[1, 30]][rng.usize(..3)];
        let plan = SessionPlan { steps, think_time: 0.1, has_asset_class: rng.bool() };
        let request_count = f64::from(steps.iter().sum::<u32>());
        let phase = Phase::new(4.0, 0.0, draw(rng, 8.0, 64.0) as usize, draw(rng, 0.01, 0.04))
            .with_load(draw(rng, 0.3, 0.7) / request_count)
            .with_flow(|flow| (flow.session_plan, flow.deadline) = (Some(plan), Some(1.0)));
        vec![phase.with_duration(0.0), phase.with_duration(16.0)]
    }),
    ("rate step", |_, rng| {
        let service_time = draw(rng, 0.05, 1.0);
        let deadline = Some(2.0 * service_time + 0.4);
        let flow = Flow { sigma: 0.1, deadline, ..Flow::new(draw(rng, 5.0, 40.0), service_time) };
        build_step(flow, |flow| flow.rate *= draw(rng, 3.0, 20.0))
    }),
    ("closed loop", |baseline, rng| {
        let client_count = (baseline.pools[0].worker_count as f64 * draw(rng, 0.5, 4.0)) as u32;
        let phase = baseline.with_flow(|flow| flow.rate = 0.0);
        vec![phase.with_flow(|flow| flow.client_count = client_count.max(1)), extend(&phase)]
    }),
];

/// An overload that began before the gateways started, and has queued 30 to 60 service times.
pub(crate) fn build_collapse(_: Phase, rng: &mut Rng) -> Vec<Phase> {
    let service_time = draw(rng, 0.01, 0.3);
    let baseline = Phase::new(4.0, 0.0, draw(rng, 4.0, 64.0) as usize, service_time)
        .with_flow(|flow| flow.deadline = Some(draw(rng, 10.0, 25.0) * service_time));
    let backlog = draw(rng, 30.0, 60.0) * service_time;
    let overload =
        baseline.with_load(draw(rng, 1.2, 3.0)).with_pool(|pool| pool.initial_backlog = backlog);
    vec![overload.with_duration(baseline.duration + 8.0 * backlog), extend(&overload)]
}

/// Traffic that runs beside a scenario, and shares no resource with it. It takes the phase and
/// whether that is after the warm-up.
type Neighbor = fn(&Phase, bool, &mut Rng) -> Phase;

const NEIGHBORS: [Neighbor; 6] = [
    // Long polls.
    |phase, is_after_warmup, rng| {
        let duration = draw(rng, 2.0, 30.0);
        let rate = draw(rng, 5.0, 100.0) * f64::from(is_after_warmup | rng.bool());
        let deadline = Some(duration + 1.0);
        phase.with_extra_flow(Flow { sigma: 0.0, deadline, ..Flow::new(rate, duration) })
    },
    // A path that hangs.
    |phase, is_after_warmup, rng| {
        let behavior = if is_after_warmup { Behavior::Blackhole } else { Behavior::Respond };
        let flow = Flow { behavior, deadline: Some(5.0), ..Flow::new(draw(rng, 2.0, 50.0), 0.02) };
        phase.with_extra_flow(Flow { is_unscored: true, ..flow })
    },
    // A path that fails.
    |phase, _, rng| {
        let flow = Flow { behavior: Behavior::Fail, ..Flow::new(draw(rng, 10.0, 200.0), 0.005) };
        phase.with_extra_flow(Flow { is_unscored: true, ..flow })
    },
    // A path whose own pool slows down.
    |phase, is_after_warmup, rng| {
        let service_time = 0.02 * if is_after_warmup { 50.0 } else { 1.0 };
        let flow = Flow { deadline: Some(3.0), ..Flow::new(draw(rng, 10.0, 50.0), service_time) };
        phase.with_extra_pool(4, Flow { is_unscored: true, ..flow })
    },
    // A caller whose deadline is below the latency.
    |phase, _, rng| {
        let flow = Flow { deadline: Some(0.05), ..Flow::new(draw(rng, 20.0, 200.0), 0.3) };
        phase.with_extra_flow(Flow { is_unscored: true, ..flow })
    },
    // A fast path that needs no worker.
    |phase, _, rng| {
        let flow = Flow::new(draw(rng, 2.0, 200.0), draw(rng, 0.001, 0.02));
        phase.with_extra_flow(Flow { deadline: Some(0.35), ..flow })
    },
];

/// A scenario of `family`. Half of them have one or two neighbors.
pub(crate) fn draw_scenario(family: Family, seed: u64) -> Scenario {
    let rng = &mut Rng::with_seed(seed);
    let baseline = draw_baseline(rng);
    let service_time = baseline.flows[0].service_time;
    let mut phases = family(baseline, rng);
    let get_slowest =
        |phase: &Phase| phase.flows[0].service_time * phase.flows[0].slow_factor.max(1.0);
    let slowest = phases.iter().map(get_slowest).fold(0.0, f64::max);
    let deadline = (draw(rng, 15.0, 30.0) * service_time).max(6.0 * slowest);
    for _ in 0..[0, 0, 1, 2][rng.usize(..4)] {
        let add_neighbor = NEIGHBORS[rng.usize(..NEIGHBORS.len())];
        let neighbor_seed = rng.u64(..);
        for (index, phase) in phases.iter_mut().enumerate() {
            *phase = add_neighbor(phase, index > 0, &mut Rng::with_seed(neighbor_seed));
        }
    }
    let mut scenario = Scenario {
        has_disconnects: rng.f64() < 0.75,
        gateway_count: [1, 1, 1, 3][rng.usize(..4)],
        has_slow_class: rng.f64() < 0.75,
        class_count: [1, 1, 4, 20][rng.usize(..4)],
        ..Scenario::new(deadline, phases)
    };
    let senders =
        [Senders::Anonymous, Senders::Crowd(100), Senders::Crowd(1000), Senders::Crowd(u64::MAX)]
            [rng.usize(..4)];
    for flow in scenario.phases.iter_mut().flat_map(|phase| &mut phase.flows) {
        flow.senders = senders;
    }
    scenario
}

/// 2 to 1,000 workers that take 2 ms to 1 s, at 40% to 75% load.
fn draw_baseline(rng: &mut Rng) -> Phase {
    loop {
        let worker_count = draw(rng, 2.0, 1000.0).round() as usize;
        let service_time = draw(rng, 0.002, MAX_SERVICE_TIME);
        let duration = draw(rng, 3.0, 5.0).max(8.0 * service_time);
        let phase = Phase::new(duration, 0.0, worker_count, service_time);
        if (30.0..MAX_RATE / 3.0).contains(&phase.get_capacity()) {
            let sigma = draw(rng, 0.1, 0.6);
            return phase.with_load(draw(rng, 0.4, 0.75)).with_flow(|flow| flow.sigma = sigma);
        }
    }
}

/// Streams of 0.3 to 3 s on average. At the highest sigma, their lengths differ a hundredfold.
fn draw_streams(rng: &mut Rng) -> Phase {
    let service_time = draw(rng, 0.3, 3.0);
    let duration = 4.0 + 6.0 * service_time;
    let phase = Phase::new(duration, 0.0, draw(rng, 16.0, 128.0) as usize, service_time);
    phase.with_load(draw(rng, 0.4, 0.75)).with_flow(|flow| {
        flow.behavior = Behavior::Stream { mean_chunk_count: draw(rng, 10.0, 40.0) };
        flow.sigma = draw(rng, 0.05, 1.0);
        flow.deadline = Some(4.0 * service_time * (2.0 * flow.sigma).exp());
    })
}

/// Log-uniform.
pub(crate) fn draw(rng: &mut Rng, min: f64, max: f64) -> f64 {
    min * (max / min).powf(rng.f64())
}

fn draw_surge(baseline: &Phase, rng: &mut Rng) -> Phase {
    let rate = (baseline.get_capacity() * draw(rng, 1.5, 11.0)).min(MAX_RATE);
    extend(baseline).with_flow(|flow| flow.rate = rate)
}

/// Splits the work into fast and slow requests, with the same mean if the slow ones allow.
fn draw_mixed(baseline: &Phase, rng: &mut Rng) -> Phase {
    baseline.with_flow(|flow| {
        let mean = flow.service_time;
        flow.slow_ratio = draw(rng, 0.05, 0.3);
        flow.slow_factor = draw(rng, 5.0, 40.0);
        flow.service_time =
            (mean * mean / flow.get_mean_service_time()).min(MAX_SERVICE_TIME / flow.slow_factor);
    })
}

fn extend(phase: &Phase) -> Phase {
    phase.with_duration(2.5 * phase.duration)
}

fn add_workers(phase: &Phase) -> Phase {
    phase.with_pool(|pool| pool.worker_count *= 20)
}

fn build_surge(baseline: Phase, rng: &mut Rng) -> Vec<Phase> {
    vec![baseline.clone(), draw_surge(&baseline, rng), baseline]
}

/// A flow that needs no worker, and changes after the warm-up.
fn build_step(flow: Flow, update: impl FnOnce(&mut Flow)) -> Vec<Phase> {
    let before = Phase { duration: 6.0, pools: Vec::new(), flows: vec![flow] };
    vec![before.clone(), before.with_duration(14.0).with_flow(update)]
}

/// Flows that need no worker. The first has a burst every 6 s.
fn build_bursts(flows: Vec<Flow>, burst_size: u32) -> Vec<Phase> {
    let quiet = Phase { duration: 6.0, pools: Vec::new(), flows };
    let burst = quiet.with_flow(|flow| flow.burst_size = burst_size);
    vec![quiet, burst.clone(), burst.clone(), burst]
}

/// Two flows share a pool. After the warm-up, `update` makes the unscored one need every worker.
fn build_shared_pool(rng: &mut Rng, update: impl FnOnce(&mut Flow)) -> Vec<Phase> {
    let worker_count = draw(rng, 16.0, 64.0) as usize;
    let baseline = Phase::new(4.0, 0.0, worker_count, draw(rng, 0.01, 0.04))
        .with_load(draw(rng, 0.05, 0.2))
        .with_flow(|flow| flow.deadline = Some(1.0));
    let rate = draw(rng, 0.5, 2.0) * worker_count as f64;
    let mut other = Flow { rate, deadline: Some(5.0), is_unscored: true, ..baseline.flows[0] };
    let before = baseline.with_extra_flow(other);
    update(&mut other);
    vec![before, baseline.with_duration(18.0).with_extra_flow(other)]
}
