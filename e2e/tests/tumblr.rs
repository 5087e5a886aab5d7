//! Taking the place of tumblr's k8s-sidecar-injector, with only the image changed.

use std::os::unix::fs::symlink;
use std::path::Path;

use hookway_e2e::{ApiServerOptions, Hookway, Process, eventually, exchange, holds, objects, test};
use serde_json::json;

use crate::support::{assert_has, config_map};

#[test]
fn under_its_entrypoint_with_its_rbac_and_either_review_version_it_injects() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let kubectl = &api.kubectl;
        let host = &api.host;
        kubectl.must("-n demo create serviceaccount injector");
        kubectl.must("-n demo create role injector --verb get,list,watch --resource configmaps");
        kubectl.must("-n demo create rolebinding injector --role injector --serviceaccount demo:injector");
        let definition =
            "name: Telegraf:v1\ncontainers: [{name: telegraf, image: t}]\nenv: [{name: DC, value: '{{ dc }}'}]";
        kubectl.apply(&config_map("demo", "telegraf", "app=k8s-sidecar-injector", definition));
        lab.write("conf/volumes.yaml", "name: volumes\nvolumes: [{name: v, emptyDir: {}}]");

        // As its pod has them: a ServiceAccount, a certificate, and variables.
        host.sh(&format!(
            "mkdir -p /run/secrets/kubernetes.io/serviceaccount; cd /run/secrets/kubernetes.io/serviceaccount
             printf %s {} > token; printf demo > namespace; cp {} ca.crt",
            kubectl.must("-n demo create token injector"),
            lab.pki.ca_file
        ));
        let serving = lab.pki.issue("injector", None, &["127.0.0.1"]);
        symlink(Hookway::binary(), lab.path("entrypoint.sh")).unwrap();
        let mut command = host.command(lab.path("entrypoint.sh"));
        command.envs([
            ("KUBERNETES_SERVICE_HOST", "10.0.0.10"),
            ("KUBERNETES_SERVICE_PORT", "443"),
            ("LOG_LEVEL", "2"),
        ]);
        command.envs([("TLS_CERT_FILE", &serving.certificate_file), ("TLS_KEY_FILE", &serving.key_file)]);
        command.env("HOOKWAY_STATE_DIR", lab.path("state")).args(["-config-directory", &lab.path("conf")]);
        let injector = Process::spawn("hookway", &mut command);
        let lifecycle = |path: &str| exchange(host.connect("127.0.0.1:9000")?, &format!("GET {path}"), "");
        assert_eq!(eventually("the lifecycle port", || lifecycle("/health")).status, 200);
        eventually("its probe", || {
            host.try_sh(&format!("curl -fsS --cacert {} https://127.0.0.1:9443/health", lab.pki.ca_file))
        });

        let create = |request: &str, output: &str| {
            let pod = objects::pod("web", Some(request)).replace("hookway.dev/inject", "injector.tumblr.com/request");
            kubectl.run_on(&format!("create --dry-run=server {output}"), &pod)
        };
        let by_url = json!({"url": "https://127.0.0.1:9443/mutate", "caBundle": lab.pki.bundle()});
        for version in ["v1", "v1beta1"] {
            let summary =
                "-o jsonpath={.spec.containers[*].name}/{.spec.containers[0].env[0].value}/{.metadata.annotations.*}";
            let injected = || create("telegraf:V1", summary).unwrap();
            let _ = kubectl.run("delete mutatingwebhookconfiguration pods");
            eventually("no webhook", || holds(injected(), |summary| summary == "app//telegraf:V1"));
            let listing = format!(r#""admissionReviewVersions":["{version}"]"#);
            kubectl.apply(
                &objects::admission_webhook("Mutating", "pods", &by_url)
                    .replace(r#""admissionReviewVersions":["v1"]"#, &listing),
            );
            let summary =
                eventually(version, || holds(injected(), |summary| summary.starts_with("app telegraf/{{ dc }}/")));
            assert_has(&summary, "injected");
            assert!(create("volumes", "-o jsonpath={.spec.volumes[*].name}").unwrap().ends_with(" v"));
        }

        kubectl.must("-n demo delete configmap telegraf");
        let warning = eventually("the sidecar to go", || {
            create("telegraf:v1", "--warnings-as-errors").err().ok_or("it is there")
        });
        assert_has(&warning, r#"no sidecar was injected: there is no definition "telegraf:v1""#);
        assert_eq!(create("telegraf:v1", "-o jsonpath={.spec.containers[*].name}").unwrap(), "app");

        let metrics = lifecycle("/metrics").unwrap().body;
        for series in [
            r#"injections{status="success",reason="all_groovy",requested="telegraf:v1"}"#,
            r#"injections{status="success",reason="all_groovy",requested="volumes:latest"} 2"#,
            r#"injections{status="skipped",reason="missing_config",requested=""} 2"#,
            r#"http_api_requests_total{code="200",method="post"}"#,
            r#"http_request_duration_seconds_bucket{handler="mutate",method="post",le="0.05"}"#,
            r#"http_response_size_bytes_bucket{le="900"}"#,
            "http_in_flight_requests 1",
        ] {
            assert_has(&metrics, &format!("\n{series}"));
        }
        assert!(!injector.log().contains("WARN") && !Path::new(&lab.path("state")).exists(), "{}", injector.log());
    });
}

#[test]
fn its_flags_alone_choose_its_ways_and_an_empty_certificate_means_plain_http() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        lab.write("conf/a.yaml", "name: a");
        let flags = format!(
            "-tls-port 8080 -tls-cert-file= -config-directory {} -master-url http://127.0.0.1:1 -v=2",
            lab.path("conf")
        );
        let _injector = Hookway::start(&host, &format!("{flags} --annotation-namespace injector.lab.test"));
        let post = |body: &str| exchange(host.connect("127.0.0.1:8080")?, "POST /mutate", body);
        let pod = objects::pod("web", Some("a")).replace("hookway.dev/inject", "injector.lab.test/request");
        assert_has(
            &eventually("a reply", || post(&format!(r#"{{"request": {{"object": {}}}}}"#, &pod[4..]))).body,
            "JSONPatch",
        );

        // With no API server, a definition that it lacks may be in a ConfigMap that it has not read.
        let unknown =
            format!(r#"{{"request": {{"object": {}}}}}"#, &pod[4..].replace(r#"request":"a""#, r#"request":"b""#));
        assert_has(&post(&unknown).unwrap().body, "has not been able to read its ConfigMaps");

        let undecodable = post("{").unwrap();
        assert!(undecodable.status == 200 && undecodable.body.contains(r#""allowed":false"#));
        assert_eq!(post("").unwrap().status, 400);
        assert_eq!(host.sh("curl -s -o /dev/null -w %{http_code} -d {} http://127.0.0.1:8080/mutate"), "415");
    });
}
