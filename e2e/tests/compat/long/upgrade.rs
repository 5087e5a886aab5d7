//! Upgrading a release's host and worker by `install`, under a real systemd.

use hookway_e2e::objects::{self, service_with_pod};
use hookway_e2e::{Kubectl, Lab, Machine, dns, eventually, full_test, holds, under_load};
use serde_json::Value;

use crate::compat::version::Version;
use crate::support::{CREATE, closed_worker, config_map, containers, mutating, start_webhook};

#[test]
#[ignore = "run by `make compat`"]
fn upgrading_the_host_first_fails_no_call() {
    full_test(|lab| {
        let cluster = Cluster::with_the_release(lab);
        cluster.fails_no_call(|| {
            cluster.install_host(&Version::current());
            cluster.restart_both();
            cluster.install_agent(&Version::current());
        });
    });
}

#[test]
#[ignore = "run by `make compat`"]
fn upgrading_the_agent_first_fails_no_call() {
    full_test(|lab| {
        let cluster = Cluster::with_the_release(lab);
        cluster.fails_no_call(|| {
            cluster.install_agent(&Version::current());
            cluster.restart_both();
            cluster.install_host(&Version::current());
        });
    });
}

#[test]
#[ignore = "run by `make compat`"]
fn an_upgrade_keeps_the_ca_the_settings_and_both_identities() {
    const COPIED_NAMESERVERS: &str = "dns-upstream:\n- \"10.0.0.21\"\n";
    full_test(|lab| {
        let cluster = Cluster::with_the_release(lab);
        cluster.host.sh("echo 'log-format: json' >> /etc/hookway/config.yaml");
        let kept = || {
            [
                status(&cluster.host, 15020)["certificates"]["ca"].to_string(),
                cluster.host.sh("cat /etc/hookway/config.yaml /etc/hookway/kubeconfig").replace(COPIED_NAMESERVERS, ""),
                status(&cluster.worker, 15021)["agent"]["certificateExpires"].to_string(),
            ]
        };
        let before = kept();
        assert!(!before.contains(&"null".into()), "{before:?}");
        cluster.upgrade();
        assert_eq!(kept(), before);
        assert!(!cluster.host.sh("cat /etc/hookway/config.yaml").contains("dns-upstream"));
    });
}

#[test]
#[ignore = "run by `make compat`"]
fn an_uninstall_after_an_upgrade_leaves_each_machine_as_it_was_before_the_release() {
    full_test(|lab| {
        let cluster = Cluster::boot(lab);
        let files = || [cluster.host.files(), cluster.worker.files()];
        let before = files();
        cluster.install_the_release();
        cluster.upgrade();
        cluster.worker.sh("hookway uninstall");
        cluster.host.sh(&format!("hookway uninstall --kubeconfig {}", cluster.api.kubeconfig));
        assert_eq!(files(), before);
    });
}

/// A control-plane host, and a worker that it cannot reach, with the pod of a webhook.
struct Cluster {
    host: Machine,
    worker: Machine,
    api: Kubectl,
}

impl Cluster {
    fn with_the_release(lab: &Lab) -> Self {
        let cluster = Self::boot(lab);
        cluster.install_the_release();
        cluster
    }

    fn boot(lab: &Lab) -> Self {
        let host = Machine::boot(lab, lab.control_plane_host(0));
        let api = host.start_api_server(lab, &[]);
        let worker = Machine::boot(lab, closed_worker(lab, 1));
        let kubelet = host.kubeconfig(lab, "system:node:node-1", "system:nodes");
        worker.sh(&format!("install -D {kubelet} /var/lib/kubelet/kubeconfig"));
        start_webhook(lab, &worker.host, "hook", "10.244.1.7:9443");
        eventually("the API server", || api.run("get --raw /readyz"));
        let world = [
            objects::namespace("demo"),
            objects::node(&worker.host),
            service_with_pod("hook", "10.32.0.50", "10.244.1.7"),
            mutating(lab, "hook"),
        ];
        api.run_on("create", &world.concat()).unwrap();
        Self { host, worker, api }
    }

    fn install_the_release(&self) {
        let release = Version::released();
        self.install_host(&release);
        self.install_agent(&release);
        let logger = std::fs::read_to_string(release.file("deploy/sidecars/logger.yaml")).unwrap();
        self.api.apply(&config_map("hookway-system", "logger", "hookway.dev/sidecar=true", &logger));
        eventually("every call to work", || self.call_every_role());
    }

    fn upgrade(&self) {
        self.install_host(&Version::current());
        self.install_agent(&Version::current());
        eventually("every call to work", || self.call_every_role());
    }

    fn install_host(&self, version: &Version) {
        self.host.sh(&format!("{} install host --kubeconfig {}", version.binary.display(), self.api.kubeconfig));
        assert_runs(&self.host, "hookway", version);
    }

    fn install_agent(&self, version: &Version) {
        self.worker.sh(&format!("{} install agent", version.binary.display()));
        assert_runs(&self.worker, "hookway-agent", version);
    }

    fn restart_both(&self) {
        self.host.sh("systemctl restart hookway");
        eventually("the agent to return", || {
            holds(status(&self.host, 15020), |status| status["proxy"]["agents"][0]["node"] == "node-1")
        });
        self.worker.sh("systemctl restart hookway-agent");
    }

    #[track_caller]
    fn fails_no_call(&self, disturb: impl FnOnce()) {
        under_load(|| self.call_every_role(), disturb);
    }

    fn call_every_role(&self) -> Result<(), String> {
        holds(self.api.run(CREATE)?, |webhook| webhook == "hook")?;
        holds(containers(&self.api, Some("logger"))?, |names| names == "app logger")?;
        holds(dns::over_udp(&self.host.host, "hook.demo.svc.", "A"), |answer| answer == "NoError 10.32.0.50")?;
        Ok(())
    }
}

/// Fails unless the unit's process runs that version's binary.
#[track_caller]
fn assert_runs(machine: &Machine, unit: &str, version: &Version) {
    machine
        .sh(&format!("cmp {} /proc/$(systemctl show --value --property MainPID {unit})/exe", version.binary.display()));
}

fn status(machine: &Machine, port: u16) -> Value {
    serde_json::from_str(&machine.sh(&format!("hookway status -o json --admin-listen 127.0.0.1:{port}"))).unwrap()
}
