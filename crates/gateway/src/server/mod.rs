//! The HTTP server: the accept loop, the worker threads, and the task of each connection.

mod connection;
mod connection_timer;
mod handshake;
mod http1;
mod http2;
mod listener;
mod worker;

pub(crate) use worker::spawn_workers;
