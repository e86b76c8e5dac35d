//! The traits that bind a type to its path, and the parsing of responses.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The response to a GET request.
pub trait Resource {
    /// The path of the request.
    const PATH: &str;
}

/// The body of a POST request.
pub trait Command {
    /// The path of the request.
    const PATH: &str;
    /// The body of a successful response.
    type Response: DeserializeOwned;
}

/// An object with no keys.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct EmptyResponse {}

/// An OpenAPI 3.1 document.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct OpenApiDocument {
    /// The version of the OpenAPI specification.
    pub openapi: String,
    /// The Info Object.
    pub info: Value,
    /// The Path Item Object of each path.
    pub paths: BTreeMap<String, Value>,
    /// The Components Object.
    pub components: Value,
    /// The Security Requirement Objects.
    pub security: Vec<Value>,
}

impl Resource for OpenApiDocument {
    const PATH: &str = "/api/openapi.json";
}

/// A response body that does not match its type.
#[derive(Debug, thiserror::Error)]
#[error("cannot parse the response of {path}; the gateway may run an incompatible version")]
pub struct InvalidResponse {
    path: &'static str,
    source: serde_path_to_error::Error<serde_json::Error>,
}

/// Parses `body`, the response of `path`. The error's source names the missing or invalid key.
pub fn parse_response<T: DeserializeOwned>(
    path: &'static str,
    body: &Value,
) -> Result<T, InvalidResponse> {
    serde_path_to_error::deserialize(body).map_err(|source| InvalidResponse { path, source })
}

#[test]
fn parse_error_names_the_path_and_the_key() {
    let body = serde_json::json!({ "jobs": { "backup": { "next": "", "runs": [] } } });
    let error = parse_response::<crate::JobList>("/api/jobs", &body).unwrap_err();
    assert!(error.to_string().contains("/api/jobs"));
    assert_eq!(error.source.to_string(), "jobs.backup: missing field `running`");
}
