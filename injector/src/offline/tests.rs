use serde_json::json;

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

/// Injects or updates one document, and returns it with all the warnings.
fn run_with(document: &Value, definitions: &str, updates: bool) -> (Value, Vec<String>) {
    let (catalog, policy) = (Catalog::from_text(definitions), Policy::new(None, "t"));
    let mut injector = ManifestInjector::new(Some("demo"), &catalog, &policy).updating(updates);
    let manifests = injector.read(&document.to_string()).unwrap();
    let mut warnings = Vec::new();
    let Injected { mut documents, decisions } = injector.inject(manifests, &mut warnings).unwrap();
    warnings.extend(decisions.into_iter().flat_map(|(_, decision)| decision.warnings));
    (documents.remove(0), warnings)
}

fn java_pod(options: &str) -> Value {
    json!({
        "kind": "Pod",
        "metadata": {"annotations": {"hookway.dev/inject": "a"}},
        "spec": {"containers": [{"name": "app", "env": [{"name": "OPTIONS", "value": options}]}]},
    })
}

fn version(number: u8) -> String {
    format!(
        "name: a
position: first
containers: [{{name: side-{number}}}]
volumes: [{{name: v{number}, emptyDir: {{}}}}]
volumeMounts: [{{name: v{number}, mountPath: /v}}]
appContainers: [{{env: [{{name: OPTIONS, value: -agent-{number}, merge: append}}]}}]"
    )
}

#[test]
fn an_update_gives_what_injecting_the_original_would() {
    let (old, _) = run_with(&java_pod("-Xmx1g"), &version(1), false);
    assert_eq!(run_with(&old, &version(2), false).0, old);
    assert_eq!(run_with(&old, &version(2), true), run_with(&java_pod("-Xmx1g"), &version(2), false));
}

#[test]
fn an_update_keeps_what_has_been_added_by_hand() {
    let (mut old, _) = run_with(&java_pod("-Xmx1g"), &version(1), false);
    old["spec"]["volumes"].as_array_mut().unwrap().insert(0, json!({"name": "mine"}));
    let (new, _) = run_with(&old, &version(2), true);
    assert_eq!(new["spec"]["volumes"], json!([{"name": "mine"}, {"name": "v2", "emptyDir": {}}]));
}

#[test]
fn an_update_warns_of_a_joined_value_that_has_been_edited() {
    let (mut old, _) = run_with(&java_pod("-Xmx1g"), &version(1), false);
    old["spec"]["containers"][1]["env"][0]["value"] = json!("-Xmx2g -agent-1");
    let (new, warnings) = run_with(&old, &version(2), true);
    assert_eq!(new["spec"]["containers"][1]["env"][0]["value"], "-Xmx2g -agent-1 -agent-2");
    assert!(warnings[0].contains("OPTIONS") && warnings[0].contains("has been edited"), "{warnings:?}");
}

#[test]
fn an_update_replaces_the_containers_of_a_pod_that_has_no_record_of_changes() {
    let annotations = json!({"hookway.dev/injected": "a", "hookway.dev/injected-containers": "side"});
    let containers = json!([{"name": "app"}, {"name": "side", "image": "old"}]);
    let old = json!({"kind": "Pod", "metadata": {"annotations": annotations}, "spec": {"containers": containers}});
    let (new, warnings) = run_with(&old, "{name: a, containers: [{name: side, image: new}]}", true);
    assert_eq!(new["spec"]["containers"], json!([{"name": "app"}, {"name": "side", "image": "new"}]));
    assert_eq!(warnings.len(), 1, "{warnings:?}");
}

#[test]
fn a_nested_template_is_injected_only_if_it_asks() {
    let definition = "{name: a, autoInject: {podSelector: {}}, containers: [{name: side}]}";
    let pattern = json!({"spec": {"containers": [{"name": "*"}]}});
    let object = json!({"kind": "Experiment", "spec": {"runs": [{"a/b": java_pod("")}], "pattern": pattern}});
    let (injected, warnings) = run_with(&object, definition, false);
    assert_eq!(injected["spec"]["runs"][0]["a/b"]["spec"]["containers"][1]["name"], "side");
    assert_eq!(injected["spec"]["pattern"], pattern);
    assert!(warnings.len() == 1 && warnings[0].starts_with("Experiment demo/ at /spec/pattern: "), "{warnings:?}");
}

#[test]
fn a_request_that_has_no_effect_gets_a_warning() {
    let mut mistyped = java_pod("");
    mistyped["kind"] = json!("pod");
    let misplaced = json!({"kind": "Deployment", "metadata": mistyped["metadata"]});
    for (object, expected) in [(mistyped, r#"its kind is "pod""#), (misplaced, r#"no effect on a "Deployment""#)] {
        let (output, warnings) = run_with(&object, "name: a", false);
        assert!(output == object && warnings[0].contains(expected), "{warnings:?}");
    }
}
