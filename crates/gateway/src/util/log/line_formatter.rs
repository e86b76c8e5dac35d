//! Escapes and redacts the values in a log line.

use crate::config::LogFormat;
use crate::config::is_secret_name;
use std::io::Write;

/// Client-supplied values are truncated to this length, which bounds the length of a line.
const MAX_VALUE_BYTES: usize = 8 * 1024;

pub(crate) struct LineFormatter<'a> {
    pub bytes: &'a mut Vec<u8>,
    pub format: LogFormat,
}

impl LineFormatter<'_> {
    pub(crate) fn write_raw(&mut self, text: &str) -> &mut Self {
        self.bytes.extend_from_slice(text.as_bytes());
        self
    }

    pub(crate) fn write_number(&mut self, number: u64) -> &mut Self {
        self.write_raw(itoa::Buffer::new().format(number))
    }

    pub(crate) fn write_thousandths(&mut self, count: u64) -> &mut Self {
        self.write_raw(".").write_raw(&itoa::Buffer::new().format(1000 + count)[1..])
    }

    /// Escapes client-supplied bytes, so that they cannot end a string or a line, or reach a
    /// terminal as control characters.
    pub(crate) fn write_escaped(&mut self, text: &[u8]) -> &mut Self {
        let text = &text[..text.len().min(MAX_VALUE_BYTES)];
        let is_plain =
            |byte: &u8| (b' '..=b'~').contains(byte) & (*byte != b'"') & (*byte != b'\\');
        // Without an early exit, the compiler vectorizes this check.
        if text.iter().fold(true, |is_all_plain, byte| is_all_plain & is_plain(byte)) {
            self.bytes.extend_from_slice(text);
        } else if self.format == LogFormat::Json {
            let quoted = serde_json::Value::from(String::from_utf8_lossy(text)).to_string();
            self.write_raw(&quoted[1..quoted.len() - 1]);
        } else {
            for byte in text {
                let _ = match is_plain(byte) {
                    true => self.bytes.write_all(&[*byte]),
                    false => write!(self.bytes, "\\x{byte:02X}"),
                };
            }
        }
        self
    }

    pub(crate) fn write_url(&mut self, url: &[u8]) -> &mut Self {
        let url = &url[..url.len().min(MAX_VALUE_BYTES)];
        let (path, query) =
            url.split_at(url.iter().position(|&byte| byte == b'?').unwrap_or(url.len()));
        self.write_escaped(path);
        for pair in query.split_inclusive(|&byte| byte == b'&') {
            match pair.iter().position(|&byte| byte == b'=').map(|index| &pair[..=index]) {
                Some(name) if is_secret_name(name) => {
                    let placeholder = if pair.ends_with(b"&") { "hidden&" } else { "hidden" };
                    self.write_escaped(name).write_raw(placeholder)
                }
                _ => self.write_escaped(pair),
            };
        }
        self
    }
}

/// Formats a path and query as the access log does, with secret parameter values redacted.
pub(crate) fn redact_secrets(target: &str) -> String {
    let mut bytes = Vec::new();
    LineFormatter { bytes: &mut bytes, format: LogFormat::Combined }.write_url(target.as_bytes());
    String::from_utf8_lossy(&bytes).into()
}
