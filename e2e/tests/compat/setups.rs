//! Set-ups that are run both when a release is recorded, and when this tree is compared with it.

use hookway_e2e::Inbound::EgressSocket;
use hookway_e2e::objects::{self, by_service, document, service_with_pod};
use hookway_e2e::{ApiServer, ApiServerOptions, Hookway, Host, Lab, dns, eventually, holds};
use serde_json::{Map, Value, json};

use super::version::Version;
use crate::support::{
    SERVICE, closed_worker, containers, mutating, reach, serve_name, start_webhook, wait_for_mutation,
};

/// Every object that the relay changes in [`relay_callers`], for `kubectl get`.
pub(super) const RELAYED: &str = "-n demo service/hook mutatingwebhookconfiguration/configmaps \
                                  crd/widgets.lab.test apiservice/v1.metrics.lab.test";

/// A host with every role, and an agent. They have proxied a call, refused one and injected a pod, so every metric has
/// a value.
pub(super) struct ActiveCluster {
    pub(super) api: ApiServer,
    pub(super) gateway: Hookway,
    pub(super) agent: Hookway,
}

impl ActiveCluster {
    pub(super) fn start(lab: &Lab, version: &Version) -> Self {
        let api = api_server(lab);
        let worker = closed_worker(lab, 1);
        start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
        let broken = objects::service("empty", &["10.96.0.51"])
            + &objects::admission_webhook("Validating", "secrets", &by_service(&lab.pki, "empty", "/validate"));
        let nodes = objects::node(&worker) + &objects::node(&lab.worker(2));
        let working = service_with_pod("hook", "10.96.0.50", "10.244.1.7") + &mutating(lab, "hook");
        api.kubectl.run_on("create", &(nodes + &working + &broken)).unwrap();

        let flags = format!(
            "{} --capture webhooks --webhook-check-interval 1s --egress-listen 127.0.0.1:8131 \
             --dns-tls-listen 127.0.0.1:853 --dns-upstream 10.0.0.21 --sidecar-dir {}",
            gateway_flags(lab, &api.host),
            version.file("deploy/sidecars"),
        );
        let gateway = version.start(&api.host, &flags).ready();
        let agent = version.start(&worker, &agent_flags(lab, &api.host)).ready();
        wait_for_mutation(&api, "hook");
        gateway.dial(EgressSocket, "10.96.0.51:443").unwrap_err();
        eventually("an injected pod", || {
            holds(containers(&api.kubectl, Some("logger"))?, |names| names == "app logger")
        });
        eventually("a check of each webhook", || {
            holds(gateway.status()["proxy"]["webhooks"].clone(), |all| all[0]["up"] == false && all[1]["up"] == true)
        });
        Self { api, gateway, agent }
    }
}

pub(super) fn api_server(lab: &Lab) -> ApiServer {
    lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default())
}

/// The flags of a gateway that uses the API server on `api_host`, whether or not one runs there.
pub(super) fn gateway_flags(lab: &Lab, api_host: &Host) -> String {
    format!("--kubeconfig {}", lab.kubeconfig(api_host, "hookway", None))
}

/// The flags of node-1's agent, which uses the API server on `api_host`.
pub(super) fn agent_flags(lab: &Lab, api_host: &Host) -> String {
    format!("--role agent --kubeconfig {}", lab.kubeconfig(api_host, "system:node:node-1", Some("system:nodes")))
}

/// Where [`Version::command`] has Hookway keep its state.
pub(super) fn state_dir(host: &Host) -> String {
    format!("{}/state", host.dir())
}

/// Objects of every kind that a snapshot holds, and every form of Service.
pub(super) fn snapshot_objects(lab: &Lab, worker: &Host) -> String {
    let mut named = objects::endpoint("10.244.1.20");
    named["hostname"] = "first".into();
    let unready = objects::endpoint_with("10.244.1.21", json!({"ready": false}));
    let annotated = json!({"name": "captured", "namespace": "demo", "annotations": {"hookway.dev/capture": "true"}});
    let captured = json!({"clusterIP": "10.96.0.60", "ports": [{"name": "syslog", "port": 514, "protocol": "UDP"}, {
        "name": "https", "port": 443,
    }]});
    [
        objects::node(worker),
        objects::service("hook", &["10.96.0.50", "fd00:96::50"]),
        objects::slice("hook", &[objects::endpoint("10.244.1.7")]),
        objects::service("headless", &["None"]),
        objects::slice("headless", &[named, unready]),
        objects::external_name("alias", "hook.demo.svc.cluster.local"),
        document(&json!({"apiVersion": "v1", "kind": "Service", "metadata": annotated, "spec": captured})),
        mutating(lab, "hook"),
        objects::service("validator", &["10.96.0.51"]),
        objects::admission_webhook("Validating", "secrets", &by_service(&lab.pki, "validator", "/validate")),
        objects::service("converter", &["10.96.0.52"]),
        objects::converted_crd(&by_service(&lab.pki, "converter", "/convert")),
        objects::service("metrics", &["10.96.0.53"]),
        objects::api_service(&lab.pki, "metrics"),
    ]
    .concat()
}

/// The worker of [`snapshot_objects`], which `host` can reach, with its pod and its kubelet.
pub(super) fn snapshot_worker(lab: &Lab, host: &Host) -> Host {
    let worker = lab.worker(1);
    host.route_to_pods_of(&worker);
    serve_name(&worker, "10.244.1.7:9443", "pod");
    serve_name(&worker, "10.0.0.21:10250", "kubelet");
    worker
}

/// The DNS answers and connection results that a gateway with `--capture webhooks` gives for [`snapshot_objects`].
pub(super) fn snapshot_answers(gateway: &Hookway) -> Value {
    let questions = [
        ("hook.demo.svc.", "A"),
        ("hook.demo.svc.", "AAAA"),
        ("_https._tcp.hook.demo.svc.cluster.local.", "SRV"),
        ("_syslog._udp.captured.demo.svc.cluster.local.", "SRV"),
        ("50.0.96.10.in-addr.arpa.", "PTR"),
        ("headless.demo.svc.", "A"),
        ("first.headless.demo.svc.", "A"),
        ("alias.demo.svc.", "A"),
    ];
    let names: Map<_, _> = questions
        .into_iter()
        .map(|(name, kind)| (format!("{kind} {name}"), dns::over_udp(&gateway.host, name, kind).into()))
        .collect();
    let calls: Map<_, _> = [SERVICE, "hook.demo.svc:443", "10.244.1.7:9443", "10.0.0.21:10250"]
        .into_iter()
        .map(|target| (target.into(), reach(gateway, EgressSocket, target).unwrap_or_else(|error| error).into()))
        .collect();
    let status = gateway.status();
    let webhooks = status["proxy"]["webhooks"].as_array().into_iter().flatten();
    json!({
        "dns": names,
        "calls": calls,
        "services": status["cluster"]["services"],
        "endpointSlices": status["cluster"]["endpointSlices"],
        "nodes": status["cluster"]["nodes"],
        "webhooks": webhooks.map(|webhook| json!([webhook["service"], webhook["port"]])).collect::<Value>(),
        "captureTargets": gateway.metric("hookway_capture_targets", &[]),
    })
}

/// An API server that dials endpoints but has no route to them, and a worker with the pod of `demo/hook`.
pub(super) fn managed_cluster(lab: &Lab) -> (ApiServer, Host) {
    let options = ApiServerOptions { aggregator_routing: true, ..Default::default() };
    let api = lab.api_server(&lab.control_plane_host(0), options);
    let worker = lab.worker(1);
    start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
    api.kubectl.apply(&objects::slice("hook", &[objects::endpoint("10.244.1.7")]));
    (api, worker)
}

/// Makes the Service `demo/hook`, which asks for the relay, and a caller of each kind.
pub(super) fn relay_callers(lab: &Lab, api: &ApiServer) {
    let manifests = [
        objects::service("hook", &["10.96.0.50"]),
        mutating(lab, "hook"),
        objects::converted_crd(&by_service(&lab.pki, "hook", "/convert")),
        objects::api_service(&lab.pki, "hook"),
    ];
    api.kubectl.run_on("create", &manifests.concat()).unwrap();
    api.kubectl.must("-n demo annotate service hook hookway.dev/relay=true");
}

pub(super) fn start_relay(version: &Version, api: &ApiServer, worker: &Host) -> Hookway {
    let flags = format!("--role proxy --route direct --relay-listen :15444 --kubeconfig {}", api.kubectl.kubeconfig);
    version.start(worker, &flags).ready()
}

/// Starts a relay, and has it proxy a call to `demo/hook` and refuse a connection.
pub(super) fn active_relay(version: &Version, api: &ApiServer, worker: &Host) -> Hookway {
    let relay = start_relay(version, api, worker);
    wait_for_mutation(api, "hook");
    eventually("every caller to be relayed", || {
        holds(api.kubectl.must(&format!("get {RELAYED} -o jsonpath={{..service.port}}")), |ports| {
            ports == "61443 61443 61443"
        })
    });
    api.host.try_sh("curl --silent http://10.0.0.21:15444").unwrap_err();
    eventually("the refusal", || holds(relay.metric("hookway_relay_refusals_total", &[]), |count| *count > 0.0));
    relay
}

/// What `hookway inject` makes of the file `input`, by the definitions in `dir`.
pub(super) fn inject(version: &Version, host: &Host, dir: &str, input: &str) -> String {
    version.run(host, &format!("inject --sidecar-dir {dir} -n demo -f {input} -o json")) + "\n"
}
