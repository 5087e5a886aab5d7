//! Whether a pod is injected, and with what.

use std::borrow::Cow;
use std::fmt;

use serde_json::{Value, json};

use crate::INJECT_ANNOTATION;
use crate::catalog::Catalog;
use crate::definition::{Definition, DefinitionName, TemplateContext};
use crate::patch::editor::{PatchEditor, PatchText};
use crate::patch::{self, ANNOTATIONS};

/// The settings that bear on every pod.
#[derive(Clone)]
pub struct Policy {
    /// Pods here are never injected, so that the cluster and Hookway can always start.
    pub excluded_namespaces: Vec<String>,
    /// The prefix of tumblr's `request` and `status` annotations.
    pub tumblr_prefix: String,
}

/// Where a pod is being created.
#[derive(Clone, Copy)]
pub struct PodNamespace<'a> {
    pub namespace: &'a str,
    /// What the namespace gives to pods that say nothing, if it is labelled for that. Empty if it names nothing.
    pub default: Option<&'a str>,
}

#[derive(Debug)]
pub struct Decision<Patch = Vec<Value>> {
    pub outcome: Outcome<Patch>,
    /// For whoever is creating the pod.
    pub warnings: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum Outcome<Patch = Vec<Value>> {
    /// `operations` are the RFC 6902 patch that gives `pod`, and `names` have their versions.
    Injected {
        names: Vec<String>,
        operations: Patch,
        pod: Value,
    },
    Skipped(Skip),
    /// The pod must not run without what it asked for.
    Denied(String),
}

#[derive(Debug, PartialEq)]
pub enum Skip {
    NotAsked,
    OptedOut,
    ExcludedNamespace,
    AlreadyInjected,
    StaticPod,
    HostNetwork,
    NoDefault,
    /// Asked for by tumblr's annotation, under which such a pod has always been admitted.
    Missing(String),
}

impl Policy {
    /// Excludes the system's namespaces, and Hookway's `own` if it has one.
    pub fn new(own: Option<&str>, tumblr_prefix: &str) -> Self {
        let excluded = ["kube-node-lease", "kube-public", "kube-system"].into_iter().chain(own);
        Self { excluded_namespaces: excluded.map(Into::into).collect(), tumblr_prefix: tumblr_prefix.into() }
    }

    pub(crate) fn tumblr_request(&self) -> String {
        format!("{}/request", self.tumblr_prefix)
    }

    fn tumblr_status(&self) -> String {
        format!("{}/status", self.tumblr_prefix)
    }
}

/// Decides what `pod` gains. The result of an injection needs no further one.
pub fn decide(pod: &Value, place: PodNamespace<'_>, catalog: &Catalog, policy: &Policy) -> Decision {
    let Decision { outcome, warnings } = decide_for_reply(Cow::Borrowed(pod), place, catalog, policy);
    let outcome = match outcome {
        Outcome::Injected { names, operations, .. } => match applied(pod, &operations) {
            Ok((operations, pod)) => Outcome::Injected { names, operations, pod },
            Err(error) => Outcome::Denied(format!("its patch cannot be applied: {error}")),
        },
        Outcome::Skipped(skip) => Outcome::Skipped(skip),
        Outcome::Denied(reason) => Outcome::Denied(reason),
    };
    Decision { outcome, warnings }
}

/// The same, for a reply. A pod that is given away need not be copied, and comes back with its sidecars in outline.
pub(crate) fn decide_for_reply(
    pod: Cow<'_, Value>,
    place: PodNamespace<'_>,
    catalog: &Catalog,
    policy: &Policy,
) -> Decision<PatchText> {
    let mut warnings = Vec::new();
    let outcome = choose(&pod, place, catalog, policy)
        .and_then(|request| inject(pod, place, &request, catalog, policy, &mut warnings));
    let (Ok(outcome) | Err(outcome)) = outcome;
    if let Outcome::Skipped(skip @ (Skip::ExcludedNamespace | Skip::NoDefault | Skip::Missing(_))) = &outcome {
        warnings.push(format!("no sidecar was injected: {skip}"));
    }
    Decision { outcome, warnings }
}

/// What a stored pod asked for, if it was never injected. Only its metadata is read.
pub fn lacks_sidecar(pod: &Value, place: PodNamespace<'_>, policy: &Policy) -> Option<String> {
    let annotation = |key: &str| pod["metadata"]["annotations"][key].as_str();
    // With no definitions, every pod that would be injected asks for one that is missing.
    match choose(pod, place, &Catalog::default(), policy) {
        _ if annotation(INJECTED_ANNOTATION).is_some() => None,
        Err(Outcome::Skipped(Skip::Missing(name))) => Some(name),
        Err(Outcome::Denied(_)) => annotation(INJECT_ANNOTATION).or(place.default).map(Into::into),
        _ => None,
    }
}

/// Whether the pod says that its namespace names a sidecar.
pub(crate) fn asks_for_the_default(pod: &Value) -> bool {
    pod["metadata"]["annotations"][INJECT_ANNOTATION]
        .as_str()
        .is_some_and(|yes| yes.trim().eq_ignore_ascii_case("true"))
}

/// Whether [`decide`] would have to fill in a template, which can be slow.
pub(crate) fn needs_templates(pod: &Value, place: PodNamespace<'_>, catalog: &Catalog, policy: &Policy) -> bool {
    choose(pod, place, catalog, policy).is_ok_and(|request| request.definitions.iter().any(|one| one.is_template()))
}

/// The operations of `patch`, and what they make of `pod`.
fn applied(pod: &Value, patch: &[u8]) -> Result<(Vec<Value>, Value), Box<dyn std::error::Error>> {
    let mut pod = pod.clone();
    json_patch::patch(&mut pod, &serde_json::from_slice::<json_patch::Patch>(patch)?)?;
    Ok((serde_json::from_slice(patch)?, pod))
}

struct RequestedSidecars<'a> {
    definitions: Vec<&'a Definition>,
    by_tumblrs_annotation: bool,
}

/// An `Err` is an outcome that is known without looking further.
fn choose<'a>(
    pod: &Value,
    place: PodNamespace<'_>,
    catalog: &'a Catalog,
    policy: &Policy,
) -> Result<RequestedSidecars<'a>, Outcome<PatchText>> {
    let skip = |reason| Err(Outcome::Skipped(reason));
    let annotations = &pod["metadata"]["annotations"];
    let annotation = |key: &str| annotations[key].as_str().map(str::trim).filter(|text| !text.is_empty());
    let (asked, by_tumblrs_annotation) = match annotation(INJECT_ANNOTATION) {
        Some(no) if no.eq_ignore_ascii_case("false") => return skip(Skip::OptedOut),
        Some(yes) if yes.eq_ignore_ascii_case("true") && place.default.is_some() => (place.default, false),
        Some(names) => (Some(names), false),
        None => annotation(&policy.tumblr_request()).map_or((place.default, false), |name| (Some(name), true)),
    };
    let asked = match asked.map(str::trim) {
        None => return skip(Skip::NotAsked),
        Some(no) if no.eq_ignore_ascii_case("false") && !by_tumblrs_annotation => return skip(Skip::OptedOut),
        Some(_) if policy.excluded_namespaces.iter().any(|name| name == place.namespace) => {
            return skip(Skip::ExcludedNamespace);
        }
        Some(_) if annotation("kubernetes.io/config.mirror").is_some() => return skip(Skip::StaticPod),
        Some("") => return skip(Skip::NoDefault),
        Some(asked) => asked,
    };
    let find = |text: &str| text.parse::<DefinitionName>().ok().and_then(|name| catalog.get(&name, place.namespace));
    if by_tumblrs_annotation {
        if annotation(&policy.tumblr_status()).is_some_and(|status| status.eq_ignore_ascii_case("injected")) {
            return skip(Skip::AlreadyInjected);
        }
        let definition = find(asked).ok_or_else(|| Outcome::Skipped(Skip::Missing(asked.into())))?;
        return Ok(RequestedSidecars { definitions: vec![definition], by_tumblrs_annotation });
    }
    let mut definitions = Vec::<&Definition>::new();
    for text in asked.split(',').map(str::trim).filter(|text| !text.is_empty()) {
        let definition = find(text).ok_or_else(|| Outcome::Denied(unknown(text, catalog, place.namespace)))?;
        if !definitions.iter().any(|other| other.name == definition.name) {
            definitions.push(definition);
        }
    }
    if definitions.is_empty() {
        return Err(Outcome::Denied(unknown(asked, catalog, place.namespace)));
    }
    Ok(RequestedSidecars { definitions, by_tumblrs_annotation })
}

fn unknown(asked: &str, catalog: &Catalog, namespace: &str) -> String {
    let known: Vec<_> = catalog.visible_in(namespace).map(|definition| definition.name.to_string()).collect();
    let known = if known.is_empty() { "there are none".into() } else { format!("there are: {}", known.join(", ")) };
    let broken = if catalog.problems().is_empty() { "" } else { " (some could not be read; see Hookway's log)" };
    format!("{INJECT_ANNOTATION} asks for {asked:?}, which is not a sidecar definition; {known}{broken}")
}

fn inject(
    pod: Cow<'_, Value>,
    place: PodNamespace<'_>,
    request: &RequestedSidecars<'_>,
    catalog: &Catalog,
    policy: &Policy,
    warnings: &mut Vec<String>,
) -> Result<Outcome<PatchText>, Outcome<PatchText>> {
    let record = |key: &str| {
        pod["metadata"]["annotations"][key]
            .as_str()
            .map(|list| Vec::from_iter(list.split_terminator(',').map(str::to_owned)))
    };
    // A manifest that was copied from a running pod can carry the record without the containers.
    let is_intact = |containers: &Vec<String>| containers.iter().all(|name| patch::has_container(&pod, &json!(name)));
    let (mut names, mut containers) =
        record(INJECTED_ANNOTATION).zip(record(CONTAINERS_ANNOTATION).filter(is_intact)).unwrap_or_default();

    let (context, mut sidecars) = (TemplateContext::new(&pod, place.namespace, &catalog.values), Vec::new());
    for definition in request.definitions.iter().filter(|definition| !names.contains(&definition.name.to_string())) {
        let failed = |problem| Outcome::Denied(format!("the sidecar definition {} failed: {problem}", definition.name));
        sidecars.push((&definition.name, definition.render(&context).map_err(failed)?));
    }
    let mut skip = Skip::AlreadyInjected;
    // What a sidecar does to its pod's network, it would do to the node's. tumblr's users have never had this guard.
    if !request.by_tumblrs_annotation
        && (pod["spec"]["hostNetwork"] == true || sidecars.iter().any(|(_, one)| one.host_network))
    {
        for (name, _) in
            sidecars.extract_if(.., |(_, sidecar)| !sidecar.host_network && sidecar.allow_host_network != Some(true))
        {
            warnings
                .push(format!("{name} was not injected: the pod uses hostNetwork, and {name} lacks allowHostNetwork"));
            skip = Skip::HostNetwork;
        }
    }
    if sidecars.is_empty() {
        return Err(Outcome::Skipped(skip));
    }

    let mut editor = PatchEditor::new(pod.into_owned());
    patch::apply(&mut editor, &sidecars, warnings).map_err(Outcome::Denied)?;
    if request.by_tumblrs_annotation {
        editor.set(ANNOTATIONS, &policy.tumblr_status(), json!("injected"));
    } else {
        containers.extend(
            sidecars
                .iter()
                .flat_map(|(_, sidecar)| sidecar.all_containers())
                .filter_map(|one| Some(one["name"].as_str()?.to_owned())),
        );
        editor.set(ANNOTATIONS, CONTAINERS_ANNOTATION, containers.join(",").into());
        names.extend(sidecars.iter().map(|(name, _)| name.to_string()));
        editor.set(ANNOTATIONS, INJECTED_ANNOTATION, names.join(",").into());
    }
    let (pod, operations) = editor.finish();
    Ok(Outcome::Injected { names: sidecars.iter().map(|(name, _)| name.in_full()).collect(), operations, pod })
}

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotAsked => write!(f, "it has no {INJECT_ANNOTATION} annotation, and its namespace has no default"),
            Self::OptedOut => write!(f, "{INJECT_ANNOTATION} is \"false\""),
            Self::ExcludedNamespace => f.write_str("pods in this namespace are never injected"),
            Self::AlreadyInjected => f.write_str("it already has what it asks for"),
            Self::StaticPod => f.write_str("it only mirrors a static pod"),
            Self::HostNetwork => f.write_str("it uses hostNetwork"),
            Self::NoDefault => {
                write!(f, "the namespace is labelled for injection, but has no {INJECT_ANNOTATION} annotation")
            }
            Self::Missing(name) => write!(f, "there is no definition {name:?}"),
        }
    }
}

/// On a pod: the containers that were added. It tells our own from others of the same name.
const CONTAINERS_ANNOTATION: &str = "hookway.dev/injected-containers";
/// On a pod: the definitions that it was given.
const INJECTED_ANNOTATION: &str = "hookway.dev/injected";

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(annotations: Value, namespace: &str, default: Option<&str>, host_network: bool) -> (String, usize) {
        let catalog =
            Catalog::from_text("name: a\n---\nname: b:v2\nallowHostNetwork: true\n---\nname: c\nhostNetwork: true");
        let pod = json!({"metadata": {"annotations": annotations}, "spec": {"containers": [{}], "hostNetwork": host_network}});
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
    fn a_pods_own_word_beats_its_namespaces_default() {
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
