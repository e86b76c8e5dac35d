//! Reads certificates and keys, in the forms of PEM that OpenSSL accepts.

use std::path::Path;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::certificate::parse_certificate;
use super::{PROVIDER, SetupError, SetupErrorKind};

fn read_pem_text(path: &Path) -> Result<String, SetupError> {
    seawall_text::read_pem_file(path)
        .map_err(|cause| SetupError(SetupErrorKind::Read { path: path.to_owned(), cause }))
}

fn parse_certificates(text: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, SetupError> {
    let parse_item = |item: Result<CertificateDer<'_>, _>| {
        let der = item.ok()?;
        // OpenSSL's trust settings may follow the certificate.
        let (rest, _) = X509Certificate::from_der(&der).ok()?;
        Some(der[..der.len() - rest.len()].to_vec().into())
    };
    let certificates: Option<Vec<_>> =
        CertificateDer::pem_slice_iter(text.as_bytes()).map(parse_item).collect();
    let path = path.to_owned();
    match certificates {
        Some(certificates) if !certificates.is_empty() => Ok(certificates),
        Some(_) => {
            Err(SetupError(SetupErrorKind::MissingPemItem { path, item_type: "certificate" }))
        }
        None => Err(SetupError(SetupErrorKind::InvalidCertificate(path))),
    }
}

/// Reads all certificates of a PEM file. Fails if there is none.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, SetupError> {
    parse_certificates(&read_pem_text(path)?, path)
}

/// Reads a private key, and its certificate with the chain in any order.
pub fn read_identity(cert_path: &Path, key_path: &Path) -> Result<CertifiedKey, SetupError> {
    build_identity(read_certificates(cert_path)?, cert_path, &read_pem_text(key_path)?, key_path)
}

/// Like [`read_identity`], for one text with both. `path` is for error messages.
pub fn parse_identity(text: &str, path: &Path) -> Result<CertifiedKey, SetupError> {
    build_identity(parse_certificates(text, path)?, path, text, path)
}

fn build_identity(
    mut certificates: Vec<CertificateDer<'static>>,
    cert_path: &Path,
    key_text: &str,
    key_path: &Path,
) -> Result<CertifiedKey, SetupError> {
    let key_path = key_path.to_owned();
    if key_text.contains("ENCRYPTED PRIVATE KEY-") || key_text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(SetupError(SetupErrorKind::EncryptedKey(key_path)));
    }
    let Ok(key) = PrivateKeyDer::from_pem_slice(key_text.as_bytes()) else {
        return Err(SetupError(SetupErrorKind::MissingPemItem {
            path: key_path,
            item_type: "private key",
        }));
    };
    let Ok(key) = PROVIDER.key_provider.load_private_key(key) else {
        return Err(SetupError(SetupErrorKind::UnsupportedKey(key_path)));
    };
    let public_key = key.public_key();
    let has_key = |der: &CertificateDer<'_>| {
        parse_certificate(der)
            .is_some_and(|certificate| public_key.as_deref() == Some(certificate.public_key().raw))
    };
    let Some(leaf_index) = certificates.iter().position(has_key) else {
        return Err(SetupError(SetupErrorKind::KeyMismatch {
            key_path,
            cert_path: cert_path.to_owned(),
        }));
    };
    certificates[..=leaf_index].rotate_right(1);
    sort_chain(&mut certificates);
    Ok(CertifiedKey::new(certificates, key))
}

/// Puts each certificate's issuer after it. The first stays in its place.
fn sort_chain(chain: &mut [CertificateDer<'_>]) {
    /// No client follows a longer chain.
    const MAX_DEPTH: usize = 10;
    for index in 1..chain.len().min(MAX_DEPTH) {
        let issuer =
            parse_certificate(&chain[index - 1]).map(|child| child.issuer().as_raw().to_vec());
        let is_issuer = |der: &CertificateDer<'_>| {
            parse_certificate(der)
                .is_some_and(|parent| issuer.as_deref() == Some(parent.subject().as_raw()))
        };
        if let Some(offset) = chain[index..].iter().position(is_issuer) {
            chain[index..=index + offset].rotate_right(1);
        }
    }
}
