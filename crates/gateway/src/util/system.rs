//! Services of the operating system: the host name, random secrets and files.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::config::ListenAddress;

pub(crate) fn get_host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub(crate) fn generate_secret() -> String {
    let mut secret = [0; 32];
    aws_lc_rs::rand::fill(&mut secret).expect("the system RNG is available");
    const_hex::encode(secret)
}

/// systemd's STATE_DIRECTORY, or else a directory under XDG_STATE_HOME that is named after
/// `admin_address`, so that two gateways on one host do not share one.
pub(crate) fn get_default_state_path(admin_address: &ListenAddress) -> Option<PathBuf> {
    let read_variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    if let Some(directories) = read_variable("STATE_DIRECTORY") {
        return std::env::split_paths(&directories).next();
    }
    let get_default_base = || Some(std::env::home_dir()?.join(".local/state"));
    let base = read_variable("XDG_STATE_HOME").map(PathBuf::from).or_else(get_default_base)?;
    Some(base.join("seawall").join(admin_address.to_string().replace([':', '/'], "_")))
}

/// Writes a temporary file with mode 0600 and renames it, so readers never see partial contents.
pub(crate) fn write_atomically(directory: &Path, name: &str, line: &str) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    writeln!(file, "{line}")?;
    file.as_file().sync_all()?;
    file.persist(directory.join(name))?;
    Ok(())
}
