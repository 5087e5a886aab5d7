//! Deciding whether a pod is injected, and with which sidecars. Nothing here does I/O.

mod outcome;
mod policy;
mod selection;

use std::borrow::Cow;

use hookway_cluster::well_known::INJECT_ANNOTATION;
use serde_json::{Value, json};

pub use self::outcome::{Decision, Outcome, Skip};
pub use self::policy::{PodNamespace, Policy};
pub(crate) use self::selection::asks_for_namespace_default;
use self::selection::{Dialect, RequestedSidecars, SidecarSelection, select};
use crate::catalog::Catalog;
use crate::definition::TemplateContext;
use crate::patch::{self, ANNOTATIONS_POINTER, NamedSidecar, PatchEditor, PatchText};
use crate::pod;

/// Decides what to do with `pod`, and returns the patched pod if it is injected.
///
/// Injection is idempotent: deciding again on the patched pod skips it.
pub fn decide(pod: &Value, namespace: PodNamespace<'_>, catalog: &Catalog, policy: &Policy) -> Decision {
    let Decision { outcome, warnings } = decide_for_reply(Cow::Borrowed(pod), namespace, catalog, policy);
    let outcome = match outcome {
        Outcome::Injected { names, operations, .. } => match apply_patch(pod, &operations) {
            Ok((operations, pod)) => Outcome::Injected { names, operations, pod },
            Err(error) => Outcome::Denied(format!("its patch cannot be applied: {error}")),
        },
        Outcome::Skipped(skip) => Outcome::Skipped(skip),
        Outcome::Denied(reason) => Outcome::Denied(reason),
    };
    Decision { outcome, warnings }
}

/// Returns the definitions that an existing pod asked for, if it should have been injected and never was.
///
/// Only the pod's metadata is read.
pub fn lacks_sidecar(pod: &Value, namespace: PodNamespace<'_>, policy: &Policy) -> Option<String> {
    if pod::annotation(pod, INJECTED_ANNOTATION).is_some() {
        return None;
    }
    // In an empty catalog every definition is missing, so each pod that would be injected fails the lookup.
    match select(pod, namespace, &Catalog::default(), policy) {
        SidecarSelection::Skip(Skip::Missing(name)) => Some(name),
        SidecarSelection::Deny(_) => pod::annotation(pod, INJECT_ANNOTATION).or(namespace.default).map(Into::into),
        SidecarSelection::Skip(_) | SidecarSelection::Inject(_) => None,
    }
}

/// Like [`decide`], but returns the patch as JSON text, which is what a reply needs.
///
/// An owned `pod` is not copied. The pod in the outcome is partial: it has only some fields of the added containers.
pub(crate) fn decide_for_reply(
    pod: Cow<'_, Value>,
    namespace: PodNamespace<'_>,
    catalog: &Catalog,
    policy: &Policy,
) -> Decision<PatchText> {
    let mut warnings = Vec::new();
    let outcome = match select(&pod, namespace, catalog, policy) {
        SidecarSelection::Inject(request) => inject(pod, namespace, &request, catalog, policy, &mut warnings),
        SidecarSelection::Skip(skip) => Outcome::Skipped(skip),
        SidecarSelection::Deny(reason) => Outcome::Denied(reason),
    };
    if let Outcome::Skipped(skip @ (Skip::ExcludedNamespace | Skip::NoDefault | Skip::Missing(_))) = &outcome {
        warnings.push(format!("no sidecar was injected: {skip}"));
    }
    Decision { outcome, warnings }
}

/// Whether deciding on `pod` may render a template, which can be slow and needs the whole pod.
pub(crate) fn needs_templates(pod: &Value, namespace: PodNamespace<'_>, catalog: &Catalog, policy: &Policy) -> bool {
    match select(pod, namespace, catalog, policy) {
        SidecarSelection::Inject(request) => request.definitions.iter().any(|definition| definition.is_template()),
        SidecarSelection::Skip(_) | SidecarSelection::Deny(_) => false,
    }
}

/// Renders the requested definitions that the pod does not have yet, and builds the patch that adds them.
fn inject(
    pod: Cow<'_, Value>,
    namespace: PodNamespace<'_>,
    request: &RequestedSidecars<'_>,
    catalog: &Catalog,
    policy: &Policy,
    warnings: &mut Vec<String>,
) -> Outcome<PatchText> {
    let record = InjectionRecord::read(&pod).unwrap_or_default();
    let context = TemplateContext::new(&pod, namespace.namespace, &catalog.values);
    let mut sidecars = Vec::new();
    for definition in &request.definitions {
        let name = &definition.name;
        if record.definitions.iter().any(|injected| injected == name.as_str()) {
            continue;
        }
        match definition.render(&context) {
            Ok(sidecar) => sidecars.push(NamedSidecar { name, sidecar }),
            Err(problem) => return Outcome::Denied(format!("the sidecar definition {name} failed: {problem}")),
        }
    }
    if sidecars.is_empty() {
        return Outcome::Skipped(Skip::AlreadyInjected);
    }
    // tumblr's injector has no such check, so pods that use its annotation are exempt.
    if request.dialect == Dialect::Hookway {
        remove_unsafe_on_host_network(&pod, &mut sidecars, warnings);
        if sidecars.is_empty() {
            return Outcome::Skipped(Skip::HostNetwork);
        }
    }

    let mut editor = PatchEditor::new(pod.into_owned());
    if let Err(reason) = patch::add_sidecars(&mut editor, &sidecars, warnings) {
        return Outcome::Denied(reason);
    }
    match request.dialect {
        Dialect::Hookway => record.write_with(&sidecars, &mut editor),
        Dialect::Tumblr => editor.set(ANNOTATIONS_POINTER, &policy.tumblr_status_annotation(), json!("injected")),
    }
    let (pod, operations) = editor.finish();
    let names = sidecars.iter().map(|added| added.name.with_version()).collect();
    Outcome::Injected { names, operations, pod }
}

/// Removes the sidecars that do not allow the host network, if the pod uses it or another sidecar turns it on.
///
/// Whatever such a sidecar does to its pod's network, such as redirecting traffic, it would do to the node's.
fn remove_unsafe_on_host_network(pod: &Value, sidecars: &mut Vec<NamedSidecar<'_>>, warnings: &mut Vec<String>) {
    if pod["spec"]["hostNetwork"] != true && !sidecars.iter().any(|added| added.sidecar.host_network) {
        return;
    }
    for NamedSidecar { name, .. } in sidecars.extract_if(.., |added| !added.sidecar.allows_host_network()) {
        warnings.push(format!("{name} was not injected: the pod uses hostNetwork, and {name} lacks allowHostNetwork"));
    }
}

/// What earlier injections have added to a pod, according to its annotations.
#[derive(Default)]
struct InjectionRecord {
    definitions: Vec<String>,
    containers: Vec<String>,
}

impl InjectionRecord {
    /// Returns `None` if the pod has no record, or lacks a container that the record lists. A manifest that was copied
    /// from a running pod can have the annotations without the containers.
    fn read(pod: &Value) -> Option<Self> {
        let list = |key| Some(pod::annotation(pod, key)?.split_terminator(',').map(str::to_owned).collect());
        let record =
            Self { definitions: list(INJECTED_ANNOTATION)?, containers: list(INJECTED_CONTAINERS_ANNOTATION)? };
        let is_intact = record.containers.iter().all(|name| pod::has_container(pod, &json!(name)));
        if is_intact { Some(record) } else { None }
    }

    /// Adds `sidecars` to the record, and sets the pod's annotations to it.
    fn write_with(mut self, sidecars: &[NamedSidecar<'_>], editor: &mut PatchEditor) {
        for NamedSidecar { name, sidecar } in sidecars {
            self.definitions.push(name.to_string());
            let containers = sidecar.all_containers().filter_map(|container| container["name"].as_str());
            self.containers.extend(containers.map(str::to_owned));
        }
        editor.set(ANNOTATIONS_POINTER, INJECTED_CONTAINERS_ANNOTATION, self.containers.join(",").into());
        editor.set(ANNOTATIONS_POINTER, INJECTED_ANNOTATION, self.definitions.join(",").into());
    }
}

/// Parses `patch` and applies it to a copy of `pod`. Returns the patch's operations and the patched pod.
fn apply_patch(pod: &Value, patch: &[u8]) -> Result<(Vec<Value>, Value), Box<dyn std::error::Error>> {
    let mut pod = pod.clone();
    json_patch::patch(&mut pod, &serde_json::from_slice::<json_patch::Patch>(patch)?)?;
    Ok((serde_json::from_slice(patch)?, pod))
}

/// The annotation that lists the definitions which a pod has been given.
const INJECTED_ANNOTATION: &str = "hookway.dev/injected";
/// The annotation that lists the containers which were added. It tells them from the pod's own of the same name.
const INJECTED_CONTAINERS_ANNOTATION: &str = "hookway.dev/injected-containers";

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a summary of the outcome, and the number of warnings.
    fn outcome(annotations: Value, namespace: &str, default: Option<&str>, host_network: bool) -> (String, usize) {
        let catalog =
            Catalog::from_text("name: a\n---\nname: b:v2\nallowHostNetwork: true\n---\nname: c\nhostNetwork: true");
        let pod = json!({
            "metadata": {"annotations": annotations},
            "spec": {"containers": [{}], "hostNetwork": host_network},
        });
        let Decision { outcome, warnings } =
            decide(&pod, PodNamespace { namespace, default }, &catalog, &Policy::new(Some("own"), "t"));
        let summary = match outcome {
            Outcome::Injected { names, .. } => names.join(" "),
            Outcome::Skipped(skip) => format!("{skip:?}"),
            Outcome::Denied(reason) => reason,
        };
        (summary, warnings.len())
    }

    #[test]
    fn a_pods_annotation_overrides_its_namespaces_default() {
        let ours = |text: &str| json!({INJECT_ANNOTATION: text});
        let unknown = r#"hookway.dev/inject asks for "b", which is not a sidecar definition; there are: a, b:v2, c"#;
        for (annotations, default, expected, warnings) in [
            (json!(null), None, "NotAsked", 0),
            (json!(null), Some("a"), "a:latest", 0),
            (json!(null), Some(""), "NoDefault", 1),
            (ours("true"), Some("a"), "a:latest", 0),
            (ours("B:V2, a,a"), Some("x"), "b:v2 a:latest", 0),
            (ours("False"), Some("a"), "OptedOut", 0),
            (ours("a,b"), None, unknown, 0),
            (json!({"kubernetes.io/config.mirror": "1"}), Some("a"), "StaticPod", 0),
            (json!({"t/request": "A:latest"}), Some("b:v2"), "a:latest", 0),
            (json!({"t/request": "a", "t/status": "Injected"}), None, "AlreadyInjected", 0),
            (json!({"t/request": "b"}), None, "Missing(\"b\")", 1),
        ] {
            assert_eq!(outcome(annotations, "demo", default, false), (expected.into(), warnings));
        }
    }

    #[test]
    fn system_namespaces_and_the_host_network_are_skipped_with_a_warning() {
        for namespace in ["kube-system", "own"] {
            assert_eq!(
                outcome(json!({INJECT_ANNOTATION: "a"}), namespace, None, false),
                ("ExcludedNamespace".into(), 1)
            );
        }
        assert_eq!(outcome(json!({INJECT_ANNOTATION: "a"}), "demo", None, true), ("HostNetwork".into(), 1));
        assert_eq!(outcome(json!({INJECT_ANNOTATION: "a,b:v2"}), "demo", None, true), ("b:v2".into(), 1));
        assert_eq!(outcome(json!({INJECT_ANNOTATION: "a,c"}), "demo", None, false), ("c:latest".into(), 1));
        assert_eq!(outcome(json!({"t/request": "a"}), "demo", None, true), ("a:latest".into(), 0));
    }
}
