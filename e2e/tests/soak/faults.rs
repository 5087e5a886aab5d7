//! The faults of the soak test. Each returns once the pods can be reached again, and its sleeps are how long it lasts.

use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::Duration;

use hookway_e2e::objects::{endpoint, endpoint_with, slice};
use hookway_e2e::{Host, Machine, eventually};
use serde_json::json;

use super::cluster::{Cluster, SERVICES, pods};

pub(super) enum Expectation {
    NoFailure,
    Recovery,
}

/// A fault. Its second argument says which of the three hosts, or workers, it hits.
type Fault = fn(&Cluster<'_>, usize);

pub(super) const FAULTS: [(&str, Expectation, Fault); 19] = [
    ("restart of a gateway", Expectation::NoFailure, |cluster, n| {
        drop(cluster.hosts[n].sh("systemctl restart hookway"))
    }),
    ("restart of an agent", Expectation::NoFailure, |cluster, n| {
        drop(cluster.workers[n].sh("systemctl restart hookway-agent"))
    }),
    ("rotation of the CA", Expectation::NoFailure, |cluster, n| {
        drop(cluster.hosts[n].sh(&format!("hookway certs rotate --kubeconfig {}", cluster.apis[n].kubeconfig)))
    }),
    ("churn of endpoints", Expectation::NoFailure, churn),
    ("state directory full", Expectation::NoFailure, |cluster, n| {
        with_restart(
            &cluster.hosts[n],
            "dd if=/dev/zero of=/var/lib/hookway/filler bs=4k || true",
            "rm /var/lib/hookway/filler",
        )
    }),
    ("state directory read-only", Expectation::NoFailure, |cluster, n| {
        with_restart(&cluster.hosts[n], "mount -o remount,ro /var/lib/hookway", "mount -o remount,rw /var/lib/hookway")
    }),
    ("kill of a gateway", Expectation::Recovery, |cluster, n| signal(&cluster.hosts[n], "hookway", "KILL")),
    ("kill of an agent", Expectation::Recovery, |cluster, n| signal(&cluster.workers[n], "hookway-agent", "KILL")),
    ("freeze of a gateway", Expectation::Recovery, |cluster, n| frozen(&cluster.hosts[n], "hookway", || sleep(LONG))),
    ("freeze of an agent", Expectation::Recovery, |cluster, n| {
        frozen(&cluster.workers[n], "hookway-agent", || sleep(LONG))
    }),
    ("freeze of an API server", Expectation::Recovery, |cluster, n| {
        frozen(&cluster.hosts[n], "kube-apiserver", || sleep(SHORT))
    }),
    ("kill of an API server", Expectation::Recovery, restart_api_server),
    ("kill of etcd", Expectation::Recovery, |cluster, _| {
        cluster.lab.restart_etcd();
        for n in 0..3 {
            wait_for_api_server(cluster, n);
        }
    }),
    // A restarted API server has no history from before its start.
    ("expiry of watches", Expectation::Recovery, |cluster, n| {
        frozen(&cluster.hosts[n], "hookway", || restart_api_server(cluster, n))
    }),
    ("partition", Expectation::Recovery, |cluster, n| {
        dropping(&cluster.hosts[n].host, "ip saddr 10.0.0.21-10.0.0.29", LONG)
    }),
    ("packet loss", Expectation::Recovery, |cluster, n| {
        dropping(&cluster.workers[n].host, "iifname eth0 numgen random mod 10 < 2", SHORT)
    }),
    ("delay, by a slow link", Expectation::Recovery, |cluster, n| {
        drop(
            cluster.workers[n].host.sh(
                "tc qdisc add dev eth0 root tbf rate 2mbit burst 32kb latency 1s; sleep 4; tc qdisc del dev eth0 root",
            ),
        )
    }),
    ("flush of nftables", Expectation::Recovery, |cluster, n| drop(cluster.hosts[n].sh("nft flush ruleset"))),
    ("no descriptors", Expectation::Recovery, |cluster, n| {
        let limit = "prlimit --pid $(systemctl show --property MainPID --value hookway) --nofile";
        drop(
            cluster.hosts[n].sh(&format!(
                "before=$({limit} --noheadings --raw --output SOFT); {limit}=8:; sleep 4; {limit}=$before:"
            )),
        )
    }),
];

/// Replaces every pod as a rollout does: the old ones terminate for a while beside the new ones, and are then unlisted.
fn churn(cluster: &Cluster<'_>, host: usize) {
    let old = cluster.generation.fetch_xor(1, Ordering::Relaxed);
    for with_old in [true, false] {
        let listed = |first| {
            let leaving = pods(first, old)
                .map(|ip| endpoint_with(&ip, json!({"ready": false, "serving": true, "terminating": true})));
            let mut endpoints = pods(first, old ^ 1).map(|ip| endpoint(&ip)).to_vec();
            if with_old {
                endpoints.extend(leaving);
            }
            endpoints
        };
        // A real webhook closes its connections as it stops. This one cannot, so it is left out.
        cluster.apis[host]
            .apply(&SERVICES[1..].iter().map(|(name, _, first)| slice(name, &listed(*first))).collect::<String>());
        sleep(SHORT / 2);
    }
}

/// Restarts Hookway during a fault, because it uses its state directory most when it starts.
fn with_restart(host: &Machine, inject: &str, heal: &str) {
    host.sh(&format!("{inject}; systemctl restart hookway; sleep 2; {heal}"));
}

fn signal(machine: &Machine, unit: &str, signal: &str) {
    machine.sh(&format!("systemctl kill --kill-who main --signal {signal} {unit}"));
}

fn frozen(machine: &Machine, unit: &str, meanwhile: impl FnOnce()) {
    signal(machine, unit, "STOP");
    meanwhile();
    signal(machine, unit, "CONT");
}

fn dropping(host: &Host, matching: &str, time: Duration) {
    host.drop_incoming(matching);
    sleep(time);
    host.stop_dropping();
}

fn restart_api_server(cluster: &Cluster<'_>, host: usize) {
    signal(&cluster.hosts[host], "kube-apiserver", "KILL");
    cluster.hosts[host].sh("systemctl restart kube-apiserver");
    wait_for_api_server(cluster, host);
}

fn wait_for_api_server(cluster: &Cluster<'_>, host: usize) {
    eventually("the API server", || cluster.apis[host].run("get --raw /readyz --request-timeout 3s"));
}

const SHORT: Duration = Duration::from_secs(4);
/// The length of a long fault, which is longer than a tunnel may be silent.
const LONG: Duration = Duration::from_secs(9);
