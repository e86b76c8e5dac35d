//! The Host and headers that make a health check resemble the upstream's traffic.

use http::HeaderMap;

use crate::config::template::{TemplatePart, parse_template};
use crate::config::{self, Config, HostRewrite};

#[derive(Default)]
pub(crate) struct CheckHeaders {
    /// `None` sends the endpoint's own name.
    pub(crate) host: Option<String>,
    pub(crate) headers: HeaderMap,
}

impl CheckHeaders {
    /// Copies the first route to `upstream_name` that determines the Host, or else the first route.
    pub(crate) fn from_config(config: &Config, upstream_name: &str) -> Self {
        let routes = || config.route.iter().filter(|route| forwards_to(route, upstream_name));
        let determines_host = |route: &config::RouteConfig| {
            matches!(route.send_host, HostRewrite::Endpoint) || get_sent_host(route).is_some()
        };
        let Some(route) = routes().find(|route| determines_host(route)).or(routes().next()) else {
            return Self::default();
        };
        let rules = route.request_headers.inherit_from(&config.request_headers).set;
        let headers = (rules.into_iter())
            .filter(|(_, value)| {
                matches!(
                    parse_template(&value.to_string(), false)[..],
                    [] | [TemplatePart::Text(_)]
                )
            })
            .map(|(name, value)| (name.to_header_name(), value.0))
            .collect();
        Self { host: get_sent_host(route), headers }
    }
}

fn forwards_to(route: &config::RouteConfig, upstream_name: &str) -> bool {
    let names = (route.upstream.iter())
        .chain(route.reads.iter().map(|reads| &reads.upstream))
        .chain(route.canary.iter().map(|canary| &canary.upstream))
        .chain(route.stamps.iter().flat_map(|stamps| stamps.upstreams.values()));
    let fallbacks = route.fallback.iter().filter_map(|fallback| fallback.upstream.as_ref());
    names.map(|name| &**name).chain(fallbacks).any(|name| name.0 == upstream_name)
}

/// A Host that the route's requests carry to the upstream, if the config names one.
fn get_sent_host(route: &config::RouteConfig) -> Option<String> {
    match &route.send_host {
        HostRewrite::Fixed(authority) => Some(authority.to_string()),
        HostRewrite::Endpoint => None,
        HostRewrite::Keep => {
            route.host.iter().map(|pattern| &pattern.0).find(|host| !host.starts_with('*')).cloned()
        }
    }
}
