//! Verifies an endpoint's certificate against certificates that the operator has named.
//!
//! Private certificates are often made with OpenSSL's defaults, which the web's rules reject: X.509
//! version 1, a common name and no alternative names, or a self-signed one with `CA:TRUE`.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_parser::prelude::{X509Certificate, X509Version};

use super::certificate::parse_certificate;
use super::{CertificateInfo, PROVIDER};

#[derive(Debug)]
pub(super) struct PrivateVerifier {
    /// If it is empty, any certificate is accepted.
    trusted: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    checks_name: bool,
}

impl PrivateVerifier {
    pub(super) fn new(trusted: Vec<CertificateDer<'static>>, checks_name: bool) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        Self { trusted, roots, checks_name }
    }

    pub(super) fn accept_any() -> Self {
        Self::new(Vec::new(), false)
    }

    /// A version 1 certificate has no extensions, so only its issuer's signature is left to check.
    fn is_version_1_from_trusted_issuer(&self, certificate: &X509Certificate<'_>) -> bool {
        let mut issuers = self.trusted.iter().filter_map(parse_certificate);
        certificate.version() == X509Version::V1
            && issuers.any(|issuer| {
                issuer.subject() == certificate.issuer()
                    && (issuer.is_ca() || issuer.version() == X509Version::V1)
                    && matches!(issuer.name_constraints(), Ok(None))
                    && certificate.verify_signature(Some(issuer.public_key())).is_ok()
            })
    }

    fn has_name_constraints(&self, intermediates: &[CertificateDer<'_>]) -> bool {
        let mut issuers = self.trusted.iter().chain(intermediates).filter_map(parse_certificate);
        issuers.any(|issuer| !matches!(issuer.name_constraints(), Ok(None)))
    }
}

impl ServerCertVerifier for PrivateVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.trusted.is_empty() {
            return Ok(ServerCertVerified::assertion());
        }
        let certificate = parse_certificate(end_entity).ok_or(CertificateError::BadEncoding)?;
        let info = CertificateInfo::from_certificate(&certificate);
        if !self.trusted.contains(end_entity)
            && !self.is_version_1_from_trusted_issuer(&certificate)
        {
            rustls::client::verify_server_cert_signed_by_trust_anchor(
                &ParsedCertificate::try_from(end_entity)?,
                &self.roots,
                intermediates,
                now,
                PROVIDER.signature_verification_algorithms.all,
            )?;
        } else if !info.is_valid_at(now.as_secs().cast_signed()) {
            let is_expired = now.as_secs().cast_signed() > info.not_after;
            return Err(if is_expired {
                CertificateError::Expired
            } else {
                CertificateError::NotValidYet
            }
            .into());
        }
        match certificate.subject_alternative_name() {
            _ if !self.checks_name => {}
            // Name constraints are not applied to a common name, so it cannot count under them.
            Ok(None)
                if info.covers_host(&server_name.to_str())
                    && !self.has_name_constraints(intermediates) => {}
            Ok(None) => return Err(CertificateError::NotValidForName.into()),
            _ => rustls::client::verify_server_name(
                &ParsedCertificate::try_from(end_entity)?,
                server_name,
            )?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let public_key = get_public_key(certificate)?;
        let entity = webpki::RawPublicKeyEntity::try_from(&public_key)
            .or(Err(CertificateError::BadEncoding))?;
        // In TLS 1.2, a scheme does not determine the curve.
        let mapping = PROVIDER.signature_verification_algorithms.mapping.iter();
        let mut algorithms = mapping
            .filter(|(scheme, _)| *scheme == signature.scheme)
            .flat_map(|(_, algorithms)| *algorithms);
        match algorithms.any(|algorithm| {
            entity.verify_signature(*algorithm, message, signature.signature()).is_ok()
        }) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &PROVIDER.signature_verification_algorithms;
        let public_key = get_public_key(certificate)?;
        rustls::crypto::verify_tls13_signature_with_raw_key(
            message,
            &public_key,
            signature,
            algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}

fn get_public_key<'a>(der: &'a CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'a>, Error> {
    let certificate = parse_certificate(der).ok_or(CertificateError::BadEncoding)?;
    Ok(certificate.tbs_certificate.subject_pki.raw.into())
}
