//! Minimal servers: one sends a fixed response, and one relays bytes without parsing them. Their
//! cost is the kernel's, which is a lower bound for any proxy.

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

pub(crate) async fn accept_connections<F: Future + 'static>(
    listener: TcpListener,
    handle_connection: impl Fn(TcpStream) -> F,
) {
    loop {
        let Ok((client, _)) = listener.accept().await else { continue };
        client.set_nodelay(true).ok();
        tokio::task::spawn_local(handle_connection(client));
    }
}

pub(crate) fn build_response(body: &str) -> &'static str {
    format!(
        "HTTP/1.1 200 OK\r\nServer: origin\r\nContent-Type: application/json\r\n\
         Cache-Control: max-age=3600\r\nETag: \"abc123\"\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
    .leak()
}

pub(crate) async fn serve_fixed_response(
    mut client: TcpStream,
    response: &str,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 4096];
    while client.read(&mut buffer).await? > 0 {
        client.write_all(response.as_bytes()).await?;
    }
    Ok(())
}

/// Responds to each request once its body has arrived, which must have a `Content-Length`.
pub(crate) async fn discard_uploads(client: TcpStream) -> std::io::Result<()> {
    let mut client = BufReader::with_capacity(256 * 1024, client);
    let mut line = String::new();
    let mut body_bytes = 0;
    while client.read_line(&mut line).await? > 0 {
        if let Some(value) = line.to_ascii_lowercase().strip_prefix("content-length:") {
            body_bytes = crate::parse_number(value.trim());
        } else if line == "\r\n" {
            tokio::io::copy_buf(&mut (&mut client).take(body_bytes), &mut tokio::io::sink())
                .await?;
            client.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await?;
        }
        line.clear();
    }
    Ok(())
}

pub(crate) async fn relay_connection(
    mut client: TcpStream,
    origin_port: u16,
) -> std::io::Result<()> {
    let mut origin = crate::connect_loopback(origin_port).await?;
    tokio::io::copy_bidirectional(&mut client, &mut origin).await.map(drop)
}
