//! The certificate from ACME and the pending challenges, which the workers read.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aws_lc_rs::digest;
use parking_lot::{Mutex, RwLock};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;
use seawall_api::CertificateStatus;
use seawall_wire::tls::{PROVIDER, parse_identity};
use serde::{Deserialize, Serialize};

use super::{Identity, build_status};
use crate::config::AcmeConfig;

const HTTP_CHALLENGE_PATH: &str = "/.well-known/acme-challenge/";
pub(super) const CHALLENGE_TTL: Duration = Duration::from_mins(5);
/// Two orders with the most domains.
const MAX_CHALLENGE_COUNT: usize = 200;

/// What proves the control of one domain, by either type of challenge.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Challenge {
    pub(super) domain: String,
    /// The token, a dot, and the thumbprint of the account's key.
    pub(super) key_authorization: String,
}

#[derive(Debug)]
struct PendingChallenge {
    challenge: Challenge,
    certificate: Option<Arc<CertifiedKey>>,
    added_at: Instant,
}

/// Its `Debug` form would show the private key.
pub(super) struct IssuedCertificate {
    pub(super) identity: Arc<Identity>,
    /// The key and the chain.
    pub(super) pem: String,
}

#[derive(Default)]
pub(crate) struct AcmeState {
    pub(super) certificate: RwLock<Option<Arc<IssuedCertificate>>>,
    /// The newest last.
    challenges: Mutex<Vec<PendingChallenge>>,
    /// Why the last order has failed. A new certificate clears it.
    pub(super) failure: Mutex<Option<String>>,
}

impl std::fmt::Debug for AcmeState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AcmeState").finish_non_exhaustive()
    }
}

/// Each certificate authority has its own files, so that a staging certificate is not kept.
pub(super) fn get_storage_path(settings: &AcmeConfig, state_directory: &Path) -> PathBuf {
    let hash = seawall_policy::hash::hash_key(settings.directory_url.to_string().as_bytes());
    state_directory.join(format!("acme-{hash:016x}"))
}

pub(super) const CERTIFICATE_FILE: &str = "certificate.pem";

impl IssuedCertificate {
    pub(super) fn parse(pem: String) -> anyhow::Result<Arc<Self>> {
        let identity = Arc::new(parse_identity(&pem, Path::new(CERTIFICATE_FILE))?.into());
        Ok(Arc::new(Self { identity, pem }))
    }

    pub(super) fn read(storage_path: &Path) -> anyhow::Result<Arc<Self>> {
        Self::parse(std::fs::read_to_string(storage_path.join(CERTIFICATE_FILE))?)
    }
}

impl AcmeState {
    /// Reads the stored certificate, if there is one. It blocks.
    pub(crate) fn load_certificate(&self, settings: &AcmeConfig, state_directory: &Path) {
        *self.certificate.write() =
            IssuedCertificate::read(&get_storage_path(settings, state_directory)).ok();
    }

    pub(super) fn get_identity(&self) -> Option<Arc<Identity>> {
        self.certificate.read().as_ref().map(|certificate| certificate.identity.clone())
    }

    pub(crate) fn get_status(&self) -> CertificateStatus {
        let identity = self.get_identity();
        build_status(
            "acme",
            identity.as_ref().map(|identity| &identity.info),
            self.failure.lock().clone(),
        )
    }

    pub(super) fn add_challenges(&self, challenges: &[Challenge]) {
        let mut pending = self.challenges.lock();
        pending.retain(|pending| pending.added_at.elapsed() < CHALLENGE_TTL);
        for challenge in challenges.iter().take(MAX_CHALLENGE_COUNT) {
            if !pending.iter().any(|pending| pending.challenge == *challenge) {
                let challenge = challenge.clone();
                pending.push(PendingChallenge {
                    challenge,
                    certificate: None,
                    added_at: Instant::now(),
                });
            }
        }
        let excess_count = pending.len().saturating_sub(MAX_CHALLENGE_COUNT);
        pending.drain(..excess_count);
    }

    /// Returns the response to an HTTP-01 challenge, if `path` is that of a pending one.
    #[inline]
    pub(crate) fn find_http_challenge(&self, path: &str) -> Option<String> {
        let token = path.strip_prefix(HTTP_CHALLENGE_PATH)?;
        let challenges = self.challenges.lock();
        let mut responses = challenges.iter().map(|pending| &pending.challenge.key_authorization);
        responses.find(|response| response.split('.').next() == Some(token)).cloned()
    }

    /// Returns the certificate for a TLS-ALPN-01 challenge, if `domain` has a pending one.
    pub(super) fn find_tls_challenge(&self, domain: &str) -> Option<Arc<CertifiedKey>> {
        let mut challenges = self.challenges.lock();
        let pending = challenges.iter_mut().rfind(|pending| pending.challenge.domain == domain)?;
        if pending.certificate.is_none() {
            pending.certificate =
                build_challenge_certificate(&pending.challenge).ok().map(Arc::new);
        }
        pending.certificate.clone()
    }
}

fn build_challenge_certificate(challenge: &Challenge) -> anyhow::Result<CertifiedKey> {
    let key = rcgen::KeyPair::generate()?;
    let mut parameters = rcgen::CertificateParams::new([challenge.domain.clone()])?;
    let hash = digest::digest(&digest::SHA256, challenge.key_authorization.as_bytes());
    parameters.custom_extensions.push(rcgen::CustomExtension::new_acme_identifier(hash.as_ref()));
    let certificate = parameters.self_signed(&key)?.der().clone();
    let key =
        PROVIDER.key_provider.load_private_key(PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
    Ok(CertifiedKey::new(vec![certificate], key))
}
