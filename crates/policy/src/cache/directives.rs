//! Parses the cache directives of a response.

use std::time::Duration;

use http::{HeaderMap, HeaderName, header};
use sfv::{BareItem, Dictionary, ListEntry, Parser};

use super::{iter_list_items, parse_digits};

const CDN_CACHE_CONTROL: HeaderName = HeaderName::from_static("cdn-cache-control");

/// The maximum delta-seconds value (RFC 9111, 1.2.2).
const MAX_SECONDS: u64 = 1 << 31;

#[derive(Default)]
pub(super) struct Directives {
    /// The directives come from `CDN-Cache-Control`, which overrides `Cache-Control` and `Expires`.
    pub(super) is_targeted: bool,
    pub(super) no_store: bool,
    pub(super) no_cache: bool,
    pub(super) private: bool,
    pub(super) public: bool,
    pub(super) must_revalidate: bool,
    pub(super) proxy_revalidate: bool,
    pub(super) must_understand: bool,
    pub(super) max_age: Option<Duration>,
    pub(super) s_maxage: Option<Duration>,
    pub(super) stale_while_revalidate: Option<Duration>,
    pub(super) stale_if_error: Option<Duration>,
}

impl Directives {
    pub(super) fn from_headers(headers: &HeaderMap) -> Self {
        Self::parse_targeted(headers).unwrap_or_else(|| {
            let mut directives = Self::default();
            for item in iter_list_items(headers, &header::CACHE_CONTROL) {
                let mut parts = item.splitn(2, |&byte| byte == b'=');
                let name = parts.next().unwrap_or_default();
                let value = parts.next().unwrap_or_default();
                let unquoted = value.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
                directives.add_directive(
                    &name.trim_ascii().to_ascii_lowercase(),
                    parse_digits(unquoted.unwrap_or(value)),
                );
            }
            directives
        })
    }

    /// A header that is empty or not a dictionary is ignored (RFC 9213, 2.1).
    fn parse_targeted(headers: &HeaderMap) -> Option<Self> {
        let lines: Vec<_> =
            headers.get_all(CDN_CACHE_CONTROL).iter().map(|line| line.as_bytes()).collect();
        let value = lines.join(&b", "[..]);
        let dictionary =
            Parser::new(&value).parse::<Dictionary>().ok().filter(|parsed| !parsed.is_empty())?;
        let mut directives = Self { is_targeted: true, ..Self::default() };
        for (name, entry) in &dictionary {
            match entry {
                ListEntry::Item(item) if item.bare_item == BareItem::Boolean(false) => {}
                ListEntry::Item(item) => {
                    let seconds = item
                        .bare_item
                        .as_integer()
                        .and_then(|integer| i64::from(integer).try_into().ok());
                    directives.add_directive(name.as_str().as_bytes(), seconds);
                }
                ListEntry::InnerList(_) => directives.add_directive(name.as_str().as_bytes(), None),
            }
        }
        Some(directives)
    }

    /// Resolves ambiguity conservatively: a non-numeric duration is zero, the shorter of two
    /// durations applies, and `private` or `no-cache` with header names applies to the whole
    /// response.
    fn add_directive(&mut self, name: &[u8], seconds: Option<u64>) {
        let duration = Duration::from_secs(seconds.unwrap_or(0).min(MAX_SECONDS));
        let set_minimum = |field: &mut Option<Duration>| {
            *field = Some(field.map_or(duration, |previous| previous.min(duration)));
        };
        match name {
            b"no-store" => self.no_store = true,
            b"no-cache" => self.no_cache = true,
            b"private" => self.private = true,
            b"public" => self.public = true,
            b"must-revalidate" => self.must_revalidate = true,
            b"proxy-revalidate" => self.proxy_revalidate = true,
            b"must-understand" => self.must_understand = true,
            b"max-age" => set_minimum(&mut self.max_age),
            b"s-maxage" => set_minimum(&mut self.s_maxage),
            b"stale-while-revalidate" => set_minimum(&mut self.stale_while_revalidate),
            b"stale-if-error" => set_minimum(&mut self.stale_if_error),
            _ => {}
        }
    }
}
