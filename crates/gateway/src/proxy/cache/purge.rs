//! Cache invalidation by URL, path prefix and tag.

use crate::cache::tags::TAG_HEADERS;
use crate::util::log::line_formatter::redact_secrets;
use http::{HeaderMap, Method, Response, Uri, header};
use seawall_api::PurgeRequest;
use seawall_store::cache::PurgeBucket;

use crate::config::host::normalize_host;
use crate::config::path;
use crate::proxy::RequestContext;
use crate::runtime_config::{CachePolicy, RuntimeConfig};
use crate::stores::Stores;
use crate::util::clock;

/// A longer purge prefix is truncated to this many segments.
const MAX_PREFIX_DEPTH: usize = 8;

/// Normalizes `host` and the first `depth` segments of `path`, so that equivalent URLs share one
/// purge bucket.
fn build_bucket_name(host: &str, path: &str, depth: usize) -> Vec<u8> {
    let mut name = normalize_host(host).into_owned().into_bytes();
    for segment in path::decode_segments(path).filter(|segment| !segment.is_empty()).take(depth) {
        name.extend(b"/".iter().chain(&*segment));
    }
    name
}

fn compute_url_bucket(host: &str, url: &Uri, policy: Option<&CachePolicy>) -> PurgeBucket {
    let mut name = build_bucket_name(host, url.path(), usize::MAX);
    if let Some((query, policy)) = url.query().zip(policy) {
        for pair in policy.filter_query(query) {
            name.extend(b"&".iter().chain(pair.as_bytes()));
        }
    }
    PurgeBucket::from_item(&name)
}

/// The purge buckets of a URL and of its prefixes, both for `host` and for the wildcard host.
pub(super) fn compute_request_buckets(
    host: &str,
    url: &Uri,
    policy: Option<&CachePolicy>,
) -> Vec<PurgeBucket> {
    let depth =
        url.path().split('/').filter(|segment| !segment.is_empty()).count().min(MAX_PREFIX_DEPTH);
    let buckets_for_host = |host| {
        let prefixes = (0..=depth)
            .map(move |depth| PurgeBucket::from_group(&build_bucket_name(host, url.path(), depth)));
        prefixes.chain([compute_url_bucket(host, url, policy)])
    };
    buckets_for_host(host).chain(buckets_for_host("")).collect()
}

fn compute_tag_bucket(tag: &[u8]) -> PurgeBucket {
    PurgeBucket::from_group(&[b"tag ", tag].concat())
}

pub(super) fn compute_tag_buckets(
    response_headers: &HeaderMap,
) -> impl Iterator<Item = PurgeBucket> {
    let values = TAG_HEADERS.into_iter().flat_map(|name| response_headers.get_all(name));
    let tags = values.flat_map(|value| value.as_bytes().split(|byte| b", \t".contains(byte)));
    tags.filter(|tag| !tag.is_empty()).map(compute_tag_bucket)
}

fn find_cache_policy<'a>(
    runtime_config: &'a RuntimeConfig,
    host: &str,
    url: &Uri,
) -> Option<&'a CachePolicy> {
    let route_index = runtime_config.router.match_target(host, &Method::GET, url.path()).ok()?;
    runtime_config.routes[route_index].as_proxy_action()?.cache.as_ref()
}

/// Purges L2 first, so that L1 cannot be refilled from it with the purged response.
async fn purge_buckets(stores: &Stores, buckets: &[PurgeBucket]) -> bool {
    let is_l2_purged = match &stores.cache.l2 {
        Some(l2) => l2.purge(buckets).await,
        None => true,
    };
    let now = clock::now();
    for &bucket in buckets {
        stores.cache.purge_index.purge(bucket, now);
    }
    is_l2_purged
}

/// The `url` or `prefix` of a purge request cannot be parsed.
#[derive(Debug, thiserror::Error)]
#[error("expected a URL, or a path that starts with a slash")]
pub(crate) struct InvalidPurgeUrl;

/// Returns whether Redis confirmed the purge, or `true` if there is no L2.
pub(crate) async fn purge_entries(
    target: &PurgeRequest,
    runtime_config: &RuntimeConfig,
    stores: &Stores,
) -> Result<bool, InvalidPurgeUrl> {
    let parse_url = |text: &str| {
        let url = text.parse().ok().filter(|_| text.starts_with('/') || text.contains("://"));
        url.ok_or(InvalidPurgeUrl)
    };
    let buckets = match target {
        PurgeRequest::Tag(tag) => vec![compute_tag_bucket(tag.as_bytes())],
        PurgeRequest::Prefix(prefix) => {
            let url: Uri = parse_url(prefix)?;
            let name =
                build_bucket_name(url.host().unwrap_or_default(), url.path(), MAX_PREFIX_DEPTH);
            vec![PurgeBucket::from_group(&name)]
        }
        // Without a host, any route's policy may define which query parameters are in the key.
        PurgeRequest::Url(url) => {
            let url: Uri = parse_url(url)?;
            let policies = runtime_config
                .iter_proxy_routes()
                .filter_map(|(_, proxy_action)| proxy_action.cache.as_ref());
            let buckets = policies.map(|policy| {
                compute_url_bucket(url.host().unwrap_or_default(), &url, Some(policy))
            });
            buckets.collect::<std::collections::HashSet<_>>().into_iter().collect()
        }
    };
    Ok(purge_buckets(stores, &buckets).await)
}

/// Purges the URL of a request.
pub(super) async fn purge_request_url(context: &RequestContext, policy: &CachePolicy) {
    let bucket = compute_url_bucket(
        &crate::util::request_head::get_host(&context.head),
        &context.head.uri,
        Some(policy),
    );
    purge_buckets(&context.worker_context.stores, &[bucket]).await;
}

/// After a write that may have had a side effect, purges its URL and the same-host URLs in the
/// response's `Location` and `Content-Location` (RFC 9111, 4.4).
pub(in crate::proxy) async fn invalidate_after_write<B>(
    context: &RequestContext,
    response: Option<&Response<B>>,
) {
    if !context.state.may_have_side_effect()
        || response.is_some_and(|response| response.status().as_u16() >= 400)
    {
        return;
    }
    let worker_context = &context.worker_context;
    let host = &*crate::util::request_head::get_host(&context.head);
    let locations = response.into_iter().flat_map(|response| {
        [header::LOCATION, header::CONTENT_LOCATION].map(|name| response.headers().get(name))
    });
    let location_urls =
        locations.flatten().filter_map(|value| Uri::try_from(value.as_bytes()).ok());
    let urls = location_urls
        .filter(|url| url.host().is_none_or(|other| normalize_host(other) == host))
        .chain([context.head.uri.clone()]);
    let buckets: Vec<_> = urls
        .filter_map(|url| {
            Some(compute_url_bucket(
                host,
                &url,
                Some(find_cache_policy(&worker_context.runtime_config, host, &url)?),
            ))
        })
        .collect();
    if !buckets.is_empty() {
        purge_buckets(&worker_context.stores, &buckets).await;
    }
}

/// Describes a purge for the audit log.
pub(crate) fn describe_purge(target: &PurgeRequest) -> String {
    match target {
        PurgeRequest::Url(url) => redact_secrets(url),
        PurgeRequest::Prefix(prefix) => format!("{prefix} and all below it"),
        PurgeRequest::Tag(tag) => format!("the tag {tag}"),
    }
}
