//! Builds the authentication of routes: forward authentication and JWT verification.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, header};

use super::{RuntimeConfig, RuntimeConfigBuilder};
use crate::config::{
    self, Config, ConfigHeaderName, Diagnostic, HttpUrl, ListSource, OneOrMany, RequestKey,
    ScalarOrTable, SpannedValue,
};
use crate::jwt::JwtVerifier;
use crate::rate_limit::RateLimit;
use crate::upstream::Upstream;

pub(crate) struct ForwardAuth {
    pub url: HttpUrl,
    pub upstream: Arc<Upstream>,
    pub copied_headers: Vec<HeaderName>,
    pub timeout: Duration,
    /// The route's rate limits that read a copied header, and so apply after authentication.
    pub rate_limits: Vec<Arc<RateLimit>>,
}

fn get_upstream_name(url: &HttpUrl) -> String {
    format!("forward_auth:{}", url.origin().host_address)
}

/// Adds an upstream for each authentication service, which gives it DNS, balancing and pooling.
pub(super) fn build_auth_upstreams(
    builder: &mut RuntimeConfigBuilder<'_>,
    previous: Option<&RuntimeConfig>,
) -> Result<(), Diagnostic> {
    for auth in builder.config.route.iter().flat_map(|route| &route.forward_auth) {
        if builder.auth_upstreams.iter().any(|upstream| is_upstream_for(upstream, &auth.url)) {
            continue;
        }
        let name = get_upstream_name(&auth.url);
        let endpoints = OneOrMany(vec![ScalarOrTable::new(auth.url.origin().clone().into())]);
        let settings = auth.with_value(config::UpstreamConfig { endpoints, ..Default::default() });
        let mut previous_upstreams = previous.iter().flat_map(|previous| &previous.upstreams);
        let previous = previous_upstreams.find(|upstream| is_upstream_for(upstream, &auth.url));
        let upstream = Upstream::build(&name, &settings, builder, previous.map(Arc::as_ref))?;
        builder.auth_upstreams.push(Arc::new(upstream));
    }
    Ok(())
}

fn is_upstream_for(upstream: &Upstream, url: &HttpUrl) -> bool {
    upstream.name == get_upstream_name(url)
        && upstream.settings.endpoints[0].address == *url.origin()
}

impl ForwardAuth {
    /// Takes the limits that depend on the result out of `rate_limits`.
    pub(super) fn build(
        settings: &config::ForwardAuthConfig,
        rate_limits: &mut Vec<Arc<RateLimit>>,
        builder: &RuntimeConfigBuilder<'_>,
    ) -> Self {
        let copied_headers: Vec<_> =
            settings.copy_headers.iter().map(ConfigHeaderName::to_header_name).collect();
        let reads_copied_header = |limit: &mut Arc<RateLimit>| {
            let key_headers = limit.settings.key.iter().filter_map(RequestKey::to_header_name);
            key_headers.chain(limit.tier_header.clone()).any(|name| copied_headers.contains(&name))
        };
        let mut upstreams = builder.auth_upstreams.iter();
        let upstream = upstreams.find(|upstream| is_upstream_for(upstream, &settings.url));
        Self {
            url: settings.url.clone(),
            upstream: upstream.expect("`build_auth_upstreams` has run").clone(),
            timeout: settings.timeout.0,
            rate_limits: rate_limits.extract_if(.., reads_copied_header).collect(),
            copied_headers,
        }
    }
}

/// The headers that only an authentication service may set. An upstream that trusts one cannot tell
/// which route a request took, so they are removed on all routes.
pub(super) fn list_auth_headers(config: &Config) -> Vec<HeaderName> {
    let settings = config.route.iter().flat_map(|route| &route.forward_auth);
    let names =
        settings.flat_map(|auth| auth.copy_headers.iter()).map(ConfigHeaderName::to_header_name);
    let mut names: Vec<_> =
        names.filter(|name| name != header::AUTHORIZATION && name != header::COOKIE).collect();
    names.sort_by(|left, right| left.as_str().cmp(right.as_str()));
    names.dedup();
    names
}

/// Keys from a URL are kept from `previous`, so that a reload does not depend on that server.
pub(super) fn build_jwt_verifier(
    builder: &mut RuntimeConfigBuilder<'_>,
    previous: Option<&RuntimeConfig>,
) -> Result<Option<Arc<JwtVerifier>>, Diagnostic> {
    let Some(settings) = &builder.config.jwt else {
        return check_no_claim_is_used(builder.config).map(|()| None);
    };
    let ListSource::File(path) = &settings.jwks else {
        let previous = previous.and_then(|previous| previous.jwt_verifier.clone());
        let unchanged = previous.filter(|verifier| verifier.settings == **settings);
        return Ok(unchanged.or_else(|| Some(Arc::new(JwtVerifier::new(settings)))));
    };
    let path = builder.watch_file(path);
    let verifier = JwtVerifier::new(settings);
    let text =
        seawall_text::read_file(&path, crate::jwt::MAX_JWKS_BYTES).map_err(anyhow::Error::from);
    text.and_then(|text| verifier.load_keys(text.as_bytes())).map_err(|error| {
        let help = r#"`jwks` is a JSON Web Key Set, such as {"keys": [{"kty": "RSA", …}]}"#;
        settings.to_diagnostic(format!("cannot use {}: {error:#}", path.display()), help)
    })?;
    Ok(Some(Arc::new(verifier)))
}

fn check_no_claim_is_used(config: &Config) -> Result<(), Diagnostic> {
    let is_claim = |key: &RequestKey| matches!(key, RequestKey::Jwt(_));
    let has_claim_variable = |rules: &config::HeaderRulesConfig| {
        super::HeaderRules::from(rules).iter_keys().any(is_claim)
    };
    let limits = (config.limit.values())
        .filter(|limit| limit.tier_claim.is_some() || limit.key.iter().any(is_claim));
    let upstreams = (config.upstream.values())
        .filter(|upstream| upstream.shard.iter().any(|shard| is_claim(&shard.key)));
    let routes = config.route.iter().filter(|route| {
        route.require_jwt
            || route.cache.iter().flat_map(|cache| &*cache.key).any(is_claim)
            || route.stamps.iter().any(|cells| is_claim(&cells.key))
            || has_claim_variable(&route.request_headers.inherit_from(&config.request_headers))
            || has_claim_variable(&route.response_headers.inherit_from(&config.response_headers))
            || route
                .redirect
                .as_ref()
                .is_some_and(|redirect| redirect.to.to_string().contains("{jwt:"))
    });
    let mut spans = (limits.map(SpannedValue::to_span))
        .chain(upstreams.map(SpannedValue::to_span))
        .chain(routes.map(SpannedValue::to_span))
        .chain(
            config
                .caller
                .iter()
                .filter(|key| is_claim(key))
                .map(|_| SpannedValue::without_span(())),
        );
    spans.next().map_or(Ok(()), |span| {
        let help = "add [jwt] with `jwks`, `issuer` and `audience`";
        Err(span.to_diagnostic("a JWT is used, and nothing verifies it", help))
    })
}
