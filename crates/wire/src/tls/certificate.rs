//! The fields of a certificate.

use rustls::pki_types::CertificateDer;
use x509_parser::extensions::GeneralName;
use x509_parser::prelude::{FromDer, X509Certificate};

/// The names and the validity period of a certificate.
#[derive(Clone, Debug)]
pub struct CertificateInfo {
    /// The DNS names in lower case, or the common name if it has no alternative names.
    pub names: Vec<String>,
    /// The start of its validity, in seconds since the Unix epoch.
    pub not_before: i64,
    /// The end of its validity, in seconds since the Unix epoch.
    pub not_after: i64,
}

pub(super) fn parse_certificate<'a>(der: &'a CertificateDer<'_>) -> Option<X509Certificate<'a>> {
    X509Certificate::from_der(der).ok().map(|(_, certificate)| certificate)
}

impl CertificateInfo {
    /// Returns `None` if `der` is not a certificate.
    pub fn parse(der: &CertificateDer<'_>) -> Option<Self> {
        parse_certificate(der).map(|certificate| Self::from_certificate(&certificate))
    }

    pub(super) fn from_certificate(certificate: &X509Certificate<'_>) -> Self {
        let names: Vec<_> = match certificate.subject_alternative_name() {
            Ok(Some(extension)) => (extension.value.general_names.iter())
                .filter_map(
                    |name| if let GeneralName::DNSName(name) = name { Some(*name) } else { None },
                )
                .collect(),
            Ok(None) => certificate
                .subject()
                .iter_common_name()
                .filter_map(|name| name.as_str().ok())
                .collect(),
            Err(_) => Vec::new(),
        };
        Self {
            names: names.into_iter().map(str::to_ascii_lowercase).collect(),
            not_before: certificate.validity().not_before.timestamp(),
            not_after: certificate.validity().not_after.timestamp(),
        }
    }

    /// Whether `unix_seconds` is in its validity period.
    pub fn is_valid_at(&self, unix_seconds: i64) -> bool {
        (self.not_before..=self.not_after).contains(&unix_seconds)
    }

    /// Whether one of its names matches `host`. A wildcard stands for one label.
    pub fn covers_host(&self, host: &str) -> bool {
        let parent = host.find('.').map(|index| &host[index..]);
        self.names.iter().any(|name| match (name.strip_prefix('*'), parent) {
            (Some(suffix), Some(parent)) => suffix.eq_ignore_ascii_case(parent),
            _ => name.eq_ignore_ascii_case(host),
        })
    }
}
