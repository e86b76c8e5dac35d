//! The values of a server's response, by name.

use std::collections::HashMap;
use std::str::FromStr;

use anyhow::Context;

/// Unknown fields are ignored. A field that a caller requires and cannot find or parse is an
/// error, never a default. SQL's NULL is an absent field.
#[derive(Debug, Default)]
pub(super) struct ResponseFields(HashMap<String, String>);

impl ResponseFields {
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub(super) fn require(&self, name: &str) -> anyhow::Result<&str> {
        self.get(name).with_context(|| format!("the response has no field {name}"))
    }

    pub(super) fn parse<T: FromStr>(&self, name: &str) -> anyhow::Result<T> {
        let value = self.require(name)?;
        value.parse().ok().with_context(|| format!("the response has an invalid {name}={value:?}"))
    }

    pub(super) fn parse_optional<T: FromStr>(&self, name: &str) -> anyhow::Result<Option<T>> {
        self.get(name).map(|_| self.parse(name)).transpose()
    }
}

impl<N: Into<String>, V: Into<String>> FromIterator<(N, V)> for ResponseFields {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}
