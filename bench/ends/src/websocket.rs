//! An echo server and its clients, for the cost of relaying WebSocket messages.

use std::io;
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

const CLIENT_COUNT: usize = 128;
const DURATION: Duration = Duration::from_secs(1);

/// The key and its digest are the example in RFC 6455.
const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: site\r\nConnection: upgrade\r\n\
    Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
    Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n";
const RESPONSE: &[u8] = b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\n\
    Upgrade: websocket\r\nSec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n\r\n";

pub(crate) async fn echo_messages(mut client: TcpStream) -> io::Result<u64> {
    if client.read(&mut [0; 4096]).await? > 0 {
        client.write_all(RESPONSE).await?;
    }
    let (mut reader, mut writer) = client.split();
    tokio::io::copy(&mut reader, &mut writer).await
}

/// Prints the number of round trips in the form that wrk uses.
pub(crate) async fn run_clients(port: u16) {
    let deadline = Instant::now() + DURATION;
    let mut clients = JoinSet::new();
    for _ in 0..CLIENT_COUNT {
        clients.spawn_local(send_messages(port, deadline));
    }
    let total: io::Result<u64> = clients.join_all().await.into_iter().sum();
    println!("{} requests in {DURATION:?}", total.expect("a WebSocket connection failed"));
}

async fn send_messages(port: u16, deadline: Instant) -> io::Result<u64> {
    let mut stream = crate::connect_loopback(port).await?;
    stream.write_all(REQUEST).await?;
    let mut head = [0; 4096];
    let length = stream.read(&mut head).await?;
    assert!(head.starts_with(b"HTTP/1.1 101") && head[..length].ends_with(b"\r\n\r\n"));
    // A masked binary frame with 100 bytes.
    let mut frame = [0; 106];
    frame[..2].copy_from_slice(&[0x82, 0x80 | 100]);
    let mut round_trip_count = 0;
    while Instant::now() < deadline {
        stream.write_all(&frame).await?;
        stream.read_exact(&mut frame).await?;
        round_trip_count += 1;
    }
    Ok(round_trip_count)
}
