//! Writes to an API server over connections that stay open, which kubectl cannot do.

use std::ops::Range;
use std::path::Path;

use futures_util::{StreamExt, stream};
use hookway_cluster::api::Connection;
use hookway_e2e::ApiServer;
use hyper::Request;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

pub(crate) struct Api {
    client: kube::Client,
    runtime: Runtime,
}

impl Api {
    pub(crate) fn new(server: &ApiServer) -> Self {
        let runtime = crate::runtime();
        let client = runtime.block_on(Connection::open(Some(Path::new(&server.kubectl.kubeconfig)))).unwrap().client;
        Self { client, runtime }
    }

    pub(crate) fn send(&self, method: &str, path: &str, object: &Value) -> Result<String, String> {
        self.runtime.block_on(self.request(method, path, object))
    }

    /// Makes the Services `svc-N`, 100 to a namespace, each with 15 pods among 5,000 nodes.
    pub(crate) fn populate(&self, numbers: Range<u32>) {
        for number in numbers.clone().step_by(100) {
            self.send("POST", "/api/v1/namespaces", &json!({"metadata": {"name": namespace(number)}})).unwrap();
        }
        let create = async |number| {
            let namespace = namespace(number);
            let slices = format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices");
            self.request("POST", &format!("/api/v1/namespaces/{namespace}/services"), &service(number)).await.unwrap();
            self.request("POST", &slices, &slice(number)).await.unwrap();
        };
        self.runtime.block_on(stream::iter(numbers).for_each_concurrent(16, create));
    }

    async fn request(&self, method: &str, path: &str, object: &Value) -> Result<String, String> {
        let request = Request::builder().method(method).uri(path).header("Content-Type", "application/json");
        let request = request.body(object.to_string().into_bytes()).unwrap();
        self.client.request_text(request).await.map_err(|error| error.to_string())
    }
}

/// The DNS name of a Service, without the cluster domain.
pub(crate) fn name(number: u32) -> String {
    format!("svc-{number}.{}.svc", namespace(number))
}

pub(crate) fn cluster_ip(number: u32) -> String {
    format!("10.96.{}.{}", 1 + number / 250, 1 + number % 250)
}

/// The number and the address of each pod of a Service.
pub(crate) fn pods(service: u32) -> impl Iterator<Item = (u32, String)> {
    (service * 15..(service + 1) * 15).map(|pod| (pod, std::net::Ipv4Addr::from(0x0a80_0001 + pod).to_string()))
}

fn namespace(number: u32) -> String {
    format!("team-{}", number / 100)
}

pub(crate) fn service(number: u32) -> Value {
    let ports = json!([{"name": "https", "port": 443, "targetPort": 9443}]);
    json!({"metadata": {"name": format!("svc-{number}")}, "spec": {"clusterIP": cluster_ip(number), "ports": ports}})
}

fn slice(number: u32) -> Value {
    let endpoint = |(pod, ip): (u32, String)| {
        json!({
            "addresses": [ip],
            "conditions": {"ready": true, "serving": true, "terminating": false},
            "nodeName": format!("worker-{}.compute.internal", pod % 5000),
            "targetRef": {
                "kind": "Pod",
                "namespace": namespace(number),
                "name": format!("svc-{number}-7d9c6b5f48-{pod:05x}"),
                "uid": format!("{pod:08x}-1c2d-4e5f-8a9b-0c1d2e3f4a5b"),
            },
        })
    };
    json!({
        "metadata": {
            "name": format!("svc-{number}-x7k2p"),
            "labels": {"kubernetes.io/service-name": format!("svc-{number}")},
        },
        "addressType": "IPv4",
        "ports": [{"name": "https", "port": 9443}],
        "endpoints": pods(number).map(endpoint).collect::<Vec<_>>(),
    })
}
