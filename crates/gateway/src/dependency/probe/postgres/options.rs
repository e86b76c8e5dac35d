//! Connection options, from the URL and then from libpq's environment variables and password file.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::bail;
use seawall_wire::Socket;
use tokio::net::TcpStream;
use tokio_postgres::Config;
use tokio_postgres::config::SslMode;

use crate::config::dependency::NodeUrl;
use crate::dependency::Node;
use crate::dependency::probe::tls::{TlsMode, TlsOptions};
use crate::dependency::probe::{self, get_database, get_option, get_password, get_user};

pub(in crate::dependency::probe) const TLS_OPTIONS: [&str; 9] = [
    "sslmode",
    "ssl-mode",
    "sslrootcert",
    "ssl-root-cert",
    "ssl-ca",
    "sslcert",
    "ssl-cert",
    "sslkey",
    "ssl-key",
];

pub(in crate::dependency::probe) struct Options {
    pub(super) tls: TlsOptions,
    login: Config,
    /// A name, an IP address, or the directory of a Unix socket.
    host: String,
    host_address: Option<std::net::IpAddr>,
    port: u16,
    /// `host`, `hostaddr` or `port` in the query send the probe elsewhere than the node's address.
    is_redirected: bool,
}

impl Options {
    pub(in crate::dependency::probe) fn from_url(url: &NodeUrl) -> anyhow::Result<Self> {
        let tls = parse_tls_options(url)?;
        let mut login = Config::new();
        login.application_name("seawall").ssl_mode(match tls.mode {
            TlsMode::Disable => SslMode::Disable,
            TlsMode::Prefer => SslMode::Prefer,
            TlsMode::Require | TlsMode::VerifyCa | TlsMode::VerifyFull => SslMode::Require,
        });
        let get = |name, from_url: Option<String>, variable| {
            get_option(url, &[name]).or(from_url).or_else(|| env::var(variable).ok())
        };
        if let Some(user) = get("user", get_user(url), "PGUSER") {
            login.user(user);
        }
        if let Some(password) = get("password", get_password(url), "PGPASSWORD") {
            login.password(password);
        }
        if let Some(database) = get("dbname", get_database(url), "PGDATABASE") {
            login.dbname(database);
        }
        let settings = url.secret_url.query_pairs().filter_map(|(name, value)| {
            let setting = name.strip_prefix("options[")?.strip_suffix(']')?;
            Some(format!("-c {setting}={}", value.replace('\\', "\\\\").replace(' ', "\\ ")))
        });
        let server_options: Vec<_> =
            get("options", None, "PGOPTIONS").into_iter().chain(settings).collect();
        if !server_options.is_empty() {
            login.options(server_options.join(" "));
        }
        let host = get_option(url, &["host"]);
        let url_host = probe::decode_component(url.secret_url.host_str().unwrap_or_default());
        let host = host.or(url_host.starts_with('/').then_some(url_host));
        let host_address = get_option(url, &["hostaddr"]).map(|text| text.parse()).transpose()?;
        let port = get_option(url, &["port"]).map(|text| text.parse()).transpose()?;
        Ok(Self {
            tls,
            login,
            is_redirected: host.is_some() || host_address.is_some() || port.is_some(),
            host: host.unwrap_or(url.host.clone()),
            host_address,
            port: port.unwrap_or(url.port),
        })
    }

    fn is_unix_socket(&self) -> bool {
        self.host.starts_with('/')
    }

    pub(super) fn server_name(&self) -> &str {
        if self.is_unix_socket() { "localhost" } else { &self.host }
    }

    pub(super) async fn connect(&self, node: &Node) -> io::Result<Socket> {
        Ok(match self.host_address {
            _ if !self.is_redirected => probe::connect(node).await?.into(),
            Some(address) => TcpStream::connect((address, self.port)).await?.into(),
            None if self.is_unix_socket() => {
                probe::connect_unix(format!("{}/.s.PGSQL.{}", self.host, self.port)).await?
            }
            None => TcpStream::connect((self.host.as_str(), self.port)).await?.into(),
        })
    }

    /// The login, with a password from the password file if it has none.
    pub(super) async fn load_login(&self) -> anyhow::Result<Config> {
        let mut login = self.login.clone();
        let default_path = || Some(env::home_dir()?.join(".pgpass"));
        if login.get_password().is_none()
            && let Some(path) = env::var_os("PGPASSFILE").map(PathBuf::from).or_else(default_path)
            && let Some(text) =
                tokio::task::spawn_blocking(move || read_private_file(&path)).await?
        {
            let user = login.get_user().unwrap_or_default();
            let database = login.get_dbname().unwrap_or(user);
            let keys = [self.server_name(), &self.port.to_string(), database, user];
            if let Some(password) = find_password(&text, keys) {
                login.password(password);
            }
        }
        Ok(login)
    }
}

fn parse_tls_options(url: &NodeUrl) -> anyhow::Result<TlsOptions> {
    let get = |names, variable| get_option(url, names).or_else(|| env::var(variable).ok());
    let get_path = |names, variable| get(names, variable).filter(|path| !path.is_empty());
    let ca = get_path(&["sslrootcert", "ssl-root-cert", "ssl-ca"], "PGSSLROOTCERT");
    let is_system_ca = ca.as_deref() == Some("system");
    let mode = get(&["sslmode", "ssl-mode"], "PGSSLMODE").map(|mode| mode.to_ascii_lowercase());
    let mode = match mode.as_deref() {
        None | Some("verify-full") if is_system_ca => TlsMode::VerifyFull,
        _ if is_system_ca => bail!("sslrootcert=system requires sslmode=verify-full"),
        Some("allow") if ca.is_none() => TlsMode::Disable,
        Some("disable") => TlsMode::Disable,
        None | Some("allow" | "prefer") => TlsMode::Prefer,
        Some("require") => TlsMode::Require,
        Some("verify-ca") => TlsMode::VerifyCa,
        Some("verify-full") => TlsMode::VerifyFull,
        Some(mode) => bail!("unknown sslmode={mode}"),
    };
    Ok(TlsOptions {
        mode,
        ca_file: ca.filter(|_| !is_system_ca).map(Into::into),
        cert_file: get_path(&["sslcert", "ssl-cert"], "PGSSLCERT").map(Into::into),
        key_file: get_path(&["sslkey", "ssl-key"], "PGSSLKEY").map(Into::into),
    })
}

/// Like libpq, it ignores a file to which the group or other users have access.
fn read_private_file(path: &Path) -> Option<String> {
    use std::os::unix::fs::MetadataExt;

    fs::metadata(path)
        .ok()
        .filter(|metadata| metadata.is_file() && metadata.mode() & 0o077 == 0)?;
    let bytes =
        seawall_text::read_bytes(fs::File::open(path).ok()?, seawall_text::MAX_DOCUMENT_BYTES);
    String::from_utf8(bytes.ok()?).ok()
}

/// The password of the first `host:port:database:user:password` line that matches `keys`.
fn find_password(text: &str, keys: [&str; 4]) -> Option<String> {
    text.lines().filter(|line| !line.starts_with('#')).find_map(|line| {
        let mut characters = line.chars();
        let mut read_field = || {
            let mut field = String::new();
            while let Some(character) = characters.next().filter(|&character| character != ':') {
                field.extend(if character == '\\' { characters.next() } else { Some(character) });
            }
            field
        };
        keys.iter().all(|key| ["*", key].contains(&read_field().as_str())).then(read_field)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_matching_line_of_a_password_file_gives_the_unescaped_password() {
        let text = "# db:*:*:*:comment\ndb:5433:*:*:other\ndb:*:shop:probe:a\\:b\\\\\n*:*:*:*:last";
        assert_eq!(find_password(text, ["db", "5432", "shop", "probe"]).unwrap(), "a:b\\");
        assert_eq!(find_password(text, ["db", "5432", "shop", "app"]).unwrap(), "last");
    }
}
