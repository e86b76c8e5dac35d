//! The Seawall gateway.
//!
//! A [`ConfigSource`] is parsed and built into a runtime config. Worker threads accept connections,
//! match each request to a route and proxy it to an upstream. One control thread handles signals,
//! reloads, background tasks and the admin port.

mod admin;
mod alerts;
mod buffer;
mod cache;
mod certificates;
mod control;
mod dependency;
mod downstream;
mod explain;
mod faults;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
pub mod jobs;
mod jwt;
pub mod lint;
mod process;
mod proxy;
mod rate_limit;
mod runtime_config;
mod server;
mod sockets;
mod spans;
mod state;
mod stores;
mod upstream;
mod util;

pub use explain::{StageDescription, explain_request};
pub use process::AdminEndpoint;
pub use process::{Gateway, RunOptions};
use seawall_config as config;
pub use seawall_config::{
    ConfigError, ConfigSource, DEFAULT_ADMIN, DEFAULT_CONFIG_FILE, DEFAULT_LISTEN, EndpointAddress,
    HostPattern, ListenAddress, generate_schema,
};
pub use util::log::StderrLogger;
