//! Lint rules for settings that do something else than they seem to, and for certificates.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{Findings, LintRule};
use crate::config::{self, Config, HeaderRulesConfig, IpNetwork, RouteConfig, SpannedValue};
use crate::runtime_config::{RouteAction, RuntimeConfig, is_html};

const CERTIFICATE_EXPIRING: LintRule = LintRule {
    id: "certificate-expiring",
    rationale: "connections fail once it has expired",
    help: "renew it, or let [acme] do so",
};
const DENY_COVERS_ALLOW: LintRule = LintRule {
    id: "deny-covers-allow",
    rationale: "`deny` takes precedence, so these allowed clients are rejected",
    help: "remove that range from `deny`: `allow` alone rejects all other clients",
};
const EMPTY_ALLOW_LIST: LintRule = LintRule {
    id: "empty-allow-list",
    rationale: "every client gets 403",
    help: "list the allowed addresses in it, or remove `allow_file`",
};
const NGINX_VARIABLE: LintRule = LintRule {
    id: "nginx-variable",
    rationale: "it is sent as literal text",
    help: "write {ip}, {host}, {scheme}, {method}, {path}, {request_id} or {header:NAME}",
};
const PATH_PARAMETER: LintRule = LintRule {
    id: "path-parameter",
    rationale: "the segment matches only that literal text",
    help: "end `path` before it, or use `path_regex` with `[^/]+`",
};
const UNUSED_LIMIT: LintRule = LintRule {
    id: "unused-limit",
    rationale: "a limit applies only where it is named",
    help: "add it to the `limits` of a route, of an upstream or of the top level",
};
const UNUSED_SETTING: LintRule = LintRule {
    id: "unused-setting",
    rationale: "it applies only to requests that are sent to an upstream",
    help: "remove it",
};
const ACCESS_RULE_BYPASSED: LintRule = LintRule {
    id: "access-rule-bypassed",
    rationale: "a request gets only the settings of the one route that takes it",
    help: "give that route the same access rules, or restrict it to other paths",
};
const REDIRECT_LOOP: LintRule = LintRule {
    id: "redirect-loop",
    rationale: "the route also takes the request that it redirects to",
    help: "remove the route, and set `https_redirect = true`",
};
const FALLBACK_AS_ERROR_PAGE: LintRule = LintRule {
    id: "fallback-as-error-page",
    rationale: "API clients get it too, and it replaces the upstream's own errors",
    help: "use `error_pages`, or give the fallback a `content_type` if it is meant as content",
};
const MISSING_LOG_DIRECTORY: LintRule = LintRule {
    id: "missing-log-directory",
    rationale: "the gateway does not start without it",
    help: "create the directory",
};

pub(super) const RULES: &[LintRule] = &[
    CERTIFICATE_EXPIRING,
    DENY_COVERS_ALLOW,
    EMPTY_ALLOW_LIST,
    NGINX_VARIABLE,
    PATH_PARAMETER,
    UNUSED_LIMIT,
    UNUSED_SETTING,
    ACCESS_RULE_BYPASSED,
    REDIRECT_LOOP,
    FALLBACK_AS_ERROR_PAGE,
    MISSING_LOG_DIRECTORY,
];

pub(super) fn lint_settings(runtime_config: &RuntimeConfig, findings: &mut Findings) {
    let config = &runtime_config.config;
    let no_span = SpannedValue::without_span(());
    for status in runtime_config.list_certificates().iter().filter(|status| status.is_expiring) {
        let file = runtime_config.certificates.iter().find(|file| *file.name == status.name);
        let span = file.map_or(no_span.clone(), |file| file.name.to_span());
        findings.add_finding(&CERTIFICATE_EXPIRING, &span, &status.name, status.describe_expiry());
    }
    lint_address_lists(&config.allow, config.deny.iter(), &no_span, "top-level", findings);
    for rules in [&config.request_headers, &config.response_headers] {
        lint_variables(list_values(rules), &rules.to_span(), "top-level", findings);
    }
    if let Some(log) = &config.access_log
        && let Some(directory) = runtime_config.source.resolve_path(&log.path).parent()
        && !directory.as_os_str().is_empty()
        && !directory.is_dir()
    {
        let message = format!("the directory {} does not exist", directory.display());
        findings.add_finding(&MISSING_LOG_DIRECTORY, log, "access_log", message);
    }
    lint_empty_allow_files(runtime_config, findings);
    lint_unused_limits(config, findings);
    for (route, settings) in runtime_config.routes.iter().zip(&config.route) {
        let is_proxy = matches!(route.action, RouteAction::Proxy(_));
        lint_route(config, &route.name, is_proxy, settings, findings);
    }
    lint_bypassed_access_rules(runtime_config, findings);
}

fn lint_address_lists<'a>(
    allowed: &[IpNetwork],
    mut denied: impl Iterator<Item = &'a IpNetwork>,
    span: &SpannedValue<()>,
    subject: &str,
    findings: &mut Findings,
) {
    // A network sorts directly before its subnets.
    let allowed: BTreeSet<_> = allowed.iter().map(|allowed| allowed.0.trunc()).collect();
    let covers_allowed = |denied: &&IpNetwork| {
        allowed.range(denied.0.trunc()..).next().is_some_and(|next| denied.0.contains(next))
    };
    if !allowed.is_empty()
        && let Some(denied) = denied.find(covers_allowed)
    {
        let message = format!("{denied} in `deny` covers an entry of `allow`");
        findings.add_finding(&DENY_COVERS_ALLOW, span, subject, message);
    }
}

fn lint_empty_allow_files(runtime_config: &RuntimeConfig, findings: &mut Findings) {
    let RuntimeConfig { config, routes, ip_filter, .. } = runtime_config;
    let route_lists = std::iter::zip(routes, &config.route)
        .map(|(route, settings)| (&*route.name, &route.ip_filter, &settings.allow_file));
    for (subject, filter, file) in route_lists.chain([("top-level", ip_filter, &config.allow_file)])
    {
        if let Some(file) = file.as_ref().filter(|_| filter.has_empty_allow_list()) {
            let message = format!("`allow_file` {} has no address", file.display());
            findings.add_finding(&EMPTY_ALLOW_LIST, file, subject, message);
        }
    }
}

fn list_values(rules: &HeaderRulesConfig) -> impl Iterator<Item = String> {
    rules.set.iter().chain(rules.iter_appended()).map(|(_, value)| value.to_string())
}

fn lint_variables(
    mut values: impl Iterator<Item = String>,
    span: &SpannedValue<()>,
    subject: &str,
    findings: &mut Findings,
) {
    // The values may be secrets, so only these known names are quoted.
    const NAMES: [&str; 16] = [
        "{remote_addr}",
        "{request_uri}",
        "{uri}",
        "$remote_addr",
        "$host",
        "$scheme",
        "$request_",
        "$uri",
        "$args",
        "$query_string",
        "$http_",
        "$server_",
        "$proxy_",
        "$upstream_",
        "$cookie_",
        "$arg_",
    ];
    if let Some(name) = values.find_map(|value| NAMES.into_iter().find(|name| value.contains(name)))
    {
        let ellipsis = if name.ends_with('_') { "…" } else { "" };
        findings.add_finding(
            &NGINX_VARIABLE,
            span,
            subject,
            format!("{name}{ellipsis} is not a variable here"),
        );
    }
}

fn lint_unused_limits(config: &Config, findings: &mut Findings) {
    let used_names: HashSet<_> = (config.route.iter().map(|route| &route.limits))
        .chain(config.upstream.values().map(|upstream| &upstream.limits))
        .chain([&config.limits])
        .flat_map(|names| names.iter())
        .collect();
    for (name, limit) in config.limit.iter().filter(|(name, _)| !used_names.contains(name)) {
        findings.add_finding(&UNUSED_LIMIT, limit, name, format!("nothing uses limit {name}"));
    }
}

fn lint_route(
    config: &Config,
    name: &str,
    is_proxy: bool,
    route: &SpannedValue<RouteConfig>,
    findings: &mut Findings,
) {
    let span = route.to_span();
    lint_address_lists(
        &route.allow,
        route.deny.iter().chain(config.deny.iter()),
        &span,
        name,
        findings,
    );
    let location = route.redirect.as_ref().map(|redirect| redirect.to.to_string());
    let values = list_values(&route.request_headers)
        .chain(list_values(&route.response_headers))
        .chain(location.clone())
        .chain(route.rewrite.as_deref().cloned());
    lint_variables(values, &span, name, findings);
    let path = route.path_exact.as_ref().map_or(&route.path.0, |path| &path.0);
    if let Some(segment) = path.split('/').find(|segment| segment.starts_with([':', '<'])) {
        findings.add_finding(
            &PATH_PARAMETER,
            route,
            name,
            format!("`{segment}` is not a parameter"),
        );
    }
    let hosts = route.host.iter().map(|host| host.0.as_str()).chain(["{host}"]);
    let mut own_urls = hosts.map(|host| format!("https://{host}{{path}}"));
    if route.match_headers.is_empty()
        && !route.strip_prefix
        && route.rewrite.is_none()
        && own_urls.any(|url| location == Some(url))
    {
        findings.add_finding(
            &REDIRECT_LOOP,
            route,
            name,
            format!("route {name} redirects to itself"),
        );
    }
    let is_error_page = |fallback: &config::FallbackConfig| {
        fallback.content_type.is_none() && fallback.body.as_deref().is_some_and(is_html)
    };
    if route.fallback.iter().any(|fallback| is_error_page(fallback)) {
        findings.add_finding(
            &FALLBACK_AS_ERROR_PAGE,
            route,
            name,
            format!("route {name} falls back to an HTML page"),
        );
    }
    let changes_path = route.strip_prefix || route.rewrite.is_some();
    let upstream_settings = [
        ("cache", route.cache.is_some()),
        ("dedupe", route.dedupe.is_some()),
        ("fallback", !route.fallback.is_empty()),
        ("timeout", route.timeout.is_some()),
        ("concurrency", route.concurrency.is_some()),
        ("breaker", route.breaker.is_some()),
        ("reads", route.reads.is_some()),
        ("canary", route.canary.is_some()),
        ("needs", !route.needs.is_empty()),
        ("send_host", route.send_host != config::HostRewrite::Keep),
        ("request_headers", !route.request_headers.to_string().is_empty()),
        ("strip_prefix` or `rewrite", changes_path && route.respond.is_some()),
    ];
    if let Some((key, _)) = upstream_settings.into_iter().find(|(_, is_set)| *is_set && !is_proxy) {
        findings.add_finding(&UNUSED_SETTING, route, name, format!("route {name} ignores `{key}`"));
    }
}

fn has_access_rule(route: &RouteConfig) -> bool {
    !route.allow.is_empty()
        || !route.deny.is_empty()
        || route.allow_file.is_some()
        || route.deny_file.is_some()
        || route.forward_auth.is_some()
        || route.require_jwt
}

/// The text with which all matches of an anchored `pattern` begin.
fn get_literal_prefix(pattern: &str) -> &str {
    let anchored = pattern.strip_prefix('^').unwrap_or_default();
    let end =
        anchored.find(|letter: char| !letter.is_ascii_alphanumeric() && !"/-_".contains(letter));
    &anchored[..end.unwrap_or(anchored.len())]
}

/// Whether a client can make `route` send its upstream a request for `path`, by another path.
fn can_rewrite_to(route: &RouteConfig, path: &str) -> bool {
    let Some(rewrite) = &route.rewrite else { return route.strip_prefix };
    let is_prefix = route.path_regex.is_none() && route.path_exact.is_none();
    let literal_prefix = rewrite.split_once('$').map(|(prefix, _)| prefix);
    literal_prefix.or(is_prefix.then_some(rewrite)).is_some_and(|prefix| path.starts_with(prefix))
}

/// Finds the routes without an access rule that take some requests for a path that has one. A route
/// for a part of that path is taken to be a deliberate exception.
fn lint_bypassed_access_rules(runtime_config: &RuntimeConfig, findings: &mut Findings) {
    let RuntimeConfig { config, routes, router, .. } = runtime_config;
    let iter_routes = || routes.iter().zip(&config.route);
    let is_open = |route: &RouteConfig| {
        (route.upstream.is_some() || route.static_files.is_some()) && !has_access_rule(route)
    };
    // A route that matches by its path alone yields to a longer path, so it is not compared.
    let can_take_precedence = |route: &RouteConfig| {
        route.strip_prefix
            || route.rewrite.is_some()
            || route.path_regex.is_some()
            || !route.match_headers.is_empty()
            || !route.host.is_empty()
    };
    let open_routes: Vec<_> = iter_routes()
        .filter(|(_, settings)| is_open(settings) && can_take_precedence(settings))
        .collect();
    let mut indexes_by_host: HashMap<_, Vec<_>> = HashMap::new();
    let mut rewriting_indexes = Vec::new();
    for (index, (_, settings)) in open_routes.iter().enumerate() {
        for host in settings.host.iter() {
            indexes_by_host.entry(&host.0).or_default().push(index);
        }
        if settings.strip_prefix || settings.rewrite.is_some() {
            rewriting_indexes.push(index);
        }
    }
    for (protected, settings) in iter_routes().filter(|(_, settings)| has_access_rule(settings)) {
        let path = settings.path_exact.as_ref().map_or(&settings.path.0, |path| &path.0);
        let method = settings.methods.first().map_or(http::Method::GET, |method| method.0.clone());
        let takes_requests = |(other, other_settings): &&(
            &crate::runtime_config::Route,
            &SpannedValue<RouteConfig>,
        )| {
            let shares_host = settings.host.is_empty()
                || other_settings.host.iter().any(|host| settings.host.contains(host));
            let keeps_path = !settings.strip_prefix && settings.rewrite.is_none();
            if keeps_path
                && settings.upstream.is_some()
                && settings.upstream.as_deref() == other_settings.upstream.as_deref()
                && can_rewrite_to(other_settings, path)
            {
                return true;
            }
            if shares_host
                && other_settings.match_headers.len() > settings.match_headers.len()
                && other_settings.path_regex.is_none()
                && other_settings.path_exact.as_ref().map_or(&other_settings.path.0, |path| &path.0)
                    == path
            {
                return true;
            }
            if let Some(regex) = &other_settings.path_regex {
                let prefix = get_literal_prefix(regex.0.as_str());
                return shares_host
                    && settings.path_exact.is_none()
                    && path.starts_with(prefix)
                    && path != prefix;
            }
            let host = other_settings.host.first().map(|host| host.0.replace('*', "any"));
            let matched = host.and_then(|host| router.match_target(&host, &method, path).ok());
            settings.host.is_empty()
                && matched.is_some_and(|index| routes[index].name == other.name)
        };
        if settings.path_regex.is_some() || path == "/" {
            continue;
        }
        let bypass = if settings.host.is_empty() {
            open_routes.iter().find(takes_requests)
        } else {
            let host_indexes = settings.host.iter().filter_map(|host| indexes_by_host.get(&host.0));
            let indexes = host_indexes.flatten().chain(&rewriting_indexes);
            indexes.map(|&index| &open_routes[index]).find(takes_requests)
        };
        if let Some((other, other_settings)) = bypass {
            let message = format!(
                "route {} takes requests for {path} without the access rules of route {}",
                other.name, protected.name
            );
            findings.add_finding(&ACCESS_RULE_BYPASSED, other_settings, &protected.name, message);
        }
    }
}
