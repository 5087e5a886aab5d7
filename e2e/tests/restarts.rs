//! Restarts with no systemd to keep the sockets.

use hookway_e2e::{Hookway, Inbound, Lab, eventually, holds, objects, output, setting, test, under_load};
use nix::sys::signal::Signal;

use crate::loaded::{Loaded, Order, assert_no_failure};
use crate::support::{INBOUNDS, SERVICE, Tunnel, ask, assert_has, call, hosts, proxy, reach, serve_name};

#[test]
fn overlapping_restarts_under_load_fail_no_captured_call() {
    test(|lab| restart_under_load(lab, Inbound::Capture));
}

#[test]
fn overlapping_restarts_under_load_fail_no_call_through_the_egress_socket() {
    test(|lab| restart_under_load(lab, Inbound::EgressSocket));
}

/// Restarts the gateway and the agent in turn. `make soak` asks for more of them.
fn restart_under_load(lab: &Lab, inbound: Inbound) {
    let restarts = setting("LAB_RESTARTS").unwrap_or(2);
    let mut cluster = Loaded::start(lab, inbound, "");
    let writers = cluster.writers();
    for restart in 0..restarts {
        match restart % 2 {
            0 => cluster.restart_gateway(Order::DuringTheDrain),
            _ => cluster.restart_agent(Order::DuringTheDrain),
        }
        writers.wait_for(4);
    }
    let results = writers.take();
    println!("{inbound:?}: {restarts} restarts, {} writes, {} failed", results.writes, results.failures.len());
    assert_eq!(results.failures, [""; 0]);
}

#[test]
fn a_stop_and_then_a_start_fails_no_captured_call() {
    test(|lab| {
        let mut cluster = Loaded::start(lab, Inbound::Capture, "--drain-timeout 1s");
        // A host with kube-proxy or a firewall goes on tracking connections while Hookway's table is gone.
        cluster.api.host.sh(&crate::capture::OTHER_TABLE.replace("10.96.0.0/16", "10.97.0.0/16"));
        let writers = cluster.writers();
        cluster.restart_gateway(Order::AfterTheExit);
        writers.wait_for(4);
        cluster.restart_agent(Order::AfterTheExit);
        assert_no_failure(&writers);
    });
}

#[test]
fn a_successor_takes_over_every_listener_and_the_old_process_leaves_them_alone() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        serve_name(&worker, "10.244.1.7:9443", "pod");
        let world = objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7");
        let flags = "--role dns,injector --dns-upstream off --drain-timeout 60s";
        let mut old = proxy(lab, &host, &world, flags);
        let open = old.dial(Inbound::Capture, SERVICE).unwrap();
        old.signal(Signal::SIGTERM);
        let new = proxy(lab, &host, &world, flags);
        old.wait_for_log("a successor has taken over");
        assert_eq!(ask(&open).unwrap(), "pod");

        drop(open);
        assert!(old.wait().success());
        for inbound in INBOUNDS {
            assert_eq!(reach(&new, inbound, SERVICE).unwrap(), "pod");
        }
        assert_eq!(hookway_e2e::dns::over_udp(&host, "hook.demo.svc.", "A"), "NoError 10.96.0.50");
        assert_eq!(new.metric("hookway_capture_repairs_total", &[]), 0.0);
    });
}

#[test]
fn a_successor_that_fails_to_start_leaves_the_old_process_serving() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        serve_name(&worker, "10.244.1.7:9443", "pod");
        let world = objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7");
        let mut old = proxy(lab, &host, &world, "--drain-timeout 60s");
        let open = old.dial(Inbound::Capture, SERVICE).unwrap();
        old.signal(Signal::SIGTERM);
        let broken = format!("--role proxy --capture all --manifests {}", lab.write("broken.yaml", "{"));
        assert_has(&output(&mut Hookway::command(&host, &broken)).unwrap_err(), "broken.yaml");
        for inbound in INBOUNDS {
            assert_eq!(reach(&old, inbound, SERVICE).unwrap(), "pod");
        }

        drop(open);
        assert!(old.wait().success());
        assert_eq!(host.sh("nft list ruleset; ls /run/hookway"), "");
    });
}

#[test]
fn a_draining_process_that_is_one_of_several_servers_refuses_connections() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        let world = lab.write("world.yaml", objects::node(&worker));
        let flags = format!("--role proxy --egress-socket off --egress-listen :8131 --manifests {world}");
        let mut hookway = Hookway::start(&host, &format!("{flags} --drain-timeout 60s")).ready();
        // The drain waits for this client's handshake, for 5 s.
        let _silent = host.connect("127.0.0.1:8131").unwrap();
        hookway.signal(Signal::SIGTERM);
        eventually("a refusal", || host.connect("127.0.0.1:8131").err().ok_or("it connected"));
        assert!(!hookway.has_exited());
    });
}

#[test]
fn a_second_process_names_the_first_unless_that_is_stopping() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let first = proxy(lab, &host, "", "");
        let flags = format!("--role proxy --manifests {}", lab.path("world.yaml"));
        let refusal = output(&mut Hookway::command(&host, &flags)).unwrap_err();
        assert_has(&refusal, &format!("in use by another Hookway (process {}), which is not stopping", first.id()));
    });
}

#[test]
fn an_agent_with_an_admin_socket_starts_beside_the_one_that_it_replaces() {
    test(|lab| {
        let Tunnel { gateway, agent: mut old, worker } = Tunnel::start(lab, "", "");
        serve_name(&worker, "10.244.1.7:9443", "pod");
        let socket = lab.path("admin.sock");
        let probe = |route: &str| output(&mut Hookway::command(&worker, &format!("probe {route} {socket}")));
        let start = |flags: &str| {
            let common = Tunnel::agent_flags(lab, &gateway.host, "node-1");
            Hookway::start(
                &worker,
                &format!("{common} --admin-socket {socket} --state-dir {} {flags}", lab.path("new")),
            )
        };

        // The old agent, which answers on the admin port, is ready. That must not count for a new one that is not.
        let mut broken = start("--node-name another");
        eventually("the broken agent to be healthy", || probe("healthz"));
        assert_has(&probe("readyz").unwrap_err(), "tunnel: ");
        broken.kill();

        let new = under_load(
            || call(&gateway, SERVICE),
            || {
                let new = start("");
                eventually("the new agent to be ready", || probe("readyz"));
                old.stop();
                new
            },
        );
        eventually("the new agent to take the admin port", || {
            holds(new.get("/readyz").map(|reply| reply.status).ok(), |status| *status == Some(200))
        });
    });
}
