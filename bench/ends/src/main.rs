//! The load generator and the upstream server for benchmarking a proxy on loopback. `storm.py` and
//! `cost.py` run it.

mod floor;
mod storm;
mod websocket;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    let command = async {
        match args[..] {
            ["origin", body, ref ports @ ..] => {
                let response = floor::build_response(&match body.parse() {
                    Ok(byte_count) => "x".repeat(byte_count),
                    Err(_) => std::fs::read_to_string(body).expect("a size, or a text file"),
                });
                let handler = move |client| floor::serve_fixed_response(client, response);
                for port in ports {
                    tokio::task::spawn_local(floor::accept_connections(
                        bind_listener(parse_number(port)),
                        handler,
                    ));
                }
                std::future::pending().await
            }
            ["relay", port, origin_port] => {
                let relay = |client| floor::relay_connection(client, parse_number(origin_port));
                floor::accept_connections(bind_listener(parse_number(port)), relay).await;
            }
            ["upload-origin", port] => {
                let listener = bind_listener(parse_number(port));
                floor::accept_connections(listener, floor::discard_uploads).await;
            }
            ["websocket-origin", port] => {
                let listener = bind_listener(parse_number(port));
                floor::accept_connections(listener, websocket::echo_messages).await;
            }
            ["websocket-client", port] => websocket::run_clients(parse_number(port)).await,
            ["storm", proxy_port, origin_port, deadline_ms, seed, ref phases @ ..] => {
                let phases = phases.iter().map(|text| storm::Phase::parse(text)).collect();
                storm::run_scenario(
                    parse_number(proxy_port),
                    parse_number(origin_port),
                    parse_number(deadline_ms),
                    parse_number(seed),
                    phases,
                )
                .await;
            }
            _ => panic!(
                "usage: origin SIZE|FILE PORT... | upload-origin PORT | relay PORT ORIGIN \
                | websocket-origin PORT \
                | websocket-client PORT | storm PROXY ORIGIN DEADLINE_MS SEED PHASE..."
            ),
        }
    };
    tokio::task::LocalSet::new().run_until(command).await;
}

fn parse_number<T: std::str::FromStr>(text: &str) -> T {
    text.parse().unwrap_or_else(|_| panic!("not a number: {text}"))
}

fn bind_listener(port: u16) -> tokio::net::TcpListener {
    let socket = tokio::net::TcpSocket::new_v4().expect("socket");
    socket.set_reuseaddr(true).expect("reuseaddr");
    socket.bind(([127, 0, 0, 1], port).into()).expect("bind");
    socket.listen(4096).expect("listen")
}

async fn connect_loopback(port: u16) -> std::io::Result<tokio::net::TcpStream> {
    let stream = tokio::net::TcpStream::connect(("127.0.0.1", port)).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}
