//! Service manager notifications through `NOTIFY_SOCKET` (the `sd_notify` protocol).

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rustix::process::Signal;

use crate::support::{GatewayFixture, TEST_TIMEOUT, build_seawall_command};

#[test]
fn the_service_manager_is_notified_on_a_path_and_on_an_abstract_socket() {
    for is_abstract in [false, true] {
        let fixture = GatewayFixture::new();
        let path = fixture.resolve_path("notify").display().to_string();
        let (address, notify_socket) = match is_abstract {
            true => (SocketAddr::from_abstract_name(&path), format!("@{path}")),
            false => (SocketAddr::from_pathname(&path), path),
        };
        let manager = UnixDatagram::bind_addr(&address.unwrap()).unwrap();
        manager.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        let receive_message = || {
            let mut buffer = [0; 256];
            let length = manager.recv(&mut buffer).unwrap();
            String::from_utf8_lossy(&buffer[..length]).into_owned()
        };
        fixture.write_config("[[route]]\nrespond = {}");
        let gateway = fixture.start_with_command(
            build_seawall_command()
                .args(["run", "-c", "seawall.toml"])
                .env("NOTIFY_SOCKET", notify_socket),
        );
        assert_eq!(receive_message(), format!("MAINPID={}\nREADY=1\n", gateway.pid));
        gateway.send_signal(Signal::TERM);
        assert_eq!(receive_message(), "STOPPING=1\n");
    }
}
