//! Testing whether the API server reaches the kubelets, as `kubectl logs` and `kubectl exec` need it to.
//!
//! The API server makes the call itself, so the test covers its resolver, its routes and its egress selector. It
//! reports a failed call only as a message, so this module has to match on Go's wording.

use std::time::Duration;

use futures_util::future::join_all;
use hookway_cluster::api::{self, ApiError};
use kube::Client;
use serde_json::Value;
use tokio::time::timeout;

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
    let calls = sample(&nodes).into_iter().map(async |node| {
        let evidence = failure_to_connect(client, node).await?;
        Some(UnreachableKubelet { node: node.into(), evidence })
    });
    Ok(join_all(calls).await.into_iter().flatten().collect())
}

/// The names of the Nodes to test. They are spread over the list, because neighbours in it tend to share a network.
fn sample(nodes: &[Value]) -> Vec<&str> {
    let is_down = |node: &Value| {
        let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
        conditions.any(|condition| condition["type"] == "Ready" && condition["status"] != "True")
    };
    let names: Vec<_> =
        nodes.iter().filter(|node| !is_down(node)).filter_map(|node| node["metadata"]["name"].as_str()).collect();
    let step = names.len().div_ceil(MAX_NODES).max(1);
    names.into_iter().step_by(step).collect()
}

async fn failure_to_connect(client: &Client, node: &str) -> Option<String> {
    // `nodes/proxy` is only the second choice. It looks the node's name up even where an egress selector would not.
    let path = log_path(client, node).await.unwrap_or_else(|| format!("/api/v1/nodes/{node}/proxy/healthz"));
    match timeout(CALL_TIMEOUT, get(client, &path)).await {
        Ok(Err(kube::Error::Api(status))) if is_failure_to_connect(&status.message) => {
            Some(format!("{:.300}", status.message))
        }
        Ok(_) => None,
        Err(_) => Some(format!("no answer in {} s", CALL_TIMEOUT.as_secs())),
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

/// Whether the API server's `message` says that it made no connection. A TLS error or a kubelet's refusal does not.
fn is_failure_to_connect(message: &str) -> bool {
    ["dial tcp", "dial unix", "lookup ", "proxyconnect", "proxy error from", "No agent available"]
        .iter()
        .any(|text| message.contains(text))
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
        assert!(is_failure_to_connect("dial tcp: lookup node-0 on 127.0.0.53:53: server misbehaving"));
        assert!(!is_failure_to_connect("tls: failed to verify certificate: x509: certificate has expired"));
        assert!(!is_failure_to_connect("Forbidden (user=kubernetes, verb=get, resource=nodes, subresource=proxy)"));
    }
}
