//! The report on a cluster with many webhooks and many faults.

use std::io::Write;

use hookway_e2e::objects::{self, by_service, endpoint_with, service, service_with_pod, slice};
use hookway_e2e::{Hookway, Host, Lab, Pki, Webhook, eventually, test};
use serde_json::{Value, json};

use super::{DIALS_ENDPOINTS, assert_fails, call, paste, webhook_with};
use crate::support::{assert_has, cluster_with_webhook, serve};

/// Sets up thirteen faults. Returns the Services, and for each fault its name and a `clientConfig` that meets it.
fn thirteen_faults(lab: &Lab, worker: &Host) -> (String, [(&'static str, Value); 13]) {
    Webhook::start("misnamed", worker.listen("10.244.1.10:9443"), &lab.pki.issue("other", None, &["other.test"]));
    serve(worker, "10.244.1.11:9443", |mut stream| stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n"));
    let services = [
        service("empty", &["10.96.0.51"]) + &slice("empty", &[]),
        service("unready", &["10.96.0.52"])
            + &slice("unready", &[endpoint_with("10.244.1.8", json!({"ready": false}))]),
        objects::external_name("alias", "example.test"),
        service_with_pod("misnamed", "10.96.0.53", "10.244.1.10"),
        service_with_pod("plain", "10.96.0.54", "10.244.1.11"),
        service_with_pod("unrouted", "10.96.0.55", "10.245.1.7"),
    ];
    let to = |service| by_service(&lab.pki, service, "/validate");
    let mut other_port = to("hook");
    other_port["service"]["port"] = 8443.into();
    let faults = [
        ("gone", to("gone")),
        ("empty", to("empty")),
        ("unready", to("unready")),
        ("alias", to("alias")),
        ("misnamed", to("misnamed")),
        ("plain", to("plain")),
        ("unrouted", to("unrouted")),
        ("port", other_port),
        ("path", by_service(&lab.pki, "hook", "/wrong")),
        ("old", by_service(&lab.pki, "hook", "/v1beta1")),
        ("stale", by_service(&Pki::new("former"), "hook", "/validate")),
        ("unsigned", json!({"service": to("hook")["service"]})),
        ("closed", json!({"url": "https://10.0.0.21:1/", "caBundle": lab.pki.bundle()})),
    ];
    (services.concat(), faults)
}

#[test]
fn forty_webhooks_with_thirteen_causes_get_a_paragraph_for_each_cause() {
    test(|lab| {
        let (api, worker) = cluster_with_webhook(lab, DIALS_ENDPOINTS);
        let webhook = |name: &str, client_config: &Value| {
            let selector = json!({"matchLabels": {"case": name}});
            webhook_with(name, client_config, &json!({"name": format!("{name}.lab.test"), "objectSelector": selector}))
        };
        let (mut manifests, faults) = thirteen_faults(lab, &worker);
        manifests += &webhook("healthy", &by_service(&lab.pki, "hook", "/validate"));
        for (name, client_config) in &faults {
            manifests.extend([1, 2, 3].map(|number| webhook(&format!("{name}-{number}"), client_config)));
        }
        api.kubectl.run_on("create", &manifests).unwrap();
        assert_fails(&api, "closed-3", "connection refused");

        let mut doctor = Hookway::command(&api.host, &format!("doctor --kubeconfig {}", api.kubectl.kubeconfig));
        let report = String::from_utf8(doctor.env("COLUMNS", "80").output().unwrap().stdout).unwrap();
        assert_has(&report, "40 webhooks examined: 1 ok, 39 failed, 0 not tested.");
        let headings: Vec<_> = report.lines().filter(|line| line.starts_with("FAIL ")).collect();
        assert!(headings.len() == 13 && headings.iter().all(|line| line.ends_with(", 3 webhooks")), "{report}");
        // Only a flag with its value, and a command that is offered in a comment, are never broken.
        let stays_whole =
            |line: &str| line.trim_end_matches('\\').split_whitespace().count() <= 2 || line.contains(" #   ");
        let too_wide: Vec<_> = report.lines().filter(|line| line.chars().count() > 80 && !stays_whole(line)).collect();
        assert!(too_wide.is_empty(), "{too_wide:#?}");

        // This paragraph has the longest commands, and its one wrapped fix has to repair all three webhooks.
        let paragraph = report.split("\n\n").find(|text| text.starts_with("FAIL tls-unknown-ca")).unwrap();
        lab.write("ca.crt", lab.pki.pems().0);
        paste(&api, lab, paragraph.split_once("Fix:").unwrap().1);
        for name in ["stale-1", "stale-2", "stale-3"] {
            eventually("the call to work", || call(&api, name));
        }
    });
}
