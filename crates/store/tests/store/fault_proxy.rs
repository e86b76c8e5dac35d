//! A TCP proxy that injects faults between the client and Redis.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering::SeqCst};

use seawall_test_support::redis::PASSWORD;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

/// Proxy for a Redis server on loopback. It runs until the test's runtime shuts down.
pub(crate) struct FaultProxy {
    pub(crate) url: String,
    /// Applies to new connections only.
    pub(crate) target_port: AtomicU16,
    /// Forwards the next rate limit or claim script, then disconnects instead of sending its reply.
    pub(crate) drop_next_reply: AtomicBool,
}

impl FaultProxy {
    pub(crate) async fn start(target_port: u16) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("redis://:{PASSWORD}@{}", listener.local_addr().unwrap());
        let proxy =
            Arc::new(Self { url, target_port: target_port.into(), drop_next_reply: false.into() });
        let task_proxy = proxy.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(task_proxy.clone().relay_connection(client));
            }
        });
        proxy
    }

    async fn relay_connection(self: Arc<Self>, mut client: TcpStream) -> std::io::Result<()> {
        let mut server = TcpStream::connect(("127.0.0.1", self.target_port.load(SeqCst))).await?;
        let mut command_buffer = Vec::new();
        let mut reply_buffer = Vec::new();
        let mut should_drop_reply = false;
        loop {
            let byte_count = tokio::select! {
                result = client.read_buf(&mut command_buffer) => result?,
                result = server.read_buf(&mut reply_buffer) => result?,
            };
            if byte_count == 0 || (should_drop_reply && !reply_buffer.is_empty()) {
                return Ok(());
            }
            let command = String::from_utf8_lossy(&command_buffer);
            let is_match = command.contains(":limit:") || command.contains(":claim:");
            should_drop_reply |= is_match && self.drop_next_reply.swap(false, SeqCst);
            server.write_all(&std::mem::take(&mut command_buffer)).await?;
            client.write_all(&std::mem::take(&mut reply_buffer)).await?;
        }
    }
}
