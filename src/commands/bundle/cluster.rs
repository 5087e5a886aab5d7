//! What a bundle takes from the cluster.

use futures_util::future::join_all;
use hookway_base::host;
use hookway_cluster::{Kind, api};
use kube::Client;
use serde_json::{Value, json};

use super::Item;
use crate::commands::status;

/// Collects the status of the gateways and agents, the webhooks' rules and metrics, and the logs of Hookway's pods.
pub(super) async fn collect(client: &Client, namespace: &str) -> Vec<Item> {
    let (version, summary, metrics, validating, mutating, logs) = tokio::join!(
        get_json(client, "/version", "/version"),
        status::cluster::read(client, namespace),
        get(client, "/metrics", "/metrics"),
        configurations(client, Kind::ValidatingWebhookConfiguration),
        configurations(client, Kind::MutatingWebhookConfiguration),
        pod_logs(client, namespace),
    );
    let items = [
        Item::json("cluster/version.json", version),
        Item::json("cluster/status.json", summary.map(|summary| json!(summary)).map_err(|error| error.to_string())),
        Item::text("cluster/api-server-metrics.txt", metrics.map(|all| webhook_metrics(&all))),
        Item::json("cluster/validating-webhooks.json", validating),
        Item::json("cluster/mutating-webhooks.json", mutating),
    ];
    items.into_iter().chain(logs).collect()
}

fn webhook_metrics(all: &str) -> String {
    let is_wanted = |line: &&str| {
        let name = line.split(['{', ' ']).next().unwrap_or_default();
        ["webhook", "aggregator_unavailable", "egress_dialer"].iter().any(|word| name.contains(word))
    };
    all.lines().filter(is_wanted).flat_map(|line| [line, "\n"]).collect()
}

/// The webhook configurations of `kind`, without their annotations and `caBundle`s, into which people paste anything.
async fn configurations(client: &Client, kind: Kind) -> Result<Value, String> {
    let resource = kind.api_resource();
    let list =
        get_json(client, &resource.plural, &format!("/apis/{}/{}", resource.api_version, resource.plural)).await?;
    let reduce = |configuration: &Value| {
        let mut webhooks = configuration["webhooks"].clone();
        for webhook in webhooks.as_array_mut().into_iter().flatten() {
            if let Some(bundle) = webhook.pointer_mut("/clientConfig/caBundle") {
                *bundle = "[left out]".into();
            }
        }
        json!({"name": configuration["metadata"]["name"], "webhooks": webhooks})
    };
    Ok(list["items"].as_array().into_iter().flatten().map(reduce).collect())
}

/// The recent logs of some of Hookway's pods: first those that are not ready, then those that are not agents.
async fn pod_logs(client: &Client, namespace: &str) -> Vec<Item> {
    const DIRECTORY: &str = "cluster/logs/";
    let pods_path = format!("/api/v1/namespaces/{namespace}/pods");
    let query = format!("{pods_path}?labelSelector=app.kubernetes.io%2Fname%3Dhookway&limit={MAX_LISTED_PODS}");
    let list = match get_json(client, "pods", &query).await {
        Ok(list) => list,
        Err(reason) => return vec![Item::text(DIRECTORY, Err(reason))],
    };
    let mut pods: Vec<_> = list["items"].as_array().into_iter().flatten().collect();
    pods.sort_by_key(|pod| {
        let is_ready = pod["status"]["containerStatuses"][0]["ready"] == true;
        let is_agent = pod["metadata"]["labels"]["app.kubernetes.io/component"] == "agent";
        (is_ready, is_agent, pod["spec"]["nodeName"] != host::name())
    });
    let read_log = async |pod: &&Value| {
        let name = pod["metadata"]["name"].as_str().unwrap_or_default();
        let log = get(client, "pods/log", &format!("{pods_path}/{name}/log?tailLines=2000&limitBytes=1000000")).await;
        Item::text(&format!("{DIRECTORY}{name}.log"), log)
    };
    let mut items = join_all(pods.iter().take(MAX_LOGS).map(read_log)).await;
    if pods.is_empty() {
        items.push(Item::text(DIRECTORY, Err(format!("Hookway has no pods in {namespace}"))));
    } else if pods.len() > MAX_LOGS {
        items.push(Item::text(DIRECTORY, Err(format!("the logs of all but {MAX_LOGS} pods"))));
    }
    items
}

async fn get_json(client: &Client, resource: &str, path: &str) -> Result<Value, String> {
    serde_json::from_str(&get(client, resource, path).await?).map_err(|_| format!("{resource} is not JSON"))
}

async fn get(client: &Client, resource: &str, path: &str) -> Result<String, String> {
    let request = hyper::Request::get(path).body(Vec::new()).map_err(|error| error.to_string())?;
    api::call("get", resource, client.request_text(request)).await.map_err(|error| error.to_string())
}

const MAX_LISTED_PODS: usize = 1000;
const MAX_LOGS: usize = 12;
