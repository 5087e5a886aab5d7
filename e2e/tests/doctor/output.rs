//! What people and scripts see. These read objects from files, so no API server tidies them.

use hookway_e2e::objects::{self, service_with_pod};
use hookway_e2e::{Hookway, Host, Lab, repository_file, test};
use serde_json::json;

use super::{case, run, service_case};
use crate::support::{assert_has, hosts, start_webhook};

fn text(host: &Host, flags: &str) -> String {
    String::from_utf8(Hookway::command(host, &format!("doctor {flags}")).output().unwrap().stdout).unwrap()
}

/// One webhook that works, and one whose ClusterIP leads nowhere.
fn world(lab: &Lab) -> (Host, String) {
    let (host, worker) = hosts(lab);
    start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
    hookway_e2e::Webhook::start(
        "policy",
        worker.listen("10.0.0.21:8443"),
        &lab.pki.issue("policy", None, &["10.0.0.21"]),
    );
    let healthy = case("policy", &json!({"url": "https://10.0.0.21:8443/validate", "caBundle": lab.pki.bundle()}));
    let broken =
        objects::admission_webhook("Validating", "deployments", &objects::by_service(&lab.pki, "hook", "/validate"));
    (
        host,
        format!(
            "--manifests {}",
            lab.write("world.yaml", healthy + &broken + &service_with_pod("hook", "10.96.0.50", "10.244.1.7"))
        ),
    )
}

#[test]
fn the_readme_shows_what_the_doctor_prints() {
    test(|lab| {
        let (host, flags) = world(lab);
        let printed = text(&host, &format!("{flags} --probe"));
        let (_, after_the_vantage) = printed.split_once("\n\n").unwrap();
        assert_has(&std::fs::read_to_string(repository_file("README.md")).unwrap(), after_the_vantage);
    });
}

#[test]
fn colour_and_progress_are_for_terminals_only() {
    test(|lab| {
        let (host, flags) = world(lab);
        let on_terminal = |variables: &str| {
            host.try_sh(&format!("{variables} script -qec '{} doctor {flags}' /dev/null", Hookway::binary().display()))
                .unwrap_err()
        };
        // With its default route, a dial takes seconds. Without, the doctor can finish before it shows any progress.
        let plain = on_terminal("NO_COLOR=1");
        assert!(plain.contains("Checking: ") && !plain.contains("\x1b[3"), "{plain:?}");
        host.remove_default_routes();
        assert!(!text(&host, &flags).contains('\x1b'));
        assert_has(&on_terminal(""), "\x1b[31mFAIL\x1b[0m");
    });
}

#[test]
fn text_from_the_cluster_stays_text() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let by_url = case("url", &json!({"url": "https://bob:s3cret@127.0.0.1:1/?token=s3cret"}));
        let flags = format!(
            "--manifests {}",
            lab.write("world.yaml", service_case(lab, "a\x1b[2J\n'; touch pasted; '") + &by_url)
        );
        let (printed, verdict) = (text(&host, &flags), run(&host, &flags));
        assert_eq!(verdict.findings.len(), 2);
        for shown in verdict
            .findings
            .iter()
            .flat_map(|finding| finding.as_object().unwrap().values())
            .map(|value| value.as_str().unwrap())
            .chain([&*printed])
        {
            assert!(!shown.contains('\x1b') && !shown.contains("s3cret"), "{shown:?}");
        }
        host.sh(&format!(
            "cd {}; kubectl() {{ :; }}\n{}\ntest ! -e pasted",
            host.folder(),
            verdict.findings[0]["fix"].as_str().unwrap()
        ));
    });
}

#[test]
fn it_exits_with_2_when_it_cannot_look() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let kubeconfig = format!("--kubeconfig {}", lab.kubeconfig(&host, "admin", None));
        for (flags, cause) in [
            (kubeconfig.clone(), "no answer from the API server"),
            (format!("{kubeconfig} --apiserver-manifest /none"), "--apiserver-manifest /none: no such file"),
            ("--kubeconfig /none".into(), "cannot use the kubeconfig /none"),
        ] {
            let verdict = run(&host, &flags);
            assert_eq!(verdict.code, 2);
            assert_has(&verdict.remarks, cause);
        }
    });
}
