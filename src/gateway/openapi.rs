//! `/openapi.json`, from the list of routes and the types that they read and write.

use std::sync::Arc;

use axum::http::Method;
use axum::routing::MethodRouter;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};
use whisperq_client::Options;
use whisperq_protocol::front_end::{FrontEnd, OptionSpec};

use super::common::Gateway;
use super::guard::Access;
use super::openai::form::ResponseOptions;
use super::{asr, hugging_face, jobs, openai};

/// A media type, and its schema.
pub type Content = (&'static str, fn(&mut SchemaGenerator) -> Schema);

/// A name in the query, and its meaning.
pub type Parameter = (&'static str, &'static str);

pub struct Route {
    pub method: Method,
    pub path: &'static str,
    /// OpenAPI's `operationId`.
    pub name: &'static str,
    pub summary: &'static str,
    pub access: Access,
    pub query: &'static [Parameter],
    pub takes: Vec<Content>,
    /// Empty for a WebSocket.
    pub gives: Vec<Content>,
    pub handler: MethodRouter<Arc<Gateway>>,
}

pub fn document(routes: &[Route]) -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut schemas = settings.into_generator();
    let mut paths = json!({});
    for route in routes {
        paths[route.path.replace('*', "")][route.method.as_str().to_lowercase()] =
            operation(route, &mut schemas);
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "whisperq", "version": env!("CARGO_PKG_VERSION"), "description": env!("CARGO_PKG_DESCRIPTION")},
        "paths": paths,
        "components": {
            "schemas": schemas.take_definitions(true),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer", "description": "A key, if the gateway has any"}, "basic": {"type": "http", "scheme": "basic", "description": "The same, as the password"}},
        },
    })
}

fn operation(route: &Route, schemas: &mut SchemaGenerator) -> Value {
    let mut operation = json!({"operationId": route.name, "summary": route.summary});
    let text = json!({"type": "string"});
    let in_path = route.path.split(['{', '}']).nth(1).map(|name| name.trim_start_matches('*'));
    let in_path = in_path.map(|name| json!({"name": name, "in": "path", "required": true, "schema": text}));
    let in_query = route
        .query
        .iter()
        .map(|(name, meaning)| json!({"name": name, "in": "query", "description": meaning, "schema": text}));
    let in_header = (route.access == Access::Job)
        .then(|| json!({"name": "Idempotency-Key", "in": "header", "schema": text}));
    operation["parameters"] = in_path.into_iter().chain(in_query).chain(in_header).collect();
    let header = |description| json!({"description": description, "schema": text});
    let status = if route.access == Access::Job { "202" } else { "200" };
    operation["responses"] = match &route.gives[..] {
        [] => json!({"101": {"description": "The WebSocket is open"}}),
        gives => json!({status: {
            "description": "Success",
            "content": content(gives, schemas),
            "headers": {"X-Request-Id": header("The caller's own, or a new one. The logs of the gateway and the worker have it")},
        }}),
    };
    if !route.takes.is_empty() {
        operation["requestBody"] = json!({"required": true, "content": content(&route.takes, schemas)});
        operation["responses"][status]["headers"]["Whisperq-Warning"] =
            header("One for each warning, such as of a field that was ignored");
    }
    if !matches!(route.access, Access::Open | Access::Probe) {
        let error = if hugging_face::has_route(route.path) {
            schemas.subschema_for::<hugging_face::ErrorBody>()
        } else {
            schemas.subschema_for::<openai::bodies::ErrorBody>()
        };
        let description = "A refusal or a failure. With 429 and 503, `Retry-After` says when to try again";
        operation["responses"]["default"] = match route.path {
            asr::ROUTE => {
                json!({"description": description, "headers": {"Whisperq-Error": header("The cause. The body is empty")}})
            }
            _ => json!({"description": description, "content": {"application/json": {"schema": error}}}),
        };
        operation["security"] = json!([{"key": []}, {"basic": []}, {}]);
    }
    operation
}

fn content(kinds: &[Content], schemas: &mut SchemaGenerator) -> Map<String, Value> {
    kinds
        .iter()
        .map(|(media_type, schema)| ((*media_type).to_owned(), json!({"schema": schema(schemas)})))
        .collect()
}

pub fn file(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "string", "format": "binary", "description": "Audio or video"})
}

/// The gateway's own fields, and those of a request that it passes on.
pub fn form(schemas: &mut SchemaGenerator) -> Schema {
    let (mut form, options) =
        (ResponseOptions::json_schema(schemas).to_value(), Options::json_schema(schemas).to_value());
    for &OptionSpec { name, .. } in FrontEnd::Form.options() {
        form["properties"][name] = options["properties"][name].clone();
    }
    let texts =
        |description: &str| json!({"type": "array", "items": {"type": "string"}, "description": description});
    form["properties"][openai::known::NAMES] = texts("A name for each reference");
    form["properties"][openai::known::REFERENCES] =
        texts("2 to 30 s of each voice: a file, or one as a data URL");
    form["properties"]["file"] = file(schemas).to_value();
    json_schema!({"type": "object", "description": form["description"], "required": ["file"], "properties": form["properties"]})
}

pub fn job_form(schemas: &mut SchemaGenerator) -> Schema {
    let mut properties = form(schemas).to_value()["properties"].take();
    if let (Some(own), Some(extra)) =
        (properties.as_object_mut(), jobs::Extra::json_schema(schemas).to_value()["properties"].as_object())
    {
        own.retain(|name, _| !["stream", "include", "subtitles"].contains(&name.as_str()));
        own.extend(extra.clone());
    }
    json_schema!({"type": "object", "properties": properties})
}

pub fn job_fields(schemas: &mut SchemaGenerator) -> Schema {
    let mut properties = job_form(schemas).to_value()["properties"].take();
    properties.as_object_mut().map(|own| own.remove("file"));
    json_schema!({"type": "object", "required": ["url"], "properties": properties})
}

pub fn asr_form(schemas: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "required": [asr::FILE], "properties": {asr::FILE: file(schemas)}})
}
