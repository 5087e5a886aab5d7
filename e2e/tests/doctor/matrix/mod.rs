//! Crosses faults and healthy oddities with each vantage and each state of Hookway, and judges the doctor by what the
//! real API server does.
//!
//! A call that fails must be an error, or else be marked untested where the vantage cannot know. A call that works must
//! never be an error. Where commands can fix a fault, the first fix that the doctor prints must do so.
//!
//! `cases` has the table, and each test here puts all of its cases in one cluster. `make test` runs the sample, and
//! `make matrix` runs the tests in `all`.

mod case;
mod cases;
mod cluster;
mod fixture;
mod oracle;
mod report;
mod run;
mod setup;

use std::thread;

use hookway_e2e::{Lab, full_test};

use self::case::{Case, EVERYWHERE, Vantage};
pub(super) use self::cases::hang;
use self::cluster::Cluster;
use self::run::Run;

/// A third of the cases from every vantage while Hookway runs, and then an outage from the host and one other vantage.
#[test]
#[ignore = "needs root, for systemd"]
fn a_sample_is_judged_as_the_api_server_judges_it() {
    full_test(|lab| {
        let mut cases = cases::all();
        fastrand::Rng::with_seed(run::seed()).shuffle(&mut cases);
        cases.sort_by_key(|case| case.name != cases::PLAIN);
        cases.truncate(cases.len() / 3);
        let mut run = with_route_to_pods(lab, &[], cases);
        run.sh(&run.cluster.hosts[0], "hookway install host --capture webhooks");
        let other = run.any_of(&[Vantage::Elsewhere, Vantage::ReadOnly]);
        running_and_stopped(run, &[Vantage::Host, other]);
    });
}

mod all {
    use hookway_e2e::{eventually, holds, repository_file};

    use super::*;

    #[test]
    #[ignore = "needs root, for systemd"]
    fn with_kube_proxy() {
        full_test(|lab| {
            let mut run = Run::start(lab, Cluster::start(lab, &[]), cases::all());
            run.start_kube_proxy(0);
            let judged = run.judge_working("kube-proxy, Hookway absent");
            run.fix_cases(&judged);
            run.finish();
        });
    }

    #[test]
    #[ignore = "needs root, for systemd"]
    fn with_aggregator_routing() {
        full_test(|lab| {
            let mut run = with_route_to_pods(lab, &["--enable-aggregator-routing"], cases::all());
            let judged = run.judge_working("aggregator routing, Hookway absent");
            run.fix_cases(&judged);
            run.finish();
        });
    }

    #[test]
    #[ignore = "needs root, for systemd"]
    fn the_hard_way() {
        full_test(|lab| {
            let mut run = with_route_to_pods(lab, &[], cases::all());
            let outage = run.judge_outage("no kube-proxy, Hookway absent", "kube-proxy", EVERYWHERE);
            run.end_outage(&outage, &run.cluster.hosts[0]);
            running_and_stopped(run, EVERYWHERE);
        });
    }

    #[test]
    #[ignore = "needs root, for systemd"]
    fn through_an_agent() {
        full_test(|lab| {
            let mut run = Run::start(lab, Cluster::start(lab, &[]), cases::all());
            let worker = run.cluster.boot_worker();
            run.sh(&run.cluster.hosts[0], "hookway install host --capture webhooks");
            run.sh(&worker, "hookway install agent --wait 1m");
            let working = run.judge_working("through an agent");
            run.judge_status(&working);

            run.sh(&worker, "systemctl stop hookway-agent");
            let outage = run.judge_outage("every agent stopped", "no agent", EVERYWHERE);
            run.judge_status(&outage);
            run.end_outage(&outage, &worker);
            run.sh(&worker, "systemctl stop hookway-agent");
            run.end_outage_from(&worker);
            run.fix_cases(&working);
            run.finish();
        });
    }

    #[test]
    #[ignore = "needs root, for systemd"]
    fn through_the_egress_socket() {
        full_test(|lab| {
            let flag = format!("--egress-selector-config-file={}", repository_file("deploy/egress-selector.yaml"));
            let run = with_route_to_pods(lab, &[&flag], cases::all());
            run.sh(&run.cluster.hosts[0], "hookway install host --capture off");
            running_and_stopped(run, EVERYWHERE);
        });
    }

    #[test]
    #[ignore = "needs root, for systemd"]
    fn with_one_api_server_of_three_cut_off() {
        full_test(|lab| {
            let mut cluster = Cluster::start(lab, &[]);
            cluster.add_host();
            let mut run = Run::start(lab, cluster, vec![cases::on_every_write()]);
            run.start_kube_proxy(0);
            run.start_kube_proxy(1);
            // It starts under the webhook, and so can never write its identity Lease.
            run.cluster.add_host();
            run.cluster.hosts[2].host.route_to_pods_of(&run.cluster.worker);
            eventually("three API servers", || {
                let slice = run.cluster.apis[0]
                    .get("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes")?;
                holds(slice["endpoints"].to_string(), |endpoints| endpoints.matches("addresses").count() == 3)
            });
            let outage = run.judge_outage("one API server of three cut off", "10.0.0.12", EVERYWHERE);
            run.end_outage(&outage, &run.cluster.hosts[2]);
            run.finish();
        });
    }
}

/// Starts `cases` in a cluster whose API server reaches pods but no ClusterIP.
fn with_route_to_pods<'a>(lab: &'a Lab, api_server_flags: &[&str], cases: Vec<Case>) -> Run<'a> {
    let cluster = Cluster::start(lab, api_server_flags);
    cluster.hosts[0].host.route_to_pods_of(&cluster.worker);
    Run::start(lab, cluster, cases)
}

/// Judges the doctor while the installed Hookway runs, and from `vantages` while it is stopped. Then pastes the fixes.
fn running_and_stopped(mut run: Run, vantages: &[Vantage]) {
    let working = run.judge_working("Hookway running");
    run.judge_status(&working);

    run.sh(&run.cluster.hosts[0], "systemctl stop hookway");
    let outage = run.judge_outage("Hookway stopped", "hookway.service", vantages);
    run.end_outage(&outage, &run.cluster.hosts[0]);
    run.fix_cases(&working);
    run.finish();
}

/// Runs `work` on each item, on a thread of its own, since most of the time is spent waiting for timeouts.
fn in_parallel<T: Send, R: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(move || work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
