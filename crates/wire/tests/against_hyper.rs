//! Differential tests against hyper, on seeded input: hyper's client must parse the same responses,
//! and hyper's server the same requests.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use fastrand::Rng;
use http::{HeaderMap, HeaderName, Method, Request, Response};
use http_body::{Body, Frame, SizeHint};
use http_body_util::{BodyExt, Empty, Full};
use hyper_util::rt::TokioIo;
use seawall_wire::{
    BoxError, ConnectTarget, Error, Pool, Protocol, RequestBody, RequestHead, headers,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{spawn_local, yield_now};
use tokio::time::Instant;

fn run_local(test: impl Future<Output = ()>) {
    tokio::runtime::LocalRuntime::new().unwrap().block_on(test);
}

#[derive(Debug, PartialEq)]
struct Message {
    status_or_target: String,
    headers: Vec<(String, Vec<u8>)>,
    body: Bytes,
    trailers: Option<HeaderMap>,
}

async fn read_message(
    status_or_target: String,
    headers: &HeaderMap,
    body: impl Body,
) -> Option<Message> {
    let is_framing = |name: &HeaderName| headers::is_hop_by_hop(name) || name == "content-length";
    let mut sorted_headers: Vec<_> = (headers.iter().filter(|(name, _)| !is_framing(name)))
        .map(|(name, value)| (name.to_string(), value.as_bytes().to_vec()))
        .collect();
    sorted_headers.sort_by(|(left_name, _), (right_name, _)| left_name.cmp(right_name));
    let collected = body.collect().await.ok()?;
    Some(Message {
        status_or_target,
        headers: sorted_headers,
        trailers: collected.trailers().cloned(),
        body: collected.to_bytes(),
    })
}

async fn read_response(response: Response<impl Body>) -> Option<Message> {
    let (head, body) = response.into_parts();
    read_message(head.status.as_str().to_owned(), &head.headers, body).await
}

fn build_head<'a>(method: &'a Method, headers: &'a HeaderMap) -> RequestHead<'a> {
    RequestHead { protocol: Protocol::Http1, headers, ..RequestHead::new(method, "/") }
}

async fn fetch_with_seawall(address: SocketAddr, method: &Method) -> Option<Message> {
    let pool = Pool::new(ConnectTarget::plaintext(address));
    read_response(
        pool.send(&build_head(method, &HeaderMap::new()), None, Instant::now()).await.ok()?,
    )
    .await
}

async fn fetch_with_hyper(address: SocketAddr, method: &Method) -> Option<Message> {
    let stream = TokioIo::new(TcpStream::connect(address).await.unwrap());
    let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
        .allow_spaces_after_header_name_in_responses(true)
        .handshake(stream)
        .await
        .unwrap();
    spawn_local(connection);
    let request = Request::builder().method(method).body(Empty::<Bytes>::new()).unwrap();
    read_response(sender.send_request(request).await.ok()?).await
}

async fn read_head(stream: &mut TcpStream) -> bool {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if !matches!(stream.read_buf(&mut head).await, Ok(1..)) {
            return false;
        }
    }
    true
}

/// Sends `response` to Seawall's client and then to hyper's, in fragments of random size.
async fn fetch_with_both_clients(
    listener: &TcpListener,
    rng: &mut Rng,
    method: &Method,
    response: &[u8],
) -> (Option<Message>, Option<Message>) {
    let address = listener.local_addr().unwrap();
    let serve = async {
        for _ in 0..2 {
            let (mut stream, _) = listener.accept().await.unwrap();
            stream.set_nodelay(true).unwrap();
            read_head(&mut stream).await;
            let mut remaining = response;
            let max_length = 1 + response.len() / rng.usize(1..20);
            while !remaining.is_empty() {
                let fragment =
                    remaining.split_off(..rng.usize(1..=max_length).min(remaining.len())).unwrap();
                let _ = stream.write_all(fragment).await;
                yield_now().await;
            }
        }
    };
    let fetch = async {
        (fetch_with_seawall(address, method).await, fetch_with_hyper(address, method).await)
    };
    let ((), messages) = tokio::join!(serve, fetch);
    messages
}

fn generate_bytes(rng: &mut Rng) -> Vec<u8> {
    let max_length = rng.choice([1, 20, 20, 300, 40_000]).unwrap();
    (0..rng.usize(..max_length)).map(|_| rng.choice(*b"ab0\r\n\xff").unwrap()).collect()
}

fn generate_response(rng: &mut Rng) -> (Method, Vec<u8>) {
    let method = if rng.u8(..8) == 0 { Method::HEAD } else { Method::GET };
    let status = rng.choice([200, 200, 200, 201, 204, 304, 404, 503]).unwrap();
    let framing = rng.choice(["length", "chunked", "close"]).unwrap();
    let version = if framing != "chunked" && rng.u8(..4) == 0 { "1.0" } else { "1.1" };
    let mut text = "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n".repeat(rng.usize(..5) / 3);
    text += &format!("HTTP/{version} {status}{}\r\n", rng.choice([" OK", " ", " So so"]).unwrap());
    for _ in 0..rng.usize(..12) {
        let name = rng.choice(["Set-Cookie", "x-a", "X-B", "ETag", "Keep-Alive"]).unwrap();
        let value = rng.choice(["", "1", " padded\t", "a, b", "\"q\"; é"]).unwrap();
        text += &format!("{name}:{}{value}\r\n", " ".repeat(rng.usize(..3)));
    }
    let mut body = Vec::new();
    match framing {
        "length" => {
            body = generate_bytes(rng);
            text += &format!("Content-Length: {}\r\n", body.len()).repeat(rng.usize(1..3));
        }
        "chunked" => {
            text += rng
                .choice(["Transfer-Encoding: chunked\r\n", "transfer-encoding: Chunked\r\n"])
                .unwrap();
            for data in
                (0..rng.usize(..5)).map(|_| generate_bytes(&mut rng.fork())).collect::<Vec<_>>()
            {
                let extension = rng.choice(["", "", ";a=b", " ;x"]).unwrap();
                body.extend(format!("{:0X}{extension}\r\n.", data.len() + 1).bytes());
                body.extend(data.iter().chain(b"\r\n"));
            }
            body.extend(rng.choice(["0\r\n\r\n", "00\r\nX-Sum: 1\r\n\r\n"]).unwrap().bytes());
        }
        _ => body = generate_bytes(rng),
    }
    if method == Method::HEAD || matches!(status, 204 | 304) {
        body.clear();
    }
    (method, [text.as_bytes(), b"\r\n", &body].concat())
}

#[test]
fn valid_responses_parse_identically_to_hyper() {
    run_local(async {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        for seed in 0..600 {
            let mut rng = Rng::with_seed(seed);
            let (method, response) = generate_response(&mut rng);
            let (actual, expected) =
                fetch_with_both_clients(&listener, &mut rng, &method, &response).await;
            assert!(
                actual.is_some() && actual == expected,
                "seed {seed}: {actual:?} != {expected:?}"
            );
        }
    });
}

#[test]
fn corrupted_response_is_rejected_or_parses_identically_to_hyper() {
    run_local(async {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut rejected_count = 0;
        for seed in 0..1500 {
            let mut rng = Rng::with_seed(seed);
            let (method, mut response) = generate_response(&mut rng);
            let index = rng.usize(..response.len().min(400));
            let byte = rng.choice(*b"\r\n :;0f-\0");
            match rng.u8(..4) {
                0 => response.truncate(rng.usize(..response.len())),
                1 => response.insert(index, byte.unwrap()),
                2 => response[index] = byte.unwrap(),
                _ => drop(response.remove(index)),
            }
            let (actual, expected) =
                fetch_with_both_clients(&listener, &mut rng, &method, &response).await;
            assert!(
                actual.is_none() || actual == expected,
                "seed {seed}: {actual:?} != {expected:?}"
            );
            rejected_count += usize::from(actual.is_none());
        }
        assert!((300..1200).contains(&rejected_count), "{rejected_count} responses were rejected");
    });
}

struct FrameSequence {
    frames: VecDeque<Frame<Bytes>>,
    size_hint: SizeHint,
}

impl Body for FrameSequence {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Poll::Ready(self.frames.pop_front().map(Ok))
    }

    fn size_hint(&self) -> SizeHint {
        self.size_hint
    }
}

#[test]
fn hyper_parses_sequential_requests_on_one_connection() {
    run_local(async {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let pool = Pool::new(ConnectTarget::plaintext(listener.local_addr().unwrap()));
        let (message_sender, mut message_receiver) = tokio::sync::mpsc::unbounded_channel();
        spawn_local(async move {
            let service = hyper::service::service_fn(async |request: Request<_>| {
                let (head, body) = request.into_parts();
                message_sender
                    .send(read_message(head.uri.to_string(), &head.headers, body).await)
                    .unwrap();
                Ok::<_, BoxError>(Response::new(Full::new(Bytes::from("ok"))))
            });
            let (stream, _) = listener.accept().await.unwrap();
            let stream = TokioIo::new(stream);
            drop(listener);
            hyper::server::conn::http1::Builder::new().serve_connection(stream, service).await
        });
        for seed in 0..300 {
            let mut rng = Rng::with_seed(seed);
            let fragments: Vec<_> = (0..rng.usize(..6)).map(|_| generate_bytes(&mut rng)).collect();
            let body = Bytes::from(fragments.concat());
            let mut frames: VecDeque<_> =
                fragments.into_iter().map(|fragment| Frame::data(fragment.into())).collect();
            let exact_size = rng.bool().then(|| SizeHint::with_exact(body.len() as u64));
            let mut headers = HeaderMap::new();
            headers.insert("x-seed", seed.into());
            let trailers = (exact_size.is_none() && rng.bool()).then(|| headers.clone());
            frames.extend(trailers.clone().map(Frame::trailers));
            headers.insert("content-length", 7.into());
            let request_body: RequestBody =
                Box::pin(FrameSequence { frames, size_hint: exact_size.unwrap_or_default() });
            let head = RequestHead {
                query: Some("a=%20"),
                host: Some("h"),
                ..build_head(&Method::PUT, &headers)
            };
            pool.send(&head, Some(request_body), Instant::now())
                .await
                .unwrap()
                .collect()
                .await
                .unwrap();

            let expected_headers =
                vec![("host".into(), b"h".into()), ("x-seed".into(), seed.to_string().into())];
            let expected = Message {
                status_or_target: "/?a=%20".into(),
                headers: expected_headers,
                body,
                trailers,
            };
            assert_eq!(message_receiver.recv().await.unwrap(), Some(expected), "seed {seed}");
        }
    });
}

/// Sends two requests to an endpoint that always sends `response`. Returns the result of the first
/// request and the number of connections used.
async fn send_two_requests(response: &'static str) -> (Result<(), Error>, usize) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let pool = Pool::new(ConnectTarget::plaintext(listener.local_addr().unwrap()));
    let connections = Rc::new(std::cell::Cell::new(0));
    let counter = connections.clone();
    spawn_local(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            counter.set(counter.get() + 1);
            spawn_local(async move {
                while read_head(&mut stream).await {
                    let _ = stream.write_all(response.as_bytes()).await;
                }
            });
        }
    });
    let send_get = async || {
        let response =
            pool.send(&build_head(&Method::GET, &HeaderMap::new()), None, Instant::now()).await;
        response?.collect().await.map(drop)
    };
    let first_result = send_get().await;
    let _ = send_get().await;
    (first_result, connections.get())
}

#[test]
fn connection_is_reused_only_after_a_clean_keep_alive_response() {
    run_local(async {
        for (response, expected_connection_count) in [
            ("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok", 1),
            ("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n", 1),
            ("HTTP/1.0 200 OK\r\nConnection: Keep-Alive\r\nContent-Length: 0\r\n\r\n", 1),
            ("HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n", 2),
            ("HTTP/1.1 200 OK\r\nConnection: a, close\r\nContent-Length: 0\r\n\r\n", 2),
            ("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nokHTTP/1.1 200 OK\r\n\r\n", 2),
            ("HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\n", 2),
        ] {
            let (first_result, connection_count) = send_two_requests(response).await;
            assert_eq!(
                (first_result.is_ok(), connection_count),
                (true, expected_connection_count),
                "{response:?}"
            );
        }
    });
}

#[test]
fn ambiguous_response_is_rejected() {
    run_local(async {
        for response in [
            "HTTP/1.1 200 OK\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
            "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nok",
            "HTTP/1.1 200 OK\r\nContent-Length: +2\r\n\r\nok",
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
            "HTTP/1.0 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n\r\n\r\n",
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;\nx\r\nx\r\n0\r\n\r\n",
            "HTTP/1.1 200 OK\r\nX-A: 1\r\n folded\r\nContent-Length: 0\r\n\r\n",
            "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n",
        ] {
            let (first_result, connection_count) = send_two_requests(response).await;
            assert!(
                matches!(first_result, Err(Error::MalformedResponse(_))) && connection_count == 2,
                "{response:?}"
            );
        }
    });
}
