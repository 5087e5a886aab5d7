//! Makes a [`Setup`] real, and stands in for the controllers and the kubelet that would run its pods.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use hookway_e2e::{ApiClient, Host, Identity, Lab, Process, Webhook, eventually, objects};
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::WebPkiClientVerifier;
use serde_json::{Value, json};

use super::case::Case;
use super::setup::{Caller, Pod, PodState, Server, Setup};
use crate::doctor::parse_document;
use crate::support::serve;

/// A case that exists in a cluster.
pub(super) struct Fixture<'a> {
    pub(super) case: Case,
    pub(super) setup: Setup<'a>,
    /// The Pod object of each of the set-up's pods.
    pods: Vec<Value>,
    deployment: Value,
    processes: Vec<Process>,
}

impl<'a> Fixture<'a> {
    /// Starts the case's pods on `worker`, and creates every object but those that make the API server call them.
    pub(super) fn start(lab: &'a Lab, case: Case, number: u8, api: &ApiClient, worker: &Host) -> Self {
        let mut setup = Setup::healthy(lab, case.name, number);
        (case.change)(&mut setup);
        if let Some(address) = &setup.own_node {
            api.create(&node(setup.name, address));
        }
        if matches!(setup.operation(), "UPDATE" | "DELETE") {
            api.create(&setup.object);
        }
        let deployment = api.create(&deployment(&setup));
        let mut fixture = Self { case, setup, pods: Vec::new(), deployment, processes: Vec::new() };
        for index in 0..fixture.setup.pods.len() {
            let pod = fixture.start_pod(index, api, worker);
            fixture.pods.push(pod);
        }
        if !fixture.setup.service.is_null() {
            api.create(&fixture.setup.service);
            api.create(&fixture.slice());
        }
        fixture
    }

    /// Creates the objects that make the API server call the case.
    pub(super) fn register(&self, api: &ApiClient) {
        let setup = &self.setup;
        let in_own_group = |manifest: String, group: &str| parse_document(&manifest.replace(group, &setup.group()));
        if setup.has_api_service {
            let mut service = in_own_group(objects::api_service(&setup.lab.pki, setup.name), "metrics.lab.test");
            if setup.caller == Caller::Aggregation {
                service["spec"]["caBundle"] = setup.client_config["caBundle"].clone();
            }
            api.create(&service);
        }
        match setup.caller {
            Caller::Validating | Caller::Mutating => self.add_configuration(api),
            Caller::Conversion => {
                api.create(&in_own_group(objects::converted_crd(&setup.client_config), "lab.test"));
                let version = format!("{}/v1", setup.group());
                let widget = json!({"apiVersion": version, "kind": "Widget", "metadata": {"name": "one"}});
                eventually("the custom resource", || api.run(&format!("POST /apis/{version}/widgets"), &widget));
            }
            Caller::Aggregation | Caller::Kubelet => {}
        }
    }

    /// Creates the case's webhook configuration.
    pub(super) fn add_configuration(&self, api: &ApiClient) {
        api.create(&self.configuration());
    }

    /// Deletes the case's webhook configuration.
    pub(super) fn remove_configuration(&self, api: &ApiClient) {
        api.must(&format!("DELETE {}", ApiClient::path_of(&self.configuration())), &Value::Null);
    }

    /// Makes the API server check the case's aggregated API now. After failures, it waits up to 30 s by itself.
    pub(super) fn recheck_api_service(&self, api: &ApiClient) {
        if self.setup.has_api_service {
            let path = format!("/apis/apiregistration.k8s.io/v1/apiservices/v1.{}", self.setup.group());
            let mut service = api.get(&path).unwrap();
            service["metadata"]["annotations"] = json!({"checked": service["metadata"]["resourceVersion"]});
            // A conflict means that it has just been checked.
            _ = api.run(&format!("PUT {path}"), &service);
        }
    }

    /// Does what the controllers would do after a fix: replaces deleted and outdated pods, and adds missing ones.
    pub(super) fn reconcile(&mut self, api: &ApiClient, worker: &Host) {
        let deployment = api.get(&ApiClient::path_of(&self.deployment)).unwrap();
        let is_outdated = deployment["spec"]["template"] != self.deployment["spec"]["template"];
        self.deployment = deployment;
        let before = self.pods.clone();
        for (index, pod) in before.iter().enumerate() {
            let path = ApiClient::path_of(pod);
            if is_outdated || api.get(&path).is_err() {
                _ = api.run(&format!("DELETE {path}"), &Value::Null);
                if self.setup.pods[index].is_cured_by_restart {
                    self.setup.pods[index] = self.setup.healthy_pod();
                }
                self.pods[index] = self.start_pod(index, api, worker);
            }
        }
        for index in self.pods.len()..self.deployment["spec"]["replicas"].as_u64().unwrap() as usize {
            self.setup.add_replica();
            let pod = self.start_pod(index, api, worker);
            self.pods.push(pod);
        }
        if self.pods != before {
            api.must(&format!("PUT {}", ApiClient::path_of(&self.slice())), &self.slice());
            // `kubectl rollout status` waits for this.
            let pods = self.pods.len();
            self.deployment["status"] = json!({
                "observedGeneration": self.deployment["metadata"]["generation"],
                "replicas": pods,
                "updatedReplicas": pods,
                "readyReplicas": self.ready_addresses().len(),
                "availableReplicas": self.ready_addresses().len(),
            });
            api.must(&format!("PUT {}/status", ApiClient::path_of(&self.deployment)), &self.deployment);
        }
    }

    pub(super) fn ready_addresses(&self) -> Vec<&str> {
        let ready = self.pods.iter().zip(&self.setup.pods).filter(|(_, pod)| pod.state == PodState::Ready);
        ready.map(|(object, _)| object["status"]["podIP"].as_str().unwrap()).collect()
    }

    /// The API's path for the first pod.
    pub(super) fn pod_path(&self) -> String {
        ApiClient::path_of(&self.pods[0])
    }

    /// Starts a pod at an address that no pod has had, and returns its object.
    fn start_pod(&mut self, index: usize, api: &ApiClient, worker: &Host) -> Value {
        static NEXT: AtomicU8 = AtomicU8::new(2);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let ip = format!("10.244.1.{number}");
        let name = self.setup.name;
        let pod = &self.setup.pods[index];
        if pod.state == PodState::Ready {
            self.processes.extend(start_server(&self.setup, pod, &ip, worker));
        }
        if let Some(packets) = pod.drops {
            worker.drop_incoming(&format!("ip daddr {ip} {packets}"));
        }

        let template = &self.deployment["spec"]["template"];
        let owner = json!({
            "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{name}-1"), "uid": name, "controller": true,
        });
        let mut object = api.create(&json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": format!("{name}-1-{number}"),
                "namespace": "demo",
                "labels": template["metadata"]["labels"],
                "ownerReferences": [owner],
            },
            "spec": template["spec"],
        }));
        let status = pod_status(pod.state, &ip);
        object["status"].as_object_mut().unwrap().extend(status.as_object().unwrap().clone());
        api.must(&format!("PUT {}/status", ApiClient::path_of(&object)), &object)
    }

    fn configuration(&self) -> Value {
        let setup = &self.setup;
        let mut webhook = setup.webhook.clone();
        webhook["clientConfig"] = setup.client_config.clone();
        json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": setup.subject().split('/').next(),
            "metadata": {"name": setup.name, "annotations": setup.annotations},
            "webhooks": [webhook],
        })
    }

    fn slice(&self) -> Value {
        let endpoint = |(object, pod): (&Value, &Pod)| {
            let is_ready = pod.state == PodState::Ready;
            let conditions = json!({"ready": is_ready, "serving": is_ready});
            let mut endpoint = objects::endpoint_with(object["status"]["podIP"].as_str().unwrap(), conditions);
            for key in ["name", "uid"] {
                endpoint["targetRef"][key] = object["metadata"][key].clone();
            }
            endpoint
        };
        let endpoints: Vec<_> = self.pods.iter().zip(&self.setup.pods).map(endpoint).collect();
        parse_document(&objects::slice(self.setup.name, &endpoints))
    }
}

/// A ready Node with one address.
pub(super) fn node(name: &str, address: &Value) -> Value {
    let status = json!({
        "addresses": [address],
        "conditions": [{"type": "Ready", "status": "True"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
    });
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status})
}

fn deployment(setup: &Setup) -> Value {
    let labels = json!({"app": setup.name});
    let container = json!({
        "name": "main",
        "image": "main",
        "ports": [{"containerPort": 9443}],
        "resources": {"limits": {"memory": "64Mi"}},
    });
    // With no grace period, a deletion does not wait for a kubelet.
    let spec = json!({"containers": [container], "nodeName": setup.node(), "terminationGracePeriodSeconds": 0});
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": setup.name, "namespace": "demo", "labels": {"case": setup.name}},
        "spec": {
            "replicas": setup.pods.len(),
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        },
    })
}

fn pod_status(state: PodState, ip: &str) -> Value {
    let is_ready = state == PodState::Ready;
    let mut container = json!({"name": "main", "image": "main", "ready": is_ready, "state": {"running": {}}});
    if let PodState::Crashing(reason) = state {
        let exit_code = if reason == "OOMKilled" { 137 } else { 1 };
        container["restartCount"] = 7.into();
        container["state"] = json!({"waiting": {"reason": "CrashLoopBackOff"}});
        container["lastState"] = json!({"terminated": {"reason": reason, "exitCode": exit_code}});
    }
    json!({
        "phase": "Running",
        "podIP": ip,
        "podIPs": [{"ip": ip}],
        "conditions": [{"type": "Ready", "status": if is_ready { "True" } else { "False" }}],
        "containerStatuses": [container],
    })
}

/// Starts what listens on the pod's port. It returns the process, if that is one of its own.
fn start_server(setup: &Setup, pod: &Pod, ip: &str, worker: &Host) -> Option<Process> {
    let address = format!("{ip}:9443");
    let start = |address: &str, tls| Webhook::start_with_quirk(setup.name, worker.listen(address), tls, pod.quirk);
    match pod.server {
        Server::Tls => start(&address, pod.identity.server_config()),
        Server::MutualTls => start(&address, requiring_client_certificate(setup.lab, &pod.identity)),
        Server::OpenSsl(options) => {
            start(&format!("{ip}:9444"), setup.healthy_pod().identity.server_config());
            let Identity { certificate_file, key_file } = &pod.identity;
            let listen = format!("OPENSSL-LISTEN:9443,bind={ip},fork,verify=0,cert={certificate_file},key={key_file}");
            // Debian's default security level refuses a small key before socat has applied the options.
            let config = setup.lab.write("openssl.cnf", ANY_SECURITY_LEVEL);
            let mut socat = worker.command("socat");
            socat.env("OPENSSL_CONF", config);
            socat.args([format!("{listen},{options}"), format!("OPENSSL:{ip}:9444,verify=0")]);
            return Some(Process::spawn("socat", &mut socat));
        }
        Server::PlainHttp => serve(worker, &address, |mut stream| {
            stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")?;
            io::copy(&mut stream, &mut io::sink()).map(drop)
        }),
        Server::Frozen => serve(worker, &address, |mut stream| io::copy(&mut stream, &mut io::sink()).map(drop)),
        Server::None => {}
    }
    None
}

fn requiring_client_certificate(lab: &Lab, identity: &Identity) -> Arc<ServerConfig> {
    let ordinary = identity.server_config();
    let provider = ordinary.crypto_provider();
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(&lab.pki.ca_file).unwrap()).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap();
    let builder = ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions().unwrap();
    Arc::new(builder.with_client_cert_verifier(clients).with_cert_resolver(ordinary.cert_resolver.clone()))
}

const ANY_SECURITY_LEVEL: &str = "openssl_conf=top\n[top]\nssl_conf=ssl\n[ssl]\nsystem_default=defaults\n\
                                  [defaults]\nCipherString=DEFAULT@SECLEVEL=0\n";
