//! The injector's decision, made on manifests with no cluster, and checks on definitions.

mod lint;

use std::collections::BTreeMap;

use hookway_base::yaml;
use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde_json::Value;

pub use self::lint::lint;
use crate::admission::namespaces;
use crate::definition::coerce::coerce;
use crate::{Catalog, Decision, Outcome, PodNamespace, Policy, decide};

pub struct Injected {
    /// Every document, with its keys in their order.
    pub documents: Vec<Value>,
    /// For each pod or pod template: its owner, such as `Deployment demo/web`, and what became of it.
    pub decisions: Vec<(String, Decision)>,
}

/// Injects the pods in `text`, which is YAML or JSON. Namespaces in the same text supply their defaults.
///
/// `destination` is the namespace of the objects that name none.
pub fn inject(text: &str, destination: Option<&str>, catalog: &Catalog, policy: &Policy) -> Result<Injected, String> {
    let yaml::ParsedManifests { mut documents, as_written: mut as_typed } = yaml::parse_manifests(text)?;
    if let Some(index) = documents.iter().position(|document| !document["kind"].is_string() && !document.is_array()) {
        return Err(format!("document {} is not a Kubernetes object; give it an apiVersion and a kind", index + 1));
    }
    let objects: Vec<_> = documents
        .iter_mut()
        .zip(&mut as_typed)
        .flat_map(|(a, b)| objects(a, "").into_iter().zip(objects(b, "")))
        .collect();
    let default = |((kind, _), (_, object)): &(Object<'_>, Object<'_>)| {
        Some((
            object["metadata"]["name"].as_str()?.to_owned(),
            namespaces::default_in(object).filter(|_| kind == "Namespace")?,
        ))
    };
    let defaults: BTreeMap<_, _> = objects.iter().filter_map(default).collect();

    let mut decisions = Vec::new();
    for ((kind, object), (_, as_typed)) in objects {
        let text_at = |field: &str| as_typed["metadata"][field].as_str().map(str::to_owned);
        let known = text_at("namespace").or(destination.map(Into::into));
        let namespace = known.clone().unwrap_or("default".into());
        let owner =
            format!("{kind} {namespace}/{}", text_at("name").or_else(|| text_at("generateName")).unwrap_or_default());
        let Some(path) = pod_path(&kind, object) else { continue };
        let Some((slot, pod)) = object.pointer_mut(path).zip(as_typed.pointer_mut(path)) else { continue };
        let conformed = coerce::<PodTemplateSpec>(pod, None).map(drop);
        let default = defaults.get(&namespace).map(String::as_str);
        let decide_in = |namespace| decide(pod, PodNamespace { namespace, default }, catalog, policy);
        let mut decision = decide_in(&namespace);
        match (&decision.outcome, conformed) {
            // A pod that asks for nothing is for the API server to judge.
            (Outcome::Skipped(_), Err(_)) => {}
            (_, Err(problem)) => return Err(format!("{owner}: in its pod, {problem}")),
            (Outcome::Injected { pod: injected, .. }, Ok(())) => {
                let is_same = |elsewhere| matches!(elsewhere, Outcome::Injected { pod, .. } if pod == *injected);
                if known.is_none() && !is_same(decide_in("another").outcome) {
                    decision
                        .warnings
                        .push("its sidecar is made for the namespace default; for another, give -n".into());
                }
                slot.clone_from(injected);
            }
            (_, Ok(())) => *slot = pod.take(),
        }
        decisions.push((owner, decision));
    }
    Ok(Injected { documents, decisions })
}

/// An object and its kind, which an item of a typed list has only from the list.
type Object<'a> = (String, &'a mut Value);

fn objects<'a>(document: &'a mut Value, inherited_kind: &str) -> Vec<Object<'a>> {
    let kind = document["kind"].as_str().unwrap_or(inherited_kind).to_owned();
    let item_kind = kind.strip_suffix("List").filter(|_| document["items"].is_array());
    match (item_kind, document) {
        (Some(item_kind), list) => objects(&mut list["items"], item_kind),
        (None, Value::Array(items)) => items.iter_mut().flat_map(|item| objects(item, &kind)).collect(),
        (None, object) => vec![(kind, object)],
    }
}

/// Where an object has a pod. Workloads are known by their shape, so that other projects' kinds work too.
fn pod_path(kind: &str, object: &Value) -> Option<&'static str> {
    let paths: &[_] =
        if kind == "Pod" { &[""] } else { &["/spec/template", "/spec/jobTemplate/spec/template", "/template"] };
    paths.iter().copied().find(|path| object.pointer(path).is_some_and(|pod| pod["spec"]["containers"].is_array()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(text: &str) -> Result<Injected, String> {
        inject(text, None, &Catalog::from_text("{name: a, containers: [{name: side}]}"), &Policy::new(None, "t"))
    }

    #[test]
    fn every_kind_with_a_pod_is_injected_and_the_rest_pass_through() {
        let pod = "{spec: {containers: [{name: app}]}}";
        let text = format!(
            "{{kind: Namespace, metadata: {{name: default, labels: {{hookway.dev/injection: enabled}},
                                            annotations: {{hookway.dev/inject: a}}}}}}\n---\n\
             {{kind: ConfigMap, z: 1, a: 2}}\n---\n\
             {{kind: List, items: [{{kind: Deployment, spec: {{template: {pod}}}}}, {{kind: PodList, items: [{pod}]}}]}}\n---\n\
             {{kind: CronJob, spec: {{jobTemplate: {{spec: {{template: {pod}}}}}}}}}\n---\n\
             {{kind: Job, metadata: {{name: j, namespace: other}}, spec: {{template: {pod}}}}}"
        );
        let Injected { documents, decisions } = run(&text).unwrap();
        let injected = decisions
            .iter()
            .map(|(owner, decision)| (owner.as_str(), matches!(decision.outcome, Outcome::Injected { .. })));
        let expected =
            [("Deployment default/", true), ("Pod default/", true), ("CronJob default/", true), ("Job other/j", false)];
        assert_eq!(Vec::from_iter(injected), expected);
        assert_eq!(documents[1].to_string(), r#"{"kind":"ConfigMap","z":1,"a":2}"#);
        assert_eq!(Value::from(documents).to_string().matches(r#"{"name":"side"}"#).count(), 3);
    }

    #[test]
    fn what_kubectl_takes_passes_through() {
        let text = "kind: Pod\nmetadata: {labels: {a: first, a: last}}\nspec: {containers: [{resources: {limits: {cpu: null}}}]}";
        let pod = run(text).unwrap().documents.remove(0);
        assert_eq!(pod["metadata"]["labels"].to_string(), r#"{"a":"last"}"#);
        assert_eq!(pod["spec"].to_string(), r#"{"containers":[{"resources":{"limits":{"cpu":null}}}]}"#);
    }

    #[test]
    fn a_template_sees_the_destination_and_an_account_given_by_its_old_name() {
        let definition = "{name: a, template: true, serviceAccountName: side,
                           env: [{name: ID, value: '{{ namespace }}/{{ serviceAccountName }}'}]}";
        let pod = "kind: Pod\nmetadata: {annotations: {hookway.dev/inject: a}}\nspec: {serviceAccount: mine, containers: [{name: app}]}";
        for (destination, id, warnings) in [(None, "default/mine", 1), (Some("prod"), "prod/mine", 0)] {
            let done = inject(pod, destination, &Catalog::from_text(definition), &Policy::new(None, "t")).unwrap();
            let spec = &done.documents[0]["spec"];
            assert_eq!(
                [&spec["containers"][0]["env"][0]["value"], &spec["serviceAccountName"]],
                [&id.into(), &Value::Null]
            );
            assert_eq!(done.decisions[0].1.warnings.len(), warnings);
        }
    }

    #[test]
    fn a_manifest_as_people_write_it_gives_the_same_as_a_clean_one() {
        let pod = |value: &str, mode: &str, no: &str| {
            let text = format!(
                "kind: Pod\nmetadata: {{annotations: {{hookway.dev/inject: a, hookway.dev/native: {no}}}}}\n\
                 spec: {{containers: [{{name: app, args: [{value}]}}], volumes: [{{secret: {{defaultMode: {mode}}}}}]}}"
            );
            run(&text).map(|injected| injected.documents)
        };
        assert_eq!(pod("80, yes, 007", "0644", "false"), pod("'80', 'yes', '007'", "420", "'false'"));
        assert!(pod("1.10", "420", "false").unwrap_err().contains("spec.containers[0].args[0]: "));
    }
}
