//! `hookway inject`.

use hookway_e2e::{ApiServerOptions, Hookway, Host, Lab, objects, repository_file, test};

use crate::support::{assert_has, config_map};

const MANIFESTS: &str = "\u{feff}# Saved on Windows.\r
---\r
kind: ConfigMap\r
apiVersion: v1\r
metadata: {name: settings, namespace: demo}\r
data: {zebra: 'yes', apple: '0644', time: '12:30', tag: '1e3', script: \"a\\n  b\\n\"}\r
---\r
{kind: ConfigMap, apiVersion: v1, metadata: {name: tabs, namespace: demo}, data: {make: \"\\ta\\nb\\n\"}}\r
---\r
---\r
apiVersion: batch/v1\r
kind: CronJob\r
metadata: {name: nightly, namespace: demo}\r
spec:\r
  schedule: '@daily'\r
  jobTemplate:\r
    spec:\r
      template:\r
        metadata:\r
          annotations: {hookway.dev/inject: 'logger,mesh-proxy', mesh.example/intercept: on, \
                        mesh.example/skip-ports: '22,25'}\r
        spec:\r
          restartPolicy: Never\r
          containers: [{name: app, image: app, env: [{name: PORT, value: 8080}]}]\r
";

#[test]
fn its_output_is_accepted_by_the_api_server_and_needs_no_second_pass() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let file = lab.write("manifests.yaml", format!("{MANIFESTS}{}", objects::pod("plain", None)));
        let injected = inject(&api.host, &format!("-f - < {file}")).unwrap();
        assert!(
            injected.starts_with("---\nkind: ConfigMap\napiVersion: v1\n")
                && injected.find("zebra") < injected.find("apple")
        );
        let again = lab.write("injected.yaml", format!("{injected}\n"));
        assert_eq!(inject(&api.host, &format!("-f {again}")).unwrap(), injected);

        api.kubectl.must(&format!("create -f {again}"));
        let data = &api.kubectl.get("-n demo configmap settings").unwrap()["data"];
        assert_eq!(
            ["zebra", "apple", "time", "tag", "script"].map(|key| &data[key]),
            ["yes", "0644", "12:30", "1e3", "a\n  b\n"]
        );
        assert_eq!(api.kubectl.get("-n demo configmap tabs").unwrap()["data"]["make"], "\ta\nb\n");
        let stored =
            &api.kubectl.get("-n demo cronjob nightly").unwrap()["spec"]["jobTemplate"]["spec"]["template"]["spec"];
        assert_eq!(
            stored["initContainers"][0]["args"],
            serde_json::json!(["intercept", "--mode=on", "--skip-port=22", "--skip-port=25"])
        );
        assert_eq!([&stored["containers"][0]["env"][0]["value"], &stored["containers"][1]["name"]], ["8080", "logger"]);

        assert_eq!(
            inject(&api.host, &format!("--explain -f {file} 2>&1")).unwrap().lines().collect::<Vec<_>>(),
            [
                "warning: CronJob demo/nightly: the sidecar \"logger\" may keep this pod from finishing; \
                 set hookway.dev/native: \"true\"",
                "CronJob demo/nightly: injected with logger:latest, mesh-proxy:latest",
                "Pod demo/plain: not injected, because it has no hookway.dev/inject annotation, \
                 and its namespace has no default",
            ]
        );
    });
}

#[test]
fn a_denied_pod_or_a_faulty_definition_fails_the_command() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let denied =
            inject(&host, &format!("-f {}", lab.write("pod.yaml", objects::pod("web", Some("loger"))))).unwrap_err();
        assert!(
            denied.starts_with("hookway: Pod demo/web: ")
                && denied.ends_with("there are: hookway-dns, logger, mesh-proxy")
        );

        assert_eq!(inject(&host, "--check").unwrap(), "No findings in: hookway-dns, logger, mesh-proxy");
        lab.write("faulty/loose.yml", "name: loose\ncontainers: [{name: c, image: c}]");
        lab.write("faulty/torn.yaml", "name: torn\nenv: [\n");
        let findings = inject(&host, &format!("--check --sidecar-dir {}", lab.path("faulty"))).unwrap_err();
        for expected in [
            "torn.yaml: ",
            "line 2",
            r#"loose: for the restricted level, the container "c" needs securityContext.runAsNonRoot"#,
        ] {
            assert_has(&findings, expected);
        }
    });
}

#[test]
fn several_files_and_directories_are_read_as_kubectl_reads_them() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        for (file, name) in [("z.yaml", "z"), ("dir/b.yml", "b"), ("dir/a.yaml", "a"), ("dir/sub/c.yaml", "c")] {
            lab.write(file, objects::pod(name, Some("logger")));
        }
        lab.write("dir/README.md", "This is not a manifest.");
        let (file, dir) = (lab.path("z.yaml"), lab.path("dir"));
        for flags in [format!("-f {file} -f {dir}"), format!("-f {dir},{file}"), format!("-R -f {dir}")] {
            let injected = inject(&api.host, &flags).unwrap();
            let create = "create --dry-run=client -o name";
            assert_eq!(api.kubectl.run_on(create, &injected).unwrap(), api.kubectl.must(&format!("{create} {flags}")));
        }
    });
}

#[test]
fn an_update_replaces_the_sidecar_of_an_injected_manifest() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let with_tag = |tag: &str, flags: &str| {
            lab.write("sidecars/log.yaml", format!("{{name: log, containers: [{{name: log, image: 'log:{tag}'}}]}}"));
            inject(&host, &format!("--sidecar-dir {} {flags}", lab.path("sidecars"))).unwrap()
        };
        let original = format!("-f {}", lab.write("pod.yaml", objects::pod("web", Some("log"))));
        let old = lab.write("old.yaml", with_tag("1", &original));
        assert_eq!(with_tag("2", &format!("--update -f {old}")), with_tag("2", &original));
    });
}

#[test]
fn the_check_reads_a_config_map_and_takes_a_level() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let definition = "{name: plain, containers: [{name: c, image: c}]}";
        let file = lab.write("map.yaml", config_map("demo", "plain", "hookway.dev/sidecar=true", definition));
        assert_has(&inject(&host, &format!("--check -f {file}")).unwrap_err(), "for the restricted level");
        assert_eq!(
            inject(&host, &format!("--check --pod-security baseline -f - < {file}")).unwrap(),
            "No findings in: plain"
        );
    });
}

#[test]
fn it_works_as_helms_post_renderer_even_for_a_chart_that_renders_nothing() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        lab.write("chart/Chart.yaml", "{apiVersion: v2, name: app, version: 1.0.0}");
        let pod = "apiVersion: v1\nkind: Pod\nmetadata: {name: web, annotations: {hookway.dev/inject: logger}}\n\
                   spec: {containers: [{name: app, image: app}]}";
        lab.write("chart/templates/pod.yaml", format!("{{{{ if .Values.enabled }}}}\n{pod}\n{{{{ end }}}}"));
        let helm = |arguments: &str| host.sh(&format!("{} helm {arguments}", environment(lab)));
        helm(&format!("plugin install {}", repository_file("deploy/helm/post-renderer")));
        let render =
            |enabled| helm(&format!("template {} --post-renderer hookway --set enabled={enabled}", lab.path("chart")));
        assert_has(&render(true), "image: busybox");
        assert_eq!(render(false), "");
    });
}

#[test]
fn it_works_as_a_kustomize_function() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        lab.write("app/pod.yaml", objects::pod("web", Some("logger")));
        lab.write("app/kustomization.yaml", "resources: [pod.yaml]\ntransformers: [hookway.yaml]\nnamePrefix: my-");
        let function = repository_file("deploy/kustomize-function");
        let built = host.sh(&format!(
            "cd {}; cp {function}/* .; {} kustomize build --enable-alpha-plugins --enable-exec .",
            lab.path("app"),
            environment(lab)
        ));
        assert!(built.contains("image: busybox") && built.contains("name: my-web"), "{built}");
    });
}

/// The variables with which Helm and kustomize find this build of `hookway`, and the shipped definitions.
fn environment(lab: &Lab) -> String {
    let bin = Hookway::binary().parent().unwrap().display().to_string();
    format!(
        "PATH={bin}:$PATH HELM_DATA_HOME={} HOOKWAY_SIDECAR_DIR={}",
        lab.path("helm"),
        repository_file("deploy/sidecars")
    )
}

fn inject(host: &Host, arguments: &str) -> Result<String, String> {
    host.try_sh(&format!(
        "HOOKWAY_SIDECAR_DIR='{}' '{}' inject {arguments}",
        repository_file("deploy/sidecars"),
        Hookway::binary().display()
    ))
}
