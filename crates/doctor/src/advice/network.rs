//! The advice for calls that do not arrive: routes, kube-proxy, firewalls, the MTU and DNS.

use std::collections::BTreeSet;
use std::net::IpAddr;

use hookway_base::text::shell_word;
use hookway_cluster::well_known::RELAY_ANNOTATION;

use super::{Advisor, Cause};
use crate::api_server::egress::EgressTransport;
use crate::dial_plan::{Dial, DialPlan, ServiceDialling};
use crate::finding::Code;
use crate::fixes::{INSTALL_AGENT, INSTALL_HOST, START_HOST};
use crate::inventory::Inventory;
use crate::probe::{CallOutcome, CallResult, ProbeError, ProbeResult};
use crate::problem::Problem;
use crate::text::short_list;

/// Whether every API server's call worked to some Service whose pods are on the pod network.
///
/// `plans` and `calls` are in the order of the inventory's webhooks.
pub(crate) fn calls_reach_pods(inventory: &Inventory, plans: &[DialPlan], calls: &[CallResult]) -> bool {
    let hosts: BTreeSet<_> = inventory.node_addresses().chain(inventory.api_server_addresses()).collect();
    let is_pod = |dial: &Dial| dial.host.parse().is_ok_and(|ip: IpAddr| !ip.is_loopback() && !hosts.contains(&ip));
    inventory.webhooks.iter().zip(plans).zip(calls).any(|((webhook, plan), call)| {
        let real_calls = &call.real_calls;
        webhook.service().is_some()
            && plan.endpoints().first().is_some_and(is_pod)
            && !real_calls.is_empty()
            && real_calls.iter().all(|real| matches!(real.outcome, CallOutcome::Worked { .. }))
    })
}

/// The fix for a connection that fails from one API server and works from another.
pub(super) fn fix_on_other_host(problem: &Problem) -> Option<Vec<String>> {
    let is_about_the_way = problem.code.is_unreachable()
        || matches!(problem.code, Code::ConnectRefused | Code::HostDns | Code::CallFailed);
    let address = problem.only_from.filter(|_| is_about_the_way)?;
    Some(vec![
        format!("# On the control-plane host {address}, give the API server a way to it, or find the cause there:"),
        INSTALL_HOST.into(),
        "sudo hookway doctor".into(),
    ])
}

impl Advisor<'_> {
    /// Explains a ClusterIP that leads nowhere because nothing on the API server's host translates it.
    pub(super) fn no_kube_proxy(&self, problem: &Problem) -> Option<Cause> {
        let observations = self.observations;
        let cluster_ip = self.plan.dials.first().filter(|dial| dial.egress == EgressTransport::Direct)?;
        if !matches!(problem.code, Code::NoRoute | Code::ConnectTimeout)
            || problem.proxy_cause.is_some()
            || problem.only_from.is_some()
            || self.plan.behind_cluster_ip.is_empty()
            || observations.inventory.is_managed
            || self.has_gateway()
            || self.reaches_a_service()
        {
            return None;
        }
        let mut fix = vec![
            "# Let Hookway proxy the call. On each control-plane host:".into(),
            INSTALL_HOST.into(),
            "# Or run kube-proxy there, or give the API server --enable-aggregator-routing.".into(),
        ];
        if self.plan.behind_cluster_ip.iter().any(|endpoint| self.answers(endpoint)) {
            let evidence = "so this host reaches pods, and has no kube-proxy to translate a ClusterIP".into();
            return Some(Cause { code: None, evidence, fix });
        }

        // kube-proxy runs on Nodes.
        let nodes: Vec<_> = observations.inventory.node_addresses().collect();
        let is_on_a_node = observations.inventory.api_server_addresses().any(|address| nodes.contains(&address));
        if is_on_a_node || observations.dial_settings.service_dialling == ServiceDialling::Endpoints {
            return None;
        }
        fix.push(format!("# If those hosts have no route to pods either, run this on {}:", self.endpoint_nodes()));
        fix.push(format!("#   {INSTALL_AGENT}"));
        fix.push(self.open_port_comment("# If they have both, let"));
        let evidence = format!(
            "no API server is known to run on a Node, so there is probably no kube-proxy to translate {}",
            cluster_ip.host
        );
        Some(Cause { code: None, evidence, fix })
    }

    pub(super) fn fix_unreachable(&self) -> Vec<String> {
        let open_port = self.open_port_comment("# Let");
        if !self.observations.is_in_cluster(self.webhook) {
            vec![open_port]
        } else if self.observations.inventory.is_managed {
            vec![open_port, "# Or, if the API server cannot reach pods at all, see docs/guides/relay.md.".into()]
        } else if !self.has_gateway() {
            let install = "# Or let Hookway proxy the call. On each control-plane host:";
            vec![open_port, install.into(), INSTALL_HOST.into()]
        } else if self.own_probes().next().is_none() || self.own_probes().any(ProbeResult::failed_behind_proxy) {
            self.fix_unreachable_from_gateway()
        } else {
            vec![
                "# Hookway runs here, but does not proxy this call. Turn capture on:".into(),
                format!("{INSTALL_HOST} --capture webhooks"),
            ]
        }
    }

    pub(super) fn fix_unreachable_from_gateway(&self) -> Vec<String> {
        let install = format!("# Or, unless it has one, run an agent on {}:", self.endpoint_nodes());
        vec![self.open_port_comment("# Let"), install, INSTALL_AGENT.into()]
    }

    pub(super) fn fix_outside_node_network(&self) -> Vec<String> {
        if self.has_gateway() {
            return self.fix_missing_agent();
        }
        vec![
            "# If the control plane is yours, run the first on each of its hosts, and the second on each worker:"
                .into(),
            INSTALL_HOST.into(),
            INSTALL_AGENT.into(),
            "# If it is managed, install the relay (see docs/guides/relay.md), and then:".into(),
            format!("#   {} {RELAY_ANNOTATION}=true", self.kubectl.on_service("annotate")),
        ]
    }

    pub(super) fn fix_refused(&self) -> Vec<String> {
        if self.own_probes().any(|probe| matches!(probe.error, Some(ProbeError::ProxyUnavailable(_)))) {
            return vec!["# Start that proxy, or correct its address in the API server's settings.".into()];
        }
        let mut fix = self.fix_listener();
        if self.has_gateway() && self.own_probes().next().is_none() && !self.reaches_a_service() {
            fix.push(
                "# If Hookway was stopped in the last half minute, its Lease does not show that yet. On its host:"
                    .into(),
            );
            fix.push(format!("#   {START_HOST}"));
        }
        fix
    }

    /// The fix for a port on which the webhook does not listen.
    pub(super) fn fix_listener(&self) -> Vec<String> {
        if self.webhook.service().is_none() {
            let (name, port) = (self.webhook.server_name(), self.webhook.port());
            return vec![format!("# Make {name} serve TLS on port {port}, or correct the webhook's url.")];
        }
        vec![
            "# Check that it serves TLS on the Service's targetPort, on every address and not on loopback alone:"
                .into(),
            self.kubectl.on_service("describe"),
            self.kubectl.on_pods("logs"),
        ]
    }

    pub(super) fn fix_mtu(&self) -> Vec<String> {
        let host = self.plan.endpoints().first().map(|dial| shell_word(&dial.host)).unwrap_or_default();
        vec![
            "# Lower the size until this is answered, add 28, and give the CNI and this host's route that MTU:".into(),
            format!("ping -c 1 -M do -s 1472 {host}"),
        ]
    }

    pub(super) fn fix_host_dns(&self) -> Vec<String> {
        let observations = self.observations;
        if !self.plan.dials.iter().any(|dial| observations.is_cluster_name(&dial.host)) {
            let host = self.plan.dials.first().map(|dial| shell_word(&dial.host)).unwrap_or_default();
            return vec![
                "# Correct the name, or this host's resolver, until this gives an address:".into(),
                format!("getent hosts {host}"),
            ];
        }
        let dns = observations.dns_address();
        let domain = observations.domain;
        let mut fix = vec![
            format!("# This makes the host ask Hookway, at {dns}, for the routing domains ~svc and ~{domain}:"),
            INSTALL_HOST.into(),
        ];
        if observations.resolver.stops_at_mdns() {
            fix.push("# In /etc/nsswitch.conf, put dns (or resolve) ahead of mdns on the hosts line.".into());
        }
        if observations.resolver.differing_api_server_nameserver().is_some() {
            fix.push(
                "# A static pod keeps the resolv.conf that it started with. \
                 Restart it, or call the webhook by `service`."
                    .into(),
            );
        }
        fix
    }

    /// Names the nodes that the webhook's pods run on.
    pub(super) fn endpoint_nodes(&self) -> String {
        let nodes: BTreeSet<_> = self.plan.endpoints().iter().filter_map(|dial| dial.node.as_ref()).collect();
        if nodes.is_empty() { "each worker".into() } else { short_list(nodes, ", ") }
    }

    /// Whether a real call to a Service worked, or the doctor's copy of such a dial got as far as a certificate.
    ///
    /// A pod on the host network proves nothing, because reaching it takes neither a route to pods nor a gateway.
    pub(super) fn reaches_a_service(&self) -> bool {
        let observations = self.observations;
        let dials_endpoints = observations.dial_settings.service_dialling == ServiceDialling::Endpoints;
        let is_service_address = |dial: &Dial| {
            let Ok(ip) = dial.host.parse() else { return false };
            let is_pod = observations.inventory.workloads.values().any(|pods| pods.pod_names.contains_key(&ip));
            (dials_endpoints || (!is_pod && dial.node.is_none()))
                && !ip.is_loopback()
                && !observations.inventory.node_addresses().any(|node| node == ip)
        };
        let mut dials = observations.probes.keys();
        observations.calls_reach_pods
            || dials.any(|dial| dial.server_name.ends_with(".svc") && is_service_address(dial) && self.answers(dial))
    }

    /// Whether the doctor made `dial`, and the TLS handshake completed.
    pub(super) fn answers(&self, dial: &Dial) -> bool {
        self.observations.probes.get(dial).is_some_and(ProbeResult::has_certificate)
    }

    /// The results of the API server's own dials. There are none if the doctor could not make them from here.
    pub(super) fn own_probes(&self) -> impl Iterator<Item = &ProbeResult> {
        self.plan.dials.iter().filter_map(|dial| self.observations.probes.get(dial))
    }

    /// The comment about firewalls, after `opening`, which ends with the word "let".
    pub(super) fn open_port_comment(&self, opening: &str) -> String {
        let ports: BTreeSet<_> = self.plan.endpoints().iter().map(|dial| dial.port).collect();
        let ports = short_list(ports, ", ");
        format!("{opening} the API server reach TCP port {ports} there: check routes, firewalls and NetworkPolicies.")
    }
}
