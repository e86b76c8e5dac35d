//! Faults on the host that runs the drill.
//!
//! Invariant: no fault outlives the drill, however it exits. Threads and unlinked files are
//! released with the process, and an undo command is run by a supervisor that monitors a pipe.

use std::fs::File;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use rustix::fs::{FallocateFlags, fallocate, fstatvfs};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::fault::HostFault;

/// The supervisor runs the undo command on its own this long after the fault's scheduled end.
const SUPERVISOR_GRACE_PERIOD: Duration = Duration::from_secs(2);

/// An active host fault. `Drop` also ends the fault, but does not wait for the undo command.
pub(super) enum HostFaultGuard {
    CpuLoad { _keep_alive: Arc<()> },
    DiskFill { _file: File },
    Supervisor(Child),
}

impl HostFault {
    /// Checks the preconditions of `inject`, without side effects.
    pub(super) fn validate(&self, base_directory: &Path) -> anyhow::Result<()> {
        match self {
            Self::Fill { directory, .. } => {
                create_unlinked_file(&base_directory.join(directory))?;
            }
            Self::Kill { processes, .. } => {
                for name in processes {
                    find_process(name, base_directory)?;
                }
            }
            Self::Cpu(_) | Self::Command { .. } => {}
        }
        Ok(())
    }

    pub(super) fn inject(
        &self,
        base_directory: &Path,
        duration: Duration,
    ) -> anyhow::Result<HostFaultGuard> {
        let spawn_supervisor = |command_line: &str, undo_command: &str| {
            let timeout_seconds = (duration + SUPERVISOR_GRACE_PERIOD).as_secs_f64().to_string();
            let mut supervisor = Command::new("sh");
            supervisor.args(["-c", include_str!("supervisor.sh"), "seawall-drill"]);
            supervisor.args([command_line, undo_command, timeout_seconds.as_str()]);
            // A separate process group does not receive the signals sent to the drill's group.
            supervisor.current_dir(base_directory).process_group(0);
            supervisor.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
            supervisor.spawn().map(HostFaultGuard::Supervisor).context("cannot start sh")
        };
        match self {
            Self::Cpu(core_count) => {
                let keep_alive = Arc::new(());
                for _ in 0..*core_count {
                    let keep_alive = Arc::downgrade(&keep_alive);
                    std::thread::Builder::new().spawn(move || {
                        while keep_alive.strong_count() > 0 {
                            std::hint::spin_loop();
                        }
                    })?;
                }
                Ok(HostFaultGuard::CpuLoad { _keep_alive: keep_alive })
            }
            Self::Fill { directory, size } => {
                let file = create_unlinked_file(&base_directory.join(directory))?;
                let filesystem = fstatvfs(&file)?;
                let available_bytes = filesystem.f_bavail.saturating_mul(filesystem.f_frsize);
                let size_bytes = size.as_u64().min(available_bytes);
                match fallocate(&file, FallocateFlags::empty(), 0, size_bytes.max(1)) {
                    Ok(()) | Err(rustix::io::Errno::NOSPC) => {
                        Ok(HostFaultGuard::DiskFill { _file: file })
                    }
                    Err(error) => bail!(
                        "cannot allocate {size_bytes} bytes in {}: {error}",
                        directory.display()
                    ),
                }
            }
            Self::Kill { processes, undo } => {
                let mut pids = Vec::new();
                for name in processes {
                    pids.push(find_process(name, base_directory)?.to_string());
                }
                spawn_supervisor(&format!("kill -KILL {}", pids.join(" ")), undo)
            }
            Self::Command { command_line, undo } => spawn_supervisor(command_line, undo),
        }
    }
}

impl HostFaultGuard {
    /// Waits for the fault's command, if it has one, and fails unless its exit code is 0.
    pub(super) async fn wait_until_active(&mut self) -> anyhow::Result<()> {
        let Self::Supervisor(Child { stdout: Some(stdout), .. }) = self else { return Ok(()) };
        let exit_code = BufReader::new(stdout).lines().next_line().await?.unwrap_or_default();
        ensure!(exit_code == "0", "its command failed with exit code {exit_code}");
        Ok(())
    }

    pub(super) async fn undo(self) -> anyhow::Result<()> {
        let Self::Supervisor(mut supervisor) = self else { return Ok(()) };
        // `wait` closes the supervisor's stdin first.
        let status = supervisor.wait().await?;
        ensure!(status.success(), "its undo failed ({status}): revert the fault manually");
        Ok(())
    }
}

fn create_unlinked_file(directory: &Path) -> anyhow::Result<File> {
    tempfile::tempfile_in(directory)
        .with_context(|| format!("cannot write to directory {}", directory.display()))
}

/// Returns the PID in the pid file `name`, or that of the only process with exactly this name.
#[cfg(target_os = "linux")]
fn find_process(name: &str, base_directory: &Path) -> anyhow::Result<i32> {
    let pid = if name.contains('/') || name.ends_with(".pid") {
        let text =
            seawall_text::read_file(&base_directory.join(name), seawall_text::MAX_DOCUMENT_BYTES)
                .with_context(|| format!("cannot read the pid file {name}"))?;
        text.trim().parse().ok().with_context(|| format!("{name} contains no process ID"))?
    } else {
        let matches: Vec<_> = procfs::process::all_processes()?
            .filter_map(|process| process.ok()?.stat().ok())
            .filter(|stat| stat.comm == name && stat.state != 'Z')
            .collect();
        match &matches[..] {
            [stat] => stat.pid,
            _ => bail!("{} processes are called {name:?}: specify a pid file", matches.len()),
        }
    };
    // `kill` interprets a PID below 1 as a process group.
    let is_killable = pid > 1 && i32::cast_unsigned(pid) != std::process::id();
    ensure!(is_killable, "{name} is process {pid}, which a drill may not kill");
    let stat = procfs::process::Process::new(pid).and_then(|process| process.stat());
    let is_running = stat.is_ok_and(|stat| stat.state != 'Z');
    ensure!(is_running, "{name} is process {pid}, which is not running");
    Ok(pid)
}

#[cfg(not(target_os = "linux"))]
fn find_process(_name: &str, _base_directory: &Path) -> anyhow::Result<i32> {
    bail!("`kill` requires Linux; use `command` instead")
}
