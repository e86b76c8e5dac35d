//! Content negotiation: the `Vary` header and secondary cache keys.

use http::{HeaderMap, HeaderName, header};

use super::{iter_list_items, split_list_items};

/// More headers than any real response varies by.
const MAX_VARY_NAMES: usize = 32;

/// The header names in `Vary`, sorted and deduplicated. `None` if no other request can match.
pub fn parse_vary(response: &HeaderMap) -> Option<Vec<HeaderName>> {
    let parse_name = |item: &[u8]| HeaderName::from_bytes(item).ok().filter(|name| name != "*");
    let mut names: Vec<_> =
        iter_list_items(response, &header::VARY).map(parse_name).collect::<Option<_>>()?;
    names.sort_by(|left, right| left.as_str().cmp(right.as_str()));
    names.dedup();
    (names.len() <= MAX_VARY_NAMES).then_some(names)
}

/// Appends a secondary cache key to `output`. It is equal for two requests exactly when their
/// headers in `names` match.
pub fn write_variant_key(names: &[HeaderName], request: &HeaderMap, output: &mut Vec<u8>) {
    for name in names {
        // No name or value contains a line break, so it is an unambiguous separator.
        output.extend(name.as_str().bytes().chain([b'\n', request.contains_key(name).into()]));
        match *name {
            // Both are case-insensitive. Servers take the first of equally weighted languages,
            // whereas any listed encoding is acceptable.
            header::ACCEPT_ENCODING | header::ACCEPT_LANGUAGE => {
                let mut choices: Vec<_> =
                    iter_list_items(request, name).map(<[u8]>::to_ascii_lowercase).collect();
                if name == header::ACCEPT_ENCODING {
                    choices.sort();
                }
                output.extend(choices.join(&b','));
            }
            // These are not lists: a comma or a space in them is data.
            header::COOKIE | header::AUTHORIZATION => {
                for line in request.get_all(name) {
                    output.extend(line.as_bytes().iter().chain(b"\r"));
                }
            }
            // An unknown header may not be a list either, so `alice,` must differ from `alice`.
            _ => {
                for item in split_list_items(request, name) {
                    output.extend(item.iter().chain(b","));
                }
            }
        }
        output.push(b'\n');
    }
}

/// The first language with the highest weight in `Accept-Language`, in lower case.
pub fn get_preferred_language(request: &HeaderMap) -> Option<String> {
    let mut preferred = None;
    let mut highest_weight = 0.0;
    for item in iter_list_items(request, &header::ACCEPT_LANGUAGE) {
        let item = str::from_utf8(item).ok()?.to_ascii_lowercase();
        let (language, weight) = item.split_once(';').unwrap_or((&item, "q=1"));
        let weight: f32 = weight.trim().strip_prefix("q=")?.parse().ok()?;
        if weight > highest_weight {
            preferred = Some(language.trim().to_owned());
            highest_weight = weight;
        }
    }
    preferred
}

/// The response's language in lower case, if it has exactly one and the request listed it. The
/// origin would select that response for any request that prefers this language.
pub fn get_content_language(request: &HeaderMap, response: &HeaderMap) -> Option<String> {
    let mut languages = iter_list_items(response, &header::CONTENT_LANGUAGE);
    let language = languages.next().filter(|_| languages.next().is_none())?;
    let mut requested = iter_list_items(request, &header::ACCEPT_LANGUAGE)
        .filter_map(|item| item.split(|&byte| byte == b';').next());
    let was_requested = requested.any(|range| range.trim_ascii().eq_ignore_ascii_case(language));
    was_requested.then(|| String::from_utf8_lossy(language).to_ascii_lowercase())
}
