//! The pieces of fixes that both the cluster's checks and the advice for webhooks use.

use std::collections::BTreeSet;
use std::net::IpAddr;

use hookway_base::text::shell_word;
use hookway_cluster::proxy_env::ProxyEnv;
use ipnet::IpNet;

use crate::api_server::distributions::settings_location;
use crate::dial_plan::Dial;
use crate::observations::Observations;

pub(crate) const INSTALL_HOST: &str = "sudo hookway install host";
pub(crate) const START_HOST: &str = "sudo systemctl start hookway";
pub(crate) const INSTALL_AGENT: &str = "sudo hookway install agent";

/// The fix that extends `NO_PROXY`, so that Services, pods and `dials` bypass `HTTPS_PROXY`.
pub(crate) fn extend_no_proxy(observations: &Observations<'_>, dials: &[Dial]) -> Vec<String> {
    let proxy = observations.dial_settings.proxy_env.as_ref();
    let current = proxy.map_or("", |proxy| &proxy.no_proxy);
    let mut entries: Vec<String> =
        current.split(',').map(str::trim).filter(|entry| !entry.is_empty()).map(Into::into).collect();

    let mut additions = vec![".svc".into(), format!(".svc.{}", observations.domain)];
    if let Some(server) = observations.api_server {
        let service_cidrs = server.flag("service-cluster-ip-range").unwrap_or(DEFAULT_SERVICE_CIDR);
        additions.extend(service_cidrs.split(',').map(String::from));
    }
    let pod_cidrs: Vec<IpNet> = observations.inventory.pod_cidrs.iter().filter_map(|cidr| cidr.parse().ok()).collect();
    additions.extend(IpNet::aggregate(&pod_cidrs).iter().map(ToString::to_string));
    for addition in additions {
        if !entries.contains(&addition) {
            entries.push(addition);
        }
    }

    // Some CNIs give pods addresses outside the Nodes' CIDRs. Those, and the hosts of URLs, are listed one by one.
    let mut still_proxied = BTreeSet::new();
    if let Some(proxy) = proxy {
        let extended = ProxyEnv { no_proxy: entries.join(","), ..proxy.clone() };
        let proxied = dials.iter().filter(|dial| extended.applies_to(&dial.host, dial.port));
        still_proxied.extend(proxied.map(|dial| dial.host.clone()));
    }
    let lacks_pod_cidr = pod_cidrs.is_empty() || still_proxied.iter().any(|host| host.parse::<IpAddr>().is_ok());
    entries.extend(still_proxied);

    let reminder = if lacks_pod_cidr { ", with the pod CIDR added," } else { "" };
    vec![
        format!("# In {}, set this{reminder} and restart the API server:", api_server_definition(observations)),
        format!("NO_PROXY={}", shell_word(&entries.join(","))),
    ]
}

/// Names the file in which an operator changes the API server's settings.
pub(crate) fn api_server_definition(observations: &Observations<'_>) -> String {
    if let Some(location) = observations.api_server.and_then(settings_location) {
        return location.into();
    }
    match observations.api_server.and_then(|server| server.definition.as_ref()) {
        Some(path) => path.display().to_string(),
        None => "the API server's unit or manifest".into(),
    }
}

/// The API server's default for `--service-cluster-ip-range`.
const DEFAULT_SERVICE_CIDR: &str = "10.0.0.0/24";
