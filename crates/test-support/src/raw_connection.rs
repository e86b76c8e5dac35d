//! A blocking HTTP/1 connection that does not validate what it sends, and the messages it reads.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use super::TEST_TIMEOUT;

/// An HTTP/1 request or response.
#[derive(Clone, Debug, Default)]
pub struct HttpMessage {
    /// The request line or the status line, without its CRLF.
    pub start_line: String,
    /// Lowercase names and their values, in the order received. Trailers follow the headers.
    pub headers: Vec<(String, String)>,
    /// The body, without chunked framing.
    pub body: Vec<u8>,
    /// Whether the body was read to the end that its framing declares.
    pub is_complete: bool,
}

impl HttpMessage {
    /// Returns the status code. Panics if the message is not a response.
    pub fn get_status(&self) -> u16 {
        self.get_target().parse().unwrap_or_else(|_| panic!("expected a response, got {self:?}"))
    }

    /// Returns the second token of the start line, which in a request is the request target.
    pub fn get_target(&self) -> &str {
        self.start_line.split(' ').nth(1).unwrap_or_default()
    }

    /// Returns every value of the header `name`, which must be lowercase.
    pub fn get_header_values(&self, name: &str) -> Vec<&str> {
        self.headers
            .iter()
            .filter(|(header_name, _)| header_name == name)
            .map(|(_, value)| value.as_str())
            .collect()
    }

    /// Returns the value of the header `name`, which must be lowercase. Panics if it is repeated.
    #[track_caller]
    pub fn get_header(&self, name: &str) -> Option<&str> {
        let values = self.get_header_values(name);
        assert!(values.len() < 2, "header {name} occurs {} times in {self:?}", values.len());
        values.first().copied()
    }

    /// Decodes the body as UTF-8, replacing invalid sequences.
    pub fn get_body_text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    /// Returns the status code and the refusal label in `Proxy-Status`. Panics if there is none.
    #[track_caller]
    pub fn get_refusal(&self) -> (u16, &str) {
        let proxy_status = self
            .get_header("proxy-status")
            .unwrap_or_else(|| panic!("expected a proxy-status header in {self:?}"));
        (self.get_status(), proxy_status.split('"').nth(1).unwrap())
    }
}

/// A blocking byte stream, such as a TCP, TLS or Unix socket.
pub trait Transport: Read + Write + Send {}

impl<T: Read + Write + Send> Transport for T {}

/// The client or server side of an HTTP/1 connection. It sends bytes unmodified.
pub struct RawConnection {
    /// The transport, with a read buffer.
    pub reader: BufReader<Box<dyn Transport>>,
}

impl RawConnection {
    /// Wraps a connected `transport`.
    pub fn from_transport(transport: impl Transport + 'static) -> Self {
        Self { reader: BufReader::new(Box::new(transport)) }
    }

    /// Opens a TCP stream with `TCP_NODELAY` and a read timeout of `TEST_TIMEOUT`.
    pub fn connect_tcp(address: SocketAddr) -> TcpStream {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        stream
    }

    /// Opens a plaintext connection to `address`.
    pub fn connect(address: SocketAddr) -> Self {
        Self::from_transport(Self::connect_tcp(address))
    }

    /// Writes and flushes `bytes`. Returns whether both succeeded.
    pub fn send_bytes(&mut self, bytes: impl AsRef<[u8]>) -> bool {
        let transport = self.reader.get_mut();
        transport.write_all(bytes.as_ref()).is_ok() && transport.flush().is_ok()
    }

    /// Sends a request head, adding `Host: test` unless `headers` has a `Host`. `request_line`
    /// omits the HTTP version, as in `GET /path`.
    pub fn send_request_head(&mut self, request_line: &str, headers: &[&str]) {
        let has_host = headers.iter().any(|header| header.to_lowercase().starts_with("host:"));
        let host = if has_host { "" } else { "Host: test\r\n" };
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        self.send_bytes(format!("{request_line} HTTP/1.1\r\n{host}{headers}\r\n"));
    }

    /// Sends a request without a body, and reads the response.
    pub fn send_request(&mut self, request_line: &str, headers: &[&str]) -> HttpMessage {
        self.send_request_head(request_line, headers);
        if request_line.starts_with("HEAD") {
            self.read_head().expect("expected a response head")
        } else {
            self.read_response()
        }
    }

    /// Sends a request with `body` and its `Content-Length`, and reads the response.
    pub fn send_request_with_body(
        &mut self,
        request_line: &str,
        headers: &[&str],
        body: &[u8],
    ) -> HttpMessage {
        self.send_request_head(
            request_line,
            &[headers, &[&format!("Content-Length: {}", body.len())]].concat(),
        );
        self.send_bytes(body);
        self.read_response()
    }

    fn read_line(&mut self) -> Option<String> {
        let mut line = Vec::new();
        self.reader.read_until(b'\n', &mut line).ok()?;
        Some(String::from_utf8_lossy(line.strip_suffix(b"\r\n")?).into())
    }

    /// Reads a start line and its headers. Returns `None` on EOF or a read error.
    pub fn read_head(&mut self) -> Option<HttpMessage> {
        let mut message = HttpMessage { start_line: self.read_line()?, ..HttpMessage::default() };
        self.read_headers(&mut message.headers)?;
        Some(message)
    }

    fn read_headers(&mut self, headers: &mut Vec<(String, String)>) -> Option<()> {
        while let Some((name, value)) = self.read_line()?.split_once(':') {
            headers.push((name.to_lowercase(), value.trim().into()));
        }
        Some(())
    }

    /// Reads exactly `byte_count` bytes. Returns `None` on EOF or a read error.
    pub fn read_bytes(&mut self, byte_count: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; byte_count];
        self.reader.read_exact(&mut bytes).ok().map(|()| bytes)
    }

    /// Reads one chunk of a chunked body. The last chunk is empty. Returns `None` if the chunk is
    /// truncated or malformed.
    pub fn read_chunk(&mut self) -> Option<Vec<u8>> {
        let chunk_size = usize::from_str_radix(&self.read_line()?, 16).ok()?;
        if chunk_size == 0 {
            return Some(Vec::new());
        }
        let data = self.read_bytes(chunk_size)?;
        self.read_line()?.is_empty().then_some(data)
    }

    /// Reads the body of `message`, whose head has been read. Trailers are appended to the headers.
    pub fn read_body(&mut self, mut message: HttpMessage) -> HttpMessage {
        let is_response = message.start_line.starts_with("HTTP/");
        message.is_complete = if is_response && matches!(message.get_status(), 100..200 | 204 | 304)
        {
            true
        } else if message.get_header("transfer-encoding").is_some() {
            loop {
                match self.read_chunk() {
                    Some(chunk) if chunk.is_empty() => {
                        break self.read_headers(&mut message.headers).is_some();
                    }
                    Some(chunk) => message.body.extend(chunk),
                    None => break false,
                }
            }
        } else if let Some(value) = message.get_header("content-length") {
            let content_length: u64 = value.parse().unwrap();
            let _ = (&mut self.reader).take(content_length).read_to_end(&mut message.body);
            message.body.len() as u64 == content_length
        } else {
            !is_response || self.reader.read_to_end(&mut message.body).is_ok()
        };
        message
    }

    /// Reads the head and the body of a response. Panics if no complete head arrives.
    #[track_caller]
    pub fn read_response(&mut self) -> HttpMessage {
        let head = self.read_head().expect("expected a response head");
        self.read_body(head)
    }

    /// Waits until the peer closes or resets the connection. Returns `false` if a byte arrives
    /// first, or if the read times out.
    pub fn wait_for_close(&mut self) -> bool {
        match self.reader.read(&mut [0]) {
            Ok(byte_count) => byte_count == 0,
            Err(error) => {
                !matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut)
            }
        }
    }
}
