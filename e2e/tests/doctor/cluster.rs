//! Faults that no dial shows: deadlocks, gaps in the installation, and missing permissions.

use hookway_e2e::objects::{self, by_service, document, service_with_pod};
use hookway_e2e::{ApiServerOptions, Hookway, eventually, holds, test};
use serde_json::{Value, json};

use super::{DIALS_ENDPOINTS, doctor, paste, run_doctor, service_webhook, webhook_with};
use crate::support::{assert_has, containers, hosts, start_webhook, two_api_servers};

/// The manifest of a Deployment or DaemonSet whose pods have the label `app: name`, and `more_labels`.
pub(super) fn workload(kind: &str, namespace: &str, name: &str, more_labels: Value) -> String {
    let mut labels = more_labels;
    labels["app"] = name.into();
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "main"}]}});
    document(&json!({
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": template},
    }))
}

#[test]
fn webhooks_that_block_pods_that_they_need_are_flagged_and_the_patch_frees_them() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        let api = lab.api_server(&host, DIALS_ENDPOINTS);
        let selects_apps =
            |apps: &[&str]| json!({"matchExpressions": [{"key": "app", "operator": "In", "values": apps}]});
        let unless_exempt = json!({
            "matchLabels": {"app": "exempt"},
            "matchExpressions": [{"key": "exempt", "operator": "DoesNotExist"}],
        });
        let cases = [
            ("own", json!({"objectSelector": selects_apps(&["own"])})),
            ("ping", json!({"objectSelector": selects_apps(&["pong"])})),
            ("pong", json!({"objectSelector": selects_apps(&["ping"])})),
            ("cni", json!({"objectSelector": selects_apps(&["cilium"])})),
            ("open", json!({"objectSelector": selects_apps(&["open"]), "failurePolicy": "Ignore"})),
            ("one-way", json!({"objectSelector": selects_apps(&["open"])})),
            ("exempt", json!({"objectSelector": unless_exempt})),
        ];
        let mut manifests = workload("DaemonSet", "kube-system", "cilium", json!({}));
        for (number, (name, mut fields)) in (20..).zip(cases) {
            start_webhook(lab, &worker, name, &format!("10.244.1.{number}:9443"));
            fields["rules"] =
                json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}]);
            fields["namespaceSelector"] = json!({});
            let service = service_with_pod(name, &format!("10.96.0.{number}"), &format!("10.244.1.{number}"));
            manifests += &service.replacen(r#""spec":{"#, &format!(r#""spec":{{"selector":{{"app":"{name}"}},"#), 1);
            manifests += &workload("Deployment", "demo", name, json!({"exempt": "yes"}));
            manifests += &webhook_with(name, &by_service(&lab.pki, name, "/validate"), &fields);
        }
        api.kubectl.apply(&manifests);
        let run = doctor(&host, &api, "");
        run.assert(&["cni self-deadlock?", "own self-deadlock?", "ping self-deadlock?", "pong self-deadlock?"]);
        assert_has(run.message("cni"), "the CNI's pods (DaemonSet kube-system/cilium)");
        assert_has(run.message("ping"), "the pods of demo/pong");

        // An older API server reads the Endpoints object, so that is deleted too.
        api.kubectl.must("-n demo delete endpointslice/own-ipv4 endpoints/own --ignore-not-found");
        let create_own_pod = || api.kubectl.run("-n demo run own --image own --labels app=own --dry-run=server");
        eventually("the deadlock", || holds(create_own_pod(), Result::is_err)).unwrap_err();
        let summary = doctor(&host, &api, "").summary();
        assert_eq!(summary[1..3], ["own no-endpoints", "own self-deadlock"]);
        for name in ["cni", "own", "ping"] {
            paste(&api, lab, run.fix(name));
        }
        eventually("its pod to be admitted", create_own_pod);
        doctor(&host, &api, "").assert(&["own no-endpoints"]);
    });
}

#[test]
fn an_api_server_with_no_hookway_beside_it_and_the_pod_that_it_let_through_are_found() {
    test(|lab| {
        let [first, second] = two_api_servers(lab);
        doctor(&first.host, &first, "").assert(&[]);
        let flags = format!("--sidecar-dir {}", hookway_e2e::repository_file("deploy/sidecars"));
        let _first_hookway = lab.hookway(&first.host, &flags).ready();
        eventually("injection", || {
            holds(containers(&first.kubectl, Some("logger")), |names| names.as_deref() == Ok("app logger"))
        })
        .unwrap();
        let pods = [
            objects::pod("served", Some("logger")),
            objects::pod("plain", None),
            objects::pod("opted-out", Some("false")),
        ];
        first.kubectl.run_on("create", &pods.concat()).unwrap();
        second.kubectl.run_on("create", &objects::pod("missed", Some("logger"))).unwrap();
        eventually("the first host's Lease", || first.kubectl.run("-n hookway-system get lease injector-cp-0"));
        let run = doctor(&first.host, &first, "");
        run.assert(&["cp-1 gateway-missing?", "missed injection-missed?"]);

        let _second_hookway = lab.hookway(&second.host, &flags).ready();
        paste(&first, lab, run.fix("missed"));
        eventually("no finding", || holds(doctor(&first.host, &first, "").summary(), Vec::is_empty));
    });
}

#[test]
fn missing_permissions_are_named_for_hookway_and_for_the_doctor() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let api = lab.api_server(&host, ApiServerOptions::default());
        api.kubectl.apply(&service_webhook(lab, "gone"));
        let limited = run_doctor(&host, &format!("--kubeconfig {}", lab.kubeconfig(&host, "hookway", None)));
        assert_has(
            limited.assert(&["gone service-missing", "kubeconfig rbac-missing?"]).message("kubeconfig"),
            "cannot list daemonsets.apps",
        );

        let nobody = lab.kubeconfig(&host, "nobody", None);
        let refused = run_doctor(&host, &format!("--kubeconfig {nobody}"));
        assert_eq!(refused.exit_code, 2);
        assert_eq!(refused.summary(), ["kubeconfig rbac-missing"]);

        api.kubectl.must("delete validatingwebhookconfiguration gone");
        let hookway = Hookway::start(&host, &format!("--role dns --kubeconfig {nobody}"));
        hookway.wait_until_unready("grant the verb list on services");
        assert_has(doctor(&host, &api, "").assert(&["cp-0 rbac-missing"]).message("cp-0"), "cannot list services");
    });
}
