//! Measures idle memory on a small cluster.

use std::thread::sleep;
use std::time::Duration;

use hookway_e2e::{ApiServer, ApiServerOptions, Hookway, Host, Lab, objects};

use crate::proxy;
use crate::row::Row;
use crate::row::Target::{self, AtMost};
use crate::run::Run;
use crate::usage::{own_mb, resident_mb};

pub(crate) fn measure(lab: &Lab, run: &Run) {
    let (host, worker) = proxy::hosts(lab);
    let server = lab.api_server(&host, ApiServerOptions::default());
    let rounds = [(); 3].map(|()| {
        let processes = with_agent(lab, run, &server, &worker, "");
        sleep(Duration::from_secs(3));
        processes.map(|process| [resident_mb(&process), own_mb(&process)])
    });
    for (index, (who, bound)) in [("all three roles", 14.0), ("agent", 10.0)].into_iter().enumerate() {
        let [resident, own] = [0, 1].map(|kind| rounds.map(|round| round[index][kind]));
        run.record(Row::new(format!("Idle memory, {who}"), "MB", &resident, AtMost(bound)));
        run.record(Row::new(format!("Idle memory, {who}, less the binary's pages"), "MB", &own, Target::None));
    }
}

pub(crate) fn all_roles(lab: &Lab, host: &Host) -> String {
    format!("--kubeconfig {} --dns-upstream off", lab.kubeconfig(host, "hookway", None))
}

/// Starts a host with all three roles, and an agent that finds it through the cluster.
pub(crate) fn with_agent(lab: &Lab, run: &Run, server: &ApiServer, worker: &Host, flags: &str) -> [Hookway; 2] {
    server.kubectl.apply(&objects::node(worker));
    let gateway = run.hookway(&server.host, &format!("{} {flags}", all_roles(lab, &server.host)));
    let agent =
        run.hookway(worker, &format!("--role agent --kubeconfig {}", lab.kubelet_kubeconfig(server, &worker.name)));
    [gateway.ready(), agent.ready()]
}
