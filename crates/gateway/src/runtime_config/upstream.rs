//! Builds an upstream from its config.

use crate::config;
use crate::config::Diagnostic;
use crate::config::SpannedValue;
use crate::config::UpstreamTlsConfig;
use crate::runtime_config::RuntimeConfigBuilder;
use crate::upstream::Upstream;
use crate::upstream::discovery::ConfiguredEndpoint;
use crate::upstream::health::CheckHeaders;
use seawall_policy::retry::RetryBudget;
use seawall_wire::tls::Roots;
use seawall_wire::tls::TlsClientConfig;
use std::sync::Arc;

fn build_configured_endpoints(
    settings: &SpannedValue<config::UpstreamConfig>,
    builder: &mut RuntimeConfigBuilder<'_>,
) -> Result<Vec<ConfiguredEndpoint>, Diagnostic> {
    let default_tls = SpannedValue::without_span(UpstreamTlsConfig::default());
    let tls_settings = settings.tls.as_ref().unwrap_or(&default_tls);
    let uses_tls = |endpoint: &config::EndpointConfig| {
        endpoint.address.https.unwrap_or(settings.tls.is_some())
    };
    let needs_tls_config = settings.endpoints.iter().any(|endpoint| uses_tls(endpoint));
    let tls_config =
        needs_tls_config.then(|| build_tls_config(tls_settings, builder)).transpose()?;

    let mut endpoints = Vec::new();
    for endpoint in settings.endpoints.iter() {
        let mut endpoint = config::EndpointConfig::clone(endpoint);
        if settings.tls.is_some() && !uses_tls(&endpoint) {
            let message = format!("{} is plain HTTP, in an upstream with `tls`", endpoint.address);
            return Err(
                tls_settings.to_diagnostic(message, "write it with https://, or with no scheme")
            );
        }
        if let config::HostAddress::Unix(path) = &mut endpoint.address.host_address {
            *path = builder.resolve_path(path);
        }
        let server_name = tls_settings
            .server_name
            .clone()
            .unwrap_or_else(|| endpoint.address.host_address.to_server_name());
        let client = tls_config
            .as_ref()
            .filter(|_| uses_tls(&endpoint))
            .map(|tls_config| tls_config.for_server_name(&server_name));
        let help = "set `tls.server_name` to a name on the endpoint's certificate";
        let tls = client.transpose().map_err(|error| settings.to_diagnostic(error, help))?;
        let replica = endpoint
            .replica
            .clone()
            .map(|address| settings.with_value(address))
            .or(settings.replica.clone());
        let replica = replica.map(|address| builder.resolve_node(&address)).transpose()?;
        endpoints.push(ConfiguredEndpoint { settings: endpoint, tls, replica });
    }
    Ok(endpoints)
}

fn build_tls_config(
    settings: &SpannedValue<UpstreamTlsConfig>,
    builder: &mut RuntimeConfigBuilder<'_>,
) -> Result<TlsClientConfig, Diagnostic> {
    let to_tls_diagnostic =
        |error| settings.to_diagnostic(error, "`ca`, `cert` and `key` must be PEM files");
    let identity = match (&settings.cert, &settings.key) {
        (Some(cert), Some(key)) => {
            let identity = builder.load_identity(&settings.with_value(&**cert), key);
            Some(Arc::unwrap_or_clone(identity.map_err(to_tls_diagnostic)?.key))
        }
        (None, None) => None,
        _ => {
            return Err(settings.to_diagnostic(
                "the client certificate is incomplete",
                "give both `cert` and `key`",
            ));
        }
    };
    if let Some(ca) = settings.ca.as_deref().filter(|_| settings.verify) {
        builder.track_ca_file(&settings.with_value(ca)).map_err(to_tls_diagnostic)?;
    }
    let ca = settings.ca.as_ref().map(|ca| builder.resolve_path(ca));
    let roots = match &ca {
        _ if !settings.verify => Roots::NoVerification,
        Some(ca) => Roots::File(ca),
        None => Roots::System,
    };
    TlsClientConfig::new(roots, identity).map_err(to_tls_diagnostic)
}

impl Upstream {
    pub(crate) fn build(
        name: &str,
        settings: &SpannedValue<config::UpstreamConfig>,
        builder: &mut RuntimeConfigBuilder<'_>,
        previous: Option<&Self>,
    ) -> Result<Self, Diagnostic> {
        if settings.endpoints.is_empty() {
            let help = r#"add `endpoints = ["127.0.0.1:3000"]`"#;
            return Err(settings.to_diagnostic("this upstream has no endpoint", help));
        }
        let previous_with_same_retry =
            previous.filter(|previous| previous.settings.retry == settings.retry);
        Ok(Self {
            name: name.into(),
            rate_limits: builder.resolve_rate_limits(&settings.limits)?,
            configured_endpoints: build_configured_endpoints(settings, builder)?,
            check_headers: (settings.health.as_ref())
                .map(|_| CheckHeaders::from_config(builder.config, name))
                .unwrap_or_default(),
            zone: builder.config.zone.as_ref().map(ToString::to_string),
            retry_budget: previous_with_same_retry.map_or_else(
                || Arc::new(RetryBudget::new((&settings.retry).into())),
                |previous| previous.retry_budget.clone(),
            ),
            state: previous.map(|previous| previous.state.clone()).unwrap_or_default(),
            settings: (**settings).clone(),
        })
    }
}
