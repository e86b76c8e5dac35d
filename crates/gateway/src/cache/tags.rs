//! The response headers that list purge tags.

use http::HeaderName;

/// Cloudflare's name and Fastly's.
pub(crate) const TAG_HEADERS: [HeaderName; 2] =
    [HeaderName::from_static("cache-tag"), HeaderName::from_static("surrogate-key")];
