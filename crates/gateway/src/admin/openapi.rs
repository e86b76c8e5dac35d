//! Binds each handler to its `seawall_api` types, and derives the OpenAPI document from them.

use std::sync::Arc;

use axum::Json;
use axum::handler::Handler;
use axum::routing::{MethodRouter, get, post};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema};
use seawall_api::{AuditedRequest, Command, OpenApiDocument, Resource};
use serde_json::{Value, json};

use super::AdminState;

pub(super) struct Operation {
    pub path: &'static str,
    pub handler: MethodRouter<Arc<AdminState>>,
    /// The operation's OpenAPI Path Item Object.
    path_item: Value,
}

/// The return type of a handler that responds with a JSON `Body` on success.
pub(super) trait JsonResponse {
    type Body;
}

impl<T> JsonResponse for Json<T> {
    type Body = T;
}

impl<T, E> JsonResponse for Result<Json<T>, E> {
    type Body = T;
}

/// Exposes a handler's response type, so that its schema cannot differ from what it returns. `T` is
/// the parameter of axum's [`Handler`]: a marker, followed by the extractors.
pub(super) trait JsonHandler<T> {
    type Body;
}

impl<F, Fut, Marker, A> JsonHandler<(Marker, A)> for F
where
    F: FnOnce(A) -> Fut,
    Fut: Future<Output: JsonResponse>,
{
    type Body = <Fut::Output as JsonResponse>::Body;
}

impl<F, Fut, Marker, A, B> JsonHandler<(Marker, A, B)> for F
where
    F: FnOnce(A, B) -> Fut,
    Fut: Future<Output: JsonResponse>,
{
    type Body = <Fut::Output as JsonResponse>::Body;
}

/// Defines a GET operation at the path of the resource that `handler` returns.
pub(super) fn define_get<R: Resource + JsonSchema, T: 'static>(
    summary: &str,
    parameter_names: &[&str],
    handler: impl Handler<T, Arc<AdminState>> + JsonHandler<T, Body = R>,
) -> Operation {
    define_stream::<R, T>(summary, parameter_names, handler)
}

/// Defines a GET operation whose `handler` writes the JSON of each `R` itself.
pub(super) fn define_stream<R: Resource + JsonSchema, T: 'static>(
    summary: &str,
    parameter_names: &[&str],
    handler: impl Handler<T, Arc<AdminState>>,
) -> Operation {
    let parameters: Vec<_> = parameter_names
        .iter()
        .map(|name| json!({ "name": name, "in": "query", "schema": { "type": "string" } }))
        .collect();
    let responses = describe_responses::<R>();
    let description =
        json!({ "summary": summary, "parameters": parameters, "responses": responses });
    Operation { path: R::PATH, handler: get(handler), path_item: json!({ "get": description }) }
}

/// Defines a POST operation at the path of the command `C`.
pub(super) fn define_post<C: Command<Response: JsonSchema> + JsonSchema, T: 'static>(
    summary: &str,
    handler: impl Handler<T, Arc<AdminState>> + JsonHandler<T, Body = C::Response>,
) -> Operation {
    let schema = generate_schema::<AuditedRequest<C>>(SchemaSettings::draft2020_12());
    let body = json!({ "required": true, "content": { "application/json": { "schema": schema } } });
    let responses = describe_responses::<C::Response>();
    let description = json!({ "summary": summary, "requestBody": body, "responses": responses });
    Operation { path: C::PATH, handler: post(handler), path_item: json!({ "post": description }) }
}

fn generate_schema<T: JsonSchema>(mut settings: SchemaSettings) -> Schema {
    settings.inline_subschemas = true;
    settings.meta_schema = None;
    settings.into_generator().into_root_schema_for::<T>()
}

fn describe_responses<R: JsonSchema>() -> Value {
    let schema = generate_schema::<R>(SchemaSettings::draft2020_12().for_serialize());
    json!({
        "200": {
            "description": "Success",
            "content": { "application/json": { "schema": schema } },
        },
        "default": {
            "description": "The error and a suggested fix",
            "content": { "text/plain": { "schema": { "type": "string" } } },
        },
    })
}

pub(super) fn build_document(operations: Vec<Operation>) -> OpenApiDocument {
    let paths =
        operations.into_iter().map(|operation| (operation.path.into(), operation.path_item));
    OpenApiDocument {
        openapi: "3.1.0".into(),
        info: json!({ "title": "Seawall", "version": env!("CARGO_PKG_VERSION") }),
        paths: paths.collect(),
        components: json!({ "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } } }),
        security: vec![json!({ "token": [] })],
    }
}
