//! Fuzzes the parsers of single values: in headers, paths, lists, URLs and Prometheus text.

#![no_main]

use http::{HeaderMap, HeaderValue, Method, header};
use seawall_config::{host, path, template};
use seawall_policy::request_class::{RequestTarget, TemplateLearner};
use seawall_policy::{Time, content_coding, http_semantics};
use seawall_text::{Selector, list};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    seawall_gateway::fuzzing::parse_value(bytes);
    let Ok(text) = str::from_utf8(bytes) else { return };
    parse_header(text);
    parse_path(text);
    parse_setting(text);
});

fn parse_header(text: &str) {
    let Ok(value) = HeaderValue::from_str(text) else { return };
    http_semantics::parse_timeout(&value, true);
    http_semantics::parse_timeout(&value, false);
    content_coding::is_compressible(value.as_bytes());
    let headers = HeaderMap::from_iter([(header::ACCEPT_ENCODING, value)]);
    content_coding::list_accepted(&headers).for_each(drop);
    host::normalize_authority(text);
    host::parse_ipv6_literal(&host::normalize_host(text));
}

/// Asserts that a path's learned class has a name.
fn parse_path(text: &str) {
    let text = &format!("/{text}");
    path::is_unambiguous(text);
    path::decode_segments_leniently(text);
    path::decode_path(text);
    path::split_after_segments(text, text.len() % 4);
    let target = RequestTarget { method: &Method::GET, path: text, is_grpc: false };
    let mut learner = TemplateLearner::new("route");
    learner.observe(Time::from_nanos(1 << 60), target, 0);
    assert!(learner.format_class(learner.build_table().classify(target)).is_some());
}

fn parse_setting(text: &str) {
    template::parse_template(text, true);
    _ = list::check_single_column(text);
    _ = seawall_text::parse_duration(text);
    _ = seawall_lab::units::parse_rate(text);
    _ = text.parse::<seawall_lab::Url>();
    _ = text.parse::<seawall_store::redis::Url>();
    if let Some((selector, exposition)) = text.split_once('\n')
        && let Ok(selector) = selector.parse::<Selector>()
    {
        selector.is_counter(exposition);
        selector.select_samples(exposition).for_each(drop);
    }
}
