//! Tests of `hookway doctor`. Each sets up a real fault, and checks what the doctor says about it.

mod api_server;
mod certificates;
mod cluster;
mod deadline;
mod false_alarms;
mod fixes;
mod matrix;
mod output;
mod real_size;
mod webhooks;

use hookway_e2e::{ApiServer, ApiServerOptions, Egress, Hookway, Host, Lab, eventually, holds, objects};
use serde_json::{Value, json};

/// The output of one run of `hookway doctor -o json`.
#[derive(Debug)]
pub(crate) struct DoctorRun {
    exit_code: i32,
    findings: Vec<Value>,
    /// What it wrote to standard error.
    remarks: String,
}

/// Runs the doctor on `host`, as the administrator of `api`.
pub(crate) fn doctor(host: &Host, api: &ApiServer, flags: &str) -> DoctorRun {
    run_doctor(host, &format!("--kubeconfig {} {flags}", api.kubectl.kubeconfig))
}

impl DoctorRun {
    /// Lists the findings as `name code`, sorted. A finding that is not an error gets a `?` at the end.
    pub(crate) fn summary(&self) -> Vec<String> {
        let summarize = |finding: &Value| {
            let mark = if finding["severity"] == "error" { "" } else { "?" };
            format!("{} {}{mark}", subject_name(finding), finding["code"].as_str().unwrap())
        };
        let mut lines: Vec<_> = self.findings.iter().map(summarize).collect();
        lines.sort();
        lines
    }

    /// Asserts that the [summary](Self::summary) is exactly `expected`, and that the exit code agrees with it.
    #[track_caller]
    pub(crate) fn assert(&self, expected: &[&str]) -> &Self {
        assert_eq!(self.summary(), expected, "{self:#?}");
        let has_error = expected.iter().any(|line| !line.ends_with('?'));
        assert_eq!(self.exit_code, i32::from(has_error), "{self:#?}");
        self
    }

    /// The message of the first finding about the object `name`.
    #[track_caller]
    fn message(&self, name: &str) -> &str {
        self.first_finding(name)["message"].as_str().unwrap()
    }

    /// The fix of the first finding about the object `name`.
    #[track_caller]
    pub(crate) fn fix(&self, name: &str) -> &str {
        self.first_finding(name)["fix"].as_str().unwrap()
    }

    #[track_caller]
    fn first_finding(&self, name: &str) -> &Value {
        self.findings.iter().find(|finding| subject_name(finding) == name).unwrap()
    }
}

/// An API server that dials a Service's endpoints itself, so that it needs neither kube-proxy nor Hookway.
const DIALS_ENDPOINTS: ApiServerOptions = ApiServerOptions { egress: Egress::Direct, aggregator_routing: true };

fn run_doctor(host: &Host, flags: &str) -> DoctorRun {
    let output = Hookway::command(host, &format!("doctor -o json {flags}")).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    DoctorRun {
        exit_code: output.status.code().unwrap(),
        findings: report["findings"].as_array().cloned().unwrap_or_default(),
        remarks: String::from_utf8(output.stderr).unwrap(),
    }
}

/// The last part of a finding's subject, which is the name of an object or a host.
fn subject_name(finding: &Value) -> &str {
    finding["subject"].as_str().unwrap().rsplit('/').next().unwrap()
}

/// The manifest of a webhook that sees only the ConfigMaps labelled with its name, so that it can be called by itself.
fn webhook(name: &str, client_config: &Value) -> String {
    webhook_with(name, client_config, &json!({"objectSelector": {"matchLabels": {"case": name}}}))
}

/// The manifest of a [`webhook`] that is served by the Service of the same name.
fn service_webhook(lab: &Lab, name: &str) -> String {
    webhook(name, &objects::by_service(&lab.pki, name, "/validate"))
}

/// The manifest of a validating webhook for ConfigMaps, in which `fields` replace the defaults.
fn webhook_with(name: &str, client_config: &Value, fields: &Value) -> String {
    let mut configuration = parse_document(&objects::admission_webhook("Validating", "configmaps", client_config));
    configuration["metadata"]["name"] = name.into();
    let webhook = configuration["webhooks"][0].as_object_mut().unwrap();
    webhook.insert("timeoutSeconds".into(), 2.into());
    webhook.extend(fields.as_object().unwrap().clone());
    objects::document(&configuration)
}

/// The inverse of `objects::document`.
fn parse_document(document: &str) -> Value {
    serde_json::from_str(document.trim_start_matches("---")).unwrap()
}

/// Makes the API server call the [`webhook`] of this name, and no other.
fn call(api: &ApiServer, name: &str) -> Result<String, String> {
    // The review must be larger than a packet to show an MTU fault, since an older API server's handshake is not.
    let annotations = json!({"padding": "x".repeat(2000)});
    let metadata = json!({"name": "probe", "namespace": "demo", "labels": {"case": name}, "annotations": annotations});
    let config_map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata});
    api.kubectl.run_on("create --dry-run=server", &objects::document(&config_map))
}

/// Shows that a fault is real, by waiting until a call fails with an error that contains `symptom`.
#[track_caller]
fn assert_fails(api: &ApiServer, name: &str, symptom: &str) {
    eventually(&format!("{name} to fail with {symptom}"), || {
        holds(call(api, name), |result| result.as_ref().is_err_and(|error| error.contains(symptom)))
    })
    .unwrap_err();
}

/// Runs a fix in a shell on the API server's host, as an operator would who pasted it.
#[track_caller]
fn paste(api: &ApiServer, lab: &Lab, fix: &str) {
    api.host.sh(&format!("export KUBECONFIG={}; cd {}\n{fix}", api.kubectl.kubeconfig, lab.path("")));
}
