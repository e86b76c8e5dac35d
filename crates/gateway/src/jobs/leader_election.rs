//! `seawall lead`: lease-based leader election that runs a program on one host of a fleet.

use std::ffi::OsString;
use std::future::poll_fn;
use std::io::{self, Write};
use std::task::Poll;
use std::time::Duration;

use seawall_store::lease::{Lease, LeaseGuard};
use seawall_store::redis::Redis;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::supervised_process::SupervisedProcess;
use super::supervisor::{ExitReason, FORWARDED_SIGNALS};
use crate::config::NonZeroDuration;

/// A tenth of the lease is reserved for killing the command, which needs at least 100 ms.
const MIN_LEASE_DURATION: Duration = Duration::from_secs(1);

/// Interval at which Redis events are printed.
const EVENT_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// `EX_TEMPFAIL`: a service manager should restart the process.
const EXIT_LEASE_LOST: i32 = 75;

/// Exit statuses by shell convention.
const EXIT_NOT_EXECUTABLE: i32 = 126;
const EXIT_NOT_FOUND: i32 = 127;
const EXIT_SIGNAL_BASE: i32 = 128;

/// Parses a lease duration of at least one second, such as `30s`. The error is display text.
pub fn parse_lease_duration(text: &str) -> Result<Duration, String> {
    let NonZeroDuration(lease_duration) = text.parse()?;
    if lease_duration < MIN_LEASE_DURATION {
        return Err(format!(r#"lease={text:?} is below the minimum of "1s""#));
    }
    Ok(lease_duration)
}

/// Acquires the lease `name`, runs `command` while it is held, and returns the exit status.
pub async fn run_as_leader(
    redis: &Redis,
    name: &str,
    lease_duration: Duration,
    command: Vec<OsString>,
) -> io::Result<i32> {
    let mut signals = SignalListener::register()?;
    let lease = Lease::with_redis(redis, &format!("lead:{name}"), lease_duration);
    let election = async {
        print_message(format_args!("waiting to lead {name}"));
        let lease_guard = tokio::select! {
            lease_guard = lease.acquire() => lease_guard,
            signal = signals.recv_shutdown() => return Ok(EXIT_SIGNAL_BASE + signal),
        };
        print_message(format_args!("leading {name} with fence {}", lease_guard.fencing_token()));
        let reason = run_command(command, &lease_guard, &mut signals).await;
        lease_guard.release().await;
        reason.map(report_exit)
    };
    let mut election = std::pin::pin!(election);
    loop {
        match tokio::time::timeout(EVENT_POLL_INTERVAL, &mut election).await {
            Ok(status) => return status,
            Err(_) => {
                for event in redis.drain_events() {
                    print_message(event);
                }
            }
        }
    }
}

async fn run_command(
    command: Vec<OsString>,
    lease_guard: &LeaseGuard,
    signals: &mut SignalListener,
) -> io::Result<ExitReason> {
    let mut child = match SupervisedProcess::spawn(command, lease_guard, |_| {}).await {
        Err(_) if !lease_guard.is_held() => return Ok(ExitReason::LeaseLost),
        result => result?,
    };
    loop {
        tokio::select! {
            reason = child.wait() => return Ok(reason),
            signal = signals.recv() => child.send_signal(signal).await,
        }
    }
}

/// Returns the exit status for `reason`, and prints the reason unless the command itself exited.
fn report_exit(reason: ExitReason) -> i32 {
    let status = match reason {
        ExitReason::Exited(status) => return status,
        ExitReason::Signalled(signal) => return EXIT_SIGNAL_BASE + signal,
        ExitReason::NotStarted { found: true, .. } => EXIT_NOT_EXECUTABLE,
        ExitReason::NotStarted { found: false, .. } => EXIT_NOT_FOUND,
        ExitReason::LeaseLost | ExitReason::SupervisorDied => EXIT_LEASE_LOST,
    };
    print_message(reason);
    status
}

/// Uses one write, so that the message is not interleaved with the command's output.
fn print_message(message: impl std::fmt::Display) {
    _ = io::stderr().write_all(format!("seawall: {message}\n").as_bytes());
}

struct SignalListener {
    /// Each signal number with its stream.
    streams: Vec<(i32, Signal)>,
}

impl SignalListener {
    fn register() -> io::Result<Self> {
        let mut streams = Vec::new();
        for forwarded_signal in FORWARDED_SIGNALS {
            let number = forwarded_signal.as_raw();
            streams.push((number, signal(SignalKind::from_raw(number))?));
        }
        Ok(Self { streams })
    }

    async fn recv(&mut self) -> i32 {
        poll_fn(|cx| {
            for (number, stream) in &mut self.streams {
                if stream.poll_recv(cx).is_ready() {
                    return Poll::Ready(*number);
                }
            }
            Poll::Pending
        })
        .await
    }

    /// Discards the other signals, such as SIGHUP: they are for the command, which has not started.
    async fn recv_shutdown(&mut self) -> i32 {
        let shutdown_signals =
            [SignalKind::interrupt(), SignalKind::quit(), SignalKind::terminate()];
        loop {
            let signal = self.recv().await;
            if shutdown_signals.contains(&SignalKind::from_raw(signal)) {
                return signal;
            }
        }
    }
}
