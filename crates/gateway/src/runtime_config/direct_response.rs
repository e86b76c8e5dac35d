//! A route's direct responses and redirects.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use seawall_policy::refusal::Refusal;

use super::path_rewrite::{PathRewrite, parse_route_template};
use crate::config::template::TemplatePart;
use crate::config::{
    self, ConfigHeaderValue, Diagnostic, PathRegex, ScalarOrTable, SpannedValue, path,
};
use crate::util::request_head::get_target;
use crate::util::template::RequestValues;

/// A response from the config, which is sent without calling an upstream.
pub(crate) struct DirectResponse {
    pub status: StatusCode,
    content_type: Option<HeaderValue>,
    body: Bytes,
}

impl DirectResponse {
    pub(super) fn build(
        respond: &SpannedValue<config::DirectResponseConfig>,
    ) -> Result<Self, Diagnostic> {
        let status = respond.status.0;
        let body = &respond.body;
        if matches!(status.as_u16(), 204 | 205 | 304) && !body.is_empty() {
            let message = format!("status {} has no body", status.as_u16());
            return Err(respond.to_diagnostic(message, "remove `body`"));
        }
        let inferred_type = match serde_json::from_str(body) {
            _ if body.is_empty() => None,
            Ok(serde_json::Value::Object(_) | serde_json::Value::Array(_)) => {
                Some("application/json")
            }
            _ if is_html(body) => Some("text/html; charset=utf-8"),
            _ => Some("text/plain; charset=utf-8"),
        };
        let configured_type = respond.content_type.as_ref().map(|value| value.0.clone());
        let content_type = configured_type.or(inferred_type.map(HeaderValue::from_static));
        Ok(Self { status, content_type, body: body.clone().into() })
    }

    pub(crate) fn to_response(&self) -> Response<Bytes> {
        let mut response = Response::new(self.body.clone());
        *response.status_mut() = self.status;
        if let Some(content_type) = &self.content_type {
            response.headers_mut().insert(header::CONTENT_TYPE, content_type.clone());
        }
        response
    }
}

pub(crate) fn is_html(body: &str) -> bool {
    let text = body.trim_start().to_ascii_lowercase();
    ["<!doctype html", "<html", "<body", "<h1", "<p>"].iter().any(|tag| text.starts_with(tag))
}

pub(crate) struct Redirect {
    pub status: StatusCode,
    template: Vec<TemplatePart>,
    regex: Option<PathRegex>,
    /// Applies to `{path}`.
    path_rewrite: Option<PathRewrite>,
}

impl Redirect {
    pub(super) fn build(
        redirect: &SpannedValue<ScalarOrTable<ConfigHeaderValue, config::RedirectConfig>>,
        route: &config::RouteConfig,
    ) -> Result<Self, Diagnostic> {
        let status_code = redirect.status.0.as_u16();
        if !matches!(status_code, 301..=303 | 307 | 308) {
            let message = format!("status {status_code} is not a redirect");
            return Err(redirect.to_diagnostic(message, "use 301, 302, 303, 307 or 308"));
        }
        Ok(Self {
            status: redirect.status.0,
            template: parse_route_template(&redirect.with_value(redirect.to.to_string()), route)?,
            regex: route.path_regex.clone(),
            path_rewrite: PathRewrite::build(route, route.strip_prefix)?,
        })
    }

    pub(crate) fn build_location(&self, values: RequestValues<'_>) -> Result<HeaderValue, Refusal> {
        let rewritten = self.path_rewrite.as_ref().map(|rewrite| rewrite.apply(values.head));
        let rewritten = rewritten.transpose()?;
        let target = rewritten.as_deref().unwrap_or(get_target(values.head));
        let path = path::decode_path(values.head.uri.path());
        let captures = self.regex.as_ref().and_then(|regex| regex.0.captures(&path));
        let location = values.expand_template(&self.template, target, captures.as_ref());
        // A capture must not turn a path into a reference to another host.
        let names_host = matches!(self.template.first(), Some(TemplatePart::Text(text)) if text.starts_with("//"));
        if !names_host && matches!(location[..], [b'/', b'/' | b'\\', ..]) {
            return Err(Refusal::AmbiguousPath);
        }
        location.try_into().or(Err(Refusal::AmbiguousPath))
    }
}

pub(crate) fn build_redirect(status: StatusCode, location: HeaderValue) -> Response<Bytes> {
    let mut response = Response::new(Bytes::new());
    *response.status_mut() = status;
    response.headers_mut().insert(header::LOCATION, location);
    response
}
