//! What a webhook's problem breaks, and the commands that fix it.

use std::collections::BTreeSet;

use hookway_base::text::shell_word;
use hookway_cluster::Key;
use serde_json::{Value, json};

use crate::api_server::proxy_env::ProxyEnv;
use crate::checks::flags::FRONT_PROXY;
use crate::diagnose::{Observations, Problem};
use crate::dial_plan::{Dial, DialPlan};
use crate::finding::{Code, Finding, Severity, some_of};
use crate::inventory::Workload;
use crate::symptom::NO_KONNECTIVITY_AGENT;
use crate::webhook::{Target, Webhook, WebhookType};

pub(crate) fn finding(
    problem: Problem,
    webhook: &Webhook,
    plan: &DialPlan,
    observations: &Observations<'_>,
) -> Finding {
    let Problem { code, severity, mut evidence } = problem;
    let workload = webhook.service().and_then(|key| observations.inventory.workloads.get(key));
    let could_be_policy = matches!(code, Code::ConnectTimeout | Code::ConnectRefused | Code::AgentMissing);
    if let Some(Workload { policies, .. }) =
        workload.filter(|workload| could_be_policy && !workload.policies.is_empty())
    {
        evidence += &format!("; these NetworkPolicies limit who may connect to its pods: {}", some_of(policies, ", "));
    }
    let fix = match code {
        Code::AgentMissing if evidence.to_lowercase().contains(NO_KONNECTIVITY_AGENT) => vec![
            "# Konnectivity's server has no agent. See that its agents run, and that they reach it:".into(),
            "kubectl -n kube-system describe pods -l k8s-app=konnectivity-agent".into(),
        ],
        _ => Advisor { webhook, plan, observations, workload }.fix(code),
    };
    Finding { code, severity, subject: webhook.subject(), evidence, breaks: breaks(code, severity, webhook), fix }
}

/// The line that lets Services, pods and `dials` bypass `HTTPS_PROXY`.
pub(crate) fn no_proxy_fix(observations: &Observations<'_>, dials: &[Dial]) -> Vec<String> {
    let current = observations
        .routing
        .proxy
        .iter()
        .flat_map(|proxy| proxy.no_proxy.split(','))
        .map(|entry| entry.trim().to_owned());
    let services = observations.server.map(|server| server.flag("service-cluster-ip-range").unwrap_or("10.0.0.0/24"));
    let pods = Vec::from_iter(observations.inventory.pod_ranges.iter().filter_map(|range| range.parse().ok()));
    let pods = ipnet::IpNet::aggregate(&pods);
    let mut entries = Vec::from_iter(current.filter(|entry| !entry.is_empty()));
    let names = [".svc".into(), format!(".svc.{}", observations.domain)];
    for entry in names
        .into_iter()
        .chain(services.iter().flat_map(|list| list.split(',')).map(Into::into))
        .chain(pods.iter().map(ToString::to_string))
    {
        if !entries.contains(&entry) {
            entries.push(entry);
        }
    }
    // Some CNIs give pods addresses outside the Nodes' ranges.
    let widened = observations.routing.proxy.clone().map(|proxy| ProxyEnv { no_proxy: entries.join(","), ..proxy });
    let left = dials.iter().filter(|dial| widened.as_ref().is_some_and(|proxy| proxy.takes(&dial.host, dial.port)));
    let left = BTreeSet::from_iter(left.map(|dial| dial.host.clone()));
    let lacks_range = pods.is_empty() || left.iter().any(|host| host.parse::<std::net::IpAddr>().is_ok());
    entries.extend(left);
    let more = if lacks_range { ", with the pod CIDR added," } else { "" };
    vec![
        format!("# In {}, set this{more} and restart the API server:", place(observations)),
        format!("NO_PROXY={}", shell_word(&entries.join(","))),
    ]
}

pub(crate) const INSTALL_HOST: &str = "sudo hookway install host";
pub(crate) const INSTALL_AGENT: &str = "sudo hookway install agent";

fn breaks(code: Code, severity: Severity, webhook: &Webhook) -> String {
    let effect = match &webhook.purpose {
        WebhookType::Admission(admission) => {
            let resources = admission.rules.iter().flatten().flat_map(|rule| rule.resources.iter().flatten());
            let resources =
                BTreeSet::from_iter(resources.map(|name| if name.starts_with('*') { "every resource" } else { name }));
            let resources = if resources.is_empty() { "what it matches".into() } else { some_of(resources, ", ") };
            if admission.fails_closed() && code != Code::AdmissionPluginOff {
                format!("writes of {resources} are refused")
            } else {
                format!("writes of {resources} go through without it, and nobody is told")
            }
        }
        WebhookType::Conversion(crd) => format!(
            "{} cannot be read or written in other versions, garbage collection stops at the controller manager's next start, and namespaces stay Terminating",
            crd.names.plural
        ),
        WebhookType::Aggregation { .. } => {
            let top =
                if webhook.object.ends_with(".metrics.k8s.io") { "kubectl top and autoscaling fail, " } else { "" };
            format!("its API is unavailable: {top}discovery reports errors, and namespaces stay Terminating")
        }
    };
    match (code, severity) {
        (Code::SelfDeadlock, _) => {
            "Once those pods are gone, as after a full restart, they can never be created again".into()
        }
        (Code::TlsExpiring, _) => format!("From then on, {effect}"),
        (_, Severity::Error) => format!("As a result, {effect}"),
        _ => format!("Whenever a call fails for this, {effect}"),
    }
}

struct Advisor<'a> {
    webhook: &'a Webhook,
    plan: &'a DialPlan,
    observations: &'a Observations<'a>,
    workload: Option<&'a Workload>,
}

impl Advisor<'_> {
    /// The usual mistake is to call the pods' port in place of the Service's.
    fn likeliest_port(&self) -> Option<u16> {
        let Target::Service { key, port: called } = &self.webhook.target else { return None };
        let snapshot = &self.observations.inventory.snapshot;
        let of_pods = || snapshot.slices_of(key.as_str()).iter().flat_map(|slice| slice.tcp_ports());
        let leads_to_it = |name: &str| of_pods().any(|port| *port.name == *name && port.number == *called);
        let ports = snapshot.service(key.as_str())?.tcp_ports();
        ports.min_by_key(|port| (!leads_to_it(&port.name), port.number != 443)).map(|port| port.number)
    }

    fn fix(&self, code: Code) -> Vec<String> {
        let (webhook, observations) = (self.webhook, self.observations);
        let (object, pointer) =
            (shell_word(&webhook.subject().replacen(webhook.kind, &webhook.kind.to_lowercase(), 1)), webhook.pointer());
        let say = |comment: &str, commands: &[String]| [&[format!("# {comment}")], commands].concat();
        let restart = || match webhook.service().zip(self.workload.filter(|workload| !workload.deployments.is_empty()))
        {
            Some((key, workload)) => {
                let names = Vec::from_iter(workload.deployments.iter().map(|name| shell_word(name)));
                format!("kubectl -n {} rollout restart deployment {}", key.namespace(), names.join(" "))
            }
            None => self.pods("rollout restart daemonsets,statefulsets"),
        };
        match code {
            Code::ServiceMissing => {
                let remove = match &webhook.purpose {
                    WebhookType::Conversion(_) => format!(
                        r#"# Only if its versions have the same fields: kubectl patch {object} --type merge -p '{{"spec":{{"conversion":{{"strategy":"None","webhook":null}}}}}}'"#
                    ),
                    // The object's other webhooks may work. By name, since each removal moves those after it.
                    WebhookType::Admission(admission) => {
                        let removal = json!({"webhooks": [{"name": admission.name, "$patch": "delete"}]});
                        format!("kubectl patch {object} --type strategic -p {}", shell_word(&removal.to_string()))
                    }
                    WebhookType::Aggregation { .. } => format!("kubectl delete {object}"),
                };
                say(
                    "Install what should serve it. If that was removed for good, remove what it left behind:",
                    &[remove],
                )
            }
            Code::PortMissing => {
                let port = self.likeliest_port().unwrap_or(443);
                say(
                    "Add the port to the Service, or call one that it has:",
                    &[self.patch(&object, &format!("{pointer}/service/port"), json!(port))],
                )
            }
            Code::NoEndpoints => say(
                "Start its pods, and see that the Service's selector and targetPort match them:",
                &[self.service("describe"), self.pods("get pods")],
            ),
            Code::NoneReady => say("See why its pods are not ready:", &[self.pods("describe pods")]),
            Code::ServiceType => say(
                "Make it an ordinary ClusterIP Service, which works with and without that flag. Or give the webhook a url.",
                &[self.service("get -o yaml")],
            ),
            Code::NoRoute | Code::ConnectTimeout => self.unreachable(),
            Code::OutsideNodeNetwork => [
                say(
                    "If the control plane is yours, on each of its hosts and then on each worker:",
                    &[INSTALL_HOST.into(), INSTALL_AGENT.into()],
                ),
                say(
                    "If it is managed, install the relay (see docs/guides/relay.md), and then:",
                    &[self.service("annotate") + " hookway.dev/relay=true"],
                ),
            ]
            .concat(),
            Code::AgentMissing => say(&format!("On {}:", self.nodes()), &[INSTALL_AGENT.into()]),
            Code::GatewayMissing => say("On this host:", &[INSTALL_HOST.into()]),
            Code::ConnectRefused | Code::TlsHandshake => say(
                "See that it serves TLS on the Service's targetPort, on every address and not on loopback alone:",
                &[self.service("describe"), self.pods("logs")],
            ),
            Code::MtuBlackHole => {
                let host = self.plan.endpoints().first().map(|dial| shell_word(&dial.host)).unwrap_or_default();
                say(
                    "Lower the size until this is answered, add 28, and give the CNI and this host's route that MTU:",
                    &[format!("ping -c 1 -M do -s 1472 {host}")],
                )
            }
            Code::ProxyEnv => no_proxy_fix(observations, &self.plan.dials),
            Code::HostDns => self.resolver(),
            Code::CaBundleEmpty | Code::TlsUnknownCa => {
                let set = self.patch(&object, &format!("{pointer}/caBundle"), json!("CA_BUNDLE"));
                let set = set.replacen(r#""CA_BUNDLE""#, r#""'"$(base64 -w0 ca.crt)"'""#, 1);
                say(
                    "If a controller or a Job fills in the caBundle, see why it has not. Otherwise, with the issuing CA in ca.crt:",
                    &[set],
                )
            }
            Code::TlsWrongName => say(
                &format!(
                    "Issue its certificate again with the subjectAltName {}, and then restart it:",
                    webhook.server_name()
                ),
                &[restart()],
            ),
            Code::TlsExpired | Code::TlsExpiring => {
                say("Renew the certificate. If that has been done, its pods have not read the new one:", &[restart()])
            }
            Code::TlsNotYetValid => say(
                "Correct the clock on this host, or on the one that issued the certificate:",
                &["timedatectl status".into()],
            ),
            Code::ReviewVersion => {
                let versions = match &webhook.purpose {
                    WebhookType::Conversion(_) => "conversionReviewVersions",
                    _ => "admissionReviewVersions",
                };
                say(
                    "Upgrade the webhook. Until then, send it the older version:",
                    &[self.patch(&object, &pointer.replace("clientConfig", versions), json!(["v1beta1"]))],
                )
            }
            Code::BadReply | Code::ApiUnavailable => say(
                &format!("See what it logs, and that {} is the path that it serves:", webhook.path),
                &[self.pods("logs")],
            ),
            Code::SelfDeadlock => self.exemption(&object),
            Code::AggregationFlags => {
                let flags = FRONT_PROXY.iter().map(|(flag, value)| format!("#   --{flag}={value}"));
                let intro = format!(
                    "# Make a CA and a client certificate for the front proxy (see docs/guides/hard-way.md), and add to {}:",
                    place(observations)
                );
                [intro].into_iter().chain(flags).collect()
            }
            Code::AdmissionPluginOff => say(
                &format!("In {}, turn that admission plugin on, and restart the API server.", place(observations)),
                &[],
            ),
            Code::RbacMissing | Code::InjectionMissed => Vec::new(),
        }
    }

    fn unreachable(&self) -> Vec<String> {
        let ports = some_of(BTreeSet::from_iter(self.plan.endpoints().iter().map(|dial| dial.port)), ", ");
        let open =
            format!("# Let the API server reach TCP port {ports} there: see to routes, firewalls and NetworkPolicies.");
        match self.observations.gateway() {
            _ if self.webhook.service().is_none() && !self.observations.is_cluster_name(&self.webhook.server_name()) => vec![open],
            Some(_) if self.plan.dials.iter().any(|dial| self.observations.seen.get(dial).is_some_and(|seen| seen.was_carried())) => {
                vec![open, format!("# Or, unless it has one, run an agent on {}:", self.nodes()), INSTALL_AGENT.into()]
            }
            Some(_) => vec!["# Hookway runs here, but does not carry this call. Set `capture: webhooks` in its configuration, then:".into(), "sudo systemctl restart hookway".into()],
            None => vec![open, "# Or have Hookway carry the call. On each control-plane host:".into(), INSTALL_HOST.into()],
        }
    }

    fn resolver(&self) -> Vec<String> {
        let (observations, dns) = (self.observations, self.observations.dns_address());
        if !self.plan.dials.iter().any(|dial| observations.is_cluster_name(&dial.host)) {
            let host = self.plan.dials.first().map(|dial| shell_word(&dial.host)).unwrap_or_default();
            return vec![
                "# Correct the name, or this host's resolver, until this gives an address:".into(),
                format!("getent hosts {host}"),
            ];
        }
        let mut fix = vec![
            format!(
                "# This has the host ask Hookway, at {dns}, for the routing domains ~svc and ~{}:",
                observations.domain
            ),
            INSTALL_HOST.into(),
        ];
        if observations.resolver.stops_at_mdns() {
            fix.push("# In /etc/nsswitch.conf, put dns (or resolve) ahead of mdns on the hosts line.".into());
        }
        if observations.resolver.other_nameserver().is_some() {
            fix.push("# A static pod keeps the resolv.conf that it started with. Restart it, or call the webhook by `service`.".into());
        }
        fix
    }

    /// A patch that keeps the webhook's own namespace, and the system's, from being sent to it.
    fn exemption(&self, object: &str) -> Vec<String> {
        let Some(admission) = self.webhook.admission() else { return Vec::new() };
        let gated = crate::checks::deadlock::namespaces_to_exempt(self.webhook, self.observations.inventory);
        let selector = admission.exempting(gated);
        let pointer = format!("/webhooks/{}/namespaceSelector", admission.index);
        vec![
            "# Exempt those namespaces, here and in the chart that this came from:".into(),
            self.patch(object, &pointer, json!(selector)),
        ]
    }

    fn service(&self, verb: &str) -> String {
        match self.webhook.service() {
            Some(key) => {
                format!("kubectl -n {} {verb} service {}", shell_word(key.namespace()), shell_word(key.name()))
            }
            None => format!("# It is at {}.", self.webhook.server_name()),
        }
    }

    /// A command on its pods, if they can be named.
    fn pods(&self, verb: &str) -> String {
        match (self.webhook.service(), self.workload.filter(|workload| !workload.selector.is_empty())) {
            (Some(key), Some(workload)) => {
                format!("kubectl -n {} {verb} -l {}", key.namespace(), shell_word(&workload.selector_text()))
            }
            (Some(key), None) => format!(
                "kubectl -n {} get endpointslices -l kubernetes.io/service-name={}",
                key.namespace(),
                key.name()
            ),
            (None, _) => format!("# It is served outside Kubernetes' view, at {}.", self.webhook.server_name()),
        }
    }

    fn nodes(&self) -> String {
        let nodes: BTreeSet<&Key> = self.plan.endpoints().iter().filter_map(|dial| dial.node.as_ref()).collect();
        if nodes.is_empty() { "each worker".into() } else { some_of(nodes, ", ") }
    }

    /// Sets the field at `pointer`. An admission webhook goes by its name, since another fix may have moved it.
    fn patch(&self, object: &str, pointer: &str, value: Value) -> String {
        let admission = self.webhook.admission();
        let steps = Vec::from_iter(pointer.split('/').skip(if admission.is_some() { 3 } else { 1 }));
        let mut change = steps.into_iter().rfold(value, |inner, field| json!({field: inner}));
        let kind = if let Some(admission) = admission {
            change["name"] = json!(admission.name);
            change = json!({"webhooks": [change]});
            "strategic"
        } else {
            "merge"
        };
        format!("kubectl patch {object} --type {kind} -p {}", shell_word(&change.to_string()))
    }
}

fn place(observations: &Observations<'_>) -> String {
    let definition = observations.server.and_then(|server| server.definition.as_ref());
    definition.map_or("the API server's unit or manifest".into(), |path| path.display().to_string())
}
