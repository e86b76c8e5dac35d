//! One pipelined connection to a Redis node: TCP, TLS, authentication and the reply timeout.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, RedisConnectionInfo, RedisResult, Value};
use rustls::pki_types::ServerName;
use seawall_policy::drill::FaultEffect;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};
use tokio::task::AbortHandle;
use tokio_rustls::TlsConnector;

use super::CommandError;
use super::reply::Reply;
use super::url::{Address, Credentials};

/// A server that sends no reply for this long is considered hung, and the connection is closed.
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

/// Maximum number of commands that are queued or awaiting a reply.
const MAX_PENDING_COMMANDS: usize = 8192;

const CLOSED_MESSAGE: &str = "the connection was closed";

/// `None` until the handshake has succeeded.
type AuthenticatedConnection = Option<MultiplexedConnection>;

/// The fault that a drill injects into every command.
pub(super) type InjectedFault = Arc<Mutex<Option<FaultEffect>>>;

/// A pipelined connection. It connects in the background, and never reconnects after an error.
///
/// Invariant: a command is written at most once.
pub(super) struct Connection {
    address: Address,
    authenticated: watch::Receiver<AuthenticatedConnection>,
    pending_permits: Semaphore,
    close_reason: Arc<OnceLock<String>>,
    driver_task: AbortHandle,
    fault: InjectedFault,
}

impl Connection {
    pub(super) fn open(
        address: Address,
        credentials: Credentials,
        tls: Option<TlsConnector>,
        fault: InjectedFault,
    ) -> Self {
        let (ready_sender, authenticated) = watch::channel(None);
        let close_reason = Arc::new(OnceLock::new());
        let driver_task = tokio::spawn({
            let address = address.clone();
            let close_reason = close_reason.clone();
            async move {
                let Err(error) = connect_and_drive(address, credentials, tls, &ready_sender).await;
                _ = close_reason.set(error.to_string());
            }
        });
        Self {
            address,
            authenticated,
            pending_permits: Semaphore::new(MAX_PENDING_COMMANDS),
            close_reason,
            driver_task: driver_task.abort_handle(),
            fault,
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.close_reason.get().is_some()
    }

    /// Sends the command made of `arguments`. An error reply from the server is returned as `Ok`.
    pub(super) async fn send_arguments(&self, arguments: &[&str]) -> Result<Reply, CommandError> {
        self.send_command(Cmd::new().arg(arguments)).await
    }

    pub(super) async fn send_command(&self, command: &Cmd) -> Result<Reply, CommandError> {
        self.send_with_timeout(|mut connection| async move {
            connection.send_packed_command(command).await
        })
        .await
    }

    /// Sends `ASKING` and `command` in one pipeline, so that no other command is interleaved.
    pub(super) async fn send_asking(&self, command: Cmd) -> Result<Reply, CommandError> {
        let mut pipeline = redis::pipe();
        pipeline.cmd("ASKING").add_command(command);
        self.send_with_timeout(|mut connection| async move {
            let mut replies = connection.send_packed_commands(&pipeline, 0, pipeline.len()).await?;
            Ok(replies.pop().unwrap_or_default())
        })
        .await
    }

    async fn send_with_timeout<F: Future<Output = RedisResult<Value>>>(
        &self,
        send: impl FnOnce(MultiplexedConnection) -> F,
    ) -> Result<Reply, CommandError> {
        let _permit = self
            .pending_permits
            .try_acquire()
            .map_err(|_| self.build_error("too many commands are pending"))?;
        let fault = *self.fault.lock();
        let round_trip = async {
            match fault {
                None => {}
                Some(FaultEffect::Refuse | FaultEffect::ErrorStatus(_)) => return None,
                Some(FaultEffect::BlackHole) => std::future::pending().await,
                Some(FaultEffect::Delay(delay)) => tokio::time::sleep(delay).await,
            }
            let connection =
                self.authenticated.clone().wait_for(Option::is_some).await.ok()?.clone()?;
            Some(send(connection).await)
        };
        let reason = match tokio::time::timeout(REPLY_TIMEOUT, round_trip).await {
            Ok(Some(Ok(value))) => return Ok(value.into()),
            Ok(Some(Err(error))) if !error.is_connection_dropped() => error.to_string(),
            Ok(_) => CLOSED_MESSAGE.into(),
            Err(_) => format!("no reply within timeout={REPLY_TIMEOUT:?}"),
        };
        self.driver_task.abort();
        Err(self.build_error(self.close_reason.get_or_init(|| reason)))
    }

    fn build_error(&self, reason: &str) -> CommandError {
        CommandError::new(format!("{}: {reason}", self.address))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver_task.abort();
    }
}

async fn connect_and_drive(
    address: Address,
    credentials: Credentials,
    tls: Option<TlsConnector>,
    ready_sender: &watch::Sender<AuthenticatedConnection>,
) -> io::Result<Infallible> {
    let socket = TcpStream::connect((address.host.as_str(), address.port)).await?;
    socket.set_nodelay(true)?;
    let Some(tls) = tls else { return drive_stream(socket, credentials, ready_sender).await };
    let server_name = ServerName::try_from(address.host).map_err(io::Error::other)?;
    drive_stream(tls.connect(server_name, socket).await?, credentials, ready_sender).await
}

async fn drive_stream(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    credentials: Credentials,
    ready_sender: &watch::Sender<AuthenticatedConnection>,
) -> io::Result<Infallible> {
    let info = RedisConnectionInfo::default().set_skip_set_lib_name();
    let config = AsyncConnectionConfig::new()
        .set_response_timeout(None)
        .set_pipeline_buffer_size(MAX_PENDING_COMMANDS);
    let result = MultiplexedConnection::new_with_config(&info, stream, config).await;
    let (mut connection, driver) = result.map_err(io::Error::other)?;
    let handshake = async {
        for (command_name, command) in build_handshake(&credentials) {
            let reply = connection.send_packed_command(&command).await.map_err(io::Error::other)?;
            if let Value::ServerError(error) = reply {
                // Only the error code is reported, because the details may quote the password.
                let message = format!("{command_name} was rejected ({})", error.code());
                return Err(io::Error::other(message));
            }
        }
        ready_sender.send_replace(Some(connection));
        std::future::pending().await
    };
    tokio::select! {
        result = handshake => result,
        () = driver => Err(io::Error::other(CLOSED_MESSAGE)),
    }
}

/// The `redis` crate can authenticate too, but does not report the server's error code.
fn build_handshake(credentials: &Credentials) -> impl Iterator<Item = (&'static str, Cmd)> {
    let auth = credentials
        .password
        .as_ref()
        .map(|password| ("AUTH", redis::cmd("AUTH").arg(&credentials.user).arg(password).clone()));
    let select = ("SELECT", redis::cmd("SELECT").arg(credentials.database).clone());
    auth.into_iter().chain((credentials.database != 0).then_some(select))
}
