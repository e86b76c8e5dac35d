//! TLS for the SQL and Redis probes.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail};
use rustls::ClientConfig;
use seawall_wire::tls::{Roots, build_client_config, read_identity};
use seawall_wire::{Socket, Stream};
use tokio_rustls::TlsConnector;

/// libpq's `sslmode` and MySQL's `ssl-mode`, from the weakest.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum TlsMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone)]
pub(super) struct TlsOptions {
    pub(super) mode: TlsMode,
    pub(super) ca_file: Option<PathBuf>,
    pub(super) cert_file: Option<PathBuf>,
    pub(super) key_file: Option<PathBuf>,
}

impl TlsOptions {
    /// Verifies the chain against the system's roots, and the host name.
    pub(super) const SYSTEM_ROOTS: Self =
        Self { mode: TlsMode::VerifyFull, ca_file: None, cert_file: None, key_file: None };

    /// Reads the files off the control thread, so each new connection sees their current contents.
    pub(super) async fn load_config(&self) -> anyhow::Result<ClientConfig> {
        let options = self.clone();
        tokio::task::spawn_blocking(move || options.load_config_blocking()).await?
    }

    fn load_config_blocking(&self) -> anyhow::Result<ClientConfig> {
        // A named CA replaces the system's roots, and applies in every mode, as in libpq.
        let roots = match (&self.ca_file, self.mode) {
            (_, TlsMode::Disable) => return Ok(build_client_config(Roots::NoVerification, None)?),
            (Some(ca_file), TlsMode::VerifyFull) => Roots::File(ca_file),
            (Some(ca_file), _) => Roots::FileWithAnyName(ca_file),
            // Anyone can get a certificate from a public CA, so the name is checked in both modes.
            (None, TlsMode::VerifyCa | TlsMode::VerifyFull) => Roots::System,
            (None, TlsMode::Prefer | TlsMode::Require) => Roots::NoVerification,
        };
        let identity = match (&self.cert_file, &self.key_file) {
            (Some(cert_file), Some(key_file)) => Some(read_identity(cert_file, key_file)?),
            (None, None) => None,
            _ => bail!("a client certificate needs both sslcert and sslkey"),
        };
        Ok(build_client_config(roots, identity)?)
    }
}

pub(super) async fn start_tls(
    config: ClientConfig,
    server_name: &str,
    socket: Socket,
) -> anyhow::Result<Stream> {
    let handshake =
        TlsConnector::from(Arc::new(config)).connect(server_name.to_owned().try_into()?, socket);
    Ok(Stream::Tls(Box::new(handshake.await.context("the TLS handshake failed")?.into())))
}
