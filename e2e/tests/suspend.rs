//! `hookway suspend` and `hookway resume`, judged by whether a real API server calls the webhook.

use std::fs;
use std::process::{Command, Stdio};

use hookway_e2e::{
    ApiServer, ApiServerOptions, Egress, Hookway, Lab, eventually, holds, objects, output, repository_file, test,
};
use serde_json::{Value, json};

use crate::doctor::doctor;
use crate::support::{assert_has, cluster_with_webhook, containers, wait_for_failure};

#[test]
fn a_kubeconfig_is_enough_to_suspend_and_resume() {
    test(|lab| {
        let options = ApiServerOptions { egress: Egress::Direct, aggregator_routing: true };
        let (api, worker) = cluster_with_webhook(lab, options);
        // Nothing accepts these connections, so every call to this address hangs.
        let _listener = worker.listen("10.244.1.8:9443");
        for case in [
            a_policy_is_lifted_and_restored_exactly,
            an_owners_upgrades_keep_the_suspension_and_outlast_it,
            an_owner_that_undoes_it_is_named,
            simultaneous_suspensions_are_all_recorded,
            a_wrong_name_changes_nothing,
            a_damaged_record_is_quoted_safely,
            a_webhook_whose_own_condition_fails_is_skipped,
            the_doctors_offer_works_and_the_doctor_still_names_the_fault,
            a_webhook_that_hangs_on_every_write_is_skipped,
            a_gateway_reports_a_suspension_and_its_injector_keeps_one,
        ] {
            case(lab, &api);
            api.kubectl.must("delete validatingwebhookconfigurations,mutatingwebhookconfigurations --all");
        }
    });
}

fn a_policy_is_lifted_and_restored_exactly(lab: &Lab, api: &ApiServer) {
    api.kubectl.apply(&objects::document(&policy(lab, &["one.lab.test"])));
    wait_for_failure(api, FORBIDDEN_WRITE, "hook says no");
    let original = stored(api);
    assert_has(&run(api, "resume policy").unwrap(), "is not suspended");
    assert_has(&run(api, "suspend policy --dry-run").unwrap(), "Would suspend");
    assert_eq!(stored(api), original);

    let printed = suspend(api, "one.lab.test");
    assert_has(&printed, "It cannot refuse:\n    CREATE of configmaps\n");
    eventually("the write", || api.kubectl.run(FORBIDDEN_WRITE));
    doctor(&api.host, api, "").assert(&["policy suspended?"]);
    assert_has(&run(api, "status --cluster").unwrap(), "policy/one.lab.test: NOT ENFORCED, suspended by admin");
    let suspended = stored(api);
    assert_has(&suspend(api, "policy"), "was already suspended by admin");
    assert_has(&run(api, "resume policy --dry-run").unwrap(), "Would resume");
    assert_eq!(stored(api), suspended);

    let (_, offered) = printed.rsplit_once("  hookway ").unwrap();
    assert_has(&run(api, offered).unwrap(), r#"The API server's call to webhook "one.lab.test" works."#);
    wait_for_failure(api, FORBIDDEN_WRITE, "hook says no");
    let restored = stored(api);
    assert_eq!(restored["webhooks"], original["webhooks"]);
    assert_eq!(restored["metadata"]["annotations"], original["metadata"]["annotations"]);
}

fn an_owners_upgrades_keep_the_suspension_and_outlast_it(lab: &Lab, api: &ApiServer) {
    fs::create_dir_all(lab.path("chart/templates")).unwrap();
    lab.write("chart/Chart.yaml", "{apiVersion: v2, name: policy, version: 1.0.0}");
    let manifest = lab.path("chart/templates/policy.yaml");
    let installers = [
        ("one.lab.test", format!("kubectl apply -f {manifest}")),
        ("two.lab.test", format!("kubectl apply --server-side --validate=false -f {manifest}")),
        ("three.lab.test", format!("helm upgrade --install policy {} --disable-openapi-validation", lab.path("chart"))),
    ];
    for (name, installer) in installers {
        let install = |configuration: &Value| {
            fs::write(&manifest, objects::document(configuration)).unwrap();
            api.host.sh(&format!("KUBECONFIG={} {installer}", api.kubectl.kubeconfig));
        };
        let mut configuration = policy(lab, &[name]);
        install(&configuration);
        suspend(api, name);
        let conditions = json!([{"name": "added-later", "expression": "true"}]);
        configuration["webhooks"][0]["matchConditions"] = conditions.clone();
        configuration["webhooks"][0]["timeoutSeconds"] = 7.into();
        install(&configuration);
        assert_has(&suspend(api, name), "was already suspended by admin");
        eventually("the write", || api.kubectl.run(FORBIDDEN_WRITE));

        run(api, &format!("resume {name}")).unwrap();
        let webhook = &stored(api)["webhooks"][0];
        assert_eq!((&webhook["matchConditions"], &webhook["timeoutSeconds"]), (&conditions, &json!(7)), "{installer}");
        api.kubectl.must(&format!("delete {POLICY}"));
    }
}

fn an_owner_that_undoes_it_is_named(lab: &Lab, api: &ApiServer) {
    let configuration = policy(lab, &["one.lab.test"]);
    api.kubectl.run_on("create --field-manager kyverno", &objects::document(&configuration)).unwrap();
    let mut watching = command(api, "suspend policy --watch-for 1m");
    let watching = watching.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut undone = eventually("the suspension", || holds(stored(api), |found| record(found).is_object()));
    undone["webhooks"] = configuration["webhooks"].clone();
    undone["metadata"]["resourceVersion"] = Value::Null;
    api.kubectl.run_on("replace --field-manager kyverno", &objects::document(&undone)).unwrap();

    let result = watching.wait_with_output().unwrap();
    assert_eq!(result.status.code(), Some(1));
    assert_has(
        &String::from_utf8(result.stderr).unwrap(),
        "was undone, probably by the configuration's owner (kyverno)",
    );
    doctor(&api.host, api, "").assert(&["policy suspension-undone?"]);
    assert_has(&run(api, "resume policy").unwrap(), "something else has already undone that");
    assert_eq!(record(&stored(api)), Value::Null);
    assert_has(&run(api, "resume policy").unwrap(), "rewritten by the configuration's owner (kyverno)");
}

fn simultaneous_suspensions_are_all_recorded(lab: &Lab, api: &ApiServer) {
    let names = ["a.lab.test", "b.lab.test", "c.lab.test", "d.lab.test"];
    api.kubectl.apply(&objects::document(&policy(lab, &names)));
    std::thread::scope(|scope| {
        for name in names {
            scope.spawn(move || suspend(api, name));
        }
    });
    eventually("the write", || api.kubectl.run(FORBIDDEN_WRITE));
    let report = run(api, "doctor --strict").unwrap_err();
    for name in names {
        assert_has(&report, &format!("hookway resume ValidatingWebhookConfiguration/policy/{name}"));
    }
    let record = record(&stored(api));
    assert!(names.iter().all(|name| record[name]["by"] == "admin"), "{record}");
}

fn a_wrong_name_changes_nothing(lab: &Lab, api: &ApiServer) {
    let validating = objects::document(&policy(lab, &["one.lab.test"]));
    let crd = objects::converted_crd(&objects::by_service(&lab.pki, "hook", "/convert"));
    api.kubectl.apply(&[validating.replace("Validating", "Mutating"), validating, crd].concat());
    let original = stored(api);
    for (names, error) in [
        ("policy", "one or more of MutatingWebhookConfiguration/policy ValidatingWebhookConfiguration/policy"),
        ("validatingwebhookconfiguration/policy no?such", "no admission webhook or webhook configuration is named"),
        ("widgets.lab.test", "is a CustomResourceDefinition"),
        ("v1.apps", "is an APIService"),
        ("APIService/v1.metrics.lab.test", "is an APIService"),
    ] {
        assert_has(&run(api, &format!("suspend {names}")).unwrap_err(), error);
    }
    let nobody = lab.kubeconfig(&api.host, "nobody", None);
    let refused = output(&mut Hookway::command(&api.host, &format!("suspend {POLICY} --kubeconfig {nobody}")));
    assert_has(&refused.unwrap_err(), "the kubeconfig's user may not list validatingwebhookconfigurations");
    assert_eq!(stored(api), original);
    api.kubectl.must("delete crd widgets.lab.test");
}

fn a_damaged_record_is_quoted_safely(lab: &Lab, api: &ApiServer) {
    let mut configuration = policy(lab, &["one.lab.test"]);
    configuration["metadata"]["annotations"] = json!({"hookway.dev/suspended": "{\u{1b}[2J"});
    configuration["webhooks"][0]["matchConditions"] = json!([{"name": "hookway.dev/suspended", "expression": "false"}]);
    api.kubectl.apply(&objects::document(&configuration));
    let printed = run(api, "resume policy").unwrap();
    assert_has(&printed, r"is damaged, and is dropped: {\u{1b}[2J");
    assert_has(&printed, "suspended by an unknown user");
    wait_for_failure(api, FORBIDDEN_WRITE, "hook says no");
}

fn a_webhook_whose_own_condition_fails_is_skipped(lab: &Lab, api: &ApiServer) {
    let mut configuration = policy(lab, &["one.lab.test"]);
    configuration["webhooks"][0]["matchConditions"] = json!([{"name": "typo", "expression": "object.nothing == 1"}]);
    api.kubectl.apply(&objects::document(&configuration));
    wait_for_failure(api, FORBIDDEN_WRITE, "no such key");
    suspend(api, "policy");
    eventually("the write", || api.kubectl.run(FORBIDDEN_WRITE));
}

fn the_doctors_offer_works_and_the_doctor_still_names_the_fault(lab: &Lab, api: &ApiServer) {
    let mut configuration = policy(lab, &["one.lab.test"]);
    configuration["webhooks"][0]["clientConfig"]["service"]["name"] = "gone".into();
    api.kubectl.apply(&objects::document(&configuration));
    wait_for_failure(api, FORBIDDEN_WRITE, "failed calling webhook");
    let broken = doctor(&api.host, api, "--namespace other");
    let offer = broken.fix("policy").lines().find_map(|line| line.strip_prefix("#   hookway ")).unwrap();

    output(&mut Hookway::command(&api.host, offer)).unwrap();
    api.kubectl.must(FORBIDDEN_WRITE);
    doctor(&api.host, api, "").assert(&["policy service-missing?", "policy suspended?"]);
    assert_has(&run(api, "resume policy").unwrap(), "is still broken: ");
}

fn a_webhook_that_hangs_on_every_write_is_skipped(lab: &Lab, api: &ApiServer) {
    let hanging = json!({"url": "https://10.244.1.8:9443/validate", "caBundle": lab.pki.bundle()});
    api.kubectl.apply(&objects::webhook_on_everything("*/*", &hanging));
    wait_for_failure(api, "auth whoami", "failed calling webhook");

    suspend(api, "all");
    eventually("the write", || api.kubectl.run(FORBIDDEN_WRITE));
    let metrics = api.kubectl.must("get --raw /metrics");
    let is_skip =
        |line: &str| line.contains("match_condition_exclusions_total{") && line.contains("validating.lab.test");
    assert!(metrics.lines().any(is_skip), "the API server did not skip the webhook");
    let configuration = api.kubectl.get("validatingwebhookconfiguration/all").unwrap();
    assert_eq!(record(&configuration)["validating.lab.test"]["by"], "admin");

    assert_has(&run(api, "resume all").unwrap(), "is still broken: ");
    wait_for_failure(api, FORBIDDEN_WRITE, "failed calling webhook");
}

fn a_gateway_reports_a_suspension_and_its_injector_keeps_one(lab: &Lab, api: &ApiServer) {
    let gateway = lab.hookway(&api.host, &format!("--sidecar-dir {}", repository_file("deploy/sidecars"))).ready();
    let wait_for_containers = |names: &str| {
        eventually(names, || holds(containers(&api.kubectl, Some("logger")), |found| *found == Ok(names.into())))
            .unwrap();
    };
    let wait_for_count = |count: f64| {
        eventually("the metric", || holds(gateway.metric("hookway_suspended_webhooks", &[]), |now| *now == count));
    };
    let injected = eventually("a sidecar", || {
        holds(containers(&api.kubectl, Some("logger")).unwrap_or_default(), |names| names.contains(' '))
    });

    suspend(api, "hookway-injector");
    wait_for_containers("app");
    wait_for_count(2.0);
    let status = output(&mut Hookway::command(&api.host, "status")).unwrap();
    assert_has(&status, "A WEBHOOK IS SUSPENDED");
    assert_has(&status, "hookway-injector/inject.hookway.dev: NOT ENFORCED, suspended by admin (from ");

    // The injector repairs any other change, and must keep the suspension when it does.
    let registration = "mutatingwebhookconfiguration/hookway-injector";
    let patch = r#"{"webhooks":[{"name":"inject.hookway.dev","timeoutSeconds":9}]}"#;
    api.kubectl.must(&format!("patch {registration} -p {patch}"));
    let timeout = || api.kubectl.get(registration).unwrap()["webhooks"][0]["timeoutSeconds"].clone();
    eventually("the repair", || holds(timeout(), |seconds| *seconds == 5));
    wait_for_containers("app");

    run(api, "resume hookway-injector").unwrap();
    wait_for_containers(&injected);
    wait_for_count(0.0);
    assert_eq!(gateway.status()["suspensions"], json!([]));
}

/// The configuration [`POLICY`], with webhooks of these names that all refuse [`FORBIDDEN_WRITE`].
fn policy(lab: &Lab, names: &[&str]) -> Value {
    let client_config = objects::by_service(&lab.pki, "hook", "/validate");
    let document = objects::admission_webhook("Validating", "configmaps", &client_config);
    let mut configuration: Value = serde_json::from_str(document.trim_start_matches("---")).unwrap();
    let named = |name: &&str| {
        let mut webhook = configuration["webhooks"][0].clone();
        webhook["name"] = (*name).into();
        webhook
    };
    configuration["webhooks"] = names.iter().map(named).collect();
    configuration["metadata"]["name"] = "policy".into();
    configuration
}

fn stored(api: &ApiServer) -> Value {
    api.kubectl.get(POLICY).unwrap()
}

/// The record of suspensions on a configuration, or null if it has none.
fn record(configuration: &Value) -> Value {
    let text = configuration["metadata"]["annotations"]["hookway.dev/suspended"].as_str();
    text.map_or(Value::Null, |text| serde_json::from_str(text).unwrap())
}

#[track_caller]
fn suspend(api: &ApiServer, name: &str) -> String {
    run(api, &format!("suspend {name} --watch-for 0s")).unwrap()
}

/// Runs Hookway as the administrator, and returns both of its outputs. They are an error unless it exits with 0.
fn run(api: &ApiServer, arguments: &str) -> Result<String, String> {
    let output = command(api, arguments).output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    if output.status.success() { Ok(printed) } else { Err(printed) }
}

fn command(api: &ApiServer, arguments: &str) -> Command {
    let mut command = Hookway::command(&api.host, arguments);
    command.env("KUBECONFIG", &api.kubectl.kubeconfig);
    command
}

const POLICY: &str = "validatingwebhookconfiguration/policy";
/// The kubectl arguments for a write that the lab's webhook refuses.
const FORBIDDEN_WRITE: &str = "-n demo create configmap forbidden --dry-run=server";
