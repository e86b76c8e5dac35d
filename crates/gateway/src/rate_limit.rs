//! The runtime form of rate limits and waiting rooms.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::{Arc, OnceLock};

use http::{HeaderName, HeaderValue};
use parking_lot::Mutex;
use seawall_policy::Time;
use seawall_policy::rate_limit::Quota;
use seawall_policy::waiting_room::WaitingRoomPolicy;
use seawall_store::rate_limit::{DEFAULT_MAX_KEYS, LimiterStats, RateLimiter};

use crate::config::{self, Algorithm, Diagnostic, Rate, RequestKey, SpannedValue};
use crate::stores::Stores;
use crate::util::request_key;

/// A named rate limit, with its tiers and its limiter.
pub(crate) struct RateLimit {
    pub name: String,
    pub settings: config::RateLimitConfig,
    pub default_tier: QuotaTier,
    pub tiers_by_name: HashMap<Vec<u8>, Arc<QuotaTier>>,
    /// The tier of each encoded bucket key that the config lists. `None` means exempt.
    pub tiers_by_key: HashMap<Vec<u8>, Option<Arc<QuotaTier>>>,
    pub tier_header: Option<HeaderName>,
    /// Created on activation, because validating a config starts no Redis client.
    limiter: Arc<OnceLock<RateLimiter>>,
    /// One snapshot of the limiter's counts per second, oldest first.
    history: Arc<Mutex<VecDeque<LimiterStats>>>,
}

const HISTORY_SECONDS: usize = 60;

/// The type tags in an encoded bucket key. They are hashed into Redis keys, and must not change.
const VALUE_TAG: u8 = b'v';
const ADDRESS_TAG: u8 = b'a';

pub(crate) struct QuotaTier {
    pub quota: Quota,
    /// The value of the `RateLimit-Policy` header.
    pub policy_header: HeaderValue,
}

impl QuotaTier {
    pub(crate) fn new(
        name: &str,
        limit: &config::RateLimitConfig,
        rate: Rate,
        burst: Option<NonZeroU32>,
    ) -> Self {
        let count = rate.count.get();
        let period = rate.period;
        let quota = match limit.algorithm {
            Algorithm::TokenBucket => {
                Quota::token_bucket(count, period, burst.unwrap_or(rate.count).get())
            }
            Algorithm::LeakyBucket => Quota::leaky_bucket(count, period, limit.wait.0),
            Algorithm::SlidingWindow => Quota::sliding_window(count, period),
            Algorithm::FixedWindow => Quota::fixed_window(count, period),
        };
        let (count, seconds) = quota.advertised();
        Self {
            quota,
            policy_header: seawall_policy::rate_limit::headers::format_policy(name, count, seconds),
        }
    }
}

impl RateLimit {
    pub(crate) fn build(
        name: &str,
        settings: &SpannedValue<config::RateLimitConfig>,
        previous: Option<&Self>,
    ) -> Result<Self, Diagnostic> {
        let mut bursts = settings.tier.values().map(|tier| tier.burst).chain([settings.burst]);
        if settings.algorithm != Algorithm::TokenBucket && bursts.any(|burst| burst.is_some()) {
            let help = "remove `burst`; a leaky bucket delays requests by up to `wait` instead";
            return Err(settings.to_diagnostic("only a token bucket has a burst", help));
        }
        let mut tiers_by_name = HashMap::new();
        let mut tiers_by_key = HashMap::new();
        let mut assign_tier = |values: &[String],
                               tier: Option<&Arc<QuotaTier>>|
         -> Result<(), Diagnostic> {
            for value in values {
                let Some(bucket_key) = encode_bucket_key(&settings.key, value) else {
                    let message = "a value in `exempt` or `keys` does not fit this limit's `key`";
                    let help = "give one value for each part of `key`, separated by spaces";
                    return Err(settings.to_diagnostic(message, help));
                };
                if tiers_by_key.insert(bucket_key, tier.cloned()).is_some() {
                    let message = "a key is listed twice in `exempt` or `keys`";
                    return Err(settings.to_diagnostic(message, "give each key one tier"));
                }
            }
            Ok(())
        };
        assign_tier(&settings.exempt, None)?;
        for (tier_name, tier_settings) in &settings.tier {
            let tier =
                Arc::new(QuotaTier::new(name, settings, tier_settings.rate, tier_settings.burst));
            assign_tier(&tier_settings.keys, Some(&tier))?;
            tiers_by_name.insert(tier_name.0.clone().into(), tier);
        }
        Ok(Self {
            name: name.into(),
            default_tier: QuotaTier::new(name, settings, settings.rate, settings.burst),
            tiers_by_name,
            tiers_by_key,
            tier_header: settings
                .tier_header
                .as_ref()
                .map(config::ConfigHeaderName::to_header_name),
            limiter: previous.map(|previous| previous.limiter.clone()).unwrap_or_default(),
            history: previous.map(|previous| previous.history.clone()).unwrap_or_default(),
            settings: (**settings).clone(),
        })
    }

    pub(crate) fn get_limiter(&self, stores: &Stores) -> &RateLimiter {
        self.limiter
            .get_or_init(|| RateLimiter::new(&self.name, DEFAULT_MAX_KEYS, stores.redis.as_ref()))
    }

    /// Evicts idle keys and records a snapshot of the counts. Must be called once per second.
    pub(crate) fn tick(&self, now: Time, stores: &Stores) {
        let limiter = self.get_limiter(stores);
        let mut history = self.history.lock();
        limiter.evict_idle_keys(now);
        history.push_back(limiter.get_stats());
        if history.len() > HISTORY_SECONDS {
            history.pop_front();
        }
    }

    /// The ratio of requests that were rejected in about the last minute.
    pub(crate) fn get_rejection_ratio(&self) -> f64 {
        let Some(limiter) = self.limiter.get() else { return 0.0 };
        let history = self.history.lock();
        let oldest = history.front().filter(|_| history.len() == HISTORY_SECONDS);
        let current = limiter.get_stats();
        let allowed = current.allowed_count - oldest.map_or(0, |oldest| oldest.allowed_count);
        let refused = current.rejected_count - oldest.map_or(0, |oldest| oldest.rejected_count);
        refused as f64 / (allowed + refused).max(1) as f64
    }

    /// Whether the capacity of every tier is at least `cost`.
    pub(crate) fn can_admit_cost(&self, cost: u32) -> bool {
        let mut tiers = self.tiers_by_name.values().map(Arc::as_ref).chain([&self.default_tier]);
        tiers.all(|tier| tier.quota.capacity(cost.into()) >= cost.into())
    }

    /// Appends `part` to `bucket_key` as a tag, a length and a value. The length prefix makes the
    /// encoding of several parts unambiguous.
    pub(crate) fn append_key_part(bucket_key: &mut Vec<u8>, part: KeyPart<'_>) {
        let (tag, bytes) = match part {
            KeyPart::Value(bytes) => (VALUE_TAG, bytes),
            KeyPart::Address(text) => (ADDRESS_TAG, text.as_bytes()),
        };
        bucket_key.push(tag);
        bucket_key.extend((bytes.len() as u32).to_le_bytes());
        bucket_key.extend(bytes);
    }

    /// Formats `bucket_key` for display, with a hash instead of each part that may be a secret.
    pub(crate) fn format_key(&self, mut bucket_key: &[u8]) -> String {
        let mut labels = Vec::new();
        for key in self.settings.key.iter() {
            let Some(([tag, length @ ..], rest)) = bucket_key.split_first_chunk::<5>() else {
                break;
            };
            let (part, remaining_parts) = rest.split_at(u32::from_le_bytes(*length) as usize);
            bucket_key = remaining_parts;
            labels.push(if *tag == ADDRESS_TAG || key.is_public() {
                part.escape_ascii().to_string()
            } else {
                let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, part);
                format!("sha256:{}", const_hex::encode(&digest.as_ref()[..6]))
            });
        }
        labels.join(" ")
    }
}

/// One part of a bucket key.
pub(crate) enum KeyPart<'a> {
    Value(&'a [u8]),
    Address(&'a str),
}

/// Encodes `text` from the config, which has one space-separated value for each of `parts`.
fn encode_bucket_key(parts: &[RequestKey], text: &str) -> Option<Vec<u8>> {
    let mut bucket_key = Vec::new();
    let mut values = text.splitn(parts.len(), ' ');
    for part in parts {
        match (part, values.next()?) {
            (RequestKey::Ip, address) => {
                let subscriber =
                    request_key::mask_to_subscriber(address.parse::<IpAddr>().ok()?.to_canonical());
                RateLimit::append_key_part(
                    &mut bucket_key,
                    KeyPart::Address(&subscriber.to_string()),
                );
            }
            (_, value) => {
                RateLimit::append_key_part(&mut bucket_key, KeyPart::Value(value.as_bytes()))
            }
        }
    }
    (!bucket_key.is_empty()).then_some(bucket_key)
}

/// The waiting room of one route.
pub(crate) struct RouteWaitingRoom {
    pub policy: WaitingRoomPolicy,
    /// Contains a hash of the route's name, so that one caller can wait in several rooms.
    pub cookie_name: String,
    route_name: Arc<str>,
    state: Arc<OnceLock<seawall_store::waiting_room::WaitingRoom>>,
}

impl RouteWaitingRoom {
    pub(crate) fn build(
        route_name: &Arc<str>,
        settings: &config::WaitingRoomConfig,
        previous: Option<&Self>,
    ) -> Self {
        let Rate { count, period } = settings.rate;
        Self {
            policy: WaitingRoomPolicy::new(
                count.get(),
                period,
                settings.burst.unwrap_or(count).get(),
                settings.max_wait.0,
            ),
            cookie_name: format!(
                "seawall-ticket-{:08x}",
                seawall_policy::hash::hash_key(route_name.as_bytes()) as u32
            ),
            route_name: route_name.clone(),
            state: previous.map(|previous| previous.state.clone()).unwrap_or_default(),
        }
    }

    pub(crate) fn get_state(&self, stores: &Stores) -> &seawall_store::waiting_room::WaitingRoom {
        let create_room = || {
            seawall_store::waiting_room::WaitingRoom::new(
                &self.route_name,
                &stores.ticket_signer,
                stores.redis.as_ref(),
            )
        };
        self.state.get_or_init(create_room)
    }
}
