//! What the egress socket reaches, and what it refuses.

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use hookway_e2e::Inbound::EgressSocket;
use hookway_e2e::{ApiServerOptions, Hookway, eventually, holds, objects, test};
use serde_json::json;

use crate::support::{SERVICE, ask, assert_has, hosts, proxy, reach, serve_name};

#[test]
fn every_kind_of_target_is_reached_and_nothing_else() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        let api = lab.api_server(&host, ApiServerOptions::default());
        for (address, name) in [
            ("10.244.1.7:9443", "v4"),
            ("[fd00:244:1::7]:9443", "v6"),
            ("10.244.1.20:8080", "pod"),
            ("10.0.0.21:10260", "kubelet"),
            ("10.0.0.21:9100", "host pod"),
        ] {
            serve_name(&worker, address, name);
        }
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-1"}, "status": {
            "addresses": [{"type": "InternalIP", "address": "10.0.0.21"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": 10260}},
        }});
        let on_host = objects::pod("on-host", None)
            .replace(r#""image":"app"}]"#, r#""image":"app","ports":[{"containerPort":9100}]}],"hostNetwork":true"#);
        let manifests = [
            objects::service("hook", &["10.96.0.50", "fd00:96::50"]),
            objects::slice("hook", &[objects::endpoint("10.244.1.7")]),
            objects::slice("hook", &[objects::endpoint("fd00:244:1::7")]),
            objects::document(&node),
            objects::pod("plain", None),
            objects::pod("done", None),
            on_host,
        ];
        api.kubectl.run_on("create", &manifests.concat()).unwrap();
        for (pod, ip, phase) in [
            ("plain", "10.244.1.20", "Running"),
            ("done", "10.244.1.21", "Succeeded"),
            ("on-host", "10.0.0.21", "Running"),
        ] {
            let status = json!({"status": {"podIP": ip, "podIPs": [{"ip": ip}], "phase": phase}});
            api.kubectl.must(&format!("-n demo patch pod {pod} --subresource=status -p {status}"));
        }

        // Everything existed before the start, and a proxy variable must not divert a dial.
        let kubeconfig = lab.kubeconfig(&host, "hookway", None);
        let mut command = Hookway::command(&host, &format!("--role proxy --kubeconfig {kubeconfig}"));
        let hookway =
            Hookway::spawn(&host, command.env("HTTPS_PROXY", "http://127.0.0.1:1").env("NO_PROXY", "10.0.0.10"))
                .ready();
        for (target, expected) in [
            (SERVICE, "v4"),
            ("[fd00:96::50]:443", "v6"),
            ("hook.demo.svc:443", "v4"),
            ("hook.demo.svc.cluster.local:443", "v4"),
            ("10.244.1.7:9443", "v4"),
            ("[fd00:244:1::7]:9443", "v6"),
            ("10.244.1.20:8080", "pod"),
            ("10.0.0.21:9100", "host pod"),
            ("node-1:10260", "kubelet"),
            ("10.0.0.21:10260", "kubelet"),
        ] {
            assert_eq!(reach(&hookway, EgressSocket, target).as_deref(), Ok(expected), "{target}");
        }

        let tripwire = worker.listen("0.0.0.0:22");
        for target in [
            "10.0.0.21:22",
            "node-1:22",
            "10.244.1.21:22",
            "10.244.1.99:22",
            "127.0.0.1:15020",
            "[::ffff:127.0.0.1]:443",
        ] {
            assert_has(&hookway.dial(EgressSocket, target).unwrap_err(), "403 hookway: ");
        }
        tripwire.set_nonblocking(true).unwrap();
        assert!(tripwire.accept().is_err(), "a refused target was dialled");
    });
}

#[test]
fn each_refusal_is_distinct_and_prompt() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        worker.drop_incoming("ip daddr 10.244.1.8");
        let manifests = [
            objects::service("empty", &["10.96.0.51"]),
            objects::service("unready", &["10.96.0.52"]),
            objects::slice("unready", &[objects::endpoint_with("10.244.1.7", json!({"ready": false}))]),
            objects::service_with_pod("silent", "10.96.0.53", "10.244.1.8"),
            objects::service_with_pod("local", "10.96.0.54", "127.0.0.1").replace("9443", "15020"),
        ];
        let hookway = proxy(lab, &host, &manifests.concat(), "");
        for (target, expected) in [
            ("gone.demo.svc:443", "404 hookway: there is no Service demo/gone"),
            ("10.96.0.51:80", "404 hookway: demo/empty has no TCP port 80 (it has 443)"),
            ("10.96.0.51:443", "503 hookway: demo/empty:443 has no endpoints"),
            ("10.96.0.52:443", "503 hookway: demo/unready:443 has no ready endpoint (1 not ready)"),
            ("10.96.0.54:443", "403 hookway: demo/local:443 is not allowed: 127.0.0.1:15020 is Hookway's own listener"),
        ] {
            eventually("a refusal within 100 ms", || {
                let start = Instant::now();
                assert_eq!(hookway.dial(EgressSocket, target).unwrap_err(), expected);
                holds(start.elapsed(), |took| took.as_millis() < 100)
            });
        }
        assert_eq!(
            hookway.dial(EgressSocket, "10.96.0.53:443").unwrap_err(),
            "502 hookway: demo/silent:443 is unreachable (10.244.1.8:9443: no answer in 4 s)"
        );
    });
}

#[test]
fn odd_clients_get_a_clear_answer_and_harm_no_other() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        serve_name(&worker, "10.244.1.7:9443", "pod");
        let hookway = proxy(lab, &host, &objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7"), "");
        let mode = std::fs::metadata(host.file("/run/hookway/egress.sock")).unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o600);

        let oversized = format!("CONNECT {SERVICE} HTTP/1.1\r\nX: {}", "x".repeat(9000));
        let with_early_bytes = format!("CONNECT {SERVICE} HTTP/1.0\r\n\r\n?");
        for (request, expected) in [
            ("CONNECT 10.96", "HTTP/1.1 408 hookway: "),
            ("GET / HTTP/1.1\r\n\r\n", "HTTP/1.1 405 hookway: "),
            ("CONNECT a\x1b[2J:1 HTTP/1.1\r\n\r\n", "HTTP/1.1 400 hookway: "),
            (&oversized, "HTTP/1.1 431 hookway: "),
            (&with_early_bytes, "HTTP/1.1 200 OK\r\n\r\npod\n"),
        ] {
            let mut stream = hookway.egress_socket().unwrap();
            let mut reply = vec![0; expected.len()];
            stream.write_all(request.as_bytes()).unwrap();
            assert_eq!(reach(&hookway, EgressSocket, SERVICE).unwrap(), "pod");
            stream.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
            stream.read_exact(&mut reply).unwrap();
            assert_eq!(String::from_utf8_lossy(&reply), expected);
        }
        assert_eq!(ask(hookway.dial(EgressSocket, SERVICE).unwrap()).unwrap(), "pod");
    });
}

#[test]
fn a_gateway_reaches_its_own_injector_only_behind_a_service() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        api.kubectl.apply(&objects::service_with_pod("hook", "10.96.0.50", "10.0.0.10"));
        for (flags, is_reached) in [("", false), ("--injector-service hook", true)] {
            let flags = format!("--role proxy,injector --injector-listen :9443 --injector-registration off {flags}");
            let mut hookway = lab.hookway(&api.host, &flags).ready();
            assert_eq!(hookway.dial(EgressSocket, SERVICE).is_ok(), is_reached, "{flags}");
            hookway.stop();
        }
    });
}
