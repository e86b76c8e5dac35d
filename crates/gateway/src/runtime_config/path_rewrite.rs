//! Computes the target that a route's `rewrite` gives a request.

use http::request::Parts;
use seawall_policy::refusal::Refusal;

use crate::config::template::{TemplatePart, parse_template};
use crate::config::{self, Diagnostic, PathRegex, SpannedValue, path};
use crate::util::template::RequestValues;

pub(crate) enum PathRewrite {
    Prefix {
        segment_count: usize,
        /// With no trailing slash, so it may be empty.
        replacement: String,
    },
    WholePath {
        regex: Option<PathRegex>,
        template: Vec<TemplatePart>,
    },
}

impl PathRewrite {
    /// If the route has no `rewrite`, `should_strip_prefix` selects one that removes its `path`.
    pub(super) fn build(
        route: &config::RouteConfig,
        should_strip_prefix: bool,
    ) -> Result<Option<Self>, Diagnostic> {
        let segment_count = route.path.count_segments();
        let Some(rewrite) = &route.rewrite else {
            let replacement = String::new();
            return Ok(should_strip_prefix.then_some(Self::Prefix { segment_count, replacement }));
        };
        let template = parse_route_template(rewrite, route)?;
        let has_variable =
            |part: &_| !matches!(part, TemplatePart::Text(_) | TemplatePart::Capture(_));
        let is_prefix = route.path_exact.is_none() && route.path_regex.is_none();
        let is_valid = (rewrite.starts_with('/')
            || matches!(template[..], [TemplatePart::Capture(_), ..]))
            && format!("/{}", **rewrite).parse::<http::Uri>().is_ok()
            && !rewrite.contains('#')
            && !template.iter().any(has_variable)
            && path::decode_segments_leniently(rewrite.split('?').next().unwrap_or_default())
                .is_some();
        if !is_valid {
            let help =
                r#"write a percent-encoded path with no variable or `..`, such as "/posts/$1""#;
            return Err(rewrite.to_diagnostic("`rewrite` is not a valid path", help));
        }
        if route.path_regex.is_none() && rewrite.contains("$1") {
            let help = "match with `path_regex`; the rest of a `path` is appended by itself";
            return Err(rewrite.to_diagnostic("`$1` needs a pattern with a group", help));
        }
        if route.strip_prefix {
            let message = "a route cannot have both `rewrite` and `strip_prefix`";
            return Err(rewrite.to_diagnostic(message, "remove `strip_prefix`"));
        }
        if is_prefix && rewrite.contains('?') {
            let message = "the replacement for a prefix cannot have a query";
            return Err(rewrite.to_diagnostic(message, "match with `path_exact` or `path_regex`"));
        }
        Ok(Some(match is_prefix {
            true => {
                Self::Prefix { segment_count, replacement: rewrite.trim_end_matches('/').into() }
            }
            false => Self::WholePath { regex: route.path_regex.clone(), template },
        }))
    }

    /// Returns the new path and query. The request's query follows that of the template.
    pub(crate) fn apply(&self, head: &Parts) -> Result<String, Refusal> {
        let original_path = head.uri.path();
        let mut target = match self {
            Self::Prefix { segment_count, replacement } => {
                let (prefix, _) = path::split_after_segments(original_path, *segment_count);
                [replacement, &original_path[prefix.len()..]].concat()
            }
            Self::WholePath { regex, template } => {
                let path = path::decode_path(original_path);
                let captures = regex.as_ref().and_then(|regex| regex.0.captures(&path));
                let values = RequestValues::from_head(head);
                let target = values.expand_template(template, "", captures.as_ref());
                String::from_utf8(target).or(Err(Refusal::AmbiguousPath))?
            }
        };
        if !target.starts_with('/') {
            target.insert(0, '/');
        }
        // A capture may complete a dot segment, as `/img..` does for `^/img(.*)` and `/files/$1`.
        let new_path = target.split('?').next().unwrap_or_default();
        if !path::is_unambiguous(new_path) && path::decode_segments_leniently(new_path).is_none() {
            return Err(Refusal::AmbiguousPath);
        }
        if let Some(query) = head.uri.query() {
            target.push(if target.contains('?') { '&' } else { '?' });
            target.push_str(query);
        }
        Ok(target)
    }
}

/// Parses `text`, and checks that the route has each group that it refers to.
pub(super) fn parse_route_template(
    text: &SpannedValue<String>,
    route: &config::RouteConfig,
) -> Result<Vec<TemplatePart>, Diagnostic> {
    let template = parse_template(text, route.path_regex.is_some());
    let group_count = route.path_regex.as_ref().map_or(0, |regex| regex.0.captures_len() - 1);
    let mut group_names =
        route.path_regex.iter().flat_map(|regex| regex.0.capture_names().flatten());
    if let Some(name) = group_names.find(|name| text.contains(&format!("${name}"))) {
        let message = format!("the group `{name}` cannot be referred to by its name");
        return Err(text.to_diagnostic(message, "write its number, from $1 to $9"));
    }
    for part in &template {
        if let TemplatePart::Capture(index) = part
            && *index > group_count
        {
            let message = format!("`path_regex` has no group {index}");
            return Err(text.to_diagnostic(message, "put that part of the pattern in parentheses"));
        }
    }
    Ok(template)
}
