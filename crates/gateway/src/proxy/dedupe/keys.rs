//! The names under which a keyed write is recorded. Their layout is part of the stored format.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::{HeaderMap, HeaderName, header};
use seawall_policy::idempotency::is_random_key;
use seawall_policy::identity::{HeaderClass, HeaderClassifier, is_anonymous_cookie};
use serde::Deserialize;

use crate::proxy::RequestContext;
use crate::proxy::caller::Caller;
use crate::runtime_config::RuntimeConfig;
use crate::util::request_head::{get_host, get_target};
use crate::util::request_key::{self, API_KEY};
use seawall_policy::refusal::Refusal;

const MAX_KEY_BYTES: usize = 255;
/// A line that no header value can equal, and so no fingerprint of version 1 contains.
const FINGERPRINT_VERSION: &[u8] = b"\x002";
/// No host starts with these bytes, so the keys of the three kinds of record never collide.
const ORIGIN_GUARD_PREFIX: &[u8] = b"\0";
const USER_GUARD_PREFIX: &[u8] = b"\x01";

/// The header's specification has the key in quotes, and most clients send it without.
pub(super) fn parse_key(headers: &HeaderMap) -> Result<&[u8], Refusal> {
    let mut lines = headers.get_all(super::IDEMPOTENCY_KEY).into_iter();
    let key = lines.next().filter(|_| lines.next().is_none()).ok_or(Refusal::BadKey)?.as_bytes();
    let key = key.strip_prefix(b"\"").and_then(|key| key.strip_suffix(b"\"")).unwrap_or(key);
    (1..=MAX_KEY_BYTES).contains(&key.len()).then_some(key).ok_or(Refusal::BadKey)
}

/// The settings that determine which parts of a request identify its user.
#[derive(Clone, Copy)]
pub(super) struct IdentityRules<'a> {
    /// Whether the config sets `caller`.
    has_caller_key: bool,
    credential_headers: &'a [HeaderName],
    header_classifier: &'a HeaderClassifier,
}

impl<'a> IdentityRules<'a> {
    pub(super) fn from_config(runtime_config: &'a RuntimeConfig) -> Self {
        Self {
            has_caller_key: runtime_config.config.caller.is_some(),
            credential_headers: &runtime_config.credential_headers,
            header_classifier: &runtime_config.header_classifier,
        }
    }
}

/// A keyed write has two kinds of record, because a replay and a second execution need different evidence.
///
/// The response is replayed only to provably the same user, and the write runs again only for
/// probably another user. A request that is neither, such as a repeat under a renewed token, finds
/// only a guard record and is rejected.
///
/// The fingerprints and the origin keys lack the request body, which is appended for each claim.
pub(super) struct RecordKeys {
    /// The host, the idempotency key and the caller.
    pub(super) response_key: Vec<u8>,
    /// The request, and the credentials that the caller does not cover.
    pub(super) fingerprint: Vec<u8>,
    /// The fingerprint in format version 1, which omits some credentials. It never equals a current
    /// fingerprint. `None` if the config's `caller` identifies the user, where the two are the same.
    pub(super) fingerprint_v1: Option<Vec<u8>>,
    /// The guard of the request's [`Identity`], if it has one.
    pub(super) user_guard: Option<UserGuard>,
    /// The keys of the guards that identical requests with an origin in common share.
    pub(super) origin_keys: Vec<Vec<u8>>,
    /// The fingerprint of those guards. Only two identities of one kind show that two users differ.
    pub(super) identity_kind: Option<&'static [u8]>,
}

pub(super) struct UserGuard {
    /// The host, the idempotency key, the identity and the path. With the path in it, a forged JWT
    /// cannot occupy another user's key through a path that needs no authentication.
    pub(super) key: Vec<u8>,
    /// The request, without credentials.
    pub(super) fingerprint: Vec<u8>,
}

/// A credential that does not change between two attempts, unlike a token.
struct Identity {
    kind: &'static [u8],
    value: Vec<u8>,
}

impl RecordKeys {
    pub(super) fn new(context: &RequestContext, rules: IdentityRules<'_>, key: &[u8]) -> Self {
        let host = get_host(&context.head);
        let host = host.as_bytes();
        let caller = crate::proxy::caller::identify_caller(context);
        let is_named = matches!(caller, Caller::Named(_));
        // Only the last of these parts can contain a line break.
        let response_key = [host, key, &caller.to_bytes()].join(&b'\n');
        let build_origin_key = |origin: Vec<u8>| {
            [ORIGIN_GUARD_PREFIX, &encode_head(context, &[host.into(), key.into(), origin])]
                .concat()
        };
        // Two users do not choose a random key by coincidence, so it has one origin for all.
        let random_key_origins = is_random_key(key).then(|| vec![Vec::new()]);
        if is_named && rules.has_caller_key {
            return Self {
                response_key,
                fingerprint: encode_head(context, &[]),
                fingerprint_v1: None,
                user_guard: None,
                origin_keys: random_key_origins
                    .into_iter()
                    .flatten()
                    .map(build_origin_key)
                    .collect(),
                identity_kind: Some(b"caller"),
            };
        }
        // An address, or a token that an application shares among its users, is not one user.
        let mut credentials = list_credentials(context, rules, &caller);
        credentials.insert(0, FINGERPRINT_VERSION.into());
        let credentials_v1 =
            if is_named { Vec::new() } else { list_credentials_v1(context, rules) };
        let origins = random_key_origins.unwrap_or_else(|| list_origins(context, rules));
        let identity = find_identity(&context.head.headers);
        let path = context.head.uri.path().as_bytes();
        Self {
            response_key,
            fingerprint: encode_head(context, &credentials),
            fingerprint_v1: Some(encode_head(context, &credentials_v1)),
            identity_kind: identity.as_ref().map(|identity| identity.kind),
            user_guard: identity.map(|Identity { kind, value }| UserGuard {
                key: [USER_GUARD_PREFIX, host, key, path, kind, &value].join(&b'\n'),
                fingerprint: encode_head(context, &[]),
            }),
            origin_keys: origins.into_iter().map(build_origin_key).collect(),
        }
    }
}

/// The address, the cookies and the other credential headers, except `Authorization`. A duplicate
/// most likely has at least one of them unchanged.
fn list_origins(context: &RequestContext, rules: IdentityRules<'_>) -> Vec<Vec<u8>> {
    let address = request_key::mask_to_subscriber(context.info.client_address).to_string();
    let credential_lines = list_header_lines(&context.head.headers, |name| {
        ![header::AUTHORIZATION, header::COOKIE].contains(name)
            && rules.header_classifier.classify(name) == HeaderClass::Credential
    });
    let credentials = (!credential_lines.is_empty()).then(|| credential_lines.join(&b'\r'));
    let origins = [Some(address.into_bytes()), join_identifying_cookies(context), credentials];
    origins.into_iter().flatten().collect()
}

/// The selected headers as `name:value`, sorted by name.
fn list_header_lines(
    headers: &HeaderMap,
    is_selected: impl Fn(&HeaderName) -> bool,
) -> Vec<Vec<u8>> {
    let mut selected: Vec<_> = headers.iter().filter(|(name, _)| is_selected(name)).collect();
    selected.sort_by_key(|(name, _)| name.as_str());
    selected.iter().map(|(name, value)| [name.as_ref(), value.as_bytes()].join(&b':')).collect()
}

/// The `Cookie` header without the cookies that are known to be anonymous, if any is left.
fn join_identifying_cookies(context: &RequestContext) -> Option<Vec<u8>> {
    // An intermediary may have joined two `Cookie` headers with a comma, which hides a cookie.
    let cookies = request_key::parse_cookies(&context.head).filter(|(name, value)| {
        !is_anonymous_cookie(name) || value.windows(2).any(|pair| pair == b", ")
    });
    let mut cookies: Vec<_> = cookies.collect();
    // The sort is stable, because the order of cookies with one name may select the user.
    cookies.sort_by_key(|&(name, _)| name);
    let pairs: Vec<_> = cookies.iter().map(|&(name, value)| [name, value].join(&b'=')).collect();
    (!pairs.is_empty()).then(|| pairs.join(&b"; "[..]))
}

/// The body follows the result. No item of `extra_lines` may contain a line break.
fn encode_head(context: &RequestContext, extra_lines: &[Vec<u8>]) -> Vec<u8> {
    let method = context.head.method.as_str();
    let mut lines = vec![method.as_bytes(), get_target(&context.head).as_bytes()];
    lines.extend(extra_lines.iter().map(Vec::as_slice));
    lines.extend([&b"\r"[..], b""]);
    lines.join(&b'\n')
}

fn list_credentials_v1(context: &RequestContext, rules: IdentityRules<'_>) -> Vec<Vec<u8>> {
    let names = rules.credential_headers.iter();
    let values = names.flat_map(|name| context.head.headers.get_all(name));
    values.map(|value| value.as_bytes().into()).collect()
}

/// Everything besides `caller` that may select the user.
fn list_credentials(
    context: &RequestContext,
    rules: IdentityRules<'_>,
    caller: &Caller<'_>,
) -> Vec<Vec<u8>> {
    let headers = &context.head.headers;
    let mut lines: Vec<Vec<u8>> = Vec::new();
    for name in rules.credential_headers {
        if name == header::COOKIE {
            lines.extend(join_identifying_cookies(context));
        } else {
            let values = headers.get_all(name).iter().map(|value| value.as_bytes());
            let is_caller =
                |value: &[u8]| matches!(caller, Caller::Named(named) if **named == *value);
            lines.extend(values.filter(|value| !is_caller(value)).map(Vec::from));
        }
    }

    let is_included = |name: &HeaderName| match rules.header_classifier.classify(name) {
        HeaderClass::Anonymous => false,
        HeaderClass::Credential => !rules.credential_headers.contains(name),
        HeaderClass::Unrecognized => true,
    };
    lines.extend(list_header_lines(headers, is_included));
    if context.info.has_connection_auth {
        let session_id = context.peer.connection_auth.session_id().unwrap_or_default();
        lines.push(session_id.to_string().into());
    }
    lines
}

/// A JWT's subject, or else a Basic password, or else an API key.
fn find_identity(headers: &HeaderMap) -> Option<Identity> {
    let password = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, password) = value.as_bytes().split_at_checked("basic ".len())?;
        scheme.eq_ignore_ascii_case(b"basic ").then(|| password.trim_ascii().into())
    });
    let candidates = [
        (&b"jwt"[..], parse_jwt_subject(headers)),
        (b"password", password),
        (b"api key", headers.get(API_KEY).map(|value| value.as_bytes().into())),
    ];
    candidates.into_iter().find_map(|(kind, value)| Some(Identity { kind, value: value? }))
}

/// The issuer and subject of a bearer JWT. The signature is not verified, so these claims show only
/// that two users differ, never that they are the same.
fn parse_jwt_subject(headers: &HeaderMap) -> Option<Vec<u8>> {
    #[derive(Deserialize)]
    struct Claims {
        #[serde(default)]
        iss: serde_json::Value,
        sub: serde_json::Value,
    }
    let payload = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split('.').nth(1)?;
    let claims: Claims =
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(payload).ok()?).ok()?;
    serde_json::to_vec(&[claims.iss, claims.sub]).ok()
}
