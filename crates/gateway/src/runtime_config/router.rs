//! Route matching. Apart from regular expressions, which are matched in one pass, the lookup time is
//! independent of the number of routes.

use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, header};
use regex::bytes::RegexSet;
use rustc_hash::FxHashMap;
use seawall_policy::refusal::Refusal;
use seawall_wire::headers::iter_list_items;

use crate::config::{self, HostPattern, PathRegex, path};

/// Precedence: the most specific host; then an exact path, the first regular expression, or the
/// longest prefix; then a route that lists headers, and one that lists the method.
#[derive(Default)]
pub(crate) struct Router {
    by_host: FxHashMap<String, HostRoutes>,
    any_host: HostRoutes,
}

#[derive(Default)]
struct HostRoutes {
    by_exact_path: FxHashMap<Vec<u8>, PathRoutes>,
    /// Distinct, and in the order of the config.
    regexes: Vec<PathRegex>,
    by_regex_index: Vec<PathRoutes>,
    regex_set: Option<RegexSet>,
    prefixes: TrieNode,
}

#[derive(Default)]
struct TrieNode {
    routes: PathRoutes,
    children: FxHashMap<Vec<u8>, TrieNode>,
}

/// The routes that have the same path, grouped by the headers that they require, the most first.
#[derive(Default)]
struct PathRoutes(Vec<MethodRoutes>);

/// The indexes of the routes that differ only in their methods.
#[derive(Default)]
struct MethodRoutes {
    required_headers: Vec<(HeaderName, HeaderValue)>,
    by_method: Vec<(Method, usize)>,
    any_method: Option<usize>,
}

/// What a route is selected by, apart from the path.
#[derive(Clone, Copy)]
struct Selector<'a> {
    host: &'a str,
    method: &'a Method,
    headers: &'a HeaderMap,
    is_preflight: bool,
}

impl Router {
    /// Inserts `route` as `index`. The error is the index of a route that matches the same
    /// requests.
    pub(super) fn insert_route(
        &mut self,
        route: &config::RouteConfig,
        index: usize,
    ) -> Result<(), usize> {
        if route.host.is_empty() {
            return self.any_host.insert_route(route, index);
        }
        let mut hosts = route.host.iter();
        hosts.try_for_each(|host| {
            self.by_host.entry(host.as_lookup_key().into()).or_default().insert_route(route, index)
        })
    }

    /// Must be called after the last insertion.
    pub(super) fn compile_regexes(&mut self) -> Result<(), regex::Error> {
        for routes in self.by_host.values_mut().chain([&mut self.any_host]) {
            if !routes.regexes.is_empty() {
                routes.regex_set = Some(PathRegex::build_set(&routes.regexes)?);
            }
        }
        Ok(())
    }

    /// Returns the index of the route that matches `head`.
    pub(crate) fn match_request(&self, head: &Parts) -> Result<usize, Refusal> {
        self.match_head(head, &head.method, false)
    }

    /// Returns the index of the route for the request with `method` that the preflight `head`
    /// announces. A header that it names counts as having any value.
    pub(crate) fn match_preflight(&self, head: &Parts, method: &Method) -> Result<usize, Refusal> {
        self.match_head(head, method, true)
    }

    fn match_head(
        &self,
        head: &Parts,
        method: &Method,
        is_preflight: bool,
    ) -> Result<usize, Refusal> {
        let host = if self.by_host.is_empty() {
            "".into()
        } else {
            crate::util::request_head::get_host(head)
        };
        self.match_path(
            Selector { host: &host, method, headers: &head.headers, is_preflight },
            head.uri.path(),
        )
    }

    /// Returns the index of the route for a request without headers. `host` must be normalized.
    pub(crate) fn match_target(
        &self,
        host: &str,
        method: &Method,
        path: &str,
    ) -> Result<usize, Refusal> {
        self.match_path(
            Selector { host, method, headers: &HeaderMap::new(), is_preflight: false },
            path,
        )
    }

    /// A `path` whose strict and lenient parses match different routes is rejected as ambiguous.
    fn match_path(&self, selector: Selector<'_>, path: &str) -> Result<usize, Refusal> {
        let route_index = self.match_segments(selector, path::decode_segments(path));
        if !path::is_unambiguous(path) {
            let mut lenient =
                path::decode_segments_leniently(path).ok_or(Refusal::AmbiguousPath)?;
            if path.ends_with('/') {
                lenient.push(Vec::new());
            }
            if self.match_segments(selector, lenient.iter()) != route_index {
                return Err(Refusal::AmbiguousPath);
            }
        }
        route_index.ok_or(Refusal::NoRoute)
    }

    fn match_segments(
        &self,
        selector: Selector<'_>,
        segments: impl Iterator<Item: AsRef<[u8]>> + Clone,
    ) -> Option<usize> {
        if !self.by_host.is_empty() {
            let keys = HostPattern::list_lookup_keys(selector.host);
            let mut candidates = keys.filter_map(|key| self.by_host.get(key));
            if let Some(route_index) =
                candidates.find_map(|routes| routes.match_segments(selector, segments.clone()))
            {
                return Some(route_index);
            }
        }
        self.any_host.match_segments(selector, segments)
    }
}

impl HostRoutes {
    fn insert_route(&mut self, route: &config::RouteConfig, index: usize) -> Result<(), usize> {
        let routes = if let Some(exact_path) = &route.path_exact {
            self.by_exact_path.entry(path::decode_path(&exact_path.0).into()).or_default()
        } else if let Some(regex) = &route.path_regex {
            let is_same = |other: &PathRegex| other.0.as_str() == regex.0.as_str();
            let regex_index = self.regexes.iter().position(is_same).unwrap_or_else(|| {
                self.regexes.push(regex.clone());
                self.by_regex_index.push(PathRoutes::default());
                self.regexes.len() - 1
            });
            &mut self.by_regex_index[regex_index]
        } else {
            let segments =
                path::decode_segments(&route.path.0).filter(|segment| !segment.is_empty());
            let node = segments.fold(&mut self.prefixes, |node, segment| {
                node.children.entry(segment.into()).or_default()
            });
            &mut node.routes
        };
        routes.insert_route(route, index)
    }

    fn match_segments(
        &self,
        selector: Selector<'_>,
        mut segments: impl Iterator<Item: AsRef<[u8]>> + Clone,
    ) -> Option<usize> {
        if (!self.by_exact_path.is_empty() || self.regex_set.is_some())
            && let Some(index) =
                self.match_whole_path(selector, &path::join_segments(segments.clone()))
        {
            return Some(index);
        }
        let mut node = &self.prefixes;
        let mut longest_match = None;
        loop {
            longest_match = node.routes.find_route(selector).or(longest_match);
            if node.children.is_empty() {
                return longest_match;
            }
            match segments.next().and_then(|segment| node.children.get(segment.as_ref())) {
                Some(child) => node = child,
                None => return longest_match,
            }
        }
    }

    fn match_whole_path(&self, selector: Selector<'_>, path: &[u8]) -> Option<usize> {
        self.by_exact_path.get(path).and_then(|routes| routes.find_route(selector)).or_else(|| {
            let matches = self.regex_set.as_ref()?.matches(path);
            matches.iter().find_map(|index| self.by_regex_index[index].find_route(selector))
        })
    }
}

impl PathRoutes {
    fn insert_route(&mut self, route: &config::RouteConfig, index: usize) -> Result<(), usize> {
        let required_headers: Vec<_> = (route.match_headers.iter())
            .map(|(name, value)| (name.to_header_name(), value.0.clone()))
            .collect();
        let groups = &mut self.0;
        let existing = groups.iter().position(|group| group.required_headers == required_headers);
        let group_index = existing.unwrap_or_else(|| {
            let header_count = required_headers.len();
            let position =
                groups.partition_point(|group| group.required_headers.len() >= header_count);
            groups.insert(position, MethodRoutes { required_headers, ..MethodRoutes::default() });
            position
        });
        groups[group_index].insert_route(route, index)
    }

    fn find_route(
        &self,
        Selector { method, headers, is_preflight, .. }: Selector<'_>,
    ) -> Option<usize> {
        let has_header = |(name, expected): &(HeaderName, HeaderValue)| {
            headers.get_all(name).iter().any(|value| value == expected || expected == "*")
                || is_preflight
                    && iter_list_items(headers, header::ACCESS_CONTROL_REQUEST_HEADERS)
                        .any(|item| item.eq_ignore_ascii_case(name.as_ref()))
        };
        let mut groups =
            self.0.iter().filter(|group| group.required_headers.iter().all(has_header));
        groups.find_map(|group| {
            let as_get = || (method == Method::HEAD).then(|| group.find_by_method(&Method::GET))?;
            group.find_by_method(method).or_else(as_get).or(group.any_method)
        })
    }
}

impl MethodRoutes {
    fn insert_route(&mut self, route: &config::RouteConfig, index: usize) -> Result<(), usize> {
        let mut conflicting_indexes: Vec<_> =
            route.methods.iter().filter_map(|method| self.find_by_method(&method.0)).collect();
        if route.methods.is_empty() {
            conflicting_indexes.extend(self.any_method.replace(index));
        }
        self.by_method.extend(route.methods.iter().map(|method| (method.0.clone(), index)));
        conflicting_indexes
            .into_iter()
            .find(|&other_index| other_index != index)
            .map_or(Ok(()), Err)
    }

    fn find_by_method(&self, method: &Method) -> Option<usize> {
        self.by_method.iter().find(|(candidate, _)| candidate == method).map(|&(_, index)| index)
    }
}
