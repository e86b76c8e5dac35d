//! Host name normalization, shared by routing, keys, purges and the admin port.

use std::borrow::Cow;
use std::net::Ipv6Addr;

/// Splits an authority into its host and its port. The port keeps its colon, and may be empty.
pub fn split_port(authority: &str) -> (&str, &str) {
    let before_digits = authority.trim_end_matches(|digit: char| digit.is_ascii_digit());
    authority.split_at(before_digits.strip_suffix(':').unwrap_or(authority).len())
}

/// The host of `authority` in lower case, with no port and no trailing dot. An IPv6 literal takes
/// its canonical form (RFC 5952).
pub fn normalize_host(authority: &str) -> Cow<'_, str> {
    let (host, _) = split_port(authority);
    let host = host.trim_end_matches('.');
    if let Some(address) = parse_ipv6_literal(host) {
        format!("[{address}]").into()
    } else if host.bytes().any(|byte| byte.is_ascii_uppercase()) {
        host.to_ascii_lowercase().into()
    } else {
        host.into()
    }
}

/// The normalized host, followed by the port as it was written.
pub fn normalize_authority(authority: &str) -> Cow<'_, str> {
    let (host, port) = split_port(authority);
    match normalize_host(authority) {
        normalized if normalized == host => authority.into(),
        normalized => format!("{normalized}{port}").into(),
    }
}

/// Parses a host in square brackets, such as `[::1]`.
pub fn parse_ipv6_literal(host: &str) -> Option<Ipv6Addr> {
    host.strip_prefix('[')?.strip_suffix(']')?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equivalent_hosts_normalize_to_the_same_value() {
        for spelling in ["shop.test", "SHOP.test", "shop.test.", "Shop.Test.:8080", "shop.test:"] {
            assert_eq!(normalize_host(spelling), "shop.test");
        }
        assert_eq!(normalize_host("[2001:DB8:0::0:1]:80"), "[2001:db8::1]");
        assert_eq!(normalize_host("10.0.0.1"), "10.0.0.1");
        assert_eq!(normalize_authority("Shop.Test.:8080"), "shop.test:8080");
        assert_eq!(normalize_authority("[::1]"), "[::1]");
    }
}
