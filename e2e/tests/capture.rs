//! Capture must never harm a host that worked.

use std::net::TcpStream;
use std::time::Duration;

use hookway_e2e::Inbound::Capture;
use hookway_e2e::{Hookway, Host, Lab, eventually, holds, objects, output, test, within};

use crate::support::{SERVICE, ask, assert_has, hosts, proxy, reach, serve_name};

const SERVICE_V6: &str = "[fd00:96::50]:443";
const HOST_STATE: &str = "nft list ruleset; ip rule; ip -6 rule; ip route show table all | grep -v fe80::";
/// A script that adds an nftables table at kube-proxy's priority, which rejects ClusterIPs by sending them to a closed
/// port.
pub(crate) const OTHER_TABLE: &str = "nft 'table ip other { chain out { type nat hook output priority -100; \
                                      ip daddr 10.96.0.0/16 dnat to 10.0.0.21; }; }'";
/// The flags of a second Hookway that shares no listener with the first.
const BESIDE: &str = "--capture-port 616 --admin-listen 127.0.0.1:15030 --egress-socket off --route direct";

#[test]
fn rules_return_after_a_flush_or_a_crash_and_a_stop_leaves_the_host_as_it_was() {
    test(|lab| {
        let (host, _worker, manifests) = set_up(lab);
        host.remove_default_routes();
        host.sh(OTHER_TABLE);
        let before = host.sh(HOST_STATE);
        let works = |hookway: &Hookway| reach(hookway, Capture, SERVICE).and(reach(hookway, Capture, SERVICE_V6));

        let mut hookway = proxy(lab, &host, &manifests, "");
        works(&hookway).unwrap();
        for damage in [
            &format!("nft flush ruleset; {OTHER_TABLE}"),
            "nft flush chain inet hookway capture",
            "nft flush set inet hookway targets6",
            "ip -6 rule del priority 61500",
        ] {
            // A repair ends with the routes, so without them the next damage cannot land in the middle of it.
            host.sh(&format!("{damage}; ip route flush table 61500"));
            within(10, damage, || works(&hookway));
        }
        assert_eq!(hookway.metric("hookway_capture_repairs_total", &[]), 3.0);

        hookway.kill();
        hookway = proxy(lab, &host, &manifests, "");
        works(&hookway).unwrap();
        hookway.stop();
        assert_eq!(host.sh(HOST_STATE), before);

        for (meanwhile, flags) in
            [("true", ""), ("true", "--egress-socket off --role dns"), ("nft delete table inet hookway", "")]
        {
            proxy(lab, &host, &manifests, "").kill();
            host.sh(meanwhile);
            assert_ne!(host.sh(HOST_STATE), before);
            let _without_capture = proxy(lab, &host, &manifests, &format!("--capture off {flags}"));
            assert_eq!(host.sh(HOST_STATE), before, "{meanwhile} {flags}");
        }
    });
}

#[test]
fn the_added_route_opens_nothing_else_and_yields_to_a_real_one() {
    test(|lab| {
        let (host, worker, manifests) = set_up(lab);
        host.remove_default_routes();
        serve_name(&host, "[::]:22", "this host");
        let hookway = proxy(lab, &host, &manifests, "");
        for address in ["10.96.0.50:22", "[fd00:96::50]:22"] {
            assert_has(&reach(&hookway, Capture, address).unwrap_err(), "refused");
        }
        assert_has(&reach(&hookway, Capture, "10.96.0.99:443").unwrap_err(), "unreachable");

        worker.sh("ip address add 10.96.0.50/32 dev lo");
        serve_name(&worker, "10.96.0.50:22", "by the real route");
        host.sh("ip route add 10.96.0.0/16 via 10.0.0.21 metric 9999");
        assert_eq!(reach(&hookway, Capture, "10.96.0.50:22").unwrap(), "by the real route");
        eventually("our route to go", || holds(host.sh("ip rule"), |rules| !rules.contains("61500")));
    });
}

#[test]
fn only_the_chosen_users_and_services_are_captured() {
    test(|lab| {
        let (host, _worker, manifests) = set_up(lab);
        let asking =
            manifests.replace(r#""name":"hook","#, r#""name":"hook","annotations":{"hookway.dev/capture":"true"},"#);
        for (manifests, flags, is_captured) in [
            (&manifests, "--capture-uid 4242", false),
            (&manifests, "--capture-uid 4242,root", true),
            (&manifests, "--capture webhooks", false),
            (&asking, "--capture webhooks", true),
        ] {
            let mut hookway = proxy(lab, &host, manifests, flags);
            assert_eq!(reach(&hookway, Capture, SERVICE).is_ok(), is_captured, "{flags}");
            hookway.stop();
        }
        host.remove_default_routes();
        reach(&proxy(lab, &host, &manifests, "--capture-uid any"), Capture, SERVICE).unwrap();
    });
}

#[test]
fn a_cluster_ip_that_kube_proxy_has_bound_for_ipvs_is_still_captured() {
    test(|lab| {
        let (host, _worker, manifests) = set_up(lab);
        host.sh("ip link add kube-ipvs0 type veth peer name unused; ip address add 10.96.0.50/32 dev kube-ipvs0");
        assert_eq!(reach(&proxy(lab, &host, &manifests, ""), Capture, SERVICE).unwrap(), "pod");
    });
}

#[test]
fn a_connection_older_than_the_rules_goes_on() {
    test(|lab| {
        let (host, _worker, manifests) = set_up(lab);
        let older = host.connect("10.244.1.7:9443").unwrap();
        let asking =
            manifests.replace(r#""name":"hook","#, r#""name":"hook","annotations":{"hookway.dev/capture":"true"},"#);
        let hookway = proxy(lab, &host, &asking, "");
        assert_eq!(ask(&older).unwrap(), "pod");
        assert_eq!(hookway.connections(Capture), 0.0);

        assert_eq!(reach(&hookway, Capture, "10.244.1.7:9443").unwrap(), "pod");
        assert_eq!(hookway.connections(Capture), 1.0, "Hookway's own dial must not be captured in turn");
        assert!(reach(&hookway, Capture, "127.0.0.1:615").is_err());
    });
}

#[test]
fn under_systemd_the_rules_outlive_a_restart_but_not_a_stop() {
    test(|lab| {
        let (host, _worker, manifests) = set_up(lab);
        let systemd = std::os::unix::net::UnixDatagram::bind(lab.path("notify")).unwrap();
        let mut command =
            Hookway::command(&host, &format!("--capture all --manifests {}", lab.write("world.yaml", manifests)));
        let mut hookway = Hookway::spawn(&host, command.env("NOTIFY_SOCKET", lab.path("notify")));
        // This systemd keeps no descriptors: reading a message closes those that came with it.
        let (ready, is_ready) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let mut message = [0; 7];
            while systemd.recv(&mut message).is_ok() {
                let _ = (&message == b"READY=1").then(|| ready.send(()));
            }
        });
        is_ready.recv_timeout(std::time::Duration::from_secs(90)).unwrap();
        assert_eq!(hookway.get("/healthz").unwrap().status, 200);

        hookway = hookway.ready();
        hookway.stop();
        let table = || host.sh("nft list table inet hookway");
        assert_has(&table(), "10.96.0.50 . 443");
        hookway = Hookway::spawn(&host, &mut command).ready();
        assert!(!table().contains("expires"));

        hookway.stop();
        eventually("the targets to expire", || holds(table(), |table| !table.contains("10.96.0.50")));
    });
}

#[test]
fn a_dial_that_began_before_its_rule_is_captured_when_it_is_retransmitted() {
    test(|lab| {
        let (host, _worker, manifests) = set_up(lab);
        let _hookway = proxy(lab, &host, "", "");
        std::thread::scope(|scope| {
            let dials = [SERVICE, SERVICE_V6].map(|service| {
                let connect = move || TcpStream::connect_timeout(&service.parse().unwrap(), Duration::from_secs(20));
                let host = &host;
                scope.spawn(move || host.on(connect))
            });
            eventually("both SYNs", || holds(host.sh("ss -Htn state syn-sent"), |sent| sent.lines().count() == 2));
            lab.write("world.yaml", &manifests);
            for dial in dials {
                assert_eq!(ask(dial.join().unwrap().unwrap()).unwrap(), "pod");
            }
        });
    });
}

#[test]
fn a_notrack_rule_makes_it_unready_with_the_cause_until_the_rule_is_gone() {
    test(|lab| {
        let (host, _worker, manifests) = set_up(lab);
        let asking =
            manifests.replace(r#""name":"hook","#, r#""name":"hook","annotations":{"hookway.dev/capture":"true"},"#);
        let hookway = proxy(lab, &host, &asking, "");
        host.sh("nft 'table ip cilium { chain raw { type filter hook output priority raw; \
                 ip daddr 10.244.0.0/16 notrack; }; }'");
        let reason = hookway.wait_until_unready("a test connection to 10.244.1.7:9443 was not captured");
        assert_has(&reason, "remove the notrack rule");
        host.sh("nft delete table ip cilium");
        assert_eq!(hookway.ready().connections(Capture), 0.0, "a test connection is not passed on");
    });
}

#[test]
fn an_endpoint_under_a_blackhole_route_makes_it_unready_only_if_the_api_server_calls_it() {
    test(|lab| {
        let (host, _worker, manifests) = set_up(lab);
        host.sh("ip route add blackhole 10.244.1.7");
        let asking =
            manifests.replace(r#""name":"hook","#, r#""name":"hook","annotations":{"hookway.dev/capture":"true"},"#);
        proxy(lab, &host, &asking, "").stop();

        let world = lab.write("world.yaml", manifests + &crate::support::mutating(lab, "hook"));
        let hookway = Hookway::start(&host, &format!("--role proxy --capture webhooks --manifests {world}"));
        assert_has(&hookway.wait_until_unready("10.244.1.7:9443 was not captured"), "look for a route");
    });
}

#[test]
fn a_second_hookway_on_another_port_refuses_and_names_the_first() {
    test(|lab| {
        let (host, _worker, manifests) = set_up(lab);
        let first = proxy(lab, &host, &manifests, "");
        let flags = format!("--role proxy --capture all --manifests {} {BESIDE}", lab.path("world.yaml"));
        let refusal = output(&mut Hookway::command(&host, &flags)).unwrap_err();
        assert_has(&refusal, &format!("port 615, and it is in use by another Hookway (process {})", first.id()));
        assert_eq!(reach(&first, Capture, SERVICE).unwrap(), "pod");
        assert_eq!(first.metric("hookway_capture_repairs_total", &[]), 0.0);
    });
}

#[test]
fn a_second_hookway_on_another_port_takes_the_table_from_one_that_is_stopping() {
    test(|lab| {
        let (host, _worker, manifests) = set_up(lab);
        let mut first = proxy(lab, &host, &manifests, "--drain-timeout 60s");
        let open = first.dial(Capture, SERVICE).unwrap();
        first.signal(nix::sys::signal::Signal::SIGTERM);
        let second = proxy(lab, &host, &manifests, BESIDE);
        assert_eq!(ask(&open).unwrap(), "pod");
        drop(open);
        assert!(first.wait().success());
        assert_eq!(reach(&second, Capture, SERVICE).unwrap(), "pod");
        assert_eq!(second.metric("hookway_capture_repairs_total", &[]), 0.0);
    });
}

#[test]
fn a_new_service_is_added_to_the_table_and_nothing_else_runs_nft() {
    test(|lab| {
        let (host, _worker, manifests) = set_up(lab);
        host.remove_default_routes();
        let runs = lab.write("nft-runs", "");
        let script = format!("echo \"$*\" >> {runs}; tee -a {runs} | PATH=${{PATH#*:}} nft \"$@\"");
        let hookway = Hookway::spawn(&host, &mut with_nft(lab, &host, &manifests, &script)).ready();
        std::fs::write(&runs, "").unwrap();
        host.sh(&OTHER_TABLE.replace("10.96.0.0/16", "10.97.0.0/16"));

        lab.write("world.yaml", objects::service_with_pod("hook", "10.96.0.51", "10.244.1.7"));
        eventually("the new Service", || reach(&hookway, Capture, "10.96.0.51:443"));
        let expected = [
            "-f -",
            "delete element inet hookway targets4 { 10.96.0.50 . 443 }",
            "delete element inet hookway unrouted4 { 10.96.0.50 }",
            "add element inet hookway targets4 { 10.96.0.51 . 443 }",
            "add element inet hookway unrouted4 { 10.96.0.51 }",
            "delete element inet hookway targets6 { fd00:96::50 . 443 }",
            "delete element inet hookway unrouted6 { fd00:96::50 }",
        ];
        assert_eq!(std::fs::read_to_string(&runs).unwrap().lines().collect::<Vec<_>>(), expected);
        assert!(!host.sh("ip route show table all").contains("10.96.0.50"));
    });
}

#[test]
fn a_crash_of_nft_is_named() {
    test(|lab| {
        let refusal = output(&mut with_nft(lab, &lab.control_plane_host(0), "", "kill -SEGV $$")).unwrap_err();
        assert_has(&refusal, "nft failed: it crashed with SIGSEGV");
    });
}

/// A Hookway that captures everything, and whose `nft` is a shell script.
fn with_nft(lab: &Lab, host: &Host, manifests: &str, script: &str) -> std::process::Command {
    host.sh(&format!("chmod +x {}", lab.write("bin/nft", format!("#!/bin/sh\n{script}\n"))));
    let flags = format!("--role proxy --capture all --manifests {}", lab.write("world.yaml", manifests));
    let mut command = Hookway::command(host, &flags);
    command.env("PATH", format!("{}:{}", lab.path("bin"), std::env::var("PATH").unwrap()));
    command
}

/// Makes two hosts and a pod, and returns them with the manifests of the pod's dual-stack Service.
fn set_up(lab: &Lab) -> (Host, Host, String) {
    let (host, worker) = hosts(lab);
    serve_name(&worker, "10.244.1.7:9443", "pod");
    let service = objects::service("hook", &["10.96.0.50", "fd00:96::50"]);
    (host, worker, service + &objects::slice("hook", &[objects::endpoint("10.244.1.7")]))
}
