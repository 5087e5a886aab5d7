//! The gateway from a listener to an agent, on streams in memory and a paused clock.

use std::io::Write;

use hookway_cluster::Key;
use hookway_cluster::status::{DialFailure, RefusalCode};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::{Instant, sleep, timeout};

use super::refusal::Refusal;
use super::*;
use crate::io::copy::client_hello;
use crate::io::deny_list::DenyList;
use crate::io::limiter::{LimitKey, LimitKind};
use crate::io::stream::{TunnelBudget, in_memory};
use crate::tunnel::server::FakeAgent;

pub(crate) const HOOK: &str = "10.96.0.50:443";
const HUNG: &str = "10.96.0.51:443";

/// A gateway that reaches pods only by agents. The Services `hook`, which is a webhook, and `hung`, which is
/// an aggregated API, each have a pod on `node-1`.
pub(crate) fn gateway() -> Arc<Gateway> {
    let mut manifests = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
    let mut objects = vec![json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-1"}})];
    for (name, octet) in [("hook", 50), ("hung", 51)] {
        objects.push(json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": name},
            "spec": {"clusterIP": format!("10.96.0.{octet}"), "ports": [{"port": 443}]},
        }));
        objects.push(json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
            "ports": [{"port": 9443}],
            "endpoints": [{"addresses": [format!("10.244.1.{octet}")], "nodeName": "node-1"}],
        }));
    }
    objects.push(json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "hook"},
        "webhooks": [{"clientConfig": {"service": {"namespace": "default", "name": "hook"}}}],
    }));
    objects.push(json!({
        "apiVersion": "apiregistration.k8s.io/v1",
        "kind": "APIService",
        "metadata": {"name": "v1.hung.test"},
        "spec": {"service": {"namespace": "default", "name": "hung"}},
    }));
    write!(manifests, "{}", json!({"apiVersion": "v1", "kind": "List", "items": objects})).unwrap();
    Gateway::start(GatewayOptions {
        cluster: Cluster::from_files(&[manifests.path().into()], &ClusterDomain::default()).unwrap(),
        client: None,
        domain: "cluster.local".parse().unwrap(),
        guard: DenyList::default(),
        route: RouteMode::Tunnel,
        budget: TunnelBudget::of_bytes(1 << 20),
        mark: "0x40".parse().unwrap(),
        half_close_timeout: Duration::from_secs(300),
        shutdown: Shutdown::default(),
    })
}

/// Connects as a listener would, and returns the client's end.
pub(crate) async fn connect(gateway: &Arc<Gateway>, destination: &str) -> Result<DuplexStream, Refusal> {
    let connection = gateway.connect(ListenerKind::EgressSocket, &destination.parse().unwrap()).await?;
    let (stream, client) = in_memory();
    let forwarder = gateway.clone();
    gateway.shutdown().spawn_connection(async move { forwarder.forward(stream, None, connection).await });
    Ok(client)
}

/// A connection as the API server keeps it: past its handshake and its first calls, and idle.
pub(crate) async fn pooled(gateway: &Arc<Gateway>) -> DuplexStream {
    connect_and_exchange(gateway, HOOK).await
}

async fn connect_and_exchange(gateway: &Arc<Gateway>, destination: &str) -> DuplexStream {
    let mut client = connect(gateway, destination).await.unwrap();
    for _ in 0..4 {
        echo(&mut client, &client_hello(&["http/1.1"])).await;
    }
    client
}

/// Sends `message`, and asserts that it comes back.
pub(crate) async fn echo(client: &mut DuplexStream, message: &[u8]) {
    let mut reply = vec![0; message.len()];
    client.write_all(message).await.unwrap();
    client.read_exact(&mut reply).await.unwrap();
    assert_eq!(reply, message);
}

/// Whether the gateway closes the connection within `seconds`.
pub(crate) async fn is_closed_within(seconds: u64, client: &mut DuplexStream) -> bool {
    timeout(Duration::from_secs(seconds), client.read_u8()).await.is_ok_and(|read| read.is_err())
}

/// Takes every stream that the Service `hung` can get.
async fn connect_until_refused(gateway: &Arc<Gateway>) -> (Vec<DuplexStream>, Refusal) {
    let mut held = Vec::new();
    loop {
        match connect(gateway, HUNG).await {
            Ok(client) => held.push(client),
            Err(refusal) => return (held, refusal),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_reaches_the_services_pod_through_its_nodes_agent() {
    let gateway = gateway();
    let agent = FakeAgent::connect(&gateway, 16).await;
    echo(&mut connect(&gateway, HOOK).await.unwrap(), b"hello").await;
    assert_eq!(agent.dialled(), ["10.244.1.50:9443"]);
}

#[tokio::test(start_paused = true)]
async fn with_no_agent_a_connection_is_refused() {
    assert_eq!(connect(&gateway(), HOOK).await.unwrap_err().code(), RefusalCode::AgentMissing);
}

#[tokio::test(start_paused = true)]
async fn the_status_says_how_an_agents_dial_failed() {
    let cases = [
        (Some("refused"), DialFailure::Refused),
        (Some("no-route"), DialFailure::NoRoute),
        (Some("a-kind-of-a-later-release"), DialFailure::Other),
        (None, DialFailure::Other),
    ];
    for (header, expected) in cases {
        let gateway = gateway();
        let agent = FakeAgent::connect(&gateway, 16).await;
        agent.fail_dials(header);
        let refusal = connect(&gateway, HOOK).await.unwrap_err();
        assert_eq!(
            refusal.to_string(),
            "default/hook:443 is unreachable (10.244.1.50:9443 by the agent on node-1: it failed)"
        );
        assert_eq!(gateway.proxy_status().refusals[0].dial_failures, [expected]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_at_its_limit_of_streams_does_not_block_another() {
    let gateway = gateway();
    let _agent = FakeAgent::connect(&gateway, 16).await;
    let (held, _) = connect_until_refused(&gateway).await;
    assert_eq!(held.len(), 12);
    let started = Instant::now();
    echo(&mut connect(&gateway, HOOK).await.unwrap(), b"hello").await;
    assert_eq!(started.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_at_the_limit_names_the_limit_and_shows_in_the_status() {
    let gateway = gateway();
    let _agent = FakeAgent::connect(&gateway, 16).await;
    let (_held, refusal) = connect_until_refused(&gateway).await;
    assert_eq!(
        refusal.to_string(),
        "default/hung:443 has too many connections open (10.244.1.51:9443 by the agent on node-1: it holds 12 of the \
         16 streams of that tunnel, and the rest are kept for other targets)"
    );
    let status = json!(gateway.proxy_status());
    assert_eq!(status["refusals"][0]["code"], "overloaded");
    assert_eq!(status["atLimit"][0]["target"], "default/hung");
    assert_eq!(status["atLimit"][0]["node"], "node-1");
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_waits_at_the_limit_gets_the_next_free_stream() {
    let gateway = gateway();
    let _agent = FakeAgent::connect(&gateway, 16).await;
    let (mut held, _) = connect_until_refused(&gateway).await;
    let freeing = async {
        sleep(Duration::from_secs(2)).await;
        held.pop();
    };
    let (connected, ()) = tokio::join!(connect(&gateway, HUNG), freeing);
    connected.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_service_at_its_limit_of_connections_does_not_block_another() {
    let gateway = gateway();
    let _agent = FakeAgent::connect(&gateway, 16).await;
    let hung = LimitKey { group: Key::namespaced("default", "hung"), endpoint: None };
    let _held: Vec<_> = std::iter::from_fn(|| gateway.connection_limiter.try_acquire(hung.clone()).ok()).collect();
    assert!(matches!(connect(&gateway, HUNG).await, Err(Refusal::Overloaded { limit: LimitKind::Connections, .. })));
    connect(&gateway, HOOK).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_drain_ends_a_pooled_connection_without_waiting_for_its_deadline() {
    let gateway = gateway();
    let _agent = FakeAgent::connect(&gateway, 16).await;
    let mut client = pooled(&gateway).await;
    assert_eq!(gateway.shutdown().drain(sleep(Duration::from_secs(5))).await, 0);
    assert!(is_closed_within(0, &mut client).await);
}

#[tokio::test(start_paused = true)]
async fn a_drain_leaves_an_upgraded_stream_to_an_aggregated_api_until_its_deadline() {
    let gateway = gateway();
    let _agent = FakeAgent::connect(&gateway, 16).await;
    let mut console = connect_and_exchange(&gateway, HUNG).await;
    let draining = gateway.shutdown().drain(sleep(Duration::from_secs(5)));
    let (aborted, is_closed) = tokio::join!(draining, is_closed_within(4, &mut console));
    assert_eq!(aborted, 1);
    assert!(!is_closed);
}
