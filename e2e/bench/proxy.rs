//! Measures proxied connections, through the tunnel and by the direct path.

use std::thread::sleep;
use std::time::Duration;

use hookway_e2e::{Hookway, Host, Lab, eventually, holds, objects};

use crate::affinity::pin_each_host;
use crate::client::Dialer;
use crate::peers::{self, Peer};
use crate::pod;
use crate::row::Target::{self, AtLeast, AtMost};
use crate::row::{Row, median, quantile};
use crate::run::Run;

pub(crate) const SERVICE: &str = "10.96.0.50:443";

pub(crate) fn tunnel(lab: &Lab, run: &Run) {
    let (host, worker) = hosts(lab);
    let _pod = pod::start(&worker);
    let [gateway, _agent] = gateway_and_agent(lab, run, &host, &worker, &manifests(&worker));
    let pairs = peers::haproxy_pairs(lab, &host, &worker);
    let konnectivity = run.konnectivity().map(|programs| peers::konnectivity(lab, &host, &worker, programs));
    host.on(|| {
        let ours = Dialer::Tcp(SERVICE.into());
        let plain = Dialer::Tcp(pod::ADDRESS.into());
        let comparison = Comparison { run, name: "Tunnel", ours: &ours, peers: &pairs };
        pin_each_host([&host, &worker], || {
            comparison.round_trip(AtMost(0.8), AtMost(0.8));
            let floor = Comparison { name: "No proxy at all", ours: &plain, ..comparison };
            floor.compare("round-trip-floor", "1 KiB round trip, median", "µs", Target::None, |dialer| {
                median(&dialer.round_trips())
            });
            let inbounds = [("", &ours, AtMost(3.0)), (", egress socket", &egress(&host), Target::None)];
            if run.wants("connect") {
                for (inbound, dialer, target) in inbounds {
                    let times = run.rounds(&[dialer, &plain], |dialer| median(&dialer.new_calls()));
                    let work = format!("Tunnel, new connection and round trip{inbound}");
                    run.record(Row::new(work, "µs", &times[0], target).beside("plain TCP", &times[1]));
                }
            }
        });
        comparison.bulk(AtLeast(1.2));
        pin_each_host([&host, &worker], || under_load(run, &gateway, &ours));
        if let Some(peer) = konnectivity {
            let comparison = Comparison { run, name: "Egress socket", ours: &egress(&host), peers: &[peer] };
            pin_each_host([&host, &worker], || {
                comparison.round_trip(Target::None, Target::None);
                comparison.compare("connect", "new connection and round trip", "µs", Target::None, |dialer| {
                    median(&dialer.new_calls())
                });
            });
            comparison.bulk(Target::None);
        }
    });
}

pub(crate) fn direct(lab: &Lab, run: &Run) {
    let (host, worker) = hosts(lab);
    let _pod = pod::start(&worker);
    let _gateway = gateway(lab, run, &host, &manifests(&worker), "direct").ready();
    let peers = peers::splicing_haproxies(lab, &host);
    host.on(|| {
        let comparison = Comparison { run, name: "Direct", ours: &Dialer::Tcp(SERVICE.into()), peers: &peers };
        pin_each_host([&host, &worker], || comparison.round_trip(AtMost(1.0), Target::None));
        comparison.bulk(AtLeast(1.0));
    });
}

/// A control-plane host, and a worker whose pods it can reach.
pub(crate) fn hosts(lab: &Lab) -> (Host, Host) {
    let host = lab.control_plane_host(0);
    let worker = lab.worker(1);
    host.route_to_pods_of(&worker);
    (host, worker)
}

/// A gateway that captures the Services in `manifests`. Its CA is in the lab's directory `ca`.
pub(crate) fn gateway(lab: &Lab, run: &Run, host: &Host, manifests: &str, route: &str) -> Hookway {
    let world = lab.write("world.yaml", manifests);
    let ca = lab.path("ca");
    let kubelets = &lab.pki.ca_file;
    let flags = format!("--route {route} --manifests {world} --ca-dir {ca} --client-ca-file {kubelets}");
    run.hookway(host, &format!("--role proxy --capture all {flags}"))
}

/// A [`gateway`] that uses only its tunnel, and the agent on `worker`. Both are ready.
pub(crate) fn gateway_and_agent(lab: &Lab, run: &Run, host: &Host, worker: &Host, manifests: &str) -> [Hookway; 2] {
    let gateway = gateway(lab, run, host, manifests, "tunnel");
    let kubeconfig = lab.kubeconfig(host, "system:node:node-1", Some("system:nodes"));
    let flags =
        format!("--role agent --kubeconfig {kubeconfig} --server {} --ca-file {}", host.ip, lab.path("ca/ca.crt"));
    gateway.wait_for_log("tunnel is listening");
    let agent = run.hookway(worker, &flags).ready();
    [gateway.ready(), agent]
}

pub(crate) fn egress(host: &Host) -> Dialer {
    Dialer::Egress(host.file("/run/hookway/egress.sock"), SERVICE)
}

/// The Service and the Node. The endpoint is not the address that the peers dial, so their connections are never
/// captured.
fn manifests(worker: &Host) -> String {
    objects::service_with_pod("hook", "10.96.0.50", "10.244.1.8") + &objects::node(worker)
}

/// Measures Hookway and its peers in the same rounds, and records each row beside the best peer.
struct Comparison<'a> {
    run: &'a Run<'a>,
    name: &'a str,
    ours: &'a Dialer,
    peers: &'a [Peer],
}

impl Comparison<'_> {
    fn round_trip(&self, typical: Target, tail: Target) {
        for (name, share, target) in [("median", 0.5, typical), ("p99", 0.99, tail)] {
            let work = format!("1 KiB round trip, {name}");
            self.compare(&format!("round-trip-{name}"), &work, "µs", target, |dialer| {
                quantile(&dialer.round_trips(), share)
            });
        }
    }

    fn bulk(&self, target: Target) {
        self.compare("bulk-one", "bulk, 1 connection", "MB/s", target, |dialer| dialer.bulk(1));
        self.compare("bulk-many", "bulk, 16 connections", "MB/s", target, |dialer| dialer.bulk(16));
    }

    fn compare(&self, row: &str, work: &str, unit: &str, target: Target, measure: impl Fn(&Dialer) -> f64) {
        if !self.run.wants(row) {
            return;
        }
        let dialers: Vec<_> = [self.ours].into_iter().chain(self.peers.iter().map(|peer| &peer.dialer)).collect();
        for dialer in &dialers {
            eventually("a connection to the pod", || dialer.call());
        }
        let samples = self.run.rounds(&dialers, |dialer| measure(dialer));
        let cost = |samples: &[f64]| if unit == "µs" { median(samples) } else { -median(samples) };
        let best = self.peers.iter().zip(&samples[1..]).min_by(|one, other| cost(one.1).total_cmp(&cost(other.1)));
        let (peer, theirs) = best.unwrap();
        self.run
            .record(Row::new(format!("{}, {work}", self.name), unit, &samples[0], target).beside(&peer.name, theirs));
    }
}

fn under_load(run: &Run, gateway: &Hookway, dialer: &Dialer) {
    let record = |work: &str, bound, times: Vec<Vec<f64>>| {
        run.record(Row::new(work, "µs", &times[0], AtMost(bound)).beside("itself unloaded", &times[1]));
    };
    if run.wants("beside-stalls") {
        let times = run.rounds(&[64, 0], |count| {
            let stalled = dialer.floods(*count);
            let received = || gateway.metric("hookway_proxy_bytes_total", &["received"]);
            eventually("the buffers to fill", || {
                let before = received();
                sleep(Duration::from_millis(100));
                holds(received(), |now| *now == before)
            });
            let time = median(&dialer.new_calls());
            drop(stalled);
            pod::wait_for_floods_to_end();
            time
        });
        record("Tunnel, new call beside 64 stalled readers", 1.5, times);
    }
    if run.wants("beside-bulk") {
        let times = run.rounds(&[1, 0], |count| dialer.beside_bulk(*count, |_| median(&dialer.round_trips())));
        record("Tunnel, round trip beside a bulk stream", 10.0, times);
    }
}
