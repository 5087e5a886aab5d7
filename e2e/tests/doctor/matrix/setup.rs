//! The description of one webhook, which starts out healthy and which a case then changes.

use base64::prelude::{BASE64_STANDARD, Engine};
use hookway_e2e::{CertificateSpec, Identity, Lab, Quirk, objects};
use serde_json::{Value, json};

use crate::doctor::parse_document;

/// At first, a fail-closed validating webhook with the default timeout, one ready pod and a good certificate.
///
/// It is called only for ConfigMaps that have the label `case: NAME`, so that many cases can share one cluster.
pub(super) struct Setup<'a> {
    pub(super) lab: &'a Lab,
    pub(super) name: &'static str,
    pub(super) caller: Caller,
    pub(super) client_config: Value,
    /// The other fields of an admission webhook.
    pub(super) webhook: Value,
    /// The annotations of its webhook configuration.
    pub(super) annotations: Value,
    /// The Service, or null for none.
    pub(super) service: Value,
    pub(super) pods: Vec<Pod>,
    /// Whether an APIService names the Service.
    pub(super) has_api_service: bool,
    /// The address of a Node of the case's own name, if its pods run there and not on `node-1`.
    pub(super) own_node: Option<Value>,
    /// The object whose dry run shows whether an admission webhook works. A healthy webhook denies or changes it.
    pub(super) object: Value,
    /// Whether any write matches the webhook.
    pub(super) is_ever_called: bool,
}

/// What makes the API server call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Caller {
    Validating,
    Mutating,
    Conversion,
    Aggregation,
    /// A request for the log of the case's pod.
    Kubelet,
}

pub(super) struct Pod {
    pub(super) state: PodState,
    pub(super) server: Server,
    pub(super) identity: Identity,
    pub(super) quirk: Quirk,
    /// An nftables expression for the packets to it that its node drops.
    pub(super) drops: Option<&'static str>,
    /// Whether the pod that replaces it is healthy.
    pub(super) is_cured_by_restart: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PodState {
    Ready,
    NotReady,
    /// In CrashLoopBackOff, after its container ended for this reason.
    Crashing(&'static str),
}

/// What listens on a pod's port.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Server {
    Tls,
    /// It requires a client certificate from the cluster's CA.
    MutualTls,
    /// OpenSSL with these options of socat's, for TLS that rustls cannot serve.
    OpenSsl(&'static str),
    PlainHttp,
    /// The kernel accepts connections, and the process never reads them.
    Frozen,
    None,
}

impl<'a> Setup<'a> {
    /// `number` is the last byte of the ClusterIP.
    pub(super) fn healthy(lab: &'a Lab, name: &'static str, number: u8) -> Self {
        let mut service = parse_document(&objects::service(name, &[&format!("10.96.1.{number}")]));
        service["spec"]["selector"] = json!({"app": name});
        service["spec"].as_object_mut().unwrap().remove("clusterIPs");
        let mut setup = Self {
            lab,
            name,
            caller: Caller::Validating,
            client_config: objects::by_service(&lab.pki, name, "/validate"),
            webhook: json!({
                "name": format!("{name}.lab.test"),
                "objectSelector": {"matchLabels": {"case": name}},
                "sideEffects": "None",
                "timeoutSeconds": 10,
                "admissionReviewVersions": ["v1"],
            }),
            annotations: Value::Null,
            service,
            pods: Vec::new(),
            has_api_service: false,
            own_node: None,
            object: Value::Null,
            is_ever_called: true,
        };
        setup.on("CREATE", "v1", "ConfigMap").add_replica();
        setup
    }

    pub(super) fn healthy_pod(&self) -> Pod {
        Pod {
            state: PodState::Ready,
            server: Server::Tls,
            identity: self.lab.pki.issue(self.name, None, &[&self.dns_name()]),
            quirk: |_| None,
            drops: None,
            is_cured_by_restart: false,
        }
    }

    pub(super) fn add_replica(&mut self) -> &mut Pod {
        self.pods.push(self.healthy_pod());
        self.pods.last_mut().unwrap()
    }

    /// Makes the webhook one for a single operation on a single kind.
    pub(super) fn on(&mut self, operation: &str, api_version: &str, kind: &str) -> &mut Self {
        let group = api_version.split_once('/').map_or("", |(group, _)| group);
        let resource = format!("{}s", kind.to_lowercase());
        self.webhook["rules"] =
            json!([{"apiGroups": [group], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]}]);
        let metadata = json!({
            "name": format!("forbidden-{}", self.name),
            "namespace": "demo",
            "labels": {"case": self.name},
            // Like a real object, it is larger than a packet.
            "annotations": {"padding": "x".repeat(2000)},
        });
        self.object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
        self
    }

    pub(super) fn called_as(&mut self, caller: Caller) -> &mut Self {
        self.caller = caller;
        match caller {
            Caller::Mutating => self.call_path("/mutate"),
            Caller::Conversion => self.call_path("/convert"),
            Caller::Aggregation => self.has_api_service = true,
            Caller::Validating | Caller::Kubelet => {}
        }
        self
    }

    pub(super) fn fail_open(&mut self) -> &mut Self {
        self.webhook["failurePolicy"] = "Ignore".into();
        self
    }

    /// Gives the webhook a timeout that ends well within the doctor's own.
    pub(super) fn impatient(&mut self) -> &mut Self {
        self.webhook["timeoutSeconds"] = 2.into();
        self
    }

    pub(super) fn call_path(&mut self, path: &str) {
        self.client_config["service"]["path"] = path.into();
    }

    /// Calls the webhook by a URL, outside the cluster.
    pub(super) fn call_url(&mut self, host_and_port: &str) {
        let url = format!("https://{host_and_port}/validate");
        self.client_config = json!({"url": url, "caBundle": self.lab.pki.bundle()});
        self.service = Value::Null;
        self.pods.clear();
    }

    /// Gives the first pod a certificate that is valid between two days, which are counted from today.
    pub(super) fn valid_for_days(&mut self, days: [i32; 2]) {
        self.pods[0].identity = self.lab.pki.issue_dated(&self.dns_name(), days);
    }

    /// Gives the first pod a self-signed certificate, and makes that the caBundle.
    pub(super) fn pin(&mut self, certificate: CertificateSpec) {
        self.pods[0].identity = certificate.self_signed();
        self.client_config["caBundle"] = BASE64_STANDARD.encode(self.pods[0].identity.pem()).into();
    }

    /// Makes this a case about the kubelet of a Node that has only this address.
    pub(super) fn on_own_node(&mut self, address_type: &str, address: &str) {
        self.caller = Caller::Kubelet;
        self.own_node = Some(json!({"type": address_type, "address": address}));
    }

    pub(super) fn is_admission(&self) -> bool {
        matches!(self.caller, Caller::Validating | Caller::Mutating)
    }

    pub(super) fn dns_name(&self) -> String {
        format!("{}.demo.svc", self.name)
    }

    /// The group of its custom resource or its aggregated API.
    pub(super) fn group(&self) -> String {
        format!("{}.lab.test", self.name)
    }

    pub(super) fn node(&self) -> &str {
        if self.own_node.is_some() { self.name } else { "node-1" }
    }

    pub(super) fn operation(&self) -> &str {
        self.webhook["rules"][0]["operations"][0].as_str().unwrap()
    }

    /// The subject under which the doctor reports it.
    pub(super) fn subject(&self) -> String {
        match self.caller {
            Caller::Validating => format!("ValidatingWebhookConfiguration/{}", self.name),
            Caller::Mutating => format!("MutatingWebhookConfiguration/{}", self.name),
            Caller::Conversion => format!("CustomResourceDefinition/widgets.{}", self.group()),
            Caller::Aggregation => format!("APIService/v1.{}", self.group()),
            Caller::Kubelet => format!("Node/{}", self.node()),
        }
    }
}
