//! Set-ups that several files of tests share.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::thread;

use hookway_e2e::{
    ApiServer, ApiServerOptions, Egress, Hookway, Host, Inbound, Kubectl, Lab, Webhook, eventually, holds, objects,
};
use serde_json::{Value, json};
use socket2::Socket;

pub(crate) const INBOUNDS: [Inbound; 2] = [Inbound::Capture, Inbound::EgressSocket];
pub(crate) const SERVICE: &str = "10.96.0.50:443";
/// The kubectl arguments that call the webhook of [`mutating`], and print the name of the server that answered.
pub(crate) const CREATE: &str = "-n demo create configmap allowed --dry-run=server -o jsonpath={.data.mutated-by}";

/// A control-plane host that reaches a worker's pods, but no Service address.
pub(crate) fn hosts(lab: &Lab) -> (Host, Host) {
    let host = lab.control_plane_host(0);
    let worker = lab.worker(1);
    host.route_to_pods_of(&worker);
    (host, worker)
}

/// A cluster with the Service `demo/hook`, whose one pod is a webhook.
pub(crate) fn cluster_with_webhook(lab: &Lab, options: ApiServerOptions) -> (ApiServer, Host) {
    let (host, worker) = hosts(lab);
    let api = lab.api_server(&host, options);
    start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
    api.kubectl.apply(&objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7"));
    (api, worker)
}

/// Starts two API servers, and waits for their identity Leases, which each writes only after it is ready.
pub(crate) fn two_api_servers(lab: &Lab) -> [ApiServer; 2] {
    let apis = [0, 1].map(|number| lab.api_server(&lab.control_plane_host(number), ApiServerOptions::default()));
    let leases = || apis[0].kubectl.must("-n kube-system get leases -l apiserver.kubernetes.io/identity -o name");
    eventually("both API servers' Leases", || holds(leases(), |names| names.lines().count() == 2));
    apis
}

pub(crate) fn start_webhook(lab: &Lab, worker: &Host, name: &str, address: &str) {
    Webhook::start(name, worker.listen(address), &lab.pki.issue(name, None, &[&format!("{name}.demo.svc")]));
}

/// A mutating webhook on ConfigMaps that calls `service`.
pub(crate) fn mutating(lab: &Lab, service: &str) -> String {
    objects::admission_webhook("Mutating", "configmaps", &objects::by_service(&lab.pki, service, "/mutate"))
}

/// The containers that a pod would be stored with.
pub(crate) fn containers(kubectl: &Kubectl, sidecars: Option<&str>) -> Result<String, String> {
    kubectl.run_on("create --dry-run=server -o jsonpath={.spec.containers[*].name}", &objects::pod("probe", sidecars))
}

/// A ConfigMap with one `label=value` and one sidecar definition.
pub(crate) fn config_map(namespace: &str, name: &str, label: &str, definition: &str) -> String {
    let (key, value) = label.split_once('=').unwrap();
    let metadata = json!({"name": name, "namespace": namespace, "labels": {key: value}});
    objects::document(
        &json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"sidecar": definition}}),
    )
}

/// The Events in `demo` that report a refused call. They are filtered, because the API server can add Events of its own
/// to a new Service.
pub(crate) fn refusal_events(kubectl: &Kubectl) -> Vec<Value> {
    let all = kubectl.get("-n demo events").unwrap();
    all["items"].as_array().unwrap().iter().filter(|event| event["reason"] == "CallRefused").cloned().collect()
}

/// The API server's options for sending its calls through `inbound`.
pub(crate) fn options(inbound: Inbound, aggregator_routing: bool) -> ApiServerOptions {
    ApiServerOptions {
        egress: if inbound == Inbound::Capture { Egress::Direct } else { Egress::Socket },
        aggregator_routing,
    }
}

/// Hookway's flags for accepting calls through `inbound`.
pub(crate) fn flags(inbound: Inbound) -> &'static str {
    if inbound == Inbound::Capture { "--capture webhooks" } else { "" }
}

/// Waits until the kubectl `command` fails with `symptom` in its error.
#[track_caller]
pub(crate) fn wait_for_failure(api: &ApiServer, command: &str, symptom: &str) {
    let has_symptom = |result: &Result<String, String>| result.as_ref().is_err_and(|error| error.contains(symptom));
    eventually(symptom, || holds(api.kubectl.run(command), has_symptom).map(drop));
}

/// Waits until [`CREATE`] reaches the webhook `name`.
#[track_caller]
pub(crate) fn wait_for_mutation(api: &ApiServer, name: &str) {
    eventually("the mutation", || holds(api.kubectl.run(CREATE), |result| result.as_deref() == Ok(name)).map(drop));
}

/// A worker whose pods no control-plane host can reach, and which takes no connection from one.
pub(crate) fn closed_worker(lab: &Lab, number: u8) -> Host {
    let worker = lab.worker(number);
    worker.refuse_inbound();
    worker
}

/// A gateway on cp-0 and an agent on node-1, with no API server: the gateway reads `world.yaml` and `nodes.yaml`.
pub(crate) struct Tunnel {
    pub(crate) gateway: Hookway,
    pub(crate) agent: Hookway,
    pub(crate) worker: Host,
}

impl Tunnel {
    /// Starts both ends. `demo/hook` has one endpoint, 10.244.1.7, whose server the test supplies.
    pub(crate) fn start(lab: &Lab, gateway_flags: &str, agent_flags: &str) -> Self {
        let host = lab.control_plane_host(0);
        let worker = closed_worker(lab, 1);
        lab.write("world.yaml", objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7"));
        lab.write("nodes.yaml", objects::node(&worker));
        let gateway = Hookway::start(&host, &format!("{} {gateway_flags}", Self::gateway_flags(lab)));
        gateway.wait_for_log("tunnel is listening");
        let agent =
            Hookway::start(&worker, &format!("{} {agent_flags}", Self::agent_flags(lab, &host, &worker.name))).ready();
        Self { gateway: gateway.ready(), agent, worker }
    }

    /// Makes `demo/hook` a webhook, so that its connections use the tunnel itself and get no dedicated ones.
    pub(crate) fn share(self, lab: &Lab) -> Self {
        // This file is not the one that tests rewrite.
        lab.write("nodes.yaml", objects::node(&self.worker) + &mutating(lab, "hook"));
        eventually("the webhook", || holds(self.gateway.status(), |status| status["proxy"]["webhooks"][0].is_object()));
        self
    }

    pub(crate) fn gateway_flags(lab: &Lab) -> String {
        format!(
            "--role proxy --route tunnel --capture all --manifests {} --manifests {} --ca-dir {} --client-ca-file {}",
            lab.path("world.yaml"),
            lab.path("nodes.yaml"),
            lab.path("ca"),
            lab.pki.ca_file,
        )
    }

    pub(crate) fn agent_flags(lab: &Lab, gateway: &Host, node: &str) -> String {
        let kubeconfig = lab.kubeconfig(gateway, &format!("system:node:{node}"), Some("system:nodes"));
        format!("--role agent --kubeconfig {kubeconfig} --server {} --ca-file {}", gateway.ip, lab.path("ca/ca.crt"))
    }
}

/// The flags that let a further agent run on a host that already has one.
pub(crate) fn beside(lab: &Lab, number: u16) -> String {
    format!("--admin-listen 127.0.0.1:{} --state-dir {}", 15020 + number, lab.path(&format!("state-{number}")))
}

/// One call through the egress socket, for [`hookway_e2e::under_load`].
pub(crate) fn call(gateway: &Hookway, target: &str) -> Result<(), String> {
    reach(gateway, Inbound::EgressSocket, target).map(drop)
}

/// A proxy with both listeners that reads `manifests`, saved as `world.yaml`.
pub(crate) fn proxy(lab: &Lab, host: &Host, manifests: &str, flags: &str) -> Hookway {
    let path = lab.write("world.yaml", manifests);
    Hookway::start(host, &format!("--role proxy --capture all --manifests {path} {flags}")).ready()
}

/// Serves each connection on a thread of its own.
pub(crate) fn serve(host: &Host, address: &str, handle: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static) {
    let listener = host.listen(address);
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let handle = handle.clone();
            thread::spawn(move || handle(stream));
        }
    });
}

/// A server that answers each byte with its name and a newline.
pub(crate) fn serve_name(host: &Host, address: &str, name: &'static str) {
    serve(host, address, move |mut stream| {
        while stream.read(&mut [0])? > 0 {
            stream.write_all(format!("{name}\n").as_bytes())?;
        }
        Ok(())
    });
}

/// Asks a [`serve_name`] server who it is.
pub(crate) fn ask(mut stream: impl Read + Write) -> Result<String, String> {
    let mut reply = [0; 64];
    let length = stream.write_all(b"?").and_then(|()| stream.read(&mut reply)).map_err(|error| error.to_string())?;
    String::from_utf8_lossy(&reply[..length]).strip_suffix('\n').map(Into::into).ok_or("closed".into())
}

/// Connects to `target` through Hookway, and returns the name of the [`serve_name`] server that answers.
pub(crate) fn reach(hookway: &Hookway, inbound: Inbound, target: &str) -> Result<String, String> {
    ask(hookway.dial(inbound, target)?)
}

#[track_caller]
pub(crate) fn assert_reset(mut stream: &Socket) {
    assert_eq!(stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind()), Err(io::ErrorKind::ConnectionReset));
}

#[track_caller]
pub(crate) fn assert_has(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in {text:?}");
}

/// Test data in which any lost, repeated or reordered bytes are noticed.
pub(crate) fn payload(length: usize) -> Vec<u8> {
    let block: Vec<u8> = (0..65_521u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let mut bytes = block.repeat(length / block.len() + 1);
    bytes.truncate(length);
    bytes
}
