//! Redis client for standalone, Sentinel and Cluster deployments.

mod client;
mod connection;
mod health;
mod info;
mod pool;
mod reply;
mod topology;
mod url;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use seawall_policy::drill::FaultEffect;
use tokio_rustls::TlsConnector;

pub(crate) use self::client::{Client, Script, ScriptInvocation};
pub use self::health::{Event, Status};
pub(crate) use self::pool::ConnectionClass;
pub(crate) use self::reply::Reply;
pub use self::url::{Url, UrlError};
use crate::runtime_thread::RuntimeThread;

/// Allows many round trips within a region, and adds no latency that a user would notice.
const DEFAULT_RATE_LIMIT_TIMEOUT: Duration = Duration::from_millis(50);

/// Connection settings for [`Redis::start`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    /// Address and credentials of the deployment.
    pub url: Url,
    /// PEM file with the CA certificates to trust for TLS. Default: the system's trust store.
    pub ca_file: Option<PathBuf>,
    /// Prefix of every key. Gateways with the same prefix share their state. Default: `seawall`.
    pub prefix: String,
    /// How long a rate limiter waits for Redis before it falls back to local state. Default: 50 ms.
    pub rate_limit_timeout: Duration,
}

impl Options {
    /// Returns the default options for `url`.
    pub fn new(url: Url) -> Self {
        Self {
            url,
            ca_file: None,
            prefix: "seawall".into(),
            rate_limit_timeout: DEFAULT_RATE_LIMIT_TIMEOUT,
        }
    }
}

/// Error of [`Redis::start`].
#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    /// The key prefix contains `{` or `}`, which would change the Cluster hash tag.
    #[error("the key prefix must not contain braces")]
    InvalidPrefix,
    /// `ca_file` is set, but the URL does not enable TLS.
    #[error("a CA file requires a rediss URL")]
    CaWithoutTls,
    /// This CA file is unreadable or contains no valid certificate.
    #[error("cannot read a certificate in PEM format from {}", .0.display())]
    InvalidCaFile(PathBuf),
    /// rustls rejected the client configuration.
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
    /// The I/O thread or its runtime could not be created.
    #[error("cannot start the Redis thread: {0}")]
    Thread(#[from] io::Error),
}

/// Error of a Redis command.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct CommandError {
    message: String,
    may_have_run: bool,
}

impl CommandError {
    fn new(message: String) -> Self {
        Self { message, may_have_run: false }
    }

    /// Marks the command as possibly executed.
    fn mark_as_sent(self) -> Self {
        Self { may_have_run: true, ..self }
    }

    pub(crate) fn may_have_run(&self) -> bool {
        self.may_have_run
    }

    pub(crate) fn unexpected_reply() -> Self {
        Self::new("a script returned an unexpected reply".into()).mark_as_sent()
    }
}

/// A handle to Redis. All I/O runs on one thread, which stops when the last clone is dropped.
#[derive(Clone)]
pub struct Redis {
    pub(crate) client: Arc<Client>,
    pub(crate) thread: Arc<RuntimeThread>,
    pub(crate) rate_limit_timeout: Duration,
}

impl Redis {
    /// Starts the I/O thread and returns at once. The thread connects and reconnects as needed.
    pub fn start(options: Options) -> Result<Self, SetupError> {
        let Options { url, ca_file, prefix, rate_limit_timeout } = options;
        if prefix.contains(['{', '}']) {
            return Err(SetupError::InvalidPrefix);
        }
        if ca_file.is_some() && !url.uses_tls {
            return Err(SetupError::CaWithoutTls);
        }
        let tls = if url.uses_tls { Some(build_tls_connector(ca_file.as_deref())?) } else { None };
        let client = Arc::new(Client::new(url, prefix, tls));
        let thread = Arc::new(RuntimeThread::start("redis")?);
        thread.spawn(client.clone().run_refresh_loop());
        Ok(Self { client, thread, rate_limit_timeout })
    }

    /// Returns the health of the deployment and the error counters.
    pub fn get_status(&self) -> Status {
        self.client.health.get_status()
    }

    /// Invokes a script from any runtime. Returns `None` after an error or `timeout`, in which case
    /// the script may still run.
    pub(crate) async fn invoke_with_timeout(
        &self,
        invocation: ScriptInvocation,
        timeout: Duration,
    ) -> Option<Reply> {
        let client = self.client.clone();
        let task = self.thread.spawn(async move { client.invoke_script(&invocation).await });
        tokio::time::timeout(timeout, task).await.ok()?.ok()?.ok()
    }

    /// Injects `fault` into every command of this handle, for a drill. `None` removes it.
    pub fn set_fault(&self, fault: Option<FaultEffect>) {
        *self.client.pool.fault.lock() = fault;
    }

    /// Removes and returns the events since the last call, oldest first.
    pub fn drain_events(&self) -> Vec<Event> {
        self.client.health.drain_events()
    }
}

fn build_tls_connector(ca_file: Option<&Path>) -> Result<TlsConnector, SetupError> {
    let mut roots = RootCertStore::empty();
    if let Some(path) = ca_file {
        let text = seawall_text::read_pem_file(path).unwrap_or_default();
        let certificates = CertificateDer::pem_slice_iter(text.as_bytes());
        roots.add_parsable_certificates(certificates.map_while(Result::ok));
        if roots.is_empty() {
            return Err(SetupError::InvalidCaFile(path.into()));
        }
    } else {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}
