//! Which parts of a request can identify a user.
//!
//! No list of credentials is complete, so the lists here name what is known to be anonymous.
//! The cache and idempotency keys treat everything else as a possible credential.

mod cookies;
mod headers;

pub use cookies::is_anonymous_cookie;
pub use headers::{HeaderClass, HeaderClassifier};

/// Whether `name` equals `pattern`, in which the last `*` matches any text.
pub fn matches_pattern(name: &[u8], pattern: &str) -> bool {
    match pattern.rsplit_once('*') {
        Some((prefix, suffix)) => name
            .strip_prefix(prefix.as_bytes())
            .is_some_and(|rest| rest.ends_with(suffix.as_bytes())),
        None => name == pattern.as_bytes(),
    }
}
