//! The .deb and the .rpm, as dpkg and rpm see them on a machine that runs systemd.

use hookway_e2e::{Hookway, Lab, Machine, build_deb, eventually, full_test, guide_block, repository_file};

use crate::support::assert_has;

const GUIDE: &str = "docs/guides/getting-hookway.md";
const PACKAGED: &str = "/usr/bin/hookway";
const COPY: &str = "/usr/local/bin/hookway";

#[test]
#[ignore = "needs root, for systemd"]
fn a_host_runs_the_deb_through_an_upgrade_until_it_is_uninstalled() {
    full_test(|lab| {
        let build = |version: &str| drop(build_deb(lab, version));
        let install = guide_block(GUIDE, "Install a package", 0);
        install_upgrade_and_remove(lab, build, &install, "dpkg --verify hookway", &guide_block(GUIDE, "Remove", 1));
    });
}

#[test]
#[ignore = "needs root, for systemd"]
fn a_host_runs_the_rpm_through_an_upgrade_until_it_is_uninstalled() {
    full_test(|lab| {
        let builder = lab.bare_worker(1);
        let build = |version: &str| {
            builder.sh(&format!(
                "cd {}; cp {} binary; echo {version} >> binary
                 COMPRESSION=none {} binary {version} hookway-{version}.rpm",
                lab.path("home"),
                Hookway::binary().display(),
                repository_file("deploy/packaging/rpm.sh"),
            ));
        };
        // The machine's rpm database is empty, so nothing in it provides /bin/sh.
        let install = guide_block(GUIDE, "Install a package", 1).replace("rpm -U", "rpm --nodeps -U");
        let verify = "rpm --verify --nodeps hookway";
        install_upgrade_and_remove(lab, build, &install, verify, &guide_block(GUIDE, "Remove", 2));
    });
}

#[test]
#[ignore = "needs root, for systemd"]
fn a_host_moves_from_a_copy_to_the_package_and_back() {
    const MOVE: &str = "Move between a copy and the package";
    full_test(|lab| {
        let host = control_plane_host(lab);
        host.sh("./hookway install host");
        let settings = || host.sh("cat /etc/hookway/config.yaml /etc/hookway/kubeconfig");
        let first_settings = settings();

        build_deb(lab, "0.1.0");
        assert_has(&host.follow(GUIDE, "Install a package", 0), "sudo /usr/bin/hookway install host");
        assert_eq!(running_binary(&host), COPY);
        assert_has(&host.sh("/usr/bin/hookway install host --dry-run"), &format!("would remove {COPY}"));
        host.follow(GUIDE, MOVE, 0);
        assert_eq!(running_binary(&host), PACKAGED);
        assert_eq!(host.sh("command -v hookway"), PACKAGED);

        assert_has(&host.follow(GUIDE, MOVE, 1), "upgrades of the package do not change");
        host.follow(GUIDE, "Remove", 1);
        host.sh("systemctl restart hookway");
        assert_eq!(running_binary(&host), COPY);
        assert_eq!(settings(), first_settings);

        host.follow(GUIDE, "Remove", 0);
        host.sh(&format!("test ! -e {COPY}"));
    });
}

/// Follows the guide with one package manager. `build` packs a version into the machine's working directory, and
/// `verify` prints nothing while the package's files are as it installed them.
fn install_upgrade_and_remove(lab: &Lab, build: impl Fn(&str), install: &str, verify: &str, remove: &str) {
    let host = control_plane_host(lab);
    let packages_files = || host.sh("find /usr/bin /usr/share/man /usr/share/doc -maxdepth 2 -name '*hookway*'");
    let units = || host.sh("systemctl list-units --all --plain --no-legend 'hookway*'; ls -R /etc/systemd/system");
    let files_before = packages_files();
    let units_before = units();

    build("0.1.0-rc.1");
    host.sh(install);
    assert_eq!(units(), units_before);
    assert_has(&host.sh("kubectl hookway doctor"), "0 errors");
    assert_has(&host.sh("MANWIDTH=200 man hookway"), "--dns-listen");
    assert_has(&host.sh("MANWIDTH=200 man hookway-install-host"), "--egress");
    let complete = r#". /usr/share/bash-completion/completions/hookway
        COMP_WORDS=(hookway doc) COMP_CWORD=1; _hookway hookway doc hookway; echo "${COMPREPLY[@]}""#;
    assert_eq!(host.sh(&format!("bash -c '{complete}'")), "doctor");

    assert_has(&host.sh("hookway install host"), "sudo hookway install agent");
    assert_eq!(running_binary(&host), PACKAGED);
    host.sh(&format!("test ! -e {COPY}"));

    host.sh("rm hookway?0.1.0*");
    build("0.1.0");
    let upgraded = host.sh(&format!("exec 2>&1; {install}"));
    assert_has(&upgraded, "hookway.service was not restarted");
    assert!(!upgraded.contains("downgrading"), "{upgraded}");
    assert_has(&running_binary(&host), "(deleted)");
    host.follow(GUIDE, "Upgrade", 0);
    assert_eq!(running_binary(&host), PACKAGED);

    assert_has(&host.try_sh(remove).unwrap_err(), "sudo hookway uninstall");
    host.sh("systemctl restart hookway");

    host.follow(GUIDE, "Remove", 0);
    assert_eq!(host.sh(verify), "");
    host.sh(remove);
    assert_eq!(packages_files(), files_before);
}

/// Boots a machine that can install packages, with an API server whose kubeconfig Hookway finds by itself.
fn control_plane_host(lab: &Lab) -> Machine {
    let host = Machine::boot(lab, lab.control_plane_host(0));
    host.allow_packages();
    let api = host.start_api_server(lab, &[]);
    eventually("the API server", || api.run("get --raw /readyz"));
    host.sh(&format!("install -D {} /etc/kubernetes/admin.conf", api.kubeconfig));
    host
}

/// The file from which the process of the host's unit was started, as the kernel names it.
fn running_binary(host: &Machine) -> String {
    host.sh("readlink /proc/$(systemctl show --property MainPID --value hookway)/exe")
}
