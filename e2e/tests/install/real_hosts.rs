//! Installs on hosts that differ from the lab's own: in systemd's age, in resolv.conf, or in their distribution.

use std::fs;
use std::os::unix::fs::MetadataExt;

use hookway_e2e::{
    ApiServer, ApiServerOptions, Hookway, Lab, Machine, dns, eventually, full_test, holds, output, repository_file,
    test,
};
use rustix::fs::{XattrFlags, getxattr, setxattr};

use super::guides::{wait_until_ready, worker_with_webhook};
use crate::support::{CREATE, assert_has, mutating};

/// The calls that systemd 252 has in `@system-service` on a 64-bit machine, and RHEL 8's systemd 239 does not.
const MISSING_ON_RHEL_8: &str = "rseq clone3 close_range epoll_pwait2 faccessat2 fchmodat2 futex_waitv io_pgetevents \
    io_uring_enter io_uring_register io_uring_setup openat2 pidfd_open pidfd_send_signal process_madvise \
    set_mempolicy_home_node";
const THREE_NAMESERVERS: &str = "nameserver 10.0.0.2\nnameserver fe80::1%eth0\nnameserver 10.0.0.4\n";

#[test]
#[ignore = "needs root, for systemd"]
fn both_units_carry_a_call_under_the_system_call_filter_of_rhel_8() {
    full_test(|lab| {
        let host = Machine::boot(lab, lab.control_plane_host(0));
        let api = wait_until_ready(host.start_api_server(lab, &[]));
        let worker = worker_with_webhook(lab, &host, &api, "/var/lib/kubelet/kubeconfig");
        let units = [(&host, "hookway"), (&worker, "hookway-agent")];
        let drop_in = |unit: &str| format!("/etc/systemd/system/{unit}.service.d/rhel-8.conf");
        for (machine, unit) in units {
            let filter = lab.write("filter", format!("[Service]\nSystemCallFilter=~{MISSING_ON_RHEL_8}\n"));
            machine.sh(&format!("install -D {filter} {}", drop_in(unit)));
        }
        host.sh(&format!("./hookway install host --capture webhooks --kubeconfig {}", api.kubeconfig));
        worker.sh("./hookway install agent");
        api.apply(&mutating(lab, "hook"));
        eventually("the webhook", || holds(api.run(CREATE), |result| result.as_deref() == Ok("hook"))).unwrap();
        assert_eq!(dns::over_udp(&host.host, "hook.demo.svc.", "A"), "NoError 10.32.0.50");

        // The filter is in force: with systemd's default action, it kills each unit with SIGSYS.
        for (machine, unit) in units {
            assert_eq!(machine.sh(&format!("systemctl show --property NRestarts --value {unit}")), "0");
            let status = machine.sh(&format!(
                "printf 'SystemCallErrorNumber=\\nRestart=no\\nLimitCORE=0\\n' >> {}; systemctl daemon-reload
                 systemctl restart {unit} || systemctl show --property ExecMainStatus --value {unit}",
                drop_in(unit)
            ));
            assert_eq!(status, "31", "{unit}");
        }
    });
}

#[test]
#[ignore = "needs root, to set a label and an owner"]
fn resolv_conf_keeps_its_selinux_label_and_its_owner() {
    const LABEL: &[u8] = b"system_u:object_r:net_conf_t:s0\0";
    full_test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let path = lab.write("root/etc/resolv.conf", "nameserver 10.0.0.2\n");
        setxattr(&path, "security.selinux", LABEL, XattrFlags::empty()).unwrap();
        std::os::unix::fs::chown(&path, Some(101), Some(102)).unwrap();
        for (command, has_hookway) in [("install host --capture off", true), ("uninstall", false)] {
            let inode = fs::metadata(&path).unwrap().ino();
            run_under_root(lab, &api, command);
            assert_eq!(fs::read_to_string(&path).unwrap().contains("127.0.0.153"), has_hookway);
            let mut label = [0_u8; LABEL.len()];
            getxattr(&path, "security.selinux", &mut label[..]).unwrap();
            assert_eq!(label, LABEL);
            let metadata = fs::metadata(&path).unwrap();
            assert_eq!([metadata.uid(), metadata.gid()], [101, 102]);
            assert_ne!(metadata.ino(), inode, "a reader never sees half a file");
        }
    });
}

#[test]
fn a_fourth_nameserver_is_not_added_for_a_kubelet_to_drop() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let install = || run_under_root(lab, &api, "install host --capture off");
        let path = lab.write("root/etc/resolv.conf", THREE_NAMESERVERS);
        let resolv_conf = || fs::read_to_string(&path).unwrap();
        assert_has(&install(), "10.0.0.4 is not asked while Hookway is stopped");
        run_under_root(lab, &api, "uninstall");

        lab.write("root/var/lib/kubelet/config.yaml", "");
        assert_has(&install(), "the kubelet would keep 10.0.0.4 from pods");
        assert_eq!(resolv_conf(), THREE_NAMESERVERS);

        // The remedy that it printed works.
        fs::write(&path, THREE_NAMESERVERS.replace("nameserver 10.0.0.4\n", "")).unwrap();
        assert!(!install().contains("from pods"));
        assert_has(&resolv_conf(), "nameserver 10.0.0.10\nnameserver 10.0.0.2\n");

        // An upgrade does not take away names that webhooks may depend on by now.
        fs::write(&path, resolv_conf() + "nameserver 10.0.0.4\n").unwrap();
        assert_has(&install(), "so the kubelet keeps 10.0.0.4 from pods");
        assert_has(&resolv_conf(), "nameserver 10.0.0.10\n");
    });
}

#[test]
#[ignore = "needs root, for systemd"]
fn each_kubeconfig_in_the_manuals_table_of_distributions_is_found() {
    full_test(|lab| {
        let host = Machine::boot(lab, lab.control_plane_host(0));
        let api = wait_until_ready(host.start_api_server(lab, &[]));
        let kubelet = host.kubeconfig(lab, "system:node:cp-0", "system:nodes");
        // Keep the files that this test writes off the real machine.
        let hookway = lab.path("hookway");
        host.sh(&format!("cp hookway {hookway}; mount -t tmpfs tmpfs /var; mount -t tmpfs tmpfs /root"));

        let page = fs::read_to_string(repository_file("docs/reference/distributions.md")).unwrap();
        // The rows of that table are those with two paths side by side.
        let rows = page.lines().map(|row| row.split('`').collect::<Vec<_>>());
        let rows: Vec<_> =
            rows.filter(|parts| parts.len() == 5 && parts[0].starts_with('|') && parts[2] == " | ").collect();
        assert_eq!(rows.len(), 6);
        for row in rows {
            let printed = host.sh(&format!(
                "install -D {admin} {0}; install -D {kubelet} {1}; unset KUBECONFIG
                 {hookway} doctor; {hookway} install agent --dry-run; rm {0} {1}",
                row[1],
                row[3],
                admin = api.kubeconfig,
            ));
            assert_has(&printed, "0 errors");
            assert_has(&printed, "would write /etc/systemd/system/hookway-agent.service");
        }
    });
}

/// Runs `hookway COMMAND` as an administrator, with the lab's directory `root` as its `--root`.
#[track_caller]
fn run_under_root(lab: &Lab, api: &ApiServer, command: &str) -> String {
    let flags = format!("--kubeconfig {} {command} --root {}", api.kubectl.kubeconfig, lab.path("root"));
    output(&mut Hookway::command(&api.host, &flags)).unwrap()
}
