//! Expands the variables and captures of a template.

use std::net::IpAddr;

use http::HeaderValue;
use http::request::Parts;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use regex::bytes::Captures;

use super::{request_head, request_key};
use crate::config::template::TemplatePart;

/// A capture is decoded text, so these are encoded again.
const PATH_SET: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'#')
    .add(b'%')
    .add(b'<')
    .add(b'>')
    .add(b'?')
    .add(b'`')
    .add(b'\\');
const QUERY_SET: &AsciiSet = &PATH_SET.add(b'&').add(b'+').add(b';').add(b'=');

/// The inputs of a template's variables.
#[derive(Clone, Copy)]
pub(crate) struct RequestValues<'a> {
    pub head: &'a Parts,
    pub client_address: IpAddr,
    /// Whether the connection has TLS. A trusted proxy's `X-Forwarded-Proto` overrides it.
    pub is_tls: bool,
    pub request_id: &'a [u8],
}

impl<'a> RequestValues<'a> {
    /// For a request that has no connection.
    pub(crate) fn from_head(head: &'a Parts) -> Self {
        let is_tls = head.uri.scheme_str() == Some("https");
        Self { head, client_address: std::net::Ipv4Addr::LOCALHOST.into(), is_tls, request_id: b"" }
    }

    /// The scheme that the client used.
    pub(crate) fn get_scheme(&self) -> &'static str {
        let forwarded = self.get_first_item("x-forwarded-proto");
        let is_https =
            forwarded.map_or(self.is_tls, |scheme| scheme.eq_ignore_ascii_case(b"https"));
        if is_https { "https" } else { "http" }
    }

    /// The host and port that the client asked for.
    pub(crate) fn get_authority(&self) -> &'a str {
        let forwarded = self.get_first_item("x-forwarded-host");
        let forwarded = forwarded.and_then(|authority| str::from_utf8(authority).ok());
        forwarded.or_else(|| request_head::get_authority(self.head)).unwrap_or_default()
    }

    fn get_first_item(&self, name: &'static str) -> Option<&'a [u8]> {
        seawall_wire::headers::split_list(self.head.headers.get(name)?.as_bytes()).next()
    }

    /// Expands `parts`. `target` is the value of `{path}`.
    pub(crate) fn expand_template(
        &self,
        parts: &[TemplatePart],
        target: &str,
        captures: Option<&Captures<'_>>,
    ) -> Vec<u8> {
        let mut output = Vec::with_capacity(128);
        for part in parts {
            match part {
                TemplatePart::Text(text) => output.extend(text.bytes()),
                TemplatePart::Scheme => output.extend(self.get_scheme().bytes()),
                TemplatePart::Method => output.extend(self.head.method.as_str().bytes()),
                TemplatePart::RequestId => output.extend(self.request_id),
                // Prevents an open redirect: browsers read `//name` and `/\name` as another host.
                TemplatePart::Path => {
                    output.push(b'/');
                    output.extend(target.trim_start_matches(['/', '\\']).bytes());
                }
                TemplatePart::Capture(index) => {
                    let group = captures.and_then(|captures| captures.get(*index));
                    let set = if output.contains(&b'?') { QUERY_SET } else { PATH_SET };
                    let group = group.map_or(&[][..], |group| group.as_bytes());
                    output.extend(percent_encode(group, set).flat_map(str::bytes));
                }
                TemplatePart::Key(key) => {
                    let value = request_key::extract_value(key, self.head, self.client_address);
                    for &byte in value.as_deref().unwrap_or_default() {
                        match byte.is_ascii_control() {
                            true => {
                                output.extend(percent_encoding::percent_encode_byte(byte).bytes())
                            }
                            false => output.push(byte),
                        }
                    }
                }
            }
        }
        output
    }

    /// Expands a header value. Returns `None` if the result is empty.
    pub(crate) fn expand_header_value(&self, parts: &[TemplatePart]) -> Option<HeaderValue> {
        let value = self.expand_template(parts, request_head::get_target(self.head), None);
        HeaderValue::from_bytes(value.trim_ascii()).ok().filter(|value| !value.is_empty())
    }
}
