//! Interoperation between a gateway and a service that uses the tower crate.

use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use seawall_tower::{Lease, Redis, Switches};

use crate::degrade::run_ctl;
use crate::support::redis::Deployment;
use crate::support::{
    ChildGuard, ConfigBuilder, MockUpstream, TEST_TIMEOUT, build_seawall_command, start_fleet,
    wait_until,
};

#[test]
fn service_observes_the_gateways_switches() {
    let upstream = MockUpstream::with_status(200);
    let redis = Deployment::start_standalone();
    let [gateway] =
        start_fleet(&redis, &ConfigBuilder::new(&upstream).route("name = 'web'").build());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let connect_future = Redis::builder(&redis.url).connect();
    let switches =
        runtime.block_on(async { Switches::follow(&connect_future.await.unwrap()).await });
    let get_off_ratios = || {
        runtime.block_on(tokio::task::yield_now());
        ["previews", "web"].map(|name| switches.share_off(name))
    };
    run_ctl(&gateway, "switch previews");
    run_ctl(&gateway, "degrade web 25%");
    wait_until("both overrides are active", || get_off_ratios() == [1.0, 0.25]);
    assert!(switches.is_off("previews") && !switches.is_off("web"));
    let off_count =
        (0..1000u32).filter(|caller| switches.is_off_for("web", caller.to_le_bytes())).count();
    assert!((200..300).contains(&off_count), "{off_count}");
    run_ctl(&gateway, "restore web");
    wait_until("the route is restored", || get_off_ratios() == [1.0, 0.0]);
}

#[tokio::test]
async fn service_and_seawall_lead_contend_for_the_same_lease() {
    let redis = Deployment::start_standalone();
    let arguments = ["lead", "mailer", "--redis", &redis.url, "--", "sleep", "600"];
    let leader = ChildGuard::spawn(build_seawall_command().args(arguments).stderr(Stdio::null()));
    wait_until("seawall lead acquires the lease", || {
        !redis.servers[0].run_command("KEYS *:lease:*").is_empty()
    });
    let lease = Lease::new(&Redis::builder(&redis.url).connect().await.unwrap(), "lead:mailer");
    let try_lead = |timeout| tokio::time::timeout(timeout, lease.lead(|_| async {}));
    assert!(try_lead(Duration::from_millis(500)).await.is_err());
    kill_process(Pid::from_child(&leader.child), Signal::TERM).unwrap();
    assert_eq!(try_lead(TEST_TIMEOUT).await, Ok(Ok(())));
}
