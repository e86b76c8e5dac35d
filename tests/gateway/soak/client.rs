//! Clients that verify every response against their request.

use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use fastrand::Rng;
use flate2::read::GzDecoder;

use super::upstream::{REPEAT_COUNT, format_signature};
use super::{DeferredWrite, SoakState};
use crate::support::{HttpMessage, RawConnection};

/// The first path segments that ordinary clients request.
pub(super) const RESOURCES: [&str; 7] =
    ["orders", "cached", "plain", "stream", "upload", "text", "pool"];
const RECONNECT_DELAY: Duration = Duration::from_millis(10);

pub(super) struct Client<'a> {
    pub(super) state: &'a SoakState,
    pub(super) gateway_addresses: [SocketAddr; 3],
    pub(super) rng: Rng,
}

struct Request {
    resource: &'static str,
    target: String,
    signature: String,
}

impl Client<'_> {
    /// Requests `resources` until `is_finished`, as one of `caller_count` callers on each connection.
    pub(super) fn run(
        mut self,
        resources: &[&'static str],
        caller_count: u8,
        is_finished: &AtomicBool,
    ) {
        while !is_finished.load(SeqCst) {
            let gateway_index = self.rng.usize(..3);
            let stream = TcpStream::connect(self.gateway_addresses[gateway_index]);
            let mut connection =
                RawConnection::from_transport(stream.expect("no connection is refused"));
            let caller = self.rng.u8(..caller_count);
            for _ in 0..self.rng.u8(1..8) {
                let resource = resources[self.rng.usize(..resources.len())];
                let request = self.send_request(&mut connection, resource, caller);
                // One request in 20 disconnects without reading its response.
                if self.rng.u8(..20) == 0 {
                    break;
                }
                let Some(head) = connection.read_head() else { break };
                self.verify_response(request, &connection.read_body(head), gateway_index);
            }
            std::thread::sleep(RECONNECT_DELAY);
        }
    }

    fn send_request(
        &mut self,
        connection: &mut RawConnection,
        resource: &'static str,
        caller: u8,
    ) -> Request {
        let id = match resource {
            "cached" | "text" => self.rng.u64(..20),
            _ => self.rng.u64(..),
        };
        let target = format!("/{resource}/{id}");
        let api_key = format!("user-{caller}");
        let signature = format_signature(&target, &api_key);
        let mut headers =
            vec![format!("X-Api-Key: {api_key}"), format!("X-Forwarded-For: 10.0.0.{caller}")];
        if self.rng.bool() {
            headers.push(format!("Idempotency-Key: {target}"));
        }
        if self.rng.bool() {
            headers.push("Accept-Encoding: gzip".into());
        }
        let mut body = String::new();
        if resource == "upload" {
            body = signature.repeat(REPEAT_COUNT);
            if self.rng.bool() {
                headers.push(format!("Content-Length: {}", body.len()));
            } else {
                headers.push("Transfer-Encoding: chunked".into());
                body = format!("{:x}\r\n{body}\r\n0\r\n\r\n", body.len());
            }
        }
        let method = if matches!(resource, "orders" | "upload") { "POST" } else { "GET" };
        let headers: Vec<_> = headers.iter().map(String::as_str).collect();
        connection.send_request_head(&format!("{method} {target}"), &headers);
        connection.send_bytes(body);
        Request { resource, target, signature }
    }

    fn verify_response(&self, request: Request, response: &HttpMessage, gateway_index: usize) {
        let Request { resource, target, signature } = request;
        let category = match response.get_status() {
            200 if response.is_complete => {
                let is_compressed = response.get_header("content-encoding").is_some();
                let body = match is_compressed {
                    true => std::io::read_to_string(GzDecoder::new(&response.body[..])).unwrap(),
                    false => response.get_body_text(),
                };
                let is_repeated = matches!(resource, "stream" | "upload" | "text");
                let expected = signature.repeat(if is_repeated { REPEAT_COUNT } else { 1 });
                assert!(body == expected, "{signature} got {} bytes: {body:.200}", body.len());
                if is_compressed { "compressed" } else { resource }
            }
            202 => {
                let status_url = response.get_header("location").unwrap().into();
                self.state.deferred_writes.lock().push(DeferredWrite {
                    target,
                    gateway_index,
                    status_url,
                });
                "deferred"
            }
            status => {
                assert!(matches!(status, 200 | 429 | 502..=504), "{status} for {target}");
                "rejected or truncated"
            }
        };
        *self.state.response_counts.lock().entry(category).or_default() += 1;
    }
}
