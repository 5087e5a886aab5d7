//! Working out which addresses the API server dials to call a webhook, by the API server's own rules.

use std::fmt;
use std::net::IpAddr;

use hookway_cluster::callers::CallDestination;
use hookway_cluster::proxy_env::ProxyEnv;
use hookway_cluster::well_known::parse_relay_port_name;
use hookway_cluster::{Key, Port, Readiness, Service, ServiceType, Snapshot};

use crate::api_server::ApiServer;
use crate::api_server::egress::{EgressSelections, EgressTransport};
use crate::api_server::version::ServerVersion;
use crate::call_stage::{CallStage, PassedStage};
use crate::finding::Code;
use crate::problem::Problem;
use crate::text::{authority, short_list};
use crate::webhook::Webhook;

/// The API server's settings that decide what it dials, and through which proxy.
#[derive(Default)]
pub(crate) struct DialSettings {
    pub(crate) service_dialling: ServiceDialling,
    pub(crate) egress: EgressSelections,
    pub(crate) proxy_env: Option<ProxyEnv>,
    /// Whether `NO_PROXY` is matched against the address of a webhook's Service, and not against its name.
    pub(crate) resolves_services_before_proxy: bool,
}

/// Which address of a Service the API server dials. `--enable-aggregator-routing` decides this.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum ServiceDialling {
    ClusterIp,
    Endpoints,
    /// The API server's flags are unknown, so only what would fail either way counts as a problem.
    #[default]
    Unknown,
}

/// What the API server would dial to call one webhook.
#[derive(Default)]
pub(crate) struct DialPlan {
    /// The stages that the cluster's objects alone show to be in order.
    pub(crate) passed: Vec<PassedStage>,
    /// The problem that stops the call before any dial, such as a missing Service.
    pub(crate) problem: Option<Problem>,
    /// The dials that the API server itself makes.
    pub(crate) dials: Vec<Dial>,
    /// The endpoints behind a dialled ClusterIP. The API server does not dial them, but its calls end up there.
    pub(crate) behind_cluster_ip: Vec<Dial>,
}

/// One connection that the doctor can test. Webhooks that need the same dial share one probe.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Dial {
    /// An IP address or a DNS name.
    pub(crate) host: String,
    pub(crate) port: u16,
    /// The name that is sent as SNI, and that the certificate must have as a SAN.
    pub(crate) server_name: String,
    pub(crate) egress: EgressTransport,
    /// Whether the connection goes through `HTTPS_PROXY`.
    pub(crate) uses_proxy_env: bool,
    /// The node of the endpoint, if this dials an endpoint whose node is known.
    pub(crate) node: Option<Key>,
}

impl DialSettings {
    /// Reads the settings from the API server's flags, its environment and its egress configuration file.
    pub(crate) fn read(server: &ApiServer, version: Option<&ServerVersion>) -> Self {
        let service_dialling =
            if server.dials_endpoints() { ServiceDialling::Endpoints } else { ServiceDialling::ClusterIp };
        let proxy_env = ProxyEnv::read("HTTPS_PROXY", |name| server.variable(name).map(Into::into));
        let resolves_services_before_proxy = version.is_some_and(|known| known.resolves_services_before_proxy(server));
        Self { service_dialling, egress: EgressSelections::read(server), proxy_env, resolves_services_before_proxy }
    }

    /// Whether a request for `host` and `port` goes through `HTTPS_PROXY`.
    fn uses_proxy_env(&self, host: &str, port: u16) -> bool {
        self.proxy_env.as_ref().is_some_and(|proxy| proxy.applies_to(host, port))
    }
}

impl DialPlan {
    pub(crate) fn new(webhook: &Webhook, snapshot: &Snapshot, settings: &DialSettings) -> Self {
        let planner = DialPlanner { webhook, snapshot, settings };
        let mut plan = Self::default();
        if webhook.is_on_loopback() {
            // Only the API server has the credentials for this call, so only its own call can test it.
            let egress = EgressTransport::Unsupported("the API server calls itself for it".into());
            plan.dials.push(Dial { egress, ..planner.dial("localhost".into(), webhook.port()) });
            plan.passed.push(CallStage::Route.passed("the API server calls itself, on loopback".into()));
            return plan;
        }
        match &webhook.call.destination {
            CallDestination::Url { host, port } => plan.dials.push(planner.dial(host.clone(), *port)),
            CallDestination::Service { key, port } => {
                plan.problem = planner.resolve_service(&mut plan, key, *port, settings.service_dialling).err();
            }
        }
        // Where the request has the webhook's name in its URL, that name is what the proxy is asked to dial.
        let name = webhook.server_name();
        if plan.problem.is_none() && !planner.has_address_in_url() && settings.uses_proxy_env(&name, webhook.port()) {
            plan.dials = vec![Dial { uses_proxy_env: true, ..planner.dial(name, webhook.port()) }];
        }
        if plan.dials.iter().any(|dial| dial.uses_proxy_env) {
            plan.behind_cluster_ip.clear();
        }
        // A call that reaches a ClusterIP directly goes on to an endpoint whatever `NO_PROXY` says of that.
        for endpoint in &mut plan.behind_cluster_ip {
            endpoint.uses_proxy_env = false;
        }
        plan
    }

    /// The dials to the servers at which the call ends up, whether or not a ClusterIP stands in front of them.
    pub(crate) fn endpoints(&self) -> &[Dial] {
        if self.behind_cluster_ip.is_empty() { &self.dials } else { &self.behind_cluster_ip }
    }

    /// Every dial that is worth probing: the API server's own, and then those behind a ClusterIP.
    pub(crate) fn all_dials(&self) -> impl Iterator<Item = &Dial> {
        self.dials.iter().chain(&self.behind_cluster_ip)
    }
}

impl Dial {
    /// The destination as `host:port`.
    pub(crate) fn authority(&self) -> String {
        authority(&self.host, self.port)
    }
}

impl fmt::Display for Dial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.node {
            Some(node) => write!(f, "{} on {node}", self.authority()),
            None => f.write_str(&self.authority()),
        }
    }
}

struct DialPlanner<'a> {
    webhook: &'a Webhook,
    snapshot: &'a Snapshot,
    settings: &'a DialSettings,
}

impl DialPlanner<'_> {
    fn dial(&self, host: String, port: u16) -> Dial {
        let selections = &self.settings.egress;
        let egress = if self.webhook.service().is_some() { &selections.cluster } else { &selections.control_plane };
        let uses_proxy_env = self.has_address_in_url() && self.settings.uses_proxy_env(&host, port);
        Dial { host, port, server_name: self.webhook.server_name(), egress: egress.clone(), uses_proxy_env, node: None }
    }

    /// Whether the request has the dialled address in its URL, so that `NO_PROXY` is matched against that.
    fn has_address_in_url(&self) -> bool {
        self.webhook.is_aggregated_api() || self.settings.resolves_services_before_proxy
    }

    /// Follows a Service port to the addresses that are dialled. It adds those to `plan`, with each stage that passes.
    fn resolve_service(
        &self,
        plan: &mut DialPlan,
        key: &Key,
        port_number: u16,
        dialling: ServiceDialling,
    ) -> Result<(), Problem> {
        let Some(service) = self.snapshot.service(key.as_str()) else {
            return Err(Problem::new(Code::ServiceMissing, format!("there is no Service {key}")));
        };
        check_service_type(service, dialling)?;
        if let ServiceType::ExternalName(host) = &service.service_type {
            plan.passed.push(CallStage::Service.passed(format!("{key} stands for {host}")));
            plan.dials.push(self.dial(host.to_string(), port_number));
            return Ok(());
        }
        let cluster_ip = service.cluster_ips().first();
        plan.passed.push(CallStage::Service.passed(match cluster_ip {
            Some(ip) => format!("{key} is at {ip}"),
            None => format!("{key} is headless"),
        }));

        let port = find_port(service, port_number)?;
        plan.passed.push(CallStage::Port.passed(port_number.to_string()));

        self.check_pods_behind_relay(service, port)?;
        let endpoints = self.endpoint_dials(service, port, dialling)?;
        plan.passed.push(CallStage::Endpoints.passed(short_list(&endpoints, ", ")));
        match cluster_ip {
            Some(ip) if dialling != ServiceDialling::Endpoints => {
                plan.dials = vec![self.dial(ip.to_string(), port_number)];
                plan.behind_cluster_ip = endpoints;
            }
            _ => plan.dials = endpoints,
        }
        Ok(())
    }

    /// If the relay added `port`, checks the original port too.
    ///
    /// The endpoints of an added port are the relay's replicas, which are ready even when the webhook has no pod.
    fn check_pods_behind_relay(&self, service: &Service, port: &Port) -> Result<(), Problem> {
        let Some(original) = parse_relay_port_name(&port.name) else { return Ok(()) };
        // An added port that names another added port, or itself, would otherwise be followed without end.
        if !service.tcp_ports().any(|port| port.number == original && !is_relay_port(port)) {
            return Ok(());
        }
        self.resolve_service(&mut DialPlan::default(), &service.key, original, ServiceDialling::Unknown)
            .map_err(|problem| Problem { evidence: format!("behind the relay, {}", problem.evidence), ..problem })
    }

    fn endpoint_dials(&self, service: &Service, port: &Port, dialling: ServiceDialling) -> Result<Vec<Dial>, Problem> {
        let key = &service.key;
        // Of a dual-stack Service, only the first IP family is ever dialled.
        let is_primary_family =
            |ip: IpAddr| service.cluster_ips().first().is_none_or(|primary| primary.is_ipv4() == ip.is_ipv4());
        let mut endpoints = self.snapshot.endpoints_for_port(key, port);
        endpoints.usable.retain(|usable| is_primary_family(usable.address.ip()));

        let listed = endpoints.usable.len() + endpoints.unusable;
        if listed == 0 {
            let has_pods = self.snapshot.slices_of(key.as_str()).iter().any(|slice| {
                !slice.ports.iter().any(is_relay_port)
                    && slice.endpoints.iter().any(|endpoint| is_primary_family(endpoint.ip))
            });
            let evidence = if has_pods {
                format!("{key} has pods, but none has the targetPort of its port {}", port.number)
            } else {
                format!("{key} has no endpoints")
            };
            return Err(Problem::new(Code::NoEndpoints, evidence));
        }
        if dialling == ServiceDialling::Endpoints {
            // Unlike kube-proxy, the API server never falls back on pods that are terminating.
            endpoints.usable.retain(|usable| usable.endpoint.readiness == Readiness::Ready);
        }
        if endpoints.usable.is_empty() {
            return Err(Problem::new(Code::NoneReady, format!("{key} has no ready endpoint ({listed} not ready)")));
        }
        let dials = endpoints.usable.iter().take(MAX_PROBED_ENDPOINTS).map(|usable| Dial {
            node: usable.endpoint.node.clone(),
            ..self.dial(usable.address.ip().to_string(), usable.address.port())
        });
        Ok(dials.collect())
    }
}

fn check_service_type(service: &Service, dialling: ServiceDialling) -> Result<(), Problem> {
    let (service_type, with_or_without) = match (&service.service_type, dialling) {
        (ServiceType::ExternalName(_), ServiceDialling::Endpoints) => ("an ExternalName", "with"),
        (ServiceType::Headless, ServiceDialling::ClusterIp) => ("a headless", "without"),
        _ => return Ok(()),
    };
    let evidence = format!(
        "{} is {service_type} Service, which an API server {with_or_without} --enable-aggregator-routing cannot call",
        service.key
    );
    Err(Problem::new(Code::ServiceType, evidence))
}

fn find_port(service: &Service, number: u16) -> Result<&Port, Problem> {
    service.tcp_ports().find(|port| port.number == number).ok_or_else(|| {
        let ports = short_list(service.tcp_ports().map(|port| port.number), ", ");
        let ports = if ports.is_empty() { "none" } else { &ports };
        Problem::new(Code::PortMissing, format!("{} has no TCP port {number}; it has {ports}", service.key))
    })
}

fn is_relay_port(port: &Port) -> bool {
    parse_relay_port_name(&port.name).is_some()
}

const MAX_PROBED_ENDPOINTS: usize = 100;

#[cfg(test)]
mod tests;
