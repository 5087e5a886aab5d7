//! Listing the sidecars of the cluster's pods by workload, for `hookway sidecars`.

use std::collections::BTreeMap;
use std::fmt::Write;

use hookway_base::text::{one_line, shell_word};
use hookway_cluster::api::ApiError;
use hookway_injector::{AuditedPod, Catalog, Policy, SidecarAudit, SidecarState};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Namespace;
use serde::Serialize;
use serde_json::{Value, json};

use crate::inventory::pods::{RunningDefinitions, for_each_pod, unfinished_pods};
use crate::source::{ListQuery, ObjectSource};

/// The state of every sidecar, by workload. Its size depends on the number of workloads, and not on that of pods.
pub struct SidecarReport {
    workloads: BTreeMap<Workload, WorkloadSidecars>,
    notes: Vec<String>,
}

impl SidecarReport {
    /// Reads the definitions that the running injectors have published in their Leases in `namespace`.
    ///
    /// It also returns a sentence for the report if the injectors disagree.
    pub async fn running_definitions(
        source: &ObjectSource,
        namespace: &str,
    ) -> Result<(Option<Catalog>, Option<String>), ApiError> {
        let leases = source.list::<Lease>(ListQuery::of::<Lease>().in_namespace(namespace)).await?;
        let RunningDefinitions { catalog, disagreement } = RunningDefinitions::from_leases(&leases);
        Ok((catalog, disagreement))
    }

    /// Compares the pods that have not finished with `catalog`, in `pod_namespace` or else in every namespace.
    pub async fn read(
        source: &ObjectSource,
        catalog: Catalog,
        policy: Policy,
        pod_namespace: Option<&str>,
        notes: Vec<String>,
    ) -> Result<Self, ApiError> {
        let namespaces = source.list(ListQuery::of::<Namespace>().metadata_only()).await?;
        let audit = SidecarAudit::new(Some(catalog), namespaces, policy);
        let query = pod_namespace.into_iter().fold(unfinished_pods(), ListQuery::in_namespace);
        let mut workloads = BTreeMap::<_, WorkloadSidecars>::new();
        let mut add = |pod: &Value| {
            let audited = audit.examine(pod);
            if !audited.sidecars.is_empty() {
                workloads.entry(Workload::of(pod)).or_default().add(pod, audited);
            }
        };
        for_each_pod(source, query, &mut add).await?;
        Ok(Self { workloads, notes })
    }

    /// Whether every pod has today's revision of each of its sidecars.
    pub fn is_all_current(&self) -> bool {
        self.workloads.values().all(WorkloadSidecars::is_current)
    }

    /// A table with a row for each sidecar of each workload, followed by the commands that bring them up to date.
    pub fn text(&self) -> String {
        let mut rows = vec![["NAMESPACE", "WORKLOAD", "SIDECAR", "STATE", "PODS"].map(String::from)];
        for (workload, found) in &self.workloads {
            for ((sidecar, state), pods) in &found.pods {
                let state = format!("{state:?}").to_lowercase();
                let row = [&workload.namespace, &workload.resource(), sidecar, &state, &pods.count.to_string()];
                rows.push(row.map(|cell| one_line(&format!("{cell:.100}"))));
            }
        }
        let widths: [usize; 5] = std::array::from_fn(|at| rows.iter().map(|row| row[at].len()).max().unwrap_or(0));
        let mut text = String::new();
        for row in &rows {
            let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
            let _ = writeln!(text, "{}", cells.join("  ").trim_end());
        }
        if self.workloads.is_empty() {
            text = "No pod has a sidecar, or should have one.\n".into();
        }
        let fixes: Vec<_> = self.workloads.iter().filter_map(|(workload, found)| found.fix(workload)).collect();
        if !fixes.is_empty() {
            text.push_str("\nTo bring them up to date:\n");
        }
        for fix in fixes {
            let _ = writeln!(text, "  {}", one_line(&fix));
        }
        for note in &self.notes {
            let _ = writeln!(text, "\n{}", one_line(note));
        }
        text
    }

    /// The report in the format that docs/reference/injector.md describes.
    pub fn json(&self) -> Value {
        let describe = |(workload, found): (&Workload, &WorkloadSidecars)| {
            let sidecar = |((name, state), pods): (&(String, SidecarState), &PodSample)| json!({"name": name, "state": state, "count": pods.count, "pods": pods.names});
            let mut described = json!(workload);
            described["sidecars"] = found.pods.iter().map(sidecar).collect();
            described["fix"] = found.fix(workload).into();
            described
        };
        json!({"workloads": self.workloads.iter().map(describe).collect::<Vec<_>>(), "notes": self.notes})
    }
}

/// The controller of a pod, or the pod itself if it has none.
#[derive(Eq, Ord, PartialEq, PartialOrd, Serialize)]
struct Workload {
    namespace: String,
    kind: String,
    name: String,
}

impl Workload {
    fn of(pod: &Value) -> Self {
        let metadata = &pod["metadata"];
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let mut owners = metadata["ownerReferences"].as_array().into_iter().flatten();
        let (mut kind, mut name) = match owners.find(|owner| owner["controller"] == true) {
            Some(owner) => (text(&owner["kind"]), text(&owner["name"])),
            None => ("Pod".into(), text(&metadata["name"])),
        };
        // A Deployment names each of its ReplicaSets after itself and this label.
        let suffix = format!("-{}", text(&metadata["labels"]["pod-template-hash"]));
        if kind == "ReplicaSet"
            && let Some(deployment) = name.strip_suffix(&suffix)
        {
            (kind, name) = ("Deployment".into(), deployment.into());
        }
        Self { namespace: metadata["namespace"].as_str().unwrap_or("default").into(), kind, name }
    }

    /// The workload as kubectl names it, such as `deployment/web`.
    fn resource(&self) -> String {
        format!("{}/{}", self.kind.to_lowercase(), self.name)
    }
}

#[derive(Default)]
struct WorkloadSidecars {
    /// The pods that have each sidecar in each state.
    pods: BTreeMap<(String, SidecarState), PodSample>,
    undefined: Option<String>,
    is_from_manifest: bool,
}

#[derive(Default)]
struct PodSample {
    count: usize,
    /// The first few of the pods.
    names: Vec<String>,
}

impl WorkloadSidecars {
    fn add(&mut self, pod: &Value, audited: AuditedPod) {
        self.undefined = self.undefined.take().or(audited.undefined);
        // A restart does add a sidecar that the manifest lacks.
        let is_outdated = |(_, state): &(_, _)| !matches!(state, SidecarState::Current | SidecarState::Missing);
        self.is_from_manifest |= audited.is_from_manifest && audited.sidecars.iter().any(is_outdated);
        for sidecar in audited.sidecars {
            let pods = self.pods.entry(sidecar).or_default();
            pods.count += 1;
            if pods.names.len() < MAX_POD_NAMES {
                pods.names.extend(pod["metadata"]["name"].as_str().map(Into::into));
            }
        }
    }

    fn is_current(&self) -> bool {
        self.pods.keys().all(|(_, state)| *state == SidecarState::Current)
    }

    /// A command that brings the workload up to date, or else a shell comment that says how to.
    fn fix(&self, workload: &Workload) -> Option<String> {
        if self.is_current() {
            return None;
        }
        let (namespace, resource) = (shell_word(&workload.namespace), shell_word(&workload.resource()));
        let advice = match (&self.undefined, workload.kind.as_str()) {
            (Some(name), _) => {
                format!("do not restart it yet: new pods are denied until {name:.100} is defined or not asked for")
            }
            _ if self.is_from_manifest => "run its manifest through `hookway inject --update`, and apply that".into(),
            (None, "Deployment" | "StatefulSet" | "DaemonSet") => {
                return Some(format!("kubectl -n {namespace} rollout restart {resource}"));
            }
            (None, "Pod") => "delete it, and create it again".into(),
            (None, "Job") => "let it finish; only new pods change".into(),
            (None, _) => "delete its pods, so that it replaces them".into(),
        };
        Some(format!("# {resource} in {namespace}: {advice}"))
    }
}

const MAX_POD_NAMES: usize = 10;
