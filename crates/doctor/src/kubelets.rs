//! Testing whether the API server reaches the kubelets, as `kubectl logs` and `kubectl exec` need it to.
//!
//! The API server makes the call itself, so the test covers its resolver, its routes and its egress selector. It
//! reports a failed call only as a message, so this module has to match on Go's wording.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use hookway_base::text::root_cause;
use hookway_cluster::api::{self, ApiError, Connection};
use kube::Client;
use serde_json::Value;
use tokio::time::timeout;

use crate::inventory::Inventory;
use crate::probe::TOO_BUSY;
use crate::probe::servers::{self, Server};

/// A kubelet to which the API server cannot connect.
#[derive(Debug)]
#[non_exhaustive]
pub struct UnreachableKubelet {
    /// The name of its Node.
    pub node: String,
    /// What the API server said, or that it said nothing in time.
    pub evidence: String,
}

/// Has the API server call the kubelets of up to 20 Nodes, and returns those to which it could not connect.
///
/// A Node that is not ready is left out, because its kubelet may simply be down.
pub async fn unreachable_kubelets(client: &Client) -> Result<Vec<UnreachableKubelet>, ApiError> {
    let nodes = list(client, "nodes", "limit=500").await?;
    let call = async |node| call_kubelet(client, node, log_path(client, node).await.as_deref()).await;
    let calls = join_all(sample(&nodes).into_iter().map(call)).await;
    let failures = calls.into_iter().filter_map(|call| call.ok().flatten());
    let unreachable = failures.filter(|failure| failure.fault == KubeletFault::NoConnection);
    Ok(unreachable.map(|KubeletFailure { node, evidence, .. }| UnreachableKubelet { node, evidence }).collect())
}

/// What the doctor's test of the kubelets showed.
#[derive(Default)]
pub(crate) struct KubeletTest {
    pub(crate) failures: Vec<KubeletFailure>,
    /// A sentence that says why the test was not made, if it was not.
    pub(crate) note: Option<String>,
}

impl KubeletTest {
    /// Leaves out the kubelets whose only fault is that they gave no answer in time.
    pub(crate) fn discount_silence(&mut self) {
        if self.failures.iter().any(|failure| failure.is_silent) {
            self.failures.retain(|failure| !failure.is_silent);
            self.note = Some(not_fully_tested(TOO_BUSY));
        }
    }
}

pub(crate) struct KubeletFailure {
    pub(crate) node: String,
    /// The API server whose call failed, if it is one of several and was asked at its own address.
    pub(crate) api_server: Option<SocketAddr>,
    pub(crate) fault: KubeletFault,
    pub(crate) evidence: String,
    /// Whether `kubectl logs` is sure to fail in the same way.
    pub(crate) is_certain: bool,
    /// Whether the doctor stopped waiting before the API server had said anything.
    is_silent: bool,
}

/// How far the API server's call to a kubelet got.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KubeletFault {
    NoConnection,
    Certificate,
    /// The kubelet does not accept the API server's credentials, or grants them nothing.
    Refused,
}

/// Has each API server call the kubelets of up to 20 ready Nodes. It gives at most one failure for each Node.
pub(crate) async fn test_kubelets(connection: Option<&Connection>, inventory: &Inventory) -> KubeletTest {
    let Some(connection) = connection else { return KubeletTest::default() };
    let (servers, _) = servers::find(connection, inventory);
    let test = async {
        let client = &connection.client;
        let (nodes, answers) = tokio::join!(list(client, "nodes", "limit=500"), join_all(servers.iter().map(answers)));
        // The inventory has read the Nodes too, and reports it if that fails.
        let mut nodes = nodes.unwrap_or_default();
        nodes.retain(|node| ready_status(node).is_some());
        let servers: Vec<_> =
            servers.iter().zip(answers).filter_map(|(server, is_up)| is_up.then_some(server)).collect();
        join_all(sample(&nodes).into_iter().map(|node| call_from_each(&servers, client, node))).await
    };
    let calls = timeout(TEST_TIMEOUT, test).await.unwrap_or_else(|_| vec![Err("the doctor ran out of time".into())]);
    let reason = calls.iter().find_map(|call| call.as_ref().err());
    KubeletTest {
        note: reason.map(|reason| not_fully_tested(reason)),
        failures: calls.into_iter().filter_map(|call| call.ok().flatten()).collect(),
    }
}

fn not_fully_tested(reason: &str) -> String {
    format!("Whether `kubectl logs` works was not fully tested: {reason}.")
}

/// Whether the doctor reaches `server`. Otherwise its silence would be taken for a kubelet's.
async fn answers(server: &Server) -> bool {
    server.address.is_none() || matches!(timeout(REACH_TIMEOUT, get(&server.client, "/version")).await, Ok(Ok(_)))
}

/// Has each of `servers` call one kubelet, and returns the first failure. The error says why some did not try.
async fn call_from_each(servers: &[&Server], client: &Client, node: &str) -> Result<Option<KubeletFailure>, String> {
    let log_path = log_path(client, node).await;
    let calls = servers.iter().map(|server| call_kubelet(&server.client, node, log_path.as_deref()));
    let mut result = if servers.is_empty() { Err("no API server answered in time".into()) } else { Ok(None) };
    for (server, call) in servers.iter().zip(join_all(calls).await) {
        match call {
            Ok(Some(failure)) => return Ok(Some(KubeletFailure { api_server: server.address, ..failure })),
            Ok(None) => {}
            Err(reason) => result = Err(reason),
        }
    }
    result
}

/// The names of the Nodes to test. They are spread over the list, because neighbours in it tend to share a network.
fn sample(nodes: &[Value]) -> Vec<&str> {
    let is_down = |node: &Value| ready_status(node).is_some_and(|status| status != "True");
    let names: Vec<_> =
        nodes.iter().filter(|node| !is_down(node)).filter_map(|node| node["metadata"]["name"].as_str()).collect();
    let step = names.len().div_ceil(MAX_NODES).max(1);
    names.into_iter().step_by(step).collect()
}

fn ready_status(node: &Value) -> Option<&str> {
    let conditions = node["status"]["conditions"].as_array()?;
    conditions.iter().find(|condition| condition["type"] == "Ready")?["status"].as_str()
}

/// Has the API server call one kubelet, and returns its failure, if any. The error says why it did not try.
async fn call_kubelet(client: &Client, node: &str, log_path: Option<&str>) -> Result<Option<KubeletFailure>, String> {
    // `nodes/proxy` is only the second choice. It looks the node's name up even where an egress selector would not,
    // and it waits for any webhook that takes CONNECT.
    let reads_log = log_path.is_some();
    let path = log_path.map_or_else(|| format!("/api/v1/nodes/{node}/proxy/healthz"), Into::into);
    let reply = timeout(CALL_TIMEOUT, get(client, &path)).await;
    let is_silent = reply.is_err();
    let failure = |fault, evidence, is_certain| {
        Ok(Some(KubeletFailure { node: node.into(), api_server: None, fault, evidence, is_certain, is_silent }))
    };
    let status = match reply {
        Ok(Ok(_)) => return Ok(None),
        Ok(Err(kube::Error::Api(status))) => status,
        Ok(Err(error)) => return Err(root_cause(&error)),
        Err(_) => {
            let evidence = format!("no answer in {} s", CALL_TIMEOUT.as_secs());
            return failure(KubeletFault::NoConnection, evidence, reads_log);
        }
    };
    let evidence = format!("{:.300}", status.message);
    match fault_in(&status.message) {
        _ if status.message.contains("calling webhook") => Err(evidence),
        Some(fault) => {
            let is_certain = reads_log || (fault == KubeletFault::NoConnection && !status.message.contains("lookup "));
            failure(fault, evidence, is_certain)
        }
        None if matches!(status.code, 401 | 403 | 429) => Err(evidence),
        None => Ok(None),
    }
}

/// The path that asks for no lines of the log of some pod on `node`, if a pod runs there.
async fn log_path(client: &Client, node: &str) -> Option<String> {
    // With this resource version the API server answers from its cache, which has an index by node.
    let query = format!("resourceVersion=0&fieldSelector=spec.nodeName%3D{node},status.phase%3DRunning");
    let pod = list(client, "pods", &query).await.ok()?.pop()?;
    let namespace = pod["metadata"]["namespace"].as_str()?;
    let name = pod["metadata"]["name"].as_str()?;
    let container = pod["spec"]["containers"][0]["name"].as_str()?;
    Some(format!("/api/v1/namespaces/{namespace}/pods/{name}/log?container={container}&tailLines=0"))
}

/// The fault that the API server's `message` shows. Any other error is about the pod, or about the doctor's own user.
fn fault_in(message: &str) -> Option<KubeletFault> {
    let has_any = |texts: &[&str]| texts.iter().any(|text| message.contains(text));
    if has_any(&["dial tcp", "dial unix", "lookup ", "proxyconnect", "proxy error from", "No agent available"]) {
        Some(KubeletFault::NoConnection)
    } else if has_any(&["x509: ", "tls: "]) {
        Some(KubeletFault::Certificate)
    } else if has_any(&["Forbidden (user=", "asked for the client to provide credentials"]) {
        Some(KubeletFault::Refused)
    } else {
        has_any(&["connection reset", ": EOF"]).then_some(KubeletFault::NoConnection)
    }
}

async fn list(client: &Client, resource: &str, query: &str) -> Result<Vec<Value>, ApiError> {
    let body = api::call("list", resource, get(client, &format!("/api/v1/{resource}?{query}"))).await?;
    let list: Value =
        serde_json::from_str(&body).map_err(|error| ApiError::unreadable(resource, &error.to_string()))?;
    Ok(list["items"].as_array().cloned().unwrap_or_default())
}

async fn get(client: &Client, path: &str) -> kube::Result<String> {
    client.request_text(hyper::Request::get(path).body(Vec::new()).map_err(kube::Error::HttpError)?).await
}

const MAX_NODES: usize = 20;
const CALL_TIMEOUT: Duration = Duration::from_secs(4);
const REACH_TIMEOUT: Duration = Duration::from_millis(1500);
const TEST_TIMEOUT: Duration = Duration::from_millis(6500);

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn node(name: &str, ready: &str) -> Value {
        json!({"metadata": {"name": name}, "status": {"conditions": [{"type": "Ready", "status": ready}]}})
    }

    #[test]
    fn a_node_that_is_down_is_not_tested() {
        assert_eq!(sample(&[node("a", "Unknown"), node("b", "True"), node("c", "False")]), ["b"]);
    }

    #[test]
    fn the_sample_of_a_large_cluster_covers_its_whole_list() {
        let nodes: Vec<_> = (0..100).map(|number| node(&number.to_string(), "True")).collect();
        let names = sample(&nodes);
        assert_eq!(names.len(), MAX_NODES);
        assert_eq!(names.last(), Some(&"95"));
    }

    #[test]
    fn a_kubelet_that_answers_with_an_error_has_been_reached() {
        use KubeletFault::*;
        for (message, fault) in [
            ("dial tcp: lookup node-0 on 127.0.0.53:53: server misbehaving", Some(NoConnection)),
            ("tls: failed to verify certificate: x509: certificate has expired", Some(Certificate)),
            ("Forbidden (user=kubernetes, verb=get, resource=nodes, subresource=proxy)", Some(Refused)),
            (r#"pods "a" is forbidden: User "bob" cannot get resource "pods/log""#, None),
            (r#"container "a" in pod "a" is waiting to start"#, None),
        ] {
            assert_eq!(fault_in(message), fault, "{message}");
        }
    }
}
