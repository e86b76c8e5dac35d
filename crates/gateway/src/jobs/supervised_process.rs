//! The lease holder's handle to a command that may run only while the lease is held.

use std::ffi::OsString;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, kill_process_group};
use seawall_store::lease::LeaseGuard;
use tokio::process::Command;
use tokio::time::Instant;

use super::supervisor::{
    CHANNEL_FD_VARIABLE, ExitReason, SupervisorChannel, SupervisorCommand, SupervisorEvent,
    read_monotonic_clock,
};
use crate::util::blocking::{FILE_TIMEOUT, run_blocking};

/// The arguments that make this executable call [`super::run_supervisor`].
#[cfg(not(test))]
const SUPERVISOR_ARGUMENTS: &[&str] = &["keep"];
#[cfg(test)]
const SUPERVISOR_ARGUMENTS: &[&str] =
    &["--exact", "jobs::tests::supervisor_entry_point", "--ignored"];

/// Dropping it kills the command and all its descendants.
pub(super) struct SupervisedProcess<'a> {
    lease_guard: &'a LeaseGuard,
    /// The last deadline sent to the supervisor. `None` after a kill command.
    deadline: Option<Instant>,
    supervisor: tokio::process::Child,
    channel: SupervisorChannel,
    process_group: Option<Pid>,
}

impl<'a> SupervisedProcess<'a> {
    /// The command inherits the directory, environment and descriptors that `configure` sets.
    pub(super) async fn spawn(
        argv: Vec<OsString>,
        lease_guard: &'a LeaseGuard,
        configure: impl FnOnce(&mut Command),
    ) -> io::Result<Self> {
        let deadline = lease_guard.get_deadline().map_err(io::Error::other)?;
        let (holder_socket, supervisor_socket) = UnixStream::pair()?;
        let mut command = Command::new(match cfg!(target_os = "linux") {
            // The running release, even if an upgrade has replaced the file.
            true => "/proc/self/exe".into(),
            false => std::env::current_exe()?,
        });
        // In its own process group, the supervisor survives signals sent to the holder's group.
        command.args(SUPERVISOR_ARGUMENTS).process_group(0);
        command.env(CHANNEL_FD_VARIABLE, supervisor_socket.as_raw_fd().to_string());
        command.env("SEAWALL_FENCE", lease_guard.fencing_token().to_string());
        configure(&mut command);
        #[expect(unsafe_code, reason = "only the supervisor may inherit its end of the channel")]
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe {
            command.pre_exec(move || Ok(fcntl_setfd(&supervisor_socket, FdFlags::empty())?))
        };
        // Spawning waits for the change to the working directory, which may be on a hung mount. A
        // supervisor that starts after the timeout finds its channel closed, and exits.
        let supervisor =
            run_blocking("starting the command", FILE_TIMEOUT, move || Ok(command.spawn()));
        let supervisor = supervisor.await.map_err(io::Error::other)??;
        let mut channel = SupervisorChannel::new(holder_socket)?;
        channel.send(&SupervisorCommand::Start(argv, to_host_monotonic(deadline))).await;
        Ok(Self { lease_guard, deadline: Some(deadline), supervisor, channel, process_group: None })
    }

    pub(super) async fn send_signal(&mut self, signal: i32) {
        self.channel.send(&SupervisorCommand::Signal(signal)).await;
    }

    /// Forwards lease renewals until the command and its descendants have exited. Cancel-safe.
    pub(super) async fn wait(&mut self) -> ExitReason {
        loop {
            let next_renewal =
                async { Some(self.lease_guard.wait_for_renewal(self.deadline?).await) };
            tokio::select! {
                event = self.channel.receive() => match event {
                    Some(SupervisorEvent::Started(pid)) => self.process_group = Pid::from_raw(pid),
                    Some(SupervisorEvent::Ended(reason)) => return reason,
                    None => return self.handle_supervisor_exit().await,
                },
                Some(renewal) = next_renewal => {
                    let command = match &renewal {
                        Ok(deadline) => SupervisorCommand::Extend(to_host_monotonic(*deadline)),
                        Err(_) => SupervisorCommand::Kill,
                    };
                    self.channel.send(&command).await;
                    self.deadline = renewal.ok();
                }
            }
        }
    }

    pub(super) async fn kill(mut self) {
        self.channel.send(&SupervisorCommand::Kill).await;
        self.wait().await;
    }

    async fn handle_supervisor_exit(&mut self) -> ExitReason {
        if let Some(process_group) = self.process_group.take() {
            _ = kill_process_group(process_group, Signal::KILL);
        }
        _ = self.supervisor.wait().await;
        ExitReason::SupervisorDied
    }
}

/// Reads the host clock first, so a pause between the two reads makes the deadline earlier.
fn to_host_monotonic(deadline: Instant) -> std::time::Duration {
    read_monotonic_clock() + deadline.saturating_duration_since(Instant::now())
}
