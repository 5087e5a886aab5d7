//! A cluster whose API server calls webhooks all the time, with a gateway and an agent that are run by hand.

use std::time::Duration;

use hookway_e2e::objects::{self, by_service, document, endpoint, service, slice};
use hookway_e2e::{
    ApiServer, ApiServerOptions, Hookway, Host, Inbound, Lab, Process, Webhook, Write, Writers, eventually, holds,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::{flags, options};

/// The pods of `demo/hook`. Both serve throughout, and at first the blue one is selected.
pub(crate) const BLUE: &str = "10.244.1.7";
pub(crate) const GREEN: &str = "10.244.1.8";

/// The load on the API server, with one entry for each client that keeps writing ConfigMaps. The entries cover each way
/// in which the test webhook answers, with small reviews and with ones the size of a real pod.
///
/// Each client that causes large reviews has a URL path of the webhook, and so one of the API server's connection
/// pools, to itself. In a shared pool, Go's client now and then loses such a call to a race that `soak::close_race`
/// measures.
pub(crate) const WRITES: [Write; 9] = [
    write("quick", 0),
    write("quick", 0),
    write("quick-large", 8000),
    write("slow", 0),
    write("slow-large", 8000),
    write("split", 0),
    write("split", 0),
    write("split-large", 8000),
    write("closing", 0),
];

pub(crate) struct Loaded<'a> {
    pub(crate) lab: &'a Lab,
    pub(crate) api: ApiServer,
    pub(crate) worker: Host,
    pub(crate) gateway: Hookway,
    pub(crate) agent: Hookway,
    start_gateway: Box<dyn Fn(&Host) -> Hookway + 'a>,
    agent_flags: String,
}

impl<'a> Loaded<'a> {
    /// Starts the cluster. The API server can reach the pods only through `inbound` and the tunnel.
    pub(crate) fn start(lab: &'a Lab, inbound: Inbound, common_flags: &str) -> Self {
        let api = lab.api_server(&lab.control_plane_host(0), options(inbound, false));
        let flags = format!("--role proxy {} {common_flags}", flags(inbound));
        Self::with_gateway(lab, api, common_flags, move |host| lab.hookway(host, &flags))
    }

    pub(crate) fn with_gateway(
        lab: &'a Lab,
        api: ApiServer,
        agent_flags: &str,
        start_gateway: impl Fn(&Host) -> Hookway + 'a,
    ) -> Self {
        let worker = lab.worker(1);
        let identity = lab.pki.issue("hook", None, &["hook.demo.svc", "late.demo.svc"]);
        for pod in [BLUE, GREEN] {
            Webhook::start(pod, worker.listen(&format!("{pod}:9443")), &identity);
        }
        let hook = service("hook", &["10.96.0.50"]) + &slice("hook", &[endpoint(BLUE)]);
        let webhooks = ["quick", "quick-large", "slow", "slow-large", "split", "split-large", "closing"]
            .map(|name| webhook(lab, name, "hook", &format!("/validate/{name}")));
        api.kubectl.apply(&(objects::node(&worker) + &hook + &configuration("hook", webhooks.into())));

        let gateway = start_gateway(&api.host).ready();
        let agent = lab.agent(&worker, &api, agent_flags).ready();
        let start_gateway = Box::new(start_gateway);
        Self { lab, api, worker, gateway, agent, start_gateway, agent_flags: agent_flags.into() }
    }

    /// Starts the writers, and returns once their calls work and go through Hookway.
    pub(crate) fn writers(&self) -> Writers {
        let writers = Writers::start(self.lab, &self.api.host, &WRITES);
        eventually("calls through the agent", || {
            holds(self.agent.metric("hookway_agent_open_connections", &[]), |count| *count >= 3.0)
        });
        eventually("every call to work", || holds(writers.take(), |results| results.failures.is_empty()));
        writers
    }

    pub(crate) fn select(&self, endpoints: &[Value]) {
        self.api.kubectl.apply(&slice("hook", endpoints));
    }

    pub(crate) fn restart_gateway(&mut self, order: Order) {
        restart(&mut self.gateway, order, || (self.start_gateway)(&self.api.host));
        self.gateway.wait_for_agents(&["node-1"]);
    }

    pub(crate) fn restart_agent(&mut self, order: Order) {
        restart(&mut self.agent, order, || self.lab.agent(&self.worker, &self.api, &self.agent_flags));
    }
}

/// When the new process is started.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Order {
    DuringTheDrain,
    AfterTheExit,
}

fn restart(running: &mut Hookway, order: Order, start: impl FnOnce() -> Hookway) {
    running.signal(Signal::SIGTERM);
    if let Order::AfterTheExit = order {
        running.wait();
    }
    let successor = start();
    assert!(running.wait().success(), "{}", running.log());
    *running = successor.ready();
}

/// A second control-plane host with no Hookway, but with kube-proxy and a route to the pods.
pub(crate) fn plain_route(lab: &Lab, first: &ApiServer, worker: &Host) -> (ApiServer, Process) {
    let host = lab.control_plane_host(1);
    host.route_to_pods_of(worker);
    first.kubectl.apply(&objects::node(&host));
    let api = lab.api_server(&host, ApiServerOptions::default());
    let mut kube_proxy = host.command("kube-proxy");
    kube_proxy.args(["--kubeconfig", &api.kubectl.kubeconfig, "--proxy-mode=nftables", "--oom-score-adj=0"]);
    // The defaults would change settings that are the whole machine's.
    kube_proxy.args(["--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0"]);
    kube_proxy.arg("--conntrack-tcp-timeout-close-wait=0");
    let process = Process::spawn("kube-proxy", &mut kube_proxy);
    eventually("kube-proxy's rules", || host.try_sh("nft list table ip kube-proxy | grep 10.96.0.50"));
    (api, process)
}

/// A fail-closed webhook for the ConfigMaps whose label `hook` is `name`, with the default timeout.
pub(crate) fn webhook(lab: &Lab, name: &str, service: &str, path: &str) -> Value {
    json!({
        "name": format!("{name}.lab.test"),
        "clientConfig": by_service(&lab.pki, service, path),
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]}],
        "objectSelector": {"matchLabels": {"hook": name}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    })
}

pub(crate) fn configuration(name: &str, webhooks: Vec<Value>) -> String {
    document(&json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": name},
        "webhooks": webhooks,
    }))
}

/// The Service `demo/hung`, and eight webhooks on it that are ignored after a second. Its pod's kernel accepts
/// connections for as long as the listener is kept, and the pod never reads or closes one.
pub(crate) fn hung_webhook(lab: &Lab, api: &ApiServer, worker: &Host) -> std::net::TcpListener {
    let listener = worker.listen("10.244.1.9:9443");
    socket2::SockRef::from(&listener).listen(4096).unwrap();
    let ignored = |number| {
        let mut ignored = webhook(lab, "hung", "hung", "/");
        ignored["name"] = json!(format!("hung-{number}.lab.test"));
        ignored["failurePolicy"] = json!("Ignore");
        ignored["timeoutSeconds"] = json!(1);
        ignored
    };
    let service = objects::service_with_pod("hung", "10.96.0.51", "10.244.1.9");
    api.kubectl.apply(&(service + &configuration("hung", (0..8).map(ignored).collect())));
    listener
}

pub(crate) const fn write(hook: &'static str, bytes: usize) -> Write {
    Write { hook, bytes, pause: Duration::from_millis(40) }
}

#[track_caller]
pub(crate) fn assert_no_failure(writers: &Writers) {
    let results = writers.take();
    assert!(results.failures.is_empty(), "of {} writes, these failed: {:#?}", results.writes, results.failures);
}
