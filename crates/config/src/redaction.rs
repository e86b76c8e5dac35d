//! Recognizes possible secrets, and redacts them in the config line that a diagnostic displays.

use std::ops::Range;

/// Config keys whose values may contain credentials, although their names do not indicate it.
const SENSITIVE_KEYS: [&str; 5] = ["command", "cookie", "exempt", "body", "chat"];

/// Punctuation that is not redacted, so that the structure of the line remains visible.
const SYNTAX_BYTES: &[u8] = b"\"'[]{},= \t";

/// Replaces possible secrets in `line` with `*`. `preceding_text` is the config above `line`.
///
/// Byte offsets are preserved, so the diagnostic's span remains valid.
pub(crate) fn redact_line(preceding_text: &str, line: &str) -> String {
    let secret_start =
        if is_inside_secret(preceding_text, line) { Some(0) } else { find_secret_start(line) };
    let mut redacted = line.as_bytes().to_vec();
    for byte in redacted.iter_mut().skip(secret_start.unwrap_or(line.len())) {
        if !SYNTAX_BYTES.contains(&*byte) {
            *byte = b'*';
        }
    }
    for span in find_url_secrets(line) {
        redacted[span].fill(b'*');
    }
    String::from_utf8_lossy(&redacted).into()
}

/// Returns the byte offset of the value of the first key that may contain a secret.
fn find_secret_start(line: &str) -> Option<usize> {
    let mut end = 0;
    line.split_inclusive(['=', ':']).find_map(|part| {
        end += part.len();
        let path = part.strip_suffix(['=', ':'])?.trim_end().rsplit([' ', '{', ',']).next()?;
        let name = path.rsplit('.').next()?.trim_matches(['"', '\'']);
        // The value of `key` is a request key or a file name, and not a secret.
        let is_sensitive =
            SENSITIVE_KEYS.contains(&name) || name != "key" && is_secret_name(name.as_bytes());
        // A colon follows a header name, but also a host or a scheme, which no space follows.
        let is_assignment = part.ends_with('=') || line[end..].starts_with(' ');
        (is_assignment && (is_sensitive || path.contains("headers"))).then_some(end)
    })
}

/// Whether `line` is in a table of headers, or is an item of a multi-line list of secrets.
fn is_inside_secret(preceding_text: &str, line: &str) -> bool {
    let lines_above = || preceding_text.lines().rev().map(str::trim);
    let is_item = |line: &str| line.is_empty() || line.starts_with(['"', '\'', '#']);
    let table_header = lines_above()
        .find(|line_above| line_above.starts_with('['))
        .filter(|_| !line.trim().starts_with('['));
    let list_start =
        lines_above().find(|line_above| !is_item(line_above)).filter(|_| is_item(line.trim()));
    table_header.is_some_and(|header| header.contains("headers"))
        || list_start.and_then(find_secret_start).is_some()
}

/// Returns the spans of each URL's user information, and of its path and query, which are a
/// webhook's only credential.
fn find_url_secrets(line: &str) -> impl Iterator<Item = Range<usize>> {
    let quote = if line.contains('"') { '"' } else { '\'' };
    let mut next_start = 0;
    line.split(quote).flat_map(move |text| {
        let start = next_start;
        let end = start + text.len();
        next_start = end + 1;
        let Some(scheme_length) = text.find("://") else { return [0..0, 0..0] };
        let user_start = start + scheme_length + "://".len();
        let user_end = user_start + line[user_start..end].rfind('@').unwrap_or(0);
        let path_start =
            line[user_end..end].find(['/', '?']).map_or(end, |offset| user_end + offset + 1);
        [user_start..user_end, path_start..end]
    })
}

#[test]
fn only_possible_secrets_are_redacted() {
    for (preceding_text, line, expected) in [
        ("", "key = 'header:x-api-key'", "key = 'header:x-api-key'"),
        ("", "upstream.auth.endpoints = 'auth:80'", "upstream.auth.endpoints = 'auth:80'"),
        ("", r#"url = "redis://:é'/@db:1", a = 1"#, r#"url = "redis://*****@db:1", a = 1"#),
        ("", "a = ['https://b/c?d', 'http://e']", "a = ['https://b/***', 'http://e']"),
        ("", "a = 1, pass_word = abc", "a = 1, pass_word = ***"),
        ("", "request_headers.set.x-a = 'b c'", "request_headers.set.x-a = '* *'"),
        ("[route.request_headers.set]\n", "x = 'b", "* = '*"),
        ("keys = [\n'a',\n", "'b' 'c'", "'*' '*'"),
        ("keys = ['a']\n", "rate = '5'", "rate = '5'"),
    ] {
        assert_eq!(redact_line(preceding_text, line), expected);
    }
}

/// A query parameter's value is redacted if its name contains one of these.
const SECRET_NAME_PARTS: [&str; 11] = [
    "auth",
    "code",
    "credential",
    "jwt",
    "key",
    "pass",
    "pwd",
    "secret",
    "session",
    "sig",
    "token",
];

/// Common words that contain one of `SECRET_NAME_PARTS` by coincidence.
const HARMLESS_WORDS: [&str; 13] = [
    "assignee",
    "author",
    "barcode",
    "compass",
    "design",
    "designer",
    "keyboard",
    "keyword",
    "passenger",
    "postcode",
    "signal",
    "signup",
    "zipcode",
];

/// Whether the name of a header or a query parameter suggests that its value is a secret.
pub fn is_secret_name(name: &[u8]) -> bool {
    name.split(|byte| !byte.is_ascii_alphabetic()).any(|word| {
        let contains = |part: &str| {
            word.windows(part.len()).any(|window| window.eq_ignore_ascii_case(part.as_bytes()))
        };
        let singular = word.strip_suffix(b"s").unwrap_or(word);
        let equals = |harmless: &str| {
            [word, singular].iter().any(|form| form.eq_ignore_ascii_case(harmless.as_bytes()))
        };
        SECRET_NAME_PARTS.into_iter().any(contains) && !HARMLESS_WORDS.into_iter().any(equals)
    })
}

#[test]
fn a_harmless_word_does_not_hide_a_secret_one() {
    for name in ["author", "Author_id", "keywords", "q"] {
        assert!(!is_secret_name(name.as_bytes()), "{name}");
    }
    for name in ["authorization", "author_token", "authorKey", "x-api-key", "accesstoken"] {
        assert!(is_secret_name(name.as_bytes()), "{name}");
    }
}
