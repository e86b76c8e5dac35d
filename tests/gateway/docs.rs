//! Checks the documentation against the config schema, the config parser and the metrics.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::support::{
    CertificateAuthority, Gateway, GatewayFixture, MockUpstream, build_seawall_command,
    capture_stdout,
};

pub(crate) fn read_page(page: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap()
}

/// Inserts every config key below `node` into `defaults`, with its default value.
fn collect_keys(
    schema: &Value,
    node: &Value,
    path: &str,
    defaults: &mut BTreeMap<String, Option<Value>>,
) {
    if let Some(reference) = node["$ref"].as_str() {
        collect_keys(schema, schema.pointer(&reference[1..]).unwrap(), path, defaults);
    }
    for subschema in node["anyOf"].as_array().into_iter().flatten().chain(node.get("items")) {
        collect_keys(schema, subschema, path, defaults);
    }
    if node["additionalProperties"].is_object() {
        collect_keys(schema, &node["additionalProperties"], path, defaults);
    }
    for (name, property) in node["properties"].as_object().into_iter().flatten() {
        let path = format!("{path}{name}");
        let previous_count = defaults.len();
        // A route's breaker has the keys of an upstream's.
        if path != "route.breaker" {
            collect_keys(schema, property, &format!("{path}."), defaults);
        }
        let is_table = defaults.len() > previous_count;
        let default =
            property.get("default").filter(|value| !value.is_null() && !value.is_object());
        if !is_table || matches!(name.as_str(), "listen" | "endpoints") {
            defaults.insert(path, default.cloned());
        }
    }
}

#[test]
fn config_reference_lists_every_key_with_its_default() {
    let schema: Value = capture_stdout(build_seawall_command().arg("schema")).parse().unwrap();
    let mut schema_defaults = BTreeMap::new();
    collect_keys(&schema, &schema, "", &mut schema_defaults);

    let page = read_page("docs/config.md");
    let mut key_prefix = String::new();
    let mut documented_defaults = BTreeMap::new();
    for line in page.lines() {
        if line.starts_with('#') {
            let name = line
                .split('`')
                .nth(1)
                .unwrap_or_default()
                .trim_matches(['[', ']'])
                .replace(".NAME", "");
            key_prefix = if name.is_empty() { name } else { name + "." };
        } else if let Some((key, other_cells)) =
            line.strip_prefix("| `").and_then(|row| row.split_once("` | "))
        {
            let default_cell = other_cells.split(" | ").next().unwrap();
            let literal = default_cell.strip_prefix('`').and_then(|cell| cell.strip_suffix('`'));
            documented_defaults.insert(
                format!("{key_prefix}{key}"),
                literal.map(|json| json.parse::<Value>().unwrap()),
            );
        }
    }
    let keys: BTreeSet<_> = schema_defaults.keys().chain(documented_defaults.keys()).collect();
    let mismatches: Vec<_> = keys
        .into_iter()
        .map(|key| (key, documented_defaults.get(key), schema_defaults.get(key)))
        .filter(|(_, documented, actual)| documented != actual)
        .collect();
    assert_eq!(mismatches, []);
}

#[test]
fn every_example_is_a_valid_config() {
    let fixture = GatewayFixture::new();
    let pki = CertificateAuthority::new();
    let mut example_count = 0;
    pki.write_certificate(&fixture.resolve_path("site"), "example.com");
    for file in ["www/index.html", "errors/503.html"] {
        fixture.write_file(file, "page");
    }
    let docs = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs")).unwrap();
    let pages = docs.map(|entry| entry.unwrap().path().display().to_string());
    for page in pages.filter(|path| path.ends_with(".md")).chain(["README.md".into()]) {
        for example in read_page(&page).split("```toml\n").skip(1) {
            fs::write(fixture.resolve_path("example.toml"), example.split("```").next().unwrap())
                .unwrap();
            let mut command = build_seawall_command();
            command
                .envs([
                    ("API_KEY", "key"),
                    ("CHAT_URL", "https://chat.example.com/hook"),
                    ("REDIS_PASSWORD", "password"),
                ])
                .args(["check", "-c"]);
            capture_stdout(command.arg(fixture.resolve_path("example.toml")));
            example_count += 1;
        }
    }
    assert!(example_count >= 5);
}

#[test]
fn documented_metrics_match_the_exported_metrics() {
    let metrics_text = Gateway::start_with_upstream(&MockUpstream::start_echo())
        .send_admin_get("/metrics", &[])
        .get_body_text();
    let exported_names: BTreeSet<_> = metrics_text
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
        .filter(|name| !name.starts_with("process_"))
        .collect();
    let manual = read_page("docs/operations.md");
    assert_eq!(
        exported_names,
        manual.split('`').filter(|token| token.starts_with("seawall_")).collect()
    );
}
