//! The settings of a route that serves files.

use std::path::PathBuf;

use super::RuntimeConfigBuilder;
use super::path_rewrite::PathRewrite;
use crate::config::{self, Diagnostic, ScalarOrTable, SpannedValue, StaticFilesConfig};

pub(crate) struct StaticFiles {
    pub root: PathBuf,
    /// Relative to `root`.
    pub fallback: Option<PathBuf>,
    /// Maps a request's path to one that is relative to `root`.
    pub path_rewrite: PathRewrite,
    /// Whether only authenticated clients may have the files.
    pub is_private: bool,
}

impl StaticFiles {
    pub(super) fn build(
        settings: &SpannedValue<ScalarOrTable<PathBuf, StaticFilesConfig>>,
        route: &config::RouteConfig,
        builder: &RuntimeConfigBuilder<'_>,
    ) -> Result<Self, Diagnostic> {
        let root = builder.resolve_path(&settings.root);
        if !root.is_dir() {
            let help = "`root` is a directory, relative to the config's";
            return Err(
                settings.to_diagnostic(format!("{} is not a directory", root.display()), help)
            );
        }
        let fallback =
            settings.fallback.as_ref().map(|name| PathBuf::from(name.trim_start_matches('/')));
        if let Some(fallback) = &fallback
            && (fallback.iter().any(|name| name == "..") || !root.join(fallback).is_file())
        {
            let message = format!("{} is not a file in {}", fallback.display(), root.display());
            return Err(settings.to_diagnostic(message, "`fallback` is relative to `root`"));
        }
        Ok(Self {
            root,
            fallback,
            path_rewrite: PathRewrite::build(route, true)?
                .expect("the prefix is stripped by default"),
            is_private: route.forward_auth.is_some() || route.require_jwt,
        })
    }
}
