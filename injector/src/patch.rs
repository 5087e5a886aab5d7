//! What a pod gains.

use serde_json::{Value, json};

use crate::INJECT_ANNOTATION;
use crate::catalog::Catalog;
use crate::definition::{Definition, Name};
use crate::editor::Editor;

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// The pod asks for nothing, or already has it.
    Unchanged,
    /// RFC 6902 operations.
    Patched(Vec<Value>),
    /// The pod must not run without what it asked for. The text is for whoever is creating it.
    Denied(String),
}

/// Decides what `pod` gains. The result of a patch needs no further one.
pub fn patch(pod: Value, catalog: &Catalog) -> Outcome {
    let mut pod = Editor::new(pod);
    match requested(&pod, catalog).and_then(|definitions| inject(&mut pod, &definitions)) {
        Ok(()) => Some(pod.into_patch()).filter(|patch| !patch.is_empty()).map_or(Outcome::Unchanged, Outcome::Patched),
        Err(reason) => Outcome::Denied(reason),
    }
}

fn requested<'a>(pod: &Editor, catalog: &'a Catalog) -> Result<Vec<&'a Definition>, String> {
    let mut definitions: Vec<&Definition> = Vec::new();
    for text in annotation(pod, INJECT_ANNOTATION).filter(|text| *text != "false") {
        let name: Name = text.parse()?;
        let definition = catalog.get(&name).ok_or_else(|| {
            let known = Some(catalog.names().join(", ")).filter(|names| !names.is_empty());
            let known =
                known.map_or("there are none (see --sidecar-dir)".into(), |names| format!("there are: {names}"));
            format!("{INJECT_ANNOTATION} asks for {text:?}, which is not a sidecar definition; {known}")
        })?;
        if !definitions.iter().any(|other| other.name == name) {
            definitions.push(definition);
        }
    }
    Ok(definitions)
}

fn inject(pod: &mut Editor, definitions: &[&Definition]) -> Result<(), String> {
    if definitions.is_empty() {
        return Ok(());
    }
    if pod.items(CONTAINERS).is_empty() || !container_paths(pod).iter().all(|path| pod.get(path).is_object()) {
        return Err("the pod has no valid spec.containers".into());
    }
    for definition in definitions {
        use_service_account(pod, definition);
        add_containers(pod, definition)?;
    }
    // After all containers, so that each definition's variables and mounts reach the others' containers too.
    for definition in definitions {
        for container in container_paths(pod) {
            add_by_name(pod, &format!("{container}/env"), &definition.env);
            add_by_name(pod, &format!("{container}/volumeMounts"), &definition.volume_mounts);
        }
        add_by_name(pod, "/spec/volumes", &definition.volumes);
        for alias in &definition.host_aliases {
            if !pod.items("/spec/hostAliases").contains(alias) {
                pod.push("/spec/hostAliases", alias.clone());
            }
        }
        for (field, wanted) in [("hostNetwork", definition.host_network), ("hostPID", definition.host_pid)] {
            if wanted {
                pod.set("/spec", field, json!(true));
            }
        }
    }
    let names: Vec<_> = definitions.iter().map(|definition| definition.name.to_string()).collect();
    pod.set(ANNOTATIONS, INJECTED_ANNOTATION, json!(names.join(",")));
    Ok(())
}

fn add_containers(pod: &mut Editor, definition: &Definition) -> Result<(), String> {
    let was_injected = annotation(pod, INJECTED_ANNOTATION).any(|name| name == definition.name.to_string());
    for (list, containers) in [(INIT_CONTAINERS, &definition.init_containers), (CONTAINERS, &definition.containers)] {
        for container in containers {
            let name = &container["name"];
            if !has_name(pod.items(CONTAINERS), name) && !has_name(pod.items(INIT_CONTAINERS), name) {
                pod.push(list, container.clone());
            } else if !was_injected {
                return Err(format!(
                    "the sidecar definition {} adds a container named {name}, and the pod already has one; rename either",
                    definition.name
                ));
            }
        }
    }
    Ok(())
}

/// The old account's token is already mounted. With the mounts gone, the API server mounts the new account's.
fn use_service_account(pod: &mut Editor, definition: &Definition) {
    let current = pod.get("/spec/serviceAccountName").as_str().unwrap_or_default();
    let Some(account) = &definition.service_account_name else { return };
    if !matches!(current, "" | "default") || account == "default" {
        return;
    }
    pod.set("/spec", "serviceAccountName", json!(account));
    for container in container_paths(pod) {
        pod.remove_where(&format!("{container}/volumeMounts"), |mount| mount["mountPath"] == TOKEN_PATH);
    }
}

fn add_by_name(pod: &mut Editor, list: &str, items: &[Value]) {
    for item in items {
        if !has_name(pod.items(list), &item["name"]) {
            pod.push(list, item.clone());
        }
    }
}

fn has_name(items: &[Value], name: &Value) -> bool {
    items.iter().any(|item| item["name"] == *name)
}

fn container_paths(pod: &Editor) -> Vec<String> {
    let paths = |list: &'static str| (0..pod.items(list).len()).map(move |index| format!("{list}/{index}"));
    paths(INIT_CONTAINERS).chain(paths(CONTAINERS)).collect()
}

fn annotation<'a>(pod: &'a Editor, key: &str) -> impl Iterator<Item = &'a str> {
    pod.get(ANNOTATIONS)[key].as_str().unwrap_or_default().split(',').map(str::trim).filter(|name| !name.is_empty())
}

/// On a pod: the definitions that it was given. It tells our own containers from others of the same name.
const INJECTED_ANNOTATION: &str = "hookway.dev/injected";
const ANNOTATIONS: &str = "/metadata/annotations";
const CONTAINERS: &str = "/spec/containers";
const INIT_CONTAINERS: &str = "/spec/initContainers";
const TOKEN_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const DEFINITIONS: &str = "
name: logger
containers: [{name: log, image: log:1, futureField: 1}]
initContainers: [{name: prepare, image: log:1}]
volumes: [{name: logs, emptyDir: {}}, {name: spool, emptyDir: {}}]
env: [{name: LEVEL, value: info}, {name: FORMAT, value: json}]
volumeMounts: [{name: logs, mountPath: /logs}]
---
name: agent:v2
containers: [{name: agent, image: agent:2}]
hostAliases: [{ip: 10.0.0.1, hostnames: [a]}]
serviceAccountName: agent
hostPID: true";

    fn pod(asks_for: &str, spec: Value) -> Value {
        json!({"metadata": {"annotations": {INJECT_ANNOTATION: asks_for}}, "spec": spec})
    }

    fn decide(pod: &Value) -> Outcome {
        patch(pod.clone(), &Catalog::from_text(DEFINITIONS))
    }

    /// Applies the patch with a library that shares no code with the one that made it.
    fn injected(mut pod: Value) -> Value {
        let Outcome::Patched(operations) = decide(&pod) else { panic!("{:?}", decide(&pod)) };
        json_patch::patch(&mut pod, &serde_json::from_value::<json_patch::Patch>(operations.into()).unwrap()).unwrap();
        pod
    }

    #[test]
    fn a_pod_gains_what_the_definition_holds_and_keeps_its_own() {
        let own_level = json!({"name": "LEVEL", "value": "debug"});
        let pod = injected(pod("Logger", json!({"containers": [{"name": "app", "env": [own_level]}]})));
        let (format, mounts) =
            (json!({"name": "FORMAT", "value": "json"}), json!([{"name": "logs", "mountPath": "/logs"}]));
        let env = json!([{"name": "LEVEL", "value": "info"}, format]);
        let expected = json!({
            "containers": [
                {"name": "app", "env": [own_level, format], "volumeMounts": mounts},
                {"name": "log", "image": "log:1", "futureField": 1, "env": env, "volumeMounts": mounts},
            ],
            "initContainers": [{"name": "prepare", "image": "log:1", "env": env, "volumeMounts": mounts}],
            "volumes": [{"name": "logs", "emptyDir": {}}, {"name": "spool", "emptyDir": {}}],
        });
        assert_eq!(pod["spec"], expected);
        assert_eq!(pod["metadata"]["annotations"][INJECTED_ANNOTATION], "logger");
    }

    #[test]
    fn only_the_default_service_account_is_replaced() {
        let containers = json!([{"name": "app", "volumeMounts": [{"name": "token", "mountPath": TOKEN_PATH}]}]);
        for (account, expected, mounts) in [("default", "agent", 0), ("own", "own", 1)] {
            let pod = injected(pod("agent:v2", json!({"serviceAccountName": account, "containers": containers})));
            assert_eq!(pod["spec"]["serviceAccountName"], expected);
            assert_eq!(pod["spec"]["containers"][0]["volumeMounts"].as_array().unwrap().len(), mounts);
        }
    }

    #[test]
    fn what_cannot_be_given_is_denied_with_the_reason() {
        let denial = |asks_for, container| match decide(&pod(asks_for, json!({"containers": [container]}))) {
            Outcome::Denied(reason) => reason,
            other => panic!("{other:?}"),
        };
        assert!(denial("agent", json!({"name": "app"})).ends_with("there are: agent:v2, logger"));
        assert!(denial("logger", json!({"name": "log"})).contains(r#"named "log", and the pod already has one"#));
        assert!(denial("logger", json!(7)).contains("no valid spec.containers"));
    }

    #[test]
    fn a_pod_that_does_not_ask_is_unchanged() {
        let spec = json!({"containers": [{"name": "app"}]});
        for pod in [json!({"spec": spec}), pod("false", spec.clone()), pod(" ", spec), json!(null)] {
            assert_eq!(decide(&pod), Outcome::Unchanged);
        }
    }

    /// A list that is absent, null, empty or filled.
    fn list(key: &'static str, name: &'static str) -> impl Strategy<Value = Option<(&'static str, Value)>> {
        let shapes = vec![json!(null), json!([]), json!([{"name": "own"}]), json!([{"name": name, "mine": true}])];
        prop::option::of(prop::sample::select(shapes).prop_map(move |value| (key, value)))
    }

    fn contains(whole: &Value, part: &Value) -> bool {
        match part {
            Value::Object(fields) => fields.iter().all(|(key, value)| contains(&whole[key], value)),
            Value::Array(items) => items.iter().enumerate().all(|(at, item)| contains(&whole[at], item)),
            _ => part.is_null() || whole == part,
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_patch_applies_loses_nothing_and_is_final(
            asks_for in prop::sample::select(vec!["logger", "agent:v2", "logger, agent:v2", "agent:v2,logger,logger"]),
            in_container in (list("env", "LEVEL"), list("volumeMounts", "logs")),
            in_spec in (list("volumes", "logs"), list("initContainers", "first"), list("hostAliases", "x")),
        ) {
            let mut container = json!({"name": "app", "futureField": [1]});
            for (key, value) in [in_container.0, in_container.1].into_iter().flatten() {
                container[key] = value;
            }
            let mut before = pod(asks_for, json!({"containers": [container]}));
            for (key, value) in [in_spec.0, in_spec.1, in_spec.2].into_iter().flatten() {
                before["spec"][key] = value;
            }
            let after = injected(before.clone());
            prop_assert!(contains(&after, &before), "{after}");
            prop_assert_eq!(decide(&after), Outcome::Unchanged);
        }
    }
}
