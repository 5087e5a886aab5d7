//! Fail-closed webhooks that must be running before what they themselves need can start.

use std::collections::BTreeSet;

use hookway_cluster::Key;
use hookway_cluster::admission::{Labels, Write};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::ResourceExt;

use crate::diagnose::Problem;
use crate::dial_plan::DialPlan;
use crate::finding::{Code, some_of};
use crate::inventory::Inventory;
use crate::webhook::Webhook;

/// An error once its pods are gone, and a warning until then.
pub(crate) fn of(webhook: &Webhook, plan: &DialPlan, inventory: &Inventory) -> Option<Problem> {
    let needed = Vec::from_iter(gated_needs(webhook, inventory).into_iter().map(|(_, what)| what));
    let problem = Problem::new(Code::SelfDeadlock, format!("it fails closed, and gates {}", some_of(&needed, ", ")));
    let is_down = matches!(plan.fault, Some((Code::NoEndpoints | Code::NoneReady, _)));
    (!needed.is_empty()).then(|| if is_down { problem } else { problem.as_warning() })
}

pub(crate) fn namespaces_to_exempt(webhook: &Webhook, inventory: &Inventory) -> BTreeSet<String> {
    gated_needs(webhook, inventory).into_iter().map(|(namespace, _)| namespace).collect()
}

/// The pods that `webhook` both gates and cannot start without: their namespace, and what they are.
fn gated_needs(webhook: &Webhook, inventory: &Inventory) -> Vec<(String, String)> {
    let Some((own, workload)) = webhook.service().and_then(|key| inventory.workloads.get_key_value(key)) else {
        return Vec::new();
    };
    let mut needs = Vec::new();
    if gates_service(webhook, own, inventory) {
        needs.push((own.namespace().into(), format!("its own pods in {}", own.namespace())));
    }
    for key in
        prerequisites(own, inventory).into_iter().filter(|key| *key != own && gates_service(webhook, key, inventory))
    {
        needs.push((
            key.namespace().into(),
            format!("the pods of {key}, another webhook that must be running for its own to start"),
        ));
    }
    for set in inventory.daemon_sets.iter().filter(|set| is_cni(set) && !workload.uses_host_network) {
        let labels =
            set.spec.as_ref().and_then(|spec| spec.template.metadata.as_ref()?.labels.clone()).unwrap_or_default();
        let namespace = set.namespace().unwrap_or_default();
        if gates(webhook, &namespace, &labels, inventory) {
            needs.push((namespace.clone(), format!("the CNI's pods (DaemonSet {namespace}/{})", set.name_any())));
        }
    }
    needs
}

/// The Services whose webhooks gate the pods of `service`, or the pods of those that do, and so on.
fn prerequisites<'a>(service: &'a Key, inventory: &'a Inventory) -> BTreeSet<&'a Key> {
    let (mut found, mut waiting) = (BTreeSet::new(), vec![service]);
    while let Some(key) = waiting.pop() {
        let gating = inventory.webhooks.iter().filter(|webhook| gates_service(webhook, key, inventory));
        waiting.extend(gating.filter_map(Webhook::service).filter(|key| found.insert(*key)));
    }
    found
}

fn gates_service(webhook: &Webhook, service: &Key, inventory: &Inventory) -> bool {
    inventory
        .workloads
        .get(service)
        .is_some_and(|workload| gates(webhook, service.namespace(), &workload.labels, inventory))
}

fn gates(webhook: &Webhook, namespace: &str, labels: &Labels, inventory: &Inventory) -> bool {
    webhook.admission().filter(|admission| admission.fails_closed() && !admission.has_conditions()).is_some_and(
        |admission| {
            let namespace_labels = Some(&inventory.namespace_labels(namespace));
            admission.matches(&Write {
                operation: "CREATE",
                group: "",
                version: "v1",
                resource: "pods",
                namespace_labels,
                labels,
            })
        },
    )
}

fn is_cni(set: &DaemonSet) -> bool {
    let pod = set.spec.as_ref().and_then(|spec| spec.template.spec.as_ref());
    let mut folders =
        pod.into_iter().flat_map(|pod| pod.volumes.iter().flatten()).filter_map(|volume| volume.host_path.as_ref());
    KNOWN_CNIS.contains(&set.name_any().as_str())
        || (pod.is_some_and(|pod| pod.host_network == Some(true))
            && folders.any(|folder| folder.path.contains("/cni/")))
}

const KNOWN_CNIS: [&str; 8] =
    ["antrea-agent", "aws-node", "calico-node", "canal", "cilium", "kube-flannel-ds", "kube-router", "weave-net"];
