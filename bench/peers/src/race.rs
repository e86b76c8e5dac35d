//! Times several implementations in interleaved rounds, so that noise affects them equally.

use std::sync::Barrier;
use std::time::{Duration, Instant};

const ROUND_COUNT: usize = 7;
const ROUND_DURATION: Duration = Duration::from_millis(50);
const BATCH_SIZE: usize = 1000;

/// Takes a thread count, and returns the nanoseconds per call on each thread.
pub type Runner<'a> = Box<dyn Fn(usize) -> f64 + 'a>;

/// `build_call` creates each thread's call function. That function takes the call index, and
/// returns whether the result was the expected one.
pub fn build_runner<'a, C: AsyncFnMut(usize) -> bool>(
    build_call: impl Fn() -> C + Sync + 'a,
) -> Runner<'a> {
    Box::new(move |thread_count| {
        let start_barrier = Barrier::new(thread_count);
        let measure_thread = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
            let mut call = build_call();
            start_barrier.wait();
            runtime.expect("a runtime").block_on(async {
                let started_at = Instant::now();
                let mut call_count = 0;
                while started_at.elapsed() < ROUND_DURATION {
                    for call_index in call_count..call_count + BATCH_SIZE {
                        assert!(
                            call(std::hint::black_box(call_index)).await,
                            "unexpected call result"
                        );
                    }
                    call_count += BATCH_SIZE;
                }
                call_count as f64 / started_at.elapsed().as_nanos() as f64
            })
        };
        std::thread::scope(|scope| {
            let workers: Vec<_> = (0..thread_count).map(|_| scope.spawn(measure_thread)).collect();
            let rates = workers.into_iter().map(|worker| worker.join().expect("a result"));
            thread_count as f64 / rates.sum::<f64>()
        })
    })
}

pub fn print_header() {
    println!(
        "Nanoseconds a call, the median of {ROUND_COUNT} rounds. A ratio above 1 means Seawall is faster.\n"
    );
    println!("{:<24}{:>8}{:>9}  {:<18}{:>8}{:>7}", "", "threads", "seawall", "peer", "", "ratio");
}

pub fn compare_runners(label: &str, seawall: Runner<'_>, peers: &[(&str, Runner<'_>)]) {
    let core_count = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 8);
    let runners: Vec<_> =
        [&seawall].into_iter().chain(peers.iter().map(|(_, peer)| peer)).collect();
    for thread_count in [1, core_count] {
        let rounds: [Vec<_>; ROUND_COUNT] =
            std::array::from_fn(|_| runners.iter().map(|measure| measure(thread_count)).collect());
        let compute_median = |index: usize| {
            let mut times = rounds.each_ref().map(|round| round[index]);
            times.sort_by(f64::total_cmp);
            times[ROUND_COUNT / 2]
        };
        for (index, (peer, _)) in peers.iter().enumerate() {
            let seawall_nanos = compute_median(0);
            let peer_nanos = compute_median(index + 1);
            println!(
                "{label:<24}{thread_count:>8}{seawall_nanos:>9.1}  {peer:<18}{peer_nanos:>8.1}{:>7.2}",
                peer_nanos / seawall_nanos
            );
        }
    }
}
