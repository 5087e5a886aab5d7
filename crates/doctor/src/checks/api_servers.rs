//! Checking the API servers themselves: that each was tested, still writes, and reaches the kubelets.

use std::time::Duration;

use hookway_cluster::admission::{Admission, Labels, Write};

use crate::finding::{Code, Finding, Severity};
use crate::fixes::{INSTALL_AGENT, INSTALL_HOST};
use crate::inventory::Inventory;
use crate::kubelets::{KubeletFailure, KubeletFault};
use crate::observations::Observations;
use crate::probe::{UnreachedApiServer, servers};
use crate::text::short_list;
use crate::webhook::Webhook;

pub(crate) fn check(
    unreached: &[UnreachedApiServer],
    kubelets: &[KubeletFailure],
    observations: &Observations<'_>,
) -> Vec<Finding> {
    let mut findings = check_leases(observations.inventory, unreached);
    for fault in [KubeletFault::NoConnection, KubeletFault::Certificate, KubeletFault::Refused] {
        let failures: Vec<_> = kubelets.iter().filter(|failure| failure.fault == fault).collect();
        findings.extend(check_kubelets(&failures, observations));
    }
    findings.extend(check_unreached(unreached));
    findings
}

/// Reports the API servers that have stopped renewing their Leases, if the EndpointSlice shows that they still run.
fn check_leases(inventory: &Inventory, unreached: &[UnreachedApiServer]) -> Vec<Finding> {
    // If every API server was asked, their own calls show whether a webhook is the cause.
    let suspects: Vec<_> = webhooks_on_leases(inventory).filter(|_| !unreached.is_empty()).collect();
    let (severity, breaks) = if suspects.is_empty() {
        let breaks = "It may be refusing every write, as it does when it cannot call a webhook that takes them all";
        (Severity::Warning, breaks.into())
    } else {
        let names = short_list(suspects.iter().map(|admission| &admission.name), ", ");
        (Severity::Error, format!("It refuses at least that write, which has to pass these webhooks: {names}"))
    };
    let finding = |(host, age): (String, Duration)| Finding {
        code: Code::ApiServerStalled,
        severity,
        subject: format!("Host/{host}"),
        evidence: format!(
            "the Service default/kubernetes lists more API servers than renew their Leases, \
             and the one on {host} has not for {} s",
            age.as_secs()
        ),
        breaks: String::clone(&breaks),
        fix: vec![format!("# On {host}:"), "sudo hookway doctor".into()],
    };
    servers::stalled_hosts(inventory).into_iter().map(finding).collect()
}

/// The fail-closed webhooks that an API server has to call in order to renew its own Lease.
fn webhooks_on_leases(inventory: &Inventory) -> impl Iterator<Item = &Admission> {
    let namespace_labels = inventory.namespace_labels("kube-system");
    let labels = Labels::from([("apiserver.kubernetes.io/identity".into(), "kube-apiserver".into())]);
    inventory.webhooks.iter().filter_map(Webhook::admission).filter(move |admission| {
        let renewal = Write {
            operation: "UPDATE",
            group: "coordination.k8s.io",
            version: "v1",
            resource: "leases",
            namespace_labels: Some(&namespace_labels),
            labels: &labels,
        };
        admission.fails_closed() && !admission.has_conditions() && admission.matches(&renewal)
    })
}

/// Reports `failures`, which all have the same fault.
fn check_kubelets(failures: &[&KubeletFailure], observations: &Observations<'_>) -> Option<Finding> {
    let example = failures.iter().min_by_key(|failure| !failure.is_certain)?;
    let nodes = short_list(failures.iter().map(|failure| &failure.node), ", ");
    let (failure, fix) = match example.fault {
        KubeletFault::NoConnection => ("cannot connect to", fix_way_to_kubelets(&nodes, observations)),
        KubeletFault::Certificate => ("fails the TLS handshake with", FIX_KUBELET_CERTIFICATE.map(Into::into).into()),
        KubeletFault::Refused => ("is refused by", FIX_KUBELET_ACCESS.map(Into::into).into()),
    };
    let at_address = example.api_server.map(|address| format!(" at {address}")).unwrap_or_default();
    Some(Finding {
        code: Code::KubeletUnreachable,
        severity: if example.is_certain { Severity::Error } else { Severity::Warning },
        subject: format!("Node/{}", example.node),
        evidence: format!("the API server{at_address} {failure} the kubelet of {nodes}: {}", example.evidence),
        breaks: "For pods there, `kubectl logs`, `exec` and `port-forward` fail".into(),
        fix,
    })
}

fn fix_way_to_kubelets(nodes: &str, observations: &Observations<'_>) -> Vec<String> {
    let mut fix = Vec::new();
    if !observations.dial_settings.egress.cluster.is_hookways_socket() {
        fix.push(
            "# Let the API server resolve those nodes and reach their port 10250, or on each of its hosts:".into(),
        );
        fix.push(format!("{INSTALL_HOST} --egress"));
    }
    fix.extend([format!("# On {nodes}:"), INSTALL_AGENT.into()]);
    fix
}

fn check_unreached(unreached: &[UnreachedApiServer]) -> Option<Finding> {
    let servers = short_list(unreached.iter().map(|server| format!("{} ({})", server.address, server.reason)), ", ");
    Some(Finding {
        code: Code::ApiServerUntested,
        severity: Severity::Info,
        subject: format!("Host/{}", unreached.first()?.address.ip()),
        evidence: format!("the doctor could not ask each API server at its own address: {servers}"),
        breaks: "Their calls are untested, and a webhook can work from one API server and fail from another".into(),
        fix: vec![
            "# If the control plane is yours, run this on one of its hosts:".into(),
            "sudo hookway doctor".into(),
        ],
    })
}

const FIX_KUBELET_CERTIFICATE: [&str; 3] = [
    "# The kubelet needs a current serving certificate that --kubelet-certificate-authority verifies.",
    "# See whether its request for one is waiting for approval:",
    "kubectl get csr --field-selector spec.signerName=kubernetes.io/kubelet-serving",
];
const FIX_KUBELET_ACCESS: [&str; 2] = [
    "# The kubelet's clientCAFile has to verify the API server's --kubelet-client-certificate, and the user in that",
    "# certificate needs a ClusterRoleBinding to system:kubelet-api-admin.",
];
