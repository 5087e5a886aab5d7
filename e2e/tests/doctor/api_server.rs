//! The doctor dials as the API server's own flags, variables and egress configuration say.

use hookway_e2e::objects::{self, service_with_pod};
use hookway_e2e::{ApiServerOptions, Egress, Hookway, eventually, full_test, holds, output, test};
use serde_json::json;

use super::{DIALS_ENDPOINTS, assert_fails, call, doctor, service_webhook, webhook};
use crate::support::{assert_has, closed_worker, cluster_with_webhook, hosts, start_webhook};

#[test]
fn a_proxy_variable_that_takes_the_call_is_named_without_its_password() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        let proxy_url = "http://bob:s3cret@10.0.0.21:3128";
        let variables = [("HTTPS_PROXY", proxy_url), ("NO_PROXY", ".svc.cluster.local,10.0.0.0/24")];
        let api = lab.api_server_with(&host, DIALS_ENDPOINTS, |command| command.envs(variables));
        doctor(&host, &api, "").assert(&["kube-apiserver proxy-env?"]);

        start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
        let node = objects::document(&json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": "node-1"},
            "spec": {"podCIDRs": ["10.244.1.0/24"]},
        }));
        api.kubectl
            .apply(&(service_with_pod("hook", "10.96.0.50", "10.244.1.7") + &service_webhook(lab, "hook") + &node));
        assert_fails(&api, "hook", "proxyconnect");
        let run = doctor(&host, &api, "--probe");
        let fix = run.assert(&["hook proxy-env"]).fix("hook");
        assert_has(fix, "NO_PROXY=.svc.cluster.local,10.0.0.0/24,.svc,10.96.0.0/16,fd00:96::/112,10.244.1.0/24");
        assert!(!format!("{run:?}").contains("s3cret"));
        doctor(&worker, &api, "").assert(&["hook proxy-env"]);

        // A given manifest overrides the running process, so a change can be tried before it is made.
        let manifest_flag = |no_proxy: &str| {
            let env = json!([{"name": "HTTPS_PROXY", "value": proxy_url}, {"name": "NO_PROXY", "value": no_proxy}]);
            let container = json!({"command": ["kube-apiserver", "--enable-aggregator-routing"], "env": env});
            let pod = json!({"spec": {"containers": [container]}});
            format!("--apiserver-manifest {}", lab.write("kube-apiserver.yaml", pod.to_string()))
        };
        doctor(&host, &api, &manifest_flag(".svc.cluster.local")).assert(&["hook proxy-env"]);
        let (_, suggested_no_proxy) = fix.lines().nth(1).unwrap().rsplit_once('=').unwrap();
        let fixed = manifest_flag(suggested_no_proxy);
        doctor(&host, &api, &fixed).assert(&[]);

        let by_url = json!({"url": "https://hook.corp.test/", "caBundle": lab.pki.bundle()});
        api.kubectl.apply(
            &(service_with_pod("stray", "10.96.0.51", "10.245.1.7")
                + &objects::api_service(&lab.pki, "stray")
                + &webhook("url", &by_url)),
        );
        let run = doctor(&host, &api, &fixed);
        run.assert(&["url proxy-env", "v1.metrics.lab.test aggregation-flags", "v1.metrics.lab.test proxy-env"]);
        assert_has(run.fix("url"), ",hook.corp.test\n");
        assert!(run.fix("v1.metrics.lab.test").ends_with(",10.245.1.7"));
    });
}

#[test]
fn a_plugin_that_is_off_is_named() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let flag = "--disable-admission-plugins=ServiceAccount,ValidatingAdmissionWebhook";
        let api = lab.api_server_with(&host, ApiServerOptions::default(), |command| command.arg(flag));
        let mutating = objects::admission_webhook("Mutating", "secrets", &objects::by_service(&lab.pki, "gone", "/"));
        api.kubectl.apply(&(service_webhook(lab, "gone") + &mutating));
        eventually("the other plugin to fail", || {
            holds(api.kubectl.run("-n demo create secret generic a --dry-run=server"), Result::is_err)
        })
        .unwrap_err();
        call(&api, "gone").unwrap();
        doctor(&host, &api, "").assert(&["gone admission-plugin-off", "secrets service-missing"]);
    });
}

#[test]
fn the_egress_socket_is_followed_to_the_agent_that_is_missing() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let workers = [1, 2].map(|number| closed_worker(lab, number));
        let api = lab.api_server(&host, ApiServerOptions { egress: Egress::Socket, ..Default::default() });
        start_webhook(lab, &workers[0], "hook", "10.244.1.7:9443");
        let policy = |name: &str, selector| {
            objects::document(&json!({
                "apiVersion": "networking.k8s.io/v1",
                "kind": "NetworkPolicy",
                "metadata": {"name": name, "namespace": "demo"},
                "spec": {"podSelector": selector, "policyTypes": ["Ingress"]},
            }))
        };
        let policies = policy("deny-all", json!({})) + &policy("database", json!({"matchLabels": {"app": "database"}}));
        api.kubectl.run_on("create", &workers.iter().map(objects::node).collect::<String>()).unwrap();
        api.kubectl
            .apply(&(service_with_pod("hook", "10.96.0.50", "10.244.1.7") + &service_webhook(lab, "hook") + &policies));
        assert_fails(&api, "hook", "egress.sock");
        doctor(&host, &api, "").assert(&["hook gateway-missing"]);

        let gateway = lab.hookway(&host, "--role proxy").ready();
        let _other_agent = lab.agent(&workers[1], &api, "").ready();
        gateway.wait_for_agents(&["node-2"]);
        let run = doctor(&host, &api, "");
        let message = run.assert(&["hook agent-missing", "node-1 agent-missing?"]).message("hook");
        assert_has(message, "by another agent");
        assert_has(message, "these NetworkPolicies limit who may connect to its pods: deny-all.");
        assert_has(run.fix("hook"), "On node-1");

        let _own_agent = lab.agent(&workers[0], &api, "").ready();
        eventually("the call to work", || call(&api, "hook"));
        doctor(&host, &api, "--probe").assert(&[]);
    });
}

#[test]
fn the_egress_listener_is_dialled_with_the_api_servers_certificate() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        let issue =
            format!("certs issue kube-apiserver --ca-dir {} --out {}", lab.path("ca"), lab.path("egress-client"));
        output(&mut Hookway::command(&host, &issue)).unwrap();
        let api = lab.api_server(&host, ApiServerOptions { egress: Egress::Listener, ..Default::default() });
        start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
        api.kubectl.apply(&(service_with_pod("hook", "10.96.0.50", "10.244.1.7") + &service_webhook(lab, "hook")));
        assert_has(
            doctor(&host, &api, "").assert(&["hook connect-refused"]).message("hook"),
            "the egress proxy at 127.0.0.1:8131",
        );

        let _gateway = lab
            .hookway(&host, &format!("--role proxy --egress-listen 127.0.0.1:8131 --ca-dir {}", lab.path("ca")))
            .ready();
        eventually("the call to work", || call(&api, "hook"));
        doctor(&host, &api, "--probe").assert(&[]);

        // This API server is too old for `tlsServerName`, so the doctor gets it in a manifest.
        let egress = std::fs::read_to_string(lab.path("egress.yaml")).unwrap();
        let mut egress = hookway_base::yaml::parse(&egress).unwrap().remove(0);
        egress["egressSelections"][0]["connection"]["transport"]["tcp"]["tlsConfig"]["tlsServerName"] = "x.test".into();
        let flag = format!("--egress-selector-config-file={}", lab.write("named.yaml", egress.to_string()));
        let pod = json!({"spec": {"containers": [{"command": ["kube-apiserver", flag]}]}});
        let run = doctor(&host, &api, &format!("--apiserver-manifest {}", lab.write("pod.yaml", pod.to_string())));
        assert_has(run.message("hook"), "x.test");
    });
}

#[test]
fn a_captured_call_is_explained_by_the_gateway_that_reset_it() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let worker = closed_worker(lab, 1);
        let api = lab.api_server(&host, ApiServerOptions::default());
        api.kubectl.apply(
            &(service_with_pod("hook", "10.96.0.50", "10.244.1.7")
                + &service_webhook(lab, "hook")
                + &objects::node(&worker)),
        );
        let _gateway = lab.hookway(&host, "--role proxy --capture webhooks --route direct").ready();
        let run = doctor(&host, &api, "");
        assert_has(
            run.assert(&["hook connect-timeout"]).message("hook"),
            "the Hookway on this host says: demo/hook:443 is unreachable",
        );
        assert_has(run.fix("hook"), "run an agent on node-1");
    });
}

#[test]
fn a_resolver_that_never_asks_hookway_is_named_with_its_mdns_rule() {
    test(|lab| {
        let (api, worker) = cluster_with_webhook(lab, ApiServerOptions::default());
        let name = "named.demo.svc.cluster.local";
        hookway_e2e::Webhook::start("named", worker.listen("10.244.1.8:9443"), &lab.pki.issue("named", None, &[name]));
        let by_name =
            webhook("named", &json!({"url": format!("https://{name}/validate"), "caBundle": lab.pki.bundle()}));
        api.kubectl.apply(&(service_with_pod("named", "10.96.0.51", "10.244.1.8") + &by_name));
        let _hookway = lab.hookway(&api.host, "--role dns,proxy --capture webhooks").ready();
        let set_nsswitch = |hosts: &str| api.host.sh(&format!("echo 'hosts: {hosts}' > /etc/nsswitch.conf"));
        set_nsswitch("files mdns4_minimal [NOTFOUND=return] dns");
        assert_fails(&api, "named", "lookup");

        let run = doctor(&api.host, &api, "");
        assert_has(run.assert(&["named host-dns"]).message("named"), "sends .local names to mDNS and stops there");
        assert_has(run.message("named"), "the first nameserver in /etc/resolv.conf is not 127.0.0.153");
        assert_has(run.fix("named"), "the routing domains ~svc and ~cluster.local");

        set_nsswitch("files dns");
        api.host.use_nameserver("127.0.0.153");
        eventually("the call to work", || call(&api, "named"));
        doctor(&api.host, &api, "").assert(&[]);
    });
}

#[test]
#[ignore = "needs root, for a second user"]
fn dials_are_made_as_the_api_servers_user() {
    full_test(|lab| {
        let (api, _worker) = cluster_with_webhook(lab, DIALS_ENDPOINTS);
        api.kubectl.apply(&service_webhook(lab, "hook"));
        let rule = "meta skuid 1234 reject with tcp reset";
        let chain = format!("chain out {{ type filter hook output priority 0; {rule}; }}");
        api.host.sh(&format!("nft 'table inet users {{ {chain}; }}'"));
        let as_user = |uid: u32| {
            let unit = format!("[Service]\nUser={uid}\nExecStart=/bin/kube-apiserver --enable-aggregator-routing\n");
            doctor(&api.host, &api, &format!("--apiserver-manifest {}", lab.write("kube-apiserver.service", unit)))
        };
        as_user(1234).assert(&["hook connect-refused"]);
        as_user(1235).assert(&[]);
    });
}
