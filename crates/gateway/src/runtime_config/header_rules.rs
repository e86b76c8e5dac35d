//! Applies the rules that set, append and remove headers.

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::config::template::{TemplatePart, parse_template};
use crate::config::{self, ConfigHeaderName, ConfigHeaderValue, RequestKey};
use crate::util::template::RequestValues;

pub(crate) struct HeaderRules {
    pub set: Vec<(HeaderName, RuleValue)>,
    pub append: Vec<(HeaderName, RuleValue)>,
    pub remove: Vec<HeaderName>,
}

pub(crate) enum RuleValue {
    Fixed(HeaderValue),
    Template(Vec<TemplatePart>),
}

impl From<&ConfigHeaderValue> for RuleValue {
    fn from(value: &ConfigHeaderValue) -> Self {
        let parts = parse_template(&value.to_string(), false);
        match parts[..] {
            [] | [TemplatePart::Text(_)] => Self::Fixed(value.0.clone()),
            _ => Self::Template(parts),
        }
    }
}

impl RuleValue {
    pub(crate) fn is_template(&self) -> bool {
        matches!(self, Self::Template(_))
    }

    pub(crate) fn expand_value(&self, values: RequestValues<'_>) -> Option<HeaderValue> {
        match self {
            Self::Fixed(value) => Some(value.clone()),
            Self::Template(parts) => values.expand_header_value(parts),
        }
    }
}

impl From<&config::HeaderRulesConfig> for HeaderRules {
    fn from(rules: &config::HeaderRulesConfig) -> Self {
        let convert_rule = |(name, value): (&ConfigHeaderName, &ConfigHeaderValue)| {
            (name.to_header_name(), value.into())
        };
        Self {
            set: rules.set.iter().map(convert_rule).collect(),
            append: rules.iter_appended().map(convert_rule).collect(),
            remove: rules.remove.iter().map(ConfigHeaderName::to_header_name).collect(),
        }
    }
}

impl HeaderRules {
    pub(crate) fn is_empty(&self) -> bool {
        self.set.is_empty() && self.append.is_empty() && self.remove.is_empty()
    }

    /// The headers whose existing values are discarded.
    pub(crate) fn iter_replaced_names(&self) -> impl Iterator<Item = &HeaderName> {
        self.set.iter().map(|(name, _)| name).chain(&self.remove)
    }

    pub(crate) fn iter_names(&self) -> impl Iterator<Item = &HeaderName> {
        self.iter_replaced_names().chain(self.append.iter().map(|(name, _)| name))
    }

    /// Whether a rule applies to `name`, which is in lower case.
    pub(crate) fn has_name(&self, name: &[u8]) -> bool {
        self.iter_names().any(|rule_name| rule_name.as_str().as_bytes() == name)
    }

    /// The headers to set or append, with their values.
    pub(crate) fn iter_values(&self) -> impl Iterator<Item = &(HeaderName, RuleValue)> {
        self.set.iter().chain(&self.append)
    }

    /// The keys that the values are built from.
    pub(crate) fn iter_keys(&self) -> impl Iterator<Item = &RequestKey> {
        let parts = self.iter_values().flat_map(|(_, value)| match value {
            RuleValue::Template(parts) => &parts[..],
            RuleValue::Fixed(_) => &[],
        });
        parts.filter_map(|part| if let TemplatePart::Key(key) = part { Some(key) } else { None })
    }

    /// A header whose template expands to nothing is left out.
    pub(crate) fn apply(&self, headers: &mut HeaderMap, values: RequestValues<'_>) {
        for name in &self.remove {
            headers.remove(name);
        }
        for (name, value) in &self.set {
            match value.expand_value(values) {
                Some(value) => headers.insert(name, value),
                None => headers.remove(name),
            };
        }
        for (name, value) in &self.append {
            if let Some(value) = value.expand_value(values) {
                append_unless_listed(headers, name, value);
            }
        }
    }
}

/// Adds a line for `value`, unless the header `name` already has it as an item.
pub(crate) fn append_unless_listed(headers: &mut HeaderMap, name: &HeaderName, value: HeaderValue) {
    let is_listed = seawall_wire::headers::iter_list_items(headers, name)
        .any(|item| item.eq_ignore_ascii_case(value.as_bytes()));
    if !is_listed {
        headers.append(name, value);
    }
}
