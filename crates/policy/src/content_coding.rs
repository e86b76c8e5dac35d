//! Negotiates the compression of a response (RFC 9110, 12.5.3).

use http::{HeaderMap, header};

/// A compression format. The variants are in order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ContentCoding {
    /// Zstandard.
    Zstd,
    /// Brotli.
    Brotli,
    /// gzip.
    Gzip,
}

impl ContentCoding {
    const ALL: [Self; 3] = [Self::Zstd, Self::Brotli, Self::Gzip];

    /// The name in `Content-Encoding`.
    pub fn label(self) -> &'static str {
        ["zstd", "br", "gzip"][self as usize]
    }

    /// The extension of a precompressed file.
    pub fn get_file_extension(self) -> &'static str {
        ["zst", "br", "gz"][self as usize]
    }
}

/// The codings that a request accepts at least as much as no coding, the best first.
pub fn list_accepted(request: &HeaderMap) -> impl Iterator<Item = ContentCoding> + use<> {
    let mut weights = [None; 3];
    let mut any_weight = None;
    let mut identity_weight = 0.0;
    let values = request.get_all(header::ACCEPT_ENCODING).into_iter();
    for item in values.filter_map(|value| value.to_str().ok()).flat_map(|text| text.split(',')) {
        let (name, parameter) = item.split_once(';').unwrap_or((item, ""));
        let weight = parameter
            .split_once('=')
            .map_or(1.0, |(_, number)| number.trim().parse().unwrap_or(0.0_f32));
        let has_name = |label: &str| name.trim().eq_ignore_ascii_case(label);
        match ContentCoding::ALL.into_iter().find(|coding| has_name(coding.label())) {
            Some(coding) => weights[coding as usize] = Some(weight),
            None if has_name("*") => any_weight = Some(weight),
            None if has_name("identity") => identity_weight = weight,
            None => {}
        }
    }
    let get_weight =
        move |coding: ContentCoding| weights[coding as usize].or(any_weight).unwrap_or(0.0);
    let mut codings = ContentCoding::ALL;
    codings.sort_by(|left, right| get_weight(*right).total_cmp(&get_weight(*left)));
    codings
        .into_iter()
        .filter(move |&coding| get_weight(coding) > 0.0 && get_weight(coding) >= identity_weight)
}

/// Whether bodies with this `Content-Type` are text, or otherwise shrink.
pub fn is_compressible(content_type: &[u8]) -> bool {
    const SUFFIXES: [&str; 10] =
        ["json", "jsonl", "xml", "javascript", "yaml", "/wasm", "/ttf", "/otf", "icon", "/bmp"];
    let media_type =
        content_type.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii();
    let has_suffix = |suffix: &&str| {
        let start = media_type.len().saturating_sub(suffix.len());
        media_type[start..].eq_ignore_ascii_case(suffix.as_bytes())
    };
    let has_prefix = |prefix: &[u8]| {
        media_type.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    };
    (has_prefix(b"text/") || SUFFIXES.iter().any(has_suffix)) && !has_prefix(b"application/grpc")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codings_are_ordered_by_weight_and_then_by_preference() {
        for (value, expected) in [
            ("gzip, deflate, br, zstd", "zstd br gzip"),
            ("GZIP;q=1.0, br ; q=0.5", "gzip br"),
            ("*;q=0.1, zstd;q=0, gzip", "gzip br"),
            ("identity, gzip;q=0.5", ""),
            ("gzip;q=NaN, br;q=x, deflate", ""),
            ("", ""),
        ] {
            let request = HeaderMap::from_iter([(header::ACCEPT_ENCODING, value.parse().unwrap())]);
            let labels: Vec<_> = list_accepted(&request).map(ContentCoding::label).collect();
            assert_eq!(labels.join(" "), expected, "{value}");
        }
    }

    #[test]
    fn compressed_formats_are_not_compressible() {
        let media_types =
            ["Text/HTML; charset=x", "image/svg+xml", "image/png", "application/grpc+json", ""];
        assert_eq!(
            media_types.map(|text| is_compressible(text.as_bytes())),
            [true, true, false, false, false]
        );
    }
}
