//! Suspending the broken webhooks that would refuse a fix, for as long as the fix takes.
//!
//! A fix's writes are read from its kubectl commands, so no fix can forget to declare one.

use hookway_base::text::shell_word;
use hookway_cluster::admission::{Labels, Write};

use super::suspension::command;
use crate::call_stage::CallStage;
use crate::diagnose::Diagnosis;
use crate::finding::{Finding, Severity};
use crate::inventory::{Controller, Inventory, Workload};
use crate::webhook::Webhook;

/// The webhooks that refuse every write that they match, because they fail closed and their calls fail.
///
/// One that the API server loads from a file is left out, because it cannot be suspended.
pub(super) fn blocking_webhooks<'a>(diagnoses: &[Diagnosis], inventory: &'a Inventory) -> Vec<&'a Webhook> {
    let in_api = inventory.webhooks.iter().filter(|webhook| webhook.manifest_file.is_none());
    in_api.filter(|webhook| diagnoses.iter().any(|it| blocks(it, webhook))).collect()
}

/// Puts `fix` between the commands that suspend and resume those of `blockers` that would refuse it, if any would.
pub(super) fn unblock(fix: &mut Vec<String>, blockers: &[&Webhook], inventory: &Inventory) {
    let commands: Vec<_> = fix.iter().filter_map(|line| KubectlCommand::parse(line)).collect();
    let writes: Vec<_> = commands.iter().flat_map(|command| command.writes(inventory)).collect();
    let is_in_the_way = |webhook: &&Webhook| writes.iter().any(|write| write.is_seen_by(webhook, inventory));
    let in_the_way: Vec<_> = blockers.iter().copied().filter(is_in_the_way).collect();
    if in_the_way.is_empty() {
        return;
    }
    let mut steps =
        vec!["# A broken webhook would refuse the fix. Suspend it first, which stops its policy:".to_owned()];
    steps.extend(in_the_way.iter().map(|webhook| command("suspend", webhook)));
    steps.append(fix);
    steps.push("# Once the fix has taken effect, enforce the policy again:".into());
    // A controller creates its pods later, and they would be refused if the webhook were resumed before that.
    for command in &commands {
        steps.extend(command.restarted(inventory).map(|(workload, controller)| {
            let name = shell_word(&controller.to_string());
            format!("kubectl -n {} rollout status {name} --timeout=2m", shell_word(&workload.namespace))
        }));
    }
    steps.extend(in_the_way.iter().map(|webhook| command("resume", webhook)));
    *fix = steps;
}

/// Ends the first fix of a blocking webhook with the offer to suspend it, unless the fix does that already.
///
/// The offer is commented out, so that pasting a whole fix never leaves a policy suspended.
pub(super) fn offer_suspension(diagnosis: &mut Diagnosis, blockers: &[&Webhook]) {
    let Some(webhook) = blockers.iter().find(|webhook| blocks(diagnosis, webhook)) else { return };
    let suspend = command("suspend", webhook);
    if let Some(finding) = diagnosis.findings.first_mut().filter(|finding| !finding.fix.contains(&suspend)) {
        finding.fix.push("# To let writes pass until then, without its policy:".into());
        finding.fix.push(format!("#   {suspend}"));
    }
}

/// Whether `diagnosis` is that of `webhook`, and shows that it refuses writes.
fn blocks(diagnosis: &Diagnosis, webhook: &Webhook) -> bool {
    let fails_calls = |finding: &Finding| {
        finding.severity == Severity::Error
            && CallStage::stopped_by(finding.code).is_some_and(|stage| stage != CallStage::Admission)
    };
    webhook.admission().is_some_and(|admission| admission.fails_closed())
        && diagnosis.findings.iter().any(fails_calls)
        && diagnosis.subject == webhook.subject()
        && diagnosis.title == webhook.title()
}

/// A kubectl command in a fix.
struct KubectlCommand {
    namespace: Option<String>,
    /// The verb and its arguments.
    words: Vec<String>,
}

/// A write that a fix causes, either by itself or through a controller.
struct PlannedWrite<'a> {
    operation: &'static str,
    group: &'static str,
    resource: String,
    namespace: Option<&'a str>,
    labels: Labels,
}

impl KubectlCommand {
    fn parse(line: &str) -> Option<Self> {
        let mut words = shlex::split(line.strip_prefix("kubectl ")?)?;
        let namespace = if words.first()? == "-n" && words.len() > 1 { words.drain(..2).nth(1) } else { None };
        Some(Self { namespace, words })
    }

    /// Writes of webhook configurations are left out, because the API server never sends those to a webhook.
    fn writes<'a>(&'a self, inventory: &'a Inventory) -> Vec<PlannedWrite<'a>> {
        let write = |operation, group, resource: &str, labels: &Labels| PlannedWrite {
            operation,
            group,
            resource: resource.into(),
            namespace: self.namespace.as_deref(),
            labels: labels.clone(),
        };
        let unknown = Labels::new();
        let mut writes = Vec::new();
        let words: Vec<_> = self.words.iter().map(String::as_str).collect();
        match words[..] {
            ["delete", "pod", name, ..] => {
                let has_pod = |workload: &&Workload| workload.pod_names.values().any(|pod| pod == name);
                let labels = self.workloads(inventory).find(has_pod).map_or(&unknown, |workload| &workload.labels);
                writes.extend(["DELETE", "CREATE"].map(|operation| write(operation, "", "pods", labels)));
            }
            [verb @ ("patch" | "delete"), object, ..] => {
                let operation = if verb == "patch" { "UPDATE" } else { "DELETE" };
                let kind = object.split('/').next().unwrap_or_default();
                let group = CLUSTER_KINDS.iter().find(|(known, _)| *known == kind);
                writes.extend(group.map(|(_, group)| write(operation, group, &format!("{kind}s"), &unknown)));
            }
            _ => {}
        }
        for (workload, Controller { kind, object }) in self.restarted(inventory) {
            if words[0] == "scale" {
                writes.push(write("UPDATE", "apps", &format!("{kind}s/scale"), &unknown));
            } else {
                writes.push(write("UPDATE", "apps", &format!("{kind}s"), &object.metadata.labels));
                writes.push(write("DELETE", "", "pods", &workload.labels));
            }
            if *kind == "deployment" {
                let operations = if words[0] == "scale" { &["UPDATE"][..] } else { &["CREATE", "UPDATE"] };
                writes.extend(operations.iter().map(|it| write(it, "apps", "replicasets", &workload.labels)));
            }
            writes.push(write("CREATE", "", "pods", &workload.labels));
        }
        writes
    }

    /// The controllers that the command makes create pods.
    fn restarted<'a>(&'a self, inventory: &'a Inventory) -> impl Iterator<Item = (&'a Workload, &'a Controller)> {
        let words: Vec<_> = self.words.iter().map(String::as_str).collect();
        let mut names = match &words[..] {
            ["scale", names @ ..] | ["rollout", "restart", names @ ..] | ["set", _, names @ ..] => names.to_vec(),
            _ => Vec::new(),
        };
        let controllers = self.workloads(inventory).flat_map(|pods| pods.controllers.iter().map(move |it| (pods, it)));
        // Several Services can have one controller, so each name is used up by its first match.
        controllers.filter(move |(_, controller)| {
            let position = names.iter().position(|name| *name == controller.to_string());
            position.map(|position| names.swap_remove(position)).is_some()
        })
    }

    fn workloads<'a>(&'a self, inventory: &'a Inventory) -> impl Iterator<Item = &'a Workload> {
        let all = inventory.workloads.values().chain(inventory.ca_injector.workload());
        all.filter(|workload| Some(&workload.namespace) == self.namespace.as_ref())
    }
}

impl PlannedWrite<'_> {
    /// `matchConditions` are taken to hold, because they usually exempt only a few users or resources.
    fn is_seen_by(&self, webhook: &Webhook, inventory: &Inventory) -> bool {
        let namespace_labels = self.namespace.map(|namespace| inventory.namespace_labels(namespace));
        let write = Write {
            operation: self.operation,
            group: self.group,
            version: "v1",
            resource: &self.resource,
            namespace_labels: namespace_labels.as_ref(),
            labels: &self.labels,
        };
        webhook.admission().is_some_and(|admission| admission.matches(&write))
    }
}

/// The kinds that fixes patch or delete and that webhooks can see, each with its API group.
const CLUSTER_KINDS: [(&str, &str); 2] =
    [("apiservice", "apiregistration.k8s.io"), ("customresourcedefinition", "apiextensions.k8s.io")];
