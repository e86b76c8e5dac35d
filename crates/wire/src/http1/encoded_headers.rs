//! Response headers that stay in their HTTP/1 form.

use std::cell::Cell;

use http::{Extensions, HeaderMap, HeaderName, header};

use super::head::write_header;

/// A larger buffer is not recycled.
const MAX_RECYCLED_BYTES: usize = 4096;

thread_local! {
    /// Holds one [`EncodedHeaders`], if anything. A response is mostly written in the same poll in
    /// which it is created, so one slot is enough.
    static RECYCLED_EXTENSIONS: Cell<Option<Extensions>> = const { Cell::new(None) };
}

/// A response extension with headers that are not in the response's map. Building and reading the
/// map is a sixth of the work of forwarding.
///
/// Only [`ResponseWriter`](crate::ResponseWriter) reads them. So the response must go to an HTTP/1
/// client, for a method other than HEAD, and nothing may need to change or remove them.
#[derive(Clone, Default)]
pub struct EncodedHeaders {
    /// Complete lines, with names in lower case.
    pub(super) lines: Vec<u8>,
    pub(super) has_date: bool,
    /// Whether `lines` have the body's `Content-Length`.
    pub(super) has_length: bool,
}

impl EncodedHeaders {
    /// Encodes `headers`, which must have no hop-by-hop header. `Content-Length` is left to the
    /// writer.
    pub fn from_map(headers: &HeaderMap) -> Self {
        let mut encoded = Self { has_date: headers.contains_key(header::DATE), ..Self::default() };
        for (name, value) in headers.iter().filter(|&(name, _)| name != header::CONTENT_LENGTH) {
            encoded.append_header(name.as_str(), value.as_bytes());
        }
        encoded.lines.shrink_to_fit();
        encoded
    }

    /// Adds a header. Neither argument is validated.
    #[inline]
    pub fn append_header(&mut self, name: &str, value: &[u8]) {
        write_header(&mut self.lines, name, value);
    }

    /// Returns the first value of `name`. It scans the lines, so it is not for every response.
    pub fn find_value(&self, name: &HeaderName) -> Option<&[u8]> {
        self.lines.split(|&byte| byte == b'\n').find_map(|line| {
            Some(line.strip_prefix(name.as_str().as_bytes())?.strip_prefix(b":")?.trim_ascii())
        })
    }

    /// Replaces `extensions` by a copy of these headers, and returns that copy.
    pub fn attach_copy<'a>(&self, extensions: &'a mut Extensions) -> &'a mut Self {
        let copy = Self::attach_empty(extensions);
        copy.lines.extend_from_slice(&self.lines);
        copy.has_date = self.has_date;
        copy
    }

    pub(super) fn attach_empty(extensions: &mut Extensions) -> &mut Self {
        *extensions = RECYCLED_EXTENSIONS.take().unwrap_or_default();
        if extensions.is_empty() {
            extensions.insert(Self::default());
        }
        let encoded: &mut Self = extensions.get_mut().expect("only this type is recycled");
        encoded.lines.clear();
        encoded.has_date = false;
        encoded.has_length = false;
        encoded
    }

    /// The caller has found `capacity` bytes of encoded headers in `extensions`.
    pub(super) fn recycle(extensions: Extensions, capacity: usize) {
        if extensions.len() == 1 && capacity <= MAX_RECYCLED_BYTES {
            RECYCLED_EXTENSIONS.set(Some(extensions));
        }
    }
}
