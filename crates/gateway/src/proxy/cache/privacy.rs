//! Applies the credential rule of `UnkeyedIdentity` to a request and its route.

use http::{HeaderMap, HeaderName};
use seawall_policy::cache::{CallerCookie, KeyedRequest};

use crate::config::RequestKey;
use crate::proxy::RequestContext;
use crate::runtime_config::HeaderRules;
use crate::util::request_key;

/// A request, with the settings that determine which identity it carries outside its cache key.
pub(super) struct RoutedRequest<'a, I> {
    pub(super) context: &'a RequestContext,
    /// The parts of the cache key.
    pub(super) key_parts: I,
    /// The config's `caller`.
    pub(super) caller_key: Option<&'a RequestKey>,
    /// The route's `request_headers`.
    pub(super) header_rules: &'a HeaderRules,
}

impl<'a, I: Iterator<Item = &'a RequestKey> + Clone> KeyedRequest for RoutedRequest<'_, I> {
    fn get_headers(&self) -> &HeaderMap {
        &self.context.head.headers
    }

    fn get_target(&self) -> &str {
        crate::util::request_head::get_target(&self.context.head)
    }

    fn get_authority(&self) -> &str {
        crate::util::request_head::get_authority(&self.context.head).unwrap_or_default()
    }

    fn iter_cookie_names(&self) -> impl Iterator<Item = &[u8]> {
        request_key::parse_cookies(&self.context.head).map(|(name, _)| name)
    }

    fn get_caller_cookie(&self) -> CallerCookie {
        let context = self.context;
        let caller_cookie = self.caller_key.filter(|caller| {
            matches!(caller, RequestKey::Cookie(_))
                && request_key::extract_value(caller, &context.head, context.info.client_address)
                    .is_some()
        });
        match caller_cookie {
            Some(caller) if self.key_parts.clone().any(|part| part == caller) => {
                CallerCookie::Keyed
            }
            Some(_) => CallerCookie::Unkeyed,
            None => CallerCookie::Absent,
        }
    }

    fn is_header_keyed(&self, name: &HeaderName) -> bool {
        self.key_parts
            .clone()
            .any(|part| matches!(part, RequestKey::Header(keyed) if keyed == name))
    }

    fn is_cookie_keyed(&self, name: &[u8]) -> bool {
        self.key_parts
            .clone()
            .any(|part| matches!(part, RequestKey::Cookie(keyed) if keyed.as_bytes() == name))
    }

    fn is_header_replaced(&self, name: &HeaderName) -> bool {
        self.header_rules.iter_replaced_names().any(|rule_name| rule_name == name)
    }
}
