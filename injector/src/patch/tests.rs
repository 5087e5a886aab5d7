//! Tests of what pods gain.

use serde_json::{Value, json};

use crate::pod::items;
use crate::{Catalog, Decision, Outcome, PodNamespace, Policy, Skip, decide};

pub(super) const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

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

/// The app's `env` after an edit that has `variables`, and the warnings.
fn edited_env(own: Value, variables: &str) -> (Value, Vec<String>) {
    let before = pod("a", json!({"containers": [{"name": "app", "env": own}]}));
    let definition = format!("{{name: a, appContainers: [{{env: [{variables}]}}]}}");
    let warnings = decision(&before, &definition).warnings;
    (injected(before, &definition)["spec"]["containers"][0]["env"].take(), warnings)
}

#[test]
fn a_variable_is_merged_as_its_edit_says() {
    for (keys, own, expected, warnings) in [
        ("", "own", "own", 1),
        ("merge: keep", "own", "own", 0),
        ("merge: replace", "own", "new", 0),
        ("merge: append", "own", "own new", 0),
        ("merge: prepend, separator: ':'", "own", "new:own", 0),
        ("merge: append", "", "new", 0),
        ("merge: append", "new own", "new own", 0),
        ("merge: append", "newer", "newer new", 0),
    ] {
        let (env, found) =
            edited_env(json!([{"name": "V", "value": own}]), &format!("{{name: V, value: new, {keys}}}"));
        assert_eq!((env, found.len()), (json!([{"name": "V", "value": expected}]), warnings), "{keys}");
    }
}

#[test]
fn variables_that_are_placed_first_keep_their_order() {
    let variables = "{name: A, position: first}, {name: Z}, {name: B, position: first}";
    let (env, _) = edited_env(json!([{"name": "OWN"}]), variables);
    assert_eq!(env, json!([{"name": "A"}, {"name": "B"}, {"name": "OWN"}, {"name": "Z"}]));
}

#[test]
fn a_value_is_appended_to_a_reference_unless_that_is_optional() {
    let reference =
        |name: &str, optional: bool| json!({"name": name, "valueFrom": {"secretKeyRef": {"optional": optional}}});
    let append = "{name: V, value: new, merge: append}";
    let joined = json!([reference("HOOKWAY_ORIGINAL_V", false), {"name": "V", "value": "$(HOOKWAY_ORIGINAL_V) new"}]);
    assert_eq!(edited_env(json!([reference("V", false)]), append), (joined, Vec::new()));

    let (env, warnings) = edited_env(json!([reference("V", true)]), append);
    assert!(env == json!([reference("V", true)]) && warnings[0].contains("optional"), "{warnings:?}");
}

#[test]
fn an_edit_reaches_only_the_chosen_containers_of_the_app() {
    for (choice, expected) in [("", "init app web"), ("names: [web, side]", "web"), ("except: [init]", "app web")] {
        let spec = json!({"initContainers": [{"name": "init"}], "containers": [{"name": "app"}, {"name": "web"}]});
        let definition =
            format!("{{name: a, containers: [{{name: side}}], appContainers: [{{env: [{{name: V}}], {choice}}}]}}");
        let spec = injected(pod("a", spec), &definition)["spec"].take();
        let all = items(&spec["initContainers"]).iter().chain(items(&spec["containers"]));
        let edited: Vec<_> = all.filter(|one| one["env"].is_array()).map(|one| one["name"].as_str().unwrap()).collect();
        assert_eq!(edited.join(" "), expected);
    }
}

#[test]
fn the_apps_own_env_from_stays_last_and_so_wins() {
    let before = pod("a", json!({"containers": [{"name": "app", "envFrom": [{"prefix": "own"}]}]}));
    let after = injected(before, "{name: a, appContainers: [{envFrom: [{prefix: a}, {prefix: b}]}]}");
    assert_eq!(after["spec"]["containers"][0]["envFrom"], json!([{"prefix": "a"}, {"prefix": "b"}, {"prefix": "own"}]));
}

#[test]
fn the_pod_keeps_the_fields_that_it_has_chosen() {
    let definition = "
        name: a
        pod:
          shareProcessNamespace: true
          securityContext: {fsGroup: 1, runAsUser: 1, supplementalGroups: [1, 2]}
          nodeSelector: {os: linux}
          tolerations: [{key: own}, {key: new}]
          readinessGates: [{conditionType: new}]
          terminationGracePeriodSeconds: 45";
    let before = pod(
        "a",
        json!({
            "containers": [{"name": "app"}],
            "securityContext": {"runAsUser": 7, "supplementalGroups": [2]},
            "tolerations": [{"key": "own"}],
            "terminationGracePeriodSeconds": 60,
        }),
    );
    assert_eq!(
        decision(&before, definition).warnings,
        ["the pod keeps its own spec.securityContext.runAsUser, where a asks for 1"]
    );
    let expected = json!({
        "containers": [{"name": "app"}],
        "shareProcessNamespace": true,
        "securityContext": {"fsGroup": 1, "runAsUser": 7, "supplementalGroups": [2, 1]},
        "nodeSelector": {"os": "linux"},
        "tolerations": [{"key": "own"}, {"key": "new"}],
        "readinessGates": [{"conditionType": "new"}],
        "terminationGracePeriodSeconds": 60,
    });
    assert_eq!(injected(before, definition)["spec"], expected);
}

#[test]
fn the_app_stays_the_default_container_behind_a_sidecar() {
    for (position, expected) in [("first", json!("app")), ("last", json!(null))] {
        let definition = format!("{{name: a, position: {position}, containers: [{{name: side}}]}}");
        let after = injected(pod("a", json!({"containers": [{"name": "app"}]})), &definition);
        assert_eq!(after["metadata"]["annotations"]["kubectl.kubernetes.io/default-container"], expected);
    }
}

#[test]
fn a_clash_of_volumes_or_variables_is_a_warning_only_if_they_differ() {
    let definition = "{name: a, env: [{name: V, value: a}], volumes: [{name: v, configMap: {name: a}}]}";
    for (value, source, warnings) in [("a", "configMap", 0), ("b", "configMap", 1), ("b", "secret", 2)] {
        let containers = json!([{"name": "app", "env": [{"name": "V", "value": value}]}]);
        let volumes = json!([{"name": "v", source: {"name": "a", "defaultMode": 420}}]);
        let before = pod("a", json!({"containers": containers, "volumes": volumes}));
        assert_eq!(decision(&before, definition).warnings.len(), warnings);
    }
}

#[test]
fn files_that_do_not_fit_in_the_annotations_deny_the_pod() {
    let mut before = pod("a", json!({"containers": [{"name": "app"}]}));
    before["metadata"]["annotations"]["own"] = json!("x".repeat(200 << 10));
    let definition = json!({"name": "a", "files": [{"name": "f", "data": {"f": "x".repeat(100 << 10)}}]});
    let outcome = decision(&before, &definition.to_string()).outcome;
    assert!(matches!(outcome, Outcome::Denied(reason) if reason.contains("over 256 KiB")));
}
