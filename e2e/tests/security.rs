//! What docs/reference/security.md says cannot be done, where no other test shows it.

use hookway_e2e::{ApiServerOptions, Hookway, eventually, exchange, full_test, repository_file, test};

use crate::support::{assert_has, cluster_with_webhook, mutating};

#[test]
fn each_credential_is_refused_what_the_page_says() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let chart = repository_file("deploy/helm/hookway");
        let uses = ["injector", "dns", "gateway", "relay"];
        let values = uses.map(|name| format!(" --values {chart}/uses/{name}.yaml")).concat();
        api.kubectl.apply(&api.host.sh(&format!("helm template {chart} --namespace hookway-system {values}")));
        let account = |name: &str| format!("--as system:serviceaccount:hookway-system:hookway-{name}");
        let never =
            ["get secrets -n kube-system", "create deployments -n hookway-system", "create clusterrolebindings"];
        let ca = ["get secret/hookway-ca -n hookway-system", "update configmap/hookway-roots -n hookway-system"];
        let announce = ["create leases -n hookway-system", "patch leases -n hookway-system"];
        let others = [
            "patch validatingwebhookconfigurations",
            "update mutatingwebhookconfiguration/theirs",
            "patch services -n demo",
        ];
        for (who, may, may_not) in [
            (account("host"), ca[0], &others[..]),
            (account("chart-server"), ca[0], &others),
            (account("chart-relay"), others[0], &ca),
            (account("agent"), "list leases -n hookway-system", &[ca, announce].concat()),
            (account("chart-agent"), "list leases -n hookway-system", &[ca, announce].concat()),
            (
                "--as system:node:node-1 --as-group system:nodes".into(),
                "list leases -n hookway-system",
                &[ca, announce].concat(),
            ),
        ] {
            eventually("the grant", || api.kubectl.run(&format!("auth can-i {may} {who}")));
            for request in may_not.iter().chain(&never) {
                assert!(
                    api.kubectl.run(&format!("auth can-i {request} {who}")).unwrap_err().starts_with("no"),
                    "{who} may {request}"
                );
            }
        }
    });
}

#[test]
#[ignore = "needs root, for a second user"]
fn a_local_user_gets_no_way_into_the_cluster_and_no_key() {
    full_test(|lab| {
        let (api, _worker) = cluster_with_webhook(lab, ApiServerOptions::default());
        api.kubectl.apply(&mutating(lab, "hook"));
        let mut hookway: Hookway = lab.hookway(&api.host, "--capture webhooks").ready();
        let as_user = |uid: u32, command: &str| {
            api.host.try_sh(&format!("setpriv --reuid {uid} --regid {uid} --clear-groups {command}"))
        };
        let key = format!("{}/state/ca-copy/ca.key", api.host.dir());
        let webhook = "curl -sSk --max-time 2 https://10.96.0.50/";
        for command in [&format!("cat {key}"), webhook, "curl -sS --unix-socket /run/hookway/egress.sock http://none/"]
        {
            eventually(command, || as_user(0, command));
            as_user(1234, command).unwrap_err();
        }
        as_user(1234, "curl -sSk --max-time 2 https://127.0.0.1:615/").unwrap_err();

        let key = std::fs::read_to_string(key).unwrap();
        for path in ["/status", "/metrics"] {
            assert!(!hookway.get(path).unwrap().body.contains(key.lines().nth(1).unwrap()));
        }
        assert_eq!(exchange(api.host.connect("127.0.0.1:15020").unwrap(), "POST /status", "").unwrap().status, 405);
        hookway.kill();
        assert_has(&as_user(1234, "busybox httpd -p 127.0.0.1:615").unwrap_err(), "Permission denied");
    });
}

#[test]
fn the_page_names_only_tests_that_exist() {
    let page = std::fs::read_to_string(repository_file("docs/reference/security.md")).unwrap();
    let tests = std::env::current_exe().unwrap();
    let listed = hookway_e2e::output(std::process::Command::new(tests).arg("--list")).unwrap();
    let named: Vec<_> = page.split('`').skip(1).step_by(2).filter(|word| word.contains("::")).collect();
    assert!(named.len() > 10);
    for name in named {
        assert!(listed.lines().any(|line| line.starts_with(name)), "there is no test {name}");
    }
}
