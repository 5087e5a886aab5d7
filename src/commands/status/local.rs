//! Finding the admin server of the Hookway that runs on this machine.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use hookway_base::net::http::get_json;
use hookway_cluster::well_known::{AGENT_ADMIN_PORT, DEFAULT_ADMIN_PORT};
use serde_json::Value;

use crate::settings::Settings;

/// The configuration file that `hookway install host` writes.
pub(in crate::commands) const HOST_CONFIG: &str = "/etc/hookway/config.yaml";

/// Fetches `/status` from the first of the [`admin_addresses`] at which Hookway answers.
pub(super) async fn fetch_first(settings: &Settings) -> Result<Value> {
    let mut addresses = admin_addresses(settings);
    // A control-plane host can have an agent too, which must not answer for a gateway that has stopped.
    if Path::new(HOST_CONFIG).exists() {
        addresses.truncate(1);
    }
    let Some((first, others)) = addresses.split_first() else {
        bail!("the status comes from the admin server, which is off; give its address with --admin-listen");
    };
    let mut result = fetch(*first).await;
    for address in others {
        if result.is_err() {
            result = fetch(*address).await.or(result);
        }
    }
    if result.is_err() && !others.is_empty() && Path::new(AGENT_UNIT).exists() {
        bail!("the agent on this node does not answer at {}; see `systemctl status hookway-agent`", others[0]);
    }
    result
}

/// The address in `--admin-listen` and, if that is the default, those at which agents and relays are installed.
pub(in crate::commands) fn admin_addresses(settings: &Settings) -> Vec<SocketAddr> {
    let Some(mut address) = settings.admin_listen.address() else { return Vec::new() };
    let on_loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    if address == on_loopback(DEFAULT_ADMIN_PORT) && !settings.is_admin_listen_typed {
        return [DEFAULT_ADMIN_PORT, AGENT_ADMIN_PORT, RELAY_ADMIN_PORT].map(on_loopback).into();
    }
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    vec![address]
}

/// Fetches `/status` from `address`.
pub(in crate::commands) async fn fetch(address: SocketAddr) -> Result<Value> {
    const REMEDY: &str = "start Hookway on this host, or give the --admin-listen or --config that it runs with, or use \
                          --cluster";
    let reply = match get_json(address, "/status").await {
        Ok(reply) => reply,
        Err(problem) => bail!("no status from {address}: {problem}; {REMEDY}"),
    };
    ensure!(reply["roles"].is_array(), "what listens on {address} is not Hookway; {REMEDY}");
    Ok(reply)
}

const AGENT_UNIT: &str = "/etc/systemd/system/hookway-agent.service";
const RELAY_ADMIN_PORT: u16 = 15022;
