//! Differential tests of the HTTP/1 server side, on seeded input: hyper's server must parse the same
//! requests, and hyper's client the responses.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;

use bytes::Bytes;
use fastrand::Rng;
use http::{HeaderMap, Request, Response, header};
use http_body::Body;
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;
use seawall_wire::{
    BoxError, BufferedStream, ReceivedRequest, RequestReader, ResponseWriter, Stream,
};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::runtime::LocalRuntime;
use tokio::task::{spawn_local, yield_now};

#[derive(Debug, PartialEq)]
struct ParsedRequest {
    request_line: String,
    headers: HeaderMap,
    body: Bytes,
    trailers: HeaderMap,
}

async fn read_request(request: Request<impl Body>) -> Option<ParsedRequest> {
    let (mut head, body) = request.into_parts();
    head.headers.remove(header::CONNECTION);
    head.headers.remove(header::TRANSFER_ENCODING);
    let collected = body.collect().await.ok()?;
    Some(ParsedRequest {
        request_line: format!("{} {} {:?}", head.method, head.uri, head.version),
        headers: head.headers,
        trailers: collected.trailers().cloned().unwrap_or_default(),
        body: collected.to_bytes(),
    })
}

/// Returns a socket that receives `input` in fragments of random size, and then its end.
fn open_input(input: &[u8], mut rng: Rng) -> UnixStream {
    let (mut client, server) = UnixStream::pair().unwrap();
    let mut input = Bytes::copy_from_slice(input);
    spawn_local(async move {
        let max_length = 1 + input.len() / rng.usize(1..60);
        while !input.is_empty() {
            let fragment = input.split_to(rng.usize(1..=max_length).min(input.len()));
            let _ = client.write_all(&fragment).await;
            yield_now().await;
        }
        let _ = client.shutdown().await;
        tokio::io::copy(&mut client, &mut tokio::io::sink()).await
    });
    server
}

async fn parse_with_seawall(socket: UnixStream) -> Vec<ParsedRequest> {
    let reader = RequestReader::new(BufferedStream::new(Stream::Plain(socket.into())));
    let mut requests = Vec::new();
    while let Ok(Some(received)) = poll_fn(|cx| reader.poll_request(cx)).await {
        requests.extend(read_request(received.request).await);
        if !received.options.keep_alive || !poll_fn(|cx| reader.poll_body_end(cx, true)).await {
            break;
        }
    }
    requests
}

async fn parse_with_hyper(socket: UnixStream) -> Vec<ParsedRequest> {
    let requests = Rc::new(RefCell::new(Vec::new()));
    let service = hyper::service::service_fn(async |request| {
        let request = read_request(request).await.ok_or("invalid body")?;
        requests.borrow_mut().push(request);
        Ok::<_, BoxError>(Response::new(Empty::<Bytes>::new()))
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    let _ = builder.half_close(true).serve_connection(TokioIo::new(socket), service).await;
    requests.take()
}

fn generate_data(rng: &mut Rng) -> Vec<u8> {
    let max_length = rng.choice([2, 20, 20, 300, 40_000]).unwrap();
    (0..rng.usize(1..max_length)).map(|_| rng.choice(*b"ab0\r\n\xff").unwrap()).collect()
}

fn generate_request(rng: &mut Rng) -> Vec<u8> {
    let method = rng.choice(["GET", "POST", "PUT", "PURGE"]).unwrap();
    let target = rng.choice(["/", "/a/b?c=%20&d", "http://h/x", "/é"]).unwrap();
    let framing = rng.choice(["none", "length", "chunked"]).unwrap();
    let is_http10 = framing != "chunked" && rng.u8(..6) == 0;
    let version = if is_http10 { "1.0\r\nConnection: Keep-Alive" } else { "1.1" };
    let mut text = format!("{}{method} {target} HTTP/{version}\r\n", "\r\n".repeat(rng.usize(..2)));
    for _ in 0..rng.usize(..8) {
        let name = rng.choice(["Host", "Cookie", "x-a", "X-B"]).unwrap();
        let value = rng.choice(["", "1", " padded\t", "a, b", "\"q\"; é"]).unwrap();
        text += &format!("{name}:{}{value}\r\n", " ".repeat(rng.usize(..3)));
    }
    let mut body = Vec::new();
    if framing == "length" {
        body = generate_data(rng);
        text += &format!("Content-Length: {}\r\n", body.len()).repeat(rng.usize(1..3));
    } else if framing == "chunked" {
        text += rng
            .choice(["Transfer-Encoding: chunked\r\n", "transfer-encoding: Chunked\r\n"])
            .unwrap();
        for _ in 0..rng.usize(..4) {
            let data = generate_data(rng);
            let extension = rng.choice(["", "", ";a=b", " ;x"]).unwrap();
            body.extend(format!("{:X}{extension}\r\n", data.len()).bytes());
            body.extend(data.iter().chain(b"\r\n"));
        }
        body.extend(rng.choice(["0\r\n\r\n", "00\r\nX-Sum: 1\r\n\r\n"]).unwrap().bytes());
    }
    [text.as_bytes(), b"\r\n", &body].concat()
}

/// Returns what Seawall and hyper parse from the same input.
async fn parse_with_both(input: &[u8], rng: &mut Rng) -> [Vec<ParsedRequest>; 2] {
    let actual = parse_with_seawall(open_input(input, rng.fork())).await;
    [actual, parse_with_hyper(open_input(input, rng.fork())).await]
}

#[test]
fn pipelined_requests_parse_identically_to_hyper() {
    LocalRuntime::new().unwrap().block_on(async {
        for seed in 0..400 {
            let rng = &mut Rng::with_seed(seed);
            let input = [(); 3].map(|()| generate_request(rng)).concat();
            let [actual, expected] = parse_with_both(&input, rng).await;
            assert!(actual.len() == 3 && actual == expected, "seed {seed}: {actual:?}");
        }
    });
}

#[test]
fn corrupted_input_yields_a_prefix_of_what_hyper_parses() {
    LocalRuntime::new().unwrap().block_on(async {
        let mut incomplete_count = 0;
        for seed in 0..2000 {
            let rng = &mut Rng::with_seed(seed);
            let mut input = [(); 2].map(|()| generate_request(rng)).concat();
            let index = rng.usize(..input.len().min(300));
            let byte = rng.choice(*b"\r\n :;,0f-\0").unwrap();
            match rng.u8(..4) {
                0 => input.truncate(index),
                1 => input.insert(index, byte),
                2 => input[index] = byte,
                _ => drop(input.remove(index)),
            }
            let [actual, expected] = parse_with_both(&input, rng).await;
            assert!(expected.starts_with(&actual), "seed {seed}: {actual:?} != {expected:?}");
            incomplete_count += usize::from(actual.len() < 2);
        }
        assert!((600..1800).contains(&incomplete_count), "{incomplete_count} were cut short");
    });
}

/// Responds to each request with its own body, in the same framing.
async fn serve_echo(socket: UnixStream) {
    let mut stream = BufferedStream::new(Stream::Plain(socket.into()));
    let reader = RequestReader::new(stream.clone());
    while let Ok(Some(ReceivedRequest { request, options })) =
        poll_fn(|cx| reader.poll_request(cx)).await
    {
        let mut writer = ResponseWriter::new(&stream, Response::new(request.into_body()), options);
        poll_fn(|cx| writer.poll_write(&mut stream, cx)).await.unwrap();
        stream.flush().await.unwrap();
    }
}

#[test]
fn hyper_parses_sequential_responses_on_one_connection() {
    LocalRuntime::new().unwrap().block_on(async {
        let (client, server) = UnixStream::pair().unwrap();
        spawn_local(serve_echo(server));
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(client)).await.unwrap();
        spawn_local(connection);
        for seed in 0..200 {
            let rng = &mut Rng::with_seed(seed);
            let expected = Bytes::from(generate_data(rng).repeat(rng.usize(..8)));
            let mut request = Request::post("/");
            if rng.bool() {
                request = request.header(header::TRANSFER_ENCODING, "chunked");
            }
            sender.ready().await.unwrap();
            let request = request.body(http_body_util::Full::new(expected.clone())).unwrap();
            let response = sender.send_request(request).await.unwrap();
            assert!(response.headers().contains_key(header::DATE));
            assert!(response.collect().await.unwrap().to_bytes() == expected, "seed {seed}");
        }
    });
}
