//! An upstream whose responses identify their requests, so that a client can verify each one.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::Mutex;

use super::SoakState;
use crate::support::{HttpMessage, MockUpstream, RawConnection, build_response, wait_until};

/// The body of an upload, a stream or a compressible response repeats its signature this often.
pub(super) const REPEAT_COUNT: usize = 2000;
const CHUNK_COUNT: usize = 8;
const CHUNK_GAP: Duration = Duration::from_millis(3);
/// For this long, a request for `/pool` holds the upstream's only worker.
const SERVICE_TIME: Duration = Duration::from_millis(10);

/// The text that identifies a request and its caller.
pub(super) fn format_signature(target: &str, api_key: &str) -> String {
    format!("{target} {api_key};")
}

pub(super) fn start_upstream(address: SocketAddr, state: &Arc<SoakState>) -> MockUpstream {
    let state = state.clone();
    let worker = Mutex::new(());
    let handler = move |connection: &mut RawConnection, head, _| {
        let request = connection.read_body(head);
        request.is_complete && handle_request(&state, &worker, connection, &request)
    };
    MockUpstream::start_at(address, RawConnection::from_transport, Arc::new(handler))
}

/// Returns whether the whole response was sent.
fn handle_request(
    state: &SoakState,
    worker: &Mutex<()>,
    connection: &mut RawConnection,
    request: &HttpMessage,
) -> bool {
    let target = request.get_target();
    let resource = target.split('/').nth(1).unwrap();
    if resource == "orders" {
        *state.execution_counts.lock().entry(target.into()).or_default() += 1;
    }
    wait_until("the upstream is resumed", || !state.is_upstream_paused.load(SeqCst));
    let signature = format_signature(target, request.get_header("x-api-key").unwrap_or_default());
    let body = match resource {
        "stream" => return send_stream(connection, &signature),
        "upload" => request.get_body_text(),
        "text" => signature.repeat(REPEAT_COUNT),
        "pool" => {
            let _worker = worker.lock();
            std::thread::sleep(SERVICE_TIME);
            signature
        }
        _ => signature,
    };
    connection.send_bytes(build_response(200, &["Content-Type: text/plain"], body))
}

fn send_stream(connection: &mut RawConnection, signature: &str) -> bool {
    let data = signature.repeat(REPEAT_COUNT / CHUNK_COUNT);
    let chunk = format!("{:x}\r\n{data}\r\n", data.len());
    connection.send_bytes("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        && (0..CHUNK_COUNT).all(|_| {
            std::thread::sleep(CHUNK_GAP);
            connection.send_bytes(&chunk)
        })
        && connection.send_bytes("0\r\n\r\n")
}
