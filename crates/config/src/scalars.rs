//! Scalar values that are written as short strings.
//!
//! An error message never includes the value: the diagnostic's caret points to it, and it may have
//! been expanded from a secret in the environment.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use http::{HeaderName, HeaderValue, Method};
use seawall_policy::admission;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Parses a default value that is written in config syntax. Panics if `text` is invalid.
pub fn parse_literal<T: FromStr<Err = String>>(text: &'static str) -> T {
    text.parse().expect("the literal is a valid config value")
}

/// Deserializes a string through `FromStr`. An unquoted number is converted to a string first, so
/// that the error is the type's own, which shows the expected syntax.
pub fn from_text<'de, T: FromStr<Err = String>, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    let text = match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        toml::Value::Integer(number) => number.to_string(),
        toml::Value::Float(number) => number.to_string(),
        other => return Err(de::Error::custom(format!("expected text, not {}", other.type_str()))),
    };
    text.trim().parse().map_err(de::Error::custom)
}

/// Implements `Deserialize`, `Serialize` and `JsonSchema` for a type with `FromStr` and `Display`.
macro_rules! text_value {
    ($type:ident) => {
        text_value!($type, { "type": "string" });
    };
    ($type:ident, $schema:tt) => {
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::from_text(deserializer)
            }
        }

        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        $crate::inline_schema!($type, $schema);
    };
}

/// Implements `JsonSchema` with a literal schema that is inlined at each use.
macro_rules! inline_schema {
    ($type:ident, $schema:tt) => {
        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}

/// Defines an enum whose variants are written as case-insensitive keywords.
macro_rules! keywords {
    (
        $(#[$type_attribute:meta])*
        $type:ident { $($(#[$variant_attribute:meta])* $variant:ident = $word:literal),+ $(,)? }
    ) => {
        $(#[$type_attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $type { $($(#[$variant_attribute])* $variant),+ }

        impl std::str::FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                match text.to_ascii_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(format!("expected one of {}", [$(stringify!($word)),+].join(", "))),
                }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self { $(Self::$variant => $word),+ })
            }
        }

        $crate::text_value!($type, { "enum": [$($word),+] });
    };
}

/// Implements `Display` for newtypes by delegating to the inner value.
macro_rules! display_inner {
    ($($type:ident),+) => {$(
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    )+};
}

pub(crate) use {display_inner, inline_schema, keywords, text_value};

/// A duration that may be zero, such as `"250ms"` or `"1m 30s"`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ConfigDuration(
    /// The duration. A parsed one is at most a year.
    pub Duration,
);

impl FromStr for ConfigDuration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self(seawall_text::parse_duration(text)?))
    }
}

impl fmt::Display for ConfigDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_secs() {
            seconds @ 3600.. if seconds % 3600 == 0 => write!(f, "{}h", seconds / 3600),
            seconds @ 120.. if seconds % 60 == 0 => write!(f, "{}m", seconds / 60),
            0 if self.0.is_zero() => f.write_str("0s"),
            _ => write!(f, "{:?}", self.0),
        }
    }
}

/// A duration above zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NonZeroDuration(
    /// The duration. A parsed one is at least 1 ms.
    pub Duration,
);

impl FromStr for NonZeroDuration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ConfigDuration(duration) = text.parse()?;
        if duration < Duration::from_millis(1) {
            return Err(r#"this duration must be "1ms" or more"#.into());
        }
        Ok(Self(duration))
    }
}

impl fmt::Display for NonZeroDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        ConfigDuration(self.0).fmt(f)
    }
}

/// A size from 1 byte to 64 TiB, written with its unit, such as `"64MiB"`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size(ByteSize);

impl Size {
    /// The size in bytes, saturating at `usize::MAX`.
    pub fn to_bytes(self) -> usize {
        usize::try_from(self.0.as_u64()).unwrap_or(usize::MAX)
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = text.parse().ok().filter(|_| text.ends_with(char::is_alphabetic));
        let size = size.filter(|size| (ByteSize::b(1)..=ByteSize::tib(64)).contains(size));
        size.map(Self).ok_or(
            r#"expected a size above zero with its unit, such as "512KiB" or "64MiB""#.into(),
        )
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.to_string().replace(".0 ", "").replace(' ', ""))
    }
}

/// A ratio that is written as a percentage, such as `"2.5%"`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ratio(
    /// The ratio, from 0 to 1.
    pub f64,
);

impl FromStr for Ratio {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        seawall_policy::percent::parse(text)
            .map(Self)
            .ok_or(r#"expected a percentage from "0%" to "100%", such as "2.5%""#.into())
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", (self.0 * 1e8).round() / 1e6)
    }
}

/// The name of a route, an upstream, a zone or another resource. It needs no quoting in a log or a
/// header.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ResourceName(
    /// 1 to 64 ASCII letters, digits, `-`, `_` or `.`.
    pub String,
);

impl FromStr for ResourceName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if !(1..=64).contains(&text.len()) || !text.bytes().all(is_allowed) {
            return Err("a name is 1 to 64 letters, digits, `-`, `_` or `.`".into());
        }
        Ok(Self(text.into()))
    }
}

/// An HTTP method, written in any letter case.
#[derive(Clone, Debug, PartialEq)]
pub struct HttpMethod(
    /// The method, in upper case.
    pub Method,
);

impl FromStr for HttpMethod {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let method = text.to_ascii_uppercase().parse();
        method.map(Self).or(Err(r#"expected a method such as "GET", or a list of them"#.into()))
    }
}

/// A header name in lower case. `Host`, `Content-Length` and hop-by-hop headers are not allowed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConfigHeaderName(String);

impl ConfigHeaderName {
    /// Converts to the `http` crate's type.
    pub fn to_header_name(&self) -> HeaderName {
        self.0.parse().expect("`from_str` validated the header name")
    }
}

impl FromStr for ConfigHeaderName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Err(_) => Err("a header name cannot contain spaces, colons or quotes".into()),
            Ok(http::header::HOST) => Err("use the route's `send_host` for this header".into()),
            Ok(name) if seawall_wire::headers::is_hop_by_hop(&name) || name == "content-length" => {
                Err("this header frames a message or is hop-by-hop; remove it".into())
            }
            Ok(name) => Ok(Self(name.as_str().into())),
        }
    }
}

/// A header value.
#[derive(Clone, Debug)]
pub struct ConfigHeaderValue(
    /// The value, which has no line breaks.
    pub HeaderValue,
);

impl FromStr for ConfigHeaderValue {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self).or(Err("a header value cannot contain control characters".into()))
    }
}

impl fmt::Display for ConfigHeaderValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        String::from_utf8_lossy(self.0.as_bytes()).fmt(f)
    }
}

/// The concurrency limit of an upstream: `"adaptive"`, or a fixed number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ConcurrencyLimit(
    /// The limit as admission control takes it.
    pub admission::Concurrency,
);

impl FromStr for ConcurrencyLimit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<NonZeroU32>() {
            Ok(limit) => Ok(Self(admission::Concurrency::Fixed(limit))),
            _ if text.eq_ignore_ascii_case("adaptive") => {
                Ok(Self(admission::Concurrency::Adaptive))
            }
            _ => Err(r#"expected "adaptive", or a whole number above zero"#.into()),
        }
    }
}

impl fmt::Display for ConcurrencyLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            admission::Concurrency::Adaptive => f.write_str("adaptive"),
            admission::Concurrency::Fixed(limit) => limit.fmt(f),
        }
    }
}

/// The status of a response that Seawall generates.
#[derive(Clone, Copy, Debug)]
pub struct ResponseStatus(
    /// The status code, from 200 to 599.
    pub http::StatusCode,
);

impl FromStr for ResponseStatus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let status =
            text.parse().ok().filter(|code: &http::StatusCode| (200..600).contains(&code.as_u16()));
        status.map(Self).ok_or("expected a status from 200 to 599".into())
    }
}

impl<'de> Deserialize<'de> for ResponseStatus {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer)
    }
}

impl Serialize for ResponseStatus {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u16(self.0.as_u16())
    }
}

display_inner!(ResourceName, HttpMethod, ConfigHeaderName);
inline_schema!(ResponseStatus, { "type": "integer", "minimum": 200, "maximum": 599 });
text_value!(ConfigDuration);
text_value!(NonZeroDuration);
text_value!(Ratio);
text_value!(Size);
text_value!(ResourceName);
text_value!(HttpMethod);
text_value!(ConfigHeaderName);
text_value!(ConfigHeaderValue);
text_value!(ConcurrencyLimit, { "anyOf": [{ "const": "adaptive" }, { "type": "integer", "minimum": 1 }] });
