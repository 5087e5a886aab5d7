//! An install ends a webhook's outage or says that it has not, and an uninstall says when it would begin one.

use hookway_e2e::objects::{self, by_service};
use hookway_e2e::{Kubectl, Lab, Machine, Process, eventually, full_test, holds};
use serde_json::{Value, json};

use super::guides::{wait_until_ready, worker_with_webhook};
use crate::support::{CREATE, assert_has, mutating, start_webhook};

/// A control-plane host, and a worker with the pod of `demo/hook`, to which the host has no route.
struct Cluster {
    host: Machine,
    worker: Machine,
    api: Kubectl,
}

#[test]
#[ignore = "needs root, for systemd"]
fn the_printed_commands_get_past_a_dead_webhook_on_any_one_kind() {
    full_test(|lab| {
        let Cluster { host, worker, api } = &Cluster::boot(lab);
        for (number, (resource, probe)) in writes_of_each_kind(lab).into_iter().enumerate() {
            println!("a dead webhook on {resource}");
            api.apply(&objects::webhook_on_everything(resource, &by_service(&lab.pki, "hook", "/validate")));
            wait_until_refused(api, &probe);

            // No controller would finish the deletion of a namespace, so each case has its own.
            let command = format!("./hookway install host --namespace case-{number}");
            let mut install = Process::spawn("hookway-install", &mut host.command(&command));
            eventually("/status to show the refused write", || {
                let status: Value = serde_json::from_str(&host.try_sh("./hookway status -o json")?).unwrap();
                let mut writes = status["refusedWrites"].as_array().into_iter().flatten();
                let is_shown =
                    writes.any(|write| write["resource"].as_str().unwrap().split('.').next() == Some(resource));
                if is_shown { Ok(()) } else { Err(status["refusedWrites"].to_string()) }
            });
            let status = host.sh("./hookway status");
            assert_has(&status, "REFUSED");
            assert_has(&status, &format!(" {resource}"));
            assert!(!status.contains("ready     yes\n"), "{status}");

            let printed =
                eventually("a command for the workers", || agent_command(&install.log()).ok_or(install.log()));
            assert!(api.run(&probe).is_err(), "the outage ended without an agent");
            assert_has(&worker.sh(&printed), "hookway-agent is ready, with a tunnel to 10.0.0.10:15443");
            assert!(install.wait().success(), "{}", install.log());
            eventually("the write", || api.run(&probe));
            host.sh("! grep -r client-key /etc/hookway && ! ./hookway status | grep 'NOT FINISHED'");
            let for_agents =
                format!("-n case-{number} get secret/hookway-ca configmap/hookway-roots lease/gateway-cp-0");
            eventually("what later agents need", || api.run(&for_agents));

            api.must("delete validatingwebhookconfiguration all");
            host.sh("./hookway uninstall --purge");
            worker.sh("./hookway uninstall --purge");
        }
    });
}

#[test]
#[ignore = "needs root, for systemd"]
fn an_install_says_what_still_fails() {
    full_test(|lab| {
        let Cluster { host, worker, api } = &Cluster::boot(lab);
        let last_line = |text: &str| text.lines().last().unwrap().to_owned();

        // An agent may come first, and fails only if it was told to wait.
        let failure = last_line(&worker.try_sh("./hookway install agent --wait 2s").unwrap_err());
        assert_has(&failure, "hookway-agent has no tunnel yet");
        assert_has(&failure, "cannot list");
        assert_has(&last_line(&worker.sh("./hookway install agent")), "hookway-agent has no tunnel yet");
        worker.sh("systemctl stop hookway-agent");

        let mut pod: Value = serde_json::from_str(&objects::pod("app", None)[4..]).unwrap();
        pod["spec"]["nodeName"] = "node-1".into();
        api.apply(&(objects::document(&pod) + &mutating(lab, "hook")));
        api.must(r#"-n demo patch pod app --subresource status --type merge -p {"status":{"phase":"Running"}}"#);
        wait_until_refused(api, CREATE);
        assert_has(&api.run("-n demo logs app").unwrap_err(), "dial tcp");
        let printed = host.sh("./hookway install host");
        assert_has(&printed, "`kubectl logs` and `kubectl exec` fail on node-1");
        assert_has(&printed, "run this again with --egress");
        assert_has(&last_line(&printed), "THE ERRORS ABOVE REMAIN");

        worker.sh(&agent_command(&printed).unwrap());
        start_webhook(lab, &worker.host, "kubelet", "10.0.0.21:10250");
        eventually("the webhook", || api.run(CREATE));
        let printed = host.sh("./hookway install host");
        assert!(!printed.contains("kubectl logs") && !printed.contains("REMAIN"), "{printed}");

        // A host that gives up its injector must not leave a webhook behind that nothing answers.
        let registration = || api.run("get mutatingwebhookconfiguration hookway-injector");
        eventually("the registration", registration);
        host.sh("./hookway install host --role proxy");
        assert_has(&host.sh("./hookway status"), "on cp-0: proxy\n");
        assert_has(&registration().unwrap_err(), "not found");
        eventually("the webhook", || api.run(CREATE));
    });
}

#[test]
#[ignore = "needs root, for systemd"]
fn an_uninstall_that_would_break_calls_asks_on_a_terminal_and_warns_in_a_script() {
    full_test(|lab| {
        let Cluster { host, worker, api } = &Cluster::boot(lab);
        let install = || {
            host.sh("./hookway install host --capture webhooks");
            worker.sh("./hookway install agent --wait 1m");
        };
        // `script` gives the command a pseudo-terminal, and types its own input there.
        let on_terminal = |machine: &Machine, flags: &str, typed: &str| {
            machine.try_sh(&format!("printf '{typed}' | script -qec './hookway uninstall {flags}' /dev/null"))
        };
        let is_installed = || host.try_sh("systemctl is-active hookway").is_ok();
        let loss = "The API server calls demo/hook:443 through Hookway";

        install();
        assert!(!on_terminal(host, "", "").unwrap().contains("[y/N]"), "nothing depends on it yet");
        assert!(!is_installed());

        api.apply(&mutating(lab, "hook"));
        install();
        eventually("the webhook", || api.run(CREATE));
        let before = host.files();
        for typed in [r"n\n", r"\n", r"\004"] {
            let printed = on_terminal(host, "", typed).unwrap_err();
            assert_has(&printed, loss);
            assert_has(&printed, "nothing was changed");
        }
        assert_has(&on_terminal(worker, "", r"n\n").unwrap_err(), "This node has a tunnel to 10.0.0.10:15443");
        assert!(!on_terminal(host, "--dry-run", "").unwrap().contains("[y/N]"));
        assert_eq!(host.files(), before);
        api.must(CREATE);

        assert_has(&on_terminal(host, "", r"y\n").unwrap(), "Uninstall anyway? [y/N]");
        assert!(!is_installed());
        wait_until_refused(api, CREATE);

        // The API server resolves a `url` through Hookway, which matters even where nothing is captured.
        let by_url = json!({"url": "https://hook.demo.svc/validate", "caBundle": lab.pki.bundle()});
        api.apply(&objects::admission_webhook("Validating", "podtemplates", &by_url));
        host.sh("./hookway install host --capture off");
        let printed = on_terminal(host, "", r"n\n").unwrap_err();
        assert_has(&printed, "The webhooks of podtemplates have a url of *.svc");
        assert!(!printed.contains(loss), "{printed}");
        api.must("delete validatingwebhookconfiguration podtemplates");

        let with_yes = || on_terminal(host, "--yes", "").unwrap();
        let in_a_script = || host.sh("./hookway uninstall </dev/null");
        for uninstall in [&with_yes as &dyn Fn() -> String, &in_a_script] {
            host.sh("./hookway install host --capture webhooks");
            let printed = uninstall();
            assert_has(printed.lines().last().unwrap(), loss);
            assert!(!printed.contains("[y/N]") && !is_installed(), "{printed}");
        }
    });
}

impl Cluster {
    fn boot(lab: &Lab) -> Self {
        let host = Machine::boot(lab, lab.control_plane_host(0));
        let api = wait_until_ready(host.start_api_server(lab, &[]));
        let worker = worker_with_webhook(lab, &host, &api, "/var/lib/kubelet/kubeconfig");
        host.sh(&format!("install -D {} /etc/kubernetes/admin.conf", api.kubeconfig));
        // With these, a call fails and a unit stops at once, where each would take seconds.
        host.host.remove_default_routes();
        worker.sh("nft delete table inet firewall");
        let drop_in = lab.write("drain.conf", "[Service]\nEnvironment=HOOKWAY_DRAIN_TIMEOUT=100ms\n");
        for machine in [&host, &worker] {
            machine.sh(&format!("cp {drop_in} /etc/systemd/system/service.d/"));
        }
        Self { host, worker, api }
    }
}

/// Each resource that Hookway writes and that a webhook can match, with kubectl's arguments for a write of it.
fn writes_of_each_kind(lab: &Lab) -> Vec<(&'static str, String)> {
    let from_file = |mut object: Value| {
        object["metadata"] = json!({"name": "probe"});
        format!("--validate=false -f {}", lab.write(object["kind"].as_str().unwrap(), object.to_string()))
    };
    let event = from_file(json!({"apiVersion": "v1", "kind": "Event", "involvedObject": {"namespace": "demo"}}));
    let lease = from_file(json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}));
    let dry_runs = [
        ("configmaps", "configmap probe"),
        ("leases", &lease),
        ("secrets", "secret generic probe"),
        ("namespaces", "namespace probe"),
        ("serviceaccounts", "serviceaccount probe"),
        ("clusterroles", "clusterrole probe --verb get --resource pods"),
        ("clusterrolebindings", "clusterrolebinding probe --clusterrole view"),
        ("roles", "role probe --verb get --resource pods"),
        ("rolebindings", "rolebinding probe --clusterrole view"),
        ("events", &event),
    ];
    let dry_runs = dry_runs.map(|(resource, what)| (resource, format!("-n demo create {what} --dry-run=server")));
    dry_runs.into_iter().chain([("serviceaccounts/token", "-n demo create token default".into())]).collect()
}

/// The first command for the workers in what an install has printed, once it is whole.
fn agent_command(printed: &str) -> Option<String> {
    let rest = &printed[printed.find("sudo ./hookway install agent")?..];
    let end = if rest.lines().next()?.ends_with("<<EOF") { "\nEOF\n" } else { "\n" };
    Some(rest[..rest.find(end)? + end.len()].into())
}

#[track_caller]
fn wait_until_refused(api: &Kubectl, write: &str) {
    let is_refused =
        |result: &Result<_, String>| result.as_ref().is_err_and(|text| text.contains("failed calling webhook"));
    eventually("the webhook to refuse the write", || holds(api.run(write), is_refused).map(drop));
}
