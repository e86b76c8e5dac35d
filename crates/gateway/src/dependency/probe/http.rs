//! The HTTP probe: a GET that succeeds on a 2xx or 3xx status.

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::ensure;
use http::{HeaderMap, Method};
use http_body_util::BodyExt;
use seawall_policy::dependency::ProbeResult;
use seawall_wire::tls::{Roots, TlsClientConfig};
use seawall_wire::{ConnectTarget, Error, Pool, Protocol, RequestHead};
use tokio::time::Instant;
use url::Position;

use crate::config::dependency::NodeUrl;

pub(super) fn create_pool(url: &NodeUrl, address: SocketAddr) -> anyhow::Result<Rc<Pool>> {
    let build_tls = || TlsClientConfig::new(Roots::System, None)?.for_server_name(&url.host);
    Ok(Pool::new(ConnectTarget {
        address: address.into(),
        authority: url.secret_url[Position::BeforeHost..Position::AfterPort].into(),
        tls: (url.secret_url.scheme() == "https").then(build_tls).transpose()?,
        // The probe's own timeout covers connecting.
        connect_timeout: Duration::MAX,
    }))
}

pub(super) async fn probe_node(pool: &Rc<Pool>, url: &NodeUrl) -> anyhow::Result<ProbeResult> {
    let head = RequestHead {
        protocol: Protocol::Http1,
        at_most_once: false,
        on_interim_response: None,
        decoded_response_headers: None,
        method: &Method::GET,
        path: url.secret_url.path(),
        query: url.secret_url.query(),
        host: None,
        headers: &HeaderMap::new(),
        extra_headers: &[("user-agent", b"seawall-health")],
    };
    let mut response = match pool.send(&head, None, Instant::now()).await {
        Err(Error::StaleConnection | Error::Unsent) => pool.send(&head, None, Instant::now()).await,
        result => result,
    }?;
    let status = response.status();
    ensure!(status.is_success() || status.is_redirection(), "the node responded with {status}");
    // The connection is reused only once the body has been read.
    while response.body_mut().frame().await.transpose()?.is_some() {}
    Ok(ProbeResult::default())
}
