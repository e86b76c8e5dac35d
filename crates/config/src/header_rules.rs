//! Rules that change the headers of requests and responses.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{ConfigHeaderName, ConfigHeaderValue, OneOrMany};

/// Changes to the headers of a request or a response. A value may have variables such as `{host}`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HeaderRulesConfig {
    /// Headers to set, replacing any existing values.
    pub set: BTreeMap<ConfigHeaderName, ConfigHeaderValue>,
    /// Headers to add after any existing values.
    pub append: BTreeMap<ConfigHeaderName, OneOrMany<ConfigHeaderValue>>,
    /// Headers to remove.
    pub remove: OneOrMany<ConfigHeaderName>,
}

impl HeaderRulesConfig {
    /// Returns these rules together with those of `parent`, except for the headers that these set
    /// or remove.
    pub fn inherit_from(&self, parent: &Self) -> Self {
        let is_inherited = |name: &_| !self.set.contains_key(name) && !self.remove.contains(name);
        let mut rules = parent.clone();
        rules.set.retain(|name, _| is_inherited(name));
        rules.append.retain(|name, _| is_inherited(name));
        rules.remove.0.retain(is_inherited);
        rules.set.extend(self.set.clone());
        rules.remove.0.extend_from_slice(&self.remove);
        for (name, values) in &self.append {
            rules.append.entry(name.clone()).or_default().0.extend_from_slice(values);
        }
        rules
    }

    /// Each header to append, with one of its values.
    pub fn iter_appended(&self) -> impl Iterator<Item = (&ConfigHeaderName, &ConfigHeaderValue)> {
        self.append.iter().flat_map(|(name, values)| values.iter().map(move |value| (name, value)))
    }
}

/// One line for each rule. It is hashed into cache keys, so it must not change.
impl fmt::Display for HeaderRulesConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.set.iter().try_for_each(|(name, value)| writeln!(f, "{name}:{value}"))?;
        self.remove.iter().try_for_each(|name| writeln!(f, "{name}"))?;
        self.iter_appended().try_for_each(|(name, value)| writeln!(f, "{name}+:{value}"))
    }
}
