//! Loads certificates, and builds the TLS settings of the listeners.

use std::path::Path;
use std::sync::Arc;

use rustls::ServerConfig;
use seawall_wire::tls::{CertificateInfo, PROVIDER, SetupError, read_certificates, read_identity};

use crate::certificates::{
    ACME_TLS_PROTOCOL, AcmeState, CertificateFile, CertificateResolver, Identity,
};
use crate::config::{Diagnostic, SpannedValue};
use crate::runtime_config::RuntimeConfigBuilder;

/// A certificate that has just been issued may seem to be from the future.
const MAX_CLOCK_SKEW_SECONDS: i64 = 300;

impl RuntimeConfigBuilder<'_> {
    /// Reads a certificate and its key, and tracks its expiry. If it is outside its validity
    /// period, and the one that it replaces is not, that one is returned.
    pub(super) fn load_identity(
        &mut self,
        cert_path: &SpannedValue<&Path>,
        key_path: &Path,
    ) -> Result<Identity, SetupError> {
        let name = cert_path.with_value(cert_path.display().to_string());
        let mut identity =
            Identity::from(read_identity(&self.watch_file(cert_path), &self.watch_file(key_path))?);
        let mut problem = None;
        let now = jiff::Timestamp::now().as_second();
        let mut previous_files =
            self.previous_certificates.iter().filter(|previous| *previous.name == *name);
        if !identity.info.is_valid_at(now)
            && !identity.info.is_valid_at(now + MAX_CLOCK_SKEW_SECONDS)
            && let Some(previous) = previous_files.find_map(|previous| previous.identity.as_ref())
            && previous.info.is_valid_at(now)
        {
            let state =
                if now > identity.info.not_after { "has expired" } else { "is not valid yet" };
            problem = Some(format!(
                "the new certificate in {} {state}, so the previous one stays in use",
                *name
            ));
            identity = previous.clone();
        }
        let info = identity.info.clone();
        self.track_certificate(CertificateFile {
            name,
            info,
            identity: Some(identity.clone()),
            problem,
        });
        Ok(identity)
    }

    /// Tracks when the last certificate of a CA file expires.
    pub(super) fn track_ca_file(&mut self, path: &SpannedValue<&Path>) -> Result<(), SetupError> {
        let certificates = read_certificates(&self.watch_file(path))?;
        let infos = certificates.iter().filter_map(CertificateInfo::parse);
        if let Some(info) = infos.max_by_key(|info| info.not_after) {
            let name = path.with_value(path.display().to_string());
            self.track_certificate(CertificateFile { name, info, identity: None, problem: None });
        }
        Ok(())
    }

    fn track_certificate(&mut self, file: CertificateFile) {
        if !self.certificates.iter().any(|tracked| *tracked.name == *file.name) {
            self.certificates.push(file);
        }
    }
}

pub(crate) fn build_server_config(
    builder: &mut RuntimeConfigBuilder<'_>,
    acme_state: &Arc<AcmeState>,
) -> Result<Option<Arc<ServerConfig>>, Diagnostic> {
    let mut identities = Vec::new();
    for files in &builder.config.certificate {
        let help =
            "`cert` is a PEM file with the certificate and its chain, and `key` one with its key";
        let identity = builder.load_identity(&files.with_value(&*files.cert), &files.key);
        identities.push(identity.map_err(|error| files.to_diagnostic(error, help))?);
    }
    let acme = builder.config.acme.as_ref();
    if let Some((acme, ca)) = acme.and_then(|acme| Some((acme, acme.ca.as_ref()?))) {
        let help = "`ca` is a PEM file with the certificate that `directory_url` is verified with";
        read_certificates(&builder.resolve_path(ca))
            .map_err(|error| acme.to_diagnostic(error, help))?;
    }
    if identities.is_empty() && acme.is_none() {
        return Ok(None);
    }
    let resolver = CertificateResolver::new(identities, acme.map(|_| acme_state.clone()));
    let mut config = ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .expect("the crypto provider supports the default TLS versions")
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(resolver));
    config.alpn_protocols = ["h2", "http/1.1", "http/1.0"].map(Vec::from).into();
    config.alpn_protocols.extend(acme.map(|_| ACME_TLS_PROTOCOL.into()));
    if let Ok(ticketer) = rustls::crypto::aws_lc_rs::Ticketer::new() {
        config.ticketer = ticketer;
    }
    Ok(Some(Arc::new(config)))
}
