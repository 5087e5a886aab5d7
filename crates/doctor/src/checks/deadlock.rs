//! Checking for a fail-closed webhook that must admit pods without which it cannot start.
//!
//! Such a cluster works until those pods are all gone at once. After that, they can never be created again.

use std::collections::BTreeSet;

use hookway_cluster::Key;
use hookway_cluster::admission::{Labels, Write};

use crate::dial_plan::DialPlan;
use crate::finding::Code;
use crate::inventory::Inventory;
use crate::inventory::objects::PodController;
use crate::problem::Problem;
use crate::text::short_list;
use crate::webhook::Webhook;

/// Reports a deadlock. It is a warning while the webhook has a ready pod, and an error once it has none.
pub(super) fn check(webhook: &Webhook, plan: &DialPlan, inventory: &Inventory) -> Option<Problem> {
    let dependencies = blocked_dependencies(webhook, inventory);
    if dependencies.is_empty() {
        return None;
    }
    let pods = short_list(dependencies.iter().map(|dependency| &dependency.description), ", ");
    let problem = Problem::new(Code::SelfDeadlock, format!("it fails closed, and must approve the creation of {pods}"));
    let is_down = matches!(plan.problem, Some(Problem { code: Code::NoEndpoints | Code::NoneReady, .. }));
    Some(if is_down { problem } else { problem.into_warning() })
}

/// The namespaces that the webhook would have to leave alone for the deadlock to go away.
pub(crate) fn namespaces_to_exempt(webhook: &Webhook, inventory: &Inventory) -> BTreeSet<String> {
    blocked_dependencies(webhook, inventory).into_iter().map(|dependency| dependency.namespace).collect()
}

/// Pods that a webhook needs in order to start, and that cannot be created while that webhook is down.
struct BlockedDependency {
    namespace: String,
    description: String,
}

fn blocked_dependencies(webhook: &Webhook, inventory: &Inventory) -> Vec<BlockedDependency> {
    let Some((own_service, workload)) = webhook.service().and_then(|key| inventory.workloads.get_key_value(key)) else {
        return Vec::new();
    };
    let mut dependencies = Vec::new();
    let mut add = |namespace: &str, description| {
        dependencies.push(BlockedDependency { namespace: namespace.into(), description });
    };
    if blocks_service(webhook, own_service, inventory) {
        add(own_service.namespace(), format!("its own pods in {}", own_service.namespace()));
    }
    for service in required_services(own_service, inventory) {
        if service != own_service && blocks_service(webhook, service, inventory) {
            let description =
                format!("the pods of {service}, another webhook that must be running for its own to start");
            add(service.namespace(), description);
        }
    }
    // A pod on the host network starts without the CNI.
    if !workload.uses_host_network {
        for PodController { metadata, spec, .. } in inventory.daemon_sets.iter().filter(|set| is_cni(set)) {
            if blocks_pods(webhook, &metadata.namespace, &spec.template.metadata.labels, inventory) {
                add(
                    &metadata.namespace,
                    format!("the CNI's pods (DaemonSet {}/{})", metadata.namespace, metadata.name),
                );
            }
        }
    }
    dependencies
}

/// The Services of the webhooks that must be up for the pods of `service` to be created, directly or indirectly.
fn required_services<'a>(service: &'a Key, inventory: &'a Inventory) -> BTreeSet<&'a Key> {
    let mut required = BTreeSet::new();
    let mut to_visit = vec![service];
    while let Some(visited) = to_visit.pop() {
        for webhook in inventory.webhooks.iter().filter(|webhook| blocks_service(webhook, visited, inventory)) {
            if let Some(key) = webhook.service()
                && required.insert(key)
            {
                to_visit.push(key);
            }
        }
    }
    required
}

/// Whether the pods behind `service` cannot be created while `webhook` is down.
fn blocks_service(webhook: &Webhook, service: &Key, inventory: &Inventory) -> bool {
    let Some(workload) = inventory.workloads.get(service) else { return false };
    blocks_pods(webhook, service.namespace(), &workload.labels, inventory)
}

/// Whether pods with these labels cannot be created while `webhook` is down.
///
/// A webhook with `matchConditions` never counts, because the doctor does not evaluate CEL.
fn blocks_pods(webhook: &Webhook, namespace: &str, labels: &Labels, inventory: &Inventory) -> bool {
    let Some(admission) = webhook.admission() else { return false };
    admission.fails_closed()
        && !admission.has_conditions()
        && admission.matches(&Write {
            operation: "CREATE",
            group: "",
            version: "v1",
            resource: "pods",
            namespace_labels: Some(&inventory.namespace_labels(namespace)),
            labels,
        })
}

/// Whether a DaemonSet has a known CNI's name, or runs on the host network and mounts a CNI directory.
fn is_cni(daemon_set: &PodController) -> bool {
    let pod = &daemon_set.spec.template.spec;
    let mut host_paths = pod.volumes.iter().filter_map(|volume| volume.host_path.as_ref());
    KNOWN_CNI_DAEMON_SETS.contains(&daemon_set.metadata.name.as_str())
        || (pod.host_network && host_paths.any(|source| source.path.contains("/cni/")))
}

const KNOWN_CNI_DAEMON_SETS: [&str; 8] =
    ["antrea-agent", "aws-node", "calico-node", "canal", "cilium", "kube-flannel-ds", "kube-router", "weave-net"];
