//! A cluster whose webhook has several replicas that a test controls. The API server reaches them through a gateway
//! and an agent, and a second API server can be added that has a plain route to them.

use std::cell::Cell;
use std::time::Duration;

use hookway_e2e::objects::{self, service, slice};
use hookway_e2e::{
    ApiServer, ApiServerOptions, Behaviour, Hookway, Host, Lab, Process, Replica, Write, Writers, eventually, holds,
};
use serde_json::{Value, json};

use crate::loaded::{configuration, plain_route, webhook};

/// The label of the Service's port in Hookway's metrics.
pub(crate) const LABEL: &str = "webhook=\"demo/hook:443\"";

/// The cluster. Its Service `demo/hook` gets the calls for the ConfigMaps that [`write`] describes.
pub(crate) struct Replicated<'a> {
    pub(crate) lab: &'a Lab,
    pub(crate) api: ApiServer,
    pub(crate) worker: Host,
    pub(crate) gateway: Hookway,
    _agent: Hookway,
    /// The second API server, and its kube-proxy.
    plain: Option<(ApiServer, Process)>,
    pods_started: Cell<u8>,
}

impl<'a> Replicated<'a> {
    /// Starts the cluster with no replica yet. The webhook fails closed, after the default timeout of 10 s.
    pub(crate) fn start(lab: &'a Lab, gateway_flags: &str) -> Self {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let worker = lab.worker(1);
        api.kubectl.apply(&(objects::node(&worker) + &service("hook", &["10.96.0.50"])));
        let gateway = lab.hookway(&api.host, &format!("--role proxy --capture webhooks {gateway_flags}")).ready();
        let agent = lab.agent(&worker, &api, "").ready();
        let cluster = Self { lab, api, worker, gateway, _agent: agent, plain: None, pods_started: Cell::new(0) };
        cluster.register("Fail", 10);
        cluster
    }

    /// Adds the second API server. That needs the full tier.
    pub(crate) fn with_plain_route(self) -> Self {
        Self { plain: Some(plain_route(self.lab, &self.api, &self.worker)), ..self }
    }

    /// Sets the webhook's `failurePolicy` and `timeoutSeconds`.
    pub(crate) fn register(&self, failure_policy: &str, timeout_seconds: u8) {
        let mut hook = webhook(self.lab, "hook", "hook", "/validate");
        hook["failurePolicy"] = json!(failure_policy);
        hook["timeoutSeconds"] = json!(timeout_seconds);
        self.api.kubectl.apply(&configuration("hook", vec![hook]));
    }

    /// An address on the worker that no pod has had.
    pub(crate) fn new_pod_ip(&self) -> String {
        self.pods_started.set(self.pods_started.get() + 1);
        format!("10.244.1.{}", self.pods_started.get())
    }

    /// Starts a replica that the Service does not select yet.
    pub(crate) fn start_replica(&self, behaviour: Behaviour) -> Replica {
        Replica::start(&self.worker, &self.new_pod_ip(), &self.lab.pki, "hook.demo.svc", behaviour)
    }

    /// Replaces the Service's endpoints, without waiting for anything to notice.
    pub(crate) fn select(&self, endpoints: &[Value]) {
        self.api.kubectl.apply(&slice("hook", endpoints));
    }

    /// Replaces the Service's pods with `count` new ones, and returns once they get the calls.
    pub(crate) fn deploy(&self, count: usize, behaviour: Behaviour) -> Vec<Replica> {
        let replicas: Vec<_> = (0..count).map(|_| self.start_replica(behaviour)).collect();
        self.switch_to(&replicas);
        replicas
    }

    /// Makes `replicas` the Service's pods, and returns once each API server's calls reach one of them.
    pub(crate) fn switch_to(&self, replicas: &[Replica]) {
        self.select(&replicas.iter().map(Replica::endpoint).collect::<Vec<_>>());
        let names: Vec<_> = replicas.iter().map(|replica| json!(replica.name())).collect();
        eventually("the gateway to follow", || {
            holds(self.pods(), |pods| pods.len() == names.len() && pods.iter().all(|pod| names.contains(&pod["name"])))
        });
        if let Some((plain, _)) = &self.plain {
            let rule = format!("nft list table ip kube-proxy | grep -F {}:9443", replicas[0].ip);
            eventually("kube-proxy to follow", || plain.host.try_sh(&rule));
        }
        let calls = || replicas.iter().map(Replica::calls).sum::<usize>();
        for api in self.api_servers() {
            let before = calls();
            let _writers = Writers::start(self.lab, &api.host, &[write(Duration::from_millis(50))]);
            eventually("a call to a new pod", || holds(calls(), |calls| *calls > before));
        }
    }

    /// Starts the same writers at Hookway's API server, and at the one with the plain route.
    pub(crate) fn writers_side_by_side(&self, writes: &[Write]) -> [Writers; 2] {
        let (plain, _) = self.plain.as_ref().expect("the cluster has a plain route");
        [&self.api, plain].map(|api| Writers::start(self.lab, &api.host, writes))
    }

    /// The Service port's entry in the gateway's `/status`.
    pub(crate) fn status(&self) -> Value {
        self.gateway.status()["proxy"]["webhooks"][0].clone()
    }

    /// The name of each pod that is ejected, with the reason.
    pub(crate) fn ejected(&self) -> Vec<(String, String)> {
        let ejected = |pod: &Value| Some((pod["name"].as_str()?.into(), pod["ejection"]["reason"].as_str()?.into()));
        self.pods().iter().filter_map(ejected).collect()
    }

    /// How many connections the gateway has moved for this `reason`.
    pub(crate) fn moves(&self, reason: &str) -> usize {
        self.gateway.metric("hookway_proxy_moved_connections_total", &[reason]) as usize
    }

    /// The messages of the Service's Events that have this `reason`.
    pub(crate) fn events(&self, reason: &str) -> Vec<String> {
        let events = self.api.kubectl.get(&format!("-n demo events --field-selector reason={reason}")).unwrap();
        events["items"].as_array().unwrap().iter().map(|event| event["message"].as_str().unwrap().into()).collect()
    }

    /// The sum of the series of the API server's histogram of the webhook's calls that have this suffix and `labels`.
    pub(crate) fn api_server_histogram(&self) -> impl Fn(&str, &[&str]) -> f64 + use<> {
        let text = self.api.kubectl.must("get --raw /metrics");
        move |suffix, labels| {
            let name =
                format!("apiserver_admission_webhook_admission_duration_seconds_{suffix}{{name=\"hook.lab.test\"");
            let series = text.lines().filter(|line| line.starts_with(&name));
            let series = series.filter(|line| labels.iter().all(|label| line.contains(label)));
            series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
        }
    }

    fn pods(&self) -> Vec<Value> {
        self.status()["pods"].as_array().cloned().unwrap_or_default()
    }

    /// Hookway's API server, and then the one with the plain route.
    pub(crate) fn api_servers(&self) -> impl Iterator<Item = &ApiServer> {
        [&self.api].into_iter().chain(self.plain.iter().map(|(api, _)| api))
    }
}

/// A client whose small writes each call the webhook, with a `pause` between two.
pub(crate) const fn write(pause: Duration) -> Write {
    Write { hook: "hook", bytes: 0, pause }
}

/// A healthy replica that takes so many `milliseconds`, and whose connections stay in the API server's pool.
pub(crate) const fn keeping_alive(milliseconds: u64) -> Behaviour {
    Behaviour { keeps_alive: true, ..replying_after(milliseconds) }
}

/// A healthy replica that takes so many `milliseconds`, and for which each call is a new connection.
pub(crate) const fn replying_after(milliseconds: u64) -> Behaviour {
    Behaviour { delay: Duration::from_millis(milliseconds), keeps_alive: false, fault: None }
}
