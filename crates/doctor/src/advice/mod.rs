//! Turning a webhook's problem into a finding, by adding what it breaks and how to fix it.
//!
//! `Advisor::fix_for_code` has the fix for each code. A fix is a list of commands and comments for a shell.
//! Where a gateway refused the call, `Advisor::fix_for_refusal` has the fix for each reason instead.

mod consequence;
mod kubectl;

use std::collections::BTreeSet;

use hookway_base::text::shell_word;
use hookway_cluster::callers::CallKind;
use hookway_cluster::status::RefusalCode;
use hookway_cluster::well_known::RELAY_ANNOTATION;
use serde_json::json;

use self::kubectl::KubectlCommands;
use crate::checks::deadlock::namespaces_to_exempt;
use crate::checks::flags::{OPTIONAL_FRONT_PROXY_FLAGS, REQUIRED_FRONT_PROXY_FLAGS};
use crate::dial_plan::DialPlan;
use crate::finding::{Code, Finding};
use crate::fixes::{INSTALL_AGENT, INSTALL_HOST, api_server_definition, extend_no_proxy};
use crate::observations::Observations;
use crate::probe::ProbeResult;
use crate::problem::{Problem, ProxyCause};
use crate::text::short_list;
use crate::webhook::Webhook;

/// Makes the finding for one problem of `webhook`.
pub(crate) fn advise(problem: Problem, webhook: &Webhook, plan: &DialPlan, observations: &Observations<'_>) -> Finding {
    let workload = webhook.service().and_then(|key| observations.inventory.workloads.get(key));
    let advisor = Advisor { webhook, plan, observations, kubectl: KubectlCommands { webhook, workload } };
    let fix = match problem.proxy_cause {
        Some(ProxyCause::Hookway(refusal)) => advisor.fix_for_refusal(refusal, problem.code),
        Some(ProxyCause::NoKonnectivityAgent) => vec![
            "# Konnectivity's server has no agent. Check that its agents run, and that they reach it:".into(),
            "kubectl -n kube-system describe pods -l k8s-app=konnectivity-agent".into(),
        ],
        None => fix_on_other_host(&problem).unwrap_or_else(|| advisor.fix_for_code(problem.code)),
    };
    let breaks = consequence::describe(&problem, webhook);

    let mut evidence = problem.evidence.clone();
    if let Some(workload) = workload
        && !workload.ingress_policies.is_empty()
        && could_be_network_policy(&problem)
    {
        evidence += "; these NetworkPolicies limit who may connect to its pods: ";
        evidence += &short_list(&workload.ingress_policies, ", ");
    }
    Finding { code: problem.code, severity: problem.severity, subject: webhook.subject(), evidence, breaks, fix }
}

/// The fix for a connection that fails from one API server and works from another.
fn fix_on_other_host(problem: &Problem) -> Option<Vec<String>> {
    let is_about_the_way = problem.code.is_unreachable()
        || matches!(problem.code, Code::ConnectRefused | Code::HostDns | Code::CallFailed);
    let address = problem.only_from.filter(|_| is_about_the_way)?;
    Some(vec![
        format!("# On the control-plane host {address}, give the API server a way to it, or find the cause there:"),
        INSTALL_HOST.into(),
        "sudo hookway doctor".into(),
    ])
}

fn could_be_network_policy(problem: &Problem) -> bool {
    // A policy can keep a gateway or an agent from connecting, but explains none of the other refusals.
    if let Some(ProxyCause::Hookway(refusal)) = problem.proxy_cause
        && !matches!(refusal, RefusalCode::Unreachable | RefusalCode::AgentMissing)
    {
        return false;
    }
    matches!(problem.code, Code::ConnectTimeout | Code::ConnectRefused | Code::AgentMissing)
}

struct Advisor<'a> {
    webhook: &'a Webhook,
    plan: &'a DialPlan,
    observations: &'a Observations<'a>,
    kubectl: KubectlCommands<'a>,
}

impl Advisor<'_> {
    fn fix_for_code(&self, code: Code) -> Vec<String> {
        let kubectl = &self.kubectl;
        match code {
            Code::ServiceMissing => vec![
                "# Install what should serve it. If that was removed for good, remove what it left behind:".into(),
                self.removal_command(),
            ],
            Code::PortMissing => vec![
                "# Add the port to the Service, or call one that it has:".into(),
                kubectl.patch_client_config(json!({"service": {"port": self.likeliest_port().unwrap_or(443)}})),
            ],
            Code::NoEndpoints => vec![
                "# Start its pods, and check that the Service's selector and targetPort match them:".into(),
                kubectl.on_service("describe"),
                kubectl.on_pods("get pods"),
            ],
            Code::NoneReady => vec!["# See why its pods are not ready:".into(), kubectl.on_pods("describe pods")],
            Code::ServiceType => vec![
                "# Make it an ordinary ClusterIP Service, which works with and without that flag. \
                 Or give the webhook a url."
                    .into(),
                kubectl.on_service("get -o yaml"),
            ],
            Code::NoRoute | Code::ConnectTimeout => self.fix_unreachable(),
            Code::OutsideNodeNetwork => vec![
                "# If the control plane is yours, run the first on each of its hosts, and the second on each worker:"
                    .into(),
                INSTALL_HOST.into(),
                INSTALL_AGENT.into(),
                "# If it is managed, install the relay (see docs/guides/relay.md), and then:".into(),
                format!("{} {RELAY_ANNOTATION}=true", kubectl.on_service("annotate")),
            ],
            Code::AgentMissing => vec![format!("# On {}:", self.endpoint_nodes()), INSTALL_AGENT.into()],
            Code::GatewayMissing => vec!["# On this host:".into(), INSTALL_HOST.into()],
            Code::ConnectRefused | Code::TlsHandshake => vec![
                "# Check that it serves TLS on the Service's targetPort, on every address and not on loopback alone:"
                    .into(),
                kubectl.on_service("describe"),
                kubectl.on_pods("logs"),
            ],
            Code::MtuBlackHole => {
                let host = self.plan.endpoints().first().map(|dial| shell_word(&dial.host)).unwrap_or_default();
                vec![
                    "# Lower the size until this is answered, add 28, and give the CNI and this host's route that MTU:"
                        .into(),
                    format!("ping -c 1 -M do -s 1472 {host}"),
                ]
            }
            Code::ProxyEnv => extend_no_proxy(self.observations, &self.plan.dials),
            Code::HostDns => self.fix_host_dns(),
            Code::CaBundleEmpty | Code::TlsUnknownCa => self.fix_ca_bundle(),
            Code::TlsWrongName => {
                let name = self.webhook.server_name();
                vec![
                    format!("# Issue its certificate again with the subjectAltName {name}, and then restart it:"),
                    kubectl.restart(),
                ]
            }
            Code::TlsExpired | Code::TlsExpiring => vec![
                "# Renew the certificate. If that has been done, restart its pods so that they read the new one:"
                    .into(),
                kubectl.restart(),
            ],
            Code::TlsNotYetValid => vec![
                "# Correct the clock on this host, or on the one that issued the certificate:".into(),
                "timedatectl status".into(),
            ],
            Code::ReviewVersion => self.fix_review_version(),
            Code::BadReply | Code::ApiUnavailable => vec![
                format!("# Read its log, and check that {} is the path that it serves:", self.webhook.call.path),
                kubectl.on_pods("logs"),
            ],
            Code::CallTimeout | Code::SlowReply => vec![
                "# See in its log what it is waiting for. If a pod is stuck, restart it:".into(),
                kubectl.on_pods("logs"),
                kubectl.restart(),
            ],
            Code::CallFailed => vec![
                "# The API server's log has the cause, after `Failed calling webhook`. On its host, this looks for it:"
                    .into(),
                "sudo hookway doctor".into(),
            ],
            Code::ApiServerUntested | Code::ApiServerStalled | Code::KubeletUnreachable => Vec::new(),
            Code::SelfDeadlock => self.fix_deadlock(),
            Code::AggregationFlags => self.fix_front_proxy(),
            Code::AdmissionPluginOff => {
                let definition = api_server_definition(self.observations);
                vec![format!("# In {definition}, turn that admission plugin on, and restart the API server.")]
            }
            // These are never about a webhook. The checks that report them give their own fixes.
            Code::RbacMissing | Code::InjectionMissed => Vec::new(),
        }
    }

    /// The fix for a call that a gateway refused. `code` is the code of the finding.
    fn fix_for_refusal(&self, refusal: RefusalCode, code: Code) -> Vec<String> {
        let kubectl = &self.kubectl;
        // The doctor dials a Service only if it found it in order, so where the gateway disagrees, its data may be old.
        let or_stale = |mut fix: Vec<String>| {
            fix.push("# If that is in order, the gateway's copy of the cluster is out of date. On its host:".into());
            fix.push(HOOKWAY_STATUS.into());
            fix
        };
        match refusal {
            RefusalCode::NotSynced => vec![
                "# The gateway has not yet read the cluster. If that lasts, see on its host what it is waiting for:"
                    .into(),
                HOOKWAY_STATUS.into(),
            ],
            RefusalCode::ServiceMissing => or_stale(vec![
                "# Create that Service, or correct the name that is called:".into(),
                kubectl.on_service("describe"),
            ]),
            RefusalCode::PortMissing => or_stale(vec![
                "# Add that port to the Service, or call one that it has:".into(),
                kubectl.on_service("describe"),
            ]),
            RefusalCode::NoEndpoints | RefusalCode::NoneReady => or_stale(self.fix_for_code(code)),
            RefusalCode::Unreachable => match code {
                Code::NoRoute | Code::ConnectTimeout => self.fix_unreachable_from_gateway(),
                Code::AgentMissing => self.fix_for_code(code),
                _ => vec![
                    "# Check that it listens on the Service's targetPort, on every address and not on loopback alone:"
                        .into(),
                    kubectl.on_service("describe"),
                    kubectl.on_pods("logs"),
                ],
            },
            RefusalCode::Overloaded => vec![
                "# It has used its share of a connection limit, which usually means that it hangs. Read its log:"
                    .into(),
                kubectl.on_pods("logs"),
                "# On the gateway's host, this shows the limit (see docs/reference/limits.md):".into(),
                HOOKWAY_STATUS.into(),
            ],
            RefusalCode::AgentMissing => self.fix_for_code(code),
            RefusalCode::NotATarget if self.observations.is_in_cluster(self.webhook) => or_stale(vec![
                "# Hookway proxies only to Services, endpoints, pods and kubelets. Check what the Service leads to:"
                    .into(),
                kubectl.on_service("describe"),
            ]),
            RefusalCode::NotATarget => vec![
                "# Hookway proxies only to Services, endpoints, pods and kubelets. Call the webhook by `service`,"
                    .into(),
                "# or set the `controlplane` selection in the API server's egress configuration to Direct.".into(),
            ],
            RefusalCode::Forbidden => vec![
                "# Hookway never dials that destination, for the reason above (see docs/reference/proxy.md).".into(),
                "# Make the Service lead to the pods' own addresses:".into(),
                kubectl.on_service("describe"),
            ],
            RefusalCode::LookupFailed => vec![
                "# The gateway could not ask the API server about that address. Check on its host that it is".into(),
                "# connected, and that it may list pods, which deploy/rbac.yaml and the chart allow:".into(),
                HOOKWAY_STATUS.into(),
            ],
            RefusalCode::Unknown => vec![
                "# The gateway gave a reason that is newer than this doctor. See its state on its host:".into(),
                HOOKWAY_STATUS.into(),
            ],
        }
    }

    /// The command that makes the API server stop calling the webhook.
    fn removal_command(&self) -> String {
        match &self.webhook.call.kind {
            // The object's other webhooks may work, so only this one is removed. It is found by its name, because
            // each removal changes the indexes of those after it.
            CallKind::Admission(admission) => {
                self.kubectl.patch("strategic", &json!({"webhooks": [{"name": admission.name, "$patch": "delete"}]}))
            }
            CallKind::Conversion { .. } => {
                let patch = json!({"spec": {"conversion": {"strategy": "None", "webhook": null}}});
                format!("# Only if its versions have the same fields: {}", self.kubectl.patch("merge", &patch))
            }
            CallKind::Aggregation { .. } => format!("kubectl delete {}", self.kubectl.object()),
        }
    }

    /// Guesses which port of the Service the webhook was meant to call.
    ///
    /// The usual mistake is to call the pods' port, so a Service port that leads to it comes first, and then port 443.
    fn likeliest_port(&self) -> Option<u16> {
        let key = self.webhook.service()?.as_str();
        let snapshot = &self.observations.inventory.snapshot;
        let leads_to_called_port = |name: &str| {
            let mut pod_ports = snapshot.slices_of(key).iter().flat_map(|slice| slice.tcp_ports());
            pod_ports.any(|port| *port.name == *name && port.number == self.webhook.port())
        };
        let service_ports = snapshot.service(key)?.tcp_ports();
        service_ports.min_by_key(|port| (!leads_to_called_port(&port.name), port.number != 443)).map(|port| port.number)
    }

    fn fix_unreachable(&self) -> Vec<String> {
        let observations = self.observations;
        let mut probes = self.plan.dials.iter().filter_map(|dial| observations.probes.get(dial));
        if !observations.is_in_cluster(self.webhook) {
            vec![self.open_port_comment()]
        } else if observations.gateway().is_none() {
            let install = "# Or let Hookway proxy the call. On each control-plane host:";
            vec![self.open_port_comment(), install.into(), INSTALL_HOST.into()]
        } else if probes.any(ProbeResult::failed_behind_proxy) {
            self.fix_unreachable_from_gateway()
        } else {
            vec![
                "# Hookway runs here, but does not proxy this call. Set `capture: webhooks` in its configuration, then:"
                    .into(),
                "sudo systemctl restart hookway".into(),
            ]
        }
    }

    fn fix_unreachable_from_gateway(&self) -> Vec<String> {
        let install = format!("# Or, unless it has one, run an agent on {}:", self.endpoint_nodes());
        vec![self.open_port_comment(), install, INSTALL_AGENT.into()]
    }

    fn open_port_comment(&self) -> String {
        let ports: BTreeSet<_> = self.plan.endpoints().iter().map(|dial| dial.port).collect();
        let ports = short_list(ports, ", ");
        format!("# Let the API server reach TCP port {ports} there: check routes, firewalls and NetworkPolicies.")
    }

    fn fix_host_dns(&self) -> Vec<String> {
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

    fn fix_ca_bundle(&self) -> Vec<String> {
        // The placeholder is replaced after quoting, by text that leaves the quotes so that the shell runs `base64`.
        let command = self.kubectl.patch_client_config(json!({"caBundle": "CA_BUNDLE"}));
        vec![
            "# If a controller or a Job fills in the caBundle, see why it has not. \
             Otherwise, with the issuing CA in ca.crt:"
                .into(),
            command.replacen(r#""CA_BUNDLE""#, r#""'"$(base64 -w0 ca.crt)"'""#, 1),
        ]
    }

    fn fix_review_version(&self) -> Vec<String> {
        let field = match self.webhook.call.kind {
            CallKind::Conversion { .. } => "conversionReviewVersions",
            CallKind::Admission(_) | CallKind::Aggregation { .. } => "admissionReviewVersions",
        };
        vec![
            "# Upgrade the webhook. Until then, send it the older version:".into(),
            self.kubectl.patch_webhook(json!({field: ["v1beta1"]})),
        ]
    }

    /// Narrows the webhook's namespace selector, so that it leaves out the pods that the webhook depends on.
    fn fix_deadlock(&self) -> Vec<String> {
        let Some(admission) = self.webhook.admission() else { return Vec::new() };
        let selector = admission.exempting(namespaces_to_exempt(self.webhook, self.observations.inventory));
        vec![
            "# Exempt those namespaces, here and in the chart that this came from:".into(),
            self.kubectl.patch_webhook(json!({"namespaceSelector": selector})),
        ]
    }

    fn fix_front_proxy(&self) -> Vec<String> {
        let mut fix = vec![format!(
            "# Make a CA and a client certificate for the front proxy (see docs/guides/hard-way.md), and add to {}:",
            api_server_definition(self.observations)
        )];
        let flags = REQUIRED_FRONT_PROXY_FLAGS.iter().chain(&OPTIONAL_FRONT_PROXY_FLAGS);
        fix.extend(flags.map(|(name, value)| format!("#   --{name}={value}")));
        fix
    }

    /// Names the nodes that the webhook's pods run on.
    fn endpoint_nodes(&self) -> String {
        let nodes: BTreeSet<_> = self.plan.endpoints().iter().filter_map(|dial| dial.node.as_ref()).collect();
        if nodes.is_empty() { "each worker".into() } else { short_list(nodes, ", ") }
    }
}

const HOOKWAY_STATUS: &str = "hookway status";
