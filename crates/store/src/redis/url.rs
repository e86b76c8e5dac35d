//! Parser for Redis URLs: standalone, Sentinel and Cluster.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

const REDIS_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;

/// Address and credentials of a Redis deployment. `Display` and `Debug` omit the passwords.
///
/// ```text
/// redis://[[user]:password@]host[:port][/database]
/// redis+sentinel://[[user]:password@]host,host/service[/database][?sentinel_password=…]
/// redis+cluster://[[user]:password@]host,host
/// ```
///
/// The scheme `rediss` instead of `redis` enables TLS.
#[derive(Clone, PartialEq, Eq)]
pub struct Url {
    pub(super) topology: Topology,
    pub(super) uses_tls: bool,
    pub(super) hosts: Vec<Address>,
    pub(super) credentials: Credentials,
    pub(super) sentinel_credentials: Credentials,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Topology {
    Standalone,
    Sentinel { service: String },
    Cluster,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Credentials {
    pub(super) user: Option<String>,
    pub(super) password: Option<String>,
    pub(super) database: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Address {
    pub(super) host: String,
    pub(super) port: u16,
}

/// Error from parsing a [`Url`]. It never quotes the input, which may contain a password.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct UrlError(&'static str);

const INVALID_SCHEME: UrlError =
    UrlError("must start with redis://, redis+sentinel:// or redis+cluster:// (rediss for TLS)");
const INVALID_HOST: UrlError =
    UrlError("each host must be a host name or an IP address, with an optional port");
const MULTIPLE_HOSTS: UrlError =
    UrlError("multiple hosts require redis+sentinel:// or redis+cluster://");
const MISSING_SERVICE: UrlError =
    UrlError("the name of the Sentinel service must follow the hosts");
const INVALID_DATABASE: UrlError = UrlError("the database must be a number, and 0 in a Cluster");
const UNKNOWN_OPTION: UrlError =
    UrlError("the only options are sentinel_user and sentinel_password");
const INVALID_ENCODING: UrlError =
    UrlError("percent-encode any / ? @ or & in a password, as UTF-8");

impl FromStr for Url {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        let (scheme, remainder) = text.split_once("://").ok_or(INVALID_SCHEME)?;
        let (remainder, query) = split_optional(remainder, '?');
        let (authority, path) = split_optional(remainder, '/');
        // Otherwise part of a password could be parsed as a host, and be displayed.
        if path.contains('@') || query.contains('@') {
            return Err(INVALID_ENCODING);
        }
        let (uses_tls, scheme_suffix) = match scheme.strip_prefix("rediss") {
            Some(suffix) => (true, suffix),
            None => (false, scheme.strip_prefix("redis").ok_or(INVALID_SCHEME)?),
        };
        let (topology, default_port, database) = match scheme_suffix {
            "" => (Topology::Standalone, REDIS_PORT, path),
            "+cluster" => (Topology::Cluster, REDIS_PORT, path),
            "+sentinel" => {
                let (service, database) = split_optional(path, '/');
                let service = decode_component(service)?.ok_or(MISSING_SERVICE)?;
                (Topology::Sentinel { service }, SENTINEL_PORT, database)
            }
            _ => return Err(INVALID_SCHEME),
        };
        let (user_info, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let hosts =
            hosts.split(',').map(|host| Address::parse(host, default_port).ok_or(INVALID_HOST));
        let hosts = hosts.collect::<Result<Vec<_>, _>>()?;
        let database =
            if database.is_empty() { 0 } else { database.parse().or(Err(INVALID_DATABASE))? };
        match topology {
            Topology::Standalone if hosts.len() > 1 => return Err(MULTIPLE_HOSTS),
            Topology::Cluster if database != 0 => return Err(INVALID_DATABASE),
            _ => {}
        }
        let (user, password) = user_info.split_once(':').unwrap_or(("", user_info));
        let credentials = Credentials {
            user: decode_component(user)?,
            password: decode_component(password)?,
            database,
        };
        Ok(Self {
            topology,
            uses_tls,
            hosts,
            credentials,
            sentinel_credentials: parse_sentinel_credentials(query)?,
        })
    }
}

fn parse_sentinel_credentials(query: &str) -> Result<Credentials, UrlError> {
    let mut credentials = Credentials::default();
    for option in query.split_terminator('&') {
        match split_optional(option, '=') {
            ("sentinel_user", user) => credentials.user = decode_component(user)?,
            ("sentinel_password", password) => credentials.password = decode_component(password)?,
            _ => return Err(UNKNOWN_OPTION),
        }
    }
    Ok(credentials)
}

/// The second part is empty if `text` does not contain `delimiter`.
fn split_optional(text: &str, delimiter: char) -> (&str, &str) {
    text.split_once(delimiter).unwrap_or((text, ""))
}

/// Percent-decodes `text`. Returns `None` if it is empty.
fn decode_component(text: &str) -> Result<Option<String>, UrlError> {
    let text = percent_decode_str(text).decode_utf8().or(Err(INVALID_ENCODING))?;
    Ok((!text.is_empty()).then(|| text.into_owned()))
}

impl Address {
    fn parse(text: &str, default_port: u16) -> Option<Self> {
        let (host, port) = match text.strip_prefix('[') {
            Some(bracketed) => bracketed.split_once(']')?,
            None => text.split_at(text.find(':').unwrap_or(text.len())),
        };
        let port = match port {
            "" => default_port,
            _ => port.strip_prefix(':')?.parse().ok()?,
        };
        let is_host_character =
            |character: char| character.is_ascii_alphanumeric() || ".-_:".contains(character);
        let is_valid = !host.is_empty() && host.chars().all(is_host_character);
        is_valid.then(|| Self { host: host.into(), port })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts = self.hosts.iter().map(Address::to_string).collect::<Vec<_>>().join(",");
        f.write_str(if self.uses_tls { "rediss" } else { "redis" })?;
        match &self.topology {
            Topology::Standalone => write!(f, "://{hosts}")?,
            Topology::Sentinel { service } => write!(f, "+sentinel://{hosts}/{service}")?,
            Topology::Cluster => write!(f, "+cluster://{hosts}")?,
        }
        match self.credentials.database {
            0 => Ok(()),
            database => write!(f, "/{database}"),
        }
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
