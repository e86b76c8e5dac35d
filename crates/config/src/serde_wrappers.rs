//! Serde wrappers for values that have a source span or several syntaxes.
//!
//! Unlike serde's untagged enums, they preserve the message and the span of an inner error.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, Range};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, IntoDeserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Diagnostic;

/// A value with its byte range in the config file.
#[derive(Clone, Debug, Default)]
pub struct SpannedValue<T> {
    value: T,
    span: Option<Range<usize>>,
}

impl<T> SpannedValue<T> {
    /// Wraps a value that is not in the file, such as a default.
    pub fn without_span(value: T) -> Self {
        Self { value, span: None }
    }

    /// Wraps `value` with this value's span.
    pub fn with_value<U>(&self, value: U) -> SpannedValue<U> {
        SpannedValue { value, span: self.span.clone() }
    }

    /// Copies the span without the value.
    pub fn to_span(&self) -> SpannedValue<()> {
        self.with_value(())
    }

    /// The offset of the value's first byte in the file.
    pub fn start_offset(&self) -> Option<usize> {
        self.span.as_ref().map(|span| span.start)
    }

    /// Creates a diagnostic at this value's span. `help` says how to correct the error.
    pub fn to_diagnostic(&self, message: impl ToString, help: impl Into<String>) -> Diagnostic {
        Diagnostic {
            message: message.to_string(),
            help: Some(help.into()),
            span: self.span.clone(),
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for SpannedValue<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let spanned = toml::Spanned::deserialize(deserializer)?;
        Ok(Self { span: Some(spanned.span()), value: spanned.into_inner() })
    }
}

impl<T: Serialize> Serialize for SpannedValue<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.value.serialize(serializer)
    }
}

/// A list, or a single item written without brackets.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct OneOrMany<T>(
    /// The items, in the order of the file.
    pub Vec<T>,
);

impl<T> Default for OneOrMany<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for OneOrMany<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text in quotes, or a list")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        Ok(Self(vec![T::deserialize(text.into_deserializer())?]))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self, A::Error> {
        Ok(Self(vec![T::deserialize(MapAccessDeserializer::new(map))?]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(list)).map(Self)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

/// A table `T`, or as a short form the scalar `S` that converts to it.
#[derive(Clone, Debug)]
pub struct ScalarOrTable<S, T>(T, PhantomData<S>);

impl<S, T> ScalarOrTable<S, T> {
    /// Wraps a complete table.
    pub fn new(table: T) -> Self {
        Self(table, PhantomData)
    }
}

struct ScalarOrTableVisitor<S, T>(PhantomData<(S, T)>);

impl<'de, S: Deserialize<'de>, T: Deserialize<'de> + From<S>> Visitor<'de>
    for ScalarOrTableVisitor<S, T>
{
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text in quotes, or a table")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        S::deserialize(text.into_deserializer()).map(T::from)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
        T::deserialize(MapAccessDeserializer::new(map))
    }
}

impl<'de, S: Deserialize<'de>, T: Deserialize<'de> + From<S>> Deserialize<'de>
    for ScalarOrTable<S, T>
{
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ScalarOrTableVisitor(PhantomData::<(S, T)>)).map(Self::new)
    }
}

/// Implements `Deref` and an inline `JsonSchema` for a wrapper type.
macro_rules! impl_wrapper {
    ($wrapper:ident<$($parameter:ident),+>: $field:tt is $target:ty, |$generator:ident| $schema:expr) => {
        impl<$($parameter),+> Deref for $wrapper<$($parameter),+> {
            type Target = $target;

            fn deref(&self) -> &$target {
                &self.$field
            }
        }

        impl<$($parameter: JsonSchema),+> JsonSchema for $wrapper<$($parameter),+> {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                format!("{}_{}", stringify!($wrapper), T::schema_name()).into()
            }

            fn json_schema($generator: &mut SchemaGenerator) -> Schema {
                $schema
            }
        }
    };
}

impl_wrapper!(SpannedValue<T>: value is T, |generator| generator.subschema_for::<T>());
impl_wrapper!(OneOrMany<T>: 0 is [T], |generator| build_any_of_schema::<T, Vec<T>>(generator));
impl_wrapper!(ScalarOrTable<S, T>: 0 is T, |generator| build_any_of_schema::<S, T>(generator));

fn build_any_of_schema<A: JsonSchema, B: JsonSchema>(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({ "anyOf": [generator.subschema_for::<A>(), generator.subschema_for::<B>()] })
}
