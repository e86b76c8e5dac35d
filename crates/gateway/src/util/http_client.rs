//! An HTTP client for the gateway's own requests to URLs in the config.

use crate::config::HttpUrl;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use http::Method;
use seawall_wire::tls::{Roots, TlsClientConfig};
use seawall_wire::{Address, ConnectTarget, Pool, RequestHead};
use serde_json::Value;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::config::HostAddress;

const MAX_POST_RESPONSE_BYTES: usize = 1 << 20;

/// The maximum number of addresses of one name that [`Url::post_to_all`] sends to.
const MAX_FAN_OUT: usize = 32;

const JSON: &str = "application/json";

struct Content {
    content_type: &'static str,
    body: Vec<u8>,
}

/// Sends requests to one URL.
pub(crate) struct HttpClient<'a> {
    url: &'a HttpUrl,
}

impl<'a> HttpClient<'a> {
    pub(crate) fn new(url: &'a HttpUrl) -> Self {
        Self { url }
    }

    /// Returns the body of a successful response from the first reachable address.
    pub(crate) async fn get(
        &self,
        max_bytes: usize,
        max_duration: Duration,
    ) -> anyhow::Result<Bytes> {
        with_timeout(max_duration, async {
            self.send_request(self.select_address().await?, None, max_bytes).await
        })
        .await
    }

    /// Posts `json` once, to the first reachable address.
    pub(crate) async fn post(&self, json: &Value, max_duration: Duration) -> anyhow::Result<()> {
        self.post_bytes(JSON, json.to_string().into(), max_duration).await
    }

    /// Posts `body` once, to the first reachable address.
    pub(crate) async fn post_bytes(
        &self,
        content_type: &'static str,
        body: Vec<u8>,
        max_duration: Duration,
    ) -> anyhow::Result<()> {
        with_timeout(max_duration, async {
            self.post_to(self.select_address().await?, Content { content_type, body }).await
        })
        .await
    }

    /// Posts `json` to every address of the host, and succeeds if any of them accepts it.
    pub(crate) async fn post_to_all(
        &self,
        json: &Value,
        max_duration: Duration,
    ) -> anyhow::Result<()> {
        let HostAddress::Dns(host, port) = &self.url.origin().host_address else {
            return self.post(json, max_duration).await;
        };
        let lookup = async { Ok(seawall_wire::resolve_endpoints(host, *port).await?) };
        let mut requests = JoinSet::new();
        for address in with_timeout(max_duration, lookup).await?.into_iter().take(MAX_FAN_OUT) {
            let url = self.url.clone();
            let body = Content { content_type: JSON, body: json.to_string().into() };
            requests.spawn_local(async move {
                with_timeout(max_duration, HttpClient::new(&url).post_to(address, body)).await
            });
        }
        requests
            .join_all()
            .await
            .into_iter()
            .reduce(Result::or)
            .context("the host has no address")?
    }

    async fn post_to(&self, address: Address, content: Content) -> anyhow::Result<()> {
        self.send_request(address, Some(content), MAX_POST_RESPONSE_BYTES).await.map(drop)
    }

    async fn select_address(&self) -> anyhow::Result<Address> {
        Ok(match &self.url.origin().host_address {
            HostAddress::Ip(address) => (*address).into(),
            HostAddress::Dns(host, port) => seawall_wire::resolve_reachable(host, *port).await?,
            HostAddress::Unix(path) => Address::Unix(path.clone()),
        })
    }

    /// Sends a POST with `content`, or a GET without it. The caller applies the timeout.
    async fn send_request(
        &self,
        address: Address,
        content: Option<Content>,
        max_bytes: usize,
    ) -> anyhow::Result<Bytes> {
        let mut added: Vec<(_, &[u8])> = vec![("user-agent", b"seawall")];
        if let Some(content) = &content {
            added.push(("content-type", content.content_type.as_bytes()));
        }
        if let Some(authorization) = &self.url.authorization {
            added.push(("authorization", authorization.as_bytes()));
        }
        let method = if content.is_some() { Method::POST } else { Method::GET };
        let head = RequestHead {
            query: self.url.target.query(),
            extra_headers: &added,
            ..RequestHead::new(&method, self.url.target.path())
        };
        let host_address = &self.url.origin().host_address;
        let is_tls = self.url.origin().https == Some(true);
        let tls = is_tls
            .then(|| {
                TlsClientConfig::new(Roots::System, None)?
                    .for_server_name(&host_address.to_server_name())
            })
            .transpose()?;
        let authority = host_address.to_authority(is_tls);
        let pool =
            Pool::new(ConnectTarget { address, authority, tls, connect_timeout: Duration::MAX });
        let response = pool.send_buffered(&head, content.map(|content| content.body)).await?;
        ensure!(
            response.status().is_success(),
            "the server responded with status {}",
            response.status()
        );
        Ok(response.into_body().read_to_bytes(max_bytes).await?)
    }
}

async fn with_timeout<T>(
    max_duration: Duration,
    request: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    timeout(max_duration, request)
        .await
        .with_context(|| format!("no response within timeout={max_duration:?}"))?
}
