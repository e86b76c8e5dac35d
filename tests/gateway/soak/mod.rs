//! Soak test of three gateways with every feature enabled, under injected faults. `SOAK_SECONDS`
//! sets the duration and `SOAK_SEED` the random seed.

mod client;
mod upstream;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::Mutex;

use self::client::{Client, RESOURCES};
use self::upstream::start_upstream;
use crate::acme::{Pebble, allocate_addresses, wait_for_certificate};
use crate::support::redis::Deployment;
use crate::support::{ConfigBuilder, Gateway, GatewayFixture, allocate_address, wait_until};

const CLIENT_COUNT: usize = 4;
const CALLER_COUNT: u8 = 20;
const FLOOD_CLIENT_COUNT: usize = 48;
const CERTIFICATE_LIFETIME_SECONDS: u64 = 12;

#[derive(Default)]
struct SoakState {
    /// The number of times that the upstream executed each write, by request target.
    execution_counts: Mutex<HashMap<String, u32>>,
    deferred_writes: Mutex<Vec<DeferredWrite>>,
    /// By resource for verified responses, and otherwise by outcome.
    response_counts: Mutex<BTreeMap<&'static str, u64>>,
    is_upstream_paused: AtomicBool,
}

/// A write that got a 202.
#[derive(Clone)]
struct DeferredWrite {
    target: String,
    gateway_index: usize,
    status_url: String,
}

#[derive(Clone, Copy)]
enum Fault {
    StopOneUpstream,
    StopAllUpstreams,
    PauseUpstreams,
    PauseRedis,
    KillRedis,
    ReloadGateway,
    UpgradeGateway,
    UpgradeInOverload,
}

const FAULTS: [Fault; 8] = [
    Fault::StopOneUpstream,
    Fault::StopAllUpstreams,
    Fault::PauseUpstreams,
    Fault::PauseRedis,
    Fault::KillRedis,
    Fault::ReloadGateway,
    Fault::UpgradeGateway,
    Fault::UpgradeInOverload,
];

fn read_env_u64(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Floods a small pool from one caller, and upgrades a gateway meanwhile.
fn upgrade_in_overload(state: &SoakState, gateways: &mut [Gateway; 3], rng: &mut Rng) {
    let gateway_addresses = gateways.each_ref().map(|gateway| gateway.address);
    let is_finished = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for _ in 0..FLOOD_CLIENT_COUNT {
            let client = Client { state, gateway_addresses, rng: rng.fork() };
            scope.spawn(|| client.run(&["pool"], 1, &is_finished));
        }
        let _stop_flood = FinishGuard(&is_finished);
        std::thread::sleep(Duration::from_millis(rng.u64(300..1000)));
        gateways[rng.usize(..3)].upgrade_binary();
    });
}

/// Stops the clients on drop, so that a panic ends the test.
struct FinishGuard<'a>(&'a AtomicBool);

impl Drop for FinishGuard<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

fn count_descriptors(gateway: &Gateway) -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", gateway.pid)).unwrap().count()
}

#[test]
fn responses_match_requests_writes_execute_once_and_no_resources_leak() {
    let state = Arc::<SoakState>::default();
    let mut redis = Deployment::start_standalone();
    let addresses = [allocate_address(), allocate_address()];
    let mut rng = Rng::with_seed(read_env_u64("SOAK_SEED", 1));
    let mut upstreams = addresses.map(|address| Some(start_upstream(address, &state)));
    let redis_url = &redis.url;
    let canary_endpoint = addresses[1];
    let global_keys = format!(
        "limits = 'user'\ndrain.delay = '1s'\naccess_log.path = '/dev/null'\ndeny = '192.0.2.0/24'
        https_redirect = false\ntrusted_proxies = '127.0.0.0/8'\nbuffers.memory = '4MiB'\nredis.url = '{redis_url}'
        limit.user = {{ rate = '500/s', key = 'header:x-api-key' }}
        dependency.store.nodes = '{redis_url}'
        job.warm = {{ every = '1s', warm = '/cached/1' }}
        upstream.next.endpoints = '{canary_endpoint}'
        [[route]]\npath = '/pool'\nupstream = 'app'
        [[route]]\npath = '/text'\nupstream = 'app'\ncompression = true
        cache = {{ ttl = '200ms', key = 'header:x-api-key' }}
        [[route]]\npath = '/orders'\nupstream = 'app'\ndedupe = {{}}\nfallback = 'defer'
        [[route]]\npath = '/cached'\nupstream = 'app'\nfallback = 'stale'
        cache = {{ ttl = '200ms', key = 'header:x-api-key' }}"
    );
    let upstream_keys = "timeout = '500ms'\nhealth = { every = '200ms' }\nbreaker.max_open = '1s'";
    let route_keys = "compression = true\nobjective.availability = '99%'\nconcurrency = 3\ncanary = { upstream = 'next', steps = ['25%'] }";
    let config = ConfigBuilder::with_endpoints(&[&addresses[0], &addresses[1]])
        .global(&global_keys)
        .upstream(upstream_keys)
        .route(route_keys)
        .build();
    // The certificate authority reaches only the first gateway.
    let listen_addresses = [(); 3].map(|()| allocate_addresses());
    let (public_plain_address, public_tls_address) = listen_addresses[0];
    let pebble =
        Pebble::start(public_plain_address, public_tls_address, CERTIFICATE_LIFETIME_SECONDS);
    let configs = listen_addresses.map(|(plain, tls)| pebble.format_keys(plain, tls) + &config);
    let mut gateways = [0, 1, 2].map(|index| {
        let mut fixture = GatewayFixture::new();
        fixture.address = listen_addresses[index].0;
        fixture.start(&configs[index])
    });
    let first_certificates = listen_addresses.map(|(_, tls)| wait_for_certificate(tls));
    let baselines = gateways
        .each_ref()
        .map(|gateway| (count_descriptors(gateway), gateway.read_resident_bytes()));

    let is_finished = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let gateway_addresses = gateways.each_ref().map(|gateway| gateway.address);
        for _ in 0..CLIENT_COUNT {
            let client = Client { state: &state, gateway_addresses, rng: rng.fork() };
            scope.spawn(|| client.run(&RESOURCES, CALLER_COUNT, &is_finished));
        }
        let _stop_clients = FinishGuard(&is_finished);
        let deadline = Instant::now() + Duration::from_secs(read_env_u64("SOAK_SECONDS", 10));
        // Each round injects every fault once. The seed determines the order and the durations.
        while Instant::now() < deadline {
            let mut faults = FAULTS;
            rng.shuffle(&mut faults);
            for fault in faults {
                match fault {
                    Fault::StopOneUpstream => upstreams[rng.usize(..2)] = None,
                    Fault::StopAllUpstreams => upstreams = [None, None],
                    Fault::PauseUpstreams => state.is_upstream_paused.store(true, SeqCst),
                    Fault::PauseRedis => redis.servers[0].suspend(),
                    Fault::KillRedis => redis.servers[0].kill(),
                    Fault::ReloadGateway => {
                        let index = rng.usize(..3);
                        gateways[index].reload_config(&configs[index]);
                    }
                    Fault::UpgradeGateway => gateways[rng.usize(..3)].upgrade_binary(),
                    Fault::UpgradeInOverload => {
                        upgrade_in_overload(&state, &mut gateways, &mut rng)
                    }
                }
                std::thread::sleep(Duration::from_millis(rng.u64(100..700)));
                match fault {
                    Fault::PauseRedis => redis.servers[0].resume(),
                    Fault::KillRedis => redis.servers[0].restart(),
                    _ => state.is_upstream_paused.store(false, SeqCst),
                }
                for (slot, address) in upstreams.iter_mut().zip(addresses) {
                    slot.get_or_insert_with(|| start_upstream(address, &state));
                }
                std::thread::sleep(Duration::from_millis(rng.u64(..300)));
            }
        }
    });

    for gateway in &gateways {
        gateway.wait_for_metric("deferred_writes", "waiting", 0.0);
    }
    for gauge in ["in_flight", "queued", "endpoint_in_flight", "connections"] {
        for gateway in &gateways {
            gateway.wait_for_metric(gauge, "", 0.0);
        }
    }
    let execution_counts = state.execution_counts.lock().clone();
    let deferred_writes = state.deferred_writes.lock().clone();
    let response_counts = state.response_counts.lock().clone();
    for category in RESOURCES.iter().chain(&["compressed", "deferred"]) {
        assert!(response_counts.contains_key(category), "no {category} in {response_counts:?}");
    }
    assert_eq!(
        execution_counts.iter().filter(|(_, count)| **count > 1).collect::<HashSet<_>>(),
        HashSet::new()
    );
    for DeferredWrite { target, gateway_index, status_url } in &deferred_writes {
        if !execution_counts.contains_key(target) {
            let status = gateways[*gateway_index].get(status_url).get_body_text();
            assert!(status.contains("in_doubt"), "the write to {target} was lost");
        }
    }
    // Only idle pooled connections remain, and they are released when their endpoints close them.
    drop(upstreams);
    for (gateway, (baseline_descriptors, baseline_bytes)) in gateways.iter().zip(baselines) {
        wait_until("the gateway closes its descriptors", || {
            count_descriptors(gateway) <= baseline_descriptors + 16
        });
        wait_until("the gateway releases its memory", || {
            gateway.read_resident_bytes() < baseline_bytes + (32 << 20)
        });
        println!(
            "descriptors {baseline_descriptors} to {}, bytes {baseline_bytes} to {}",
            count_descriptors(gateway),
            gateway.read_resident_bytes()
        );
    }
    // A fault during a validation starts a backoff of minutes, which a new process does not keep.
    gateways.iter_mut().for_each(Gateway::upgrade_binary);
    for ((_, tls_address), first_certificate) in listen_addresses.iter().zip(first_certificates) {
        wait_until("the certificate is renewed", || {
            wait_for_certificate(*tls_address) != first_certificate
        });
    }
    println!(
        "responses {response_counts:?}, {} writes run, {} certificates issued",
        execution_counts.len(),
        pebble.count_certificates()
    );
}
