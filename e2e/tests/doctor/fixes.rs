//! The causes behind failed calls, and whether their fixes work when they are pasted.

use hookway_e2e::objects::{self, by_service};
use hookway_e2e::{ApiServerOptions, Pki, eventually, test};
use serde_json::json;

use super::cluster::workload;
use super::{DIALS_ENDPOINTS, assert_fails, call, doctor, run_doctor, webhook};
use crate::support::{assert_has, closed_worker, cluster_with_webhook};

#[test]
fn on_a_worker_the_agent_is_examined_and_a_stopped_gateway_is_named() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let worker = closed_worker(lab, 1);
        let api = lab.api_server(&host, ApiServerOptions::default());
        api.kubectl.apply(&objects::node(&worker));
        assert_eq!(run_doctor(&worker, "").exit_code, 2);
        let mut gateway = lab.hookway(&host, "--role proxy").ready();
        let agent = lab.agent(&worker, &api, "--admin-listen 127.0.0.1:15021").ready();
        let healthy = run_doctor(&worker, "");
        assert_has(&healthy.assert(&["kubeconfig rbac-missing?"]).remarks, "The agent on node-1 has a tunnel to");

        gateway.stop();
        agent.wait_until_unready("connection refused");
        let run = run_doctor(&worker, "");
        run.assert(&["kubeconfig rbac-missing?", "node-1 agent-disconnected"]);
        assert_has(run.fix("node-1"), "sudo systemctl start hookway");
        assert_has(doctor(&host, &api, "").assert(&["cp-0 gateway-missing?"]).message("cp-0"), "Hookway has stopped");
    });
}

#[test]
fn fixes_for_a_cainjector_and_a_bundle_work_in_a_shell_that_has_no_kubeconfig() {
    test(|lab| {
        let (api, _worker) = cluster_with_webhook(lab, DIALS_ENDPOINTS);
        let former = Pki::new("former");
        api.kubectl.apply(&webhook("hook", &by_service(&former, "hook", "/validate")));
        api.kubectl.must("annotate validatingwebhookconfiguration hook cert-manager.io/inject-ca-from=demo/hook");
        assert_fails(&api, "hook", "unknown authority");
        let without_injector = doctor(&api.host, &api, "");
        assert_has(without_injector.assert(&["hook tls-unknown-ca"]).message("hook"), "cainjector, which is missing");

        api.kubectl.apply(&workload("Deployment", "demo", "cainjector", json!({})));
        api.kubectl.must("-n demo label deployment cainjector app.kubernetes.io/component=cainjector");
        api.kubectl.must("-n demo scale deployment cainjector --replicas 0");
        let scaled_down = doctor(&api.host, &api, "");
        assert_has(scaled_down.message("hook"), "deployment/cainjector has replicas: 0");

        lab.write("ca.crt", lab.pki.pems().0);
        for run in [scaled_down, without_injector] {
            api.host.sh(&format!("export KUBECONFIG=/dev/null; cd {}\n{}", lab.path(""), run.fix("hook")));
        }
        assert_eq!(api.kubectl.must("-n demo get deployment cainjector -o jsonpath={.spec.replicas}"), "1");
        eventually("the fix to work", || call(&api, "hook"));
        let bundle = api.kubectl.must("get validatingwebhookconfiguration hook -o jsonpath={..caBundle}");
        assert_has(&api.host.sh(&format!("echo {bundle} | base64 -d")), former.pems().0.trim());
    });
}
