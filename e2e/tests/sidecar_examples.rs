//! The definitions in deploy/sidecar-examples, on a real API server.

use std::process::Command;

use hookway_e2e::{
    ApiServer, ApiServerOptions, Hookway, Lab, eventually, holds, objects, output, repository_file, test,
};
use serde_json::{Value, json};

use crate::support::assert_has;

const EXAMPLES: &str = "deploy/sidecar-examples";

#[test]
fn each_example_gives_a_restricted_pod_what_it_promises() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let kubectl = &api.kubectl;
        kubectl.must("label namespace demo pod-security.kubernetes.io/enforce=restricted team=shop");
        let hookway =
            lab.hookway(&api.host, &format!("--role injector --sidecar-dir {}", repository_file(EXAMPLES))).ready();
        hookway.wait_for_log("failurePolicy Fail");

        let java = json!({"labels": {"runtime": "java", "app": "cart"}});
        let pod = eventually("the selector", || {
            holds(create(&api, &java)?, |pod| pod["spec"]["initContainers"].is_array()).map_err(|pod| pod.to_string())
        });
        assert_eq!(variable(&pod, "JAVA_TOOL_OPTIONS"), "-Xmx1g -javaagent:/otel/javaagent.jar");
        assert_eq!(variable(&pod, "OTEL_SERVICE_NAME"), "cart");
        assert_eq!(pod["spec"]["containers"][0]["env"][0]["name"], "OTEL_POD_NAME");
        assert_eq!(mount_paths(&pod), ["/otel"]);
        assert!(pod["spec"]["initContainers"][0]["env"].is_null());

        let annotations = json!({"hookway.dev/inject": "vault-agent,fluent-bit", "vault.example/role": "a\"b"});
        let pod = create(&api, &json!({"annotations": annotations})).unwrap();
        assert_eq!(mount_paths(&pod), ["/vault/secrets", "/var/log/app"]);
        assert_has(file(&pod, "vault-config", "agent.hcl"), r#"role = "a\"b""#);
        assert_has(file(&pod, "vault-config", "secret.tpl"), r#"[[ with secret "secret/data/demo" ]]"#);
        assert_has(file(&pod, "fluent-bit-config", "fluent-bit.conf"), "Record team shop\n");
        assert_eq!(pod["spec"]["terminationGracePeriodSeconds"], 45);

        assert_eq!(variable(&create(&api, &json!({})).unwrap(), "NO_PROXY"), "own.example");
        kubectl.must("label namespace demo network=corporate");
        let pod =
            eventually("the label", || holds(create(&api, &json!({})).unwrap(), |pod| !mount_paths(pod).is_empty()));
        assert_eq!(variable(&pod, "NO_PROXY"), "own.example,localhost,127.0.0.1,.svc,.cluster.local,10.0.0.0/8");
        assert_has(file(&pod, "corporate-ca", "ca.crt"), "BEGIN CERTIFICATE");
        assert!(hookway.metric("hookway_injector_injections_total", &["corporate-proxy:latest"]) >= 1.0);
    });
}

#[test]
fn the_examples_pass_the_check() {
    test(|lab| {
        let flags = format!("inject --check --sidecar-dir {}", repository_file(EXAMPLES));
        let printed = output(&mut Hookway::command(&lab.control_plane_host(0), &flags)).unwrap();
        assert_eq!(printed, "No findings in: corporate-proxy, fluent-bit, otel-java, vault-agent");
    });
}

#[test]
fn the_schema_accepts_every_shipped_definition_and_rejects_mistakes() {
    test(|lab| {
        for dir in [EXAMPLES, "deploy/sidecars"] {
            for entry in std::fs::read_dir(repository_file(dir)).unwrap() {
                validate(lab, entry.unwrap().path().to_str().unwrap()).unwrap();
            }
        }
        for mistake in
            ["contianers: []", "autoInject: {podSelector: {a: b}}", "appContainers: [{env: [{name: A, merge: add}]}]"]
        {
            assert_has(&validate(lab, &lab.write("wrong.yaml", format!("name: a\n{mistake}"))).unwrap_err(), "schema");
        }
    });
}

/// Has Helm's JSON Schema validator check a definition, as the values of an empty chart.
fn validate(lab: &Lab, definition: &str) -> Result<String, String> {
    lab.write("chart/Chart.yaml", "{apiVersion: v2, name: empty, version: 1.0.0}");
    lab.write("chart/values.schema.json", std::fs::read(repository_file("deploy/sidecar.schema.json")).unwrap());
    output(Command::new("helm").args(["template", &lab.path("chart"), "--values", definition]))
}

/// Returns the pod that the API server would store. Any admission warning is an error.
fn create(api: &ApiServer, metadata: &Value) -> Result<Value, String> {
    let security = json!({
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    let env = json!([{"name": "JAVA_TOOL_OPTIONS", "value": "-Xmx1g"}, {"name": "NO_PROXY", "value": "own.example"}]);
    let container = json!({"name": "app", "image": "app", "env": env, "securityContext": security});
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}});
    pod["metadata"]["name"] = json!("web");
    let command = "-n demo create --dry-run=server --warnings-as-errors -o json";
    Ok(serde_json::from_str(&api.kubectl.run_on(command, &objects::document(&pod))?).unwrap())
}

fn find<'a>(list: &'a Value, key: &str, wanted: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|item| item[key] == wanted).unwrap_or_else(|| panic!("no {wanted} in {list}"))
}

fn variable<'a>(pod: &'a Value, name: &str) -> &'a Value {
    &find(&pod["spec"]["containers"][0]["env"], "name", name)["value"]
}

/// The paths of the app's mounts, apart from its token.
fn mount_paths(pod: &Value) -> Vec<&str> {
    let mounts = pod["spec"]["containers"][0]["volumeMounts"].as_array().into_iter().flatten();
    mounts.filter_map(|mount| mount["mountPath"].as_str()).filter(|path| !path.starts_with("/var/run/")).collect()
}

/// The content of the annotation that a downwardAPI volume shows at `path`.
fn file<'a>(pod: &'a Value, volume: &str, path: &str) -> &'a str {
    let item = find(&find(&pod["spec"]["volumes"], "name", volume)["downwardAPI"]["items"], "path", path);
    let key = item["fieldRef"]["fieldPath"].as_str().unwrap().split('\'').nth(1).unwrap();
    pod["metadata"]["annotations"][key].as_str().unwrap()
}
