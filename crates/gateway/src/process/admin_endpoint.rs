//! Finds the admin address and token of a running gateway, for the command line.

use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::config::{ConfigSource, DEFAULT_ADMIN, ListenAddress, parse_literal};
use crate::process::state_directory;

/// The state directory of a systemd unit with `StateDirectory=seawall`.
const SYSTEMD_STATE_DIRECTORY: &str = "/var/lib/seawall";

/// The address and token of a gateway's admin API.
pub struct AdminEndpoint {
    /// The listen address of the admin port.
    pub address: ListenAddress,
    /// The admin token.
    pub token: String,
}

impl AdminEndpoint {
    /// The address is `admin_address`, else the one in `config_file`, else the default. The token
    /// is `SEAWALL_TOKEN`, else the one in the state directory.
    pub fn discover(
        config_file: Option<&Path>,
        admin_address: Option<ListenAddress>,
    ) -> anyhow::Result<Self> {
        let settings =
            config_file.map(|file| ConfigSource::read(file)?.parse_admin_settings()).transpose()?;
        let settings = settings.unwrap_or_default();
        let address =
            admin_address.or(settings.address).unwrap_or_else(|| parse_literal(DEFAULT_ADMIN));
        let state_directories: Vec<PathBuf> = match settings.state_directory {
            Some(directory) => vec![directory],
            None => crate::util::system::get_default_state_path(&address)
                .into_iter()
                .chain([SYSTEMD_STATE_DIRECTORY.into()])
                .collect(),
        };
        let read_token = |directory: &PathBuf| {
            let path = directory.join(state_directory::ADMIN_TOKEN_FILE);
            seawall_text::read_file(&path, seawall_text::MAX_DOCUMENT_BYTES).ok()
        };
        let token = std::env::var("SEAWALL_TOKEN")
            .ok()
            .or_else(|| state_directories.iter().find_map(read_token));
        let token = token.with_context(|| {
            format!(
                "cannot read {}. Has a gateway run at {address}? \
                 Name its config with -c, run this as its user, or set SEAWALL_TOKEN",
                state_directories[0].join(state_directory::ADMIN_TOKEN_FILE).display()
            )
        })?;
        Ok(Self { address, token: token.trim().into() })
    }
}
