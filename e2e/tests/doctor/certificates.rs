//! Faults in a webhook's certificate or in its `caBundle`.

use hookway_e2e::objects::{endpoint, service_with_pod, slice};
use hookway_e2e::{CertificateSpec, Pki, Webhook, eventually, test};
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
        assert_has(message, "at 10.244.1.8:9443 on node-1, its certificate is valid from");
        assert_has(message, "the certificate at 10.244.1.7:9443 on node-1 is in order");
        assert_has(run.fix("hook"), "leave the caBundle as it is:\n# It is at 10.244.1.8:9443");
    });
}

#[test]
fn chains_are_judged_as_the_api_server_judges_them() {
    test(|lab| {
        let (api, worker) = cluster_with_webhook(lab, DIALS_ENDPOINTS);
        let ca = CertificateSpec::new("/CN=ca", "basicConstraints=CA:TRUE");
        let leaf = CertificateSpec::new("/CN=webhook", "subjectAltName=DNS:*.demo.svc");
        let under = |root: CertificateSpec, leaf: CertificateSpec| {
            let root = root.self_signed();
            (leaf.signed_by(&root), root.pem())
        };
        let limited =
            |limit: &str| under(CertificateSpec { extensions: &format!("{}\n{limit}", ca.extensions), ..ca }, leaf);
        let small = CertificateSpec { key: "-newkey rsa:1024", flags: "-sha1", ..ca };
        let pinned = leaf.self_signed();
        let pin = pinned.pem();

        // The server sends its intermediate's expired certificate before the renewed one.
        let root = ca.self_signed();
        let old = CertificateSpec { subject: "/CN=middle", issued: "-2y", ..ca }.signed_by(&root);
        let new =
            CertificateSpec { subject: "/CN=middle", key: &format!("-key {}", old.key_file), ..ca }.signed_by(&root);
        let renewed = leaf.signed_by(&new).followed_by(&old).followed_by(&new);

        let cases = [
            ("pinned", (pinned, pin), None),
            ("renewed", (renewed, root.pem()), None),
            ("small", under(small, leaf), None),
            ("small-old", under(CertificateSpec { issued: "-2y", ..small }, leaf), Some("is after")),
            ("sha1", under(ca, CertificateSpec { flags: "-sha1", ..leaf }), Some("insecure algorithm")),
            ("constrained", limited("nameConstraints=permitted;DNS:example.com"), Some("not permitted")),
            ("for-clients", limited("extendedKeyUsage=clientAuth"), Some("incompatible key usage")),
            ("no-signing", limited("keyUsage=cRLSign"), Some("cannot sign")),
        ];
        for (number, (name, (identity, roots), symptom)) in (20..).zip(&cases) {
            Webhook::start(name, worker.listen(&format!("10.244.1.{number}:9443")), identity);
            let service = service_with_pod(name, &format!("10.96.0.{number}"), &format!("10.244.1.{number}"));
            let bundle = worker.sh(&format!("base64 -w0 {}", lab.write("roots.crt", roots)));
            api.kubectl.apply(&(service + &service_webhook(lab, name).replace(&lab.pki.bundle(), &bundle)));
            if let Some(symptom) = symptom {
                assert_fails(&api, name, symptom);
            }
        }
        for (name, ..) in cases.iter().filter(|(.., symptom)| symptom.is_none()) {
            call(&api, name).unwrap();
        }
        let run = doctor(&api.host, &api, "");
        run.assert(&[
            "constrained tls-handshake",
            "for-clients tls-handshake",
            "no-signing tls-unknown-ca",
            "sha1 tls-handshake",
            "small-old tls-expired",
        ]);
        assert_has(run.message("sha1"), "SHA-1");
        assert_has(run.message("constrained"), r#"name constraints that do not allow "*.demo.svc""#);
    });
}
