//! The dials that an API server makes to call a webhook, worked out as it does.

use std::fmt;
use std::net::IpAddr;

use hookway_cluster::{Key, Readiness, ServiceType, Snapshot};

use crate::api_server::ApiServer;
use crate::api_server::egress::{EgressSelections, EgressTransport};
use crate::api_server::proxy_env::ProxyEnv;
use crate::finding::{Code, some_of};
use crate::report::CallStage;
use crate::webhook::{Target, Webhook, WebhookType};

/// The settings that decide an API server's way out.
#[derive(Default)]
pub(crate) struct DialSettings {
    /// `None` if its flags are unknown.
    pub(crate) dials_endpoints: Option<bool>,
    pub(crate) egress: EgressSelections,
    pub(crate) proxy: Option<ProxyEnv>,
}

#[derive(Default)]
pub(crate) struct DialPlan {
    /// The steps that the objects alone show to be in order.
    pub(crate) passed: Vec<(CallStage, String)>,
    /// What stops the call before any dial.
    pub(crate) fault: Option<(Code, String)>,
    /// What the API server itself dials.
    pub(crate) dials: Vec<Dial>,
    /// The endpoints behind a ClusterIP. It does not dial them, but its calls end up there.
    pub(crate) behind: Vec<Dial>,
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Dial {
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) server_name: String,
    pub(crate) egress: EgressTransport,
    pub(crate) by_proxy_env: bool,
    /// Where an endpoint is.
    pub(crate) node: Option<Key>,
}

impl DialSettings {
    pub(crate) fn of(server: &ApiServer) -> Self {
        Self {
            dials_endpoints: Some(server.dials_endpoints()),
            egress: EgressSelections::of(server),
            proxy: ProxyEnv::of(server),
        }
    }
}

pub(crate) fn plan(webhook: &Webhook, snapshot: &Snapshot, routing: &DialSettings) -> DialPlan {
    let is_aggregated = matches!(webhook.purpose, WebhookType::Aggregation { .. });
    let is_proxied = |host: &str, port| routing.proxy.as_ref().is_some_and(|proxy| proxy.takes(host, port));
    let dial = |host: String, port, node| Dial {
        // A request to an aggregated API is for the address, and one to a webhook is for the name.
        by_proxy_env: is_aggregated && is_proxied(&host, port),
        server_name: webhook.server_name(),
        egress: if webhook.service().is_some() { &routing.egress.cluster } else { &routing.egress.control_plane }
            .clone(),
        host,
        port,
        node,
    };
    let mut plan = DialPlan::default();
    match &webhook.target {
        Target::Url { host, port } => plan.dials.push(dial(host.clone(), *port, None)),
        Target::Service { key, port } => {
            plan.fault = plan.resolve(key, *port, snapshot, routing.dials_endpoints, &dial).err()
        }
    }
    if plan.fault.is_none() && !is_aggregated && is_proxied(&webhook.server_name(), webhook.port()) {
        plan.dials = vec![Dial { by_proxy_env: true, ..dial(webhook.server_name(), webhook.port(), None) }];
    }
    if plan.dials.iter().any(|dial| dial.by_proxy_env) {
        plan.behind.clear();
    }
    plan
}

impl DialPlan {
    pub(crate) fn endpoints(&self) -> &[Dial] {
        if self.behind.is_empty() { &self.dials } else { &self.behind }
    }

    fn resolve(
        &mut self,
        key: &Key,
        number: u16,
        snapshot: &Snapshot,
        dials_endpoints: Option<bool>,
        dial: &dyn Fn(String, u16, Option<Key>) -> Dial,
    ) -> Result<(), (Code, String)> {
        let service = snapshot
            .service(key.as_str())
            .ok_or_else(|| (Code::ServiceMissing, format!("there is no Service {key}")))?;
        let wrong_type = |kind, flag| {
            Err((
                Code::ServiceType,
                format!("{key} is {kind} Service, which an API server {flag} --enable-aggregator-routing cannot call"),
            ))
        };
        let kind = match (&service.service_type, dials_endpoints) {
            (ServiceType::ExternalName(_), Some(true)) => return wrong_type("an ExternalName", "with"),
            (ServiceType::Headless, Some(false)) => return wrong_type("a headless", "without"),
            (ServiceType::ExternalName(host), _) => {
                self.passed.push((CallStage::Service, format!("{key} stands for {host}")));
                self.dials.push(dial(host.to_string(), number, None));
                return Ok(());
            }
            _ => service.cluster_ips().first().map_or("headless".into(), |ip| format!("at {ip}")),
        };
        self.passed.push((CallStage::Service, format!("{key} is {kind}")));

        let Some(port) = service.tcp_ports().find(|port| port.number == number) else {
            let ports = some_of(service.tcp_ports().map(|port| port.number), ", ");
            return Err((
                Code::PortMissing,
                format!("{key} has no TCP port {number}; it has {}", if ports.is_empty() { "none" } else { &ports }),
            ));
        };
        self.passed.push((CallStage::Port, number.to_string()));

        // The endpoints of a relayed port are the relays, which are ready even with no pod behind them.
        if let Some(original) = relayed_port(&port.name) {
            let is_plain =
                service.tcp_ports().any(|port| port.number == original && relayed_port(&port.name).is_none());
            if is_plain {
                let behind = Self::default().resolve(key, original, snapshot, None, dial);
                behind.map_err(|(code, evidence)| (code, format!("behind the relay, {evidence}")))?;
            }
        }

        let mut backends = snapshot.backends(key, port);
        // Of a dual-stack Service, only the first family is ever dialled.
        let is_primary = |ip: IpAddr| service.cluster_ips().first().is_none_or(|own| own.is_ipv4() == ip.is_ipv4());
        backends.usable.retain(|backend| is_primary(backend.address.ip()));
        let has_pods = snapshot.slices_of(key.as_str()).iter().any(|slice| {
            !slice.ports.iter().any(|port| relayed_port(&port.name).is_some())
                && slice.endpoints.iter().any(|endpoint| is_primary(endpoint.ip))
        });
        let listed = backends.usable.len() + backends.unusable;
        // Unlike kube-proxy, the API server never falls back on pods that are terminating.
        backends
            .usable
            .retain(|backend| dials_endpoints != Some(true) || backend.endpoint.readiness == Readiness::Ready);
        match (listed, backends.usable.len()) {
            (0, _) if has_pods => {
                return Err((
                    Code::NoEndpoints,
                    format!("{key} has pods, but none has the targetPort of its port {number}"),
                ));
            }
            (0, _) => return Err((Code::NoEndpoints, format!("{key} has no endpoints"))),
            (_, 0) => return Err((Code::NoneReady, format!("{key} has no ready endpoint ({listed} not ready)"))),
            _ => {}
        }
        let usable = backends.usable.iter().take(MAX_ENDPOINTS);
        let endpoints = Vec::from_iter(
            usable.map(|one| dial(one.address.ip().to_string(), one.address.port(), one.endpoint.node.clone())),
        );
        self.passed.push((CallStage::Endpoints, some_of(&endpoints, ", ")));
        match service.cluster_ips().first().filter(|_| dials_endpoints != Some(true)) {
            Some(ip) => (self.dials, self.behind) = (vec![dial(ip.to_string(), number, None)], endpoints),
            None => self.dials = endpoints,
        }
        Ok(())
    }
}

impl Dial {
    pub(crate) fn authority(&self) -> String {
        authority(&self.host, self.port)
    }
}

impl fmt::Display for Dial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.authority())?;
        self.node.iter().try_for_each(|node| write!(f, " on {node}"))
    }
}

pub(crate) fn authority(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// The port that the relay added this one for.
fn relayed_port(name: &str) -> Option<u16> {
    hookway_cluster::well_known::parse_relay_port_name(name)
}

const MAX_ENDPOINTS: usize = 100;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// What is dialled for `port`, given slices of one port name and one address each.
    fn dialled(port: u16, slices: &[(&str, &str)]) -> Result<Vec<String>, (Code, String)> {
        let mut items = vec![
            json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "a", "name": "hook"}, "spec": {
                "clusterIP": "10.96.0.5", "clusterIPs": ["10.96.0.5", "fd00::5"],
                "ports": [{"name": "https", "port": 443}, {"name": "hookway-relay-443", "port": 61443}],
            }}),
        ];
        items.extend(slices.iter().enumerate().map(|(index, (name, ip))| {
            json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
                "metadata": {"namespace": "a", "name": format!("s{index}"), "labels": {"kubernetes.io/service-name": "hook"}},
                "addressType": if ip.contains(':') { "IPv6" } else { "IPv4" },
                "ports": [{"name": name, "port": 9443}], "endpoints": [{"addresses": [ip]}],
            })
        }));
        let text = json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
        let (snapshot, mut plan) = (hookway_cluster::snapshot_with_relays(&text).unwrap(), DialPlan::default());
        let dial = |host, port, node| Dial {
            host,
            port,
            node,
            server_name: String::new(),
            egress: EgressTransport::Direct,
            by_proxy_env: false,
        };
        plan.resolve(&Key::namespaced("a", "hook"), port, &snapshot, Some(true), &dial)?;
        Ok(plan.dials.into_iter().map(|dial| dial.host).collect())
    }

    #[test]
    fn only_the_first_family_is_walked() {
        assert_eq!(dialled(443, &[("https", "10.244.1.7"), ("https", "fd01::7")]).unwrap(), ["10.244.1.7"]);
    }

    #[test]
    fn a_relay_does_not_hide_that_the_pods_are_gone() {
        let relay = ("hookway-relay-443", "10.0.0.21");
        assert_eq!(dialled(61443, &[relay, ("https", "10.244.1.7")]).unwrap(), ["10.0.0.21"]);
        assert_eq!(
            dialled(61443, &[relay]),
            Err((Code::NoEndpoints, "behind the relay, a/hook has no endpoints".into()))
        );
    }
}
