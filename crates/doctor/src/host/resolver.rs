//! Why a host's resolver does not know the cluster's names.

use std::net::IpAddr;
use std::path::Path;

use hookway_base::host::nameservers;

use crate::api_server::ApiServer;

#[derive(Default)]
pub(crate) struct Resolver {
    nameservers: Vec<IpAddr>,
    /// Those of an API server in a pod, which keeps the copy that it was started with.
    api_servers: Vec<IpAddr>,
    nsswitch: String,
}

impl Resolver {
    pub(crate) fn read(server: &ApiServer) -> Self {
        let read = |path: &Path| hookway_base::yaml::read_text(path).unwrap_or_default();
        Self {
            nameservers: nameservers(&read(Path::new(RESOLV_CONF))).collect(),
            api_servers: nameservers(&read(&server.file(RESOLV_CONF))).collect(),
            nsswitch: read(Path::new("/etc/nsswitch.conf")),
        }
    }

    /// What keeps a look-up of `name`, one of the cluster's, from reaching the server at `dns`.
    pub(crate) fn obstacles(&self, name: &str, dns: IpAddr) -> Vec<String> {
        let mut obstacles = Vec::new();
        if name.trim_end_matches('.').ends_with(".local") && self.stops_at_mdns() {
            obstacles.push("/etc/nsswitch.conf sends .local names to mDNS and stops there ([NOTFOUND=return])".into());
        }
        if self.uses_systemd_resolved() {
            obstacles.push(format!("systemd-resolved does not route it to {dns}"));
        } else if self.nameservers.first() != Some(&dns) {
            obstacles.push(format!("the first nameserver in {RESOLV_CONF} is not {dns}"));
        }
        obstacles
    }

    /// The API server's nameserver, if it is not the one that answered the doctor.
    pub(crate) fn other_nameserver(&self) -> Option<IpAddr> {
        self.api_servers.first().copied().filter(|first| self.nameservers.first() != Some(first))
    }

    pub(crate) fn uses_systemd_resolved(&self) -> bool {
        self.nameservers.contains(&IpAddr::from([127, 0, 0, 53]))
    }

    pub(crate) fn stops_at_mdns(&self) -> bool {
        let sources = self.nsswitch.lines().find_map(|line| line.trim().strip_prefix("hosts:")).unwrap_or_default();
        let before_dns = sources.split_whitespace().take_while(|source| !["dns", "resolve"].contains(source));
        let words = Vec::from_iter(before_dns.map(str::to_lowercase));
        words.windows(2).any(|pair| pair[0].starts_with("mdns") && pair[1].contains("notfound=return"))
    }
}

const RESOLV_CONF: &str = "/etc/resolv.conf";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mdns_is_an_obstacle_only_for_local_names_and_only_ahead_of_dns() {
        let dns = IpAddr::from([127, 0, 0, 153]);
        let count = |hosts: &str, name| {
            let resolver = Resolver {
                nameservers: vec![dns],
                api_servers: Vec::new(),
                nsswitch: format!("# x\nhosts: {hosts}\n"),
            };
            resolver.obstacles(name, dns).len()
        };
        assert_eq!(count("files mdns4_minimal [NOTFOUND=return] dns", "a.b.svc.cluster.local"), 1);
        assert_eq!(count("files mdns4_minimal [NOTFOUND=return] dns", "a.b.svc"), 0);
        assert_eq!(count("files dns mdns4_minimal [NOTFOUND=return]", "a.b.svc.cluster.local"), 0);
    }
}
