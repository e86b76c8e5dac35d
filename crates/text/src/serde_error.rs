//! Rewrites serde's error messages for users.

/// Rewrites serde's `invalid type` or `invalid value` message without Rust type names, and without
/// the quoted value, which may be a secret. Any other `message` is returned unchanged.
pub fn format_serde_error(message: &str) -> String {
    let detail = message.strip_prefix("invalid type: ").or(message.strip_prefix("invalid value: "));
    let Some((actual, expected)) = detail.and_then(|detail| detail.rsplit_once(", expected "))
    else {
        return message.into();
    };
    let (type_name, min) = match expected.strip_prefix("a nonzero ") {
        Some(type_name) => (type_name, 1),
        None => (expected, 0),
    };
    let bit_count = type_name.strip_prefix('u').and_then(|digits| digits.parse::<u32>().ok());
    if let Some(bit_count @ 1..=64) = bit_count {
        let max = u64::MAX >> (64 - bit_count);
        let hint = if actual.starts_with("string") { ", without quotes" } else { "" };
        return format!("expected a whole number from {min} to {max}{hint}");
    }
    format!("expected {}, not {}", describe_type(expected), describe_type(actual))
}

fn describe_type(serde_description: &str) -> &str {
    match serde_description.trim_start_matches("a ").split(' ').next() {
        Some("string") => "text",
        Some("sequence") => "a list",
        Some("map" | "struct") => "a table",
        Some("boolean") => "true or false",
        Some("integer" | "floating") => "a number",
        _ => serde_description,
    }
}

#[test]
fn message_names_the_type_and_omits_the_value() {
    let message = r#"invalid type: string "secret, expected secret", expected a sequence"#;
    assert_eq!(format_serde_error(message), "expected a list, not text");
    let message = "invalid value: integer `0`, expected a nonzero u8";
    assert_eq!(format_serde_error(message), "expected a whole number from 1 to 255");
}
