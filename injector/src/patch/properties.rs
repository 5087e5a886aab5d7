//! Tests of the patches for random pods and definitions.

use std::borrow::Cow;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Map, Value, json};

use super::tests::TOKEN;
use crate::admission::AdmissionReview;
use crate::decision::{DecisionNeeds, decide_for_reply, needs};
use crate::offline::ManifestInjector;
use crate::pod::{has_container, items};
use crate::{Catalog, Outcome, PodNamespace, Policy, Skip, decide};

/// Generates an object in which each of `fields` is absent, null, or one of the values given for it.
fn object(fields: Vec<(&'static str, Vec<Value>)>) -> impl Strategy<Value = Value> {
    let field = |(key, mut values): (&'static str, Vec<Value>)| {
        values.push(Value::Null);
        prop::option::of(prop::sample::select(values).prop_map(move |value| (key.to_owned(), value)))
    };
    let strategies: Vec<_> = fields.into_iter().map(field).collect();
    strategies.prop_map(|chosen| chosen.into_iter().flatten().collect::<Map<_, _>>().into())
}

/// Returns three lists of named items: an empty one, one with an item named `owner`, and one that also has an item
/// named `shared`, which collides with the lists of other owners.
fn named(owner: &str) -> Vec<Value> {
    let item = |name: &str| json!({"name": name, "futureField": owner});
    vec![json!([]), json!([item(owner)]), json!([item("shared"), item(owner)])]
}

fn any_definition(name: &'static str) -> impl Strategy<Value = String> {
    let containers = |kind: &str| {
        vec![json!([]), json!([{"name": format!("{name}-{kind}")}, {"name": format!("{name}-{kind}-2"), "env": null}])]
    };
    let mut fields = vec![("containers", containers("main")), ("initContainers", containers("init"))];
    fields.extend(["env", "volumeMounts", "volumes", "imagePullSecrets"].map(|key| (key, named(name))));
    fields.extend(["native", "mountToken", "hostPID", "template"].map(|key| (key, vec![json!(true)])));
    fields.extend(
        ["labels", "annotations"].map(|key| (key, vec![json!({"shared": name, "a/b~c": "{{ labels | length }}"})])),
    );
    fields.push(("position", vec![json!("first"), json!("last")]));
    fields.push(("hostAliases", vec![json!([{"ip": "10.0.0.1"}])]));
    fields.push(("dnsConfig", vec![json!({"searches": ["a", "b"], "options": named(name)[2]})]));
    object(fields).prop_map(move |mut definition| {
        definition["name"] = json!(name);
        definition.to_string()
    })
}

/// Generates a definition that may also edit the app, carry files, and select pods.
fn any_editing_definition(name: &'static str) -> impl Strategy<Value = String> {
    let edits = ["keep", "replace", "append", "prepend"].map(|merge| {
        let env = json!([{"name": "shared", "value": name, "merge": merge}, {"name": name, "position": "first"}]);
        let mounts = json!([{"name": name, "mountPath": "/shared"}]);
        json!([{"env": env, "envFrom": [{"prefix": name}]}, {"except": ["web"], "volumeMounts": mounts}])
    });
    let pod_fields = json!({
        "shareProcessNamespace": true,
        "securityContext": {"fsGroup": 1, "supplementalGroups": [1, 2]},
        "tolerations": [{"key": name}],
        "nodeSelector": {"a/b~c": name},
        "readinessGates": [{"conditionType": name}],
        "terminationGracePeriodSeconds": 45,
    });
    let more = object(vec![
        ("appContainers", edits.into()),
        ("pod", vec![json!({}), pod_fields]),
        ("files", vec![json!([{"name": name, "data": {"a/b": "text", "c": ""}}])]),
        ("autoInject", vec![json!({"podSelector": {}}), json!({"podSelector": {"matchLabels": {"shared": "a"}}})]),
    ]);
    (any_definition(name), more).prop_map(|(text, mut more)| {
        more.as_object_mut().unwrap().extend(serde_json::from_str::<Map<_, _>>(&text).unwrap());
        more.to_string()
    })
}

/// Generates a pod that may have its own values for what [`any_editing_definition`] sets.
fn any_edited_pod() -> impl Strategy<Value = Value> {
    let variables = [json!({"value": "own"}), json!({"valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}})];
    let more = object(vec![
        ("securityContext", vec![json!({"fsGroup": 7, "supplementalGroups": [2]})]),
        ("tolerations", vec![json!([{"key": "a"}])]),
        ("terminationGracePeriodSeconds", vec![json!(30), json!(60)]),
    ]);
    (any_pod(), more, prop::sample::select(variables.to_vec())).prop_map(|(mut pod, more, mut variable)| {
        pod["spec"].as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        variable["name"] = json!("shared");
        pod["spec"]["containers"][0]["env"] = json!([variable]);
        pod["metadata"]["annotations"]["hookway.dev/inject"] = json!("a");
        pod["kind"] = json!("Pod");
        pod
    })
}

/// Drops the nulls, empty lists and empty mappings, which mean the same as an absent field.
fn pruned(value: &Value) -> Value {
    let pruned = match value {
        Value::Object(fields) => {
            let fields = fields.iter().map(|(key, value)| (key.clone(), pruned(value)));
            Value::Object(fields.filter(|(_, value)| !value.is_null()).collect())
        }
        Value::Array(items) => items.iter().map(pruned).collect(),
        scalar => scalar.clone(),
    };
    if pruned == json!({}) || pruned == json!([]) { Value::Null } else { pruned }
}

fn any_pod() -> impl Strategy<Value = Value> {
    let container = |name: &'static str| {
        object(vec![("env", named(name)), ("volumeMounts", named(name)), ("futureField", vec![json!([1])])]).prop_map(
            move |mut container| {
                container["name"] = json!(name);
                container
            },
        )
    };
    let mut spec = Vec::from(["volumes", "imagePullSecrets", "hostAliases"].map(|key| (key, named("pod"))));
    spec.push(("initContainers", vec![json!([]), json!([{"name": "init"}])]));
    spec.push(("dnsConfig", vec![json!({}), json!({"searches": ["b"], "options": null})]));
    let metadata = ["labels", "annotations"]
        .map(|key| (key, vec![json!({}), json!({"shared": "pod", "hookway.dev/native": "false"})]));
    (object(metadata.into()), object(spec), container("app"), container("web")).prop_map(
        |(metadata, mut spec, app, web)| {
            spec["containers"] = json!([app, web]);
            json!({"metadata": metadata, "spec": spec, "futureField": true})
        },
    )
}

/// Whether all of `part` is in `whole`, with each list's items in their order.
fn contains(whole: &Value, part: &Value) -> bool {
    match part {
        Value::Object(fields) => fields.iter().all(|(key, value)| contains(&whole[key], value)),
        Value::Array(items) => {
            let mut rest = whole.as_array().into_iter().flatten();
            items.iter().all(|item| rest.any(|found| contains(found, item)))
        }
        _ => part.is_null() || whole == part,
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 400, ..ProptestConfig::default() })]

    #[test]
    fn a_partial_pod_gets_the_same_reply_whenever_it_is_said_to_be_enough(
        mut pod in any_pod(),
        a in any_definition("a"),
        b in prop_oneof![3 => any_definition("b"), 1 => any_editing_definition("b")],
        more_of_a in object(vec![
            ("serviceAccountName", vec![json!("agent")]),
            ("dnsPolicy", vec![json!("None")]),
            ("hostNetwork", vec![json!(true)]),
        ]),
        more_of_spec in object(vec![
            ("serviceAccountName", vec![json!("default"), json!("own")]),
            ("dnsPolicy", vec![json!("ClusterFirst"), json!("Default")]),
            ("restartPolicy", vec![json!("Never")]),
            ("hostNetwork", vec![json!(false), json!(true)]),
            ("hostPID", vec![json!(true)]),
            ("volumes", vec![json!({"name": "a"}), json!([7, "b", [{"name": "a"}], {"name": {"name": "a"}}])]),
            ("initContainers", vec![
                json!([{"name": "init", "volumeMounts": [{"name": "t", "mountPath": TOKEN}]}]),
                json!([1.5]),
            ]),
        ]),
    ) {
        let mut definitions = [a, b].map(|text| serde_json::from_str::<Value>(&text).unwrap());
        definitions[0].as_object_mut().unwrap().extend(more_of_a.as_object().unwrap().clone());
        pod["spec"].as_object_mut().unwrap().extend(more_of_spec.as_object().unwrap().clone());
        for definition in &mut definitions {
            definition["template"] = json!(false);
        }
        let catalog = Catalog::from_text(&definitions.map(|definition| format!("---\n{definition}\n")).concat());
        prop_assert_eq!(catalog.names().len(), 2);
        let body = json!({"request": {"uid": "u", "object": pod}}).to_string();
        let namespace = PodNamespace { namespace: "demo", default: Some("a,b") }.into();
        let policy = Policy::new(None, "t");
        let [(whole, _), (partial, need)] = [AdmissionReview::parse, AdmissionReview::parse_partial].map(|parse| {
            let review = parse(body.as_bytes()).unwrap();
            let (pod, _) = review.new_pod().unwrap();
            let decision = decide_for_reply(Cow::Borrowed(pod), namespace, &catalog, &policy);
            (String::from_utf8(review.reply(&decision)), needs(pod, namespace, &catalog, &policy))
        });
        if matches!(need, DecisionNeeds::PartialPod) {
            prop_assert_eq!(whole, partial);
        }
    }

    #[test]
    fn with_edits_the_patch_gives_the_intended_pod_in_another_library_and_is_final(
        before in any_edited_pod(),
        a in any_editing_definition("a"),
        b in any_editing_definition("b"),
    ) {
        let catalog = Catalog::from_text(&format!("---\n{a}\n---\n{b}"));
        let (namespace, policy) = (PodNamespace { namespace: "demo", default: None }, Policy::new(None, "t"));
        let outcome = decide_for_reply(Cow::Borrowed(&before), namespace.into(), &catalog, &policy).outcome;
        let Outcome::Injected { operations, pod: intended, .. } = outcome else { panic!("{outcome:?}") };
        let mut after = before;
        json_patch::patch(&mut after, &serde_json::from_slice::<json_patch::Patch>(&operations).unwrap()).unwrap();
        // The editor's own copy of the pod has only some fields of the added containers.
        prop_assert!(contains(&after, &intended), "{after}");
        prop_assert_eq!(&after["metadata"], &intended["metadata"]);
        prop_assert_eq!(decide(&after, namespace, &catalog, &policy).outcome, Outcome::Skipped(Skip::AlreadyInjected));
    }

    #[test]
    fn an_update_gives_the_same_pod_as_injecting_the_original(
        original in any_edited_pod(),
        old in any_editing_definition("a"),
        new in any_editing_definition("a"),
    ) {
        let inject = |pod: &Value, definition: &str, updates: bool| {
            let (catalog, policy) = (Catalog::from_text(definition), Policy::new(None, "t"));
            let mut injector = ManifestInjector::new(Some("demo"), &catalog, &policy).updating(updates);
            let manifests = injector.read(&pod.to_string()).unwrap();
            injector.inject(manifests, &mut Vec::new()).unwrap().documents.remove(0)
        };
        let [updated, fresh] = [inject(&inject(&original, &old, false), &new, true), inject(&original, &new, false)]
            .map(|mut pod| {
                pod["metadata"]["annotations"][crate::offline::UNDO_ANNOTATION].take();
                pruned(&pod)
            });
        prop_assert_eq!(updated, fresh);
    }

    #[test]
    fn every_patch_applies_loses_nothing_and_is_final(
        before in any_pod(),
        a in any_definition("a"),
        b in any_definition("b"),
    ) {
        let catalog = Catalog::from_text(&format!("---\n{a}\n---\n{b}"));
        let namespace = PodNamespace { namespace: "demo", default: Some("a,b") };
        let decide = |pod: &Value| decide(pod, namespace, &catalog, &Policy::new(None, "t")).outcome;
        let Outcome::Injected { operations, pod: after, .. } = decide(&before) else { panic!("{:?}", decide(&before)) };
        prop_assert!(operations.iter().all(|operation| operation["op"] == "add"));
        prop_assert!(contains(&after, &before), "{after}");
        for definition in [a, b].map(|text| serde_json::from_str::<Value>(&text).unwrap()) {
            for container in items(&definition["containers"]).iter().chain(items(&definition["initContainers"])) {
                prop_assert!(has_container(&after, &container["name"]));
            }
        }
        prop_assert_eq!(decide(&after), Outcome::Skipped(Skip::AlreadyInjected));
    }
}
