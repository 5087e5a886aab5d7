//! `hookway doctor --bundle`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use hookway_e2e::{ApiServerOptions, Hookway, Host, Lab, objects, output, test};
use serde_json::{Value, json};

use crate::support::{assert_has, hosts, mutating, start_webhook, wait_for_mutation};

#[test]
fn a_bundle_has_what_a_bug_report_needs_and_no_key_token_or_proxy_password() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        let proxy = |name: &str| format!("http://user:PLANTED-{name}@127.0.0.1:9");
        let tokens = lab.write("tokens.csv", "PLANTED-in-the-kubeconfig,admin,1,system:masters\n");
        let api = lab.api_server_with(&host, ApiServerOptions::default(), |command| {
            let variables = [("HTTPS_PROXY", proxy("api")), ("NO_PROXY", ".svc,10.0.0.0/8".into())];
            command.envs(variables).env("CLOUD_CREDENTIAL", "PLANTED").arg(format!("--token-auth-file={tokens}"))
        });
        start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
        let (ca, ca_key) = lab.pki.pems();
        let with_key = mutating(lab, "hook").replace(&lab.pki.bundle(), &BASE64_STANDARD.encode(ca + &ca_key));
        api.kubectl.apply(&(objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7") + &with_key));
        api.kubectl.must("annotate mutatingwebhookconfiguration configmaps note=PLANTED");
        // This one is called through the proxy, so that the findings speak of it.
        let by_url = json!({"url": "https://policy.lab.test/"});
        api.kubectl.apply(&objects::admission_webhook("Validating", "services", &by_url));

        let config = lab.write("config.yaml", "# PLANTED in a comment\ncapture: webhooks\n");
        let flags = format!("--config {config} --kubeconfig {}", lab.kubeconfig(&host, "hookway", None));
        let mut command = Hookway::command(&host, &flags);
        command.env("http_proxy", "user:PLANTED-gateway@127.0.0.1:9").env("HOOKWAY_JOIN_TOKEN", "PLANTED");
        let _gateway = Hookway::spawn(&host, &mut command).ready();
        wait_for_mutation(&api, "hook");

        let account_token = api.kubectl.must("-n demo create token default");
        let journal =
            format!("started\n{ca_key}{account_token}\n{}\nPLANTED-api PLANTED-in-the-kubeconfig\n", proxy("log"));
        let journalctl = lab.write("bin/journalctl", format!("#!/bin/sh\ncat {}\n", lab.write("journal", journal)));
        fs::set_permissions(journalctl, fs::Permissions::from_mode(0o755)).unwrap();
        let kubeconfig = json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": "https://10.0.0.10", "certificate-authority": lab.pki.ca_file}}],
            "users": [{"name": "u", "user": {"token": "PLANTED-in-the-kubeconfig"}}],
        });
        let flags = format!("--config {config} --kubeconfig {}", lab.write("by-token", kubeconfig.to_string()));
        let read = make_bundle(lab, &host, &flags, &proxy("doctor"));

        for (name, expected) in [
            ("findings.txt", "policy.lab.test"),
            ("findings.json", "ValidatingWebhookConfiguration/services"),
            ("host/status-15020.json", "demo/hook"),
            ("host/metrics-15020.txt", "hookway_build_info"),
            ("host/settings/config.json", r#""capture": "webhooks""#),
            ("host/settings/hookway-processes.json", "http_proxy=[redacted]@127.0.0.1:9"),
            ("host/settings/kube-apiserver-processes.json", "HTTPS_PROXY=http://[redacted]@127.0.0.1:9"),
            ("host/rules/nftables.txt", "10.96.0.50"),
            ("host/logs/hookway.log", "started\n[redacted]"),
            ("cluster/status.json", "10.0.0.10:15443"),
            ("cluster/mutating-webhooks.json", "configmaps"),
            ("cluster/api-server-metrics.txt", "apiserver_admission_webhook_request_total"),
            ("contents.txt", "cluster/logs/: Hookway has no pods in hookway-system"),
        ] {
            assert_has(&read(name), expected);
        }
        serde_json::from_str::<Value>(&read("findings.json")).unwrap();

        let own_ca = api.kubectl.get("-n hookway-system secret hookway-ca").unwrap();
        let stored_key = own_ca["data"]["ca.key"].as_str().unwrap();
        let own_key = String::from_utf8(BASE64_STANDARD.decode(stored_key).unwrap()).unwrap();
        let key_lines = ca_key.lines().chain(own_key.lines());
        let everything = read("");
        for secret in key_lines.chain(account_token.trim().split('.')).chain(["PLANTED", stored_key, "LS0tLS1CRUdJTi"])
        {
            assert_eq!(everything.lines().find(|line| line.contains(secret)), None, "{secret}");
        }
    });
}

#[test]
fn without_a_cluster_a_bundle_says_what_it_lacks() {
    test(|lab| {
        let flags = format!("--kubeconfig {}", lab.path("absent"));
        let contents = make_bundle(lab, &lab.bare_worker(1), &flags, "")("contents.txt");
        let (collected, missing) = contents.split_once("Not collected:").unwrap();
        assert_has(collected, "host/rules/ip-routes.txt");
        for expected in ["findings.txt: ", "cluster/: ", "absent", "host/status: no status from 127.0.0.1:15020"] {
            assert_has(missing, expected);
        }
    });
}

#[test]
fn a_bundle_does_not_replace_a_link() {
    test(|lab| {
        let link = lab.path("link");
        std::os::unix::fs::symlink(lab.write("kept", "text"), &link).unwrap();
        let flags = format!("doctor --bundle {link} --kubeconfig {}", lab.path("absent"));
        let error = output(&mut Hookway::command(&lab.bare_worker(1), &flags)).unwrap_err();
        assert_has(&error, "it is not a regular file");
        assert_eq!(fs::read_to_string(link).unwrap(), "text");
    });
}

/// Runs the doctor. The result reads a file or a directory of its bundle, with tar.
fn make_bundle(lab: &Lab, host: &Host, flags: &str, http_proxy: &str) -> impl Fn(&str) -> String + use<> {
    let path = lab.path("bundle.tar.gz");
    let search_path = format!("{}:{}", lab.path("bin"), std::env::var("PATH").unwrap());
    let mut doctor = Hookway::command(host, &format!("doctor --bundle {path} {flags}"));
    let output = doctor.env("PATH", search_path).env("HTTP_PROXY", http_proxy).output().unwrap();
    assert_has(&String::from_utf8_lossy(&output.stderr), &format!("Wrote {path}"));
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    let host = host.clone();
    move |name| host.sh(&format!("tar -xzOf {path} hookway-bundle/{name}"))
}
