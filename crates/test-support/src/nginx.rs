//! Runs nginx in the foreground, as a peer to compare with or to forward to.

use std::net::SocketAddr;
use std::process::Command;

use super::{ChildGuard, GatewayFixture};

/// A running nginx process.
pub struct Nginx {
    _process: ChildGuard,
    /// Its working directory.
    pub fixture: GatewayFixture,
}

impl Nginx {
    /// Starts nginx with `http_config` as the content of its `http` block, and waits until it
    /// listens on `address`. Relative paths are in the directory of `fixture`.
    pub fn start(fixture: GatewayFixture, address: SocketAddr, http_config: &str) -> Self {
        let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|module| format!("{module}_temp_path {module};"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; events {{}}
             http {{ access_log off; {temp_paths}\n{http_config}\n}}"
        );
        std::fs::write(fixture.resolve_path("nginx.conf"), config).unwrap();
        let mut command = Command::new("/usr/sbin/nginx");
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(fixture.resolve_path(""));
        Self { _process: ChildGuard::spawn_server(&mut command, address), fixture }
    }
}
