//! `seawall init`: writes a minimal config file.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;
use seawall_gateway::{
    DEFAULT_ADMIN, DEFAULT_CONFIG_FILE, DEFAULT_LISTEN, EndpointAddress, ListenAddress,
};

#[derive(clap::Args)]
pub(crate) struct InitArguments {
    /// Endpoints of the upstream
    #[arg(value_name = "URL", required = true)]
    endpoints: Vec<EndpointAddress>,
    /// Config file to create. It must not exist
    #[arg(short = 'c', long = "config", value_name = "FILE", default_value = DEFAULT_CONFIG_FILE)]
    file: PathBuf,
    /// Listen address for clients
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_LISTEN)]
    listen: ListenAddress,
    /// Listen address for the dashboard, probes and metrics
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ADMIN)]
    admin: ListenAddress,
}

pub(crate) fn run(
    out: &mut impl Write,
    InitArguments { endpoints, file: path, listen, admin }: &InitArguments,
) -> anyhow::Result<()> {
    let endpoint_array =
        toml::Value::from(endpoints.iter().map(ToString::to_string).collect::<Vec<_>>());
    let send_host = if endpoints.iter().any(EndpointAddress::is_https) {
        "send_host = \"endpoint\"\n"
    } else {
        ""
    };
    let config = format!(
        include_str!("init.toml"),
        listen = toml::Value::from(listen.to_string()),
        admin = toml::Value::from(admin.to_string()),
        endpoints = endpoint_array,
        send_host = send_host
    );
    let file_name = path.display();
    let mut file = File::create_new(path)
        .with_context(|| format!("cannot write {file_name}; specify another file with -c"))?;
    file.write_all(config.as_bytes())?;
    Ok(writeln!(
        out,
        "Wrote {file_name}. Next:\n  seawall run -c {file_name}\n  seawall ctl -c {file_name} open"
    )?)
}
