//! Keeps the certificate from ACME current.
//!
//! In a fleet, the gateway that holds a lease orders. It publishes the challenges and the result in
//! Redis, because the certificate authority may reach any gateway.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use instant_acme::ChallengeType;
use seawall_store::lease::Lease;
use seawall_store::redis::Redis;
use seawall_store::shared_value::SharedValue;
use tokio::time::{Instant, sleep, timeout};

use super::acme_order::{ValidationError, order_certificate, store_file};
use super::acme_state::{
    AcmeState, CERTIFICATE_FILE, CHALLENGE_TTL, Challenge, IssuedCertificate, get_storage_path,
};
use crate::config::AcmeConfig;
use crate::util::blocking::{FILE_TIMEOUT, run_blocking};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Long enough for every gateway to have polled.
const PROPAGATION_DELAY: Duration = Duration::from_millis(2500);
const ORDER_TIMEOUT: Duration = Duration::from_mins(4);
const LEASE_TTL: Duration = Duration::from_secs(30);
/// After Redis has been down for this long, a gateway orders by itself.
const MAX_REDIS_WAIT: Duration = Duration::from_mins(1);
/// A gateway publishes its certificate again when the key has expired.
const SHARED_CERTIFICATE_TTL: Duration = Duration::from_hours(30 * 24);

/// The first backoff after an error. Let's Encrypt allows five failed validations in an hour.
const MIN_BACKOFF: Duration = Duration::from_secs(2);
const MIN_VALIDATION_BACKOFF: Duration = Duration::from_mins(5);
const MAX_BACKOFF: Duration = Duration::from_hours(4);
/// Bounds the orders from a certificate authority whose certificates are due at once.
const MIN_ORDER_INTERVAL: Duration = Duration::from_secs(5);

#[derive(PartialEq)]
pub(crate) struct AcmeOptions {
    pub settings: AcmeConfig,
    pub has_plain_listener: bool,
}

struct Fleet {
    redis: Redis,
    lease: Lease,
    certificate: SharedValue,
    challenges: SharedValue,
}

pub(crate) struct AcmeClient<'a> {
    options: &'a AcmeOptions,
    state: &'a AcmeState,
    storage_path: PathBuf,
    fleet: Option<Fleet>,
}

impl<'a> AcmeClient<'a> {
    pub(crate) fn new(
        options: &'a AcmeOptions,
        state: &'a AcmeState,
        state_directory: &Path,
        redis: Option<&Redis>,
    ) -> Self {
        let settings = &options.settings;
        let mut domains: Vec<_> = settings.domains.iter().map(ToString::to_string).collect();
        domains.sort();
        let id = seawall_policy::hash::hash_key(
            format!("{} {}", settings.directory_url, domains.join(" ")).as_bytes(),
        );
        let fleet = redis.map(|redis| Fleet {
            redis: redis.clone(),
            lease: Lease::with_redis(redis, &format!("acme:{id:016x}"), LEASE_TTL),
            certificate: SharedValue::new(redis, "acme-certificate", id),
            challenges: SharedValue::new(redis, "acme-challenges", id),
        });
        Self { options, state, storage_path: get_storage_path(settings, state_directory), fleet }
    }

    /// Runs until it is dropped.
    pub(crate) async fn run(&self) {
        *self.state.failure.lock() = None;
        let storage_path = self.storage_path.clone();
        let read = move || IssuedCertificate::read(&storage_path);
        // After a change of the certificate authority, the old certificate serves until it is replaced.
        let stored = run_blocking("reading the certificate", FILE_TIMEOUT, read).await.ok();
        if stored.is_some() {
            self.state.certificate.write().clone_from(&stored);
        }
        let current = std::cell::RefCell::new(stored);
        let renewal = Renewal { client: self, current };
        tokio::join!(renewal.follow_fleet(), renewal.renew_when_due());
    }
}

struct Renewal<'a> {
    client: &'a AcmeClient<'a>,
    /// The newest certificate from this certificate authority.
    current: std::cell::RefCell<Option<Arc<IssuedCertificate>>>,
}

impl Renewal<'_> {
    /// The expiry of `certificate` in Unix seconds, if it covers all domains.
    fn get_rank(&self, certificate: &IssuedCertificate) -> Option<i64> {
        let info = &certificate.identity.info;
        let mut domains = self.client.options.settings.domains.iter();
        domains.all(|domain| info.covers_host(&domain.0)).then_some(info.not_after)
    }

    fn get_current_rank(&self) -> Option<i64> {
        self.get_rank(self.current.borrow().as_ref()?)
    }

    /// A certificate is renewed when a third of its lifetime is left.
    fn is_due(&self) -> bool {
        let current = self.current.borrow();
        let usable = current.as_ref().filter(|certificate| self.get_rank(certificate).is_some());
        usable.is_none_or(|certificate| {
            let info = &certificate.identity.info;
            jiff::Timestamp::now().as_second()
                >= info.not_after - (info.not_after - info.not_before) / 3
        })
    }

    async fn install_certificate(&self, certificate: Arc<IssuedCertificate>) {
        let state = self.client.state;
        *self.current.borrow_mut() = Some(certificate.clone());
        *state.certificate.write() = Some(certificate.clone());
        *state.failure.lock() = None;
        if let Err(error) =
            store_file(&self.client.storage_path, CERTIFICATE_FILE, certificate.pem.clone()).await
        {
            *state.failure.lock() =
                Some(format!("the certificate from ACME is in use, but not saved: {error:#}"));
        }
        tracing::info!("installed a new certificate: {}", state.get_status().describe_expiry());
    }

    async fn follow_fleet(&self) {
        let Some(fleet) = &self.client.fleet else { return };
        loop {
            self.sync_certificate(fleet).await;
            let json = fleet.challenges.get().await.unwrap_or_default();
            let challenges: Vec<Challenge> = serde_json::from_slice(&json).unwrap_or_default();
            self.client.state.add_challenges(&challenges);
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Leaves this gateway and Redis with the better of their certificates.
    async fn sync_certificate(&self, fleet: &Fleet) {
        let Some(shared_pem) = fleet.certificate.get().await else { return };
        let current = self.current.borrow().clone();
        if current
            .as_ref()
            .is_some_and(|current| current.pem.trim().as_bytes() == shared_pem.trim_ascii())
        {
            return;
        }
        let shared =
            String::from_utf8(shared_pem).ok().and_then(|pem| IssuedCertificate::parse(pem).ok());
        let shared_rank = shared.as_ref().and_then(|shared| self.get_rank(shared));
        match (shared, current) {
            (Some(shared), _) if shared_rank > self.get_current_rank() => {
                self.install_certificate(shared).await
            }
            (_, Some(current)) if self.get_rank(&current) > shared_rank => {
                fleet.certificate.set(current.pem.as_bytes(), SHARED_CERTIFICATE_TTL).await;
            }
            _ => {}
        }
    }

    async fn renew_when_due(&self) {
        let mut redis_seen_at = Instant::now();
        loop {
            match &self.client.fleet {
                _ if !self.is_due() => redis_seen_at = Instant::now(),
                Some(fleet)
                    if fleet.redis.get_status().is_up
                        || redis_seen_at.elapsed() < MAX_REDIS_WAIT =>
                {
                    if fleet.redis.get_status().is_up {
                        redis_seen_at = Instant::now();
                    }
                    // The lease is held through the backoff, so the fleet has one backoff.
                    if let Ok(guard) = timeout(LEASE_TTL, fleet.lease.acquire()).await {
                        self.sync_certificate(fleet).await;
                        let _ = guard.run_while_held(self.order_until_issued()).await;
                        guard.release().await;
                    }
                }
                _ => self.order_until_issued().await,
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Alternates between the types of challenge, since a firewall or a balancer may block one.
    async fn order_until_issued(&self) {
        let all_types = [ChallengeType::Http01, ChallengeType::TlsAlpn01];
        let types = &all_types[usize::from(!self.client.options.has_plain_listener)..];
        let mut backoff = MIN_BACKOFF;
        for (attempt_index, challenge_type) in types.iter().cycle().enumerate() {
            if !self.is_due() {
                return;
            }
            let Err(error) = self.order_once(challenge_type).await else {
                return sleep(MIN_ORDER_INTERVAL).await;
            };
            let has_tried_all_types = attempt_index + 1 >= types.len();
            if error.is::<ValidationError>() && has_tried_all_types {
                backoff = backoff.max(MIN_VALIDATION_BACKOFF);
            }
            let failure = format!(
                "cannot obtain a certificate from {}: {error:#}",
                self.client.options.settings.directory_url
            );
            tracing::warn!("{failure}; the next attempt is in {} s", backoff.as_secs());
            *self.client.state.failure.lock() = Some(failure);
            sleep(backoff.mul_f64(1.0 + fastrand::f64() / 10.0)).await;
            backoff = (backoff * 2).min(MAX_BACKOFF);
        }
    }

    async fn order_once(&self, challenge_type: &ChallengeType) -> anyhow::Result<()> {
        let AcmeClient { options, state, storage_path, fleet } = self.client;
        let publish_challenges = async |challenges: &[Challenge]| {
            state.add_challenges(challenges);
            if let Some(fleet) = fleet.as_ref().filter(|_| !challenges.is_empty())
                && let Ok(json) = serde_json::to_vec(challenges)
                && fleet.challenges.set(&json, CHALLENGE_TTL).await
            {
                sleep(PROPAGATION_DELAY).await;
            }
        };
        let order =
            order_certificate(&options.settings, storage_path, challenge_type, publish_challenges);
        let pem = timeout(ORDER_TIMEOUT, order)
            .await
            .with_context(|| format!("no result within timeout={ORDER_TIMEOUT:?}"))??;
        let certificate = IssuedCertificate::parse(pem)?;
        ensure!(
            self.get_rank(&certificate).is_some(),
            "the new certificate lacks one of the domains"
        );
        self.install_certificate(certificate).await;
        if let Some(fleet) = fleet {
            self.sync_certificate(fleet).await;
        }
        Ok(())
    }
}
