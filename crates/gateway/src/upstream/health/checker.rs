//! Sends the health checks of one endpoint, as HTTP GETs or as gRPC calls.

use std::rc::Rc;

use bytes::Bytes;
use http::{Method, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use seawall_wire::{Error, IncomingBody, Pool, Protocol, RequestBody, RequestHead};
use tokio::time::Instant;

use super::CheckHeaders;
use super::grpc::{self, GrpcHealth};
use crate::config::{self, HealthCheckConfig};
use crate::upstream::Endpoint;

const USER_AGENT: (&str, &[u8]) = ("user-agent", b"seawall-health");

/// What the endpoint's responses have shown it to be.
#[derive(Clone, Copy, PartialEq)]
enum ServerKind {
    Unknown,
    /// It has served the GET, so a later failure is never excused by a gRPC check.
    Http,
    Grpc,
}

pub(super) struct Checker<'a> {
    pool: Rc<Pool>,
    settings: &'a HealthCheckConfig,
    protocol: config::Protocol,
    headers: &'a CheckHeaders,
    server_kind: ServerKind,
}

pub(super) fn is_healthy_status(status: StatusCode) -> bool {
    status.is_success() || status.is_redirection()
}

impl<'a> Checker<'a> {
    pub(super) fn new(
        endpoint: &Endpoint,
        settings: &'a HealthCheckConfig,
        protocol: config::Protocol,
        headers: &'a CheckHeaders,
    ) -> Self {
        let pool = Pool::new(endpoint.target().clone());
        let server_kind = match protocol {
            config::Protocol::Http1 => ServerKind::Http,
            config::Protocol::Auto | config::Protocol::Http2 => ServerKind::Unknown,
        };
        Self { pool, settings, protocol, headers, server_kind }
    }

    /// Returns whether the endpoint is healthy. The caller applies the timeout.
    pub(super) async fn run_check(&mut self) -> bool {
        self.pool.evict_idle(Instant::now());
        if self.server_kind != ServerKind::Grpc && self.settings.grpc_service.is_none() {
            match self.send_get().await {
                Ok(response) if !grpc::is_rejection_of_get(&response) => {
                    self.server_kind = ServerKind::Http;
                    return is_healthy_status(response.status());
                }
                Err(Error::Connect(_) | Error::ConnectTimeout) => return false,
                _ if self.server_kind == ServerKind::Http => return false,
                _ => {}
            }
        }
        let health = self.call_grpc_health().await;
        self.server_kind = if health.is_some() { ServerKind::Grpc } else { ServerKind::Unknown };
        match health {
            Some(GrpcHealth::Serving) => true,
            // It handles calls, and has no health service that could say more.
            Some(GrpcHealth::Unimplemented) => self.settings.grpc_service.is_none(),
            Some(GrpcHealth::NotServing) | None => false,
        }
    }

    async fn send_get(&self) -> Result<Response<IncomingBody>, Error> {
        let path = &self.settings.path.0;
        let protocol = match self.protocol {
            config::Protocol::Http2 => Protocol::Http2,
            config::Protocol::Auto | config::Protocol::Http1 => Protocol::Http1,
        };
        let head = RequestHead {
            protocol,
            query: path.query(),
            ..RequestHead::new(&Method::GET, path.path())
        };
        self.send_request(head, None).await
    }

    /// Returns `None` if the endpoint gives no gRPC response.
    async fn call_grpc_health(&self) -> Option<GrpcHealth> {
        let head = RequestHead {
            protocol: Protocol::Http2,
            extra_headers: &[("content-type", b"application/grpc"), ("te", b"trailers")],
            ..RequestHead::new(&Method::POST, grpc::CHECK_PATH)
        };
        let service = self.settings.grpc_service.as_deref().unwrap_or_default();
        let response = self.send_request(head, Some(grpc::encode_request(service))).await.ok()?;
        grpc::read_response(response).await
    }

    /// Adds the Host and the headers, and sends again if a pooled connection was closing.
    async fn send_request(
        &self,
        head: RequestHead<'_>,
        body: Option<Bytes>,
    ) -> Result<Response<IncomingBody>, Error> {
        let CheckHeaders { host, headers } = self.headers;
        let mut added = head.extra_headers.to_vec();
        if !headers.contains_key(header::USER_AGENT) {
            added.push(USER_AGENT);
        }
        let host = self.settings.host.as_ref().map(|host| host.0.as_str()).or(host.as_deref());
        let head = RequestHead { host, headers, extra_headers: &added, ..head };
        let send = || {
            let upload = body
                .clone()
                .map(|body| Box::pin(Full::new(body).map_err(Into::into)) as RequestBody);
            self.pool.send(&head, upload, Instant::now())
        };
        match send().await {
            Err(Error::StaleConnection | Error::Unsent) => send().await,
            result => result,
        }
    }
}
