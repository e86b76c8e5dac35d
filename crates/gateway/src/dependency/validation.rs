//! Validation of a dependency's settings.

use super::probe;
use crate::config::dependency::{self as config, NodeProtocol};
use crate::config::{Diagnostic, SpannedValue};

/// Returns the kind that all nodes share.
pub(super) fn validate_settings(
    settings: &SpannedValue<config::DependencyConfig>,
) -> Result<NodeProtocol, Diagnostic> {
    let Some(first_node) = settings.nodes.first() else {
        let hint = r#"add `nodes = ["redis://127.0.0.1:6379"]`"#;
        return Err(settings.to_diagnostic("this dependency has no nodes", hint));
    };
    for (index, url) in settings.nodes.iter().enumerate() {
        let reject =
            |problem, hint| Err(settings.nodes.to_diagnostic(format!("{url} {problem}"), hint));
        if url.protocol != first_node.protocol {
            let hint = "define a separate dependency for each kind";
            return reject("has a different kind than the first node", hint);
        }
        let previous_nodes = &settings.nodes[..index];
        if previous_nodes.iter().any(|other| other.host == url.host && other.port == url.port) {
            return reject("is listed twice", "remove one of them");
        }
        if let Some(hint) = probe::check_tls_options(url) {
            return reject("has a TLS option that its driver would ignore", hint);
        }
        if !probe::is_valid_url(url) {
            let hint = "check the database and the options that follow the host";
            return reject("has a URL that its driver does not accept", hint);
        }
    }
    let is_node = |address: &&String| {
        settings.nodes.iter().any(|url| url.to_string().eq_ignore_ascii_case(address))
    };
    let mut zone_members = settings.zones.values().flat_map(|addresses| addresses.iter());
    if let Some(address) = zone_members.find(|address| !is_node(address)) {
        return Err(settings.to_diagnostic(
            format!("`zones` names {address}, which is not a node"),
            "use a node's `host:port`",
        ));
    }
    match (settings.primary.as_ref(), settings.replicas.as_ref()) {
        (Some(port), _) | (_, Some(port)) if first_node.protocol == NodeProtocol::Kafka => {
            Err(port.to_diagnostic("Kafka clients connect to brokers directly", "remove this port"))
        }
        (Some(primary), Some(replicas)) if primary.listen == replicas.listen => Err(replicas
            .to_diagnostic("`primary` has the same listen address", "use a different address")),
        _ => Ok(first_node.protocol),
    }
}
