//! Faults in a webhook's objects, in the network on the way to it, and in its replies.

use std::time::Instant;

use hookway_e2e::objects::{self, by_service, endpoint_with, service, service_with_pod, slice};
use hookway_e2e::{ApiServerOptions, Pki, Webhook, eventually, holds, test};
use serde_json::json;

use super::{
    DIALS_ENDPOINTS, assert_fails, call, doctor, parse_document, paste, service_webhook, webhook, webhook_with,
};
use crate::support::{assert_has, cluster_with_webhook, hosts, serve, start_webhook, wait_for_failure};

#[test]
fn a_healthy_cluster_gets_no_finding_and_is_not_changed() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        host.use_nameserver("127.0.0.153");
        let api =
            lab.api_server_with(&host, ApiServerOptions::default(), |command| command.args(lab.front_proxy_flags()));
        start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
        let by_name = json!({"url": "https://hook.demo.svc/mutate", "caBundle": lab.pki.bundle()});
        api.kubectl.apply(
            &[
                service_with_pod("hook", "10.96.0.50", "10.244.1.7"),
                service_webhook(lab, "hook"),
                objects::admission_webhook("Mutating", "secrets", &by_name),
                objects::converted_crd(&by_service(&lab.pki, "hook", "/convert")),
                objects::api_service(&lab.pki, "hook"),
            ]
            .concat(),
        );
        // With these, a dry run of a pod can reach both of the injector's webhooks.
        api.kubectl.must("create serviceaccount default");
        api.kubectl.must("label namespace demo hookway.dev/injection=enabled");
        let _hookway = lab.hookway(&host, "--capture webhooks").ready();
        eventually("the aggregated API", || api.kubectl.run("get --raw /apis/metrics.lab.test/v1/readings/now"));
        eventually("Hookway's last write", || api.kubectl.run("-n hookway-system get configmap hookway-roots"));

        let kinds = "configmaps,secrets,pods,events,services,validatingwebhookconfigurations";
        let versions =
            || api.kubectl.must(&format!("get {kinds} -A -o jsonpath={{.items[*].metadata.resourceVersion}}"));
        let before = versions();
        let run = doctor(&host, &api, "");
        assert_eq!(run.assert(&[]).remarks.lines().count(), 1, "{}", run.remarks);
        assert_has(
            &doctor(&worker, &api, "").assert(&[]).remarks,
            "node-1 is not a control-plane host, so testing through the API server",
        );
        assert_eq!(versions().trim(), before.trim());
    });
}

#[test]
fn faults_in_the_objects_are_told_apart() {
    test(|lab| {
        let (api, worker) = cluster_with_webhook(lab, DIALS_ENDPOINTS);
        let mut other_port = by_service(&lab.pki, "hook", "/validate");
        other_port["service"]["port"] = 8443.into();
        let mut manifests = [
            webhook("port", &other_port),
            service("empty", &["10.96.0.51"]),
            service("unready", &["10.96.0.52"]),
            slice("unready", &[endpoint_with("10.244.1.8", json!({"ready": false}))]),
            objects::external_name("alias", "example.test"),
            slice("empty", &[]),
        ]
        .concat();
        manifests.extend(["hook", "gone", "empty", "unready", "alias"].map(|name| service_webhook(lab, name)));
        api.kubectl.apply(&manifests);
        for (name, symptom) in [
            ("gone", "not found"),
            ("port", "no service port"),
            ("empty", "no endpoints"),
            ("unready", "no endpoints"),
            ("alias", "unsupported service type"),
        ] {
            assert_fails(&api, name, symptom);
        }

        let expected = [
            "alias service-type",
            "empty no-endpoints",
            "gone service-missing",
            "port port-missing",
            "unready none-ready",
        ];
        doctor(&worker, &api, "").assert(&expected);
        let run = doctor(&api.host, &api, "");
        run.assert(&expected);
        for name in ["gone", "port"] {
            paste(&api, lab, run.fix(name));
            eventually("the fix to work", || call(&api, name));
        }
        assert_eq!(api.kubectl.must("get validatingwebhookconfiguration gone -o jsonpath={.webhooks}"), "");
    });
}

#[test]
fn fixes_for_several_webhooks_and_several_ports_work_as_pasted() {
    test(|lab| {
        let (api, worker) = cluster_with_webhook(lab, DIALS_ENDPOINTS);
        let mut configuration = parse_document(&service_webhook(lab, "hook"));
        let calling = |name: &str, service: &str, port: u16| {
            let mut entry = configuration["webhooks"][0].clone();
            entry["name"] = format!("{name}.lab.test").into();
            entry["clientConfig"]["service"]["name"] = service.into();
            entry["clientConfig"]["service"]["port"] = port.into();
            entry
        };
        let entries = vec![
            calling("a", "gone", 443),
            calling("b", "gone", 443),
            calling("c", "hook", 443),
            calling("d", "hook", 9443),
            calling("e", "hook", 443),
        ];
        configuration["webhooks"] = entries.into();
        api.kubectl.apply(&objects::document(&configuration));
        let first_port = json!([{"op": "add", "path": "/spec/ports/0", "value": {"name": "other", "port": 80}}]);
        api.kubectl.must(&format!("-n demo patch service hook --type json -p {first_port}"));
        assert_fails(&api, "hook", "failed calling webhook");

        let run = doctor(&worker, &api, "");
        run.assert(&["hook port-missing", "hook service-missing", "hook service-missing"]);
        for finding in &run.findings {
            paste(&api, lab, finding["fix"].as_str().unwrap());
        }
        eventually("the fixes to work", || call(&api, "hook"));
        let left = api.kubectl.must("get validatingwebhookconfiguration hook -o jsonpath={.webhooks[*].name}");
        assert_eq!(left, "c.lab.test d.lab.test e.lab.test");
    });
}

#[test]
fn a_webhook_on_namespaces_is_tested_through_the_api_server_too() {
    test(|lab| {
        let (api, worker) = cluster_with_webhook(lab, DIALS_ENDPOINTS);
        let rule =
            json!({"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["*"], "resources": ["namespaces"]});
        let stale = by_service(&Pki::new("former"), "hook", "/validate");
        api.kubectl.apply(&webhook_with("labels", &stale, &json!({"rules": [rule], "namespaceSelector": {}})));
        wait_for_failure(&api, "create namespace probe --dry-run=server", "unknown authority");
        doctor(&worker, &api, "").assert(&["labels tls-unknown-ca"]);
    });
}

#[test]
fn each_webhook_is_called_for_a_write_that_it_takes_and_nothing_is_stored() {
    test(|lab| {
        let (api, worker) = cluster_with_webhook(lab, DIALS_ENDPOINTS);
        let crd = objects::converted_crd(&by_service(&lab.pki, "hook", "/convert"));
        api.kubectl.apply(&crd.replace(r#""type":"object""#, r#""type":"object","required":["size"]"#));
        let widget = json!({"apiVersion": "lab.test/v1", "kind": "Widget", "metadata": {"name": "a"}, "size": 1});
        eventually("the CRD", || api.kubectl.run_on("create", &objects::document(&widget)));
        api.kubectl.must("-n demo create deployment app --image app");
        api.kubectl.must("create serviceaccount default");

        let resources = "configmaps pods services secrets serviceaccounts deployments daemonsets statefulsets \
                         replicasets ingresses networkpolicies jobs cronjobs endpoints persistentvolumeclaims leases \
                         roles clusterroles nodes namespaces poddisruptionbudgets horizontalpodautoscalers \
                         resourcequotas widgets";
        let creations = resources.split(' ').map(|resource| ("CREATE", resource));
        let updates = ["deployments", "deployments/status", "deployments/scale"].map(|resource| ("UPDATE", resource));
        let mut manifests = String::new();
        for (operation, resource) in creations.chain(updates).chain([("DELETE", "deployments")]) {
            let name = format!("{operation}-{resource}").to_lowercase().replace('/', "-");
            let rule =
                json!({"operations": [operation], "apiGroups": ["*"], "apiVersions": ["*"], "resources": [resource]});
            // Under this policy, only the API server's own count shows that the webhook was called.
            let fields = json!({
                "name": format!("{name}.lab.test"),
                "rules": [rule],
                "namespaceSelector": {},
                "failurePolicy": "Ignore",
                "timeoutSeconds": 10,
            });
            manifests += &webhook_with(&name, &by_service(&lab.pki, "hook", "/validate"), &fields);
        }
        api.kubectl.run_on("create", &manifests).unwrap();

        let versions = || {
            api.kubectl.must("get deployments,widgets,namespaces -A -o jsonpath={.items[*].metadata.resourceVersion}")
        };
        let before = versions();
        let untested = || {
            let run = doctor(&worker, &api, "");
            let lines = run.assert(&[]).remarks.lines().filter(|line| line.starts_with("Not fully tested"));
            lines.map(String::from).collect::<Vec<_>>()
        };
        let lines = eventually("only one to be untested", || holds(untested(), |lines| lines.len() == 1));
        assert_has(&lines[0], "delete-deployments");
        assert_eq!(versions(), before);
    });
}

#[test]
fn faults_in_the_network_are_told_apart() {
    test(|lab| {
        let (api, worker) = cluster_with_webhook(lab, DIALS_ENDPOINTS);
        let pods = [
            ("refused", "10.244.1.20"),
            ("firewall", "10.244.1.21"),
            ("mtu-in", "10.244.1.22"),
            ("mtu-out", "10.244.1.23"),
            ("plain", "10.244.1.24"),
            ("overlay", "192.168.5.4"),
        ];
        start_webhook(lab, &worker, "firewall", "10.244.1.21:9443");
        start_webhook(lab, &worker, "mtu-in", "10.244.1.22:9443");
        // So many SANs make the certificate larger than a packet.
        let mut sans: Vec<_> = (0..100).map(|number| format!("name-{number}.example.test")).collect();
        sans.push("mtu-out.demo.svc".into());
        let large = lab.pki.issue("mtu-out", None, &sans.iter().map(String::as_str).collect::<Vec<_>>());
        Webhook::start("mtu-out", worker.listen("10.244.1.23:9443"), &large);
        serve(&worker, "10.244.1.24:9443", |mut stream| {
            std::io::Write::write_all(&mut stream, b"HTTP/1.1 400 Bad Request\r\n\r\n")?;
            std::io::copy(&mut stream, &mut std::io::sink()).map(drop)
        });
        worker.drop_incoming("ip daddr 10.244.1.21 tcp dport != { 443, 10250 }");
        worker.drop_incoming("ip daddr 10.244.1.22 meta length > 1400");
        api.host.drop_incoming("ip saddr 10.244.1.23 meta length > 1400");
        let mut manifests = String::new();
        for (number, (name, ip)) in (20..).zip(pods) {
            manifests += &service_with_pod(name, &format!("10.96.0.{number}"), ip);
            manifests += &service_webhook(lab, name);
        }
        api.kubectl.apply(&(manifests + &objects::node(&worker) + &service_webhook(lab, "hook")));
        assert_fails(&api, "refused", "connection refused");
        // Most of the others fail only by a timeout, so they are waited for in parallel.
        std::thread::scope(|scope| {
            for (name, _) in &pods[1..] {
                scope.spawn(|| assert_fails(&api, name, "failed calling webhook"));
            }
        });

        let run = doctor(&api.host, &api, "");
        run.assert(&[
            "firewall connect-timeout",
            "mtu-in mtu-black-hole",
            "mtu-out mtu-black-hole",
            "overlay connect-timeout",
            "overlay outside-node-network",
            "plain tls-handshake",
            "refused connect-refused",
        ]);
        assert_has(run.message("firewall"), "connecting to 10.244.1.21:9443 on node-1: no answer");
        assert_has(run.fix("firewall"), "port 9443");
        assert_has(run.message("mtu-in"), "large payloads stall; suspect MTU");

        let remote = doctor(&worker, &api, "").summary();
        for expected in ["firewall connect-timeout", "overlay outside-node-network?", "refused connect-refused"] {
            assert!(remote.iter().any(|line| line == expected), "{remote:?}");
        }
        assert!(!remote.iter().any(|line| line.starts_with("hook ")), "{remote:?}");
    });
}

#[test]
fn on_a_hard_way_host_each_kind_of_caller_is_listed_with_its_consequence() {
    test(|lab| {
        let (api, _worker) = cluster_with_webhook(lab, ApiServerOptions::default());
        let headless = service_with_pod("headless", "None", "10.244.1.7") + &service_webhook(lab, "headless");
        let callers =
            objects::converted_crd(&by_service(&lab.pki, "hook", "/convert")) + &objects::api_service(&lab.pki, "hook");
        api.kubectl.apply(&(headless + &service_webhook(lab, "hook") + &callers));
        assert_fails(&api, "hook", "failed calling webhook");
        assert_fails(&api, "headless", "cannot route to service with ClusterIP");

        let expected = |code: &str| {
            [
                "headless service-type".into(),
                format!("hook {code}"),
                "v1.metrics.lab.test aggregation-flags".into(),
                format!("v1.metrics.lab.test {code}"),
                format!("widgets.lab.test {code}"),
            ]
        };
        let run = doctor(&api.host, &api, "");
        run.assert(&expected("connect-timeout").each_ref().map(String::as_str));
        assert_has(
            run.message("hook"),
            "10.96.0.50:443: no answer in 4 s (behind it, 10.244.1.7:9443 on node-1: it answers)",
        );
        assert_has(run.message("widgets.lab.test"), "garbage collection stops");
        assert_has(run.message("v1.metrics.lab.test"), "namespaces stay Terminating");

        api.host.remove_default_routes();
        assert_fails(&api, "hook", "network is unreachable");
        doctor(&api.host, &api, "").assert(&expected("no-route").each_ref().map(String::as_str));
    });
}

#[test]
fn fifty_broken_webhooks_are_diagnosed_concurrently() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let broken_webhook = |number| {
            let name = format!("hook-{number}");
            service_with_pod(&name, &format!("10.96.0.{number}"), &format!("10.244.1.{number}"))
                + &service_webhook(lab, &name)
        };
        api.kubectl.run_on("create", &(10..60).map(broken_webhook).collect::<String>()).unwrap();
        let started = Instant::now();
        let run = doctor(&api.host, &api, "--probe");
        let elapsed = started.elapsed();
        let expected: Vec<_> = (10..60).map(|number| format!("hook-{number} connect-timeout")).collect();
        assert_eq!(run.summary(), expected);
        assert!(elapsed.as_secs() < 10, "the doctor promises an answer in 10 s, and took {elapsed:?}");
    });
}

#[test]
fn replies_that_the_api_server_rejects_are_errors_even_if_it_ignores_them() {
    test(|lab| {
        let (api, worker) = cluster_with_webhook(lab, DIALS_ENDPOINTS);
        let at = |path| by_service(&lab.pki, "hook", path);
        let ignored = webhook_with("ignored", &at("/v1beta1"), &json!({"failurePolicy": "Ignore"}));
        api.kubectl.apply(
            &[
                webhook("old", &at("/v1beta1")),
                webhook("path", &at("/none")),
                webhook("patching", &at("/mutate")),
                webhook("good", &at("/validate")),
                ignored,
            ]
            .concat(),
        );
        assert_fails(&api, "old", "expected webhook response of admission.k8s.io/v1");
        assert_fails(&api, "path", "could not find the requested resource");
        assert_fails(&api, "patching", "may not return response.patch");

        let remote = doctor(&worker, &api, "");
        remote.assert(&["ignored call-failed", "old review-version", "patching bad-reply", "path bad-reply"]);
        let run = doctor(&api.host, &api, "");
        run.assert(&["ignored review-version", "old review-version", "patching bad-reply", "path bad-reply"]);
        assert_has(run.message("ignored"), "go through without it");
        paste(&api, lab, run.fix("old"));
        eventually("the fix to work", || call(&api, "old"));
    });
}

#[test]
fn an_aggregated_api_that_answers_and_serves_nothing_is_an_error() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        let api = lab.api_server_with(&host, DIALS_ENDPOINTS, |command| command.args(lab.front_proxy_flags()));
        start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
        api.kubectl.apply(
            &(service_with_pod("hook", "10.96.0.50", "10.244.1.7")
                + &objects::api_service(&lab.pki, "hook").replace("metrics.lab", "other.lab")),
        );
        eventually("its check to fail", || {
            holds(api.kubectl.must("get apiservice v1.other.lab.test"), |row| row.contains("FailedDiscoveryCheck"))
        });
        doctor(&host, &api, "").assert(&["v1.other.lab.test api-unavailable"]);
    });
}
