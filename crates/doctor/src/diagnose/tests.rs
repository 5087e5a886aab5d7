//! Diagnoses of a small cluster, in which each test makes up what the probes showed.

use std::collections::BTreeSet;
use std::time::SystemTime;

use hookway_cluster::ClusterDomain;
use hookway_cluster::status::{ConnectedAgent, DialFailure, ProxyStatus, RecentRefusal, RefusalCode, Status};
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::*;
use crate::dial_plan::{DialSettings, ServiceDialling};
use crate::finding::{Code, Severity};
use crate::inventory::read_inventory;
use crate::probe::ProbeError;
use crate::source::ObjectSource;

/// One webhook, whose Service has one ready pod that a NetworkPolicy isolates.
const CLUSTER: &str = "
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: policy}
webhooks:
- name: policy.test
  rules: [{operations: [CREATE], apiGroups: [''], apiVersions: [v1], resources: [configmaps]}]
  clientConfig: {service: {namespace: demo, name: hook}}
---
apiVersion: v1
kind: Service
metadata: {namespace: demo, name: hook}
spec: {clusterIP: 10.96.0.50, selector: {app: hook}, ports: [{port: 443}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {namespace: demo, name: hook, labels: {kubernetes.io/service-name: hook}}
addressType: IPv4
ports: [{port: 9443}]
endpoints: [{addresses: [10.244.1.7], nodeName: node-1}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {namespace: demo, name: deny-all, labels: }
spec: {podSelector: {}}
";

/// The finding for a dial to the webhook's pod that fails with `error`, on a host whose gateway has this status.
async fn finding_for(error: ProbeError, gateway: Option<ProxyStatus>) -> Finding {
    let source = ObjectSource::Files(hookway_base::yaml::parse(CLUSTER).unwrap());
    let mut inventory = read_inventory(&source, "hookway-system").await.unwrap();
    // With certificate checks off, the empty caBundle is not a second finding.
    inventory.webhooks[0].call.ca_bundle = None;
    let webhook = &inventory.webhooks[0];
    let dial_settings = DialSettings { service_dialling: ServiceDialling::Endpoints, ..DialSettings::default() };
    let plan = DialPlan::new(webhook, &inventory.snapshot, &dial_settings);
    let observations = Observations {
        inventory: &inventory,
        uninjected_pods: Vec::new(),
        domain: &ClusterDomain::default(),
        api_server: None,
        dial_settings: &dial_settings,
        probes: [(plan.dials[0].clone(), error.into())].into(),
        hookway_status: Some(Status { proxy: gateway, ..Status::default() }),
        local_hookway: Default::default(),
        calls_reach_pods: false,
        routes: Default::default(),
        resolver: Default::default(),
        system_roots: Vec::new(),
        now: SystemTime::now(),
    };
    let [finding] = diagnose(webhook, &plan, None, &observations).findings.try_into().unwrap();
    finding
}

/// The status of a gateway that has just refused the dial to the webhook's pod.
fn gateway_that_refused(code: RefusalCode, reason: &str, dial_failures: &[DialFailure]) -> ProxyStatus {
    let refusal = RecentRefusal {
        destination: "10.244.1.7:9443".into(),
        code,
        reason: reason.into(),
        dial_failures: dial_failures.into(),
        count: 1,
        last: Timestamp::now().to_string(),
    };
    ProxyStatus { refusals: vec![refusal], ..ProxyStatus::default() }
}

/// The finding for a captured dial that the gateway has reset.
async fn finding_for_reset(code: RefusalCode, reason: &str, dial_failures: &[DialFailure]) -> Finding {
    finding_for(ProbeError::Closed, Some(gateway_that_refused(code, reason, dial_failures))).await
}

/// A refusal by a gateway, and what the doctor should make of it.
struct RefusalCase {
    refusal: RefusalCode,
    /// The gateway's reply to a CONNECT.
    status_line: &'static str,
    code: Code,
    /// Words that the fix must have.
    fix: &'static str,
}

const REFUSALS: [RefusalCase; 11] = [
    RefusalCase {
        refusal: RefusalCode::NotSynced,
        status_line: "503 hookway: the cluster has not been read yet; see /readyz",
        code: Code::ConnectRefused,
        fix: "has not yet read the cluster",
    },
    RefusalCase {
        refusal: RefusalCode::Forbidden,
        status_line: "403 hookway: demo/hook:443 is not allowed: 127.0.0.1:443 is a loopback address",
        code: Code::ConnectRefused,
        fix: "Hookway never dials",
    },
    RefusalCase {
        refusal: RefusalCode::NotATarget,
        status_line: "403 hookway: 10.0.0.21:22 is no Service, endpoint, pod or kubelet of this cluster",
        code: Code::ConnectRefused,
        fix: "proxies only to",
    },
    RefusalCase {
        refusal: RefusalCode::Overloaded,
        status_line: "503 hookway: demo/hook:443 has too many connections open (10.244.1.7:9443: no answer in 4 s)",
        code: Code::ConnectRefused,
        fix: "usually means that it hangs",
    },
    RefusalCase {
        refusal: RefusalCode::LookupFailed,
        status_line: "503 hookway: cannot tell whether 10.244.1.9:80 is a pod: timed out",
        code: Code::ConnectRefused,
        fix: "could not ask the API server",
    },
    RefusalCase {
        refusal: RefusalCode::ServiceMissing,
        status_line: "404 hookway: there is no Service demo/hook",
        code: Code::ServiceMissing,
        fix: "Create that Service",
    },
    RefusalCase {
        refusal: RefusalCode::PortMissing,
        status_line: "404 hookway: demo/hook has no TCP port 80 (it has 443)",
        code: Code::PortMissing,
        fix: "Add that port",
    },
    RefusalCase {
        refusal: RefusalCode::NoEndpoints,
        status_line: "503 hookway: demo/hook:443 has no endpoints",
        code: Code::NoEndpoints,
        fix: "Start its pods",
    },
    RefusalCase {
        refusal: RefusalCode::NoneReady,
        status_line: "503 hookway: demo/hook:443 has no ready endpoint (2 not ready)",
        code: Code::NoneReady,
        fix: "why its pods are not ready",
    },
    RefusalCase {
        refusal: RefusalCode::AgentMissing,
        status_line: "503 hookway: demo/hook:443 needs an agent, and none is connected",
        code: Code::AgentMissing,
        fix: "# On node-1:\nsudo hookway install agent",
    },
    RefusalCase {
        refusal: RefusalCode::Unreachable,
        status_line: "502 hookway: demo/hook:443 is unreachable (10.244.1.7:9443: no answer in 4 s)",
        code: Code::ConnectTimeout,
        fix: "run an agent on node-1",
    },
];

#[tokio::test]
async fn each_refusal_of_a_connect_has_its_own_fix() {
    let mut fixes = BTreeSet::new();
    for case in REFUSALS {
        let finding = finding_for(ProbeError::ProxyRefused(case.status_line.into()), None).await;
        let fix = finding.fix.join("\n");
        assert!(fix.contains(case.fix) && !fix.contains("TLS"), "{finding:#?}");
        assert_eq!(finding.code, case.code, "{finding:#?}");
        fixes.insert(fix);
    }
    assert_eq!(fixes.len(), REFUSALS.len());
}

#[tokio::test]
async fn a_refusal_in_the_status_is_known_by_its_code_and_not_by_its_words() {
    for case in REFUSALS {
        let finding = finding_for_reset(case.refusal, "reworded", &[DialFailure::Timeout]).await;
        assert!(finding.fix.join("\n").contains(case.fix), "{finding:#?}");
        assert_eq!(finding.code, case.code, "{finding:#?}");

        let gateway = gateway_that_refused(case.refusal, "reworded", &[DialFailure::Timeout]);
        let by_connect = finding_for(ProbeError::ProxyRefused("503 hookway: reworded".into()), Some(gateway)).await;
        assert_eq!(by_connect.code, case.code, "{by_connect:#?}");
        assert_eq!(by_connect.fix, finding.fix);
    }
}

#[tokio::test]
async fn a_refusal_of_a_later_release_gets_no_tls_advice() {
    let finding = finding_for_reset(RefusalCode::Unknown, "something new", &[]).await;
    assert_eq!(finding.code, Code::ConnectRefused);
    assert!(finding.fix.join("\n").contains("newer than this doctor"), "{finding:#?}");
}

#[tokio::test]
async fn the_dial_failures_give_the_code_of_an_unreachable_endpoint() {
    use DialFailure::*;
    for (failures, code) in [
        (&[Timeout][..], Code::ConnectTimeout),
        (&[Timeout, Refused], Code::ConnectRefused),
        (&[Other, Refused, NoRoute], Code::NoRoute),
        (&[Other], Code::ConnectRefused),
    ] {
        assert_eq!(finding_for_reset(RefusalCode::Unreachable, "reworded", failures).await.code, code, "{failures:?}");
    }
}

#[tokio::test]
async fn a_gateway_or_agent_of_the_first_release_is_understood_without_dial_failures() {
    for (attempt, code) in [
        ("no answer in 4 s", Code::ConnectTimeout),
        ("connection refused", Code::ConnectRefused),
        ("network is unreachable", Code::NoRoute),
    ] {
        let reason = format!("demo/hook:443 is unreachable (10.244.1.7:9443: {attempt})");
        for failures in [&[][..], &[DialFailure::Other]] {
            assert_eq!(finding_for_reset(RefusalCode::Unreachable, &reason, failures).await.code, code, "{reason}");
        }
    }
}

#[tokio::test]
async fn an_unreachable_pod_on_the_one_node_without_an_agent_needs_an_agent() {
    let mut gateway = gateway_that_refused(RefusalCode::Unreachable, "no answer in 4 s", &[DialFailure::Timeout]);
    gateway.agents = vec![ConnectedAgent { node: "node-2".into(), ..ConnectedAgent::default() }];
    gateway.nodes_without_agent = vec!["node-1".into()];
    let finding = finding_for(ProbeError::Closed, Some(gateway)).await;
    assert_eq!(finding.code, Code::AgentMissing);
    assert_eq!(finding.fix, ["# On node-1:", "sudo hookway install agent"]);
}

#[tokio::test]
async fn network_policies_are_mentioned_only_if_the_pod_was_to_be_dialled() {
    let mentions_policy = |finding: Finding| finding.evidence.ends_with("may connect to its pods: deny-all");
    assert!(mentions_policy(finding_for(ProbeError::Refused, None).await));
    assert!(mentions_policy(finding_for_reset(RefusalCode::Unreachable, "", &[DialFailure::Refused]).await));
    assert!(!mentions_policy(finding_for_reset(RefusalCode::NotSynced, "", &[]).await));
}

#[tokio::test]
async fn an_old_refusal_does_not_explain_a_reset() {
    let mut gateway = gateway_that_refused(RefusalCode::AgentMissing, "it needs an agent", &[]);
    gateway.refusals[0].last = (Timestamp::now() - SignedDuration::from_mins(1)).to_string();
    let finding = finding_for(ProbeError::Closed, Some(gateway)).await;
    assert_eq!((finding.code, finding.severity), (Code::ConnectRefused, Severity::Error));
    assert!(finding.evidence.contains("is closed before the TLS handshake"), "{finding:#?}");
}

#[tokio::test]
async fn konnectivity_without_an_agent_gets_advice_about_konnectivity() {
    let finding = finding_for(ProbeError::ProxyRefused("503 No agent available".into()), None).await;
    assert_eq!(finding.code, Code::AgentMissing);
    assert!(finding.fix.join("\n").contains("k8s-app=konnectivity-agent"), "{finding:#?}");
}
