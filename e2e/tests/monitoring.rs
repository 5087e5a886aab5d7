//! The metrics, alert rules and dashboard, with a real Prometheus.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::Command;

use hookway_e2e::Inbound::EgressSocket;
use hookway_e2e::{
    ApiServerOptions, Hookway, Host, Lab, Process, Webhook, eventually, holds, objects, output, repository_file, test,
};
use serde_json::{Value, json};

use crate::status::calling;
use crate::support::{CREATE, SERVICE, assert_has, containers, mutating, start_webhook, wait_for_mutation};

#[test]
fn promtool_accepts_the_rules_and_each_fires_for_its_fault_alone() {
    let checked = output(promtool().args(["check", "rules", "--lint-fatal", &repository_file(ALERTS)])).unwrap();
    assert_has(&checked, "15 rules found");
    output(promtool().args(["test", "rules", &repository_file("e2e/tests/alerts_test.yaml")])).unwrap();
}

#[test]
fn prometheus_fills_the_dashboard_and_alerts_before_any_call_fails() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let worker = lab.worker(1);
        start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
        start_webhook(lab, &worker, "idle", "10.244.1.8:9443");
        Webhook::start("old", worker.listen("10.244.1.9:9443"), &lab.pki.issue_dated("idle.demo.svc", [-88, 2]));
        api.kubectl.run_on("create", &objects::node(&worker)).unwrap();
        api.kubectl.apply(&(objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7") + &mutating(lab, "hook")));
        api.kubectl
            .apply(&(objects::service_with_pod("idle", "10.96.0.51", "10.244.1.8") + &calling(lab, "idle", "secrets")));

        let sidecars = repository_file("deploy/sidecars");
        let flags = format!(
            "--capture webhooks --webhook-check-interval 1s --egress-listen 127.0.0.1:8131 --sidecar-dir {sidecars}"
        );
        let gateway = lab.hookway(&api.host, &flags).ready();
        let agent = lab.agent(&worker, &api, "--admin-listen 10.0.0.21:15020").ready();
        let prometheus = Prometheus::start(lab, &api.host, &["127.0.0.1:15020", "10.0.0.21:15020"]);
        eventually("both targets", || {
            holds(prometheus.query("up == 1"), |found| found.as_ref().is_ok_and(|up| up.len() == 2))
        })
        .unwrap();

        // A rate needs traffic between two scrapes.
        wait_for_mutation(&api, "hook");
        let mut waiting = dashboard_queries();
        assert!(waiting.len() > 20);
        eventually("data for every query", || {
            let _ = (
                gateway.dial(EgressSocket, SERVICE),
                containers(&api.kubectl, Some("logger")),
                api.kubectl.run(CREATE),
            );
            let is_number = |series: &Value| series["value"][1] != "NaN";
            waiting.retain(|query| !prometheus.query(query).unwrap().iter().any(is_number));
            holds(waiting.clone(), Vec::is_empty)
        });
        for hookway in [&gateway, &agent] {
            assert_promtool_accepts(lab, hookway);
        }
        let names = prometheus.labels(r#"{__name__=~"hookway_.*"}"#, &["__name__"]);
        let [rules, manual] =
            [ALERTS, "docs/reference/monitoring.md"].map(|name| fs::read_to_string(repository_file(name)).unwrap());
        let words = rules.split(|c: char| c != '_' && !c.is_ascii_lowercase());
        for name in words.filter(|word| word.starts_with("hookway_")) {
            assert!(names.contains(name), "a rule uses {name}, which Hookway does not give");
        }
        for name in &names {
            assert_has(
                &manual,
                ["_bucket", "_sum", "_count"].iter().find_map(|part| name.strip_suffix(part)).unwrap_or(name),
            );
        }

        prometheus.wait_for_alerts(&[]);
        api.kubectl.apply(&objects::slice("idle", &[objects::endpoint("10.244.1.10")]));
        prometheus.wait_for_alerts(&["HookwayWebhookUnreachable demo/idle:443"]);
        api.kubectl.apply(&objects::slice("idle", &[objects::endpoint("10.244.1.9")]));
        prometheus.wait_for_alerts(&["HookwayWebhookCertificateExpiring demo/idle:443"]);
        api.kubectl.must("delete validatingwebhookconfiguration secrets");
        prometheus.wait_for_alerts(&[]);
    });
}

#[track_caller]
pub(crate) fn assert_promtool_accepts(lab: &Lab, hookway: &Hookway) {
    let metrics = File::open(lab.write("metrics.txt", hookway.get("/metrics").unwrap().body)).unwrap();
    output(promtool().args(["check", "metrics"]).stdin(metrics)).unwrap();
}

struct Prometheus {
    host: Host,
    _process: Process,
}

impl Prometheus {
    /// Starts Prometheus with the shipped alert rules, but without their `for` delays, which promtool's test covers.
    fn start(lab: &Lab, host: &Host, targets: &[&str]) -> Self {
        let rules = fs::read_to_string(repository_file(ALERTS)).unwrap();
        let rules = rules.lines().filter(|line| !line.trim().starts_with("for:")).collect::<Vec<_>>().join("\n");
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [lab.write("alerts.yaml", rules)],
            "scrape_configs": [{"job_name": "hookway", "static_configs": [{"targets": targets}]}],
        });
        let mut command = host.command(installed("prometheus"));
        command.args(["--config.file", &lab.write("prometheus.yaml", config.to_string())]);
        command.args(["--storage.tsdb.path", &lab.path("tsdb"), "--web.listen-address", "127.0.0.1:9090"]);
        Self { host: host.clone(), _process: Process::spawn("prometheus", &mut command) }
    }

    fn query(&self, query: &str) -> Result<Vec<Value>, String> {
        let mut command = self.host.command("promtool");
        let printed = output(command.args(["query", "instant", "--format=json", "http://127.0.0.1:9090", query]))?;
        serde_json::from_str(&printed).map_err(|error| format!("{error} in {printed}"))
    }

    /// For each series, the values of `labels` with spaces between.
    fn labels(&self, query: &str, labels: &[&str]) -> BTreeSet<String> {
        let describe = |series: &Value| {
            labels.iter().filter_map(|label| series["metric"][label].as_str()).collect::<Vec<_>>().join(" ")
        };
        self.query(query).unwrap().iter().map(describe).collect()
    }

    /// Waits until these alerts fire, and no other.
    #[track_caller]
    fn wait_for_alerts(&self, expected: &[&str]) {
        let firing = || self.labels(r#"ALERTS{alertstate="firing"}"#, &["alertname", "webhook"]);
        eventually("the alerts", || holds(firing(), |firing| firing.iter().eq(expected)));
    }
}

/// The dashboard's queries, with their variables filled in as Grafana would.
fn dashboard_queries() -> Vec<String> {
    let text = fs::read_to_string(repository_file("deploy/monitoring/dashboard.json")).unwrap();
    let dashboard: Value =
        serde_json::from_str(&text.replace("$instance", ".*").replace("$__rate_interval", "1m")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row");
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    targets.map(|target| target["expr"].as_str().unwrap().into()).collect()
}

fn promtool() -> Command {
    Command::new(installed("promtool"))
}

fn installed(program: &str) -> &str {
    let remedy = "install the package prometheus, or run `e2e/install-packages.sh prometheus`";
    output(Command::new(program).arg("--version")).unwrap_or_else(|error| panic!("{error}; {remedy}"));
    program
}

const ALERTS: &str = "deploy/monitoring/alerts.yaml";
