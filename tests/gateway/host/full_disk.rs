//! Behaviour on a full disk. The state directory is a small tmpfs in a private mount namespace.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::{post_order, start_recorder};
use crate::degrade::run_ctl;
use crate::support::{
    ChildGuard, ConfigBuilder, GatewayFixture, MockUpstream, allocate_address, wait_until,
};

struct SmallDisk {
    root: PathBuf,
    _namespace: ChildGuard,
}

impl SmallDisk {
    fn mount_as_state_directory(fixture: &GatewayFixture, size: &str) -> Self {
        let mount_point = fixture.resolve_path("disk");
        fs::create_dir(&mount_point).unwrap();
        let script = format!(r#"mount -t tmpfs -o size={size} tmpfs "$0" && echo && exec cat"#);
        let mut command = Command::new("unshare");
        command.args(["-rm", "sh", "-c", &script]).arg(&mount_point);
        let mut namespace = ChildGuard::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        namespace
            .child
            .stdout
            .as_mut()
            .unwrap()
            .read_exact(&mut [0])
            .expect("the tmpfs is mounted");
        let root =
            PathBuf::from(format!("/proc/{}/root{}", namespace.child.id(), mount_point.display()));
        symlink(&root, fixture.resolve_path("state")).unwrap();
        Self { root, _namespace: namespace }
    }

    fn fill(&self) {
        let mut filler = File::create(self.root.join("filler")).unwrap();
        let error = io::copy(&mut io::repeat(1), &mut filler).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    }

    fn remove_filler(&self) {
        fs::remove_file(self.root.join("filler")).unwrap();
    }
}

#[test]
fn a_spool_that_filled_its_disk_is_delivered_after_a_crash() {
    for body_bytes in [10_000, 200_000] {
        let fixture = GatewayFixture::new();
        let disk = SmallDisk::mount_as_state_directory(&fixture, "5m");
        let address = allocate_address();
        let config = ConfigBuilder::new(&address).route("fallback = 'defer'").build();
        let gateway = fixture.start(&config);
        let body = "x".repeat(body_bytes);
        let accepted_count =
            (0..5000).take_while(|_| post_order(&gateway, &body).get_status() == 202).count();
        assert!((5..5000).contains(&accepted_count), "{accepted_count}");

        // A crash during a delivery attempt leaves that one write in doubt.
        let fixture = gateway.crash();
        disk.fill();
        let (_upstream, bodies) = start_recorder(address);
        let gateway = fixture.start(&config);
        assert_eq!(gateway.get("/").get_status(), 200);
        gateway.wait_for_metric("deferred_writes", "waiting", 0.0);
        let in_doubt_count = gateway.get_metric("deferred_writes", "set_aside") as usize;
        assert!(in_doubt_count <= 1);
        assert!(*bodies.lock() == vec![body; accepted_count - in_doubt_count]);

        disk.remove_filler();
        run_ctl(&gateway, "degrade /");
        wait_until("writes are deferred again", || post_order(&gateway, "new").get_status() == 202);
    }
}

#[test]
fn a_proxy_restarts_on_a_full_disk_and_an_override_applies_until_it_can_be_saved() {
    let fixture = GatewayFixture::new();
    let disk = SmallDisk::mount_as_state_directory(&fixture, "5m");
    let upstream = MockUpstream::with_status(200);
    let config = ConfigBuilder::new(&upstream).route("name = 'orders'").build();
    let fixture = fixture.start(&config).crash();
    disk.fill();
    let gateway = fixture.start(&config);
    assert_eq!(gateway.get("/").get_status(), 200);
    assert_eq!(gateway.read_file("state/pid"), format!("{}\n", gateway.pid));

    // The first changes may fit into free pages of the database.
    let command = format!("degrade orders --why {}", "x".repeat(500));
    assert!((0..100).any(|_| run_ctl(&gateway, &command).contains("not saved")));
    assert!(run_ctl(&gateway, "restore orders").contains("not saved"));
    assert_eq!(gateway.get("/").get_status(), 200);

    gateway.run_and_wait_for_log("the overrides are saved", || disk.remove_filler());
    let gateway = gateway.crash().start(&config);
    assert_eq!(gateway.get("/").get_status(), 200);
    assert!(!run_ctl(&gateway, "degrade orders").contains("not saved"));
}

#[test]
fn a_full_spool_uses_about_max_size_on_disk() {
    const MAX_SIZE_BYTES: u64 = 8 << 20;
    for body_bytes in [8_200, 66_000, 130_000] {
        let route = "fallback = 'defer'";
        let gateway = ConfigBuilder::new(&allocate_address())
            .global("defer.max_size = '8MiB'")
            .route(route)
            .start();
        let body = "x".repeat(body_bytes);
        while post_order(&gateway, &body).get_status() == 202 {}
        let used_bytes =
            512 * gateway.resolve_path("state/spool.redb").metadata().unwrap().blocks();
        assert!(
            (MAX_SIZE_BYTES * 3 / 4..MAX_SIZE_BYTES * 9 / 8).contains(&used_bytes),
            "{used_bytes}"
        );
    }
}

#[test]
fn a_full_disk_is_a_finding_until_it_has_space() {
    let fixture = GatewayFixture::new();
    let disk = SmallDisk::mount_as_state_directory(&fixture, "8m");
    let gateway = fixture.start("[[route]]\nrespond = {}");
    let has_finding = || run_ctl(&gateway, "status").starts_with("the disk of the state directory");
    disk.fill();
    wait_until("the finding appears", has_finding);
    disk.remove_filler();
    wait_until("the finding clears", || !has_finding());
}
