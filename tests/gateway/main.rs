//! Black-box tests of the binary, in one target because linking is slow.

mod rig;

mod admin;
mod admission;
mod bodies;
mod bounds;
mod breaker;
mod cache;
mod config;
mod dedupe;
mod degrade;
mod dependencies;
mod destinations;
mod dns;
mod docs;
mod failover;
mod headers;
mod http2;
mod jobs;
mod lead;
mod library;
mod lifecycle;
mod limits;
mod logs;
mod measure;
mod real;
mod retries;
mod routing;
mod tls;
mod tunnels;
