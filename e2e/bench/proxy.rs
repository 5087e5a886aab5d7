//! Measures proxied connections, through the tunnel and by the direct path.

use std::thread::sleep;
use std::time::Duration;

use hookway_e2e::{Hookway, Host, Lab, Process, eventually, holds, objects};

use crate::affinity::pin_each_host;
use crate::client::Dialer;
use crate::peers::{self, Peer};
use crate::pod;
use crate::row::Target::{self, AtLeast, AtMost};
use crate::row::{Row, median, quantile};
use crate::run::Run;
use crate::usage::cpu_micros_by_thread;

/// A Service that is no webhook, whose connections through an agent are therefore dedicated ones.
pub(crate) const SERVICE: &str = "10.96.0.50:443";
/// A webhook's Service, whose connections share the tunnel.
pub(crate) const WEBHOOK: &str = "10.96.0.51:443";

pub(crate) fn tunnel(lab: &Lab, run: &Run) {
    let (host, worker) = hosts(lab);
    let _pod = pod::start(&worker);
    let [gateway, agent] = gateway_and_agent(lab, run, &host, &worker, &manifests(lab, &worker));
    let pairs = peers::haproxy_pairs(lab, &host, &worker);
    let konnectivity = run.konnectivity().map(|programs| [peers::konnectivity(lab, &host, &worker, programs)]);
    host.on(|| {
        let [call, transfer, plain] = [WEBHOOK, SERVICE, pod::ADDRESS].map(|address| Dialer::Tcp(address.into()));
        let calls = Comparison { run, name: "Call", ours: &call, processes: &[&gateway, &agent], peers: &pairs };
        let transfers = Comparison { name: "Transfer", ours: &transfer, ..calls };
        pin_each_host([&host, &worker], || {
            calls.round_trip(AtMost(0.8), AtMost(0.8));
            transfers.round_trip(AtMost(0.8), AtMost(0.8));
            let floor = Comparison { name: "No proxy at all", ours: &plain, ..calls };
            floor.compare("round-trip-floor", "1 KiB round trip, median", "µs", Target::None, |dialer| {
                median(&dialer.round_trips())
            });
            let by_egress = egress(&host, WEBHOOK);
            let ways = [
                ("Call", &call, AtMost(3.0)),
                ("Transfer", &transfer, AtMost(3.0)),
                ("Call by the egress socket", &by_egress, Target::None),
            ];
            for (name, dialer, target) in ways.into_iter().filter(|_| run.wants("connect")) {
                let times = run.rounds(&[dialer, &plain], |dialer| median(&dialer.new_calls()));
                let work = format!("{name}, new connection and round trip");
                run.record(Row::new(work, "µs", &times[0], target).beside("plain TCP", &times[1]));
            }
        });
        transfers.bulk(AtLeast(1.2), AtMost(0.8));
        spread_over_threads(run, [&gateway, &agent], &transfer);
        pin_each_host([&host, &worker], || under_load(run, &gateway, &agent, &call, &transfer));
        if let Some(peers) = &konnectivity {
            let calls = Comparison { name: "Call by the egress socket", ours: &egress(&host, WEBHOOK), peers, ..calls };
            pin_each_host([&host, &worker], || {
                calls.round_trip(Target::None, Target::None);
                calls.compare("connect", "new connection and round trip", "µs", Target::None, |dialer| {
                    median(&dialer.new_calls())
                });
            });
            let transfers =
                Comparison { name: "Transfer by the egress socket", ours: &egress(&host, SERVICE), ..calls };
            transfers.bulk(Target::None, Target::None);
        }
    });
}

pub(crate) fn direct(lab: &Lab, run: &Run) {
    let (host, worker) = hosts(lab);
    let _pod = pod::start(&worker);
    let gateway = gateway(lab, run, &host, &manifests(lab, &worker), "direct").ready();
    let peers = peers::splicing_haproxies(lab, &host);
    host.on(|| {
        let comparison = Comparison {
            run,
            name: "Direct",
            ours: &Dialer::Tcp(SERVICE.into()),
            processes: &[&gateway],
            peers: &peers,
        };
        pin_each_host([&host, &worker], || comparison.round_trip(AtMost(1.0), Target::None));
        comparison.bulk(AtLeast(1.0), Target::None);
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

/// [`SERVICE`], [`WEBHOOK`] and the Node. No endpoint is the address that the peers dial, so their connections are
/// never captured.
pub(crate) fn manifests(lab: &Lab, worker: &Host) -> String {
    objects::service_with_pod("other", "10.96.0.50", "10.244.1.8")
        + &objects::service_with_pod("hook", "10.96.0.51", "10.244.1.9")
        + &objects::admission_webhook("Validating", "configmaps", &objects::by_service(&lab.pki, "hook", "/"))
        + &objects::node(worker)
}

pub(crate) fn egress(host: &Host, target: &'static str) -> Dialer {
    Dialer::Egress(host.file("/run/hookway/egress.sock"), target)
}

/// Measures Hookway and its peers in the same rounds, and records each row beside the best peer.
struct Comparison<'a> {
    run: &'a Run<'a>,
    name: &'a str,
    ours: &'a Dialer,
    /// Hookway's processes.
    processes: &'a [&'a Process],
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

    fn bulk(&self, rate: Target, cpu: Target) {
        for (row, work, count) in [("bulk-one", "bulk, 1 connection", 1), ("bulk-many", "bulk, 16 connections", 16)] {
            let Some(samples) = self.rounds(row, |dialer, processes| dialer.bulk(count, processes)) else { continue };
            let figure = |index: usize| -> Vec<Vec<f64>> {
                samples.iter().map(|rounds| rounds.iter().map(|round| round[index]).collect()).collect()
            };
            self.record(work, "MB/s", rate, &figure(0));
            self.record(&format!("{work}, CPU"), "s/GB", cpu, &figure(1));
        }
    }

    fn compare(&self, row: &str, work: &str, unit: &str, target: Target, measure: impl Fn(&Dialer) -> f64) {
        if let Some(samples) = self.rounds(row, |dialer, _| measure(dialer)) {
            self.record(work, unit, target, &samples);
        }
    }

    /// Returns Hookway's samples and then each peer's, unless `row` was not chosen.
    fn rounds<T>(&self, row: &str, measure: impl Fn(&Dialer, &[&Process]) -> T) -> Option<Vec<Vec<T>>> {
        let peers = self.peers.iter().map(|peer| (&peer.dialer, peer.processes.iter().collect()));
        let contenders: Vec<(_, Vec<_>)> = [(self.ours, self.processes.into())].into_iter().chain(peers).collect();
        self.run.wants(row).then(|| {
            for (dialer, _) in &contenders {
                eventually("a connection to the pod", || dialer.call());
            }
            self.run.rounds(&contenders, |(dialer, processes)| measure(dialer, processes))
        })
    }

    fn record(&self, work: &str, unit: &str, target: Target, samples: &[Vec<f64>]) {
        let cost = |samples: &[f64]| if unit == "MB/s" { -median(samples) } else { median(samples) };
        let best = self.peers.iter().zip(&samples[1..]).min_by(|one, other| cost(one.1).total_cmp(&cost(other.1)));
        let (peer, theirs) = best.unwrap();
        self.run
            .record(Row::new(format!("{}, {work}", self.name), unit, &samples[0], target).beside(&peer.name, theirs));
    }
}

/// Records how much of each end's proxying its busiest thread does, during 16 downloads.
fn spread_over_threads(run: &Run, ends: [&Hookway; 2], dialer: &Dialer) {
    let times = |end: &Hookway| -> Vec<f64> {
        cpu_micros_by_thread(end).into_iter().filter(|(name, _)| name == "data-path").map(|(_, time)| time).collect()
    };
    for (name, end) in ["gateway", "agent"].into_iter().zip(ends).filter(|_| run.wants("threads")) {
        let shares = run.rounds(&[()], |()| {
            let before = times(end);
            dialer.bulk(16, &[]);
            let used: Vec<_> = times(end).iter().zip(before).map(|(after, before)| after - before).collect();
            100.0 * quantile(&used, 1.0) / used.iter().sum::<f64>()
        });
        let work = format!("Transfer, 16 connections, share of the {name}'s busiest thread of {}", times(end).len());
        run.record(Row::new(work, "%", &shares[0], Target::None));
    }
}

fn under_load(run: &Run, gateway: &Hookway, agent: &Hookway, call: &Dialer, transfer: &Dialer) {
    let record = |work: &str, bound, times: Vec<Vec<f64>>| {
        run.record(Row::new(work, "µs", &times[0], AtMost(bound)).beside("itself unloaded", &times[1]));
    };
    if run.wants("beside-stalls") {
        let times = run.rounds(&[64, 0], |count| {
            let stalled = transfer.floods(*count);
            // The agent goes on sending for a while after the gateway has stalled, into the kernel's buffers.
            let ends = [(gateway, "hookway_proxy_bytes_total"), (agent, "hookway_agent_bytes_total")];
            let received = || ends.map(|(end, metric)| end.metric(metric, &["received"]));
            eventually("the buffers to fill", || {
                let before = received();
                sleep(Duration::from_millis(100));
                holds(received(), |now| *now == before)
            });
            let time = median(&call.new_calls());
            drop(stalled);
            pod::wait_for_floods_to_end();
            time
        });
        record("Call, new connection beside 64 stalled readers", 1.5, times);
    }
    if run.wants("beside-bulk") {
        let [one, many, none] = run
            .rounds(&[1, 64, 0], |count| transfer.beside_bulk(*count, |_| median(&call.round_trips())))
            .try_into()
            .unwrap();
        record("Call, round trip beside a download", 10.0, vec![one, none.clone()]);
        let row = Row::new("Call, round trip beside 64 downloads", "µs", &many, Target::None);
        run.record(row.beside("itself unloaded", &none));
    }
}
