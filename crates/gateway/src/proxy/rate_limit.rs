//! The rate limiting stage.

use std::sync::Arc;
use std::time::Duration;

use seawall_policy::rate_limit::headers::{RATE_LIMIT, RATE_LIMIT_POLICY, format_service_limit};
use seawall_store::rate_limit::{AcquireResult, Grant};

use super::RequestContext;
use crate::config::RequestKey;
use crate::rate_limit::{KeyPart, QuotaTier, RateLimit};
use crate::state::overrides::RuntimeOverrides;
use crate::util::clock;
use crate::util::request_key;
use seawall_policy::refusal::Refusal;

/// The tokens granted to a request, recorded so that they can be refunded.
#[derive(Default)]
pub(super) struct RateLimitGrants {
    grants: Vec<LimitGrant>,
}

struct LimitGrant {
    limit: Arc<RateLimit>,
    grant: Grant,
}

/// Refunds all of a request's tokens, because a later limit has refused it.
pub(super) fn refund_tokens(context: &mut RequestContext) {
    context
        .state
        .response_headers
        .retain(|(name, _)| name != RATE_LIMIT && name != RATE_LIMIT_POLICY);
    for LimitGrant { limit, grant } in context.state.rate_limit_grants.grants.drain(..) {
        limit.get_limiter(&context.worker_context.stores).refund(context.now, grant);
    }
}

/// Acquires `cost` tokens from all of `limits` or from none, then sleeps for the longest leaky
/// bucket delay.
pub(super) async fn acquire_tokens(
    context: &mut RequestContext,
    limits: &[Arc<RateLimit>],
    cost: u32,
) -> Result<(), Refusal> {
    let worker_context = context.worker_context.clone();
    let mut delay = Duration::ZERO;
    for limit in limits {
        if context
            .state
            .rate_limit_grants
            .grants
            .iter()
            .any(|granted| Arc::ptr_eq(&granted.limit, limit))
        {
            continue;
        }
        let bucket_key = build_bucket_key(context, limit);
        let Some(tier) = select_tier(context, &worker_context.overrides, limit, &bucket_key) else {
            continue;
        };
        let label = || limit.format_key(&bucket_key);
        let decision = match limit.get_limiter(&worker_context.stores).acquire(
            context.now,
            &bucket_key,
            &tier.quota,
            cost,
            label,
        ) {
            AcquireResult::Ready(decision) => decision,
            AcquireResult::Pending(decision) => {
                let decision = decision.await;
                context.now = clock::now();
                decision
            }
        };
        match decision {
            Err(_) if limit.settings.shadow => {}
            Err(retry_after) => {
                refund_tokens(context);
                context.set_retry_after(retry_after);
                add_rate_limit_headers(
                    context,
                    limit,
                    tier,
                    0,
                    retry_after.max(Duration::from_nanos(1)),
                );
                return Err(Refusal::RateLimited);
            }
            Ok(grant) => {
                if !limit.settings.shadow {
                    delay = delay.max(grant.quota_status.delay);
                    // The state of a bucket that all callers share is not disclosed to them.
                    if !bucket_key.is_empty() {
                        add_rate_limit_headers(
                            context,
                            limit,
                            tier,
                            grant.quota_status.remaining,
                            grant.quota_status.reset_after,
                        );
                    }
                }
                context
                    .state
                    .rate_limit_grants
                    .grants
                    .push(LimitGrant { limit: limit.clone(), grant });
            }
        }
    }
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
        context.now = clock::now();
    }
    Ok(())
}

fn add_rate_limit_headers(
    context: &mut RequestContext,
    limit: &RateLimit,
    tier: &QuotaTier,
    remaining: u32,
    reset: Duration,
) {
    context.add_response_header(RATE_LIMIT_POLICY, tier.policy_header.clone());
    context.add_response_header(RATE_LIMIT, format_service_limit(&limit.name, remaining, reset));
}

/// The client address replaces a missing key part, so that such a request neither bypasses the
/// limit nor shares one bucket with all other clients.
fn build_bucket_key(context: &RequestContext, limit: &RateLimit) -> Vec<u8> {
    let mut bucket_key = Vec::new();
    let address = context.info.client_address;
    for part in limit.settings.key.iter() {
        let value = if *part == RequestKey::Ip {
            None
        } else {
            request_key::extract_value(part, &context.head, address)
        };
        match value {
            Some(value) => RateLimit::append_key_part(&mut bucket_key, KeyPart::Value(&value)),
            None => RateLimit::append_key_part(
                &mut bucket_key,
                KeyPart::Address(&request_key::mask_to_subscriber(address).to_string()),
            ),
        }
    }
    bucket_key
}

/// Returns `None` if the request is exempt from `limit`.
fn select_tier<'a>(
    context: &RequestContext,
    overrides: &'a RuntimeOverrides,
    limit: &'a RateLimit,
    bucket_key: &[u8],
) -> Option<&'a QuotaTier> {
    if limit.settings.exempt_from.iter().any(|range| range.0.contains(&context.info.client_address))
    {
        return None;
    }
    if let Some(key_tier) = limit.tiers_by_key.get(bucket_key) {
        return key_tier.as_deref();
    }
    let tier_name = limit.tier_header.as_ref().and_then(|name| context.head.headers.get(name));
    let claim = limit.settings.tier_claim.as_ref().and_then(|name| {
        context.head.extensions.get::<request_key::VerifiedClaims>()?.get_claim(name)
    });
    let tier_name = claim.as_deref().or(tier_name.map(http::HeaderValue::as_bytes));
    let named_tier = tier_name.and_then(|name| limit.tiers_by_name.get(name));
    Some(
        named_tier.map(|tier| &**tier).or(overrides.get_tier(limit)).unwrap_or(&limit.default_tier),
    )
}
