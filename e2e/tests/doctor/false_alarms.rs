//! Webhooks that look broken and block nothing, and one that blocks without being in the API.

use hookway_e2e::objects::{self, by_service};
use hookway_e2e::{eventually, test};
use serde_json::json;

use super::{DIALS_ENDPOINTS, assert_fails, call, doctor, parse_document, run_doctor, webhook, webhook_with};
use crate::support::{assert_has, hosts, start_webhook, wait_for_failure};

#[test]
fn an_odd_webhook_is_an_error_only_once_the_api_server_refuses_a_write() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        let api = lab.api_server_with(&host, DIALS_ENDPOINTS, |command| command.args(lab.front_proxy_flags()));
        start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
        let on_loopback = |path: &str| json!({"service": {"namespace": "default", "name": "kubernetes", "path": path}});
        let opt_in = json!({"namespaceSelector": {"matchLabels": {"checked": "yes"}}});
        let gone = by_service(&lab.pki, "gone", "/validate");
        api.kubectl.apply(
            &[
                objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7"),
                objects::api_service(&lab.pki, "hook"),
                webhook("loopback", &on_loopback("/apis/metrics.lab.test/v1/reviews")),
                webhook_with("opt-in", &gone, &opt_in),
                webhook_with("no-rules", &gone, &json!({"rules": []})),
            ]
            .concat(),
        );
        eventually("the aggregated API", || api.kubectl.run("get --raw /apis/metrics.lab.test/v1/readings/now"));
        eventually("the call on loopback", || call(&api, "loopback"));
        for vantage in [&host, &worker] {
            let run = doctor(vantage, &api, "");
            run.assert(&["no-rules service-missing?", "opt-in service-missing?"]);
            assert_has(run.message("opt-in"), "breaks nothing yet, because its namespaceSelector matches no namespace");
            assert!(!run.remarks.contains("Configuration/loopback"), "{run:#?}");
        }

        api.kubectl.apply(&webhook("loopback", &on_loopback("/apis/absent.lab.test/v1/reviews")));
        assert_fails(&api, "loopback", "could not find the requested resource");
        let run = doctor(&host, &api, "loopback");
        assert_has(run.assert(&["loopback bad-reply"]).fix("loopback"), "describe apiservice v1.absent.lab.test");

        api.kubectl.must("label namespace demo checked=yes");
        wait_for_failure(&api, "-n demo create configmap a --dry-run=server", "not found");
        doctor(&host, &api, "opt-in").assert(&["opt-in service-missing"]);
    });
}

#[test]
fn a_webhook_from_the_api_servers_files_is_examined_and_its_fix_names_the_file() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        hookway_e2e::Webhook::start("a", worker.listen("10.0.0.21:8443"), &lab.pki.issue("a", None, &["10.0.0.21"]));
        let configuration = parse_document(&webhook("a.static.k8s.io", &json!({"url": "https://10.0.0.21:8443/"})));
        let file = lab.write("static/a.yaml", configuration.to_string());
        let settings = json!({"staticManifestsDir": lab.path("static")});
        let admission = json!({"plugins": [{"name": "ValidatingAdmissionWebhook", "configuration": settings}]});
        let flag = format!("--admission-control-config-file={}", lab.write("admission.yaml", admission.to_string()));
        let unit = lab.write("api.service", format!("[Service]\nExecStart=/bin/kube-apiserver {flag}\n"));
        let cluster = lab.write("cluster.yaml", objects::namespace("demo"));

        let run = run_doctor(&host, &format!("--manifests {cluster} --apiserver-manifest {unit}"));
        let fix = run.assert(&["a.static.k8s.io ca-bundle-empty"]).fix("a.static.k8s.io");
        assert!(fix.contains(&format!("Edit {file}")) && !fix.contains("kubectl") && !fix.contains("suspend"), "{fix}");
    });
}
