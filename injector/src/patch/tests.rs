//! Tests of what pods gain, by example and by property.

use std::borrow::Cow;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Map, Value, json};

use crate::admission::AdmissionReview;
use crate::decision::decide_for_reply;
use crate::pod::{has_container, items};
use crate::{Catalog, Decision, Outcome, PodNamespace, Policy, Skip, decide};

const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

fn pod(asks_for: &str, spec: Value) -> Value {
    json!({"metadata": {"annotations": {"hookway.dev/inject": asks_for}}, "spec": spec})
}

fn decision(pod: &Value, definitions: &str) -> Decision {
    decide(
        pod,
        PodNamespace { namespace: "demo", default: None },
        &Catalog::from_text(definitions),
        &Policy::new(None, "t"),
    )
}

fn injected(pod: Value, definitions: &str) -> Value {
    let outcome = decision(&pod, definitions).outcome;
    let Outcome::Injected { pod, .. } = outcome else { panic!("{outcome:?}") };
    pod
}

/// Lists the pod's init containers, then a `|`, and then its containers. A `*` marks a native sidecar.
fn layout(pod: &Value) -> String {
    let name = |container: &Value| {
        format!(
            "{}{}",
            container["name"].as_str().unwrap(),
            if container["restartPolicy"] == "Always" { "*" } else { "" }
        )
    };
    let names = |list: &str| items(&pod["spec"][list]).iter().map(name).collect::<Vec<_>>().join(" ");
    format!("{} | {}", names("initContainers"), names("containers"))
}

#[test]
fn a_pod_gains_what_the_definition_holds_and_keeps_its_own() {
    let definition = "
        name: a
        containers: [{name: log, futureField: 1}]
        volumes: [{name: logs}]
        env: [{name: LEVEL, value: info}]
        volumeMounts: [{name: logs, mountPath: /a}, {name: logs, mountPath: /b}]
        imagePullSecrets: [{name: own}, {name: registry}]
        labels: {app: other, team/x: '1'}
        dnsPolicy: None
        dnsConfig: {nameservers: [10.0.0.10], options: [{name: ndots, value: '2'}, {name: edns0}]}";
    let own_env = json!([{"name": "LEVEL", "value": "debug"}]);
    let own_option = json!({"name": "ndots", "value": "1"});
    let mut before = pod(
        "A",
        json!({
            "containers": [{"name": "app", "env": own_env}],
            "imagePullSecrets": [{"name": "own"}],
            "dnsPolicy": "ClusterFirst",
            "dnsConfig": {"options": [own_option]},
        }),
    );
    before["metadata"]["labels"] = json!({"app": "web"});
    let after = injected(before, definition);
    let mounts = json!([{"name": "logs", "mountPath": "/a"}, {"name": "logs", "mountPath": "/b"}]);
    let expected = json!({
        "containers": [
            {"name": "app", "env": own_env, "volumeMounts": mounts},
            {"name": "log", "futureField": 1, "env": [{"name": "LEVEL", "value": "info"}], "volumeMounts": mounts},
        ],
        "volumes": [{"name": "logs"}],
        "imagePullSecrets": [{"name": "own"}, {"name": "registry"}],
        "dnsPolicy": "None",
        "dnsConfig": {"nameservers": ["10.0.0.10"], "options": [own_option, {"name": "edns0"}]},
    });
    assert_eq!(after["spec"], expected);
    assert_eq!(after["metadata"]["labels"], json!({"app": "web", "team/x": "1"}));
    assert_eq!(after["metadata"]["annotations"]["hookway.dev/injected"], "a");
}

#[test]
fn containers_go_where_the_definition_and_the_pod_say() {
    let plain = "initContainers: [{name: setup}], containers: [{name: side}]";
    let spelled_out = "initContainers: [{name: side, restartPolicy: Always}]";
    for (keys, switch, expected, warnings) in [
        (plain.into(), None, "init setup | app side", 1),
        (format!("{plain}, prependContainers: true"), None, "init setup | side app", 1),
        (format!("{plain}, position: first"), None, "setup init | side app", 1),
        (format!("{plain}, native: true"), None, "setup side* init | app", 0),
        (format!("{plain}, native: true, position: last"), None, "init setup side* | app", 0),
        (format!("{plain}, native: true"), Some("false"), "init setup | app side", 1),
        (plain.into(), Some("true"), "setup side* init | app", 0),
        (spelled_out.into(), None, "side* init | app", 0),
        (spelled_out.into(), Some("false"), "init | app side", 1),
    ] {
        let mut job = pod(
            "a",
            json!({"restartPolicy": "Never", "initContainers": [{"name": "init"}], "containers": [{"name": "app"}]}),
        );
        job["metadata"]["annotations"]["hookway.dev/native"] = json!(switch);
        let definition = format!("{{name: a, {keys}}}");
        assert_eq!(decision(&job, &definition).warnings.len(), warnings, "{keys}");
        assert_eq!(layout(&injected(job, &definition)), expected, "{keys}");
    }
}

#[test]
fn a_container_keeps_its_own_mount_at_a_path() {
    let own = json!([{"name": "own", "mountPath": "/a"}]);
    let definition = "{name: a, volumeMounts: [{name: logs, mountPath: /a}], volumes: [{name: logs}]}";
    let after = injected(pod("a", json!({"containers": [{"name": "app", "volumeMounts": own}]})), definition);
    assert_eq!(after["spec"]["containers"][0]["volumeMounts"], own);
}

#[test]
fn the_token_is_shared_once_and_only_if_the_pod_has_it() {
    let definition = "{name: a, mountToken: true, containers: [{name: side}]}";
    let mounts = json!([{"name": "kube-api-access-x1", "mountPath": TOKEN}]);
    for mounts in [mounts, json!(null)] {
        let after = injected(pod("a", json!({"containers": [{"name": "app", "volumeMounts": mounts}]})), definition);
        assert_eq!(after["spec"]["containers"][1]["volumeMounts"], mounts);
    }
}

#[test]
fn only_the_default_service_account_is_replaced() {
    let containers = json!([{"name": "app", "volumeMounts": [{"name": "token", "mountPath": TOKEN}]}]);
    for (account, expected, mounts) in [("default", "agent", 0), ("own", "own", 1)] {
        let before = pod("a", json!({"serviceAccountName": account, "containers": containers}));
        let spec = &injected(before, "{name: a, serviceAccountName: agent}")["spec"];
        assert_eq!(spec["serviceAccountName"], expected);
        assert_eq!(spec["containers"][0]["volumeMounts"].as_array().unwrap().len(), mounts);
    }
}

#[test]
fn an_injected_container_is_recognised_and_another_of_its_name_is_a_conflict() {
    let definition = "{name: a, containers: [{name: side}]}";
    let mut after = injected(pod("a", json!({"containers": [{"name": "app"}]})), definition);
    after["spec"]["containers"].as_array_mut().unwrap().push(json!({"name": "foreign"}));
    assert_eq!(decision(&after, definition).outcome, Outcome::Skipped(Skip::AlreadyInjected));
    after["spec"]["containers"].as_array_mut().unwrap().remove(1);
    assert_eq!(layout(&injected(after, definition)), " | app foreign side", "the record alone proves nothing");

    for (container, expected) in [(json!({"name": "side"}), "already has one"), (json!(7), "no valid spec.containers")]
    {
        let outcome = decision(&pod("a", json!({"containers": [container]})), definition).outcome;
        assert!(matches!(&outcome, Outcome::Denied(reason) if reason.contains(expected)), "{outcome:?}");
    }
}

#[test]
fn a_template_that_reads_the_containers_is_still_applied_once() {
    let definition =
        "{name: a, template: true, position: first, containers: [{name: '{{ pod.spec.containers[0].name }}-log'}]}";
    let after = injected(pod("a", json!({"containers": [{"name": "app"}]})), definition);
    assert_eq!(decision(&after, definition).outcome, Outcome::Skipped(Skip::AlreadyInjected));
}

#[test]
fn a_patch_that_would_be_huge_is_denied() {
    let many =
        |prefix: &str| -> Value { (0..400).map(|number| json!({"name": format!("{prefix}{number}")})).collect() };
    let definition = json!({"name": "a", "containers": many("c"), "env": many("V")}).to_string();
    let outcome = decision(&pod("a", json!({"containers": [{"name": "app"}]})), &definition).outcome;
    assert!(matches!(outcome, Outcome::Denied(reason) if reason.contains("too large")));
}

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
    fn a_partial_pod_gets_the_same_reply(
        mut pod in any_pod(),
        a in any_definition("a"),
        b in any_definition("b"),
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
        let [whole, partial] = [AdmissionReview::parse, AdmissionReview::parse_partial].map(|parse| {
            let review = parse(body.as_bytes()).unwrap();
            let (pod, namespace) = review.new_pod().unwrap();
            let namespace = PodNamespace { namespace, default: Some("a,b") };
            let decision = decide_for_reply(Cow::Borrowed(pod), namespace, &catalog, &Policy::new(None, "t"));
            String::from_utf8(review.reply(&decision))
        });
        prop_assert_eq!(whole, partial);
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
