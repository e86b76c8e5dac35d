//! Verifies JSON Web Tokens against a key set that may rotate.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{bail, ensure};
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use parking_lot::RwLock;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;

use crate::config::{JwtConfig, ListSource};
use crate::util::http_client::HttpClient;
use crate::util::request_key::VerifiedClaims;

pub(crate) const MAX_JWKS_BYTES: usize = 1 << 20;
const MAX_KEY_COUNT: usize = 100;
const MAX_TOKEN_BYTES: usize = 16 * 1024;
/// The clock skew that is tolerated for `exp` and `nbf`.
const LEEWAY_SECONDS: u64 = 30;

const FETCH_TIMEOUT: Duration = Duration::from_secs(3);
const REFRESH_INTERVAL: Duration = Duration::from_mins(5);
/// Tokens with unknown key ids cause at most one fetch in this time.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(2);

/// The bound on the tokens that one thread remembers.
const MAX_CACHED_BYTES: usize = 2 << 20;

/// Numbers the key sets, so that a token is verified again after a rotation or a reload.
static NEXT_GENERATION: AtomicU64 = AtomicU64::new(1);

thread_local! {
    /// A signature check costs more than forwarding a request, and a client reuses its token.
    static TOKEN_CACHE: RefCell<TokenCache> = RefCell::default();
}

#[derive(Default)]
struct TokenCache {
    generation: u64,
    total_bytes: usize,
    by_token: HashMap<Box<[u8]>, VerifiedClaims>,
}

pub(crate) enum TokenError {
    Invalid,
    /// The key set has no key with the token's id, or has never been loaded.
    UnknownKey,
}

struct VerificationKey {
    id: Option<String>,
    key: DecodingKey,
    validation: Validation,
}

pub(crate) struct JwtVerifier {
    pub settings: JwtConfig,
    keys: RwLock<Vec<VerificationKey>>,
    /// Zero until keys have been loaded.
    generation: AtomicU64,
    /// When the last fetch began. It is locked until a fetch has ended.
    fetched_at: Arc<tokio::sync::Mutex<Option<Instant>>>,
}

impl JwtVerifier {
    pub(crate) fn new(settings: &JwtConfig) -> Self {
        Self {
            settings: settings.clone(),
            keys: RwLock::default(),
            generation: AtomicU64::new(0),
            fetched_at: Arc::default(),
        }
    }

    pub(crate) fn has_keys(&self) -> bool {
        self.generation.load(Relaxed) != 0
    }

    /// Replaces the keys. Those that are not for signatures, or are of an unknown type, are skipped.
    pub(crate) fn load_keys(&self, json: &[u8]) -> anyhow::Result<()> {
        #[derive(Deserialize)]
        struct KeySet {
            keys: Vec<Value>,
        }
        // The parser's message could quote a secret key.
        let KeySet { keys } = serde_json::from_slice(json).map_err(|error| {
            anyhow::anyhow!("it is not a JSON object with a list of `keys` (line {})", error.line())
        })?;
        let results: Vec<_> = keys.into_iter().map(|key| self.build_key(key)).collect();
        if let Some(Err(cause)) = results.first().filter(|_| results.iter().all(Result::is_err)) {
            bail!("it has no usable signature key: the first {cause}");
        }
        let keys: Vec<_> = results.into_iter().flatten().collect();
        let key_count = keys.len();
        ensure!(
            (1..=MAX_KEY_COUNT).contains(&key_count),
            "it has {key_count} usable signature keys, and 1 to {MAX_KEY_COUNT} are supported"
        );
        *self.keys.write() = keys;
        self.generation.store(NEXT_GENERATION.fetch_add(1, Relaxed), Relaxed);
        Ok(())
    }

    /// The error is the reason to skip the key, and does not quote it.
    fn build_key(&self, json: Value) -> Result<VerificationKey, &'static str> {
        let algorithm = json["alg"].as_str().map(str::parse::<Algorithm>).transpose();
        let algorithm =
            algorithm.or(Err("has an `alg` that is not a supported signature algorithm"))?;
        let jwk: Jwk = serde_json::from_value(json)
            .or(Err("has an unknown `kty` or `crv`, or lacks a parameter of its type"))?;
        if jwk.common.public_key_use == Some(PublicKeyUse::Encryption) {
            return Err(r#"has `use` = "enc""#);
        }
        let key = DecodingKey::from_jwk(&jwk)
            .or(Err("has an unknown `kty`, or a parameter that is not base64url"))?;
        let mut validation =
            algorithm.map_or_else(|| Validation::new_for_family(key.family()), Validation::new);
        validation.leeway = LEEWAY_SECONDS;
        validation.validate_nbf = true;
        validation.validate_aud = self.settings.audience.is_some();
        if let Some(audience) = &self.settings.audience {
            validation.set_audience(&[audience]);
            validation.required_spec_claims.insert("aud".into());
        }
        if let Some(issuer) = &self.settings.issuer {
            validation.set_issuer(&[issuer]);
            validation.required_spec_claims.insert("iss".into());
        }
        Ok(VerificationKey { id: jwk.common.key_id, key, validation })
    }

    pub(crate) fn verify_token(&self, token: &[u8]) -> Result<VerifiedClaims, TokenError> {
        let generation = self.generation.load(Relaxed);
        TOKEN_CACHE.with_borrow_mut(|cache| {
            if cache.generation != generation || cache.total_bytes > MAX_CACHED_BYTES {
                *cache = TokenCache { generation, ..TokenCache::default() };
            }
            if let Some(claims) = cache.by_token.get(token) {
                let expires_at = claims.0["exp"].as_f64().unwrap_or(0.0) as u64;
                let is_current = jsonwebtoken::get_current_timestamp()
                    <= expires_at.saturating_add(LEEWAY_SECONDS);
                return is_current.then(|| claims.clone()).ok_or(TokenError::Invalid);
            }
            let claims = self.check_signature(token)?;
            cache.total_bytes += token.len();
            cache.by_token.insert(token.into(), claims.clone());
            Ok(claims)
        })
    }

    fn check_signature(&self, token: &[u8]) -> Result<VerifiedClaims, TokenError> {
        if token.len() > MAX_TOKEN_BYTES {
            return Err(TokenError::Invalid);
        }
        let header = jsonwebtoken::decode_header(token).or(Err(TokenError::Invalid))?;
        let keys = self.keys.read();
        let has_id = |key: &&VerificationKey| {
            header.kid.is_none() || key.id.is_none() || key.id == header.kid
        };
        let mut candidates = keys.iter().filter(has_id).peekable();
        if candidates.peek().is_none() {
            let claims = jsonwebtoken::dangerous::insecure_decode_claims::<Value>(token);
            let has_issuer = |issuer: &String| claims.is_ok_and(|claims| claims["iss"] == **issuer);
            let is_expected_issuer = self.settings.issuer.as_ref().is_none_or(has_issuer);
            return Err(if is_expected_issuer {
                TokenError::UnknownKey
            } else {
                TokenError::Invalid
            });
        }
        let data =
            candidates.find_map(|key| jsonwebtoken::decode(token, &key.key, &key.validation).ok());
        data.map(|data| VerifiedClaims(Arc::new(data.claims))).ok_or(TokenError::Invalid)
    }

    /// Whether [`Self::refresh_keys`] would fetch without waiting.
    pub(crate) fn can_refresh_now(&self) -> bool {
        let fetched_at = self.fetched_at.try_lock();
        fetched_at.is_ok_and(|time| time.is_none_or(|time| time.elapsed() >= MIN_FETCH_INTERVAL))
    }

    /// Waits for a fetch of the keys that begins after this call. A failure keeps the old keys.
    pub(crate) async fn refresh_keys(self: Arc<Self>) {
        let ListSource::Url(url) = self.settings.jwks.clone() else { return };
        let requested_at = Instant::now();
        let mut fetched_at = self.fetched_at.clone().lock_owned().await;
        if *fetched_at > Some(requested_at) {
            return;
        }
        // A task, because other requests wait for the result even if this one is cancelled.
        let fetch = tokio::task::spawn_local(async move {
            if let Some(previous) = *fetched_at {
                tokio::time::sleep_until(previous + MIN_FETCH_INTERVAL).await;
            }
            *fetched_at = Some(Instant::now());
            let json = HttpClient::new(&url).get(MAX_JWKS_BYTES, FETCH_TIMEOUT).await;
            if let Err(error) = json.and_then(|json| self.load_keys(&json)) {
                tracing::warn!("cannot load the JWT keys from {url}: {error:#}");
            }
        });
        let _ = fetch.await;
    }

    pub(crate) async fn refresh_periodically(self: Arc<Self>) {
        loop {
            if self.can_refresh_now() {
                self.clone().refresh_keys().await;
            }
            let interval = if self.has_keys() { REFRESH_INTERVAL } else { 5 * MIN_FETCH_INTERVAL };
            tokio::time::sleep(interval).await;
        }
    }
}
