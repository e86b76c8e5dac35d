//! Fuzzes the HTTP/1 request parser.

#![no_main]

use std::future::poll_fn;

use http_body_util::BodyExt;
use seawall_wire::{BufferedStream, RequestReader, Stream};
use tokio::io::AsyncWriteExt;
use tokio::runtime::LocalRuntime;

thread_local!(static RUNTIME: LocalRuntime = LocalRuntime::new().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    RUNTIME.with(|runtime| runtime.block_on(parse_requests(bytes)));
});

/// The first byte selects the size of the fragments, and whether bodies are read or discarded.
async fn parse_requests(bytes: &[u8]) {
    let Some((&mode, input)) = bytes.split_first() else { return };
    let (mut client, server) = tokio::net::UnixStream::pair().unwrap();
    let send = async move {
        for fragment in input.chunks(usize::from(mode).pow(2) + 1) {
            let _ = client.write_all(fragment).await;
            tokio::task::yield_now().await;
        }
    };
    let receive = async move {
        let reader = RequestReader::new(BufferedStream::new(Stream::Plain(server.into())));
        let mut body_bytes = 0;
        while let Ok(Some(received)) = poll_fn(|cx| reader.poll_request(cx)).await {
            if mode.is_multiple_of(2) {
                body_bytes +=
                    received.request.collect().await.map_or(0, |body| body.to_bytes().len());
            } else {
                drop(received);
            }
            if !poll_fn(|cx| reader.poll_body_end(cx, true)).await {
                break;
            }
        }
        body_bytes
    };
    let ((), body_bytes) = tokio::join!(send, receive);
    assert!(body_bytes <= input.len());
}
