//! Upstream TLS, and the loading of certificates that downstream TLS uses too.

mod certificate;
mod pem;
mod verifier;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::ServerName;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;

pub use certificate::CertificateInfo;
pub use pem::{parse_identity, read_certificates, read_identity};
use verifier::PrivateVerifier;

use crate::{Protocol, Socket, Stream};

/// The only cryptography provider in the process.
pub static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(crypto::aws_lc_rs::default_provider()));

/// An invalid TLS setting. It never includes file contents, which may be a private key.
///
/// The message includes the cause, because configuration diagnostics print only `Display`.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct SetupError(SetupErrorKind);

#[derive(Debug, thiserror::Error)]
enum SetupErrorKind {
    #[error("cannot read {}: {cause}", .path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("{} contains no {item_type} in PEM format", .path.display())]
    MissingPemItem { path: PathBuf, item_type: &'static str },
    #[error("{} is encrypted; decrypt it with `openssl pkey -in FILE -out FILE`", .0.display())]
    EncryptedKey(PathBuf),
    #[error(
        "{} has an unsupported key; use RSA of 2048 to 8192 bits, ECDSA with P-256, P-384 or P-521, or Ed25519",
        .0.display()
    )]
    UnsupportedKey(PathBuf),
    #[error("{} has a certificate that is not valid X.509", .0.display())]
    InvalidCertificate(PathBuf),
    #[error("{} is not the key of any certificate in {}", .key_path.display(), .cert_path.display())]
    KeyMismatch { key_path: PathBuf, cert_path: PathBuf },
    #[error("`{0}` is not a valid TLS server name")]
    InvalidServerName(String),
}

/// The root certificates against which an endpoint's certificate is verified.
#[derive(Clone, Copy)]
pub enum Roots<'a> {
    /// The operating system's trust store.
    System,
    /// The CA certificates in a PEM file.
    File(&'a Path),
    /// As `File`, but the certificate may be for any name, as with libpq's `verify-ca`.
    FileWithAnyName(&'a Path),
    /// Encrypts the connection, but does not authenticate the peer.
    NoVerification,
}

static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(roots)
});

/// A client configuration without ALPN, for any protocol.
pub fn build_client_config(
    roots: Roots<'_>,
    identity: Option<CertifiedKey>,
) -> Result<ClientConfig, SetupError> {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .expect("the provider has the default versions");
    let verifier = match roots {
        Roots::System => None,
        Roots::File(ca_path) => Some(PrivateVerifier::new(read_certificates(ca_path)?, true)),
        Roots::FileWithAnyName(ca_path) => {
            Some(PrivateVerifier::new(read_certificates(ca_path)?, false))
        }
        Roots::NoVerification => Some(PrivateVerifier::accept_any()),
    };
    let builder = match verifier {
        Some(verifier) => builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)),
        None => builder.with_root_certificates(SYSTEM_ROOTS.clone()),
    };
    Ok(match identity {
        Some(key) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key))),
        None => builder.with_no_client_auth(),
    })
}

/// The root certificates and the client certificate for the endpoints of one upstream.
#[derive(Clone)]
pub struct TlsClientConfig {
    http1: TlsConnector,
    http2: TlsConnector,
}

impl TlsClientConfig {
    /// Builds one configuration per ALPN protocol. `identity` is the client certificate for mTLS.
    pub fn new(roots: Roots<'_>, identity: Option<CertifiedKey>) -> Result<Self, SetupError> {
        let config = build_client_config(roots, identity)?;
        let build_connector = |protocol: &[u8]| {
            let mut config = config.clone();
            config.alpn_protocols = vec![protocol.to_vec()];
            TlsConnector::from(Arc::new(config))
        };
        Ok(Self { http1: build_connector(b"http/1.1"), http2: build_connector(b"h2") })
    }

    /// Returns the settings for an endpoint whose certificate must be valid for `name`.
    pub fn for_server_name(&self, name: &str) -> Result<EndpointTls, SetupError> {
        let server_name = ServerName::try_from(name.to_owned())
            .map_err(|_| SetupError(SetupErrorKind::InvalidServerName(name.to_owned())))?;
        Ok(EndpointTls { config: self.clone(), server_name })
    }
}

/// The TLS settings of one endpoint: a client configuration and the expected server name.
#[derive(Clone)]
pub struct EndpointTls {
    config: TlsClientConfig,
    server_name: ServerName<'static>,
}

impl EndpointTls {
    pub(crate) async fn handshake(&self, socket: Socket, protocol: Protocol) -> io::Result<Stream> {
        let connector = match protocol {
            Protocol::Http1 => &self.config.http1,
            Protocol::Http2 => &self.config.http2,
        };
        let stream = connector.connect(self.server_name.clone(), socket).await?;
        Ok(Stream::Tls(Box::new(stream.into())))
    }
}
