//! Fuzzes the HTTP/1 response parser.

#![no_main]

use std::sync::LazyLock;
use std::time::Duration;

use http::{HeaderMap, Method};
use http_body_util::BodyExt;
use seawall_wire::{Address, ConnectTarget, Pool, Protocol, RequestHead};
use tokio::io::AsyncWriteExt;
use tokio::runtime::LocalRuntime;

static TEMP_DIRECTORY: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

thread_local!(static RUNTIME: LocalRuntime = LocalRuntime::new().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    RUNTIME.with(|runtime| runtime.block_on(parse_response(bytes)));
});

async fn parse_response(bytes: &[u8]) {
    let path = TEMP_DIRECTORY.path().join("socket");
    let _ = std::fs::remove_file(&path);
    let listener = tokio::net::UnixListener::bind(&path).unwrap();
    let address = Address::Unix(path);
    let connect_timeout = Duration::from_secs(5);
    let pool =
        Pool::new(ConnectTarget { address, authority: "app".into(), tls: None, connect_timeout });
    let server = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        let _ = stream.write_all(bytes).await;
        let _ = stream.shutdown().await;
        stream
    };
    let method = Method::GET;
    let headers = HeaderMap::new();
    let head = RequestHead {
        protocol: Protocol::Http1,
        headers: &headers,
        ..RequestHead::new(&method, "/")
    };
    let client = async {
        let response = pool.send(&head, None, tokio::time::Instant::now()).await.ok()?;
        Some(response.collect().await.ok()?.to_bytes().len())
    };
    let (_stream, body_length) = tokio::join!(server, client);
    assert!(body_length < Some(bytes.len()));
}
