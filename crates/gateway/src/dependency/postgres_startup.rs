//! The first packets of a PostgreSQL connection, which show whether it is a session or a cancel.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use seawall_wire::Socket;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// A startup packet begins with its length and a request code, of four bytes each.
const HEADER_LENGTH: usize = 8;

const CANCEL_REQUEST_CODE: u32 = 80_877_102;
const SSL_REQUEST_CODE: u32 = 80_877_103;
const GSS_REQUEST_CODE: u32 = 80_877_104;
const PROTOCOL_MAJOR_VERSION: u32 = 3;

/// The header, a process id, and a secret key of at most 256 bytes.
const MAX_CANCEL_LENGTH: usize = HEADER_LENGTH + 4 + 256;

/// A client may ask for GSSAPI and then for TLS before it sends its startup packet.
const MAX_STARTUP_PACKETS: usize = 3;

pub(super) enum Startup {
    /// A whole CancelRequest.
    Cancel(Bytes),
    /// An SSLRequest or a GSSENCRequest, to which the server responds with one byte.
    EncryptionRequest,
    Plaintext,
    /// Encrypted, or not recognized.
    Opaque,
}

/// Puts back what was read from `client`, even if the read is cancelled by a timeout.
struct Lookahead<'a> {
    client: &'a mut Socket,
    buffer: BytesMut,
}

impl Lookahead<'_> {
    /// Returns false if the connection ends first.
    async fn fill_to(&mut self, length: usize) -> bool {
        while self.buffer.len() < length {
            let missing_length = (length - self.buffer.len()) as u64;
            let mut limited = (&mut *self.client).take(missing_length);
            if !matches!(limited.read_buf(&mut self.buffer).await, Ok(1..)) {
                return false;
            }
        }
        true
    }
}

impl Drop for Lookahead<'_> {
    fn drop(&mut self) {
        self.client.unread(self.buffer.split().freeze());
    }
}

/// Classifies the client's next packet without consuming it.
pub(super) async fn peek_startup(client: &mut Socket) -> Startup {
    let mut lookahead = Lookahead { client, buffer: BytesMut::new() };
    if !lookahead.fill_to(HEADER_LENGTH).await {
        return Startup::Opaque;
    }
    let mut header = &lookahead.buffer[..];
    let length = header.get_u32() as usize;
    match header.get_u32() {
        CANCEL_REQUEST_CODE if length <= MAX_CANCEL_LENGTH && lookahead.fill_to(length).await => {
            Startup::Cancel(Bytes::copy_from_slice(&lookahead.buffer))
        }
        SSL_REQUEST_CODE | GSS_REQUEST_CODE if length == HEADER_LENGTH => {
            Startup::EncryptionRequest
        }
        code if code >> 16 == PROTOCOL_MAJOR_VERSION => Startup::Plaintext,
        _ => Startup::Opaque,
    }
}

/// Relays the client's encryption requests and their responses, and classifies what follows.
/// `startup` is the result of [`peek_startup`].
pub(super) async fn relay_negotiation(
    mut startup: Startup,
    client: &mut Socket,
    server: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> io::Result<Startup> {
    for _ in 1..MAX_STARTUP_PACKETS {
        let Startup::EncryptionRequest = startup else { break };
        let mut request = [0; HEADER_LENGTH];
        client.read_exact(&mut request).await?;
        server.write_all(&request).await?;
        let response = server.read_u8().await?;
        client.write_u8(response).await?;
        startup = if response == b'N' { peek_startup(client).await } else { Startup::Opaque };
    }
    Ok(startup)
}
