//! Tests of the TCP proxies, and of the Redis, TCP and HTTP probes.

use seawall_test_support::redis::{Deployment, PASSWORD, RedisServer};
use seawall_test_support::wait_until_async;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::fixtures::{DependencyFixture, build_dependency};

fn format_url(server: &RedisServer) -> String {
    format!("redis://:{PASSWORD}@127.0.0.1:{}", server.port)
}

/// Opens a session, and returns it if a write to Redis succeeds.
async fn try_write(port: u16) -> Option<TcpStream> {
    let mut session = TcpStream::connect(("127.0.0.1", port)).await.ok()?;
    session.write_all(format!("AUTH {PASSWORD}\r\nSET k v\r\n").as_bytes()).await.ok()?;
    let mut response = [0; 10];
    session.read_exact(&mut response).await.ok()?;
    (&response == b"+OK\r\n+OK\r\n").then_some(session)
}

#[tokio::test(flavor = "local")]
async fn redis_writes_follow_a_failover_and_avoid_the_old_primary() {
    let mut servers = Deployment::start_replicated().servers;
    let fixture =
        DependencyFixture::new(&[format_url(&servers[0]), format_url(&servers[1])], "").await;
    fixture.wait_for_status("/primary", format!("127.0.0.1:{}", servers[0].port)).await;
    let mut session = try_write(fixture.primary_port).await.unwrap();
    // Not SIGSTOP: the kernel undoes that if the shell that started the tests exits.
    assert_eq!(servers[0].run_command("CLIENT PAUSE 600000"), "OK");
    servers[1].run_command("REPLICAOF NO ONE");
    fixture.wait_for_status("/ports/0/evicted", 1).await;
    assert!(session.read_u8().await.is_err());
    wait_until_async("writes resume", async || try_write(fixture.primary_port).await.is_some())
        .await;

    servers[0].restart();
    fixture.wait_for_status("/two_primaries", true).await;
    try_write(fixture.primary_port).await.unwrap();
    try_write(fixture.replica_port).await.unwrap();
    assert_eq!(servers[0].run_command("DBSIZE"), "0");
    assert!(fixture.dependency.drain_events().iter().any(|event| event.label() == "two_primaries"));

    let second_fixture =
        DependencyFixture::new(&[format_url(&servers[0]), format_url(&servers[1])], "").await;
    second_fixture.wait_for_status("/two_primaries", true).await;
    assert!(try_write(second_fixture.primary_port).await.is_none());
    servers[1].kill();
    wait_until_async("the remaining primary accepts writes", async || {
        try_write(second_fixture.primary_port).await.is_some()
    })
    .await;
    assert!(!format!("{:?}", fixture.dependency.get_status()).contains(PASSWORD));
}

#[tokio::test(flavor = "local")]
async fn sessions_survive_a_reload_and_count_against_max_connections() {
    let server = RedisServer::start("");
    let mut fixture = DependencyFixture::new(&[format_url(&server)], "").await;
    fixture.wait_for_status("/nodes/0/role", "primary").await;
    let first_session = try_write(fixture.primary_port).await;
    let _second_session = try_write(fixture.primary_port).await;
    let proxy_settings = "primary = { listen = '127.0.0.1:1', max_connections = 2 }";
    fixture.reload(&format!("nodes = '{}'\n{proxy_settings}", format_url(&server)));
    assert!(try_write(fixture.primary_port).await.is_none());
    fixture.wait_for_status("/ports/0/refused_full", 1).await;
    fixture.wait_for_status("/ports/0/sessions", 2).await;
    drop(first_session);
    assert!(try_write(fixture.primary_port).await.is_some());
}

#[tokio::test(flavor = "local")]
async fn half_closed_client_receives_the_complete_response() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let fixture =
        DependencyFixture::new(&[format!("tcp://{}", listener.local_addr().unwrap())], "").await;
    tokio::spawn(async move {
        while let Ok((mut peer, _)) = listener.accept().await {
            let mut request = Vec::new();
            _ = peer.read_to_end(&mut request).await;
            _ = peer.write_all(&request.repeat(100_000)).await;
        }
    });
    let mut client = TcpStream::connect(("127.0.0.1", fixture.primary_port)).await.unwrap();
    client.write_all(b"ping").await.unwrap();
    client.shutdown().await.unwrap();
    assert_eq!(client.read_to_end(&mut Vec::new()).await.unwrap(), 400_000);
}

#[tokio::test(flavor = "local")]
async fn http_probe_checks_the_status_and_reuses_its_connection() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let settings =
        format!("nodes = 'http://{}/up'\nreadiness = true", listener.local_addr().unwrap());
    let dependency = build_dependency(&settings, None);
    tokio::task::spawn_local(dependency.clone().activate());
    for statuses in [&[200, 200, 503][..], &[503]] {
        let (mut peer, _) = listener.accept().await.unwrap();
        for status in statuses {
            assert!(peer.read(&mut [0; 1024]).await.unwrap() > 0 && dependency.is_up());
            let response = format!("HTTP/1.1 {status} X\r\ncontent-length: 2\r\n\r\nhi");
            peer.write_all(response.as_bytes()).await.unwrap();
        }
    }
    wait_until_async("the dependency is down", async || dependency.blocks_readiness()).await;
}
