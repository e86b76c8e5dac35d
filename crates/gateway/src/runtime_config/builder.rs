//! Name and path resolution while a runtime config is built.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::IpRangeSet;
use crate::certificates::CertificateFile;
use crate::config::{self, Config, ConfigSource, Diagnostic, OneOrMany, SpannedValue};
use crate::dependency::{Dependency, Node};
use crate::rate_limit::RateLimit;
use crate::upstream::Upstream;

/// The inputs of a runtime config, and the parts that have been built so far.
pub(crate) struct RuntimeConfigBuilder<'a> {
    pub config: &'a Config,
    pub worker_count: usize,
    pub upstreams: HashMap<&'a str, Arc<Upstream>>,
    pub(super) rate_limits: BTreeMap<&'a str, Arc<RateLimit>>,
    pub(super) dependencies: BTreeMap<&'a str, Arc<Dependency>>,
    pub(super) ip_lists_by_path: HashMap<PathBuf, Arc<IpRangeSet>>,
    pub(super) source: &'a ConfigSource,
    pub(super) watched_files: Vec<PathBuf>,
    pub(super) auth_upstreams: Vec<Arc<Upstream>>,
    pub(super) certificates: Vec<CertificateFile>,
    pub(super) previous_certificates: &'a [CertificateFile],
}

impl RuntimeConfigBuilder<'_> {
    /// Resolves `path`, and registers the file so that a change to it triggers a reload.
    pub(crate) fn watch_file(&mut self, path: &Path) -> PathBuf {
        self.watched_files.push(self.resolve_path(path));
        self.resolve_path(path)
    }

    pub(crate) fn resolve_path(&self, path: &Path) -> PathBuf {
        self.source.resolve_path(path)
    }

    pub(crate) fn resolve_rate_limits(
        &self,
        names: &SpannedValue<OneOrMany<config::ResourceName>>,
    ) -> Result<Vec<Arc<RateLimit>>, Diagnostic> {
        resolve_names(&self.rate_limits, names, "limit", "limits")
    }

    pub(crate) fn resolve_dependencies(
        &self,
        names: &SpannedValue<OneOrMany<config::ResourceName>>,
    ) -> Result<Vec<Arc<Dependency>>, Diagnostic> {
        resolve_names(&self.dependencies, names, "dependency", "dependencies")
    }

    /// Finds the dependency node whose `host:port` is `address`.
    pub(crate) fn resolve_node(
        &self,
        address: &SpannedValue<String>,
    ) -> Result<Arc<Node>, Diagnostic> {
        let node = self.dependencies.values().find_map(|dependency| dependency.find_node(address));
        node.cloned().ok_or_else(|| {
            let help = "give the host and port of one of the `nodes` of a [dependency]";
            address.to_diagnostic("no dependency has this replica", help)
        })
    }

    pub(crate) fn resolve_upstream(
        &self,
        name: &SpannedValue<config::ResourceName>,
    ) -> Result<Arc<Upstream>, Diagnostic> {
        self.upstreams.get(name.0.as_str()).cloned().ok_or_else(|| {
            let names = self.config.upstream.keys().map(|name| name.0.as_str());
            name.to_diagnostic(
                "no upstream has this name",
                config::suggest_name(&name.0, names, "upstreams"),
            )
        })
    }
}

fn resolve_names<T>(
    resources: &BTreeMap<&str, Arc<T>>,
    names: &SpannedValue<OneOrMany<config::ResourceName>>,
    singular_noun: &str,
    plural_noun: &str,
) -> Result<Vec<Arc<T>>, Diagnostic> {
    let resolve_name = |config::ResourceName(name): &config::ResourceName| {
        resources.get(name.as_str()).cloned().ok_or_else(|| {
            let help = config::suggest_name(name, resources.keys().copied(), plural_noun);
            names.to_diagnostic(format!("no {singular_noun} is named `{name}`"), help)
        })
    };
    names.iter().map(resolve_name).collect()
}
