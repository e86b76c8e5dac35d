//! File operations that never return.

use std::fs::{File, OpenOptions};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Command, Stdio};

use rustix::fs::OFlags;
use rustix::process::{Pid, Signal, kill_process};

use super::{clear_fault, post_order, set_fault, start_recorder, start_with_faults};
use crate::degrade::{run_ctl, run_ctl_json};
use crate::support::{
    ChildGuard, ConfigBuilder, Gateway, GatewayFixture, MockUpstream, allocate_address,
    build_seawall_command, capture_stdout, wait_until,
};

const SHORT_DRAIN_CONFIG: &str = "drain = { delay = '0s', deadline = '1s' }";

fn assert_admin_responds(gateway: &Gateway) {
    for path in ["/livez", "/readyz", "/metrics"] {
        assert_eq!(gateway.send_admin_get(path, &[]).get_status(), 200);
    }
}

fn assert_exits_on_sigterm(mut gateway: Gateway) {
    gateway.send_signal(Signal::TERM);
    assert!(gateway.wait_for_exit().success());
}

fn create_fifo(fixture: &GatewayFixture) {
    capture_stdout(Command::new("mkfifo").arg(fixture.resolve_path("fifo")));
}

fn open_fifo(fixture: &GatewayFixture, options: &mut OpenOptions) -> std::io::Result<File> {
    options.custom_flags(OFlags::NONBLOCK.bits().cast_signed()).open(fixture.resolve_path("fifo"))
}

/// Returns once a process is reading the FIFO. That read blocks while the returned file is open.
fn block_fifo_reader(fixture: &GatewayFixture) -> File {
    let mut writer = None;
    wait_until("the FIFO has a reader", || {
        writer = open_fifo(fixture, OpenOptions::new().write(true)).ok();
        writer.is_some()
    });
    writer.unwrap()
}

#[test]
fn an_override_and_a_canary_apply_while_the_disk_hangs() {
    let upstream = MockUpstream::with_status(200);
    let global_keys = format!("{SHORT_DRAIN_CONFIG}\nupstream.next.endpoints = '{upstream}'");
    let build_config = |route| {
        ConfigBuilder::new(&upstream)
            .global(&global_keys)
            .route(&format!("name = 'orders'\n{route}"))
            .build()
    };
    let gateway = start_with_faults(GatewayFixture::new(), &build_config(""));
    assert!(!run_ctl(&gateway, "switch previews").contains("not saved"));

    set_fault(&gateway, "disk-hung");
    assert_eq!(run_ctl_json(&gateway, "degrade orders")["saved"], false);
    assert_eq!(gateway.get("/").get_refusal(), (503, "switched_off"));
    gateway.reload_config(&build_config("canary = { upstream = 'next', steps = '50%' }"));
    assert_admin_responds(&gateway);
    assert_exits_on_sigterm(gateway);
}

#[test]
fn a_deferred_write_times_out_while_the_disk_hangs_and_a_refused_one_is_never_delivered() {
    let (upstream, bodies) = start_recorder(allocate_address());
    let config = ConfigBuilder::new(&upstream).route("name = 'orders'\nfallback = 'defer'").build();
    let gateway = start_with_faults(GatewayFixture::new(), &config);
    run_ctl(&gateway, "degrade orders");
    assert_eq!(post_order(&gateway, "accepted").get_status(), 202);

    set_fault(&gateway, "disk-hung");
    assert_eq!(post_order(&gateway, "unknown").get_refusal(), (504, "timeout"));
    assert_eq!(post_order(&gateway, "refused").get_refusal(), (503, "not_deferred"));
    clear_fault(&gateway, "disk-hung");
    assert_eq!(post_order(&gateway, "last").get_status(), 202);

    run_ctl(&gateway, "restore orders");
    gateway.wait_for_metric("deferred_writes", "waiting", 0.0);
    assert_eq!(*bodies.lock(), ["accepted", "unknown", "last"]);
}

#[test]
fn an_access_log_fifo_without_a_reader_blocks_no_reload_and_works_once_it_has_one() {
    let build_config =
        |global_keys| format!("{SHORT_DRAIN_CONFIG}\n{global_keys}\n[[route]]\nrespond = {{}}");
    let gateway = Gateway::start(&build_config(""));
    create_fifo(&gateway);
    gateway.reload_config(&build_config("access_log.path = 'fifo'"));
    gateway.run_and_wait_for_log("reopened the access log", || gateway.send_signal(Signal::USR1));
    assert_admin_responds(&gateway);

    let mut reader = open_fifo(&gateway, OpenOptions::new().read(true)).unwrap();
    assert_eq!(gateway.get("/logged").get_status(), 200);
    let mut log = Vec::new();
    wait_until("the request is logged", || {
        _ = reader.read_to_end(&mut log);
        String::from_utf8_lossy(&log).contains("/logged")
    });
    assert_exits_on_sigterm(gateway);
}

#[test]
fn a_reload_that_hangs_on_a_list_blocks_neither_probes_nor_sigterm() {
    let build_config =
        |global_keys| format!("{SHORT_DRAIN_CONFIG}\n{global_keys}\n[[route]]\nrespond = {{}}");
    let gateway = Gateway::start(&build_config(""));
    create_fifo(&gateway);
    gateway.write_config(&build_config("deny_file = 'fifo'"));
    gateway.send_signal(Signal::HUP);
    let _writer = block_fifo_reader(&gateway);
    assert_admin_responds(&gateway);
    assert_exits_on_sigterm(gateway);
}

#[test]
fn a_watched_file_that_hangs_blocks_neither_probes_nor_sigterm() {
    let fixture = GatewayFixture::new();
    std::fs::write(fixture.resolve_path("list"), "192.0.2.1\n").unwrap();
    let gateway = fixture
        .start(&format!("{SHORT_DRAIN_CONFIG}\ndeny_file = 'list'\n[[route]]\nrespond = {{}}"));
    create_fifo(&gateway);
    std::fs::hard_link(gateway.resolve_path("fifo"), gateway.resolve_path("new")).unwrap();
    std::fs::rename(gateway.resolve_path("new"), gateway.resolve_path("list")).unwrap();
    let _writer = block_fifo_reader(&gateway);
    assert_admin_responds(&gateway);
    assert_exits_on_sigterm(gateway);
}

#[test]
fn sigterm_terminates_a_hung_startup() {
    let fixture = GatewayFixture::new();
    create_fifo(&fixture);
    fixture.write_config("deny_file = 'fifo'\n[[route]]\nrespond = {}");
    let mut command = build_seawall_command();
    command.args(["run", "-c"]).arg(fixture.resolve_path("seawall.toml")).stderr(Stdio::null());
    let mut process = ChildGuard::spawn(&mut command);
    let _writer = block_fifo_reader(&fixture);
    kill_process(Pid::from_child(&process.child), Signal::TERM).unwrap();
    wait_until("the process exits", || process.child.try_wait().unwrap().is_some());
}
