//! Frame-level tests of HTTP/2, downstream and upstream.

use std::net::SocketAddr;

use bytes::Bytes;
use h2::client::SendRequest;
use http::{HeaderMap, Request, Response, StatusCode};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

use crate::support::{
    ConfigBuilder, Gateway, MockUpstream, TEST_TIMEOUT, allocate_address, build_response,
};
use crate::{bodies, headers, resource_limits};

pub(crate) async fn connect_http2(gateway: &Gateway) -> SendRequest<Bytes> {
    let stream = TcpStream::connect(gateway.address).await.unwrap();
    let (sender, connection) = h2::client::handshake(stream).await.unwrap();
    tokio::spawn(connection);
    sender
}

pub(crate) fn build_request(path: &str, headers: &[(&str, &str)]) -> Request<()> {
    let mut builder = Request::builder().uri(format!("http://test{path}"));
    for &(name, value) in headers {
        builder = builder.header(name, value);
    }
    builder.body(()).unwrap()
}

pub(crate) async fn send_request(
    client: &SendRequest<Bytes>,
    request: Request<()>,
) -> Result<Response<h2::RecvStream>, h2::Error> {
    let mut sender = client.clone().ready().await?;
    let (response, _) = sender.send_request(request, true)?;
    response.await
}

pub(crate) async fn read_body(body: &mut h2::RecvStream) -> Result<Vec<u8>, h2::Error> {
    let mut bytes = Vec::new();
    while let Some(data) = body.data().await.transpose()? {
        body.flow_control().release_capacity(data.len())?;
        bytes.extend(data);
    }
    Ok(bytes)
}

pub(crate) const GRPC_HEADERS: [(&str, &str); 2] =
    [("content-type", "application/grpc"), ("te", "trailers")];

/// Starts an HTTP/2 upstream. Returns its address, and a channel of the request heads it receives.
pub(crate) async fn start_http2_upstream()
-> (SocketAddr, mpsc::UnboundedReceiver<http::request::Parts>) {
    let listener = TcpListener::bind(allocate_address()).await.unwrap();
    let address = listener.local_addr().unwrap();
    let (head_sender, head_receiver) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let mut connection_tasks = Vec::new();
        while let Ok((stream, _)) = listener.accept().await {
            let mut connection = h2::server::handshake(stream).await.unwrap();
            let head_sender = head_sender.clone();
            connection_tasks.push(tokio::spawn(async move {
                let mut pending_responses = Vec::new();
                while let Some(Ok((request, mut responder))) = connection.accept().await {
                    let (head, _) = request.into_parts();
                    let build_grpc_status =
                        |code| HeaderMap::from_iter([("grpc-status".parse().unwrap(), code)]);
                    let mut response = Response::new(());
                    match head.uri.path() {
                        "/missing" => {
                            *response.headers_mut() = build_grpc_status(5.into());
                            responder.send_response(response, true).unwrap();
                        }
                        "/hang" => pending_responses.push(responder),
                        path => {
                            let code = if path == "/internal" { 13 } else { 0 };
                            let mut body = responder.send_response(response, false).unwrap();
                            body.send_data(Bytes::from("message"), false).unwrap();
                            body.send_trailers(build_grpc_status(code.into())).unwrap();
                        }
                    }
                    let _ = head_sender.send(head);
                }
            }));
        }
    });
    (address, head_receiver)
}

#[tokio::test]
async fn grpc_trailers_and_trailers_only_responses_are_preserved() {
    let (upstream_address, mut received_heads) = start_http2_upstream().await;
    let gateway = Gateway::start_with_upstream(&upstream_address);
    let client = connect_http2(&gateway).await;
    let mut body =
        send_request(&client, build_request("/ok", &GRPC_HEADERS)).await.unwrap().into_body();
    assert_eq!(read_body(&mut body).await.unwrap(), b"message");
    assert_eq!(body.trailers().await.unwrap().unwrap()["grpc-status"], "0");
    let head = received_heads.recv().await.unwrap();
    assert_eq!(
        (head.uri.to_string(), &head.headers["te"]),
        ("http://test/ok".into(), &"trailers".parse().unwrap())
    );
    assert!(!head.headers.contains_key("grpc-timeout"));

    let trailers_only =
        send_request(&client, build_request("/missing", &GRPC_HEADERS)).await.unwrap();
    assert!(trailers_only.headers()["grpc-status"] == "5" && trailers_only.body().is_end_stream());
}

#[tokio::test]
async fn grpc_timeout_is_propagated_and_expires_as_deadline_exceeded() {
    let (upstream_address, mut received_heads) = start_http2_upstream().await;
    let gateway = Gateway::start_with_upstream(&upstream_address);
    let client = connect_http2(&gateway).await;
    let response =
        send_request(&client, build_request("/hang", &[GRPC_HEADERS[0], ("grpc-timeout", "1S")]))
            .await
            .unwrap();
    assert!(
        response.status() == 200
            && response.headers()["grpc-status"] == "4"
            && response.body().is_end_stream()
    );
    let forwarded_timeout = received_heads.recv().await.unwrap().headers["grpc-timeout"].clone();
    assert!(
        forwarded_timeout.to_str().unwrap().strip_suffix('m').unwrap().parse::<u32>().unwrap()
            <= 1000
    );
}

#[tokio::test]
async fn http1_clients_reach_an_http2_upstream() {
    let (upstream_address, mut received_heads) = start_http2_upstream().await;
    let gateway = ConfigBuilder::new(&upstream_address).upstream("protocol = 'http2'").start();
    let response = tokio::task::spawn_blocking(move || {
        gateway.send_request("GET /a?b", &["Connection: keep-alive"])
    });
    assert_eq!(response.await.unwrap().get_body_text(), "message");
    assert_eq!(received_heads.recv().await.unwrap().uri, "http://test/a?b");
}

#[tokio::test]
async fn cookie_headers_are_joined_and_set_cookie_headers_stay_separate() {
    let upstream = headers::start_cookie_upstream();
    let gateway = ConfigBuilder::new(&upstream).route("response_headers.remove = 'server'").start();
    let request = build_request("/", &[("cookie", "a=1"), ("cookie", "b=2")]);
    let response = send_request(&connect_http2(&gateway).await, request).await.unwrap();
    assert!(response.headers().get_all("set-cookie").iter().eq(headers::SET_COOKIE_VALUES));
    let upstream_request = upstream.get_last_request();
    assert_eq!(
        (upstream_request.get_header("cookie"), upstream_request.get_header("host")),
        (Some("a=1; b=2"), Some("test"))
    );
}

#[tokio::test]
async fn upload_without_content_length_is_reframed() {
    let upstream = MockUpstream::start_echo();
    let gateway = Gateway::start_with_upstream(&upstream);
    let request = Request::put("http://test/").body(()).unwrap();
    let (response, mut body) = connect_http2(&gateway).await.send_request(request, false).unwrap();
    body.send_data(bodies::generate_body(3_000_000).into(), true).unwrap();
    assert!(
        read_body(response.await.unwrap().body_mut()).await.unwrap()
            == bodies::generate_body(3_000_000)
    );
}

#[tokio::test]
async fn truncated_response_resets_its_stream() {
    let upstream = bodies::start_truncating_upstream();
    let gateway = ConfigBuilder::new(&upstream).upstream("idle_timeout = '200ms'").start();
    let client = connect_http2(&gateway).await;
    for path in ["/close", "/stall"] {
        let read_response = async {
            read_body(send_request(&client, build_request(path, &[])).await?.body_mut()).await
        };
        assert!(read_response.await.unwrap_err().is_reset(), "{path}");
    }
}

#[tokio::test]
async fn head_and_stream_limits_are_enforced_without_closing_the_connection() {
    let upstream = resource_limits::start_large_header_upstream();
    let gateway = Gateway::start_with_upstream(&upstream);
    let client = connect_http2(&gateway).await;
    let get_status = async |headers: &[_]| {
        send_request(&client, build_request("/32768", headers)).await.unwrap().status()
    };
    let large_cookie = "c".repeat(32_768);
    let oversized_cookie = "c".repeat(81_920);
    assert_eq!(
        get_status(&[("cookie", &*oversized_cookie)]).await,
        StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE
    );
    for header in [("host", "another"), ("x-padded", " a")] {
        let error = send_request(&client, build_request("/", &[header])).await.unwrap_err();
        assert!(error.is_reset() && error.reason() == Some(h2::Reason::PROTOCOL_ERROR), "{error}");
    }
    assert_eq!(gateway.get_metric("requests_total", "malformed_request"), 2.0);
    assert_eq!(
        (get_status(&[("cookie", &*large_cookie)]).await, upstream.count_requests()),
        (StatusCode::OK, 1)
    );
    assert_eq!(client.current_max_send_streams(), 256);
}

#[tokio::test]
async fn client_that_sends_no_window_update_is_disconnected() {
    let upstream = MockUpstream::new(|_| build_response(200, &[], vec![0; 8 << 20]));
    let gateway = ConfigBuilder::new(&upstream)
        .global("clients.idle_timeout = '1s'\nclients.stall_timeout = '300ms'")
        .start();
    let _unread_response =
        send_request(&connect_http2(&gateway).await, build_request("/", &[])).await.unwrap();
    tokio::task::spawn_blocking(move || gateway.wait_for_metric("connections", "", 0.0))
        .await
        .unwrap();
}

/// An idle connection gets only one second to close during a drain, so a blocked response must not
/// count as idle.
#[tokio::test]
async fn connection_is_not_idle_while_a_response_is_blocked_by_flow_control() {
    let format_route =
        |size| format!("[[route]]\npath = '/{size}'\nrespond.body = '{}'\n", "a".repeat(size));
    let routes = [10, 100_000].map(format_route).concat();
    let gateway = Gateway::start(&format!("clients.stall_timeout = '500ms'\n{routes}"));
    let get_body_length = async |client, path| {
        read_body(send_request(client, build_request(path, &[])).await.unwrap().body_mut())
            .await
            .unwrap()
            .len()
    };
    let [small_client, large_client, stalled_client] = [
        connect_http2(&gateway).await,
        connect_http2(&gateway).await,
        connect_http2(&gateway).await,
    ];
    assert_eq!(
        (
            get_body_length(&small_client, "/10").await,
            get_body_length(&large_client, "/100000").await
        ),
        (10, 100_000)
    );
    let mut stalled_body =
        send_request(&stalled_client, build_request("/100000", &[])).await.unwrap().into_body();
    let read_until_reset = async { while stalled_body.data().await.unwrap().is_ok() {} };
    tokio::time::timeout(TEST_TIMEOUT, read_until_reset).await.unwrap();
    assert_eq!(
        (get_body_length(&small_client, "/10").await, get_body_length(&large_client, "/10").await),
        (10, 10)
    );
}

#[tokio::test]
async fn reset_upload_never_appears_complete_to_the_upstream() {
    let (result_sender, mut read_results) = mpsc::unbounded_channel();
    let upstream = MockUpstream::with_handler(move |connection, head, _| {
        result_sender.send(connection.read_chunk().is_some()).is_ok()
            && result_sender.send(connection.read_body(head).is_complete).is_ok()
    });
    let gateway = ConfigBuilder::new(&upstream).route("buffering = 'off'").start();
    let request = Request::post("http://test/").body(()).unwrap();
    let (_response, mut body) = connect_http2(&gateway).await.send_request(request, false).unwrap();
    body.send_data("half".into(), false).unwrap();
    assert_eq!(read_results.recv().await, Some(true));
    body.send_reset(h2::Reason::NO_ERROR);
    assert_eq!(read_results.recv().await, Some(false));
}

#[tokio::test]
async fn malformed_upload_is_not_attributed_to_an_http2_upstream() {
    let (upstream_address, mut received_heads) = start_http2_upstream().await;
    let gateway = ConfigBuilder::new(&upstream_address)
        .upstream("protocol = 'http2'")
        .route("buffering = 'off'")
        .start();
    let mut client = gateway.connect();
    client.send_request_head("POST /hang", &["Transfer-Encoding: chunked"]);
    received_heads.recv().await.unwrap();
    client.send_bytes("no size\r\n");
    let response = tokio::task::spawn_blocking(move || client.read_response()).await.unwrap();
    assert_eq!(response.get_refusal(), (400, "bad_body"));
}

#[tokio::test]
async fn request_trailers_reach_an_http1_upstream_despite_a_content_length() {
    // Responds with the body and with the trailer, which the mock adds to the headers.
    let upstream = MockUpstream::new(|request| {
        let checksum = request.get_header("x-checksum").unwrap_or("none");
        build_response(200, &[], format!("{} {checksum}", request.body.len()))
    });
    let gateway = ConfigBuilder::new(&upstream).route("dedupe = {}").start();
    let client = connect_http2(&gateway).await;
    let send_upload = async |length: usize, header: (&str, &str), has_trailers: bool| {
        let mut head = build_request("/", &[("content-length", &length.to_string()), header]);
        *head.method_mut() = http::Method::POST;
        let mut sender = client.clone().ready().await.unwrap();
        let (response, mut body) = sender.send_request(head, false).unwrap();
        body.send_data(vec![b'x'; length].into(), !has_trailers).unwrap();
        if has_trailers {
            let trailers = [("x-checksum".parse().unwrap(), 7.into())];
            body.send_trailers(HeaderMap::from_iter(trailers)).unwrap();
        }
        String::from_utf8(read_body(response.await.unwrap().body_mut()).await.unwrap()).unwrap()
    };
    assert_eq!(send_upload(5, ("accept", "*/*"), true).await, "5 7");
    assert_eq!(send_upload(200_000, ("trailer", "x-checksum"), true).await, "200000 7");
    assert_eq!(send_upload(200_000, ("idempotency-key", "k"), true).await, "200000 7");
    assert_eq!(send_upload(5, ("accept", "*/*"), false).await, "5 none");
    assert_eq!(upstream.get_last_request().get_header("content-length"), Some("5"));
}

#[tokio::test]
async fn http2_client_gets_100_continue_and_early_hints() {
    let upstream = MockUpstream::with_handler(|connection, head, _| {
        let body = connection.read_body(head).body;
        connection.send_bytes("HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n");
        connection.send_bytes(build_response(200, &[], body));
        true
    });
    let gateway = Gateway::start_with_upstream(&upstream);
    let mut request = build_request("/", &[("expect", "100-continue")]);
    *request.method_mut() = http::Method::POST;
    let (mut response, mut body) =
        connect_http2(&gateway).await.send_request(request, false).unwrap();
    let mut read_interim = async || {
        let interim = std::future::poll_fn(|cx| response.poll_informational(cx));
        tokio::time::timeout(TEST_TIMEOUT, interim).await.unwrap().unwrap().unwrap()
    };
    assert_eq!(read_interim().await.status(), 100);
    body.send_data("upload".into(), true).unwrap();
    assert_eq!(read_interim().await.headers()["link"], "</a.css>");
    assert_eq!(read_body(response.await.unwrap().body_mut()).await.unwrap(), b"upload");
}
