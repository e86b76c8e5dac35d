//! The audit log, and the requests and responses of the changes that it records.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};

use crate::{Command, Resource};

/// The author of a change, and its reason.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct AuditInfo {
    /// The author of the change.
    #[serde(rename = "who", default)]
    pub author: String,
    /// The reason for the change.
    #[serde(rename = "why", default)]
    pub reason: String,
}

/// A change, with its author and reason for the audit log.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct AuditedRequest<T> {
    /// The author and the reason.
    #[serde(flatten)]
    pub audit_info: AuditInfo,
    /// The change.
    #[serde(flatten)]
    pub change: T,
}

/// A derived implementation would ignore unknown keys, so a misspelled `for` would make an
/// override permanent.
impl<'de, T: DeserializeOwned> Deserialize<'de> for AuditedRequest<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut object = serde_json::Map::deserialize(deserializer)?;
        let audit_info = AuditInfo::deserialize(&object).map_err(D::Error::custom)?;
        object.retain(|key, _| key != "who" && key != "why");
        Ok(Self { audit_info, change: T::deserialize(object).map_err(D::Error::custom)? })
    }
}

/// The result of a change that is active on this gateway.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct ChangeResponse {
    /// The id of its audit record.
    pub id: String,
    /// A description of the change.
    pub text: String,
    /// False if Redis is configured and has not confirmed the change.
    #[serde(rename = "confirmed")]
    pub is_confirmed: bool,
    /// Whether the change is on disk.
    #[serde(rename = "saved", default = "default_is_saved")]
    pub is_saved: bool,
}

/// A gateway that omits `saved` responds with an error if it cannot save a change.
fn default_is_saved() -> bool {
    true
}

/// The recent changes by operators.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct AuditLog {
    /// The changes, oldest first.
    #[serde(rename = "history")]
    pub entries: Vec<AuditEntry>,
}

impl Resource for AuditLog {
    const PATH: &str = "/api/history";
}

/// One change in the audit log.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct AuditEntry {
    /// The id to send to `/api/undo`.
    pub id: String,
    /// When the change was made, in RFC 3339 format.
    #[schemars(with = "String")]
    pub time: Timestamp,
    /// The author of the change.
    #[serde(rename = "who")]
    pub author: String,
    /// The reason for the change.
    #[serde(rename = "why")]
    pub reason: String,
    /// A description of the change.
    pub text: String,
    /// Whether `/api/undo` would revert it now.
    #[serde(rename = "undoable", default)]
    pub is_undoable: bool,
}

/// A request to read the config file again, and to apply it if it is valid.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReloadRequest {}

impl Command for ReloadRequest {
    const PATH: &str = "/api/reload";
    type Response = ChangeResponse;
}

/// A request to revert a change.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UndoRequest {
    /// An id from `/api/history`. Defaults to the latest change that is still in effect.
    pub id: Option<String>,
}

impl Command for UndoRequest {
    const PATH: &str = "/api/undo";
    type Response = ChangeResponse;
}

#[test]
fn change_response_without_saved_is_saved() {
    let body = r#"{ "id": "1", "text": "deny 10.0.0.1", "confirmed": true }"#;
    assert!(serde_json::from_str::<ChangeResponse>(body).unwrap().is_saved);
}
