//! The cluster of the soak test.

use std::sync::atomic::AtomicU8;
use std::thread;

use hookway_e2e::objects::{self, endpoint, service, slice};
use hookway_e2e::{Kubectl, Lab, Machine, eventually, exchange, repository_file};

use super::load::serve_transfers;
use crate::support::{closed_worker, config_map, mutating, start_webhook};

pub(super) struct Cluster<'a> {
    pub(super) lab: &'a Lab,
    pub(super) hosts: [Machine; 3],
    pub(super) apis: [Kubectl; 3],
    pub(super) workers: [Machine; 3],
    /// The last byte of the addresses of the pods that are listed now.
    pub(super) generation: AtomicU8,
}

/// The Services, each with its ClusterIP and the last byte of its first pod's address on each worker.
pub(super) const SERVICES: [(&str, &str, u8); 3] =
    [("hook", "10.32.0.50", 10), ("alpha", "10.32.0.51", 20), ("beta", "10.32.0.52", 30)];

/// One process's resident MiB, descriptors and tasks.
#[derive(Debug)]
pub(super) struct Usage {
    resident_mib: u64,
    descriptors: u64,
    tasks: u64,
}

impl<'a> Cluster<'a> {
    pub(super) fn start(lab: &'a Lab) -> Self {
        let hosts = [0, 1, 2].map(|number| Machine::boot(lab, lab.control_plane_host(number)));
        let apis = hosts.each_ref().map(|host| host.start_api_server(lab, &[]));
        let workers = [1, 2, 3].map(|number| Machine::boot(lab, closed_worker(lab, number)));
        for api in &apis {
            eventually("the API server", || api.run("get --raw /readyz"));
        }
        let mut manifests =
            objects::namespace("demo") + &workers.iter().map(|worker| objects::node(&worker.host)).collect::<String>();
        for (name, cluster_ip, first) in SERVICES {
            let captured = service(name, &[cluster_ip]).replacen(
                r#""metadata":{"#,
                r#""metadata":{"annotations":{"hookway.dev/capture":"true"},"#,
                1,
            );
            manifests += &(captured + &slice(name, &pods(first, 0).each_ref().map(|ip| endpoint(ip))));
            for (worker, ip) in [0, 1].into_iter().flat_map(|generation| workers.iter().zip(pods(first, generation))) {
                if name == "hook" {
                    start_webhook(lab, &worker.host, name, &format!("{ip}:9443"))
                } else {
                    serve_transfers(&worker.host, &ip, name)
                }
            }
        }
        apis[0].run_on("create", &manifests).unwrap();

        thread::scope(|scope| {
            for (host, api) in hosts.iter().zip(&apis) {
                let install = format!("./hookway install host --capture webhooks --kubeconfig {}", api.kubeconfig);
                let mount = "mkdir -m 700 /var/lib/hookway; mount -t tmpfs -o size=4m,mode=700 tmpfs /var/lib/hookway";
                scope.spawn(move || host.sh(&format!("{mount}; {install}")));
            }
            for worker in &workers {
                let kubeconfig = hosts[0].kubeconfig(lab, &format!("system:node:{}", worker.host.name), "system:nodes");
                scope.spawn(move || {
                    worker.sh(&format!("install -D {kubeconfig} /var/lib/kubelet/kubeconfig; ./hookway install agent"))
                });
            }
        });
        let logger = std::fs::read_to_string(repository_file("deploy/sidecars/logger.yaml")).unwrap();
        apis[0].apply(
            &(mutating(lab, "hook") + &config_map("hookway-system", "logger", "hookway.dev/sidecar=true", &logger)),
        );
        Self { lab, hosts, apis, workers, generation: AtomicU8::new(0) }
    }

    /// The usage of the gateways, and then of the agents. A process that does not answer gets huge figures, so that the
    /// check fails.
    pub(super) fn usage(&self) -> Vec<Usage> {
        let of = |machine: &Machine, port: u16| {
            let reply = machine
                .host
                .connect(&format!("127.0.0.1:{port}"))
                .and_then(|stream| exchange(stream, "GET /metrics", ""));
            let value = |name: &str| {
                reply.as_ref().ok()?.body.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok())
            };
            let [bytes, descriptors, tasks] = ["process_resident_memory_bytes ", "process_open_fds ", "hookway_tasks "]
                .map(|name| value(name).unwrap_or(1e15) as u64);
            Usage { resident_mib: bytes >> 20, descriptors, tasks }
        };
        self.hosts
            .iter()
            .map(|host| of(host, 15020))
            .chain(self.workers.iter().map(|worker| of(worker, 15021)))
            .collect()
    }

    /// Checks that no process has found a file of its own unreadable, however it was stopped.
    pub(super) fn assert_state_opened(&self) {
        let complaints = self.hosts[0].host.sh(&format!(
            "cat {}/90-hookway* | grep -E 'cannot be read|unusable|panicked' || true",
            self.lab.path("logs")
        ));
        assert_eq!(complaints, "");
    }
}

impl Usage {
    /// Whether every process is within `slack` descriptors, `slack` tasks and 16 MiB of memory above its baseline.
    /// Memory has that allowance because it also grows with the code that has been run, which is no leak.
    pub(super) fn is_near(now: &[Self], baseline: &[Self], slack: u64) -> bool {
        now.iter().zip(baseline).all(|(now, then)| {
            now.resident_mib <= then.resident_mib + 16
                && now.descriptors <= then.descriptors + slack
                && now.tasks <= then.tasks + slack
        })
    }
}

/// The addresses of a Service's pods, one on each of the first two workers.
pub(super) fn pods(first: u8, generation: u8) -> [String; 2] {
    [1, 2].map(|worker| format!("10.244.{worker}.{}", first + generation))
}
