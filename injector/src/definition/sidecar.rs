//! What a definition adds to one pod, after any template has been rendered.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Container, EnvVar, HostAlias, LocalObjectReference, PodDNSConfig, PodReadinessGate, PodSecurityContext, Toleration,
    Volume, VolumeMount,
};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::app_edit::{AppEdit, AppEditSchema};
use super::coerce::coerce_listing_unknown;
use super::files::FileVolume;
use super::source::DocumentSource;
use crate::pod::items;

/// The containers and settings to add to a pod. docs/reference/sidecars.md describes the effect of each field.
///
/// Containers, volumes and the like are kept as JSON, so that fields newer than this program reach the pod.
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
    pub(crate) app_containers: Vec<AppEdit>,
    /// Fields for the pod's `spec`. [`PodFieldsSchema`] lists those that can be here.
    pub(crate) pod: Map<String, Value>,
    pub(crate) files: Vec<FileVolume>,
    /// The path of each field that Kubernetes' types, as this program has them, do not know.
    #[serde(skip)]
    pub(crate) unknown_fields: Vec<String>,
}

/// Where added containers or variables go among those that are already there.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Position {
    First,
    Last,
}

impl Sidecar {
    /// Validates a document that has no expressions left in it, and converts its scalars to the types that Kubernetes
    /// expects. See [`coerce`](super::coerce()) for the effect of `source`.
    pub(super) fn from_document(mut document: Value, source: Option<DocumentSource<'_>>) -> Result<Self, String> {
        let (_, unknown_fields) = coerce_listing_unknown::<SidecarSchema>(&mut document, source)?;
        if let Some(fields) = document.as_object_mut() {
            // A key that is null or "" counts as absent, so it does not override a parent's value.
            fields.retain(|_, value| !value.is_null() && value != "");
        }
        check_list_lengths(&document)?;
        check_list_lengths(&document["dnsConfig"])?;
        check_item_names(&document)?;
        for edit in document.get_mut("appContainers").and_then(Value::as_array_mut).into_iter().flatten() {
            check_list_lengths(edit)?;
            if let Some(fields) = edit.as_object_mut() {
                fields.retain(|_, value| !value.is_null());
            }
        }
        check_list_lengths(&document["pod"])?;

        let mut sidecar: Self = serde_json::from_value(document).map_err(|error| error.to_string())?;
        sidecar.pod.retain(|_, value| !value.is_null());
        for (index, edit) in sidecar.app_containers.iter().enumerate() {
            edit.validate().map_err(|problem| format!("appContainers[{index}]: {problem}"))?;
        }
        for (index, volume) in sidecar.files.iter().enumerate() {
            volume.validate().map_err(|problem| format!("files[{index}]: {problem}"))?;
        }
        Ok(Self { unknown_fields, ..sidecar })
    }

    /// Merges this sidecar into its `parent`. A list item replaces any earlier item of the same name, and the other
    /// items follow the parent's.
    pub(super) fn merged_over(self, parent: Self) -> Self {
        let mut files = parent.files;
        files.retain(|inherited| self.files.iter().all(|own| own.name != inherited.name));
        Self {
            files: [files, self.files].concat(),
            app_containers: [parent.app_containers, self.app_containers].concat(),
            pod: parent.pod.into_iter().chain(self.pod).collect(),
            unknown_fields: [parent.unknown_fields, self.unknown_fields].concat(),
            containers: merge_by_name(parent.containers, self.containers),
            init_containers: merge_by_name(parent.init_containers, self.init_containers),
            volumes: merge_by_name(parent.volumes, self.volumes),
            env: merge_by_name(parent.env, self.env),
            volume_mounts: merge_by_name(parent.volume_mounts, self.volume_mounts),
            image_pull_secrets: merge_by_name(parent.image_pull_secrets, self.image_pull_secrets),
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
            // tumblr's injector ignores a child's value for these. Honouring it would change the pods of its users.
            host_network: parent.host_network,
            host_pid: parent.host_pid,
            prepend_containers: parent.prepend_containers,
        }
    }

    /// Whether the sidecar may be added to a pod that uses the host's network.
    pub(crate) fn allows_host_network(&self) -> bool {
        self.host_network || self.allow_host_network == Some(true)
    }

    /// The init containers, and then the ordinary containers.
    pub(crate) fn all_containers(&self) -> impl Iterator<Item = &Value> {
        self.init_containers.iter().chain(&self.containers)
    }

    pub(crate) fn container_names(&self) -> impl Iterator<Item = String> {
        self.all_containers().filter_map(|container| container["name"].as_str()).map(Into::into)
    }
}

/// Declares `SidecarSchema`, which gives each key of the format its Kubernetes type, and `SIDECAR_KEYS`.
macro_rules! sidecar_schema {
    ($($field:ident $key:literal: $type:ty,)*) => {
        #[derive(Deserialize)]
        #[expect(dead_code, reason = "only the types of the fields are used")]
        #[serde(expecting = "a sidecar definition")]
        struct SidecarSchema {
            $(#[serde(rename = $key)] $field: Option<$type>,)*
        }

        /// The top-level keys that make up a [`Sidecar`].
        pub(super) const SIDECAR_KEYS: &[&str] = &[$($key),*];
    };
}

sidecar_schema! {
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
    app_containers "appContainers": Vec<AppEditSchema>,
    pod "pod": PodFieldsSchema,
    files "files": Vec<FileVolume>,
}

/// The fields of a pod's `spec` that `pod` can set.
#[derive(Deserialize)]
#[expect(dead_code, reason = "only the types of the fields are used")]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "fields of a pod's spec")]
struct PodFieldsSchema {
    share_process_namespace: Option<bool>,
    security_context: Option<PodSecurityContext>,
    tolerations: Option<Vec<Toleration>>,
    node_selector: Option<BTreeMap<String, String>>,
    readiness_gates: Option<Vec<PodReadinessGate>>,
    termination_grace_period_seconds: Option<i64>,
}

/// Checks the length of each list that is a field of `object`.
fn check_list_lengths(object: &Value) -> Result<(), String> {
    for (key, value) in object.as_object().into_iter().flatten() {
        if items(value).len() > MAX_ITEMS {
            return Err(format!("{key} has over {MAX_ITEMS} items; split the definition"));
        }
    }
    Ok(())
}

/// Checks that each item has a name, in the lists that are merged by name.
fn check_item_names(document: &Value) -> Result<(), String> {
    for key in ["containers", "initContainers", "volumes", "env", "volumeMounts", "imagePullSecrets"] {
        let is_unnamed = |item: &Value| item["name"].as_str().is_none_or(str::is_empty);
        if let Some(index) = items(&document[key]).iter().position(is_unnamed) {
            return Err(format!("{key}[{index}] has no `name`; add one"));
        }
    }
    Ok(())
}

fn merge_by_name(mut merged: Vec<Value>, overrides: Vec<Value>) -> Vec<Value> {
    for item in overrides {
        match merged.iter_mut().find(|existing| existing["name"] == item["name"]) {
            Some(existing) => *existing = item,
            None => merged.push(item),
        }
    }
    merged
}

const MAX_ITEMS: usize = 500;
