//! Cache keys, and the L1 lookups that use them.

use crate::cache::fill_result::KeyedEntry;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, header};
use seawall_policy::Time;
use seawall_policy::cache::{self, Credentials, SharingScope, UnkeyedIdentity};
use seawall_store::cache::{FlightRole, PurgeBucket};

use super::privacy::RoutedRequest;
use crate::cache::entry::CacheEntry;
use crate::cache::fill_result::FillResult;
use crate::cache::state::L1Value;
use crate::config::RequestKey;
use crate::config::host::normalize_authority;
use crate::proxy::RequestContext;
use crate::proxy::route::CachedRoute;
use crate::runtime_config::{Backend, CachePolicy, HeaderRules, Route};
use crate::util::clock;
use crate::util::request_key;

/// Hit-for-pass: how long requests for an unshareable response skip coalescing.
const HIT_FOR_PASS_TTL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct CacheKey {
    /// Every input that selected the upstream and the resource, each prefixed with its length: the
    /// route, upstream, scheme, authority, path, a trusted proxy's URL headers, the configured key
    /// parts, the cell and shard keys, and the query parameters.
    pub(super) bytes: Vec<u8>,
    pub(super) identity: UnkeyedIdentity,
    /// The `Vary` of a fill in progress, which is not in L1 yet.
    pending_vary: Option<Arc<[HeaderName]>>,
    /// Fills that started at or before this time are not joined.
    flight_horizon: Time,
}

impl CacheKey {
    pub(super) fn from_request(
        context: &RequestContext,
        route: &CachedRoute,
        backend: &Backend,
    ) -> Self {
        let proxy_action = route.get_action();
        let policy = route.get_policy();
        let head = &context.head;
        let mut key = Vec::with_capacity(256);
        let mut append_part = |part: &[u8]| {
            key.extend_from_slice(&(part.len() as u32).to_le_bytes());
            key.extend_from_slice(part);
        };
        append_part(&policy.route_fingerprint.to_le_bytes());
        append_part(backend.upstream.name.as_bytes());
        append_part(&[context.peer.is_tls.into()]);
        append_part(
            normalize_authority(crate::util::request_head::get_authority(head).unwrap_or_default())
                .as_bytes(),
        );
        append_part(head.uri.path().as_bytes());
        // The upstream builds links from the URL headers of a trusted proxy.
        for name in context.info.present_headers.iter_url_headers() {
            append_part(name.as_bytes());
            for value in head.headers.get_all(name) {
                append_part(value.as_bytes());
            }
        }
        let cell_key = proxy_action.backends.cells.as_ref().map(|cells| &cells.key);
        let shard_key = backend.upstream.settings.shard.as_ref().map(|sharding| &sharding.key);
        let parts = policy.settings.key.iter().chain(cell_key).chain(shard_key);
        for part in parts.clone().chain(&policy.identity_keys) {
            append_part(&collect_key_values(part, context));
        }
        if let Some(query) = head.uri.query() {
            for parameter in policy.filter_query(query) {
                append_part(parameter.as_bytes());
            }
        }
        let runtime_config = route.as_proxy_route().get_runtime_config();
        let request = RoutedRequest {
            context,
            key_parts: parts,
            caller_key: runtime_config.config.caller.as_ref(),
            header_rules: &proxy_action.request_headers,
        };
        let identity = UnkeyedIdentity::from_request(&request, &runtime_config.header_classifier);
        Self { bytes: key, identity, pending_vary: None, flight_horizon: Time::default() }
    }

    /// The key for responses that are private to the request's credentials.
    fn build_private_key(&self, context: &RequestContext) -> Vec<u8> {
        let mut key = [&self.bytes[..], b"\xff\xff\xff\xffprivate"].concat();
        let classifier = &context.worker_context.runtime_config.header_classifier;
        cache::write_credentials_key(classifier, &context.head.headers, &mut key);
        key
    }

    /// The key for a response with sharing `scope`, before `Vary` is applied.
    pub(super) fn build_scoped_key(
        &self,
        context: &RequestContext,
        scope: SharingScope,
    ) -> Vec<u8> {
        if scope == SharingScope::SameCredentials {
            self.build_private_key(context)
        } else {
            self.bytes.clone()
        }
    }

    /// The L1 entry for this request, fresh or stale, unless it has been purged.
    pub(super) fn lookup_entry(&self, context: &RequestContext) -> Option<Arc<CacheEntry>> {
        self.lookup_entry_if(context, |entry| entry.is_valid(context))
    }

    /// Like [`Self::lookup_entry`], but includes an entry whose purge this gateway may have missed.
    pub(super) fn lookup_unconfirmed_entry(
        &self,
        context: &RequestContext,
    ) -> Option<Arc<CacheEntry>> {
        self.lookup_entry_if(context, |entry| {
            context
                .worker_context
                .stores
                .cache
                .purge_index
                .is_possibly_valid(&entry.purge_buckets, entry.fetch_started_at)
        })
    }

    fn lookup_entry_if(
        &self,
        context: &RequestContext,
        is_valid: impl Fn(&CacheEntry) -> bool,
    ) -> Option<Arc<CacheEntry>> {
        let shared_entry = lookup_variant(context, &self.bytes)
            .filter(|entry| is_valid(entry) && self.is_entry_shareable(entry));
        if self.identity.credentials == Credentials::None
            || shared_entry.as_ref().is_some_and(|entry| context.now < entry.freshness.get_expiry())
        {
            return shared_entry;
        }
        lookup_variant(context, &self.build_private_key(context))
            .filter(|entry| is_valid(entry))
            .or(shared_entry)
    }

    pub(super) fn is_entry_shareable(&self, entry: &CacheEntry) -> bool {
        match entry.freshness.scope {
            SharingScope::SameCredentials => false,
            SharingScope::UpTo(strongest) if self.identity.credentials > strongest => false,
            // Only an entry with no explicit lifetime has this sharing scope.
            SharingScope::UpTo(Credentials::None) => {
                let headers = &entry.response.headers;
                self.identity.find_private_header(headers, clock::read_wall_clock).is_none()
            }
            SharingScope::UpTo(_) => true,
        }
    }

    /// Whether an entry that another request fetched can be served to this one.
    pub(super) fn matches_entry(&self, context: &RequestContext, keyed_entry: &KeyedEntry) -> bool {
        self.is_entry_shareable(&keyed_entry.entry)
            && keyed_entry.entry.is_valid(context)
            && keyed_entry.key == build_variant_key(&self.bytes, &keyed_entry.vary, context)
    }

    /// Requests are coalesced if they select the same variant and have the same class of
    /// credentials. Only the response shows whether they may share it.
    fn build_flight_key(&self, context: &RequestContext) -> Vec<u8> {
        let mut key = match context.worker_context.runtime_config.l1_cache.peek(&self.bytes) {
            Some(L1Value::Vary(names)) => build_variant_key(&self.bytes, &names, context),
            _ => build_variant_key(
                &self.bytes,
                self.pending_vary.as_deref().unwrap_or_default(),
                context,
            ),
        };
        key.extend(b"\xff\xff\xff\xffflight");
        key.extend([
            self.identity.credentials as u8,
            self.identity.has_unrecognized_headers().into(),
        ]);
        key
    }

    /// Makes [`Self::join_flight`] coalesce only with requests for the same variant.
    pub(super) fn set_vary(&mut self, names: Arc<[HeaderName]>) {
        self.pending_vary = Some(names);
    }

    /// Makes [`Self::join_flight`] replace a fill that started at or before `horizon`.
    pub(super) fn skip_flights_until(&mut self, horizon: Time) {
        self.flight_horizon = horizon;
    }

    pub(super) fn join_flight(
        &self,
        context: &RequestContext,
        policy: &CachePolicy,
    ) -> FlightRole<FillResult, impl Future<Output = Option<FillResult>> + use<>> {
        let cache = &context.worker_context.stores.cache;
        let horizon = cache
            .purge_index
            .get_join_cutoff(&self.compute_purge_buckets(context, policy))
            .max(self.flight_horizon);
        cache.single_flight.join(&self.build_flight_key(context), context.now, horizon)
    }

    pub(super) fn compute_purge_buckets(
        &self,
        context: &RequestContext,
        policy: &CachePolicy,
    ) -> Vec<PurgeBucket> {
        super::purge::compute_request_buckets(
            &crate::util::request_head::get_host(&context.head),
            &context.head.uri,
            Some(policy),
        )
    }

    pub(super) fn is_hit_for_pass(&self, context: &RequestContext) -> bool {
        let value =
            context.worker_context.runtime_config.l1_cache.get(&self.build_flight_key(context));
        matches!(value, Some(L1Value::HitForPass(expires_at)) if context.now < expires_at)
    }

    /// Sets the hit-for-pass marker, which disables coalescing for this flight key.
    pub(super) fn set_hit_for_pass(&self, context: &RequestContext) {
        let marker = L1Value::HitForPass(context.now + HIT_FOR_PASS_TTL);
        context.worker_context.runtime_config.l1_cache.insert(
            &self.build_flight_key(context),
            marker,
            0,
        );
    }

    pub(super) fn clear_hit_for_pass(&self, context: &RequestContext) {
        context.worker_context.runtime_config.l1_cache.remove(&self.build_flight_key(context));
    }
}

pub(super) fn build_variant_key(
    key: &[u8],
    names: &[HeaderName],
    context: &RequestContext,
) -> Vec<u8> {
    let mut key = key.to_vec();
    if !names.is_empty() {
        key.extend(b"\xff\xff\xff\xffvariant");
        cache::write_variant_key(names, &context.head.headers, &mut key);
    }
    // The upstream receives these headers with values that Seawall adds, which are not in `head`.
    let rules =
        context.get_route().and_then(Route::as_proxy_action).map(|action| &action.request_headers);
    for (name, value) in rules.into_iter().flat_map(HeaderRules::iter_values) {
        if names.contains(name) && value.is_template() {
            let value = value.expand_value(context.get_values());
            key.extend(value.iter().flat_map(|value| value.as_bytes()).chain(b"\n"));
        }
    }
    for name in names {
        match name.as_str() {
            "x-forwarded-for" => key.extend(context.peer.address_text.bytes()),
            "x-request-id" => key.extend(context.info.request_id.as_bytes()),
            _ => continue,
        }
        key.push(b'\n');
    }
    key
}

/// The key of a variant with one language in place of `Accept-Language`, whose many spellings would
/// otherwise each need a fetch. `get_language` is given the request's headers.
pub(super) fn build_language_key(
    key: &[u8],
    names: &[HeaderName],
    context: &RequestContext,
    get_language: impl FnOnce(&HeaderMap) -> Option<String>,
) -> Option<Vec<u8>> {
    let index = names.iter().position(|name| name == header::ACCEPT_LANGUAGE)?;
    let language = get_language(&context.head.headers)?;
    let other_names = [&names[..index], &names[index + 1..]].concat();
    let key = build_variant_key(key, &other_names, context);
    Some([&key[..], b"\xff\xff\xff\xfflanguage", language.as_bytes()].concat())
}

fn lookup_variant(context: &RequestContext, key: &[u8]) -> Option<Arc<CacheEntry>> {
    let l1 = &context.worker_context.runtime_config.l1_cache;
    let l1_value = match l1.get(key)? {
        L1Value::Vary(names) => l1.get(&build_variant_key(key, &names, context)).or_else(|| {
            let alias_key =
                build_language_key(key, &names, context, cache::get_preferred_language)?;
            let L1Value::Alias(variant_key) = l1.get(&alias_key)? else { return None };
            l1.get(&variant_key)
        })?,
        l1_value => l1_value,
    };
    let L1Value::Entry(entry) = l1_value else { return None };
    Some(entry)
}

/// An upstream may use any value of a repeated header or cookie, so the key includes all of them.
fn collect_key_values(part: &RequestKey, context: &RequestContext) -> Vec<u8> {
    let mut value = Vec::new();
    match part {
        RequestKey::Header(name) => {
            cache::write_variant_key(std::slice::from_ref(name), &context.head.headers, &mut value)
        }
        RequestKey::Cookie(name) => {
            for (cookie_name, cookie_value) in request_key::parse_cookies(&context.head) {
                if cookie_name == name.as_bytes() {
                    value.extend(cookie_value.iter().chain(b";"));
                }
            }
        }
        // A line break keeps a verified value apart from a query parameter, which a client chooses.
        RequestKey::Ip => value.extend(format!("ip\n{}", context.info.client_address).bytes()),
        RequestKey::Jwt(name) => {
            value.extend(name.bytes().chain(*b"\n"));
            match request_key::extract_value(part, &context.head, context.info.client_address) {
                Some(claim) => value.extend(b"=".iter().chain(&*claim)),
                // The upstream may accept a token that the gateway could not verify.
                None => cache::write_variant_key(
                    &[header::AUTHORIZATION],
                    &context.head.headers,
                    &mut value,
                ),
            }
        }
        _ => value.extend(
            &*request_key::extract_value(part, &context.head, context.info.client_address)
                .unwrap_or_default(),
        ),
    }
    value
}
