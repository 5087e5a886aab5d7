//! Dedicated connections, which keep transfers out of the tunnel that the webhook calls use.

use std::io::{self, Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use hookway_e2e::Inbound::{Capture, EgressSocket};
use hookway_e2e::{Hookway, Lab, eventually, holds, objects, test};

use crate::support::{SERVICE, Tunnel, ask, call, mutating, reach, serve, serve_name};

#[test]
fn a_call_does_not_wait_behind_downloads_on_a_slow_link() {
    test(|lab| {
        let Tunnel { gateway, worker, .. } = &start(lab);
        // In the tunnel, what two downloads have queued would take ten seconds to pass.
        worker.sh("tc qdisc add dev eth0 root tbf rate 800kbit burst 16kb latency 100ms");
        for _ in 0..2 {
            let mut download = gateway.dial(Capture, DOWNLOADS).unwrap();
            download.read_exact(&mut [0; 30_000]).unwrap();
            thread::spawn(move || io::copy(&mut download, &mut io::sink()));
        }
        for _ in 0..10 {
            call(gateway, SERVICE).unwrap();
        }
        assert_eq!((dedicated(gateway), fallbacks(gateway)), (2.0, 0.0));
    });
}

#[test]
fn connections_are_opened_for_transfers_only_and_are_reused_until_they_are_idle() {
    test(|lab| {
        let Tunnel { gateway, agent, .. } = &start(lab);
        call(gateway, SERVICE).unwrap();
        assert_eq!(dedicated(gateway), 0.0);
        let idle_descriptors = agent.open_descriptors();

        for _ in 0..100 {
            assert_eq!(reach(gateway, Capture, OTHER).unwrap(), "other");
            assert_eq!(reach(gateway, EgressSocket, OTHER).unwrap(), "other");
        }
        assert!((1.0..50.0).contains(&dedicated(gateway)), "{} connections", dedicated(gateway));
        assert_eq!(fallbacks(gateway), 0.0);
        eventually("the spares to close", || holds(dedicated(gateway), |count| *count == 0.0));
        eventually("the agent's ends to close", || holds(agent.open_descriptors(), |open| *open <= idle_descriptors));
    });
}

#[test]
fn transfers_use_the_tunnel_while_the_agent_can_open_no_further_connection() {
    test(|lab| {
        let Tunnel { gateway, .. } = &start(lab);
        gateway.host.drop_incoming("tcp dport 15443 tcp flags & (syn | ack) == syn");
        assert_eq!(reach(gateway, EgressSocket, OTHER).unwrap(), "other");
        gateway.wait_for_log("for lack of a dedicated connection: the agent says of this gateway's address: no answer");
        assert_eq!(reach(gateway, Capture, OTHER).unwrap(), "other");
        assert_eq!((dedicated(gateway), fallbacks(gateway)), (0.0, 2.0));
    });
}

#[test]
fn a_spare_that_the_network_has_forgotten_fails_no_connection() {
    test(|lab| {
        let Tunnel { gateway, .. } = &start(lab);
        let tunnel = gateway.status()["proxy"]["agents"][0]["address"].as_str().unwrap().to_owned();
        reach(gateway, EgressSocket, OTHER).unwrap();
        eventually("its end", || holds(gateway.status()["proxy"]["agents"][0]["streams"].clone(), |open| *open == 0));
        // So does a load balancer that has lost its state. Nothing tells the gateway until it sends.
        gateway.host.sh(&format!(
            "nft 'table ip forgot {{ chain out {{ type filter hook output priority 0; \
             tcp sport 15443 tcp dport != {} tcp flags & rst == 0 reject with tcp reset; }}; }}'",
            tunnel.rsplit_once(':').unwrap().1
        ));
        assert_eq!(reach(gateway, EgressSocket, OTHER).unwrap(), "other");
        assert_eq!(fallbacks(gateway), 1.0);
    });
}

#[test]
fn deleting_a_node_ends_its_dedicated_connections() {
    test(|lab| {
        let Tunnel { gateway, .. } = &start(lab);
        let open = gateway.dial(EgressSocket, OTHER).unwrap();
        ask(&open).unwrap();
        assert_eq!(dedicated(gateway), 1.0);
        lab.write("nodes.yaml", objects::namespace("demo"));
        eventually("the reset", || holds(ask(&open), Result::is_err)).unwrap_err();
    });
}

#[test]
fn a_captured_clients_first_bytes_do_not_wait_for_the_agents_reply() {
    test(|lab| {
        let Tunnel { gateway, worker, .. } = &start(lab);
        for (service, pod) in [(SERVICE, "10.244.1.7"), (OTHER, "10.244.1.8")] {
            reach(gateway, Capture, service).unwrap();
            eventually("its end", || {
                holds(gateway.status()["proxy"]["agents"][0]["streams"].clone(), |open| *open == 0)
            });
            // The agent's reply cannot arrive, so only bytes that were sent before it can reach the pod.
            let count = "tcp dport 9443 tcp flags & psh == psh counter";
            worker.sh(&format!(
                "nft 'table ip seen {{ chain out {{ type filter hook output priority 0; ip daddr {pod} {count}; }}; }}'"
            ));
            gateway.host.drop_incoming("tcp dport 15443 tcp flags & psh == psh");
            let mut stream = gateway.dial(Capture, service).unwrap();
            stream.write_all(b"?").unwrap();
            let deadline = Instant::now() + Duration::from_secs(3);
            while worker.sh("nft list table ip seen").contains("packets 0") {
                assert!(Instant::now() < deadline, "nothing reached {pod}");
            }
            gateway.host.stop_dropping();
            worker.sh("nft delete table ip seen");

            // The pod answers each byte, so a second copy of the first would show here.
            stream.shutdown(std::net::Shutdown::Write).unwrap();
            assert_eq!(io::read_to_string(stream).unwrap().lines().count(), 1);
        }
    });
}

/// A Service that is no webhook, and whose pod answers with its name.
const OTHER: &str = "10.96.0.51:443";
/// A Service whose pod sends without end.
const DOWNLOADS: &str = "10.96.0.52:443";

/// Starts a tunnel to the webhook at [`SERVICE`], to [`OTHER`] and to [`DOWNLOADS`].
fn start(lab: &Lab) -> Tunnel {
    let tunnel = Tunnel::start(lab, "--webhook-check-interval off", "");
    let services = [("hook", 50, 7), ("other", 51, 8), ("downloads", 52, 9)].map(|(name, service, pod)| {
        objects::service_with_pod(name, &format!("10.96.0.{service}"), &format!("10.244.1.{pod}"))
    });
    lab.write("world.yaml", services.concat() + &mutating(lab, "hook"));
    serve_name(&tunnel.worker, "10.244.1.7:9443", "hook");
    serve_name(&tunnel.worker, "10.244.1.8:9443", "other");
    serve(&tunnel.worker, "10.244.1.9:9443", |mut stream| io::copy(&mut io::repeat(0), &mut stream).map(drop));
    eventually("the Services to be captured", || {
        holds(tunnel.gateway.host.sh("nft list ruleset"), |rules| rules.contains("10.96.0.52"))
    });
    tunnel
}

fn dedicated(gateway: &Hookway) -> f64 {
    gateway.metric("hookway_tunnel_dedicated_connections", &[])
}

fn fallbacks(gateway: &Hookway) -> f64 {
    gateway.metric("hookway_tunnel_dedicated_fallbacks_total", &[])
}
