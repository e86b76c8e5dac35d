//! Selects the certificate for a TLS handshake.

use std::collections::HashMap;
use std::sync::Arc;

use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use seawall_wire::tls::PROVIDER;

use super::{AcmeState, Identity};
use crate::config::HostPattern;

/// The ALPN protocol of the TLS-ALPN-01 challenge (RFC 8737).
pub(crate) const ACME_TLS_PROTOCOL: &[u8] = b"acme-tls/1";

/// Selects by the server name, then by what the client can verify, and then by validity. Among
/// equals, the certificate from ACME comes first, and then the first of the config.
#[derive(Debug)]
pub(crate) struct CertificateResolver {
    identities: Vec<Identity>,
    indexes_by_name: HashMap<String, Vec<usize>>,
    acme: Option<Arc<AcmeState>>,
}

impl CertificateResolver {
    pub(crate) fn new(identities: Vec<Identity>, acme: Option<Arc<AcmeState>>) -> Self {
        let mut indexes_by_name = HashMap::<_, Vec<_>>::new();
        for (index, identity) in identities.iter().enumerate() {
            for name in &identity.info.names {
                indexes_by_name
                    .entry(name.trim_start_matches('*').to_owned())
                    .or_default()
                    .push(index);
            }
        }
        Self { identities, indexes_by_name, acme }
    }
}

impl ResolvesServerCert for CertificateResolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().unwrap_or_default();
        if let Some(acme) = &self.acme
            && hello.alpn().is_some_and(|protocols| protocols.eq([ACME_TLS_PROTOCOL]))
        {
            return acme.find_tls_challenge(name);
        }
        let issued = self.acme.as_ref().and_then(|acme| acme.get_identity());
        // A certificate's wildcard matches exactly one label.
        let keys = HostPattern::list_lookup_keys(name).take(2);
        let indexes = keys.filter_map(|key| self.indexes_by_name.get(key)).flatten();
        let mut candidates: Vec<_> =
            (issued.as_deref().filter(|issued| issued.info.covers_host(name)).into_iter())
                .chain(indexes.map(|&index| &self.identities[index]))
                .collect();
        if candidates.is_empty() {
            let mut all = self.identities.iter().chain(issued.as_deref());
            return all
                .find(|identity| can_verify(&hello, &identity.key))
                .map(|identity| identity.key.clone());
        }
        if candidates.len() > 1 {
            let now = jiff::Timestamp::now().as_second();
            candidates.sort_by_key(|identity| {
                (!can_verify(&hello, &identity.key), !identity.info.is_valid_at(now))
            });
        }
        Some(candidates[0].key.clone())
    }
}

/// In TLS 1.2, the cipher suites restrict the type of the key too.
fn can_verify(hello: &ClientHello<'_>, certificate: &CertifiedKey) -> bool {
    certificate.key.choose_scheme(hello.signature_schemes()).is_some()
        && PROVIDER.cipher_suites.iter().any(|suite| {
            hello.cipher_suites().contains(&suite.suite())
                && suite.usable_for_signature_algorithm(certificate.key.algorithm())
        })
}
