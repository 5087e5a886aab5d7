//! Measures one gateway with an agent on each of 5,000 nodes, and with 5,000 open connections.

use std::thread::sleep;
use std::time::{Duration, Instant};

use hookway_e2e::{Hookway, Lab, eventually, holds, objects};
use serde_json::json;

use crate::client::Dialer;
use crate::row::Row;
use crate::row::Target::AtMost;
use crate::run::{Run, helper};
use crate::usage::resident_mb;
use crate::{pod, proxy};

pub(crate) fn measure(lab: &Lab, run: &Run) {
    let (host, worker) = proxy::hosts(lab);
    // A gateway limits the handshakes from one address, and real nodes do not share one.
    let sources = (0..250).map(|number| format!("{number}: 10.244.1.{}", number + 1)).collect::<Vec<_>>().join(", ");
    worker.sh(&format!(
        "nft 'table ip spread {{ chain out {{ type nat hook postrouting priority 100; \
         tcp dport 15443 snat to numgen inc mod 250 map {{ {sources} }}; }}; }}'"
    ));
    let kubeconfig = |number| lab.kubeconfig(&host, &format!("system:node:node-{number}"), Some("system:nodes"));
    let kubeconfigs = lab.write("kubeconfigs", (0..AGENTS).map(kubeconfig).collect::<Vec<_>>().join("\n"));
    let start = || {
        let gateway = proxy::gateway(lab, run, &host, &manifests(), "tunnel");
        gateway.wait_for_log("admin is listening");
        gateway
    };
    let _pod = pod::start(&worker);
    let mut gateway = start();
    let alone = resident_mb(&gateway);
    let _swarm = helper(&worker, &format!("swarm {}:15443 {} {kubeconfigs}", host.ip, lab.path("ca/ca.crt")));
    wait_for_all(&gateway);
    let with_agents = settled_mb(&gateway);
    let each = (with_agents - alone) * 1e3 / f64::from(AGENTS);
    run.record(Row::new("Gateway memory for each of 5000 idle agents", "KB", &[each], AtMost(100.0)));

    let dialer = Dialer::Tcp(proxy::SERVICE.into());
    let open = host.on(|| (0..CONNECTIONS).map(|_| dialer.call().unwrap()).collect::<Vec<_>>());
    let each = (settled_mb(&gateway) - with_agents) * 1e3 / f64::from(CONNECTIONS);
    assert_eq!(gateway.metric("hookway_proxy_open_connections", &[]), f64::from(CONNECTIONS));
    run.record(Row::new("Gateway memory for each of 5000 idle connections", "KB", &[each], AtMost(32.0)));
    drop(open);

    let times = [(); 3].map(|()| {
        let killed = Instant::now();
        gateway.kill();
        gateway = start();
        wait_for_all(&gateway);
        killed.elapsed().as_secs_f64()
    });
    run.record(Row::new("All 5000 agents back after a restart", "s", &times, AtMost(60.0)));
}

/// The Nodes, and a Service that has a pod on each of the first 250.
fn manifests() -> String {
    let node = |number| json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": format!("node-{number}")}});
    let endpoint = |number| json!({"addresses": [format!("10.244.1.{number}")], "nodeName": format!("node-{number}")});
    let nodes: String = (0..AGENTS).map(|number| objects::document(&node(number))).collect();
    nodes
        + &objects::service("hook", &["10.96.0.50"])
        + &objects::slice("hook", &(1..=250).map(endpoint).collect::<Vec<_>>())
}

fn wait_for_all(gateway: &Hookway) {
    eventually("every agent", || {
        holds(gateway.metric("hookway_tunnel_nodes", &[]), |count| *count == f64::from(AGENTS))
    });
}

/// The gateway's memory after each tunnel has had time for two more pings.
fn settled_mb(gateway: &Hookway) -> f64 {
    sleep(Duration::from_secs(4));
    resident_mb(gateway)
}

const AGENTS: u32 = 5000;
/// With 20,000 open files, a gateway allows one Service about 6,500 connections.
const CONNECTIONS: u32 = 5000;
