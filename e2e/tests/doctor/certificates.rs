//! Faults in a webhook's certificate or in its `caBundle`.

use hookway_e2e::objects::{endpoint, service_with_pod, slice};
use hookway_e2e::{Identity, Pki, Webhook, eventually, test};
use serde_json::json;

use super::{DIALS_ENDPOINTS, assert_fails, call, doctor, paste, service_webhook, webhook};
use crate::support::{assert_has, cluster_with_webhook};

#[test]
fn faults_in_certificates_are_told_apart_at_every_endpoint() {
    test(|lab| {
        let (api, worker) = cluster_with_webhook(lab, DIALS_ENDPOINTS);
        let dated = |name: &str, days| lab.pki.issue_dated(&format!("{name}.demo.svc"), days);
        let identities = [
            ("expired", dated("expired", [-9, -1])),
            ("early", dated("early", [1, 400])),
            ("cn-only", lab.pki.issue("cn-only.demo.svc", None, &[])),
            ("misnamed", lab.pki.issue("misnamed", None, &["misnamed.demo.svc.cluster.local"])),
            ("stranger", Pki::new("other").issue("stranger", None, &["stranger.demo.svc"])),
            ("expiring", dated("expiring", [-360, 5])),
        ];
        let mut manifests =
            webhook("no-bundle", &json!({"service": {"namespace": "demo", "name": "hook", "path": "/validate"}}));
        for (number, (name, identity)) in (20..).zip(&identities) {
            Webhook::start(name, worker.listen(&format!("10.244.1.{number}:9443")), identity);
            manifests += &service_with_pod(name, &format!("10.96.0.{number}"), &format!("10.244.1.{number}"));
            manifests += &service_webhook(lab, name);
        }
        api.kubectl.apply(&manifests);
        assert_fails(&api, "expired", "is after");
        assert_fails(&api, "early", "is before");
        assert_fails(&api, "cn-only", "x509");
        assert_fails(&api, "misnamed", "not misnamed.demo.svc");
        assert_fails(&api, "stranger", "unknown authority");
        assert_fails(&api, "no-bundle", "unknown authority");

        let mut expected = vec![
            "cn-only tls-wrong-name",
            "early tls-not-yet-valid",
            "expired tls-expired",
            "misnamed tls-wrong-name",
            "no-bundle ca-bundle-empty",
            "stranger tls-unknown-ca",
        ];
        doctor(&worker, &api, "").assert(&expected);
        // Only a dial from the API server's host shows the doctor a certificate that is still valid.
        expected.insert(3, "expiring tls-expiring?");
        let run = doctor(&api.host, &api, "");
        assert_has(run.assert(&expected).message("cn-only"), "only a common name");
        assert_has(run.message("misnamed"), "is for misnamed.demo.svc.cluster.local, not for misnamed.demo.svc");
        assert_has(run.message("stranger"), r#"is from "CN=other", and the caBundle holds "CN=cluster""#);
        lab.write("ca.crt", lab.pki.pems().0);
        paste(&api, lab, run.fix("no-bundle"));
        eventually("the fix to work", || call(&api, "no-bundle"));

        // One replica of two has kept an old certificate.
        api.kubectl.must("delete validatingwebhookconfigurations --all");
        Webhook::start("hook", worker.listen("10.244.1.8:9443"), &dated("hook", [-9, -1]));
        api.kubectl
            .apply(&(slice("hook", &[endpoint("10.244.1.7"), endpoint("10.244.1.8")]) + &service_webhook(lab, "hook")));
        let run = doctor(&api.host, &api, "");
        let message = run.assert(&["hook tls-expired"]).message("hook");
        assert!(message.contains("at 10.244.1.8:9443 on node-1") && !message.contains("10.244.1.7"), "{message}");
    });
}

#[test]
fn signatures_are_judged_as_the_api_server_judges_them() {
    test(|lab| {
        let (api, worker) = cluster_with_webhook(lab, DIALS_ENDPOINTS);
        for (number, name, bits, digest) in [(20, "small", 1024, "sha256"), (21, "sha1", 2048, "sha1")] {
            let ca = lab.path(&format!("{name}-ca"));
            let leaf = lab.path(name);
            let bundle = worker.sh(&format!(
                "new='openssl req -x509 -noenc -days 400'
                 $new -newkey rsa:{bits} -sha1 -subj /CN=ca -keyout {ca}.key -out {ca}.crt
                 $new -newkey rsa:2048 -{digest} -subj /CN={name} -keyout {leaf}.key -out {leaf}.crt \\
                   -CA {ca}.crt -CAkey {ca}.key \\
                   -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:{name}.demo.svc
                 base64 -w0 {ca}.crt"
            ));
            let identity = Identity { certificate_file: format!("{leaf}.crt"), key_file: format!("{leaf}.key") };
            Webhook::start(name, worker.listen(&format!("10.244.1.{number}:9443")), &identity);
            let service = service_with_pod(name, &format!("10.96.0.{number}"), &format!("10.244.1.{number}"));
            api.kubectl.apply(&(service + &service_webhook(lab, name).replace(&lab.pki.bundle(), &bundle)));
        }
        assert_fails(&api, "sha1", "insecure algorithm");
        call(&api, "small").unwrap();
        assert_has(doctor(&api.host, &api, "").assert(&["sha1 tls-handshake"]).message("sha1"), "SHA-1");
    });
}
