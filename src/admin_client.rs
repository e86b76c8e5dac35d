//! A client of the admin API, for the command line.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use http::{Method, StatusCode};
use http_body_util::BodyExt;
use seawall_api::{Command, LoginLink, LoginLinkRequest, parse_response};
use seawall_gateway::{AdminEndpoint, ListenAddress};
use seawall_wire::{Address, ConnectTarget, IncomingBody, Pool, RequestHead};
use serde_json::Value;
use tokio::time::timeout;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_RESPONSE_BYTES: usize = 256 << 20;

/// The prefix of axum's error message for a JSON body that does not match the expected type.
const JSON_REJECTION_PREFIX: &str = "Failed to deserialize the JSON body into the target type: ";

/// A client of a running gateway's admin API. It requires a [`tokio::runtime::LocalRuntime`].
pub(crate) struct AdminClient {
    address: ListenAddress,
    authorization: String,
}

impl AdminClient {
    /// Creates a client for the gateway that [`AdminEndpoint::discover`] finds.
    pub(crate) fn discover(
        config_file: Option<&Path>,
        admin_address: Option<ListenAddress>,
    ) -> anyhow::Result<Self> {
        let AdminEndpoint { address, token } = AdminEndpoint::discover(config_file, admin_address)?;
        let authorization = format!("Bearer {token}");
        http::HeaderValue::try_from(&authorization)
            .context("the admin token is not a valid header value")?;
        Ok(Self { address, authorization })
    }

    /// Sends a GET to `path`, or a POST if there is a `body`, and returns the JSON response.
    pub(crate) async fn request_json(
        &self,
        path: &str,
        body: Option<&Value>,
    ) -> anyhow::Result<Value> {
        let request = async {
            anyhow::Ok(
                self.send_request(path, None, body)
                    .await?
                    .read_to_bytes(MAX_RESPONSE_BYTES)
                    .await?,
            )
        };
        let response_body = timeout(REQUEST_TIMEOUT, request).await.with_context(|| {
            format!(
                "the gateway at {} sent no complete response within timeout={REQUEST_TIMEOUT:?}",
                self.address
            )
        })??;
        serde_json::from_slice(&response_body).map_err(|_| self.create_wrong_server_error())
    }

    /// Sends a GET to `path`, and calls `on_line` for each response line until the stream ends.
    pub(crate) async fn stream_lines(
        &self,
        path: &str,
        query: &[(String, String)],
        mut on_line: impl FnMut(&[u8]) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        let mut body = self.send_request(path, Some(&query), None).await?;
        let mut buffer = Vec::new();
        while let Some(Ok(frame)) = body.frame().await {
            buffer.extend(frame.into_data().unwrap_or_default());
            let complete_length =
                buffer.iter().rposition(|&byte| byte == b'\n').map_or(0, |index| index + 1);
            buffer
                .drain(..complete_length)
                .as_slice()
                .split_inclusive(|&byte| byte == b'\n')
                .try_for_each(&mut on_line)?;
        }
        Ok(())
    }

    /// Creates a single-use login link for the dashboard.
    pub(crate) async fn create_dashboard_link(&self) -> anyhow::Result<String> {
        let Address::Tcp { primary: address, .. } = self.get_connect_address() else {
            bail!("a browser cannot reach a Unix socket; set `admin` to an IP address and a port");
        };
        let body = serde_json::to_value(LoginLinkRequest {})?;
        let response = self.request_json(LoginLinkRequest::PATH, Some(&body)).await?;
        let LoginLink { link } = parse_response(LoginLinkRequest::PATH, &response)?;
        Ok(format!("http://{address}{link}"))
    }

    fn create_wrong_server_error(&self) -> anyhow::Error {
        anyhow!("the server at {} is not the admin port of a Seawall gateway", self.address)
    }

    /// Maps a wildcard listen address to loopback.
    fn get_connect_address(&self) -> Address {
        match self.address.clone() {
            ListenAddress::Unix(path) => Address::Unix(path),
            ListenAddress::Tcp(mut address) => {
                if address.ip().is_unspecified() {
                    address.set_ip(if address.is_ipv4() {
                        Ipv4Addr::LOCALHOST.into()
                    } else {
                        Ipv6Addr::LOCALHOST.into()
                    });
                }
                address.into()
            }
        }
    }

    async fn send_request(
        &self,
        path: &str,
        query: Option<&str>,
        body: Option<&Value>,
    ) -> anyhow::Result<IncomingBody> {
        let method = if body.is_some() { Method::POST } else { Method::GET };
        let headers: &[(_, &[u8])] = &[
            ("authorization", self.authorization.as_bytes()),
            ("content-type", b"application/json"),
        ];
        let head = RequestHead { query, extra_headers: headers, ..RequestHead::new(&method, path) };
        let pool = Pool::new(ConnectTarget {
            address: self.get_connect_address(),
            authority: "localhost".into(),
            tls: None,
            connect_timeout: REQUEST_TIMEOUT,
        });
        let response = pool.send_buffered(&head, body.map(|json| json.to_string().into())).await;
        let response =
            response.map_err(|error| anyhow!("no gateway at {}: {error}", self.address))?;
        match response.status() {
            StatusCode::OK => Ok(response.into_body()),
            StatusCode::NOT_FOUND | StatusCode::NOT_IMPLEMENTED => {
                Err(self.create_wrong_server_error())
            }
            status if status.is_redirection() => Err(self.create_wrong_server_error()),
            _ => {
                let error_body = response.into_body().read_to_bytes(MAX_RESPONSE_BYTES).await?;
                let message = String::from_utf8_lossy(&error_body);
                let message = message.trim().trim_start_matches(JSON_REJECTION_PREFIX);
                bail!("{}", seawall_text::format_serde_error(message))
            }
        }
    }
}
