//! What people and scripts see. The objects come from files, so that no API server validates or changes them.

use hookway_e2e::objects::{self, service_with_pod};
use hookway_e2e::{Hookway, Host, Lab, repository_file, test};
use serde_json::json;

use super::{run_doctor, service_webhook, webhook};
use crate::support::{assert_has, hosts, start_webhook};

/// Runs the doctor with its default output format, and returns what it printed.
fn text_report(host: &Host, flags: &str) -> String {
    String::from_utf8(Hookway::command(host, &format!("doctor {flags}")).output().unwrap().stdout).unwrap()
}

/// The words of `text`, apart from the measured times. Those differ in each run, and so move the line breaks.
fn without_times(text: &str) -> String {
    let mut words: Vec<&str> = Vec::new();
    for word in text.split_whitespace() {
        if ["ms", "s"].contains(&word.trim_end_matches([')', ':', ',', '.'])) {
            words.pop();
        } else {
            words.push(word);
        }
    }
    words.join(" ")
}

/// Sets up one webhook that works, and one whose ClusterIP leads nowhere. Returns the host and the doctor's flags.
fn one_healthy_and_one_broken(lab: &Lab) -> (Host, String) {
    let (host, worker) = hosts(lab);
    start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
    let identity = lab.pki.issue("policy", None, &["10.0.0.21"]);
    hookway_e2e::Webhook::start("policy", worker.listen("10.0.0.21:8443"), &identity);
    let manifests = [
        webhook("policy", &json!({"url": "https://10.0.0.21:8443/validate", "caBundle": lab.pki.bundle()})),
        objects::admission_webhook("Validating", "deployments", &objects::by_service(&lab.pki, "hook", "/validate")),
        service_with_pod("hook", "10.96.0.50", "10.244.1.7"),
        objects::namespace("demo"),
    ];
    (host, format!("--manifests {}", lab.write("world.yaml", manifests.concat())))
}

#[test]
fn the_readme_shows_what_the_doctor_prints() {
    test(|lab| {
        let (host, flags) = one_healthy_and_one_broken(lab);
        let printed = text_report(&host, &format!("{flags} --probe"));
        let (_, after_the_notes) = printed.split_once("\n\n").unwrap();
        let readme = std::fs::read_to_string(repository_file("README.md")).unwrap();
        assert!(
            without_times(&readme).contains(&without_times(after_the_notes)),
            "README.md lacks:\n{after_the_notes}"
        );
    });
}

#[test]
fn colour_and_progress_are_for_terminals_only() {
    test(|lab| {
        let (host, flags) = one_healthy_and_one_broken(lab);
        let on_terminal = |variables: &str| {
            host.try_sh(&format!("{variables} script -qec '{} doctor {flags}' /dev/null", Hookway::binary().display()))
                .unwrap_err()
        };
        // With a default route, a dial takes seconds. Without one, the doctor can finish before it shows progress.
        let plain = on_terminal("NO_COLOR=1");
        assert!(plain.contains("Checking: ") && !plain.contains("\x1b[3"), "{plain:?}");
        host.remove_default_routes();
        assert!(!text_report(&host, &flags).contains('\x1b'));
        assert_has(&on_terminal(""), "\x1b[31mFAIL\x1b[0m");
    });
}

#[test]
fn names_choose_the_webhooks_and_one_that_matches_nothing_is_an_error() {
    test(|lab| {
        let (host, flags) = one_healthy_and_one_broken(lab);
        host.remove_default_routes();
        run_doctor(&host, &format!("{flags} policy")).assert(&[]);
        run_doctor(&host, &format!("{flags} demo/hook")).assert(&["deployments no-route"]);
        let mistyped = run_doctor(&host, &format!("{flags} policy polcy"));
        assert_eq!(mistyped.exit_code, 2);
        assert_has(&mistyped.remarks, r#"matches "polcy"; the cluster has deployments, policy"#);
    });
}

#[test]
fn strict_fails_on_a_webhook_that_was_not_tested() {
    test(|lab| {
        let (host, flags) = one_healthy_and_one_broken(lab);
        host.remove_default_routes();
        // With objects from files, only `--probe` makes a call.
        let exit_code = |more: &str| run_doctor(&host, &format!("{flags} policy {more}")).exit_code;
        assert_eq!(["", "--strict", "--strict --probe"].map(exit_code), [0, 1, 0]);
    });
}

#[test]
fn text_from_the_cluster_stays_text() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let by_url = webhook("url", &json!({"url": "https://bob:s3cret@127.0.0.1:1/?token=s3cret"}));
        let with_hostile_name = service_webhook(lab, "a\x1b[2J\n'; touch pasted; '");
        let flags = format!("--manifests {}", lab.write("world.yaml", with_hostile_name + &by_url));
        let printed = text_report(&host, &flags);
        let run = run_doctor(&host, &flags);
        assert_eq!(run.findings.len(), 2);
        let json_values = run.findings.iter().flat_map(|finding| finding.as_object().unwrap().values());
        for shown in json_values.map(|value| value.as_str().unwrap()).chain([printed.as_str()]) {
            assert!(!shown.contains('\x1b') && !shown.contains("s3cret"), "{shown:?}");
        }
        let fix = run.findings[0]["fix"].as_str().unwrap();
        host.sh(&format!("cd {}; kubectl() {{ :; }}\n{fix}\ntest ! -e pasted", host.dir()));
    });
}

#[test]
fn it_exits_with_2_when_it_cannot_read_the_cluster_or_a_file() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let kubeconfig = format!("--kubeconfig {}", lab.kubeconfig(&host, "admin", None));
        for (flags, cause) in [
            (kubeconfig.clone(), "no answer from the API server"),
            (format!("{kubeconfig} --apiserver-manifest /none"), "--apiserver-manifest /none: no such file"),
            ("--kubeconfig /none".into(), "cannot use the kubeconfig /none"),
        ] {
            let run = run_doctor(&host, &flags);
            assert_eq!(run.exit_code, 2);
            assert_has(&run.remarks, cause);
        }
    });
}
