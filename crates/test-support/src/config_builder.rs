//! Builds the config that most tests need: one route to one upstream, named `app`.

use std::fmt::Display;

use super::Gateway;

/// Builder for a test config. Each setter appends lines of TOML to one table.
#[derive(Clone, Default)]
pub struct ConfigBuilder {
    endpoints: Vec<String>,
    global_keys: String,
    upstream_keys: String,
    route_keys: String,
}

impl ConfigBuilder {
    /// Creates a config whose upstream has one `endpoint`.
    pub fn new(endpoint: &dyn Display) -> Self {
        Self::with_endpoints(&[endpoint])
    }

    /// Creates a config whose upstream has all of `endpoints`.
    pub fn with_endpoints(endpoints: &[&dyn Display]) -> Self {
        Self { endpoints: endpoints.iter().map(ToString::to_string).collect(), ..Self::default() }
    }

    /// Adds top-level keys.
    pub fn global(mut self, toml: &str) -> Self {
        self.global_keys.extend([toml, "\n"]);
        self
    }

    /// Adds keys to `[upstream.app]`.
    pub fn upstream(mut self, toml: &str) -> Self {
        self.upstream_keys.extend([toml, "\n"]);
        self
    }

    /// Adds keys to the route. It is the last table, so further tables may follow them.
    pub fn route(mut self, toml: &str) -> Self {
        self.route_keys.extend([toml, "\n"]);
        self
    }

    /// Returns the config as TOML.
    pub fn build(&self) -> String {
        let Self { endpoints, global_keys, upstream_keys, route_keys } = self;
        format!(
            "{global_keys}[upstream.app]\nendpoints = {endpoints:?}\n{upstream_keys}\
             [[route]]\nupstream = 'app'\n{route_keys}"
        )
    }

    /// Starts a gateway with the config, and waits until it is ready.
    pub fn start(&self) -> Gateway {
        Gateway::start(&self.build())
    }
}
