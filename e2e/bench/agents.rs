//! Measures one gateway with an agent on each of 5,000 nodes, and with 5,000 open connections.

use std::sync::Mutex;
use std::thread::sleep;
use std::time::{Duration, Instant};

use hookway_e2e::{Hookway, Lab, eventually, holds, objects, under_load};
use serde_json::json;

use crate::client::{Dialer, micros};
use crate::row::Target::{self, AtMost};
use crate::row::{Row, quantile};
use crate::run::{Run, helper};
use crate::usage::resident_mb;
use crate::{pod, proxy, swarm};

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
        let gateway = proxy::gateway(lab, run, &host, &manifests(lab), "tunnel");
        gateway.wait_for_log("admin is listening");
        gateway
    };
    let _pod = pod::start(&worker);
    let mut gateway = start();
    let flags = format!(
        "--role agent --kubeconfig {} --server {} --ca-file {}",
        kubeconfig(AGENTS),
        host.ip,
        lab.path("ca/ca.crt")
    );
    let _webhooks_agent = run.hookway(&worker, &flags).ready();
    let alone = resident_mb(&gateway);
    let swarm = helper(&worker, &format!("swarm {}:15443 {} {kubeconfigs}", host.ip, lab.path("ca/ca.crt")));
    swarm.wait_for_log(swarm::STARTING);
    measure_enrolment(run, &gateway);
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

/// Times the enrolment of all agents, and meanwhile calls a webhook on new connections. No call may fail.
fn measure_enrolment(run: &Run, gateway: &Hookway) {
    let started = Instant::now();
    let times = Mutex::new(Vec::new());
    let call = || {
        let began = Instant::now();
        gateway.host.on(|| Dialer::Tcp(proxy::WEBHOOK.into()).call()).map_err(|error| error.to_string())?;
        times.lock().unwrap().push(micros(began) / 1e3);
        Ok(())
    };
    under_load(call, || wait_for_all(gateway));
    run.record(Row::new("5000 agents enrolling at once", "s", &[started.elapsed().as_secs_f64()], AtMost(60.0)));
    let times = times.into_inner().unwrap();
    for (name, share) in [("median", 0.5), ("slowest", 1.0)] {
        run.record(Row::new(format!("A call meanwhile, {name}"), "ms", &[quantile(&times, share)], Target::None));
    }
}

/// The Nodes, a Service that has a pod on each of the first 250, and a webhook on one Node more.
fn manifests(lab: &Lab) -> String {
    let node = |number| json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": format!("node-{number}")}});
    let endpoint = |number| json!({"addresses": [format!("10.244.1.{number}")], "nodeName": format!("node-{number}")});
    let nodes: String = (0..=AGENTS).map(|number| objects::document(&node(number))).collect();
    nodes
        + &objects::service("other", &["10.96.0.50"])
        + &objects::slice("other", &(1..=250).map(endpoint).collect::<Vec<_>>())
        + &objects::service("hook", &["10.96.0.51"])
        + &objects::slice("hook", &[json!({"addresses": ["10.244.1.251"], "nodeName": format!("node-{AGENTS}")})])
        + &objects::admission_webhook("Validating", "configmaps", &objects::by_service(&lab.pki, "hook", "/"))
}

fn wait_for_all(gateway: &Hookway) {
    eventually("every agent", || {
        holds(gateway.metric("hookway_tunnel_nodes", &[]), |count| *count == f64::from(AGENTS + 1))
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
