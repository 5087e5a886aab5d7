//! Slow and oversized clients on every listener, and a process that is killed in the middle of a write.

use std::io::{Read, Write};
use std::time::Duration;

use hookway_e2e::objects::{self, service_with_pod};
use hookway_e2e::{Hookway, Inbound, Pki, dns, exchange, holds, output, test, within};
use socket2::Socket;

use crate::support::{SERVICE, Tunnel, assert_has, reach, serve_name};

#[test]
fn slow_and_oversized_clients_keep_nobody_else_from_any_listener() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let worker = lab.worker(1);
        serve_name(&worker, "10.244.1.7:9443", "hook");
        hookway_e2e::Webhook::start(
            "relayed",
            worker.listen("10.244.1.8:9443"),
            &lab.pki.issue("relayed", None, &["relayed.demo.svc"]),
        );
        let relayed = service_with_pod("relayed", "10.96.0.51", "10.244.1.8").replacen(
            r#""metadata":{"#,
            r#""metadata":{"annotations":{"hookway.dev/relay":"true"},"#,
            1,
        );
        lab.write("world.yaml", service_with_pod("hook", "10.96.0.50", "10.244.1.7") + &relayed);
        lab.write("nodes.yaml", objects::node(&worker));
        let flags = format!(
            "{} --role dns,injector --dns-upstream off --dns-tls-listen :853 \
             --egress-listen :8131 --relay-listen :15444",
            Tunnel::gateway_flags(lab)
        );
        let mut capped = host.command("prlimit");
        capped
            .arg("--data=268435456")
            .arg(Hookway::binary())
            .args(["--state-dir", &host.dir()])
            .args(flags.split_whitespace());
        let mut hookway = Hookway::spawn(&host, &mut capped);
        hookway.wait_for_log("egressSocket is listening");

        let connect = |port: u16| match port {
            0 => Socket::from(hookway.egress_socket().unwrap()),
            53 => host.connect(dns::SERVER).unwrap().into(),
            port => host.connect(&format!("127.0.0.1:{port}")).unwrap().into(),
        };
        let ports = [0, 53, 615, 853, 8131, 9443, 15020, 15443, 15444];
        for port in ports {
            let mut flood = connect(port);
            flood.set_write_timeout(Some(Duration::from_secs(20))).unwrap();
            let refusal = (0..64).find_map(|_| flood.write_all(&[0xff; 1 << 20]).err());
            assert!(
                refusal.is_some_and(|error| error.kind() != std::io::ErrorKind::WouldBlock),
                "port {port} took it all"
            );
        }
        // More than the admin server and the injector hold. Each sends the start of a TLS record, or of a request.
        let slow = ports.map(|port| {
            (0..1100)
                .map(|_| connect(port))
                .inspect(|mut socket| drop(socket.write(if [0, 15020].contains(&port) { b"C" } else { b"\x16" })))
                .collect::<Vec<_>>()
        });

        let _agent = Hookway::start(&worker, &Tunnel::agent_flags(lab, &host, "node-1")).ready();
        let over_tls = |port: u16, ca: &str, name: &'static str| {
            rustls::StreamOwned::new(
                rustls::ClientConnection::new(Pki::client_trusting(ca), name.try_into().unwrap()).unwrap(),
                connect(port),
            )
        };
        within(5, "readiness", || holds(hookway.get("/readyz").unwrap(), |reply| reply.status == 200));
        assert_eq!(
            exchange(over_tls(9443, &lab.path("ca/ca.crt"), "localhost"), "GET /health", "").unwrap().status,
            200
        );
        assert_eq!(dns::over_tcp(&host, &[("hook.demo.svc.", "A")]), ["NoError 10.96.0.50"]);
        assert_eq!(
            dns::pipelined(over_tls(853, &lab.path("ca/ca.crt"), "localhost"), &[("hook.demo.svc.", "A")])
                .collect::<Vec<_>>(),
            ["NoError 10.96.0.50"]
        );
        assert_eq!(
            exchange(over_tls(15444, &lab.pki.ca_file, "relayed.demo.svc"), "GET /apis/metrics.lab.test/v1", "")
                .unwrap()
                .status,
            200
        );
        for inbound in [Inbound::Capture, Inbound::EgressSocket] {
            assert_eq!(reach(&hookway, inbound, SERVICE).unwrap(), "hook");
        }
        output(&mut Hookway::command(
            &host,
            &format!("certs issue client --ca-dir {} --out {}", lab.path("ca"), lab.path("client")),
        ))
        .unwrap();
        host.sh(&format!(
            "cd {}; curl -sSf --max-time 5 --proxy https://localhost:8131 \
             --proxy-cacert ca.crt --proxy-cert tls.crt --proxy-key tls.key \
             --cacert {} https://relayed.demo.svc/apis/metrics.lab.test/v1",
            lab.path("client"),
            lab.pki.ca_file
        ));

        // The admin server gives its newest clients a minute. Every other listener has closed them by then.
        for (port, sockets) in ports.iter().zip(&slow).filter(|(port, _)| **port != 15020) {
            let mut newest = sockets.last().unwrap();
            newest.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
            let ended = newest.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
            assert_ne!(ended, Err(std::io::ErrorKind::WouldBlock), "port {port} kept a slow client");
        }
        assert!(!hookway.has_exited());
    });
}

#[test]
fn a_kill_at_any_system_call_of_a_write_leaves_a_ca_that_opens() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let binary = Hookway::binary();
        let certs =
            |dir: &str, command: &str| format!("{} certs {command} --ca-dir {}", binary.display(), lab.path(dir));
        let world = lab.write("world.yaml", "");
        Hookway::start(&host, &format!("--role injector --manifests {world} --ca-dir {}", lab.path("original")))
            .ready()
            .stop();
        let signing = |dir| host.sh(&format!("{} | grep '^ca '", certs(dir, "status")));
        let original = signing("original");
        let mut kills = 0;
        for calls in ["write", "fsync", "fchmod", "/^rename", "/^unlink"] {
            for nth in 1.. {
                let rotate = format!(
                    "strace -qq -o /dev/null -e inject={calls}:signal=KILL:when={nth} {}",
                    certs("copy", "rotate --wait 0s")
                );
                let has_finished =
                    host.try_sh(&format!("cd {}; rm -rf copy; cp -a original copy; {rotate}", lab.path(""))).is_ok();
                assert_eq!(signing("copy"), original, "killed at {calls} {nth}");
                if has_finished {
                    break;
                }
                kills += 1;
                assert!(nth < 100, "{rotate} never finishes");
            }
        }
        assert!(kills > 20, "only {kills} kills");

        host.sh(&format!("cd {}; truncate -s 100 copy/ca.key; cp -a copy damaged", lab.path("")));
        let refusal = output(&mut Hookway::command(
            &host,
            &format!("--role injector --manifests {world} --ca-dir {}", lab.path("copy")),
        ))
        .unwrap_err();
        assert_has(&refusal, "/copy is unusable");
        host.sh(&format!("cd {}; diff -r copy damaged", lab.path("")));
    });
}
