//! Injecting sidecars into manifests, and checking definitions, without a cluster. `hookway inject` uses this.

mod lint;

use std::collections::BTreeMap;

use hookway_base::yaml::{self, ParsedManifests};
use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde_json::Value;

pub use self::lint::lint;
use crate::catalog::Catalog;
use crate::decision::{Decision, Outcome, PodNamespace, Policy, decide};
use crate::definition::coerce;
use crate::namespaces::namespace_default;

/// The result of [`inject`].
pub struct Injected {
    /// Every document of the input with its pods injected. Keys keep their order.
    pub documents: Vec<Value>,
    /// The decision on each pod or pod template, with the object that has it, such as `Deployment demo/web`.
    pub decisions: Vec<(String, Decision)>,
}

/// Injects the pods and pod templates in `text`, which is YAML or JSON.
///
/// `destination` is the namespace of the objects that name none. Namespace objects in `text` supply the defaults.
pub fn inject(text: &str, destination: Option<&str>, catalog: &Catalog, policy: &Policy) -> Result<Injected, String> {
    // Output is taken from `documents`. A pod is read from `as_written`, where an unquoted `yes` or `0644` is still a
    // string and can be given the type of its field.
    let ParsedManifests { mut documents, mut as_written } = yaml::parse_manifests(text)?;
    if let Some(index) = documents.iter().position(|document| !document["kind"].is_string() && !document.is_array()) {
        return Err(format!("document {} is not a Kubernetes object; give it an apiVersion and a kind", index + 1));
    }
    let mut objects = Vec::new();
    for (output, as_written) in documents.iter_mut().zip(&mut as_written) {
        for ((kind, output), (_, as_written)) in
            flatten_lists(output, "").into_iter().zip(flatten_lists(as_written, ""))
        {
            objects.push(InputObject { kind, output, as_written });
        }
    }

    let mut namespace_defaults = BTreeMap::new();
    for object in objects.iter().filter(|object| object.kind == "Namespace") {
        if let Some(name) = object.metadata("name")
            && let Some(default) = namespace_default(object.as_written)
        {
            namespace_defaults.insert(name, default);
        }
    }

    let injector = OfflineInjector { destination, namespace_defaults, catalog, policy };
    let mut decisions = Vec::new();
    for object in objects {
        decisions.extend(injector.inject_object(object)?);
    }
    Ok(Injected { documents, decisions })
}

/// One Kubernetes object of the input, in both readings of the text.
struct InputObject<'a> {
    kind: String,
    output: &'a mut Value,
    as_written: &'a mut Value,
}

impl InputObject<'_> {
    fn metadata(&self, field: &str) -> Option<String> {
        self.as_written["metadata"][field].as_str().map(str::to_owned)
    }

    /// The JSON pointer to the object's pod. A workload is recognized by its shape, so custom resources work too.
    fn pod_pointer(&self) -> Option<&'static str> {
        let pointers: &[_] = if self.kind == "Pod" {
            &[""]
        } else {
            &["/spec/template", "/spec/jobTemplate/spec/template", "/template"]
        };
        let is_pod = |value: &Value| value["spec"]["containers"].is_array();
        pointers.iter().copied().find(|pointer| self.output.pointer(pointer).is_some_and(is_pod))
    }
}

/// What is the same for all objects of one input.
struct OfflineInjector<'a> {
    destination: Option<&'a str>,
    namespace_defaults: BTreeMap<String, String>,
    catalog: &'a Catalog,
    policy: &'a Policy,
}

impl OfflineInjector<'_> {
    /// Injects the pod in `object`, and returns the object's name with the decision. It is `None` if there is no pod.
    fn inject_object(&self, object: InputObject<'_>) -> Result<Option<(String, Decision)>, String> {
        let Some(pointer) = object.pod_pointer() else { return Ok(None) };
        let known_namespace = object.metadata("namespace").or(self.destination.map(Into::into));
        let namespace = known_namespace.as_deref().unwrap_or("default");
        let name = object.metadata("name").or_else(|| object.metadata("generateName")).unwrap_or_default();
        let owner = format!("{} {namespace}/{name}", object.kind);
        let Some(output) = object.output.pointer_mut(pointer) else { return Ok(None) };
        let Some(pod) = object.as_written.pointer_mut(pointer) else { return Ok(None) };

        let type_error = coerce::<PodTemplateSpec>(pod, None).err();
        let default = self.namespace_defaults.get(namespace).map(String::as_str);
        let decide_in = |namespace| decide(pod, PodNamespace { namespace, default }, self.catalog, self.policy);
        let mut decision = decide_in(namespace);
        match (&decision.outcome, type_error) {
            // An invalid pod that gets no sidecar passes through unchanged, for the API server to judge.
            (Outcome::Skipped(_), Some(_)) => {}
            (_, Some(problem)) => return Err(format!("{owner}: in its pod, {problem}")),
            (Outcome::Injected { pod: injected, .. }, None) => {
                // If the namespace is only a guess, find out whether the result depends on it.
                let is_same_elsewhere =
                    || matches!(decide_in("another").outcome, Outcome::Injected { pod, .. } if pod == *injected);
                if known_namespace.is_none() && !is_same_elsewhere() {
                    let warning = "its sidecar is made for the namespace default; for another, give -n";
                    decision.warnings.push(warning.into());
                }
                output.clone_from(injected);
            }
            (_, None) => *output = pod.take(),
        }
        Ok(Some((owner, decision)))
    }
}

/// Returns each object in `document` with its kind, looking inside arrays and lists.
///
/// An item of a typed list such as a PodList has no kind of its own, and takes `implied_kind` from the list.
fn flatten_lists<'a>(document: &'a mut Value, implied_kind: &str) -> Vec<(String, &'a mut Value)> {
    let kind = document["kind"].as_str().unwrap_or(implied_kind).to_owned();
    if let Some(item_kind) = kind.strip_suffix("List")
        && document["items"].is_array()
    {
        return flatten_lists(&mut document["items"], item_kind);
    }
    match document {
        Value::Array(items) => items.iter_mut().flat_map(|item| flatten_lists(item, &kind)).collect(),
        object => vec![(kind, object)],
    }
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
             {{kind: List, items: [{{kind: Deployment, spec: {{template: {pod}}}}}, \
                                   {{kind: PodList, items: [{pod}]}}]}}\n---\n\
             {{kind: CronJob, spec: {{jobTemplate: {{spec: {{template: {pod}}}}}}}}}\n---\n\
             {{kind: Job, metadata: {{name: j, namespace: other}}, spec: {{template: {pod}}}}}"
        );
        let Injected { documents, decisions } = run(&text).unwrap();
        let injected = decisions
            .iter()
            .map(|(owner, decision)| (owner.as_str(), matches!(decision.outcome, Outcome::Injected { .. })));
        let expected =
            [("Deployment default/", true), ("Pod default/", true), ("CronJob default/", true), ("Job other/j", false)];
        assert_eq!(injected.collect::<Vec<_>>(), expected);
        assert_eq!(documents[1].to_string(), r#"{"kind":"ConfigMap","z":1,"a":2}"#);
        assert_eq!(Value::from(documents).to_string().matches(r#"{"name":"side"}"#).count(), 3);
    }

    #[test]
    fn a_manifest_that_kubectl_accepts_passes_through() {
        let text = "kind: Pod\nmetadata: {labels: {a: first, a: last}}\n\
                    spec: {containers: [{resources: {limits: {cpu: null}}}]}";
        let pod = run(text).unwrap().documents.remove(0);
        assert_eq!(pod["metadata"]["labels"].to_string(), r#"{"a":"last"}"#);
        assert_eq!(pod["spec"].to_string(), r#"{"containers":[{"resources":{"limits":{"cpu":null}}}]}"#);
    }

    #[test]
    fn a_template_sees_the_destination_and_an_account_given_by_its_old_name() {
        let definition = "{name: a, template: true, serviceAccountName: side,
                           env: [{name: ID, value: '{{ namespace }}/{{ serviceAccountName }}'}]}";
        let pod = "kind: Pod\nmetadata: {annotations: {hookway.dev/inject: a}}\n\
                   spec: {serviceAccount: mine, containers: [{name: app}]}";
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
