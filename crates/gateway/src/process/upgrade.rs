//! Binary upgrade: passes the listening sockets and the state directory's lock to a new process.
//!
//! The old process executes its own path again, with a Unix socket as standard input. Over that
//! socket it sends a JSON array of names, with one descriptor for each (`SCM_RIGHTS`). The new
//! process responds with one byte once it accepts connections. The listeners stay open throughout,
//! so no connection is refused, and the old process is unaffected if the new one fails.

use std::collections::HashMap;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tokio::io::AsyncReadExt;

use crate::util::blocking::{FILE_TIMEOUT, run_blocking};

/// Holds the old process's id, so that a program which merely inherits the variable ignores it.
const PARENT_PID_VARIABLE: &str = "SEAWALL_UPGRADE_FROM";

/// Linux's limit for one message, `SCM_MAX_FD`.
const MAX_DESCRIPTORS: usize = 253;
const MAX_NAMES_BYTES: usize = 64 * 1024;
const START_TIMEOUT: Duration = Duration::from_secs(30);

/// Open descriptors, by name. `Drop` closes those that were not taken.
#[derive(Default)]
pub(super) struct InheritedFds {
    descriptors: HashMap<String, OwnedFd>,
    predecessor: Option<UnixStream>,
}

impl InheritedFds {
    /// Empty, unless this process was started by an upgrade.
    pub(super) fn receive() -> anyhow::Result<Self> {
        if std::env::var(PARENT_PID_VARIABLE) != Ok(std::os::unix::process::parent_id().to_string())
        {
            return Ok(Self::default());
        }
        let predecessor = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let mut control_space =
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut names_buffer = vec![0; MAX_NAMES_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut control_space);
        let received = recvmsg(
            &predecessor,
            &mut [IoSliceMut::new(&mut names_buffer)],
            &mut control,
            RecvFlags::empty(),
        )?;
        let names: Vec<String> = serde_json::from_slice(&names_buffer[..received.bytes])?;
        let Some(RecvAncillaryMessage::ScmRights(descriptors)) = control.drain().next() else {
            bail!("the message contains no descriptors");
        };
        let descriptors: HashMap<_, _> = names.into_iter().zip(descriptors).collect();
        for descriptor in descriptors.values() {
            fcntl_setfd(descriptor, FdFlags::CLOEXEC)?;
        }
        Ok(Self { descriptors, predecessor: Some(predecessor) })
    }

    pub(super) fn insert(&mut self, name: String, descriptor: OwnedFd) {
        self.descriptors.insert(name, descriptor);
    }

    pub(super) fn take(&mut self, name: &str) -> Option<OwnedFd> {
        self.descriptors.remove(name)
    }

    /// Moves out the descriptors that have not been taken.
    pub(super) fn take_remaining(&mut self) -> Self {
        Self { descriptors: std::mem::take(&mut self.descriptors), predecessor: None }
    }

    /// Notifies the old process that it may stop accepting.
    pub(super) fn confirm_ready(self) {
        if let Some(mut predecessor) = self.predecessor {
            let _ = predecessor.write_all(b"\n");
        }
    }
}

/// A new process that is not ready yet. It is killed when this is dropped.
struct StartingProcess(Option<Child>);

impl Drop for StartingProcess {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            _ = child.kill();
        }
    }
}

/// Returns the new process's id once it is ready. Cancellation kills the new process.
pub(super) async fn start_successor(
    named_fds: Vec<(String, BorrowedFd<'_>)>,
) -> anyhow::Result<u32> {
    let (parent_socket, child_socket) = UnixStream::pair()?;
    let (names, descriptors): (Vec<_>, Vec<_>) = named_fds.into_iter().unzip();
    let mut control_space =
        [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut control_space);
    ensure!(
        control.push(SendAncillaryMessage::ScmRights(&descriptors)),
        "too many listeners: {} descriptors exceed the limit of {MAX_DESCRIPTORS}",
        descriptors.len()
    );
    sendmsg(
        &parent_socket,
        &[IoSlice::new(&serde_json::to_vec(&names)?)],
        &mut control,
        SendFlags::empty(),
    )?;
    parent_socket.set_nonblocking(true)?;
    let mut parent_socket = tokio::net::UnixStream::from_std(parent_socket)?;

    // `argv[0]`, not the resolved path, so that a retargeted symbolic link is resolved again.
    let program = std::env::args_os().next().context("argv[0] is missing")?;
    // Spawning waits until the binary has been loaded from disk.
    let mut starting = run_blocking("starting the new process", START_TIMEOUT, move || {
        let child = Command::new(&program)
            .args(std::env::args_os().skip(1))
            .env(PARENT_PID_VARIABLE, std::process::id().to_string())
            .stdin(OwnedFd::from(child_socket))
            .spawn()
            .with_context(|| format!("cannot start {}", program.display()))?;
        Ok(StartingProcess(Some(child)))
    })
    .await?;
    let confirmation = tokio::time::timeout(START_TIMEOUT, parent_socket.read_u8()).await;
    let mut successor = starting.0.take().context("the new process was not started")?;
    if let Ok(Ok(_)) = confirmation {
        return Ok(successor.id());
    }
    let _ = successor.kill();
    let wait = move || Ok(successor.wait()?);
    let status = run_blocking("killing the unready new process", FILE_TIMEOUT, wait).await?;
    bail!("the new process did not become ready ({status})")
}
