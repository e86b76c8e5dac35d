//! The part of the MySQL client protocol that a probe needs: the handshake and text queries.
//!
//! The Rust drivers do not accept a TLS configuration, and cannot verify a chain against one CA
//! alone without also checking the name. They also cannot take over a socket that is open.

use anyhow::{Context, bail, ensure};
use bytes::{Buf, BufMut};
use rustls::ClientConfig;
use seawall_wire::{Socket, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::auth::{Authenticator, CACHING_SHA2_PASSWORD, NATIVE_PASSWORD};
use crate::dependency::probe::tls::{TlsMode, start_tls};

const CLIENT_LONG_PASSWORD: u32 = 1;
const CLIENT_CONNECT_WITH_DB: u32 = 1 << 3;
const CLIENT_PROTOCOL_41: u32 = 1 << 9;
const CLIENT_SSL: u32 = 1 << 11;
const CLIENT_SECURE_CONNECTION: u32 = 1 << 15;
const CLIENT_PLUGIN_AUTH: u32 = 1 << 19;

const PROTOCOL_VERSION: u8 = 10;
const UTF8MB4_GENERAL_CI: u8 = 45;
const COM_QUIT: u8 = 1;
const COM_QUERY: u8 = 3;

/// The first byte of each kind of packet.
const OK: u8 = 0;
const AUTH_MORE_DATA: u8 = 1;
const NULL_VALUE: u8 = 0xfb;
const EOF_OR_AUTH_SWITCH: u8 = 0xfe;
const ERROR: u8 = 0xff;

/// What MariaDB's `client_ed25519` plugin expects.
const ED25519_SIGNATURE_LENGTH: usize = 64;

/// Bounds the handshake, and each result.
const MAX_RESPONSE_BYTES: usize = 1 << 20;

const MALFORMED: &str = "the response is not in the MySQL protocol";

/// A packet's header and the first byte of its payload.
pub(in crate::dependency::probe) const GREETING_PREFIX_LENGTH: usize = 5;

/// Whether `prefix` starts a server's first packet: a short one, with a greeting or an error.
pub(in crate::dependency::probe) fn is_greeting(prefix: &[u8]) -> bool {
    matches!(prefix, [_, 0..=1, 0, 0, PROTOCOL_VERSION | ERROR])
}

#[derive(Debug, thiserror::Error)]
#[error("error {code}: {message}")]
pub(super) struct ServerError {
    code: u16,
    message: String,
}

impl ServerError {
    /// `ER_CON_COUNT_ERROR`, `ER_TOO_MANY_USER_CONNECTIONS` or `ER_USER_LIMIT_REACHED`.
    pub(super) fn is_connection_limit(&self) -> bool {
        matches!(self.code, 1040 | 1203 | 1226)
    }

    /// `ER_HOST_IS_BLOCKED` or `ER_HOST_NOT_PRIVILEGED`.
    pub(super) fn is_host_refused(&self) -> bool {
        matches!(self.code, 1129 | 1130)
    }

    fn parse(mut payload: &[u8]) -> Option<Self> {
        let code = payload.try_get_u16_le().ok()?;
        // `#` and five characters of SQLSTATE precede the message, except in a greeting.
        let message = if payload.starts_with(b"#") { payload.get(6..)? } else { payload };
        Some(Self { code, message: String::from_utf8_lossy(message).into() })
    }
}

pub(super) struct Login {
    pub(super) user: String,
    pub(super) password: String,
    pub(super) database: Option<String>,
    pub(super) server_name: String,
    pub(super) tls_mode: TlsMode,
    /// `None` if TLS is disabled.
    pub(super) tls_config: Option<ClientConfig>,
}

#[derive(Default)]
pub(super) struct ResultSet {
    pub(super) columns: Vec<String>,
    /// `None` is SQL's NULL.
    pub(super) rows: Vec<Vec<Option<String>>>,
}

pub(in crate::dependency::probe) struct Connection {
    stream: Stream,
    next_sequence_id: u8,
    /// What is left of `MAX_RESPONSE_BYTES` for the current exchange.
    remaining_bytes: usize,
}

impl Connection {
    pub(super) async fn open(socket: Socket, mut login: Login) -> anyhow::Result<Self> {
        let stream = Stream::Plain(socket);
        let mut connection =
            Self { stream, next_sequence_id: 0, remaining_bytes: MAX_RESPONSE_BYTES };
        let greeting = Greeting::parse(&connection.read_packet().await?).context(MALFORMED)?;
        let tls_config =
            login.tls_config.take().filter(|_| greeting.capabilities & CLIENT_SSL != 0);
        let is_encrypted = tls_config.is_some();
        ensure!(
            is_encrypted || login.tls_mode < TlsMode::Require,
            "the server does not support TLS"
        );

        let mut response = Vec::new();
        response.put_u32_le(
            CLIENT_LONG_PASSWORD
                | CLIENT_PROTOCOL_41
                | CLIENT_SECURE_CONNECTION
                | CLIENT_PLUGIN_AUTH
                | if is_encrypted { CLIENT_SSL } else { 0 }
                | if login.database.is_some() { CLIENT_CONNECT_WITH_DB } else { 0 },
        );
        response.put_u32_le(MAX_RESPONSE_BYTES as u32);
        response.put_u8(UTF8MB4_GENERAL_CI);
        response.put_bytes(0, 23);
        if let Some(tls_config) = tls_config {
            // An SSLRequest is the handshake response up to here.
            connection.write_packet(&response).await?;
            let Stream::Plain(socket) = connection.stream else { bail!("TLS has already started") };
            connection.stream = start_tls(tls_config, &login.server_name, socket).await?;
        }

        // For any other plugin, the server asks to switch.
        let plugin = if greeting.plugin == CACHING_SHA2_PASSWORD {
            CACHING_SHA2_PASSWORD
        } else {
            NATIVE_PASSWORD
        };
        let authenticator = Authenticator {
            plugin: plugin.into(),
            nonce: greeting.nonce,
            password: &login.password,
            is_encrypted,
        };
        let scramble = authenticator.create_response().unwrap_or_default();
        put_terminated(&mut response, &login.user);
        response.put_u8(scramble.len() as u8);
        response.put_slice(&scramble);
        if let Some(database) = &login.database {
            put_terminated(&mut response, database);
        }
        put_terminated(&mut response, plugin);
        connection.write_packet(&response).await?;
        connection.authenticate(authenticator).await?;
        Ok(connection)
    }

    async fn authenticate(&mut self, mut authenticator: Authenticator<'_>) -> anyhow::Result<()> {
        loop {
            let response = match &self.read_packet().await?[..] {
                [OK, ..] => return Ok(()),
                [AUTH_MORE_DATA, data @ ..] => authenticator.continue_with(data)?,
                [EOF_OR_AUTH_SWITCH, request @ ..] => {
                    let mut request = request;
                    authenticator.plugin = read_terminated(&mut request);
                    authenticator.nonce = request.into();
                    let Some(response) = authenticator.create_response() else {
                        // A denied login does not count towards `max_connect_errors`, and a
                        // response of the wrong length or none at all does.
                        self.write_packet(&[0; ED25519_SIGNATURE_LENGTH]).await?;
                        bail!("authentication plugin {} is not supported", authenticator.plugin);
                    };
                    Some(response)
                }
                _ => bail!(MALFORMED),
            };
            if let Some(response) = response {
                self.write_packet(&response).await?;
            }
        }
    }

    /// Runs one statement. Every value arrives as text.
    pub(super) async fn query(&mut self, statement: &str) -> anyhow::Result<ResultSet> {
        self.send_command(COM_QUERY, statement.as_bytes()).await?;
        let mut result = ResultSet::default();
        if self.read_packet().await?.first() == Some(&OK) {
            return Ok(result);
        }
        while let Some(definition) = self.read_until_eof().await? {
            // The catalog, the schema, the table and its original name precede the column's name.
            let mut definition = &definition[..];
            let name = std::iter::from_fn(|| read_value(&mut definition)).nth(4).flatten();
            result.columns.push(name.context(MALFORMED)?);
        }
        while let Some(row) = self.read_until_eof().await? {
            let mut row = &row[..];
            let values: Option<_> = result.columns.iter().map(|_| read_value(&mut row)).collect();
            result.rows.push(values.context(MALFORMED)?);
        }
        Ok(result)
    }

    pub(super) async fn close(mut self) {
        _ = self.send_command(COM_QUIT, &[]).await;
    }

    async fn send_command(&mut self, command: u8, argument: &[u8]) -> std::io::Result<()> {
        self.next_sequence_id = 0;
        self.remaining_bytes = MAX_RESPONSE_BYTES;
        self.write_packet(&[&[command], argument].concat()).await
    }

    async fn write_packet(&mut self, payload: &[u8]) -> std::io::Result<()> {
        let header = payload.len() as u32 | u32::from(self.next_sequence_id) << 24;
        self.next_sequence_id = self.next_sequence_id.wrapping_add(1);
        self.stream.write_all(&[&header.to_le_bytes(), payload].concat()).await?;
        self.stream.flush().await
    }

    /// The next payload. An error packet becomes a [`ServerError`].
    async fn read_packet(&mut self) -> anyhow::Result<Vec<u8>> {
        let header = self.stream.read_u32_le().await.context("the connection closed")?;
        let length = (header & 0xff_ffff) as usize;
        self.next_sequence_id = ((header >> 24) as u8).wrapping_add(1);
        self.remaining_bytes =
            self.remaining_bytes.checked_sub(size_of_val(&header) + length).context(MALFORMED)?;
        let mut payload = vec![0; length];
        self.stream.read_exact(&mut payload).await?;
        if let [ERROR, error @ ..] = &payload[..] {
            bail!(ServerError::parse(error).context(MALFORMED)?);
        }
        Ok(payload)
    }

    /// The next payload, or `None` for the EOF packet that ends the columns or the rows.
    async fn read_until_eof(&mut self) -> anyhow::Result<Option<Vec<u8>>> {
        let payload = self.read_packet().await?;
        Ok((payload.first() != Some(&EOF_OR_AUTH_SWITCH)).then_some(payload))
    }
}

struct Greeting {
    capabilities: u32,
    nonce: Vec<u8>,
    plugin: String,
}

impl Greeting {
    fn parse(mut payload: &[u8]) -> Option<Self> {
        payload.try_get_u8().ok().filter(|&version| version == PROTOCOL_VERSION)?;
        let _server_version = read_terminated(&mut payload);
        let _connection_id = payload.try_get_u32_le().ok()?;
        let nonce_start = payload.split_off(..8)?;
        let _filler = payload.try_get_u8().ok()?;
        // The upper half of the capabilities is not needed.
        let capabilities = payload.try_get_u16_le().ok()?.into();
        let _charset_status_and_upper_capabilities = payload.split_off(..5)?;
        let nonce_length = usize::from(payload.try_get_u8().ok()?);
        let _reserved = payload.split_off(..10)?;
        let nonce_end = payload.split_off(..nonce_length.saturating_sub(8).max(13))?;
        let nonce = [nonce_start, nonce_end].concat();
        Some(Self { capabilities, nonce, plugin: read_terminated(&mut payload) })
    }
}

fn put_terminated(buffer: &mut Vec<u8>, text: &str) {
    buffer.put_slice(text.as_bytes());
    buffer.put_u8(0);
}

/// Reads up to a NUL, or to the end.
fn read_terminated(bytes: &mut &[u8]) -> String {
    let mut parts = bytes.splitn(2, |&byte| byte == 0);
    let text = String::from_utf8_lossy(parts.next().unwrap_or_default()).into();
    *bytes = parts.next().unwrap_or_default();
    text
}

/// Reads a length-encoded string, or a NULL as `Some(None)`. Returns `None` if it is truncated.
fn read_value(bytes: &mut &[u8]) -> Option<Option<String>> {
    let length = match bytes.try_get_u8().ok()? {
        NULL_VALUE => return Some(None),
        0xfc => bytes.try_get_uint_le(2).ok()?,
        0xfd => bytes.try_get_uint_le(3).ok()?,
        0xfe => bytes.try_get_uint_le(8).ok()?,
        length => length.into(),
    };
    let text = bytes.split_off(..usize::try_from(length).ok()?)?;
    Some(Some(String::from_utf8_lossy(text).into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_truncated_greeting_or_value_is_rejected() {
        let greeting = [
            &b"\x0a9.0.0\0\x01\0\0\0abcdefgh\0\0\x08\x2d\0\0\0\0\x15"[..],
            &[0; 10],
            b"ijklmnopqrst\0",
        ]
        .concat();
        let parsed = Greeting::parse(&[&greeting[..], b"plugin\0"].concat()).unwrap();
        assert_eq!(parsed.capabilities, CLIENT_SSL);
        assert_eq!(parsed.nonce, b"abcdefghijklmnopqrst\0");
        assert_eq!(parsed.plugin, "plugin");
        assert!((0..greeting.len()).all(|length| Greeting::parse(&greeting[..length]).is_none()));
        assert_eq!(read_value(&mut &b"\xfc\x02\0hi"[..]), Some(Some("hi".into())));
        assert_eq!(read_value(&mut &b"\xfe\xff\xff\xff\xff\xff\xff\xff\xffhi"[..]), None);
    }
}
