//! Starting the process: what an operator sees when something is wrong, and without privileges.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use hookway_e2e::{Hookway, Host, Inbound, objects, output, repository_file, test};
use serde_json::Value;

use crate::support::{SERVICE, assert_has, reach, serve_name};

#[test]
fn each_mistake_ends_in_one_clear_line() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let good = format!("--manifests {}", lab.write("good.yaml", ""));
        let file = |name: &str, text: &str| lab.write(name, text);
        let _taken = host.listen("127.0.0.1:7000");
        let kubeconfig = std::fs::read_to_string(lab.kubeconfig(&host, "hookway", None)).unwrap();
        file("half-ca/ca.crt", "precious");
        for (flags, expected) in [
            ("--role gateway".into(), "[possible values: all, dns, proxy, injector, agent]"),
            ("--capture-port 15001".into(), "15001 is not in 1..1024"),
            (String::new(), "no cluster to connect to; give --kubeconfig FILE"),
            ("--config /none".into(), "--config /none: no such file"),
            ("--kubeconfig /none".into(), "cannot use the kubeconfig /none: no such file"),
            (format!("--kubeconfig {}", file("k1", "users: [{client-key-data: SECRET}\nx")), "line 1"),
            (format!("--kubeconfig {}", file("k2", "apiVersion: v1\nkind: Config")), "it has no contexts"),
            (format!("--kubeconfig {}", file("k3", &kubeconfig.replace(".key", ".gone"))), ".gone"),
            (format!("--kubeconfig {}", file("k4", &kubeconfig.replace("https", "ftp"))), "not an https:// URL"),
            ("--manifests /none".into(), "--manifests /none: no such file or directory"),
            (format!("--manifests {}", file("m1", "a: 1\n b: 2")), "line 2"),
            (
                format!("--manifests {}", file("m2", &objects::service("a\n\x1b", &["x"]))),
                r"Service demo/a\n\u{1b}: metadata",
            ),
            (format!("{good} --sidecar-dir /none"), "--sidecar-dir /none: no such file or directory"),
            (format!("{good} --ca-dir {}", lab.path("half-ca")), "ca.key is missing; restore it"),
            (format!("{good} --dns-listen 127.0.0.1:7000"), "in use; stop what holds it, or set --dns-listen"),
            (format!("{good} --admin-listen 10.0.0.99:1"), "this host has no such address; set --admin-listen"),
            (format!("{good} --egress-socket {}", lab.path("good.yaml")), "something other than a socket"),
            (format!("{good} --role dns --dns-listen off"), "every listener of the chosen roles is off"),
        ] {
            assert_fails(Hookway::command(&host, &format!("--log-level error {flags}")), expected);
        }
        for (flags, expected) in [
            ("--dns-listen 127.0.0.1:53", "permission denied; run as root, or set --dns-listen"),
            ("--capture webhooks", "capture needs root, or CAP_NET_ADMIN and CAP_NET_BIND_SERVICE"),
        ] {
            assert_fails(unprivileged(&host, &format!("--log-level error {good} {flags}")), expected);
        }

        let mut in_latin_1 = Hookway::command(&host, &good);
        in_latin_1.env("HOOKWAY_CA_DIR", OsStr::from_bytes(b"/srv/cl\xe9s"));
        assert_fails(in_latin_1, "HOOKWAY_CA_DIR: its value is not UTF-8");

        let _running = Hookway::start(&host, &good).ready();
        let second = format!("{good} --role proxy --admin-listen off");
        assert_fails(Hookway::command(&host, &second), "/run/hookway/egress.sock: it is in use");
    });
}

#[test]
fn it_runs_from_manifests_with_no_cluster_and_no_privilege() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        host.sh("chmod 555 /run/hookway");
        serve_name(&host, "127.0.0.1:9000", "local");
        let manifests = objects::service_with_pod("hook", "10.96.0.50", "127.0.0.1").replace("9443", "9000");
        let mut command = unprivileged(&host, &format!("--manifests {}", lab.write("world.yaml", manifests)));
        let hookway = Hookway::spawn(&host, command.env("HOOKWAY_LOG_FORMAT", "json")).ready();

        let listeners = &hookway.status()["listeners"];
        assert_eq!(listeners["dns"], "127.0.0.153:1053");
        host.sh(&format!(
            "chmod 755 /run/hookway; ln -s {} /run/hookway/",
            listeners["egressSocket"].as_str().unwrap()
        ));
        assert_eq!(reach(&hookway, Inbound::EgressSocket, SERVICE).unwrap(), "local");

        let lines: Vec<Value> = hookway.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(lines.iter().filter(|line| line["level"] == "WARN").count(), 2, "one line for each move");
    });
}

#[test]
fn the_shipped_configuration_starts_with_the_units_capabilities() {
    test(|lab| {
        let (api, _worker) = crate::support::cluster_with_webhook(lab, Default::default());
        api.host.remove_default_routes();
        api.kubectl.must("-n demo annotate service hook hookway.dev/capture=true");
        let unit = std::fs::read_to_string(repository_file("deploy/hookway.service")).unwrap();
        let granted = unit.lines().find_map(|line| line.strip_prefix("CapabilityBoundingSet=")).unwrap();
        let config = std::fs::read_to_string(repository_file("deploy/config.yaml"))
            .unwrap()
            .replace("/etc/hookway/kubeconfig", &lab.kubeconfig(&api.host, "hookway", None))
            .replace("/etc/hookway/sidecars", &repository_file("deploy/sidecars"));

        let capabilities = granted.to_lowercase().replace("cap_", ",+").replace(' ', "");
        let flags = format!("--config {}", lab.write("config.yaml", config));
        let hookway = Hookway::spawn(&api.host, &mut with_capabilities(&api.host, &capabilities, &flags)).ready();
        hookway.dial(Inbound::Capture, SERVICE).unwrap();
        assert!(!hookway.log().contains("WARN"), "{}", hookway.log());
    });
}

#[test]
fn the_flag_reference_is_what_the_binary_prints() {
    fn section(command: &str) -> String {
        let help =
            output(Command::new(Hookway::binary()).args(command.split(' ').skip(1)).arg("-h").env("COLUMNS", "118"))
                .unwrap();
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        let names = listed
            .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
            .filter(|name| !["", "help"].contains(name));
        // A subcommand repeats the global flags, under their headings.
        let own = if command.contains(' ') { help.split("\n\nCluster:").next().unwrap() } else { &help };
        format!("\n## {command}\n\n```text\n{own}\n```\n")
            + &names.map(|name| section(&format!("{command} {name}"))).collect::<String>()
    }
    let path = repository_file("docs/reference/flags.md");
    let page = format!("# Flags\n\nMade from the binary by `make flags`.\n{}", section("hookway"));
    if hookway_e2e::setting("LAB_REWRITE") == Some(true) {
        std::fs::write(&path, &page).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == page, "run `make flags`");
}

fn unprivileged(host: &Host, flags: &str) -> Command {
    with_capabilities(host, "", flags)
}

fn with_capabilities(host: &Host, capabilities: &str, flags: &str) -> Command {
    let mut command = host.command("setpriv");
    command
        .args([&format!("--bounding-set=-all{capabilities}"), "--inh-caps=-all", "--no-new-privs"])
        .arg(Hookway::binary());
    command.args(["--state-dir", &host.dir()]).args(flags.split_whitespace());
    command
}

#[track_caller]
fn assert_fails(mut command: Command, expected: &str) {
    let printed = output(&mut command).unwrap_err();
    assert_has(&printed, expected);
    assert!(
        printed.starts_with("hookway: ") && !printed.contains(['\n', '\x1b']) && !printed.contains("SECRET"),
        "{printed}"
    );
}
