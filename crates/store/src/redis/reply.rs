//! Replies from Redis, restricted to the types of RESP2.

use redis::Value;

/// A RESP2 reply. Simple strings and bulk strings are both represented as `Bytes`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Reply {
    Nil,
    Integer(i64),
    Bytes(Vec<u8>),
    Array(Vec<Reply>),
    Error(String),
}

impl Reply {
    pub(super) fn as_str(&self) -> Option<&str> {
        let Self::Bytes(bytes) = self else { return None };
        str::from_utf8(bytes).ok()
    }

    /// Returns an empty slice if the reply is not an array.
    pub(crate) fn as_array(&self) -> &[Self] {
        if let Self::Array(items) = self { items } else { &[] }
    }
}

impl From<Value> for Reply {
    fn from(value: Value) -> Self {
        match value {
            Value::Nil => Self::Nil,
            Value::Int(number) => Self::Integer(number),
            Value::Okay => Self::Bytes("OK".into()),
            Value::SimpleString(text) => Self::Bytes(text.into()),
            Value::BulkString(bytes) => Self::Bytes(bytes),
            Value::Array(items) => Self::Array(items.into_iter().map(Self::from).collect()),
            Value::ServerError(error) => {
                Self::Error(format!("{} {}", error.code(), error.details().unwrap_or_default()))
            }
            _ => Self::Error("the reply is not a RESP2 value".into()),
        }
    }
}
