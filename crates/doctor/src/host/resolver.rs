//! This host's resolver configuration, which explains why it does not resolve the cluster's names.

use std::net::IpAddr;
use std::path::Path;

use hookway_base::host::nameservers;

use crate::api_server::ApiServer;

/// The parts of `resolv.conf` and `nsswitch.conf` that decide where a lookup goes.
#[derive(Default)]
pub(crate) struct ResolverConfig {
    nameservers: Vec<IpAddr>,
    /// The API server's nameservers. They can differ from the host's, because a pod keeps the copy of `resolv.conf`
    /// that it started with.
    api_server_nameservers: Vec<IpAddr>,
    nsswitch: String,
}

impl ResolverConfig {
    /// Reads the host's files, and the API server's `resolv.conf`. A file that cannot be read counts as empty.
    pub(crate) fn read(server: &ApiServer) -> Self {
        let read = |path: &Path| hookway_base::files::read_text(path).unwrap_or_default();
        Self {
            nameservers: nameservers(&read(Path::new(RESOLV_CONF))).collect(),
            api_server_nameservers: nameservers(&read(&server.host_path(RESOLV_CONF))).collect(),
            nsswitch: read(Path::new("/etc/nsswitch.conf")),
        }
    }

    /// Lists the reasons why a lookup of the cluster name `name` does not reach the DNS server at `dns`.
    pub(crate) fn obstacles(&self, name: &str, dns: IpAddr) -> Vec<String> {
        let mut obstacles = Vec::new();
        if name.trim_end_matches('.').ends_with(".local") && self.stops_at_mdns() {
            obstacles.push("/etc/nsswitch.conf sends .local names to mDNS and stops there ([NOTFOUND=return])".into());
        }
        if self.nameservers.contains(&IpAddr::from(SYSTEMD_RESOLVED_STUB)) {
            obstacles.push(format!("systemd-resolved does not route it to {dns}"));
        } else if self.nameservers.first() != Some(&dns) {
            obstacles.push(format!("the first nameserver in {RESOLV_CONF} is not {dns}"));
        }
        obstacles
    }

    /// The API server's first nameserver, if that differs from the host's, which is the one that the doctor asks.
    pub(crate) fn differing_api_server_nameserver(&self) -> Option<IpAddr> {
        self.api_server_nameservers.first().copied().filter(|first| self.nameservers.first() != Some(first))
    }

    /// Whether `nsswitch.conf` ends the lookup of a `.local` name at mDNS, before DNS is asked.
    pub(crate) fn stops_at_mdns(&self) -> bool {
        let hosts_line = self.nsswitch.lines().find_map(|line| line.trim().strip_prefix("hosts:")).unwrap_or_default();
        let before_dns: Vec<_> = hosts_line
            .split_whitespace()
            .take_while(|source| !["dns", "resolve"].contains(source))
            .map(str::to_lowercase)
            .collect();
        before_dns.windows(2).any(|pair| pair[0].starts_with("mdns") && pair[1].contains("notfound=return"))
    }
}

const RESOLV_CONF: &str = "/etc/resolv.conf";
const SYSTEMD_RESOLVED_STUB: [u8; 4] = [127, 0, 0, 53];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mdns_is_an_obstacle_only_for_local_names_and_only_ahead_of_dns() {
        let dns = IpAddr::from([127, 0, 0, 153]);
        let count_obstacles = |hosts: &str, name| {
            let resolver = ResolverConfig {
                nameservers: vec![dns],
                api_server_nameservers: Vec::new(),
                nsswitch: format!("# x\nhosts: {hosts}\n"),
            };
            resolver.obstacles(name, dns).len()
        };
        assert_eq!(count_obstacles("files mdns4_minimal [NOTFOUND=return] dns", "a.b.svc.cluster.local"), 1);
        assert_eq!(count_obstacles("files mdns4_minimal [NOTFOUND=return] dns", "a.b.svc"), 0);
        assert_eq!(count_obstacles("files dns mdns4_minimal [NOTFOUND=return]", "a.b.svc.cluster.local"), 0);
    }
}
