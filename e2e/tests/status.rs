//! `hookway status`, the webhook checks behind it, and the access log.

use std::io::{Read, Write};
use std::net::Shutdown;

use hookway_e2e::Inbound::{Capture, EgressSocket};
use hookway_e2e::{ApiServerOptions, Hookway, Host, Lab, eventually, holds, objects, output, test};
use serde_json::{Value, json};

use crate::support::{
    SERVICE, Tunnel, ask, assert_has, closed_worker, hosts, mutating, proxy, refusal_events, serve, serve_name,
    start_webhook,
};

#[test]
fn it_shows_gateways_agents_paths_and_hosts_whose_definitions_differ() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let workers = [1, 2].map(|number| closed_worker(lab, number));
        start_webhook(lab, &workers[0], "hook", "10.244.1.7:9443");
        api.kubectl.run_on("create", &workers.each_ref().map(objects::node).concat()).unwrap();
        let hook = objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7") + &mutating(lab, "hook");
        api.kubectl.apply(&(hook + &objects::service("empty", &["10.96.0.51"]) + &calling(lab, "empty", "secrets")));

        lab.write("cp-0/logger.yaml", "{name: logger, env: [{name: LEVEL, value: info}]}");
        lab.write("cp-1/logger.yaml", "{name: logger, env: [{name: LEVEL, value: debug}]}");
        let kubeconfig = lab.kubeconfig(&api.host, "hookway", None);
        let [first, second] = [api.host.clone(), lab.control_plane_host(1)].map(|host| {
            let flags =
                format!("--capture webhooks --webhook-check-interval 1s --sidecar-dir {}", lab.path(&host.name));
            Hookway::start(&host, &format!("--kubeconfig {kubeconfig} {flags}")).ready()
        });
        let agent = lab.agent(&workers[0], &api, "").ready();

        wait_for_status(
            &first.host,
            &[
                "on cp-0: dns, proxy, injector\nready     yes, but A WEBHOOK IS DOWN\ndata      current;",
                "CA expires in",
                "cp-0 at 10.0.0.10:15443: seen",
                "cp-1 at 10.0.0.11:15443: seen",
                "node-1 from 10.0.0.21:",
                "none on node-2",
                "demo/hook:443: up; by the agent on node-1; certificate expires in",
                "demo/empty:443: DOWN",
                "ago: demo/empty:443 has no endpoints",
                "cp-1 has DIFFERENT definitions",
            ],
        );
        wait_for_status(
            &agent.host,
            &[
                "agent (enrolled as node-1)",
                "agent expires in",
                "10.0.0.10:15443: connected",
                "10.0.0.11:15443: connected",
            ],
        );
        let json: Value = serde_json::from_str(&eventually("the JSON", || status(&first.host, "-o json"))).unwrap();
        assert_eq!(json["proxy"]["webhooks"][0]["lastError"]["code"], "no-endpoints");

        assert_eq!(first.metric("hookway_proxy_connections_total", &[]), 0.0, "a check is no connection");
        assert_eq!(agent.metric("hookway_agent_connections_total", &[]), 0.0);
        assert_eq!([&json["proxy"]["refusals"], &json["proxy"]["reachedDirectly"]], [&json!([]); 2]);
        assert_eq!(json!(refusal_events(&api.kubectl)), json!([]));

        assert_eq!(first.metric("hookway_injector_differing_hosts", &[]), 1.0);
        lab.write("cp-1/logger.yaml", "name: logger\nenv:\n- {value: info, name: LEVEL}");
        wait_for_status(&first.host, &["cp-1 has the same definitions"]);
        // As a release without fingerprints would leave it.
        drop(second);
        eventually("no fingerprint", || {
            // Each time, since a renewal that was on its way would put it back.
            api.kubectl.run("-n hookway-system annotate lease injector-cp-1 hookway.dev/definitions-")?;
            holds(status(&first.host, "")?, |shown| shown.contains("cp-1 has definitions that cannot be compared"))
        });
        assert_eq!(first.metric("hookway_injector_differing_hosts", &[]), 0.0);
    });
}

#[test]
fn checks_follow_a_webhook_through_faults_and_its_series_end_with_it() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
        serve(&worker, "10.244.1.8:9443", |mut stream| {
            stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")?;
            stream.read_to_end(&mut Vec::new()).map(drop)
        });
        let world = |pod: &str| objects::service_with_pod("hook", "10.96.0.50", pod) + &mutating(lab, "hook");
        let hostile = calling(lab, "a\n\x1b[2J\\\"", "secrets");
        let gateway = proxy(lab, &host, &(world("10.244.1.9") + &hostile), "--webhook-check-interval 1s");
        wait_for_status(&host, &["demo/hook:443: DOWN", "connection refused", r"demo/a\n\u{1b}[2J"]);
        crate::monitoring::assert_promtool_accepts(lab, &gateway);

        lab.write("world.yaml", world("10.244.1.8"));
        wait_for_status(&host, &["demo/hook:443: DOWN; direct", "showed no certificate at 10.244.1.8:9443"]);
        lab.write("world.yaml", world("10.244.1.7"));
        wait_for_status(&host, &["demo/hook:443: up; direct; certificate expires in", "last error"]);
        assert_eq!(gateway.metric("hookway_webhook_up", &["webhook=\"demo/hook:443\""]), 1.0);
        assert_eq!(gateway.status()["proxy"]["reachedDirectly"], json!([]));

        lab.write("world.yaml", "");
        eventually("its series to end", || {
            holds(gateway.get("/metrics").unwrap().body, |text| !text.contains("demo/"))
        });
    });
}

#[test]
fn a_webhook_url_is_checked_as_a_service_only_in_the_cluster_domain() {
    test(|lab| {
        let (host, _worker) = hosts(lab);
        let by_url = |resource, url| objects::admission_webhook("Validating", resource, &json!({"url": url}));
        let manifests = by_url("secrets", "https://policy.prod.svc.corp.example/")
            + &by_url("pods", "https://hook.demo.svc.lab.example/");
        let gateway = proxy(lab, &host, &manifests, "--cluster-domain lab.example --webhook-check-interval 1s");
        wait_for_status(&host, &["demo/hook:443: DOWN"]);
        assert_eq!(gateway.status()["proxy"]["webhooks"].as_array().unwrap().len(), 1);
        let metrics = gateway.get("/metrics").unwrap().body;
        assert!(!metrics.contains("prod/policy"), "{metrics}");
    });
}

#[test]
fn with_checks_off_nothing_is_dialled_and_real_calls_give_the_path_and_the_error() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        let backend = worker.listen("10.244.1.7:9443");
        let world = objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7") + &mutating(lab, "hook");
        let gateway = proxy(lab, &host, &world, "--webhook-check-interval off");
        wait_for_status(&host, &["demo/hook:443: not checked"]);
        // By the time that a later one is listed, a check of the first would have begun.
        lab.write("world.yaml", world + &calling(lab, "later", "secrets"));
        wait_for_status(&host, &["demo/later:443: not checked"]);

        gateway.dial(EgressSocket, SERVICE).unwrap().write_all(b"?").unwrap();
        let mut first_byte = [0];
        backend.accept().unwrap().0.read_exact(&mut first_byte).unwrap();
        assert_eq!(&first_byte, b"?", "the backend's first connection is the real one");
        drop(backend);
        gateway.dial(EgressSocket, "10.244.1.7:9443").unwrap_err();
        wait_for_status(&host, &["demo/hook:443: not checked; direct", "connection refused"]);
        assert!(!gateway.log().contains("duration_ms"), "the access log is off by default");
    });
}

#[test]
fn without_a_hookway_to_ask_it_says_what_to_do() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        serve(&host, "127.0.0.1:7000", |mut stream| {
            let _ = stream.read(&mut [0; 1024])?;
            stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")
        });
        for (flags, expected) in [
            ("", "no status from 127.0.0.1:15020: connection refused; start Hookway on this host, or give"),
            ("--admin-listen 0.0.0.0:7000", "what listens on 127.0.0.1:7000 is not Hookway"),
            ("--admin-listen off", "give its address with --admin-listen"),
        ] {
            assert_has(&status(&host, flags).unwrap_err(), expected);
        }
    });
}

#[test]
fn the_access_log_has_one_line_for_each_connection_however_it_ends() {
    test(|lab| {
        let flags = "--access-log --log-format json --drain-timeout 0s";
        let Tunnel { mut gateway, agent, worker } = Tunnel::start(lab, flags, "--log-level error --access-log");
        serve_name(&worker, "10.244.1.7:9443", "pod");
        let mut finished = gateway.dial(EgressSocket, SERVICE).unwrap();
        assert_eq!([ask(&finished).unwrap(), ask(&finished).unwrap()], ["pod", "pod"]);
        finished.shutdown(Shutdown::Write).unwrap();
        finished.read_to_end(&mut Vec::new()).unwrap();
        gateway.wait_for_log("\"closed\"");
        agent.wait_for_log(r#"backend="10.244.1.7:9443" result="closed" sent=2 received=8"#);
        gateway.dial(EgressSocket, "10.96.0.50:80").unwrap_err();
        let open = gateway.dial(Capture, SERVICE).unwrap();
        ask(&open).unwrap();

        for (hookway, role) in [(&gateway, "proxy"), (&agent, "agent")] {
            let bytes = |direction| hookway.metric(&format!("hookway_{role}_bytes_total"), &[direction]);
            let seen =
                || [bytes("sent"), bytes("received"), hookway.metric(&format!("hookway_{role}_open_connections"), &[])];
            eventually("the bytes of both", || holds(seen(), |seen| *seen == [3.0, 12.0, 1.0]));
        }
        gateway.stop();
        let fields = ["entrance", "destination", "subject", "path", "node", "result", "sent", "received"];
        let log = gateway.log();
        let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let lines = lines.filter(|line| line["duration_ms"].is_u64()).map(|line| json!(fields.map(|key| &line[key])));
        assert_eq!(
            lines.into_iter().collect::<Vec<_>>(),
            [
                json!(["egress-socket", SERVICE, "demo/hook:443", "agent", "node-1", "closed", 2, 8]),
                json!(["egress-socket", "10.96.0.50:80", "demo/hook:80", null, null, "port-missing", 0, 0]),
                json!(["capture", SERVICE, "demo/hook:443", "agent", "node-1", "cut", 1, 4]),
            ]
        );
    });
}

/// A webhook on `resource` that calls the Service `service`.
pub(crate) fn calling(lab: &Lab, service: &str, resource: &str) -> String {
    objects::admission_webhook("Validating", resource, &objects::by_service(&lab.pki, service, "/validate"))
}

pub(crate) fn status(host: &Host, flags: &str) -> Result<String, String> {
    output(&mut Hookway::command(host, &format!("status {flags}")))
}

#[track_caller]
pub(crate) fn wait_for_status(host: &Host, parts: &[&str]) {
    eventually("the status", || holds(status(host, "")?, |shown| parts.iter().all(|part| shown.contains(part))));
}
