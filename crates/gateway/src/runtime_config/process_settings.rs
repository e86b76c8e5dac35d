//! Validation of process-wide settings, some of which a reload cannot change.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use super::RuntimeConfig;
use crate::config::{
    AcmeConfig, Config, ConfigSource, Diagnostic, ListenAddress, ListenerConfig, SpannedValue,
};

const MAX_WORKERS: u16 = 1024;
const RESTART_HELP: &str = "restore the previous value to reload, or upgrade or restart Seawall";

pub(super) fn resolve_worker_count(
    config: &Config,
    previous: Option<&RuntimeConfig>,
) -> Result<usize, Diagnostic> {
    let running_count = previous.map(|previous| previous.worker_count);
    let Some(workers) = &config.workers else {
        let count_cores = || std::thread::available_parallelism().map_or(1, usize::from);
        return Ok(running_count.unwrap_or_else(count_cores));
    };
    if workers.get() > MAX_WORKERS {
        let message = format!("the limit is {MAX_WORKERS} workers");
        return Err(workers.to_diagnostic(message, "omit `workers` to run one for each core"));
    }
    let worker_count = usize::from(workers.get());
    if let Some(running_count) = running_count
        && running_count != worker_count
    {
        let message =
            format!("a reload cannot change the workers from {running_count} to {worker_count}");
        return Err(workers.to_diagnostic(message, RESTART_HELP));
    }
    Ok(worker_count)
}

/// Fails if `config` changes a setting that only takes effect at startup.
pub(super) fn check_startup_settings(config: &Config, previous: &Config) -> Result<(), Diagnostic> {
    if *config.admin != *previous.admin {
        return Err(config.admin.to_diagnostic("a reload cannot change `admin`", RESTART_HELP));
    }
    if config.redis.as_deref() != previous.redis.as_deref() {
        let span =
            config.redis.as_ref().map_or(SpannedValue::without_span(()), SpannedValue::to_span);
        return Err(span.to_diagnostic("a reload cannot change [redis]", RESTART_HELP));
    }
    if config.cache.redis.as_deref() != previous.cache.redis.as_deref()
        || config.cache.redis_memory != previous.cache.redis_memory
        || config.cache.redis_timeout != previous.cache.redis_timeout
    {
        let message = "a reload cannot change the cache's Redis settings: \
                       `redis`, `redis_memory` and `redis_timeout`";
        return Err(SpannedValue::without_span(()).to_diagnostic(message, RESTART_HELP));
    }
    if config.state_dir.as_deref() != previous.state_dir.as_deref() {
        let span =
            config.state_dir.as_ref().map_or(SpannedValue::without_span(()), SpannedValue::to_span);
        return Err(span.to_diagnostic("a reload cannot change `state_dir`", RESTART_HELP));
    }
    Ok(())
}

/// Validates the listeners, and resolves the paths of their Unix sockets.
pub(super) fn resolve_listeners(
    config: &Config,
    source: &ConfigSource,
) -> Result<Vec<ListenerConfig>, Diagnostic> {
    let reject = |message: String, help| Err(config.listen.to_diagnostic(message, help));
    if config.listen.is_empty() {
        return reject("`listen` is empty".into(), "add an address");
    }
    if let Some(acme) = &config.acme {
        check_acme_settings(acme)?;
        if config.listen.start_offset().is_none() {
            return Ok(build_public_listeners());
        }
        if !config.listen.iter().any(|listener| listener.tls) {
            let help = r#"add { address = "[::]:443", tls = true }, or remove `listen`"#;
            return reject("no listener has TLS for the certificate of [acme]".into(), help);
        }
    }
    for (index, listener) in config.listen.iter().enumerate() {
        let address = &listener.address;
        let is_ephemeral = matches!(address, ListenAddress::Tcp(address) if address.port() == 0);
        if *address == *config.admin && !is_ephemeral {
            let message = format!("{address} is also the admin address");
            return reject(message, "give each its own port");
        }
        if config.listen[..index].iter().any(|other| other.address == *address) {
            return reject(format!("{address} is listed twice"), "give each its own port");
        }
        if listener.tls && config.certificate.is_empty() && config.acme.is_none() {
            let help = "add a [[certificate]] with `cert` and `key`, or [acme] with `domains`";
            return reject(format!("{address} has TLS and no certificate"), help);
        }
        if listener.proxy_protocol && config.trusted_proxies.is_empty() {
            let message = format!("{address} requires a PROXY header, but no proxy is trusted");
            return reject(message, "list the load balancers in `trusted_proxies`");
        }
    }
    let resolve_listener = |listener: &ListenerConfig| ListenerConfig {
        address: source.resolve_address(&listener.address),
        ..*listener
    };
    Ok(config.listen.iter().map(|listener| resolve_listener(listener)).collect())
}

/// The listeners of a config that has `[acme]` and no `listen`.
fn build_public_listeners() -> Vec<ListenerConfig> {
    let has_ipv6 = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok();
    let ip: IpAddr =
        if has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let build_listener =
        |port| ListenerConfig { tls: port == 443, ..ListenAddress::Tcp((ip, port).into()).into() };
    [80, 443].map(build_listener).into()
}

fn check_acme_settings(acme: &SpannedValue<AcmeConfig>) -> Result<(), Diagnostic> {
    const MAX_DOMAIN_COUNT: usize = 100;
    let is_dns_name =
        |name: &str| !name.starts_with(['*', '[']) && name.parse::<Ipv4Addr>().is_err();
    if !(1..=MAX_DOMAIN_COUNT).contains(&acme.domains.len())
        || !acme.domains.iter().all(|domain| is_dns_name(&domain.0))
    {
        let message = "`domains` must be 1 to 100 DNS names, with no wildcard or IP address";
        return Err(acme.to_diagnostic(message, "list each name, or use a [[certificate]]"));
    }
    if acme.directory_url.origin().https != Some(true) {
        return Err(acme.to_diagnostic("`directory_url` is not HTTPS", "start it with https://"));
    }
    Ok(())
}

/// Sends plain HTTP requests to HTTPS.
pub(crate) struct HttpsRedirect {
    /// `:PORT`, or nothing for the default port.
    pub port_suffix: String,
}

impl HttpsRedirect {
    pub(super) fn build(
        config: &Config,
        listeners: &[ListenerConfig],
    ) -> Result<Option<Self>, Diagnostic> {
        let default = SpannedValue::without_span(config.acme.is_some());
        let setting = config.https_redirect.as_ref().unwrap_or(&default);
        if !**setting {
            return Ok(None);
        }
        let tls_ports = listeners.iter().filter(|listener| listener.tls).map(|listener| {
            if let ListenAddress::Tcp(address) = listener.address { address.port() } else { 443 }
        });
        let port = tls_ports.min_by_key(|&port| port != 443);
        if port.is_none() && config.trusted_proxies.is_empty() {
            let help =
                "add a TLS listener, or list the proxy that terminates TLS in `trusted_proxies`";
            return Err(setting.to_diagnostic("no request could arrive over HTTPS", help));
        }
        let port_suffix = port.filter(|&port| port != 443).map(|port| format!(":{port}"));
        Ok(Some(Self { port_suffix: port_suffix.unwrap_or_default() }))
    }
}
