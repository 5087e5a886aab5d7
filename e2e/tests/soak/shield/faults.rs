//! What must lift the shield, and what must keep it from being reported. The pods are network namespaces.

use hookway_e2e::{ApiServerOptions, Egress, Hookway, Host, eventually, holds, objects, test, under_load, within};
use nix::sys::signal::Signal;

use crate::shield::{
    GATEWAY_FLAGS, HOOKS, World, call, gets_in, status, wait_for_event, wait_for_problem, wait_until_shielded,
};
use crate::support::{assert_has, serve_name};

#[test]
#[ignore = "run by `make soak`"]
fn no_call_fails_when_a_pods_own_agent_cannot_carry_it() {
    test(|lab| {
        let mut world = World::start(lab);
        // With one pod, a call has no other endpoint to fall back on.
        world.api.kubectl.apply(&objects::slice("hook", &[objects::endpoint("10.244.1.7")]));
        world.shield();
        let World { api, gateway, workers: [worker, _], agents: [agent, _], strangers, .. } = &mut world;
        let is_open = |is_open: bool| strangers.iter().all(|stranger| gets_in(stranger, HOOKS[0]) == is_open);
        let through = |name: &str, fault: &mut dyn FnMut(), heal: &mut dyn FnMut()| {
            println!("{name}");
            assert!(is_open(false));
            fault();
            call(api).unwrap();
            eventually("the status", || holds(status(gateway), |status| status["shielded"] == false));
            assert!(is_open(true));
            under_load(
                || call(api),
                || {
                    heal();
                    wait_until_shielded(gateway);
                },
            );
        };
        let run = |script: &str| drop(worker.sh(script));

        through("a freeze", &mut || agent.signal(Signal::SIGSTOP), &mut || agent.signal(Signal::SIGCONT));
        through("a partition", &mut || worker.drop_incoming("tcp sport 15443"), &mut || worker.stop_dropping());
        let firewall =
            "nft 'table inet own { chain out { type filter hook output priority 0; tcp dport 9443 drop; }; }'";
        through("a firewall between the node and its pod", &mut || run(firewall), &mut || {
            run("nft delete table inet own")
        });
        let mut successor = None;
        through("a crash", &mut || agent.kill(), &mut || successor = Some(lab.agent(worker, api, "")));

        run("nft flush ruleset");
        assert!(is_open(false));
        assert_has(&worker.sh("nft list ruleset"), r#"oif "hook-1" tcp dport 9443"#);
        under_load(|| call(api), || successor.unwrap().stop());
        assert_eq!(worker.sh("nft list tables"), "");
    });
}

#[test]
#[ignore = "run by `make soak`"]
fn the_shield_is_off_while_any_api_server_calls_by_another_way() {
    test(|lab| {
        let world = World::start(lab);
        world.shield();
        let is_open = |is_open: bool| HOOKS.iter().all(|hook| gets_in(&world.strangers[0], hook) == is_open);

        // This API server dials the pods by a plain route, from the moment that it is ready.
        let host = lab.control_plane_host(1);
        world.workers.iter().for_each(|worker| host.route_to_pods_of(worker));
        let mut second = lab.api_server(&host, ApiServerOptions { aggregator_routing: true, ..Default::default() });
        call(&second).unwrap();
        wait_for_event(&world.api, "NotShielded", "the API server on cp-1 has no gateway");
        assert!(is_open(true));
        assert_eq!(status(&world.gateway)["networkPolicy"], serde_json::Value::Null);

        let mut bypassed = lab.hookway(&host, "--role proxy").ready();
        bypassed.wait_for_agents(&["node-1", "node-2"]);
        wait_for_problem(&bypassed, "without Hookway: capture is off");
        assert!(is_open(true));
        bypassed.stop();

        let capturing = under_load(
            || call(&second),
            || {
                let capturing = lab.hookway(&host, GATEWAY_FLAGS).ready();
                [&capturing, &world.gateway].into_iter().for_each(wait_until_shielded);
                capturing
            },
        );
        assert!(is_open(false));
        call(&world.api).unwrap();

        // The gateway takes its capture rules with it, so this call goes by the plain route again.
        { capturing }.stop();
        call(&second).unwrap();
        assert!(is_open(true));

        second.kill();
        let gateway = lab.hookway(&host, "--role proxy");
        let second = lab.api_server(&host, ApiServerOptions { egress: Egress::Socket, ..Default::default() });
        let gateway = gateway.ready();
        wait_until_shielded(&gateway);
        assert!(is_open(false));
        call(&second).unwrap();

        world.api.kubectl.must("-n demo annotate service hook hookway.dev/relay=true");
        wait_for_event(&world.api, "NotShielded", "it is relayed");
        assert!(is_open(true));
    });
}

#[test]
#[ignore = "run by `make soak`"]
fn a_pod_that_is_given_a_guarded_address_is_not_shut_in() {
    test(|lab| {
        let world = World::start(lab);
        world.shield();
        // The EndpointSlice goes on listing the old pods, as it does while the controller manager is down.
        for (index, bridge) in [(0, Some("cni0")), (1, None)] {
            let (worker, old) = (&world.workers[index], &world.hooks[index]);
            worker.sh(&format!("ip link delete {}", old.name));
            let new = worker.add_pod(&format!("new-{index}"), &old.ip.to_string(), bridge);
            serve_name(&new, "0.0.0.0:9443", "new");
            for host in [worker, &world.strangers[index]] {
                host.sh("ip neighbour flush all");
            }
            for stranger in &world.strangers {
                stranger.connect(HOOKS[index]).unwrap();
            }
            let problem = format!("{}: the interface that its pod had is gone", worker.name);
            wait_for_problem(&world.gateway, &problem);
            wait_for_event(&world.api, "NotShielded", &problem);
            assert!(world.strangers.iter().all(|stranger| gets_in(stranger, HOOKS[index])));
        }
    });
}

#[test]
#[ignore = "run by `make soak`"]
fn rules_that_may_not_work_are_not_reported_and_a_policy_is_printed() {
    test(|lab| {
        let mut world = World::start(lab);
        world.shield();
        let worker = &world.workers[1];

        worker.sh("tc qdisc add dev stranger-2 clsact; tc filter add dev stranger-2 ingress bpf bytecode '1,6 0 0 0'");
        wait_for_problem(&world.gateway, "the interface stranger-2 uses eBPF");
        wait_for_event(&world.api, "NotShielded", "`hookway status` prints a NetworkPolicy");
        let printed = world.follow("Check it");
        assert_has(&printed, "demo/hook: NOT SHIELDED");
        let from_policy = printed.lines().skip_while(|line| !line.contains("apiVersion"));
        world.api.kubectl.run_on("create", &from_policy.collect::<Vec<_>>().join("\n")).unwrap();
        let policy = world.api.kubectl.get("-n demo networkpolicy hook-shield").unwrap();
        assert_eq!(policy["spec"]["podSelector"]["matchLabels"]["app"], "hook");
        let ports = policy["spec"]["ingress"][0]["ports"].as_array().unwrap();
        assert_eq!((&ports[0]["endPort"], &ports[1]["port"], ports.len()), (&9442.into(), &9444.into(), 4));
        worker.sh("tc qdisc delete dev stranger-2 clsact");
        wait_until_shielded(&world.gateway);

        // This hands packets from the network straight to the pod, as an eBPF program that netlink does not list could.
        worker.sh(&format!(
            "nft 'table netdev past {{ chain in {{ type filter hook ingress device eth0 priority 0; \
             ip daddr 10.244.2.7 ether daddr set {} fwd to hook-2; }}; }}'",
            mac_address(&world.hooks[1])
        ));
        assert!(gets_in(&world.strangers[0], HOOKS[1]));
        within(10, "the bypass to be noticed", || holds(status(&world.gateway), |status| status["shielded"] == false));
        wait_for_problem(&world.gateway, "a connection from another node got past the rules");
        worker.sh("nft delete table netdev past");
        wait_until_shielded(&world.gateway);

        // This makes the agent's test connections look like its own, so the rules let them through.
        worker.sh("nft 'table inet past { chain out { type filter hook output priority 0; meta priority set 0; }; }'");
        wait_for_problem(&world.gateway, "a test connection got past the rules");
        worker.sh("nft delete table inet past");

        world.agents[1].stop();
        let mut unprivileged = worker.command("setpriv");
        unprivileged.args(["--bounding-set=-all", "--inh-caps=-all"]).arg(Hookway::binary());
        let kubeconfig = lab.kubelet_kubeconfig(&world.api, &worker.name);
        unprivileged.args(["--role=agent", "--kubeconfig", &kubeconfig, "--state-dir", &lab.path("unprivileged")]);
        let _agent = Hookway::spawn(worker, &mut unprivileged);
        wait_for_problem(&world.gateway, "the agent lacks CAP_NET_ADMIN");
        call(&world.api).unwrap();
    });
}

fn mac_address(pod: &Host) -> String {
    pod.sh("ip -brief link show eth0").split_whitespace().nth(2).unwrap().into()
}
