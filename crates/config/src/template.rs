//! Text with request variables, such as `{host}`, and with captures, such as `$1`.

use super::RequestKey;

/// A part of a header value, a redirect or a rewrite.
#[derive(Clone, Debug, PartialEq)]
pub enum TemplatePart {
    /// Literal text.
    Text(String),
    /// `$1` to `$9`: a group of the route's `path_regex`.
    Capture(usize),
    /// `{scheme}`: `http` or `https`.
    Scheme,
    /// `{method}`.
    Method,
    /// `{path}`: the path and the query.
    Path,
    /// `{request_id}`.
    RequestId,
    /// A key in braces, such as `{host}`, `{ip}` or `{header:NAME}`.
    Key(RequestKey),
}

/// Splits `text` into its parts. Braces around anything else are literal, as in JSON.
pub fn parse_template(text: &str, has_captures: bool) -> Vec<TemplatePart> {
    let mut parts = Vec::new();
    let mut rest = text;
    while let Some(character) = rest.chars().next() {
        let placeholder = match rest.as_bytes() {
            [b'$', digit @ b'1'..=b'9', ..] if has_captures => {
                Some((TemplatePart::Capture(usize::from(digit - b'0')), &rest[2..]))
            }
            [b'{', ..] => parse_variable(&rest[1..]),
            _ => None,
        };
        if let Some((part, after)) = placeholder {
            parts.push(part);
            rest = after;
            continue;
        }
        match parts.last_mut() {
            Some(TemplatePart::Text(literal)) => literal.push(character),
            _ => parts.push(TemplatePart::Text(character.into())),
        }
        rest = &rest[character.len_utf8()..];
    }
    parts
}

/// Parses the text after a `{`, and also returns the text after the `}`.
fn parse_variable(text: &str) -> Option<(TemplatePart, &str)> {
    let (name, rest) = text.split_at(text.find(['{', '}', ' ', '"'])?);
    let part = match name {
        "scheme" => TemplatePart::Scheme,
        "method" => TemplatePart::Method,
        "path" => TemplatePart::Path,
        "request_id" => TemplatePart::RequestId,
        _ => TemplatePart::Key(name.parse().ok()?),
    };
    Some((part, rest.strip_prefix('}')?))
}

#[cfg(test)]
mod tests {
    use super::TemplatePart::*;
    use super::*;

    #[test]
    fn only_known_names_are_variables() {
        let text = |literal: &str| Text(literal.into());
        let expected = [text(r#"{"é":{"#), Key(RequestKey::Host), text("}{x}$1{path")];
        assert_eq!(parse_template(r#"{"é":{{host}}{x}$1{path"#, false), expected);
        assert_eq!(parse_template("$0$12{path}", true), [text("$0"), Capture(1), text("2"), Path]);
    }
}
