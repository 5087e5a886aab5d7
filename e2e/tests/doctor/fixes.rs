//! The causes behind failed calls, and whether their fixes work when they are pasted.

use hookway_e2e::objects::{self, by_service, service_with_pod};
use hookway_e2e::{ApiServerOptions, Hookway, Pki, eventually, holds, test};
use serde_json::json;

use super::cluster::workload;
use super::{DIALS_ENDPOINTS, assert_fails, call, doctor, run_doctor, service_webhook, webhook, webhook_with};
use crate::support::{assert_has, closed_worker, cluster_with_webhook, start_webhook};

#[test]
fn a_missing_agent_and_a_stopped_gateway_are_named_on_the_host_and_on_a_worker() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let worker = closed_worker(lab, 1);
        let api = lab.api_server(&host, ApiServerOptions::default());
        api.kubectl.apply(&objects::node(&worker));
        assert_eq!(run_doctor(&worker, "").exit_code, 2);
        api.kubectl.apply(&(service_with_pod("hook", "10.96.0.50", "10.244.1.7") + &service_webhook(lab, "hook")));
        start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
        let mut gateway = lab.hookway(&host, "--role proxy --capture webhooks").ready();
        let list_of_agents = "-n hookway-system get lease agents-of-cp-0";
        eventually("the gateway's list of agents", || api.kubectl.run(list_of_agents));
        for vantage in [&host, &worker] {
            let run = doctor(vantage, &api, "");
            assert_has(run.message("hook"), "no agent is connected");
            assert_has(run.fix("hook"), "# On node-1:\nsudo hookway install agent\n");
        }

        let agent = lab.agent(&worker, &api, "--admin-listen 127.0.0.1:15021").ready();
        let healthy = run_doctor(&worker, "");
        assert_has(&healthy.assert(&["kubeconfig rbac-missing?"]).remarks, "The agent on node-1 has a tunnel to");

        gateway.stop();
        agent.wait_until_unready("connection refused");
        let run = run_doctor(&worker, "");
        run.assert(&["kubeconfig rbac-missing?", "node-1 agent-disconnected"]);
        assert_has(run.fix("node-1"), "sudo systemctl start hookway");
        let run = doctor(&host, &api, "");
        assert_has(run.assert(&["cp-0 gateway-missing?", "hook gateway-missing"]).message("hook"), "has stopped");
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

#[test]
fn a_fix_that_a_broken_webhook_would_refuse_works_in_the_context_that_was_examined() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), DIALS_ENDPOINTS);
        api.kubectl.apply(&objects::api_service(&lab.pki, "removed"));
        let rule = json!({"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["*"], "resources": ["apiservices"]});
        let nowhere = json!({"url": "https://127.0.0.1:1/"});
        api.kubectl.apply(&webhook_with("guard", &nowhere, &json!({"rules": [rule], "namespaceSelector": {}})));
        let is_refused = |name: &str| {
            let result = api.kubectl.run(&format!("delete apiservice {name} --dry-run=server"));
            holds(result, |result| result.as_ref().is_err_and(|error| error.contains("failed calling webhook")))
        };
        eventually("the deletion to be refused", || is_refused("v1.metrics.lab.test")).unwrap_err();

        let kubeconfig = std::fs::read_to_string(&api.kubectl.kubeconfig).unwrap();
        let path = lab.write("other", kubeconfig.replace(r#""current-context":"lab""#, r#""current-context":"""#));
        let run = run_doctor(&api.host, &format!("--kubeconfig {path} --context lab"));
        let binary = Hookway::binary();
        let fix = run.fix("v1.metrics.lab.test");
        api.host.sh(&format!("export KUBECONFIG=/dev/null; hookway() {{ {} \"$@\"; }}\n{fix}", binary.display()));
        assert_has(&api.kubectl.run("get apiservice v1.metrics.lab.test").unwrap_err(), "NotFound");
        eventually("the policy to be enforced again", || is_refused("v1.apps")).unwrap_err();
    });
}
