//! The supervisor: a process between a lease holder and its command.
//!
//! A holder that is killed or suspended cannot stop its command. The supervisor kills the command
//! when the channel closes or the deadline passes. On Linux it is a child subreaper, so a
//! descendant cannot escape by leaving the process group.

use std::ffi::OsString;
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{fmt, fs, io};

use anyhow::Context;
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::time::{ClockId, clock_gettime};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::signal::unix::{SignalKind, signal};

/// The environment variable with the descriptor number of the supervisor's end of the channel.
pub(super) const CHANNEL_FD_VARIABLE: &str = "SEAWALL_KEEPER_FD";

/// The signals that are forwarded to the command.
pub(super) const FORWARDED_SIGNALS: [Signal; 7] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::WINCH,
];

/// Time for killed processes to exit, and for their children to be reparented to the supervisor.
const KILL_RETRY_INTERVAL: Duration = Duration::from_millis(2);

/// Deadlines are absolute times on [`read_monotonic_clock`], so late delivery does not extend them.
#[derive(Serialize, Deserialize)]
pub(super) enum SupervisorCommand {
    Start(Vec<OsString>, Duration),
    Extend(Duration),
    Signal(i32),
    Kill,
}

#[derive(Serialize, Deserialize)]
pub(super) enum SupervisorEvent {
    Started(i32),
    Ended(ExitReason),
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum ExitReason {
    Exited(i32),
    Signalled(i32),
    NotStarted {
        /// Whether the program exists.
        found: bool,
        #[serde(rename = "why")]
        error_text: String,
    },
    LeaseLost,
    #[serde(rename = "KeeperDied")]
    SupervisorDied,
}

impl fmt::Display for ExitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(status) => write!(f, "exit status {status}"),
            Self::Signalled(signal) => write!(f, "ended by signal {signal}"),
            Self::NotStarted { error_text, .. } => write!(f, "cannot run {error_text}"),
            Self::LeaseLost => write!(f, "the lease was lost, so the command was killed"),
            Self::SupervisorDied => {
                write!(f, "the command's supervisor died, so the command was killed")
            }
        }
    }
}

/// Newline-delimited JSON between two processes of the same executable.
pub(super) struct SupervisorChannel(Lines<BufReader<tokio::net::UnixStream>>);

impl SupervisorChannel {
    pub(super) fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self(BufReader::new(tokio::net::UnixStream::from_std(stream)?).lines()))
    }

    /// Ignores write errors: [`Self::receive`] reports a closed peer.
    pub(super) async fn send(&mut self, message: &impl Serialize) {
        let line = serde_json::to_string(message).unwrap_or_default() + "\n";
        _ = self.0.get_mut().write_all(line.as_bytes()).await;
    }

    pub(super) async fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        serde_json::from_str(&self.0.next_line().await.ok()??).ok()
    }
}

/// Reads `CLOCK_MONOTONIC`, which all processes of this host share.
pub(super) fn read_monotonic_clock() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

/// Runs the supervisor. It changes process-wide state, so call it only for `seawall keep`.
pub async fn run_supervisor() -> anyhow::Result<()> {
    let channel_fd = std::env::var(CHANNEL_FD_VARIABLE)
        .ok()
        .and_then(|text| text.parse::<u16>().ok())
        .with_context(|| format!("this command is internal, and requires {CHANNEL_FD_VARIABLE}"))?;
    #[expect(unsafe_code, reason = "an inherited descriptor is known only by its number")]
    // SAFETY: the parent left this descriptor open for the supervisor, and nothing else uses it.
    let stream = unsafe { UnixStream::from_raw_fd(channel_fd.into()) };
    fcntl_setfd(&stream, FdFlags::CLOEXEC)?;
    let mut channel = SupervisorChannel::new(stream)?;
    // A service manager signals every process. The supervisor must outlive the command.
    for kind in FORWARDED_SIGNALS {
        drop(signal(SignalKind::from_raw(kind.as_raw()))?);
    }
    #[cfg(target_os = "linux")]
    process::set_child_subreaper(Some(process::getpid()))?;
    let mut sigchld = signal(SignalKind::child())?;

    let Some(SupervisorCommand::Start(argv, deadline)) = channel.receive().await else {
        return Ok(());
    };
    let reason = match spawn_command(&argv, deadline) {
        Ok(command_pid) => {
            channel.send(&SupervisorEvent::Started(command_pid.as_raw_pid())).await;
            let reason = supervise_command(command_pid, deadline, &mut channel, &mut sigchld).await;
            kill_descendants(command_pid);
            reason
        }
        Err(reason) => reason,
    };
    channel.send(&SupervisorEvent::Ended(reason)).await;
    Ok(())
}

fn spawn_command(argv: &[OsString], deadline: Duration) -> Result<Pid, ExitReason> {
    if read_monotonic_clock() >= deadline {
        return Err(ExitReason::LeaseLost);
    }
    let program = argv.first().cloned().unwrap_or_default();
    let mut command = Command::new(&program);
    command.args(argv.iter().skip(1)).env_remove(CHANNEL_FD_VARIABLE).process_group(0);
    #[cfg(target_os = "linux")]
    #[expect(unsafe_code, reason = "only the child can set its parent-death signal")]
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe {
        command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?))
    };
    command.spawn().map(|child| Pid::from_child(&child)).map_err(|error| ExitReason::NotStarted {
        found: error.kind() != io::ErrorKind::NotFound,
        error_text: format!("{}: {error}", program.display()),
    })
}

async fn supervise_command(
    command_pid: Pid,
    mut deadline: Duration,
    channel: &mut SupervisorChannel,
    sigchld: &mut tokio::signal::unix::Signal,
) -> ExitReason {
    loop {
        tokio::select! {
            () = tokio::time::sleep(deadline.saturating_sub(read_monotonic_clock())) => return ExitReason::LeaseLost,
            _ = sigchld.recv() => if let Some(reason) = reap_children(command_pid) {
                return reason;
            },
            message = channel.receive() => match message {
                Some(SupervisorCommand::Extend(new_deadline)) => deadline = new_deadline,
                Some(SupervisorCommand::Signal(number)) => if let Some(signal) = Signal::from_named_raw(number) {
                    _ = process::kill_process(command_pid, signal);
                },
                Some(SupervisorCommand::Kill | SupervisorCommand::Start(..)) | None => return ExitReason::LeaseLost,
            },
        }
    }
}

/// Reaps exited children, and returns the command's exit reason if it is among them.
fn reap_children(command_pid: Pid) -> Option<ExitReason> {
    let mut exited = std::iter::from_fn(|| process::wait(WaitOptions::NOHANG).ok().flatten());
    let (_, status) = exited.find(|&(pid, _)| pid == command_pid)?;
    status
        .exit_status()
        .map(ExitReason::Exited)
        .or(status.terminating_signal().map(ExitReason::Signalled))
}

/// Kills and reaps until the supervisor has no children, and therefore no descendants.
fn kill_descendants(group: Pid) {
    _ = process::kill_process_group(group, Signal::KILL);
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some(_)) | Err(Errno::INTR) => {}
            Ok(None) => {
                for child in list_children() {
                    _ = process::kill_process(child, Signal::KILL);
                }
                std::thread::sleep(KILL_RETRY_INTERVAL);
            }
            Err(_) => return,
        }
    }
}

/// A child's pid cannot be reused before the supervisor has reaped the child.
fn list_children() -> impl Iterator<Item = Pid> {
    let supervisor_pid = std::process::id().to_string();
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The state and the parent pid follow the name, which may contain any byte.
        let after_name = stat.rsplit(|&byte| byte == b')').next()?;
        let parent_pid = str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?;
        (parent_pid == supervisor_pid).then_some(pid)
    })
}
