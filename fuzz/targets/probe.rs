//! Fuzzes the parsers of a dependency node's responses. The first byte selects the protocol.

#![no_main]

use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::runtime::LocalRuntime;

const URL_PREFIXES: [&str; 5] =
    ["mysql://user:secret@", "postgres://user:secret@", "redis://", "kafka://", "tcp://"];

thread_local!(static RUNTIME: LocalRuntime = LocalRuntime::new().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let [selector, response @ ..] = bytes {
        let url_prefix = URL_PREFIXES[usize::from(*selector) % URL_PREFIXES.len()];
        RUNTIME.with(|runtime| runtime.block_on(probe_node(url_prefix, response)));
    }
});

async fn probe_node(url_prefix: &str, response: &[u8]) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("{url_prefix}{}", listener.local_addr().unwrap());
    let server = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        // A connection in TIME_WAIT for each input would use up the ports.
        stream.set_zero_linger().unwrap();
        _ = stream.write_all(response).await;
        _ = stream.shutdown().await;
        std::future::pending().await
    };
    tokio::select! {
        () = server => {}
        () = seawall_gateway::fuzzing::probe_node(&url) => {}
    }
}
