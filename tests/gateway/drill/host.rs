//! Host faults, and the removal of every fault when its drill ends.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

use super::{configure_with_drills, count_active_faults, prepare_drill, run_drill};
use crate::support::{ChildGuard, Gateway, MockUpstream, wait_until};

const LONG_RUNNING_FAULTS: &str = "require.availability = '99%'
    fault = [
      { cut = 'app', for = '10m' },
      { command = 'touch broken', undo = 'rm broken', for = '10m' },
      { fill = '.', size = '4MiB', for = '10m' },
    ]";

struct SignalledDrill {
    gateway: Gateway,
    _upstream: MockUpstream,
    exit_code: Option<i32>,
}

/// Starts a drill and waits until all of its faults are active. Then sends `signal` to its process
/// group, as a terminal would, and waits for it to exit.
fn signal_running_drill(signal: Signal) -> SignalledDrill {
    let upstream = MockUpstream::with_name("a");
    let gateway = configure_with_drills(&[&upstream]).route("breaker.enabled = false").start();
    let mut command = prepare_drill(&gateway, LONG_RUNNING_FAULTS);
    let mut process =
        ChildGuard::spawn(command.process_group(0).stdout(Stdio::null()).stderr(Stdio::null()));
    let has_filler_file = || {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", process.child.id())).unwrap();
        let mut files = descriptors.filter_map(|entry| fs::metadata(entry.ok()?.path()).ok());
        files.any(|metadata| metadata.nlink() == 0 && metadata.blocks() * 512 >= 4 << 20)
    };
    wait_until("all faults are active", || {
        gateway.resolve_path("broken").exists()
            && gateway.get("/").get_status() >= 500
            && has_filler_file()
    });
    kill_process_group(Pid::from_child(&process.child), signal).unwrap();
    let exit_code = process.child.wait().unwrap().code();
    SignalledDrill { gateway, _upstream: upstream, exit_code }
}

#[test]
fn all_faults_are_removed_after_the_drill_is_killed() {
    let SignalledDrill { gateway, _upstream, exit_code } = signal_running_drill(Signal::KILL);
    assert_eq!(exit_code, None);
    wait_until("the command is undone", || !gateway.resolve_path("broken").exists());
    wait_until("the lease of the cut fault expires", || count_active_faults(&gateway) == 0);
    wait_until("the gateway responds with 200", || gateway.get("/").get_status() == 200);
}

#[test]
fn sigint_removes_all_faults_before_the_drill_exits() {
    let SignalledDrill { gateway, _upstream, exit_code } = signal_running_drill(Signal::INT);
    assert_eq!(
        (exit_code, gateway.resolve_path("broken").exists(), count_active_faults(&gateway)),
        (Some(1), false, 0)
    );
}

#[test]
fn only_the_named_process_is_killed_and_a_failed_undo_fails_the_drill() {
    let upstream = MockUpstream::with_name("a");
    let gateway = configure_with_drills(&[&upstream]).start();
    // A process is named after the symlink through which it was executed.
    let name = format!("idle-{}", std::process::id());
    std::os::unix::fs::symlink("/bin/sh", gateway.resolve_path(&name)).unwrap();
    let spawn_idle_process =
        || ChildGuard::spawn(Command::new(gateway.resolve_path(&name)).stdin(Stdio::piped()));
    let mut first_process = spawn_idle_process();
    let mut second_process = spawn_idle_process();
    let run_kill_drill = |target: &str| {
        let fault = format!("{{ kill = '{target}', undo = 'exit 3', for = '200ms' }}");
        let drill_keys =
            format!("require.recovery = '1m'\nfault = [{fault}, {{ cpu = 1, for = '100ms' }}]");
        run_drill(&mut prepare_drill(&gateway, &drill_keys)).to_string()
    };
    assert!(run_kill_drill(&name).contains("2 processes are called"));
    assert!(run_kill_drill(&name[..name.len() - 1]).contains("0 processes are called"));
    fs::write(gateway.resolve_path("first.pid"), first_process.child.id().to_string()).unwrap();
    assert!(run_kill_drill("first.pid").contains("its undo failed"));
    assert!(
        first_process.child.try_wait().unwrap().is_some()
            && second_process.child.try_wait().unwrap().is_none()
    );
    assert!(run_kill_drill(&name).contains("its undo failed"));
    assert!(second_process.child.try_wait().unwrap().is_some());
}
