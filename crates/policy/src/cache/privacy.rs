//! The credential rule: the identity that a request carries outside its cache key.

use http::{HeaderMap, HeaderName, header};

use super::{Credentials, is_declared_cacheable, parse_vary, write_variant_key};
use crate::Time;
use crate::identity::{HeaderClass, HeaderClassifier};

/// A request and the cache key configuration of its route.
///
/// It is a trait so that each property is computed only for the requests that need it.
pub trait KeyedRequest {
    /// Returns the request headers.
    fn get_headers(&self) -> &HeaderMap;

    /// Returns the path and query.
    fn get_target(&self) -> &str;

    /// Returns the host and port as the client sent them, or an empty string.
    fn get_authority(&self) -> &str;

    /// Iterates over the names of the request's cookies.
    fn iter_cookie_names(&self) -> impl Iterator<Item = &[u8]>;

    /// Returns the state of the cookie that is configured to identify the caller.
    fn get_caller_cookie(&self) -> CallerCookie;

    /// Whether the header `name` is part of the cache key.
    fn is_header_keyed(&self, name: &HeaderName) -> bool;

    /// Whether the cookie `name` is part of the cache key.
    fn is_cookie_keyed(&self, name: &[u8]) -> bool;

    /// Whether the route removes or overwrites the header `name`, so the origin never receives its
    /// value.
    fn is_header_replaced(&self, name: &HeaderName) -> bool;
}

/// The state of the cookie that identifies the caller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CallerCookie {
    /// No such cookie is configured, or the request lacks it.
    #[default]
    Absent,
    /// The request has it, and it is part of the cache key.
    Keyed,
    /// The request has it, and it is not part of the cache key.
    Unkeyed,
}

/// The headers of one request that may identify its user, except those in its cache key.
#[derive(Clone, Debug)]
pub struct UnkeyedIdentity {
    /// The strongest of the recognized credentials.
    pub credentials: Credentials,
    unrecognized_headers: Vec<HeaderName>,
}

impl UnkeyedIdentity {
    /// Classifies every header of `request` that is not part of its cache key.
    pub fn from_request(request: &impl KeyedRequest, classifier: &HeaderClassifier) -> Self {
        let mut identity =
            Self { credentials: Credentials::None, unrecognized_headers: Vec::new() };
        for name in request.get_headers().keys() {
            let class = classifier.classify(name);
            if class == HeaderClass::Anonymous || request.is_header_keyed(name) {
                continue;
            }
            let strength = match *name {
                header::AUTHORIZATION => Credentials::Authorization,
                header::COOKIE => classify_cookies(request),
                _ if request.is_header_replaced(name) => continue,
                _ if class == HeaderClass::Credential => Credentials::Caller,
                _ if repeats_request_url(request, name) => continue,
                _ => {
                    identity.unrecognized_headers.push(name.clone());
                    continue;
                }
            };
            identity.credentials = identity.credentials.max(strength);
        }
        identity
    }

    /// Whether the request has a header that is neither anonymous nor a recognized credential.
    #[inline]
    pub fn has_unrecognized_headers(&self) -> bool {
        !self.unrecognized_headers.is_empty()
    }

    /// Returns an unrecognized header that prevents sharing the response with `response_headers`.
    ///
    /// There is none if the origin declared the response cacheable. A header that `Vary` lists is
    /// part of the key. `get_wall_time` is called only if there is an unrecognized header.
    pub fn find_private_header(
        &self,
        response_headers: &HeaderMap,
        get_wall_time: impl FnOnce() -> Time,
    ) -> Option<&HeaderName> {
        if !self.has_unrecognized_headers()
            || is_declared_cacheable(response_headers, get_wall_time())
        {
            return None;
        }
        let vary = parse_vary(response_headers).unwrap_or_default();
        self.unrecognized_headers.iter().find(|name| !vary.contains(name))
    }
}

/// Appends every credential in `headers` to `key`, independently of the order of the headers.
pub fn write_credentials_key(
    classifier: &HeaderClassifier,
    headers: &HeaderMap,
    key: &mut Vec<u8>,
) {
    let is_credential = |name: &&HeaderName| classifier.classify(name) == HeaderClass::Credential;
    let mut names: Vec<_> = headers.keys().filter(is_credential).cloned().collect();
    names.sort_by(|left, right| left.as_str().cmp(right.as_str()));
    write_variant_key(&names, headers, key);
}

/// Keying by one cookie says nothing about the others, unless that cookie is the caller key.
fn classify_cookies(request: &impl KeyedRequest) -> Credentials {
    let is_keyed = |name| request.is_cookie_keyed(name);
    match request.get_caller_cookie() {
        CallerCookie::Keyed => Credentials::None,
        CallerCookie::Unkeyed => Credentials::Caller,
        CallerCookie::Absent if request.iter_cookie_names().all(is_keyed) => Credentials::None,
        CallerCookie::Absent => Credentials::Cookie,
    }
}

/// Azure Application Gateway adds these two headers to every request. With any other value, some
/// frameworks serve a different resource than the cache key names.
fn repeats_request_url(request: &impl KeyedRequest, name: &HeaderName) -> bool {
    let expected = match name.as_str() {
        "x-original-url" => request.get_target(),
        "x-original-host" => request.get_authority(),
        _ => return false,
    };
    request.get_headers().get_all(name).iter().all(|value| value == expected)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A request for `shop.test/cart`. Its `Cookie` header lists names only.
    #[derive(Default)]
    struct TestRequest {
        headers: HeaderMap,
        caller_cookie: CallerCookie,
        keyed_names: &'static [&'static str],
        replaced_names: &'static [&'static str],
    }

    impl KeyedRequest for TestRequest {
        fn get_headers(&self) -> &HeaderMap {
            &self.headers
        }

        fn get_target(&self) -> &str {
            "/cart"
        }

        fn get_authority(&self) -> &str {
            "shop.test"
        }

        fn iter_cookie_names(&self) -> impl Iterator<Item = &[u8]> {
            self.headers[header::COOKIE].as_bytes().split(|&byte| byte == b';')
        }

        fn get_caller_cookie(&self) -> CallerCookie {
            self.caller_cookie
        }

        fn is_header_keyed(&self, name: &HeaderName) -> bool {
            self.keyed_names.contains(&name.as_str())
        }

        fn is_cookie_keyed(&self, name: &[u8]) -> bool {
            self.keyed_names.iter().any(|keyed_name| keyed_name.as_bytes() == name)
        }

        fn is_header_replaced(&self, name: &HeaderName) -> bool {
            self.replaced_names.contains(&name.as_str())
        }
    }

    fn parse_headers(text: &str) -> HeaderMap {
        let mut headers = HeaderMap::new();
        for line in text.lines() {
            let (name, value) = line.split_once(": ").unwrap();
            headers.append(name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
        }
        headers
    }

    fn build_classifier() -> HeaderClassifier {
        HeaderClassifier::new(Vec::new(), Vec::new())
    }

    fn classify_request(headers: &str, template: TestRequest) -> UnkeyedIdentity {
        let request = TestRequest { headers: parse_headers(headers), ..template };
        UnkeyedIdentity::from_request(&request, &build_classifier())
    }

    #[test]
    fn strongest_credential_applies() {
        for (headers, expected) in [
            ("user-agent: curl", Credentials::None),
            ("cookie: session", Credentials::Cookie),
            ("x-api-key: 1\ncookie: session", Credentials::Caller),
            ("authorization: 1\nx-api-key: 1", Credentials::Authorization),
        ] {
            let identity = classify_request(headers, TestRequest::default());
            assert_eq!(identity.credentials, expected, "{headers}");
            assert!(!identity.has_unrecognized_headers(), "{headers}");
        }
    }

    #[test]
    fn keyed_headers_are_excluded() {
        let keyed_names = &["authorization", "x-tenant"];
        let template = TestRequest { keyed_names, ..TestRequest::default() };
        let identity = classify_request("authorization: 1\nx-tenant: 1", template);
        assert_eq!(identity.credentials, Credentials::None);
        assert!(!identity.has_unrecognized_headers());
    }

    #[test]
    fn replaced_headers_are_excluded_except_authorization_and_cookie() {
        for (headers, expected) in [
            ("x-api-key: 1\nx-tenant: 1", Credentials::None),
            ("cookie: session", Credentials::Cookie),
            ("authorization: 1", Credentials::Authorization),
        ] {
            let replaced_names = &["x-api-key", "x-tenant", "cookie", "authorization"];
            let template = TestRequest { replaced_names, ..TestRequest::default() };
            let identity = classify_request(headers, template);
            assert_eq!(identity.credentials, expected, "{headers}");
            assert!(!identity.has_unrecognized_headers(), "{headers}");
        }
    }

    #[test]
    fn keyed_cookie_covers_other_cookies_only_if_it_identifies_the_caller() {
        for (headers, caller_cookie, expected) in [
            ("cookie: region", CallerCookie::Absent, Credentials::None),
            ("cookie: region;session", CallerCookie::Absent, Credentials::Cookie),
            ("cookie: region;session", CallerCookie::Keyed, Credentials::None),
            ("cookie: region;session", CallerCookie::Unkeyed, Credentials::Caller),
        ] {
            let template =
                TestRequest { caller_cookie, keyed_names: &["region"], ..TestRequest::default() };
            let identity = classify_request(headers, template);
            assert_eq!(identity.credentials, expected, "{headers}, {caller_cookie:?}");
        }
    }

    #[test]
    fn original_url_headers_are_ignored_only_if_every_value_repeats_the_url() {
        for (headers, expected) in [
            ("x-original-url: /cart\nx-original-host: shop.test", false),
            ("x-original-url: /cart\nx-original-url: /admin", true),
            ("x-original-host: other.test", true),
        ] {
            let identity = classify_request(headers, TestRequest::default());
            assert_eq!(identity.has_unrecognized_headers(), expected, "{headers}");
        }
    }

    #[test]
    fn unrecognized_header_prevents_sharing_unless_the_origin_allows_it() {
        let identity = classify_request("x-tenant: 1", TestRequest::default());
        for (response_headers, expected) in [
            ("", Some("x-tenant")),
            ("vary: accept", Some("x-tenant")),
            ("vary: x-tenant", None),
            ("cache-control: public, max-age=60", None),
        ] {
            let name =
                identity.find_private_header(&parse_headers(response_headers), Time::default);
            assert_eq!(name.map(HeaderName::as_str), expected, "{response_headers}");
        }
    }

    #[test]
    fn anonymous_request_does_not_read_the_clock() {
        let identity = classify_request("user-agent: curl", TestRequest::default());
        assert_eq!(identity.find_private_header(&HeaderMap::new(), || unreachable!()), None);
    }

    #[test]
    fn credentials_key_depends_only_on_the_credential_values() {
        let build_key = |headers| {
            let mut key = Vec::new();
            write_credentials_key(&build_classifier(), &parse_headers(headers), &mut key);
            key
        };
        let key = build_key("authorization: 1\nx-api-key: 2");
        assert_eq!(key, build_key("x-api-key: 2\nuser-agent: curl\nauthorization: 1"));
        assert_ne!(key, build_key("authorization: 1\nx-api-key: 3"));
    }
}
