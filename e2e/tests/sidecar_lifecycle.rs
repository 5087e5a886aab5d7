//! Sidecars over time: selectors that change, stale pods, copies of pods, and broken definitions.

use hookway_e2e::full::pod_spec;
use hookway_e2e::{ApiServer, ApiServerOptions, Hookway, Lab, eventually, full_test, holds, objects, output, test};
use serde_json::{Value, json};

use crate::support::{assert_has, config_map, containers};

const LABEL: &str = "hookway.dev/sidecar=true";

#[test]
#[ignore = "the full tier needs root"]
fn a_real_pod_reads_its_files_and_a_restart_clears_a_stale_workload() {
    full_test(|lab| {
        let (api, _hookway) = start(lab, "");
        let kubectl = &api.kubectl;
        let _controllers = lab.controllers(&api);
        let node = lab.kube_node(&lab.bare_worker(1), 1, &api, "nftables");
        node.wait_until_ready(&api);
        let define = |text: &str| {
            let edit = json!({
                "env": [{"name": "OPTIONS", "value": "added", "merge": "append"}],
                "volumeMounts": [{"name": "conf", "mountPath": "/conf"}],
            });
            let files = json!([{"name": "conf", "data": {"app/a.conf": format!("{text} \"{{{{ namespace }}}}\"\n")}}]);
            let definition = json!({"name": "conf", "template": true, "files": files, "appContainers": [edit]});
            kubectl.apply(&config_map("hookway-system", "conf", LABEL, &definition.to_string()));
        };
        define("one");
        eventually("the definition", || containers(kubectl, Some("conf")));

        // The pod reports what it has read as its termination message, and then stays up.
        let mut spec = pod_spec(&["sleep", "600"]);
        let mut reader = spec["containers"][0].clone();
        reader["name"] = json!("reader");
        reader["command"] =
            json!(["sh", "-c", "(cat /conf/app/a.conf; printf %s \"$OPTIONS\") > /dev/termination-log"]);
        reader["env"] = json!([{"name": "OPTIONS", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}]);
        spec["initContainers"] = json!([reader]);
        let metadata = json!({"labels": {"app": "web"}, "annotations": {"hookway.dev/inject": "conf"}});
        kubectl.apply(&objects::document(&json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "web", "namespace": "demo"},
            "spec": {"selector": {"matchLabels": {"app": "web"}}, "template": {"metadata": metadata, "spec": spec}},
        })));
        let wait_for = |expected: &str, state: &str| {
            let message =
                "-n demo get pods -o jsonpath={.items[*].status.initContainerStatuses[0].state.terminated.message}";
            eventually("the pod", || holds(kubectl.must(message), |read| read == expected));
            wait_for_states(&api, &format!("web conf {state} 1"))
        };
        wait_for("one \"demo\"\ndemo added", "current");

        define("two");
        let report = wait_for("one \"demo\"\ndemo added", "stale");
        assert_has(&run(&api, "sidecars --strict").unwrap_err(), "deployment/web  conf     stale  1");
        let fix = report["workloads"][0]["fix"].as_str().unwrap();
        assert_eq!(fix, "kubectl -n demo rollout restart deployment/web");
        api.host.sh(&format!("KUBECONFIG={} {fix}", kubectl.kubeconfig));
        wait_for("two \"demo\"\ndemo added", "current");
        run(&api, "sidecars --strict").unwrap();
    });
}

#[test]
fn the_registration_follows_selectors_and_an_earlier_pod_is_reported() {
    test(|lab| {
        let (api, hookway) = start(lab, "--team-sidecars demo");
        let kubectl = &api.kubectl;
        let run_pod = |namespace: &str, more: &str| {
            kubectl.run(&format!("-n {namespace} run web --image=app -o jsonpath={{.spec.containers[*].name}} {more}"))
        };
        let try_pod =
            |namespace: &str, labels: &str| run_pod(namespace, &format!("--dry-run=server --labels={labels}"));
        kubectl.apply(&objects::namespace("other"));
        kubectl.must("-n demo run early --image=app --labels=runtime=java");

        let definition = "{name: java, autoInject: {podSelector: {matchLabels: {runtime: java}}}, containers: [{name: j, image: j}]}";
        kubectl.apply(&config_map("demo", "java", LABEL, definition));
        eventually("the selector", || holds(try_pod("demo", "runtime=java")?, |names| names == "web j"));
        wait_for_states(&api, "early java missing 1");
        assert_has(&run(&api, "doctor").unwrap(), "injection-missed");
        let generation =
            || kubectl.get("mutatingwebhookconfiguration hookway-injector").unwrap()["metadata"]["generation"].take();
        let settled = generation();

        assert_eq!(try_pod("other", "runtime=java").unwrap(), "web", "a team selects only its own pods");
        assert_eq!(generation(), settled, "the stored selectors compare equal to ours");
        drop(hookway);
        assert_has(&try_pod("demo", "runtime=java").unwrap_err(), "failed calling webhook");
        assert_eq!(try_pod("demo", "runtime=go").unwrap(), "web");
        assert_eq!(try_pod("other", "runtime=java").unwrap(), "web");
        assert_eq!(try_pod("demo", "runtime=java --annotations=hookway.dev/inject=false").unwrap(), "web");
    });
}

#[test]
fn a_pod_of_a_deleted_definition_is_not_told_to_restart() {
    test(|lab| {
        let (api, _hookway) = start(lab, "");
        define_log(&api);
        api.kubectl.run_on("create", &objects::pod("web", Some("log"))).unwrap();
        api.kubectl.must("-n hookway-system delete configmap log");
        let report = wait_for_states(&api, "web log deleted 1");
        assert_has(report["workloads"][0]["fix"].as_str().unwrap(), "new pods are denied until log is defined");
    });
}

#[test]
fn kubectl_debug_copies_a_pod_that_has_its_namespaces_default() {
    test(|lab| {
        let (api, _hookway) = start(lab, "");
        let kubectl = &api.kubectl;
        define_log(&api);
        kubectl.must("annotate namespace demo hookway.dev/inject=log");
        kubectl.must("label namespace demo hookway.dev/injection=enabled");
        eventually("the default", || holds(containers(kubectl, None)?, |names| names == "app log"));
        kubectl.must("-n demo run shop --image=shop");
        kubectl.must("-n demo debug shop --copy-to=copy --image=tools --container=tools --profile=general");
        assert_eq!(kubectl.must("-n demo get pod copy -o jsonpath={.spec.containers[*].name}"), "shop log tools");
    });
}

#[test]
fn a_broken_definition_is_an_event_on_its_config_map() {
    test(|lab| {
        let (api, _hookway) = start(lab, "--team-sidecars demo");
        api.kubectl.apply(&config_map("demo", "torn", LABEL, "name: torn\ncontainers: 7"));
        let events = "-n demo get events --field-selector involvedObject.name=torn -o jsonpath={.items[*].message}";
        eventually("the Event", || {
            holds(api.kubectl.must(events), |message| message.contains("containers: invalid type"))
        });
    });
}

#[test]
fn inject_takes_definitions_and_defaults_from_the_cluster() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        api.kubectl.apply(&config_map("hookway-system", "log", LABEL, LOG));
        api.kubectl.must("annotate namespace demo hookway.dev/inject=log");
        api.kubectl.must("label namespace demo hookway.dev/injection=enabled");
        let pod = lab.write("pod.yaml", objects::pod("web", None));
        let explained = run(&api, &format!("inject --from-cluster --explain -f {pod}")).unwrap();
        assert_eq!(explained, "Pod demo/web: injected with log:latest");
    });
}

const LOG: &str = "{name: log, containers: [{name: log, image: log}]}";

fn start(lab: &Lab, flags: &str) -> (ApiServer, Hookway) {
    let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
    api.kubectl.must("-n demo create role teams --verb list,watch --resource configmaps");
    api.kubectl.must("-n demo create rolebinding teams --role teams --user hookway");
    let hookway = lab.hookway(&api.host, &format!("--role injector {flags}")).ready();
    hookway.wait_for_log("failurePolicy Fail");
    (api, hookway)
}

fn define_log(api: &ApiServer) {
    api.kubectl.apply(&config_map("hookway-system", "log", LABEL, LOG));
    eventually("the definition", || holds(containers(&api.kubectl, Some("log"))?, |names| names == "app log"));
}

/// Runs a subcommand as the cluster's administrator.
fn run(api: &ApiServer, arguments: &str) -> Result<String, String> {
    output(&mut Hookway::command(&api.host, &format!("{arguments} --kubeconfig {}", api.kubectl.kubeconfig)))
}

/// Waits until `hookway sidecars` reports only `expected`, which is a workload, a sidecar, a state and a count.
#[track_caller]
fn wait_for_states(api: &ApiServer, expected: &str) -> Value {
    eventually(expected, || {
        let report: Value = serde_json::from_str(&run(api, "sidecars -o json")?).unwrap();
        let mut rows = Vec::new();
        for workload in report["workloads"].as_array().unwrap() {
            for sidecar in workload["sidecars"].as_array().unwrap() {
                rows.push(format!(
                    "{} {} {} {}",
                    workload["name"], sidecar["name"], sidecar["state"], sidecar["count"]
                ));
            }
        }
        if rows.join("; ").replace('"', "") == expected { Ok(report) } else { Err(report.to_string()) }
    })
}
