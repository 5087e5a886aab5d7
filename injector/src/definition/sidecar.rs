//! What a definition gives one pod, once any template has been filled in.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Container, EnvVar, HostAlias, LocalObjectReference, PodDNSConfig, Volume, VolumeMount,
};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::coerce::coerce;
use super::source::DocumentSource;

/// The parts stay JSON, so that fields newer than this program reach the pod.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Sidecar {
    pub(crate) containers: Vec<Value>,
    pub(crate) init_containers: Vec<Value>,
    pub(crate) volumes: Vec<Value>,
    pub(crate) env: Vec<Value>,
    pub(crate) volume_mounts: Vec<Value>,
    pub(crate) host_aliases: Vec<Value>,
    pub(crate) image_pull_secrets: Vec<Value>,
    pub(crate) labels: Map<String, Value>,
    pub(crate) annotations: Map<String, Value>,
    pub(crate) dns_config: Option<Value>,
    pub(crate) dns_policy: Option<String>,
    pub(crate) service_account_name: Option<String>,
    pub(crate) host_network: bool,
    #[serde(rename = "hostPID")]
    pub(crate) host_pid: bool,
    pub(crate) prepend_containers: bool,
    pub(crate) position: Option<Position>,
    pub(crate) native: Option<bool>,
    pub(crate) mount_token: Option<bool>,
    pub(crate) allow_host_network: Option<bool>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Position {
    First,
    Last,
}

/// Declares the format by Kubernetes' own types, and with it the list of its keys.
macro_rules! format_keys {
    ($($field:ident $key:literal: $type:ty,)*) => {
        #[derive(Deserialize)]
        #[expect(dead_code, reason = "only the types of the fields are used")]
        #[serde(expecting = "a sidecar definition")]
        struct SidecarSchema {
            $(#[serde(rename = $key)] $field: Option<$type>,)*
        }

        pub(super) fn is_key(key: &str) -> bool {
            matches!(key, $($key)|*)
        }
    };
}

format_keys! {
    containers "containers": Vec<Container>,
    init_containers "initContainers": Vec<Container>,
    volumes "volumes": Vec<Volume>,
    env "env": Vec<EnvVar>,
    volume_mounts "volumeMounts": Vec<VolumeMount>,
    host_aliases "hostAliases": Vec<HostAlias>,
    image_pull_secrets "imagePullSecrets": Vec<LocalObjectReference>,
    labels "labels": BTreeMap<String, String>,
    annotations "annotations": BTreeMap<String, String>,
    dns_config "dnsConfig": PodDNSConfig,
    dns_policy "dnsPolicy": String,
    service_account_name "serviceAccountName": String,
    host_network "hostNetwork": bool,
    host_pid "hostPID": bool,
    prepend_containers "prependContainers": bool,
    position "position": Position,
    native "native": bool,
    mount_token "mountToken": bool,
    allow_host_network "allowHostNetwork": bool,
}

impl Sidecar {
    pub(super) fn from_document(mut document: Value, source: Option<DocumentSource<'_>>) -> Result<Self, String> {
        coerce::<SidecarSchema>(&mut document, source)?;
        Self::new(document)
    }

    /// Laid over `parent`: an item with the same name replaces the parent's, and others follow.
    pub(super) fn over(self, parent: Self) -> Self {
        Self {
            containers: overlay(parent.containers, self.containers),
            init_containers: overlay(parent.init_containers, self.init_containers),
            volumes: overlay(parent.volumes, self.volumes),
            env: overlay(parent.env, self.env),
            volume_mounts: overlay(parent.volume_mounts, self.volume_mounts),
            image_pull_secrets: overlay(parent.image_pull_secrets, self.image_pull_secrets),
            host_aliases: [parent.host_aliases, self.host_aliases].concat(),
            labels: parent.labels.into_iter().chain(self.labels).collect(),
            annotations: parent.annotations.into_iter().chain(self.annotations).collect(),
            dns_config: self.dns_config.or(parent.dns_config),
            dns_policy: self.dns_policy.or(parent.dns_policy),
            service_account_name: self.service_account_name.or(parent.service_account_name),
            position: self.position.or(parent.position),
            native: self.native.or(parent.native),
            mount_token: self.mount_token.or(parent.mount_token),
            allow_host_network: self.allow_host_network.or(parent.allow_host_network),
            // tumblr's injector drops a child's value for these. Honouring it would change pods that move over.
            host_network: parent.host_network,
            host_pid: parent.host_pid,
            prepend_containers: parent.prepend_containers,
        }
    }

    pub(crate) fn all_containers(&self) -> impl Iterator<Item = &Value> {
        self.init_containers.iter().chain(&self.containers)
    }

    fn new(mut document: Value) -> Result<Self, String> {
        if let Some(fields) = document.as_object_mut() {
            fields.retain(|_, value| !value.is_null() && value != "");
        }
        let lists = document.as_object().into_iter().chain(document["dnsConfig"].as_object()).flatten();
        if let Some((key, _)) =
            lists.into_iter().find(|(_, list)| list.as_array().is_some_and(|items| items.len() > MAX_ITEMS))
        {
            return Err(format!("{key} has over {MAX_ITEMS} items; split the definition"));
        }
        for key in ["containers", "initContainers", "volumes", "env", "volumeMounts", "imagePullSecrets"] {
            let mut items = document[key].as_array().into_iter().flatten();
            if let Some(index) = items.position(|item| item["name"].as_str().is_none_or(str::is_empty)) {
                return Err(format!("{key}[{index}] has no `name`; add one"));
            }
        }
        serde_json::from_value(document).map_err(|error| error.to_string())
    }
}

fn overlay(mut items: Vec<Value>, over: Vec<Value>) -> Vec<Value> {
    for item in over {
        match items.iter_mut().find(|existing| existing["name"] == item["name"]) {
            Some(existing) => *existing = item,
            None => items.push(item),
        }
    }
    items
}

const MAX_ITEMS: usize = 500;
