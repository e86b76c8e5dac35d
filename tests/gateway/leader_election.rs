//! Leader election with `seawall lead`, against a real Redis.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use tempfile::TempDir;

use crate::support::redis::{PASSWORD, RedisServer};
use crate::support::{ChildGuard, wait_until};

/// Appends its term to `terms`, and creates `overlap` if a process of a previous term is still
/// running. Its child process leaves the process group.
const LEADER_SCRIPT: &str = r#"for pid in $(cut -d' ' -f3 terms); do kill -0 $pid && touch overlap; done
    trap 'exit 7' TERM; setsid sleep 120 & echo $SEAWALL_FENCE $0 $! >> terms; wait"#;

struct ElectionFixture {
    redis: RedisServer,
    directory: TempDir,
}

struct LeaderTerm {
    fencing_token: u64,
    candidate_index: usize,
    grandchild_pid: i32,
}

struct Candidate {
    process: ChildGuard,
    /// The number of upcoming lease commands that its TCP proxy silently drops.
    pending_drop_count: Arc<AtomicU32>,
}

impl ElectionFixture {
    fn new() -> Self {
        Self { redis: RedisServer::start(""), directory: tempfile::tempdir().unwrap() }
    }

    fn build_lead_command(&self, redis_port: u16) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_seawall"));
        let url = format!("redis://:{PASSWORD}@127.0.0.1:{redis_port}");
        command.args(["lead", "test", "--lease", "3s", "--redis", &url, "--"]);
        command.current_dir(&self.directory).stderr(Stdio::null());
        command
    }

    /// Starts a candidate that connects to Redis through its own TCP proxy.
    fn start_candidate(&self, index: usize) -> Candidate {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let redis_port = self.redis.port;
        let mut command = self.build_lead_command(listener.local_addr().unwrap().port());
        let pending_drop_count = Arc::new(AtomicU32::new(0));
        let proxy_drop_count = Arc::clone(&pending_drop_count);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(("127.0.0.1", redis_port)) else { continue };
                spawn_relay(
                    client.try_clone().unwrap(),
                    server.try_clone().unwrap(),
                    Arc::clone(&proxy_drop_count),
                );
                spawn_relay(server, client, Arc::default());
            }
        });
        let process =
            ChildGuard::spawn(command.args(["sh", "-c", LEADER_SCRIPT, &index.to_string()]));
        Candidate { process, pending_drop_count }
    }

    /// Returns the terms that the leaders have recorded, oldest first.
    fn read_terms(&self) -> Vec<LeaderTerm> {
        let text = std::fs::read_to_string(self.directory.path().join("terms")).unwrap_or_default();
        let parse_term = |line: &str| {
            let mut columns = line.split(' ');
            Some(LeaderTerm {
                fencing_token: columns.next()?.parse().ok()?,
                candidate_index: columns.next()?.parse().ok()?,
                grandchild_pid: columns.next()?.parse().ok()?,
            })
        };
        text.lines().filter_map(parse_term).collect()
    }

    /// Waits until term `term_index` begins, and returns the index of its leader.
    fn wait_for_leader(&self, term_index: usize) -> usize {
        wait_until("the term begins", || self.read_terms().len() > term_index);
        self.read_terms()[term_index].candidate_index
    }
}

fn spawn_relay(
    mut source: TcpStream,
    mut destination: TcpStream,
    pending_drop_count: Arc<AtomicU32>,
) {
    std::thread::spawn(move || {
        let mut buffer = [0; 8192];
        while let Ok(length @ 1..) = source.read(&mut buffer) {
            let is_lease_command = String::from_utf8_lossy(&buffer[..length]).contains(":lease:");
            let is_dropped = is_lease_command
                && pending_drop_count
                    .try_update(SeqCst, SeqCst, |count| count.checked_sub(1))
                    .is_ok();
            if !is_dropped {
                _ = destination.write_all(&buffer[..length]);
            }
        }
        _ = destination.shutdown(std::net::Shutdown::Both);
    });
}

impl Candidate {
    fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process.child), signal).unwrap();
    }

    fn wait_for_exit_code(&mut self) -> Option<i32> {
        wait_until("the candidate exits", || self.process.child.try_wait().unwrap().is_some());
        self.process.child.wait().unwrap().code()
    }
}

#[test]
fn terms_never_overlap_under_kills_pauses_and_partitions() {
    let fixture = ElectionFixture::new();
    let mut candidates: Vec<_> = (0..3).map(|index| fixture.start_candidate(index)).collect();
    candidates[fixture.wait_for_leader(0)].send_signal(Signal::KILL);
    candidates.push(fixture.start_candidate(3));
    let paused_index = fixture.wait_for_leader(1);
    candidates[paused_index].send_signal(Signal::STOP);
    let partitioned_index = fixture.wait_for_leader(2);
    candidates[paused_index].send_signal(Signal::CONT);
    assert_eq!(candidates[paused_index].wait_for_exit_code(), Some(75));
    let key = fixture.redis.run_command("KEYS *:lease:*");
    assert_eq!(
        fixture.redis.run_command(&format!("HGET {key} fence")),
        fixture.read_terms()[2].fencing_token.to_string()
    );

    candidates[partitioned_index].pending_drop_count.store(u32::MAX, SeqCst);
    let last_index = fixture.wait_for_leader(3);
    assert_eq!(candidates[partitioned_index].wait_for_exit_code(), Some(75));
    candidates[last_index].send_signal(Signal::TERM);
    assert_eq!(candidates[last_index].wait_for_exit_code(), Some(7));
    assert!(
        fixture
            .read_terms()
            .is_sorted_by(|previous, next| previous.fencing_token < next.fencing_token)
    );
    assert!(!fixture.directory.path().join("overlap").exists());
    let grandchild = Pid::from_raw(fixture.read_terms()[3].grandchild_pid).unwrap();
    assert!(test_kill_process(grandchild).is_err());
}

#[test]
fn leader_survives_a_dropped_renewal_but_not_a_redis_restart() {
    let mut fixture = ElectionFixture::new();
    let mut candidates = [fixture.start_candidate(0), fixture.start_candidate(1)];
    let leader = &mut candidates[fixture.wait_for_leader(0)];
    leader.pending_drop_count.store(1, SeqCst);
    wait_until("a renewal is dropped", || leader.pending_drop_count.load(SeqCst) == 0);
    // Longer than the lease TTL, so the term continues only if a later renewal succeeded.
    std::thread::sleep(std::time::Duration::from_secs(4));
    assert_eq!(fixture.read_terms().len(), 1);

    fixture.redis.restart();
    assert_eq!(leader.wait_for_exit_code(), Some(75));
    fixture.wait_for_leader(1);
    assert!(fixture.read_terms()[0].fencing_token < fixture.read_terms()[1].fencing_token);
}

#[test]
fn lead_propagates_the_exit_code_and_releases_the_lease() {
    let fixture = ElectionFixture::new();
    for (command, expected_code) in
        [(&["sh", "-c", "exit 3"][..], 3), (&["sh", "-c", "kill -9 $$"], 137), (&["./absent"], 127)]
    {
        let exit_status =
            fixture.build_lead_command(fixture.redis.port).args(command).status().unwrap();
        assert_eq!(exit_status.code(), Some(expected_code));
        assert_eq!(fixture.redis.run_command("KEYS *:lease:*"), "");
    }
}
