//! Deciding whether a pod is injected, and with which sidecars. Nothing here does I/O.

mod injection;
mod outcome;
mod policy;
mod record;
mod selection;

use std::borrow::Cow;

use hookway_cluster::well_known::INJECT_ANNOTATION;
use serde_json::Value;

use self::injection::Injection;
pub use self::outcome::{Decision, Outcome, Skip};
pub(crate) use self::policy::NamespaceDetails;
pub use self::policy::{PodNamespace, Policy};
pub(crate) use self::record::{
    INJECTED_ANNOTATION, INJECTED_CONTAINERS_ANNOTATION, INJECTED_REVISIONS_ANNOTATION, InjectionRecord,
};
pub(crate) use self::selection::{
    ChosenBy, asks_for_namespace_default, can_be_selected, requested_names, selected_by_labels,
};
use self::selection::{SidecarSelection, select};
use crate::catalog::Catalog;
use crate::patch::{self, PatchText};
use crate::pod;

/// Decides what to do with `pod`, and returns the patched pod if it is injected.
///
/// Injection is idempotent: deciding again on the patched pod skips it.
pub fn decide(pod: &Value, namespace: PodNamespace<'_>, catalog: &Catalog, policy: &Policy) -> Decision {
    decide_in(pod, namespace.into(), catalog, policy)
}

/// Like [`decide`], for a namespace whose labels and annotations may be known.
pub(crate) fn decide_in(pod: &Value, namespace: NamespaceDetails<'_>, catalog: &Catalog, policy: &Policy) -> Decision {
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
    match select(pod, namespace.into(), &Catalog::default(), policy) {
        SidecarSelection::Skip(Skip::Missing(name)) => Some(name),
        SidecarSelection::Deny(_) => pod::annotation(pod, INJECT_ANNOTATION).or(namespace.default).map(Into::into),
        SidecarSelection::Skip(_) | SidecarSelection::Inject { .. } => None,
    }
}

/// Like [`decide`], but returns the patch as JSON text, which is what a reply needs.
///
/// An owned `pod` is not copied. The pod in the outcome is partial: it has only some fields of the added containers.
pub(crate) fn decide_for_reply(
    pod: Cow<'_, Value>,
    namespace: NamespaceDetails<'_>,
    catalog: &Catalog,
    policy: &Policy,
) -> Decision<PatchText> {
    let mut warnings = Vec::new();
    let warning = |skip: &Skip| {
        let is_unexpected = matches!(skip, Skip::ExcludedNamespace | Skip::NoDefault | Skip::Missing(_));
        is_unexpected.then(|| skip.to_string())
    };
    let outcome = match select(&pod, namespace, catalog, policy) {
        SidecarSelection::Inject { definitions, skip_of_request } => {
            let reason = skip_of_request.as_ref().and_then(warning);
            warnings.extend(reason.map(|reason| format!("the pod gets only what its labels select: {reason}")));
            let injection = Injection { namespace, catalog, policy, warnings: &mut warnings };
            injection.run(pod, definitions).unwrap_or_else(Outcome::Denied)
        }
        SidecarSelection::Skip(skip) => {
            warnings.extend(warning(&skip).map(|reason| format!("no sidecar was injected: {reason}")));
            Outcome::Skipped(skip)
        }
        SidecarSelection::Deny(reason) => Outcome::Denied(reason),
    };
    Decision { outcome, warnings }
}

/// What deciding on a pod takes.
pub(crate) enum DecisionNeeds {
    PartialPod,
    WholePod,
    /// The whole pod, and a thread of its own, because a template can be slow.
    Templates,
}

/// Finds out from a partial pod what [`decide_for_reply`] needs for it.
pub(crate) fn needs(pod: &Value, namespace: NamespaceDetails<'_>, catalog: &Catalog, policy: &Policy) -> DecisionNeeds {
    let SidecarSelection::Inject { definitions, .. } = select(pod, namespace, catalog, policy) else {
        return DecisionNeeds::PartialPod;
    };
    let mut candidates: Vec<_> = definitions.into_iter().map(|(definition, _)| definition).collect();
    // The labels of one sidecar can make the pod match the selector of any other.
    if candidates.iter().flat_map(|definition| definition.plain_layers()).any(|sidecar| !sidecar.labels.is_empty()) {
        candidates.extend(catalog.visible_in(namespace.name).filter(|definition| definition.auto_inject.is_some()));
    }
    if candidates.iter().any(|definition| definition.is_template()) {
        DecisionNeeds::Templates
    } else if candidates.iter().flat_map(|one| one.plain_layers()).any(|sidecar| patch::needs_whole_pod(pod, sidecar)) {
        DecisionNeeds::WholePod
    } else {
        DecisionNeeds::PartialPod
    }
}

/// Parses `patch` and applies it to a copy of `pod`. Returns the patch's operations and the patched pod.
fn apply_patch(pod: &Value, patch: &[u8]) -> Result<(Vec<Value>, Value), Box<dyn std::error::Error>> {
    let mut pod = pod.clone();
    json_patch::patch(&mut pod, &serde_json::from_slice::<json_patch::Patch>(patch)?)?;
    Ok((serde_json::from_slice(patch)?, pod))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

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
            (ours("B:V2, a,a"), Some("A"), "b:v2 a:latest", 0),
            (ours("b:v2"), Some("a"), "b:v2", 1),
            (ours("b:v2,True"), Some("a"), "b:v2 a:latest", 0),
            (ours("true,b:v2"), None, "b:v2", 0),
            (ours("true,b:v2"), Some("false"), "b:v2", 0),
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

    /// The definitions that a pod with `metadata` gets in `namespace`, which has the label `tier=web`.
    fn selected(metadata: Value, namespace: &str, catalog: &Catalog) -> String {
        let pod = json!({"metadata": metadata, "spec": {"containers": [{}]}});
        let namespace =
            NamespaceDetails { name: namespace, default: None, metadata: &json!({"labels": {"tier": "web"}}) };
        match decide_in(&pod, namespace, catalog, &Policy::new(None, "t")).outcome {
            Outcome::Injected { names, pod, .. } => {
                let again = decide_in(&pod, namespace, catalog, &Policy::new(None, "t")).outcome;
                assert_eq!(again, Outcome::Skipped(Skip::AlreadyInjected));
                names.join(" ").replace(":latest", "")
            }
            _ => String::new(),
        }
    }

    #[test]
    fn selectors_add_to_what_a_pod_asks_for() {
        let catalog = Catalog::from_text(
            "name: a
---
{name: java, autoInject: {podSelector: {matchLabels: {runtime: java}}, namespaceSelector: {matchLabels: {tier: web}}}}
---
{name: never, autoInject: {namespaceSelector: {matchLabels: {tier: db}}}}",
        );
        for (annotations, namespace, expected) in [
            (json!({}), "demo", "java"),
            (json!({INJECT_ANNOTATION: "a"}), "demo", "a java"),
            (json!({"t/request": "a"}), "demo", "a java"),
            (json!({"t/request": "java"}), "demo", "java"),
            (json!({INJECT_ANNOTATION: "false"}), "demo", ""),
            (json!({"kubernetes.io/config.mirror": "1"}), "demo", ""),
            (json!({}), "kube-system", ""),
        ] {
            let metadata = json!({"labels": {"runtime": "java"}, "annotations": annotations});
            assert_eq!(selected(metadata, namespace, &catalog), expected, "{annotations}");
        }
        assert_eq!(selected(json!({"labels": {"runtime": "go"}}), "demo", &catalog), "");
    }

    #[test]
    fn a_label_that_a_sidecar_adds_selects_in_the_same_pass() {
        let catalog = Catalog::from_text(
            "{name: a, labels: {mesh: 'on'}}\n---\n{name: b, autoInject: {podSelector: {matchLabels: {mesh: 'on'}}}}",
        );
        assert_eq!(selected(json!({"annotations": {INJECT_ANNOTATION: "a"}}), "demo", &catalog), "a b");
    }

    #[test]
    fn a_teams_selector_matches_only_its_own_pods() {
        let entry = crate::catalog::CatalogEntry { team: Some("team".into()), ..Default::default() };
        let parsed = crate::definition::Definition::parse_all("{name: a, autoInject: {namespaceSelector: {}}}");
        let catalog = Catalog::new(&[], &[entry.updated(parsed)], minijinja::Value::UNDEFINED);
        assert_eq!(["team", "other"].map(|namespace| selected(json!({}), namespace, &catalog)), ["a", ""]);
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
