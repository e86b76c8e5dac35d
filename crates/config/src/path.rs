//! Strict and lenient parsing of request paths.
//!
//! Seawall forwards a path unmodified. To prevent path confusion, it routes a path only if the
//! strict and the most lenient interpretation select the same route.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

/// Whether every server splits `path` into the same segments.
pub fn is_unambiguous(path: &str) -> bool {
    let mut previous = 0;
    path.bytes().all(|byte| {
        let after_slash = std::mem::replace(&mut previous, byte) == b'/';
        !(matches!(byte, b'%' | b'\\' | b';') || after_slash && matches!(byte, b'/' | b'.'))
    })
}

/// The segments according to RFC 3986: split at each slash, then percent-decoded.
pub fn decode_segments(path: &str) -> impl Iterator<Item = Cow<'_, [u8]>> + Clone {
    path.split('/').skip(1).map(|segment| percent_decode_str(segment).into())
}

/// The segments for a server that decodes first, treats a backslash as a slash, merges slashes and
/// strips `;parameters`. Returns `None` if `path` allows traversal or truncation by a NUL byte.
pub fn decode_segments_leniently(path: &str) -> Option<Vec<Vec<u8>>> {
    let is_slash = |byte: &u8| matches!(byte, b'/' | b'\\');
    let mut lenient = Vec::new();
    for segment in decode_segments(path) {
        let mut halves = segment.splitn(2, |&byte| byte == b';');
        let names = halves.next()?;
        let parameters = halves.next().unwrap_or_default();
        // Servers differ on whether such a slash ends the parameters.
        if parameters.iter().any(is_slash) || segment.contains(&0) {
            return None;
        }
        for name in names.split(is_slash).filter(|name| !name.is_empty()) {
            if matches!(name, b"." | b"..") {
                return None;
            }
            lenient.push(name.to_vec());
        }
    }
    Some(lenient)
}

/// Splits `path` after its first `count` segments.
pub fn split_after_segments(path: &str, count: usize) -> (&str, &str) {
    let mut slashes = path.bytes().enumerate().filter(|&(_, byte)| byte == b'/');
    slashes.nth(count).map_or((path, "/"), |(index, _)| path.split_at(index))
}

/// Joins decoded `segments` into the text that exact paths and regular expressions are matched with.
pub fn join_segments(segments: impl Iterator<Item: AsRef<[u8]>>) -> Vec<u8> {
    let mut path = Vec::new();
    for segment in segments {
        path.push(b'/');
        path.extend_from_slice(segment.as_ref());
    }
    path
}

/// Percent-decodes a whole path.
pub fn decode_path(path: &str) -> Cow<'_, [u8]> {
    percent_decode_str(path).into()
}
