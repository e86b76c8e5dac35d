//! Classification of request headers by name.

use http::HeaderName;

use super::matches_pattern;

/// What a request header may say about its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeaderClass {
    /// Browsers, tracers, CDNs or load balancers add it to anonymous requests.
    Anonymous,
    /// The config or its name says that it identifies a user.
    Credential,
    /// It may identify a user.
    Unrecognized,
}

/// The built-in classification, with the exceptions of one config.
#[derive(Debug)]
pub struct HeaderClassifier {
    credentials: Vec<HeaderName>,
    ignored_patterns: Vec<String>,
}

impl HeaderClassifier {
    /// `credentials` take precedence over `ignored_patterns`, which are lower-case names with an
    /// optional trailing `*`.
    pub fn new(credentials: Vec<HeaderName>, ignored_patterns: Vec<String>) -> Self {
        Self { credentials, ignored_patterns }
    }

    /// Classifies the header `name`.
    pub fn classify(&self, name: &HeaderName) -> HeaderClass {
        let text = name.as_str();
        if self.credentials.contains(name) {
            HeaderClass::Credential
        } else if is_anonymous_header(text) || self.is_ignored(text) {
            HeaderClass::Anonymous
        } else if CREDENTIAL_WORDS.iter().any(|word| text.contains(word)) {
            HeaderClass::Credential
        } else {
            HeaderClass::Unrecognized
        }
    }

    fn is_ignored(&self, name: &str) -> bool {
        self.ignored_patterns.iter().any(|pattern| matches_pattern(name.as_bytes(), pattern))
    }
}

#[rustfmt::skip]
const CREDENTIAL_WORDS: &[&str] = &[
    "auth", "token", "key", "jwt", "session", "user", "secret", "passw", "credential",
    "assertion", "cert", "oidc", "principal", "identity", "login", "email", "account",
];

/// Families of headers in which no member is a credential. `cloudfront-viewer-` and `x-amzn-`
/// are not among them: they include client certificates and OIDC claims.
#[rustfmt::skip]
const ANONYMOUS_PREFIXES: &[&str] = &[
    "sec-ch-", "sec-fetch-", "x-b3-", "x-datadog-", "x-instana-", "x-newrelic-", "ot-tracer-",
    "x-stainless-", "cf-ip", "cf-region", "cloudfront-is-", "cloudfront-viewer-country",
    "x-vercel-ip-", "fly-forwarded-",
];

#[rustfmt::skip]
fn is_anonymous_header(name: &str) -> bool {
    matches!(
        name,
        // HTTP itself, browsers and crawlers.
        "accept" | "accept-charset" | "accept-encoding" | "accept-language" | "alt-used"
        | "available-dictionary" | "cache-control" | "connection" | "content-digest"
        | "content-encoding" | "content-language" | "content-length" | "content-type" | "date"
        | "device-memory" | "dnt" | "downlink" | "dpr" | "early-data" | "ect" | "expect" | "from"
        | "host" | "idempotency-key" | "if-match" | "if-modified-since" | "if-none-match"
        | "if-range" | "if-unmodified-since" | "max-forwards" | "origin" | "pragma" | "priority"
        | "purpose" | "range" | "referer" | "rtt" | "save-data" | "sec-gpc" | "sec-purpose"
        | "sec-speculation-tags" | "service-worker" | "te" | "trailer"
        | "upgrade-insecure-requests" | "user-agent" | "via" | "viewport-width" | "width"
        | "x-moz" | "x-purpose" | "x-requested-with"
        // Tracing, deadlines and retry counters.
        | "b3" | "baggage" | "correlation-context" | "elastic-apm-traceparent"
        | "grpc-accept-encoding" | "grpc-encoding" | "grpc-timeout" | "grpc-trace-bin"
        | "newrelic" | "request-context" | "request-id" | "sentry-trace" | "sw8" | "traceparent"
        | "tracestate" | "uber-trace-id" | "x-amzn-trace-id" | "x-cloud-trace-context"
        | "x-correlation-id" | "x-dynatrace" | "x-ot-span-context" | "x-queue-start"
        | "x-request-id" | "x-request-start" | "x-request-timeout-ms" | "x-retry-count"
        | "x-trace-id" | "amz-sdk-invocation-id" | "amz-sdk-request"
        | "grpc-previous-rpc-attempts"
        // CDNs.
        | "akamai-origin-hop" | "cdn-loop" | "cf-connecting-ip" | "cf-connecting-ipv6"
        | "cf-ew-via" | "cf-metro-code" | "cf-postal-code" | "cf-pseudo-ipv4" | "cf-ray"
        | "cf-timezone" | "cf-visitor" | "cf-worker" | "cloudfront-forwarded-proto"
        | "cloudfront-viewer-address" | "cloudfront-viewer-asn" | "cloudfront-viewer-city"
        | "cloudfront-viewer-http-version" | "cloudfront-viewer-latitude"
        | "cloudfront-viewer-longitude" | "cloudfront-viewer-metro-code"
        | "cloudfront-viewer-postal-code" | "cloudfront-viewer-time-zone"
        | "cloudfront-viewer-tls" | "fastly-client" | "fastly-client-ip" | "fastly-ff"
        | "fastly-orig-accept-encoding" | "fastly-ssl" | "surrogate-capability" | "true-client-ip"
        | "x-akamai-config-log-detail" | "x-akamai-edgescape" | "x-amz-cf-id" | "x-azure-clientip"
        | "x-azure-fdid" | "x-azure-ja4-fingerprint" | "x-azure-ref" | "x-azure-requestchain"
        | "x-azure-requestchainv2" | "x-azure-socketip" | "x-timer" | "x-varnish"
        | "x-vercel-forwarded-for" | "x-vercel-id"
        // Load balancers and service meshes.
        | "connect-time" | "fly-client-ip" | "fly-region" | "fly-request-id" | "forwarded"
        | "total-route-time" | "x-amzn-tls-cipher-suite" | "x-amzn-tls-version"
        | "x-appgw-trace-id" | "x-arr-log-id" | "x-client-ip" | "x-cluster-client-ip"
        | "x-envoy-attempt-count" | "x-envoy-decorator-operation"
        | "x-envoy-expected-rq-timeout-ms" | "x-envoy-external-address" | "x-envoy-internal"
        | "x-forwarded-for" | "x-forwarded-host" | "x-forwarded-port" | "x-forwarded-prefix"
        | "x-forwarded-proto" | "x-forwarded-protocol" | "x-forwarded-scheme"
        | "x-forwarded-server" | "x-forwarded-ssl" | "x-original-forwarded-for" | "x-real-ip"
        | "x-scheme"
        // Seawall.
        | "seawall-drill" | "seawall-ticket" | "x-seawall-wrote"
    ) || ANONYMOUS_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classify(classifier: &HeaderClassifier, name: &'static str) -> HeaderClass {
        classifier.classify(&HeaderName::from_static(name))
    }

    #[test]
    fn only_listed_headers_are_anonymous() {
        let classifier = HeaderClassifier::new(Vec::new(), Vec::new());
        for name in ["user-agent", "sec-fetch-user", "cf-ipcountry", "x-amzn-trace-id"] {
            assert_eq!(classify(&classifier, name), HeaderClass::Anonymous, "{name}");
        }
        for name in ["x-goog-api-key", "x-amzn-oidc-data", "cloudfront-viewer-cert-pem", "x_user"] {
            assert_eq!(classify(&classifier, name), HeaderClass::Credential, "{name}");
        }
        assert_eq!(classify(&classifier, "x-tenant"), HeaderClass::Unrecognized);
    }

    #[test]
    fn a_configured_credential_is_never_ignored() {
        let credentials = vec![HeaderName::from_static("x-edge-caller")];
        let classifier = HeaderClassifier::new(credentials, vec!["x-edge-*".into()]);
        assert_eq!(classify(&classifier, "x-edge-token"), HeaderClass::Anonymous);
        assert_eq!(classify(&classifier, "x-edge-caller"), HeaderClass::Credential);
    }
}
