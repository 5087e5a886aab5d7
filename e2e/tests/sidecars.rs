//! Which pods get which sidecars, on a real API server.

use hookway_e2e::{
    ApiServer, ApiServerOptions, Hookway, Lab, Webhook, eventually, holds, objects, repository_file, test,
};
use serde_json::{Value, json};

use crate::support::{assert_has, config_map, containers};

#[test]
fn a_labelled_namespace_gives_its_default_and_a_pod_can_say_otherwise() {
    test(|lab| {
        let (api, hookway) = start(lab, "");
        let kubectl = &api.kubectl;
        kubectl.must("label namespace demo hookway.dev/injection=enabled");
        let warning = "hookway: no sidecar was injected: the namespace is labelled for injection, but has no";
        eventually(warning, || holds(warnings(&api, &objects::pod("probe", None)), |text| text.contains(warning)));

        // No wait: a pod that follows the annotation at once must not miss it.
        kubectl.must("annotate namespace demo hookway.dev/inject=logger");
        for (asks_for, expected) in
            [(None, "app logger"), (Some("true"), "app logger"), (Some("false"), "app"), (Some("hookway-dns"), "app")]
        {
            assert_eq!(containers(kubectl, asks_for).unwrap(), expected);
        }
        let on_host = objects::pod("probe", None).replace(r#""spec":{"#, r#""spec":{"hostNetwork":true,"#);
        assert_has(&warnings(&api, &on_host), "logger was not injected: the pod uses hostNetwork");

        drop(hookway);
        assert_has(&containers(kubectl, None).unwrap_err(), "failed calling webhook");
        assert_eq!(containers(kubectl, Some("false")).unwrap(), "app");
        kubectl.apply(&objects::namespace("kube-system"));
        kubectl.must("label namespace kube-system hookway.dev/injection=enabled");
        kubectl.run_on("create", &objects::pod("system", Some("logger")).replace("demo", "kube-system")).unwrap();
    });
}

#[test]
fn config_maps_load_live_and_a_teams_apply_only_at_home_and_only_if_allowed() {
    test(|lab| {
        let (mut api, mut hookway) = start(lab, "");
        let kubectl = &api.kubectl;
        let define = |namespace: &str, name: &str, text: &str| {
            kubectl.apply(&config_map(namespace, name, "hookway.dev/sidecar=true", text))
        };
        let definition = |name: &str| format!("name: {name}\ncontainers:\n- {{name: {name}, image: x}}\n");
        let wait_for = |hookway: &Hookway, names: Value| {
            eventually("the definitions", || {
                holds(hookway.status()["injector"]["definitions"].clone(), |found| *found == names)
            });
        };
        kubectl.apply(&objects::namespace("other"));
        define("demo", "mine", &definition("mine"));
        define("other", "theirs", &definition("theirs"));
        define("hookway-system", "shared", &definition("shared"));
        wait_for(&hookway, json!(["hookway-dns", "logger", "mesh-proxy", "shared"]));

        define("hookway-system", "shared", "name: shared\ncontainers:\n- name: [\n");
        hookway.wait_for_log("the ConfigMap hookway-system/shared, key sidecar: ");
        let problem = || hookway.status()["injector"]["problems"][0].to_string();
        eventually("the problem", || holds(problem(), |problem| problem.contains("line 3")));
        assert_eq!(containers(kubectl, Some("shared,logger")).unwrap(), "app shared logger");
        kubectl.must("-n hookway-system delete configmap shared");
        wait_for(&hookway, json!(["hookway-dns", "logger", "mesh-proxy"]));

        hookway.stop();
        hookway = lab.hookway(&api.host, "--role injector --team-sidecars deleted").ready();
        assert_has(&hookway.status()["injector"]["problems"].to_string(), "the ConfigMaps in deleted: ");

        kubectl.must("create clusterrole teams --verb list,watch --resource configmaps");
        kubectl.must("create clusterrolebinding teams --clusterrole teams --user hookway");
        for (allowed, names) in [("demo", json!(["demo/mine"])), ("*", json!(["demo/mine", "other/theirs"]))] {
            hookway.stop();
            hookway = lab.hookway(&api.host, &format!("--role injector --team-sidecars {allowed}")).ready();
            wait_for(&hookway, names);
            assert_eq!(containers(kubectl, Some("mine")).unwrap(), "app mine");
            assert!(containers(kubectl, Some("theirs")).unwrap_err().ends_with("there are: mine"));
        }

        // Permissions are checked only when a watch begins.
        hookway.stop();
        hookway = lab.hookway(&api.host, "--role injector --team-sidecars demo").ready();
        wait_for(&hookway, json!(["demo/mine"]));
        kubectl.must("delete clusterrolebinding teams");
        api.restart();
        wait_for(&hookway, json!([]));
    });
}

#[test]
fn an_injector_that_has_lost_the_api_server_reports_the_age_of_its_data() {
    test(|lab| {
        let (mut api, hookway) = start(lab, "");
        api.kill();
        eventually("an age", || holds(hookway.metric("hookway_cluster_data_age_seconds", &[]), |age| *age > 0.0));
    });
}

#[test]
fn reinvocation_beside_another_webhook_adds_nothing_twice() {
    test(|lab| {
        let (api, hookway) = start(lab, "");
        Webhook::start("other", api.host.listen("127.0.0.1:8443"), &lab.pki.issue("other", None, &["127.0.0.1"]));
        let other = json!({"url": "https://127.0.0.1:8443/add-container", "caBundle": lab.pki.bundle()});
        api.kubectl.apply(&objects::admission_webhook("Mutating", "pods", &other));
        eventually("the other webhook", || holds(containers(&api.kubectl, None)?, |names| names == "app other"));

        let second_passes = || hookway.metric("hookway_injector_reviews_total", &["unchanged"]);
        let before = second_passes();
        api.kubectl.run_on("create", &objects::pod("web", Some("logger,mesh-proxy"))).unwrap();
        assert_eq!(second_passes(), before + 1.0);
        let names = |path: &str| api.kubectl.must(&format!("-n demo get pod web -o jsonpath={{.spec.{path}[*].name}}"));
        assert_eq!((names("initContainers"), names("containers")), ("mesh-proxy".into(), "app logger other".into()));
        assert_eq!(names("volumes").split_once(' ').unwrap().1, "app-logs mesh-identity");
        assert_eq!(names("initContainers[0].volumeMounts").matches("kube-api-access").count(), 1);
    });
}

#[test]
fn the_shipped_templates_keep_a_pod_restricted_and_an_annotation_cannot_break_out() {
    test(|lab| {
        let (api, _hookway) =
            start(lab, &format!("--sidecar-values {}", lab.write("values.yaml", "meshImage: proxy:2")));
        api.kubectl.must("label namespace demo pod-security.kubernetes.io/enforce=restricted");
        eventually("the level to be enforced", || containers(&api.kubectl, None).err().ok_or("it is not"));
        let create = |mut annotations: Value| {
            annotations["hookway.dev/inject"] = json!("logger,hookway-dns,mesh-proxy");
            let security = json!({
                "runAsNonRoot": true,
                "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            });
            let ports = json!([{"containerPort": 80}, {"containerPort": 443}]);
            let pod = json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {"name": "web", "namespace": "demo", "labels": {"app": "web"}, "annotations": annotations},
                "spec": {"containers": [{"name": "app", "image": "app", "ports": ports, "securityContext": security}]},
            });
            let stored = api.kubectl.run_on("create --dry-run=server -o json", &objects::document(&pod))?;
            Ok::<_, String>(serde_json::from_str::<Value>(&stored).unwrap()["spec"].take())
        };

        let spec = create(json!({})).unwrap();
        let proxy = &spec["initContainers"][0];
        assert_eq!((&proxy["image"], &proxy["args"]), (&json!("proxy:2"), &json!(["serve", "--inbound-ports=80,443"])));
        assert_eq!(
            (&proxy["resources"], &proxy["securityContext"]["runAsUser"]),
            (&json!({"requests": {"cpu": "100m"}}), &json!(1337))
        );
        assert_eq!(
            serde_json::from_str::<Value>(proxy["env"][1]["value"].as_str().unwrap()).unwrap(),
            json!({"app": "web"})
        );
        assert_eq!(spec["volumes"][2]["secret"]["secretName"], "mesh.default");
        assert_eq!((&spec["dnsPolicy"], &spec["dnsConfig"]["searches"][0]), (&json!("None"), &json!("demo.svc")));

        let hostile = "debug\"\n    securityContext: {privileged: true}\n  - name: evil";
        let tuned =
            create(json!({"mesh.example/log-level": hostile, "mesh.example/cpu": "2"})).unwrap()["initContainers"]
                .take();
        assert_eq!((&tuned[0]["args"][2], &tuned[1]), (&json!(format!("--log-level={hostile}")), &Value::Null));
        assert_eq!(
            (&tuned[0]["securityContext"], &tuned[0]["resources"]["requests"]["cpu"]),
            (&proxy["securityContext"], &json!("2"))
        );

        let intercepting = json!({"mesh.example/intercept": "transparent", "mesh.example/skip-ports": "22, 25"});
        assert_has(
            &create(intercepting).unwrap_err(),
            r#"containers "mesh-setup", "mesh-proxy" must not include "NET_ADMIN""#,
        );

        lab.write("values.yaml", "meshImage: proxy:3");
        eventually("the new value", || {
            holds(create(json!({})).unwrap()["initContainers"][0]["image"].take(), |image| image == "proxy:3")
        });
    });
}

#[test]
fn oversized_and_endless_work_is_refused_over_either_http_and_strangers_are_kept_out() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let levels: String = (1..30).map(|n| format!("a{n}: &a{n} [*a{m}, *a{m}, *a{m}]\n", m = n - 1)).collect();
        lab.write("sidecars/bomb.yaml", format!("name: bomb\na0: &a0 [x]\n{levels}"));
        let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
        lab.write(
            "sidecars/endless.yaml",
            json!({"name": "endless", "template": true, "labels": {"a": endless}}).to_string(),
        );
        lab.write("sidecars/fine.yaml", "name: fine");
        let flags = format!(
            "--role injector --manifests {} --ca-dir {} --sidecar-dir {} --injector-client-ca {}",
            lab.write("none.yaml", ""),
            lab.path("ca"),
            lab.path("sidecars"),
            lab.pki.ca_file
        );
        let hookway = Hookway::start(&host, &flags).ready();
        assert_has(hookway.status()["injector"]["problems"][0].as_str().unwrap(), "bomb.yaml: ");

        let caller = lab.pki.issue("kube-apiserver", None, &[]);
        let post = |options: &str, body: &str| {
            host.try_sh(&format!(
                "curl -sS -m 30 -w ' %{{http_code}} %{{http_version}}' --cacert {} \
                 -H Content-Type:application/json {options} \
                 --data-binary @{} https://127.0.0.1:9443/mutate",
                lab.path("ca/ca.crt"),
                lab.write("body", body)
            ))
        };
        let review =
            |name| format!(r#"{{"request": {{"uid": "u", "object": {}}}}}"#, &objects::pod("p", Some(name))[4..]);
        post("", &review("fine")).unwrap_err();
        for version in ["1.1", "2"] {
            let options = format!("--http{version} --cert {} --key {}", caller.certificate_file, caller.key_file);
            for (body, expected, status) in [
                (review("fine"), r#""patchType":"JSONPatch""#, 200),
                (review("endless"), "it does too much work", 200),
                (review("bomb"), "some could not be read", 200),
                (format!(r#"{{"request": {{"object": {}"#, "[".repeat(100_000)), "nested 128 levels deep", 400),
                (String::new(), "no body", 400),
            ] {
                let reply = post(&options, &body).unwrap();
                assert!(reply.contains(expected) && reply.ends_with(&format!(" {status} {version}")), "{reply}");
            }
        }
    });
}

fn start(lab: &Lab, flags: &str) -> (ApiServer, Hookway) {
    let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
    let flags = format!("--role injector --sidecar-dir {} {flags}", repository_file("deploy/sidecars"));
    let hookway = lab.hookway(&api.host, &flags).ready();
    hookway.wait_for_log("failurePolicy Fail");
    eventually("the injector", || holds(containers(&api.kubectl, Some("logger"))?, |names| names == "app logger"));
    (api, hookway)
}

/// The warnings that kubectl prints when it creates `pod`.
fn warnings(api: &ApiServer, pod: &str) -> String {
    api.kubectl.run_on("create --dry-run=server --warnings-as-errors", pod).err().unwrap_or_default()
}
