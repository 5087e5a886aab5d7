//! Tunnels coming and going, and which path a connection takes.

use std::io::{Read, Write};
use std::thread;
use std::time::Duration;

use hookway_e2e::Inbound::EgressSocket;
use hookway_e2e::{ApiServerOptions, Hookway, Lab, eventually, holds, objects, test, under_load, within};
use nix::sys::signal::Signal;
use serde_json::json;
use socket2::{Domain, Socket, Type};

use crate::support::{
    INBOUNDS, SERVICE, Tunnel, ask, assert_has, beside, call, closed_worker, reach, serve_name, wait_for_failure,
};

const NODES: [&str; 2] = ["node-1", "node-2"];

#[test]
fn agents_with_only_a_kubelets_kubeconfig_join_every_gateway_and_follow_changes() {
    test(|lab| {
        let mut api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let workers = [1, 2].map(|number| closed_worker(lab, number));
        for (worker, number) in workers.iter().zip(1..) {
            serve_name(worker, &format!("10.244.{number}.7:9443"), NODES[number - 1]);
            let service =
                objects::service_with_pod(&worker.name, &format!("10.96.0.5{number}"), &format!("10.244.{number}.7"));
            api.kubectl.run_on("create", &(objects::node(worker) + &service)).unwrap();
        }
        let mut agents = workers.each_ref().map(|worker| lab.agent(worker, &api, ""));
        agents[0].wait_until_unready("waiting for a gateway");

        let flags = format!("--role proxy --capture all --kubeconfig {}", lab.kubeconfig(&api.host, "hookway", None));
        let hosts = [api.host.clone(), lab.control_plane_host(1), lab.control_plane_host(2)];
        let [first, second, third] = hosts.each_ref().map(|host| Hookway::start(host, &flags)).map(Hookway::ready);
        for gateway in [&first, &second, &third] {
            gateway.wait_for_agents(&NODES);
            for inbound in INBOUNDS {
                assert_eq!(reach(gateway, inbound, "10.96.0.51:443").unwrap(), "node-1");
                assert_eq!(reach(gateway, inbound, "10.96.0.52:443").unwrap(), "node-2");
            }
        }

        let open = first.dial(EgressSocket, "10.96.0.51:443").unwrap();
        let dialled = |agent: &Hookway| agent.status()["agent"]["gateways"].as_array().unwrap().len();
        under_load(
            || call(&first, "10.96.0.51:443").and(call(&second, "10.244.2.7:9443")).and(ask(&open).map(drop)),
            || {
                drop(third);
                eventually("the loss", || {
                    holds(agents[0].metric("hookway_agent_gateways", &[]), |count| *count == 2.0)
                });
                api.kubectl.must("-n hookway-system delete lease gateway-cp-2");
                eventually("the agent to give it up", || holds(dialled(&agents[0]), |count| *count == 2));
            },
        );

        api.kill();
        agents[0].kill();
        first.wait_for_agents(&["node-2"]);
        let _from_its_stored_state = lab.agent(&workers[0], &api, "").ready();
        first.wait_for_agents(&NODES);
    });
}

#[test]
fn an_agent_keeps_dialling_the_last_gateway_when_no_lease_is_left_or_can_be_written() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let worker = lab.worker(1);
        api.kubectl.run_on("create", &objects::node(&worker)).unwrap();
        let mut gateway = lab.hookway(&api.host, "--role proxy").ready();
        let mut agent = lab.agent(&worker, &api, "").ready();
        gateway.kill();
        api.kubectl.must("-n hookway-system delete leases --all");
        api.kubectl.apply(&objects::webhook_on_everything("*", &objects::by_service(&lab.pki, "gone", "/")));
        wait_for_failure(&api, "create namespace probe --dry-run=server", "failed calling webhook");
        agent.stop();
        let restarted = lab.agent(&worker, &api, "");
        restarted.wait_until_unready("connection refused");

        lab.hookway(&api.host, "--role proxy").wait_for_agents(&["node-1"]);
        assert_eq!(api.kubectl.must("-n hookway-system get leases -o name"), "");
    });
}

#[test]
fn an_agent_holds_the_gateways_that_are_up_and_joins_a_late_one() {
    test(|lab| {
        let [second, late] = [1, 2].map(|number| lab.control_plane_host(number));
        let tunnel = Tunnel::start(lab, "", "--server 10.0.0.11:15443,10.0.0.12");
        let on_second = Hookway::start(&second, &Tunnel::gateway_flags(lab)).ready();
        let refused = json!({"address": "10.0.0.12:15443", "connected": false, "problem": "connection refused"});
        eventually("the refusal", || holds(tunnel.agent.status(), |status| status["agent"]["gateways"][2] == refused));

        let on_late = Hookway::start(&late, &Tunnel::gateway_flags(lab));
        on_late.wait_for_log("tunnel is listening");
        within(5, "the third tunnel", || holds(on_late.agents(), |nodes| nodes == &["node-1"]));

        lab.write("nodes.yaml", objects::node(&tunnel.worker) + &objects::node(&lab.worker(2)));
        eventually("the missing node", || {
            holds(on_second.status(), |status| status["proxy"]["nodesWithoutAgent"] == json!(["node-2"]))
        });
    });
}

#[test]
fn a_pod_is_reached_by_its_own_agent_else_another_and_a_kubelet_by_its_own_alone() {
    test(|lab| {
        let Tunnel { gateway, mut agent, worker } = Tunnel::start(lab, "--route auto", "");
        let (other, _on_other) = second_node(lab, &gateway, &worker);
        serve_name(&worker, "10.244.1.7:9443", "pod");
        serve_name(&worker, "127.0.0.1:10250", "kubelet");
        // The host's own network happens to use the pods' range too.
        gateway.host.sh("ip route add local 10.244.0.0/16 dev lo");
        serve_name(&gateway.host, "10.244.1.7:9443", "stranger");
        for _ in 0..20 {
            assert_eq!(reach(&gateway, EgressSocket, SERVICE).unwrap(), "pod");
        }
        for target in ["node-1:10250", "10.0.0.21:10250"] {
            assert_eq!(reach(&gateway, EgressSocket, target).unwrap(), "kubelet");
        }
        gateway.host.sh("ip route del local 10.244.0.0/16 dev lo");
        gateway.host.remove_default_routes();
        lab.write("world.yaml", objects::service_with_pod("hook", "10.96.0.50", "10.244.1.8"));
        let refusal = eventually("the change", || gateway.dial(EgressSocket, SERVICE).err().ok_or("it connected"));
        assert_has(
            &refusal,
            "10.244.1.8:9443 by the agent on node-1: connection refused; 10.244.1.8:9443 by another agent",
        );

        serve_name(&worker, "10.244.1.8:9443", "pod");
        serve_name(&worker, "10.0.0.21:10250", "kubelet");
        other.route_to_pods_of(&worker);
        agent.stop();
        assert_eq!(reach(&gateway, EgressSocket, SERVICE).unwrap(), "pod");
        assert_eq!(gateway.metric("hookway_proxy_paths_total", &["other-agent"]), 1.0);
        assert!(reach(&gateway, EgressSocket, "node-1:10250").is_err());
        assert_eq!(gateway.status()["proxy"]["reachedDirectly"], json!([]));
    });
}

#[test]
fn an_agent_dials_loopback_only_for_its_own_kubelet() {
    test(|lab| {
        let Tunnel { gateway, agent: _agent, worker } = Tunnel::start(lab, "", "");
        serve_name(&worker, "127.0.0.1:22", "private");
        lab.write("nodes.yaml", objects::node(&worker).replace("10250", "22"));
        let refusal = eventually("the change", || {
            holds(reach(&gateway, EgressSocket, "node-1:22").unwrap_err(), |text| text.starts_with("502"))
        });
        assert_has(&refusal, "by the agent on node-1: 127.0.0.1:22 is a loopback address");
    });
}

#[test]
fn a_frozen_tunnel_is_passed_over_at_once_and_dropped_by_both_ends() {
    test(|lab| {
        let Tunnel { gateway, agent, worker } = Tunnel::start(lab, "", "");
        let (other, _on_other) = second_node(lab, &gateway, &worker);
        other.route_to_pods_of(&worker);
        serve_name(&worker, "10.244.1.7:9443", "pod");
        call(&gateway, SERVICE).unwrap();

        // The load starts after the freeze: a connection that is open in the tunnel is lost with it.
        worker.drop_incoming("ip saddr 10.0.0.10");
        gateway.host.drop_incoming("ip saddr 10.0.0.21");
        under_load(
            || call(&gateway, SERVICE),
            || {
                assert_eq!(gateway.agents(), NODES, "the first call got through before the tunnel was dropped");
                wait_for_both_ends_to_notice(&gateway, &agent, &["node-2"]);
                worker.stop_dropping();
                gateway.host.stop_dropping();
                gateway.wait_for_agents(&NODES);
            },
        );
    });
}

#[test]
fn a_path_that_loses_only_large_packets_counts_as_dead_either_way() {
    test(|lab| {
        let Tunnel { gateway, agent, worker } = Tunnel::start(lab, "", "");
        for lossy in [&worker, &gateway.host] {
            lossy.drop_incoming("iif eth0 meta length > 1400");
            wait_for_both_ends_to_notice(&gateway, &agent, &[]);
            agent.wait_until_unready("MTU");
            lossy.stop_dropping();
            gateway.wait_for_agents(&["node-1"]);
            eventually("the agent", || holds(agent.get("/readyz").unwrap().status, |status| *status == 200));
        }
    });
}

#[test]
fn an_agents_rollout_fails_no_call_and_lets_open_ones_finish() {
    test(|lab| {
        let Tunnel { gateway, agent: mut old, worker } = Tunnel::start(lab, "", "--drain-timeout 60s");
        serve_name(&worker, "10.244.1.7:9443", "pod");
        let on_old = gateway.dial(EgressSocket, SERVICE).unwrap();
        let _new = under_load(
            || call(&gateway, SERVICE),
            || {
                let flags = format!("{} {}", Tunnel::agent_flags(lab, &gateway.host, "node-1"), beside(lab, 1));
                let new = Hookway::start(&worker, &flags).ready();
                gateway.wait_for_agents(&["node-1", "node-1"]);
                old.signal(Signal::SIGTERM);
                gateway.wait_for_agents(&["node-1"]);
                assert_eq!(ask(&on_old).unwrap(), "pod");
                assert!(!old.has_exited());
                drop(on_old);
                assert!(old.wait().success());
                new
            },
        );
        assert_has(&old.log(), "connections_cut=0");
        assert_eq!(gateway.agents(), ["node-1"], "the old session's end leaves the new one alone");
    });
}

#[test]
fn a_restarted_gateway_holds_dials_for_its_agents_and_never_goes_round_them() {
    test(|lab| {
        let Tunnel { mut gateway, mut agent, worker } = Tunnel::start(lab, "", "");
        serve_name(&worker, "10.244.1.7:9443", "pod");
        open_a_direct_path(&gateway, &worker);

        agent.signal(Signal::SIGSTOP);
        gateway.stop();
        gateway = Hookway::start(&gateway.host, &Tunnel::gateway_flags(lab));
        gateway.wait_until_unready("an agent");
        thread::scope(|scope| {
            let held = scope.spawn(|| reach(&gateway, EgressSocket, SERVICE));
            agent.signal(Signal::SIGCONT);
            assert_eq!(held.join().unwrap().unwrap(), "pod");
        });

        agent.stop();
        gateway.wait_until_unready("no agent is connected");
        let refusal = "503 hookway: demo/hook:443 needs an agent, and none is connected";
        eventually(refusal, || holds(gateway.dial(EgressSocket, SERVICE).unwrap_err(), |text| text == refusal));
        assert_eq!(gateway.metric("hookway_proxy_paths_total", &["direct"]), 0.0);
    });
}

#[test]
fn the_wire_shows_a_payload_on_the_direct_path_and_none_in_the_tunnel() {
    const SECRET: &[u8] = b"a plaintext payload";
    test(|lab| {
        let Tunnel { mut gateway, agent: _agent, worker } = Tunnel::start(lab, "", "");
        serve_name(&worker, "10.244.1.7:9443", "a plaintext payload");
        open_a_direct_path(&gateway, &worker);
        let is_on_the_wire = |gateway: &Hookway| {
            // Every frame between the hosts crosses the lab's own namespace. The protocol is ETH_P_ALL.
            let mut tap = Socket::new(Domain::PACKET, Type::RAW, Some(i32::from(3u16.to_be()).into())).unwrap();
            for inbound in INBOUNDS {
                let mut stream = gateway.dial(inbound, SERVICE).unwrap();
                stream.write_all(SECRET).and_then(|()| stream.read_exact(&mut [0; SECRET.len()])).unwrap();
            }
            tap.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
            let mut seen = Vec::<u8>::new();
            let mut frame = vec![0; 1 << 16];
            while let Ok(length) = tap.read(&mut frame) {
                seen.extend(&frame[..length]);
            }
            assert!(seen.len() > 500, "the tap saw nothing");
            seen.windows(SECRET.len()).any(|window| window == SECRET)
        };
        assert!(!is_on_the_wire(&gateway));

        gateway.stop();
        gateway = Hookway::start(&gateway.host, &format!("{} --route direct", Tunnel::gateway_flags(lab))).ready();
        assert!(is_on_the_wire(&gateway));
        assert_eq!(gateway.status()["proxy"]["reachedDirectly"], json!(["demo/hook:443"]));
    });
}

fn second_node(lab: &Lab, gateway: &Hookway, first: &hookway_e2e::Host) -> (hookway_e2e::Host, Hookway) {
    let worker = closed_worker(lab, 2);
    lab.write("nodes.yaml", objects::node(first) + &objects::node(&worker));
    let agent = Hookway::start(&worker, &Tunnel::agent_flags(lab, &gateway.host, "node-2")).ready();
    gateway.wait_for_agents(&NODES);
    (worker, agent)
}

fn open_a_direct_path(gateway: &Hookway, worker: &hookway_e2e::Host) {
    worker.sh("nft delete table inet firewall");
    gateway.host.route_to_pods_of(worker);
}

#[track_caller]
fn wait_for_both_ends_to_notice(gateway: &Hookway, agent: &Hookway, remaining: &[&str]) {
    within(10, "both ends to drop the tunnel", || {
        holds((gateway.agents(), agent.get("/readyz").unwrap().status), |(nodes, status)| {
            nodes == remaining && *status == 503
        })
    });
}
