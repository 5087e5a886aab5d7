use hookway_cluster::snapshot_from_text;
use hookway_cluster::status::PathKind;
use serde_json::{Value, json};

use super::*;

/// A cluster whose API server calls these ports of the Service `demo/hook`.
fn calling(ports: impl IntoIterator<Item = u16>) -> Snapshot {
    calling_with_bundle(ports, "")
}

fn calling_with_bundle(ports: impl IntoIterator<Item = u16>, bundle: &str) -> Snapshot {
    let service = |port| json!({"namespace": "demo", "name": "hook", "port": port});
    let webhook = |port| json!({"clientConfig": {"service": service(port), "caBundle": bundle}});
    let configuration = json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "all"},
        "webhooks": ports.into_iter().map(webhook).collect::<Vec<_>>(),
    });
    snapshot_from_text(&configuration.to_string()).unwrap()
}

fn port(port: u16) -> ServicePort {
    ServicePort { service: Key::namespaced("demo", "hook"), port }
}

/// The records of a cluster whose one webhook has just passed a check through the agent on `node-1`.
fn one_that_is_up() -> WebhookRecords {
    let webhooks = WebhookRecords::default();
    webhooks.sync(&calling([1]), true);
    let node = Some(Key::global("node-1"));
    let upstream = Some(UpstreamInfo { address: "10.244.1.7:9443".parse().unwrap(), path: PathKind::Agent, node });
    webhooks.record_check(&webhooks.due(INTERVAL)[0], CheckResult { upstream, ..Verdict::Up.into() });
    webhooks
}

#[test]
fn records_are_bounded_and_a_late_check_does_not_bring_a_deleted_one_back() {
    let webhooks = WebhookRecords::default();
    assert_eq!(webhooks.sync(&calling(1..=503), true), 3);
    let late = webhooks.due(INTERVAL).remove(0);
    assert_eq!(webhooks.sync(&calling([503, 503]), true), 0);
    for due in [late, webhooks.due(INTERVAL).remove(0)] {
        webhooks.record_check(&due, Verdict::Up.into());
    }
    let checked: Vec<_> = webhooks.checks().into_iter().map(|check| check.webhook).collect();
    assert_eq!(checked, ["demo/hook:503"]);
}

#[tokio::test(start_paused = true)]
async fn webhooks_found_at_the_start_are_due_first_then_one_that_is_down_then_the_others() {
    let webhooks = WebhookRecords::default();
    webhooks.sync(&calling(1..=3), true);
    webhooks.sync(&calling(1..=4), false);
    let first = webhooks.due(INTERVAL);
    webhooks.record_check(&first[0], Verdict::Up.into());
    webhooks.record_check(&first[1], Verdict::Down((&Refusal::NoEndpoints(port(2))).into()).into());
    for (wait, expected) in [(Duration::ZERO, 3..=3), (RETRY_INTERVAL, 2..=3), (INTERVAL, 1..=4)] {
        tokio::time::advance(wait).await;
        let due: Vec<_> = webhooks.due(INTERVAL).iter().map(|due| due.webhook.port).collect();
        assert_eq!(due, expected.collect::<Vec<_>>());
    }
}

#[tokio::test(start_paused = true)]
async fn a_pass_stops_counting_when_what_it_rested_on_changes() {
    let changes: [fn(&WebhookRecords); 4] = [
        WebhookRecords::forget_arrivals,
        |webhooks| assert_eq!(webhooks.sync(&calling_with_bundle([1], "b3RoZXI="), false), 0),
        |webhooks| webhooks.note_lost_agents(|node| node.as_str() == "node-1"),
        |webhooks| {
            let refusal = Refusal::NoEndpoints(port(1));
            webhooks.record_refusal(refusal.service().unwrap(), &refusal);
        },
    ];
    for change in changes {
        let webhooks = one_that_is_up();
        change(&webhooks);
        assert_eq!(webhooks.status()[0].up, None);
        tokio::time::advance(MIN_INTERVAL).await;
        assert_eq!(webhooks.due(INTERVAL).len(), 1);
    }
}

#[test]
fn a_pass_outlasts_changes_that_do_not_concern_it() {
    let webhooks = one_that_is_up();
    webhooks.sync(&calling([1, 2]), false);
    webhooks.note_lost_agents(|node| node.as_str() == "node-2");
    assert_eq!(webhooks.status()[0].up, Some(true));
}

#[test]
fn a_refusal_is_recorded_for_its_own_port_and_does_not_count_as_a_check() {
    let webhooks = WebhookRecords::default();
    let refusal = Refusal::NoEndpoints(port(2));
    webhooks.sync(&calling(1..=2), true);
    webhooks.record_refusal(refusal.service().unwrap(), &refusal);
    let status = json!(webhooks.status());
    assert_eq!(status[0]["lastError"], Value::Null);
    assert_eq!(status[1]["lastError"]["code"], "no-endpoints");
    assert!(webhooks.checks().is_empty());
}

const INTERVAL: Duration = Duration::from_secs(60);
