//! TCP, Unix and TLS streams behind common types.

use std::fs::File;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use rustix::net::SendFlags;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsStream;

/// A TCP or Unix connection, with a pushback buffer for bytes that were read ahead.
pub struct Socket {
    transport: Transport,
    pushback: Bytes,
    /// The data address of the waker that the runtime holds for input, or 0 if that is unknown.
    /// While it is held, no other task can have that address.
    reader_address: usize,
}

enum Transport {
    Tcp(TcpStream),
    Unix(UnixStream),
}

impl From<TcpStream> for Socket {
    fn from(stream: TcpStream) -> Self {
        Self { transport: Transport::Tcp(stream), pushback: Bytes::new(), reader_address: 0 }
    }
}

impl From<UnixStream> for Socket {
    fn from(stream: UnixStream) -> Self {
        Self { transport: Transport::Unix(stream), pushback: Bytes::new(), reader_address: 0 }
    }
}

impl Socket {
    /// Pushes `bytes` back, so that they are read next. The pushback buffer must be empty.
    pub fn unread(&mut self, bytes: Bytes) {
        debug_assert!(self.pushback.is_empty());
        self.pushback = bytes;
    }

    /// The peer's IP address, or `None` for a Unix socket.
    pub fn peer_ip(&self) -> Option<std::net::IpAddr> {
        Some(self.as_sock_ref().peer_addr().ok()?.as_socket()?.ip())
    }

    /// Makes closing the socket send a reset (`SO_LINGER` of zero), so that the peer cannot mistake
    /// truncated data for a complete message.
    pub fn enable_reset_on_close(&self) {
        let _ = self.as_sock_ref().set_linger(Some(Duration::ZERO));
    }

    /// Restores the graceful close.
    pub fn disable_reset_on_close(&self) {
        let _ = self.as_sock_ref().set_linger(None);
    }

    /// The bytes that the kernel has accepted and the peer has not acknowledged.
    #[cfg(target_os = "linux")]
    pub fn count_undelivered_bytes(&self) -> u32 {
        use rustix::ioctl::{Getter, ioctl};
        const SIOCOUTQ: rustix::ioctl::Opcode = 0x5411;
        #[expect(unsafe_code, reason = "no library wraps this ioctl")]
        // SAFETY: SIOCOUTQ writes one `int` through its argument, and changes nothing.
        let result = unsafe { ioctl(&*self.as_sock_ref(), Getter::<SIOCOUTQ, u32>::new()) };
        result.unwrap_or(0)
    }

    /// The bytes that the kernel has accepted and the peer has not acknowledged.
    #[cfg(not(target_os = "linux"))]
    pub fn count_undelivered_bytes(&self) -> u32 {
        0
    }

    /// Ready if a read may make progress. Most polls find no input, and this spares them the
    /// runtime's lock on the waker.
    #[inline]
    pub fn poll_input(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.may_have_input() {
            self.reader_address = 0;
            return Poll::Ready(());
        }
        let waker_address = cx.waker().data().addr();
        if waker_address != 0 && waker_address == self.reader_address {
            return Poll::Pending;
        }
        self.register_reader(cx)
    }

    fn register_reader(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        // Without a budget, the runtime returns `Pending` before it takes the waker.
        let has_budget = tokio::task::coop::has_budget_remaining();
        let poll = match &self.transport {
            Transport::Tcp(stream) => stream.poll_read_ready(cx),
            Transport::Unix(stream) => stream.poll_read_ready(cx),
        };
        let is_registered = has_budget && poll.is_pending();
        self.reader_address = if is_registered { cx.waker().data().addr() } else { 0 };
        poll.map(drop)
    }

    /// Whether the runtime has seen data or the end of the input. It makes no system call.
    #[inline]
    fn may_have_input(&self) -> bool {
        let readiness = match &self.transport {
            Transport::Tcp(stream) => stream.try_io(Interest::READABLE, || Ok(())),
            Transport::Unix(stream) => stream.try_io(Interest::READABLE, || Ok(())),
        };
        readiness.is_ok() || !self.pushback.is_empty()
    }

    /// Whether the peer has neither sent data nor closed. This queries the kernel, because the
    /// runtime's readiness state may be out of date.
    pub(crate) fn is_open_and_idle(&self) -> bool {
        let peeked = self.as_sock_ref().peek(&mut [MaybeUninit::uninit()]);
        peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// Sends as much of `bytes` as possible without blocking, and returns the byte count. If all
    /// were sent, it shuts down the write side, and the kernel sets FIN on their last packet.
    pub(crate) fn send_and_shutdown(&self, bytes: &[u8]) -> usize {
        #[cfg(target_os = "linux")]
        let flags = SendFlags::MORE | SendFlags::NOSIGNAL;
        #[cfg(not(target_os = "linux"))]
        let flags = SendFlags::empty();
        let sent_bytes = rustix::net::send(&*self.as_sock_ref(), bytes, flags).unwrap_or(0);
        if sent_bytes == bytes.len() {
            let _ = self.as_sock_ref().shutdown(Shutdown::Write);
        }
        sent_bytes
    }

    pub(crate) fn poll_send_file(
        &self,
        cx: &mut Context<'_>,
        file: &File,
        range: Range<u64>,
    ) -> Poll<io::Result<usize>> {
        let send = || send_file(self.as_sock_ref(), file, range.clone());
        loop {
            let result = match &self.transport {
                Transport::Tcp(stream) => {
                    ready!(stream.poll_write_ready(cx))?;
                    stream.try_io(Interest::WRITABLE, send)
                }
                Transport::Unix(stream) => {
                    ready!(stream.poll_write_ready(cx))?;
                    stream.try_io(Interest::WRITABLE, send)
                }
            };
            if !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                return Poll::Ready(result);
            }
        }
    }

    fn as_sock_ref(&self) -> SockRef<'_> {
        match &self.transport {
            Transport::Tcp(stream) => stream.into(),
            Transport::Unix(stream) => stream.into(),
        }
    }
}

#[cfg(target_os = "linux")]
fn send_file(socket: SockRef<'_>, file: &File, mut range: Range<u64>) -> io::Result<usize> {
    /// Bounds the time for which one call blocks the thread.
    const MAX_SEND_BYTES: u64 = 1 << 20;
    let length = (range.end - range.start).min(MAX_SEND_BYTES) as usize;
    Ok(rustix::fs::sendfile(&*socket, file, Some(&mut range.start), length)?)
}

#[cfg(not(target_os = "linux"))]
fn send_file(_: SockRef<'_>, _: &File, _: Range<u64>) -> io::Result<usize> {
    Err(io::ErrorKind::Unsupported.into())
}

/// A connection, with or without TLS.
pub enum Stream {
    /// A plaintext connection.
    Plain(Socket),
    /// A TLS connection, as client or server.
    Tls(Box<TlsStream<Socket>>),
}

impl Stream {
    /// See [`Socket::poll_input`].
    #[inline]
    pub(crate) fn poll_input(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match self {
            Self::Plain(socket) => socket.poll_input(cx),
            Self::Tls(stream) => match stream.get_mut() {
                (socket, session) if session.wants_read() => socket.poll_input(cx),
                _ => Poll::Ready(()),
            },
        }
    }

    #[inline]
    pub(crate) fn may_have_input(&self) -> bool {
        match self {
            Self::Plain(socket) => socket.may_have_input(),
            Self::Tls(stream) => self.socket().may_have_input() || !stream.get_ref().1.wants_read(),
        }
    }

    pub(crate) fn socket(&self) -> &Socket {
        match self {
            Self::Plain(socket) => socket,
            Self::Tls(stream) => stream.get_ref().0,
        }
    }
}

macro_rules! delegate_to_socket {
    ($socket:ident.$method:ident($($argument:expr),*)) => {
        match &mut $socket.get_mut().transport {
            Transport::Tcp(stream) => Pin::new(stream).$method($($argument),*),
            Transport::Unix(stream) => Pin::new(stream).$method($($argument),*),
        }
    };
}

macro_rules! delegate_to_stream {
    ($stream:ident.$method:ident($($argument:expr),*)) => {
        match $stream.get_mut() {
            Stream::Plain(socket) => Pin::new(socket).$method($($argument),*),
            Stream::Tls(stream) => Pin::new(stream).$method($($argument),*),
        }
    };
}

impl AsyncRead for Socket {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.pushback.is_empty() {
            self.reader_address = 0;
            return delegate_to_socket!(self.poll_read(cx, buf));
        }
        let byte_count = self.pushback.len().min(buf.remaining());
        buf.put_slice(&self.pushback[..byte_count]);
        self.pushback.advance(byte_count);
        if self.pushback.is_empty() {
            self.pushback = Bytes::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Stream {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        delegate_to_stream!(self.poll_read(cx, buf))
    }
}

macro_rules! impl_async_write {
    ($type:ty, $delegate:ident) => {
        impl AsyncWrite for $type {
            fn poll_write(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                buf: &[u8],
            ) -> Poll<io::Result<usize>> {
                $delegate!(self.poll_write(cx, buf))
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bufs: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                match bufs {
                    // `send` is cheaper than `writev`, which goes through the file layer.
                    [buf] => $delegate!(self.poll_write(cx, buf)),
                    _ => $delegate!(self.poll_write_vectored(cx, bufs)),
                }
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                $delegate!(self.poll_flush(cx))
            }

            fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                $delegate!(self.poll_shutdown(cx))
            }
        }
    };
}

impl_async_write!(Socket, delegate_to_socket);
impl_async_write!(Stream, delegate_to_stream);
