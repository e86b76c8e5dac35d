//! The certificates of TLS listeners: their selection, their expiry, and their renewal through ACME.

mod acme_client;
mod acme_order;
mod acme_state;
mod resolver;

use std::sync::Arc;

use jiff::Timestamp;
use rustls::sign::CertifiedKey;
use seawall_api::CertificateStatus;
use seawall_wire::tls::CertificateInfo;

pub(crate) use acme_client::{AcmeClient, AcmeOptions};
pub(crate) use acme_state::AcmeState;
pub(crate) use resolver::{ACME_TLS_PROTOCOL, CertificateResolver};

use crate::config::SpannedValue;

/// A certificate is reported this long before it expires, or in the last sixth of a shorter life.
/// Automatic renewal begins when a third is left.
const EXPIRY_MARGIN_SECONDS: i64 = 14 * 24 * 3600;

/// A certificate chain with its key.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub key: Arc<CertifiedKey>,
    pub info: CertificateInfo,
}

impl From<CertifiedKey> for Identity {
    fn from(key: CertifiedKey) -> Self {
        let info =
            CertificateInfo::parse(&key.cert[0]).expect("the chain was parsed when it was read");
        Self { key: Arc::new(key), info }
    }
}

/// A certificate that the config names.
pub(crate) struct CertificateFile {
    /// The path as the config has it, and its span there.
    pub name: SpannedValue<String>,
    pub info: CertificateInfo,
    /// `None` for the certificate of a CA.
    pub identity: Option<Identity>,
    /// Set if the file has a worse certificate than the one that is in use.
    pub problem: Option<String>,
}

impl CertificateFile {
    pub(crate) fn get_status(&self) -> CertificateStatus {
        build_status(&self.name, Some(&self.info), self.problem.clone())
    }
}

fn build_status(
    name: &str,
    info: Option<&CertificateInfo>,
    problem: Option<String>,
) -> CertificateStatus {
    let is_expiring = info.is_some_and(|info| {
        let margin = ((info.not_after - info.not_before) / 6).min(EXPIRY_MARGIN_SECONDS);
        Timestamp::now().as_second() > info.not_after - margin
    });
    let expires_at =
        info.map(|info| Timestamp::from_second(info.not_after).unwrap_or(Timestamp::MAX));
    CertificateStatus { name: name.into(), expires_at, is_expiring, problem }
}
