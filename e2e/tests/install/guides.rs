//! Runs the commands of the guides for control-plane hosts, on machines that boot a real systemd.

use hookway_e2e::objects::{self, service_with_pod};
use hookway_e2e::{Kubectl, Lab, Machine, dns, eventually, full_test, holds, repository_file, under_load};

use crate::support::{CREATE, assert_has, closed_worker, containers, mutating, start_webhook};

const KONNECTIVITY: &str = "docs/guides/konnectivity.md";

#[test]
#[ignore = "needs root, for systemd"]
fn restarts_and_upgrades_fail_no_call_and_names_resolve_while_stopped() {
    full_test(|lab| {
        let host = Machine::boot(lab, lab.control_plane_host(0));
        let api = wait_until_ready(host.start_api_server(lab, &[]));
        let worker = worker_with_webhook(lab, &host, &api, "/var/lib/kubelet/kubeconfig");
        let _upstream = dns::Upstream::start(&worker.host, "10.0.0.21");
        let install = format!("./hookway install host --kubeconfig {}", api.kubeconfig);
        host.sh(&install);
        worker.sh("./hookway install agent");
        for (machine, unit) in [(&host, "hookway"), (&worker, "hookway-agent")] {
            assert_eq!(
                machine.sh(&format!(
                    "SYSTEMD_UNIT_PATH=/etc/systemd/system systemd-analyze verify --man=no {unit}.service 2>&1"
                )),
                ""
            );
        }
        let logger = std::fs::read_to_string(repository_file("deploy/sidecars/logger.yaml")).unwrap();
        api.apply(
            &(mutating(lab, "hook")
                + &crate::support::config_map("hookway-system", "logger", "hookway.dev/sidecar=true", &logger)),
        );

        let expect = |result: Result<String, String>, wanted: &str| {
            holds(result, |result| result.as_deref() == Ok(wanted)).map(drop).map_err(|seen| format!("{seen:?}"))
        };
        let call = || {
            expect(api.run(CREATE), "hook")?;
            expect(containers(&api, Some("logger")), "app logger")?;
            expect(Ok(dns::over_udp(&host.host, "hook.demo.svc.", "A")), "NoError 10.32.0.50")
        };
        eventually("every call to work", call);
        let main_pid = || host.sh("systemctl show --property MainPID hookway");
        let first_pid = main_pid();
        assert!(!host.sh(&install).contains("write /") && main_pid() == first_pid, "a repeat changes nothing");
        under_load(call, || {
            host.sh("systemctl restart hookway");
            assert_has(
                &host.sh(&format!("cp hookway newer; echo >> newer; {}", install.replace("./hookway", "./newer"))),
                "restart hookway",
            );
            assert_has(&worker.sh("./newer install agent"), "restart hookway-agent");
        });

        // systemd's file descriptor store keeps the old listener open until a process with the new settings closes it.
        host.sh("echo 'admin-listen: 0.0.0.0:15020' >> /etc/hookway/config.yaml; systemctl restart hookway");
        host.host.connect("10.0.0.10:15020").unwrap();
        assert_has(&host.sh("getent hosts hook.demo.svc; getent ahostsv4 example.test"), "10.32.0.50");
        assert_has(&host.sh("systemctl stop hookway; timeout 2 getent ahostsv4 other.example.test"), "10.0.0.21");

        // A start that fails takes Hookway out of the resolver, and does not stop an uninstall.
        host.sh("echo 'no-such-key: 1' >> /etc/hookway/config.yaml");
        assert_has(&host.try_sh(&format!("{install} --capture webhooks")).unwrap_err(), "did not start");
        assert_eq!(host.sh("grep ^nameserver /etc/resolv.conf"), "nameserver 10.0.0.21");
        host.sh(&format!("./hookway uninstall --purge --kubeconfig {}; test ! -e /etc/hookway", api.kubeconfig));
        assert!(api.run("get mutatingwebhookconfiguration hookway-injector").is_err());
    });
}

#[test]
#[ignore = "needs root, for systemd"]
fn the_konnectivity_guide_moves_an_api_server_to_the_egress_socket() {
    full_test(|lab| {
        let host = Machine::boot(lab, lab.control_plane_host(0));
        let our_config = std::fs::read_to_string(repository_file("deploy/egress-selector.yaml")).unwrap();
        let their_config = lab.write(
            "konnectivity.yaml",
            our_config.replace("HTTPConnect", "GRPC").replace("hookway/egress", "konnectivity"),
        );
        let api =
            wait_until_ready(host.start_api_server(lab, &[&format!("--egress-selector-config-file={their_config}")]));
        let worker = worker_with_webhook(lab, &host, &api, "/etc/kubernetes/kubelet.conf");
        host.sh(&format!("install -D {} /etc/kubernetes/admin.conf", api.kubeconfig));

        assert_has(
            &host.follow(KONNECTIVITY, "Install beside it", 0),
            &format!("in place of the one that names {their_config}"),
        );
        worker.follow(KONNECTIVITY, "Install beside it", 1);
        api.apply(&mutating(lab, "hook"));
        host.follow(KONNECTIVITY, "Switch", 0);
        eventually("the webhook", || holds(api.run(CREATE), |result| result.as_deref() == Ok("hook"))).unwrap();
        host.follow(KONNECTIVITY, "Switch", 1);

        assert_has(
            &host.sh("hookway uninstall --purge"),
            "warning: the API server still points at Hookway's egress socket",
        );
        assert_eq!(host.sh("ls /etc/hookway"), "egress-selector.yaml");
        assert_eq!(api.must("-n hookway-system get secrets,configmaps -o name"), "");
    });
}

pub(super) fn wait_until_ready(api: Kubectl) -> Kubectl {
    eventually("the API server", || api.run("get --raw /readyz"));
    api
}

/// Boots a worker that no control-plane host can reach. It runs the pod of the Service `demo/hook`, and has a kubelet's
/// credentials at the path `kubeconfig`.
pub(super) fn worker_with_webhook(lab: &Lab, host: &Machine, api: &Kubectl, kubeconfig: &str) -> Machine {
    let worker = Machine::boot(lab, closed_worker(lab, 1));
    worker.sh(&format!("install -D {} {kubeconfig}", host.kubeconfig(lab, "system:node:node-1", "system:nodes")));
    start_webhook(lab, &worker.host, "hook", "10.244.1.7:9443");
    let service = service_with_pod("hook", "10.32.0.50", "10.244.1.7");
    api.run_on("create", &(objects::namespace("demo") + &objects::node(&worker.host) + &service)).unwrap();
    worker
}
