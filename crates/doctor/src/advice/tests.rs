//! The first fix for each cause, in a small cluster whose objects and probes each test makes up.

use std::time::{Duration, SystemTime};

use hookway_base::host;
use hookway_cluster::ClusterDomain;
use hookway_cluster::roster::{AgentFacts, Roster};
use hookway_cluster::status::{ProxyStatus, Status};
use hookway_cluster::well_known::VERSION_ANNOTATION;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use rcgen::{CertificateParams, KeyPair};
use serde_json::{Value, json};

use super::*;
use crate::diagnose::diagnose;
use crate::dial_plan::{DialSettings, ServiceDialling};
use crate::fixes::INSTALL_AGENT;
use crate::host::local_hookway::{LocalHookway, UnitState};
use crate::inventory::{CaInjector, read_inventory};
use crate::probe::{CallOutcome, CallResult, ProbeError, ProbeResult, RealCall};

/// The webhook `policy`, with the Deployment and the Service `demo/hook`.
struct Scene {
    rules: Value,
    replicas: u32,
    /// The addresses of the ready pods.
    endpoints: Vec<&'static str>,
    more_objects: Vec<Value>,
    /// With `None`, certificates are not checked.
    ca_bundle: Option<String>,
    ca_injector: Option<CaInjector>,
    /// The result of each dial, with the ClusterIP's first. With none, the doctor runs elsewhere.
    probes: Vec<ProbeResult>,
    call: Option<CallResult>,
    gateway: Option<Status>,
    local_hookway: LocalHookway,
    calls_reach_pods: bool,
}

impl Default for Scene {
    fn default() -> Self {
        Self {
            rules: rules("", "configmaps"),
            replicas: 1,
            endpoints: vec!["10.244.1.7"],
            more_objects: Vec::new(),
            ca_bundle: None,
            ca_injector: None,
            probes: Vec::new(),
            call: None,
            gateway: None,
            local_hookway: LocalHookway::default(),
            calls_reach_pods: false,
        }
    }
}

impl Scene {
    /// A doctor that runs elsewhere, and sees the API server's call time out.
    fn timing_out(more_objects: Vec<Value>) -> Self {
        let call = failed_call(Code::ConnectTimeout, "context deadline exceeded");
        Self { call: Some(call), more_objects, ..Self::default() }
    }

    fn without_endpoints() -> Self {
        Self { endpoints: Vec::new(), ..Self::default() }
    }

    fn objects(&self) -> Vec<Value> {
        let labels = json!({"app": "hook", "kubernetes.io/service-name": "hook"});
        let metadata = json!({"namespace": "demo", "name": "hook", "labels": labels});
        let pod = |ip| json!({"kind": "Pod", "name": format!("at-{ip}")});
        let endpoint = |ip| json!({"addresses": [ip], "nodeName": "node-1", "targetRef": pod(ip)});
        let mut objects = vec![
            json!({
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": "ValidatingWebhookConfiguration",
                "metadata": {"name": "policy"},
                "webhooks": [{"name": "policy.test", "clientConfig": {"service": metadata}, "rules": self.rules}],
            }),
            json!({
                "apiVersion": "v1",
                "kind": "Service",
                "metadata": metadata,
                "spec": {"clusterIP": "10.96.0.50", "selector": {"app": "hook"}, "ports": [{"port": 443}]},
            }),
            json!({
                "apiVersion": "discovery.k8s.io/v1",
                "kind": "EndpointSlice",
                "metadata": metadata,
                "addressType": "IPv4",
                "ports": [{"port": 9443}],
                "endpoints": self.endpoints.iter().map(endpoint).collect::<Value>(),
            }),
            json!({
                "apiVersion": "apps/v1",
                "kind": "Deployment",
                "metadata": metadata,
                "spec": {"replicas": self.replicas, "template": {"metadata": metadata}},
            }),
        ];
        objects.extend(self.more_objects.clone());
        objects
    }

    async fn first_finding(self) -> Finding {
        let source = ObjectSource::Files(self.objects());
        let mut inventory = read_inventory(&source, "hookway-system").await.unwrap();
        inventory.webhooks[0].call.ca_bundle = self.ca_bundle.map(String::into_bytes);
        if let Some(ca_injector) = self.ca_injector {
            inventory.webhooks[0].is_auto_renewed = true;
            inventory.ca_injector = ca_injector;
        }
        let webhook = &inventory.webhooks[0];
        let dial_settings = DialSettings { service_dialling: ServiceDialling::ClusterIp, ..DialSettings::default() };
        let plan = DialPlan::new(webhook, &inventory.snapshot, &dial_settings);
        let observations = Observations {
            inventory: &inventory,
            uninjected_pods: Vec::new(),
            domain: &ClusterDomain::default(),
            api_server: None,
            dial_settings: &dial_settings,
            probes: plan.all_dials().cloned().zip(self.probes).collect(),
            hookway_status: self.gateway,
            local_hookway: self.local_hookway,
            calls_reach_pods: self.calls_reach_pods,
            routes: Default::default(),
            resolver: Default::default(),
            system_roots: Vec::new(),
            now: SystemTime::now(),
        };
        let diagnoses = vec![diagnose(webhook, &plan, self.call, &observations)];
        let mut report = Report { diagnoses, ..Report::default() };
        finish(&mut report, &observations, &source, "hookway-system");
        report.diagnoses.remove(0).findings.remove(0)
    }
}

fn failed_call(code: Code, evidence: &str) -> CallResult {
    let outcome = CallOutcome::Failed(Problem::new(code, evidence.into()));
    CallResult {
        real_calls: vec![RealCall { api_server: None, outcome, history: Default::default() }],
        ..CallResult::default()
    }
}

fn rules(group: &str, resource: &str) -> Value {
    json!([{"operations": ["*"], "apiGroups": [group], "apiVersions": ["*"], "resources": [resource]}])
}

/// The Leases of an API server and of a gateway on `host`, each renewed so many seconds ago.
fn leases(host: &str, api_server_age: i64, gateway_age: i64) -> Vec<Value> {
    let lease = |namespace, labels, age| {
        let renewed = Timestamp::now() - SignedDuration::from_secs(age);
        json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"namespace": namespace, "name": host, "labels": labels},
            "spec": {"holderIdentity": host, "renewTime": renewed.to_string()},
        })
    };
    vec![
        lease("kube-system", json!({"kubernetes.io/hostname": host}), api_server_age),
        lease("hookway-system", json!({"hookway.dev/role": "gateway"}), gateway_age),
    ]
}

/// A pod of the webhook whose container waits for the reason `waiting`, after it ended for the reason `ended`.
fn pod(waiting: &str, ended: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": "demo", "name": "hook-1", "labels": {"app": "hook"}},
        "spec": {"containers": [{"name": "main", "resources": {"limits": {"memory": "96Mi"}}}]},
        "status": {"containerStatuses": [{
            "name": "main",
            "state": {"waiting": {"reason": waiting}},
            "lastState": {"terminated": {"reason": ended, "exitCode": 137}},
        }]},
    })
}

/// A self-signed certificate for the webhook that was issued in `year`.
fn certificate(year: i32) -> rcgen::Certificate {
    let mut params = CertificateParams::new(["hook.demo.svc".to_owned()]).unwrap();
    params.not_before = rcgen::date_time_ymd(year, 1, 1);
    params.self_signed(&KeyPair::generate().unwrap()).unwrap()
}

fn serving(certificate: &rcgen::Certificate) -> ProbeResult {
    ProbeResult { chain: vec![certificate.der().clone()], error: None }
}

fn timeout() -> ProbeResult {
    ProbeError::Timeout(Duration::from_secs(5)).into()
}

fn commands(finding: &Finding) -> Vec<&str> {
    finding.fix.iter().map(String::as_str).filter(|line| !line.starts_with('#')).collect()
}

#[track_caller]
fn assert_advice(finding: &Finding, evidence: &str, first_command: &str) {
    assert!(finding.evidence.contains(evidence), "{finding:#?}");
    assert_eq!(commands(finding).first(), Some(&first_command), "{finding:#?}");
}

#[tokio::test]
async fn a_cluster_ip_that_is_silent_while_its_pod_answers_lacks_kube_proxy() {
    let finding =
        Scene { probes: vec![timeout(), serving(&certificate(2020))], ..Scene::default() }.first_finding().await;
    assert_advice(&finding, "has no kube-proxy", "sudo hookway install host");
    assert!(!finding.fix.concat().contains("9443"), "{finding:#?}");
}

#[tokio::test]
async fn kube_proxy_is_not_blamed_on_a_managed_control_plane() {
    assert!(Scene::timing_out(Vec::new()).first_finding().await.evidence.contains("kube-proxy"));
    let metadata = json!({"name": "a", "labels": {"cloud.google.com/gke-nodepool": "a"}});
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata});
    let finding = Scene::timing_out(vec![node]).first_finding().await;
    assert!(finding.fix[0].contains("port 9443") && !finding.evidence.contains("kube-proxy"), "{finding:#?}");
}

#[tokio::test]
async fn a_stopped_unit_explains_both_a_refusal_and_a_timeout() {
    for probes in [vec![timeout(), timeout()], vec![ProbeError::Refused.into(), ProbeError::Refused.into()]] {
        let local_hookway = LocalHookway { host_unit: UnitState::Stopped("inactive".into()), ..Default::default() };
        let scene = Scene { probes, local_hookway, more_objects: leases(&host::name(), 0, 0), ..Scene::default() };
        let finding = scene.first_finding().await;
        assert_advice(&finding, "hookway.service is inactive", "sudo systemctl start hookway");
        assert_eq!(finding.code, Code::GatewayMissing);
    }
}

#[tokio::test]
async fn from_elsewhere_a_gateway_is_stopped_only_if_its_lease_lags_the_api_servers() {
    let finding = Scene::timing_out(leases("cp-0", 5, 45)).first_finding().await;
    assert_advice(&finding, "Hookway has stopped on cp-0", "sudo systemctl start hookway");
    let with_a_slow_clock = Scene::timing_out(leases("cp-0", 600, 605)).first_finding().await;
    assert_eq!(with_a_slow_clock.code, Code::ConnectTimeout);
}

#[tokio::test]
async fn a_gateway_that_has_no_agent_and_cannot_reach_the_pod_needs_one() {
    let refusal = "502 hookway: demo/hook:443 is unreachable (10.244.1.7:9443: no answer in 4 s)";
    let listeners = [("tunnel".into(), "[::]:15443".into())].into();
    let gateway = Some(Status { proxy: Some(ProxyStatus::default()), listeners, ..Status::default() });
    let probes = vec![ProbeError::ProxyRefused(refusal.into()).into(), timeout()];
    let finding = Scene { probes, gateway, ..Scene::default() }.first_finding().await;
    assert_advice(&finding, "no agent is connected", "sudo hookway install agent");
    assert_eq!(finding.code, Code::AgentMissing);
}

#[tokio::test]
async fn when_no_lease_is_renewed_the_gateway_is_the_first_suspect() {
    let finding = Scene::timing_out(leases("cp-0", 600, 605)).first_finding().await;
    assert_advice(&finding, "Hookway may have stopped on cp-0", "sudo systemctl start hookway");
}

#[tokio::test]
async fn while_other_pods_are_reached_neither_a_gateway_nor_kube_proxy_is_blamed() {
    for objects in [Vec::new(), leases("cp-0", 5, 45)] {
        let finding = Scene { calls_reach_pods: true, ..Scene::timing_out(objects) }.first_finding().await;
        assert!(finding.fix[0].contains("port 9443"), "{finding:#?}");
    }
}

#[tokio::test]
async fn another_hosts_stopped_gateway_does_not_explain_a_dial_from_this_one() {
    let probes = vec![timeout(), timeout()];
    let finding = Scene { probes, more_objects: leases("other", 5, 45), ..Scene::default() }.first_finding().await;
    assert_eq!(finding.code, Code::ConnectTimeout);
}

/// The finding from elsewhere for a call that times out, while the gateway lists agents on `nodes`.
async fn with_agents_on(nodes: &[&str]) -> Finding {
    let mut objects = leases("cp-0", 0, 0);
    objects[1]["metadata"]["annotations"] = json!({VERSION_ANNOTATION: "1"});
    let roster = Roster::of(nodes.iter().map(|node| (*node, AgentFacts::default()))).unwrap();
    let mut lease = roster.to_lease(&serde_json::from_value(objects[1].clone()).unwrap());
    lease.metadata.namespace = Some("hookway-system".into());
    objects.push(json!(lease));
    Scene::timing_out(objects).first_finding().await
}

#[tokio::test]
async fn from_elsewhere_the_gateways_list_tells_which_agents_are_missing() {
    assert_advice(&with_agents_on(&[]).await, "no agent is connected", INSTALL_AGENT);
    assert_advice(&with_agents_on(&["node-2"]).await, "no gateway has an agent on node-1", INSTALL_AGENT);
    assert!(!with_agents_on(&["node-1"]).await.evidence.contains("agent"));
}

/// The finding for two replicas, of which only the first has a trusted certificate.
async fn two_replicas(trusted_year: i32, untrusted_year: i32) -> Finding {
    let trusted = certificate(trusted_year);
    let probes = vec![serving(&trusted), serving(&trusted), serving(&certificate(untrusted_year))];
    let endpoints = vec!["10.244.1.7", "10.244.1.8"];
    Scene { probes, endpoints, ca_bundle: Some(trusted.pem()), ..Scene::default() }.first_finding().await
}

#[tokio::test]
async fn only_the_replica_with_a_stale_certificate_is_replaced() {
    assert_eq!(commands(&two_replicas(2021, 2020).await), ["kubectl -n demo delete pod at-10.244.1.8"]);
}

#[tokio::test]
async fn the_ca_of_a_newer_replica_is_added_to_the_bundle() {
    let finding = two_replicas(2020, 2021).await;
    assert!(commands(&finding)[0].contains("| base64 -d | awk 1 - ca.crt |"), "{finding:#?}");
}

#[tokio::test]
async fn what_keeps_a_pod_from_running_is_named() {
    for (pod, evidence, command) in [
        (pod("CrashLoopBackOff", "Error"), "CrashLoopBackOff", "logs hook-1 -c main --previous"),
        (
            pod("CrashLoopBackOff", "OOMKilled"),
            "OOMKilled",
            "set resources deployment/hook -c main --limits=memory=192Mi",
        ),
        (pod("ImagePullBackOff", "OOMKilled"), "ImagePullBackOff", "describe pod hook-1"),
    ] {
        let finding = Scene { more_objects: vec![pod], ..Scene::without_endpoints() }.first_finding().await;
        assert_advice(&finding, evidence, &format!("kubectl -n demo {command}"));
    }
}

#[tokio::test]
async fn a_fix_that_the_webhook_would_refuse_is_made_while_it_is_suspended() {
    for rules in [rules("", "pods"), rules("apps", "deployments/scale"), rules("*", "*")] {
        let finding = Scene { rules, replicas: 0, ..Scene::without_endpoints() }.first_finding().await;
        let expected = [
            "hookway suspend ValidatingWebhookConfiguration/policy/policy.test",
            "kubectl -n demo scale deployment/hook --replicas=1",
            "kubectl -n demo rollout status deployment/hook --timeout=2m",
            "hookway resume ValidatingWebhookConfiguration/policy/policy.test",
        ];
        assert_eq!(commands(&finding), expected);
    }
}

#[tokio::test]
async fn for_a_fix_that_nothing_refuses_suspending_is_only_offered() {
    let scene = Scene { rules: rules("apps", "deployments"), replicas: 0, ..Scene::without_endpoints() };
    let finding = scene.first_finding().await;
    assert_advice(&finding, "deployment/hook has replicas: 0", "kubectl -n demo scale deployment/hook --replicas=1");
    assert!(finding.fix.last().unwrap().starts_with("#   hookway suspend "), "{finding:#?}");
}

#[tokio::test]
async fn a_deadlock_is_broken_first_by_a_patch_that_no_webhook_sees() {
    let finding = Scene { rules: rules("*", "*"), ..Scene::without_endpoints() }.first_finding().await;
    assert_eq!(finding.code, Code::SelfDeadlock);
    assert!(commands(&finding)[0].starts_with("kubectl patch validatingwebhookconfiguration/"), "{finding:#?}");
}

#[tokio::test]
async fn a_missing_cainjector_explains_an_empty_bundle() {
    let scene = Scene { ca_bundle: Some(String::new()), ca_injector: Some(CaInjector::Missing), ..Scene::default() };
    assert!(scene.first_finding().await.evidence.contains("cainjector, which is missing"));
}

#[tokio::test]
async fn only_a_handshake_with_something_that_is_not_tls_gets_advice_about_ports() {
    for (message, advice) in [
        ("remote error: tls: certificate required", "wants a client certificate"),
        ("tls: failed to verify certificate: x509: insecure algorithm SHA1-RSA", "Issue its certificate again"),
        ("tls: server's certificate contains an unsupported type of public key", "Issue its certificate again"),
        ("remote error: tls: protocol version not supported", "TLS 1.2 or 1.3"),
        ("remote error: tls: unrecognized name", "has loaded a certificate and a key for hook.demo.svc"),
        ("http: server gave HTTP response to HTTPS client", "targetPort"),
    ] {
        let evidence = format!(r#"Post "https://certificate-policy.demo.svc:443/": {message}"#);
        let call = Some(failed_call(Code::TlsHandshake, &evidence));
        let fix = Scene { call, ..Scene::default() }.first_finding().await.fix.concat();
        assert!(fix.contains(advice) && fix.contains("targetPort") == (advice == "targetPort"), "{message}: {fix}");
    }
}
