//! A certificate authority for one test, and TLS clients and upstreams that trust it.

use std::path::Path;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};

use super::{MockUpstream, RawConnection, allocate_address, build_response};

/// A self-signed certificate authority.
pub struct CertificateAuthority {
    issuer: CertifiedIssuer<'static, KeyPair>,
}

fn build_crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

impl Default for CertificateAuthority {
    fn default() -> Self {
        Self::new()
    }
}

impl CertificateAuthority {
    /// Generates a key pair and a root certificate.
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test authority");
        Self { issuer: CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap() }
    }

    fn issue_certificate(&self, subject_name: &str) -> (rcgen::Certificate, KeyPair) {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new([subject_name.into()]).unwrap();
        let certificate = params.signed_by(&key, &self.issuer).unwrap();
        (certificate, key)
    }

    /// Issues and returns a certificate for `subject_name`. Writes it to `{base_path}.pem`, its key
    /// to `{base_path}.key`, and the root certificate to `ca.pem` in the same directory.
    pub fn write_certificate(
        &self,
        base_path: &Path,
        subject_name: &str,
    ) -> CertificateDer<'static> {
        let (certificate, key) = self.issue_certificate(subject_name);
        std::fs::write(base_path.with_file_name("ca.pem"), self.issuer.pem()).unwrap();
        std::fs::write(base_path.with_extension("pem"), certificate.pem()).unwrap();
        std::fs::write(base_path.with_extension("key"), key.serialize_pem()).unwrap();
        certificate.der().clone()
    }

    fn build_root_store(&self) -> RootCertStore {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        roots
    }

    /// Completes a TLS handshake with `address`, verifying `server_name` against this authority.
    /// Returns the connection and the server's leaf certificate.
    pub fn connect_tls(
        &self,
        address: std::net::SocketAddr,
        server_name: &str,
    ) -> (RawConnection, CertificateDer<'static>) {
        let config = ClientConfig::builder_with_provider(build_crypto_provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(self.build_root_store())
            .with_no_client_auth();
        let mut tls =
            ClientConnection::new(config.into(), server_name.to_owned().try_into().unwrap())
                .unwrap();
        let mut socket = RawConnection::connect_tcp(address);
        tls.complete_io(&mut socket).unwrap();
        let leaf_certificate = tls.peer_certificates().unwrap()[0].clone();
        (RawConnection::from_transport(StreamOwned::new(tls, socket)), leaf_certificate)
    }

    /// Starts a TLS upstream that echoes request bodies, with a certificate for `server_name`.
    pub fn start_tls_upstream(
        &self,
        server_name: &str,
        requires_client_certificate: bool,
    ) -> MockUpstream {
        let client_verifier = if requires_client_certificate {
            let roots = Arc::new(self.build_root_store());
            WebPkiClientVerifier::builder_with_provider(roots, build_crypto_provider())
                .build()
                .unwrap()
        } else {
            WebPkiClientVerifier::no_client_auth()
        };
        let (certificate, key) = self.issue_certificate(server_name);
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let config = ServerConfig::builder_with_provider(build_crypto_provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(client_verifier)
            .with_single_cert(vec![certificate.der().clone()], key)
            .unwrap();
        let config = Arc::new(config);
        let wrap_stream = move |socket| {
            RawConnection::from_transport(StreamOwned::new(
                ServerConnection::new(config.clone()).unwrap(),
                socket,
            ))
        };
        let handler =
            MockUpstream::build_handler(|request| build_response(200, &[], &request.body));
        MockUpstream::start_at(allocate_address(), wrap_stream, handler)
    }
}
