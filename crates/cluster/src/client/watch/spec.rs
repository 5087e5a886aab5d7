//! The description of a watch: which objects it selects, and how they are listed.

use std::time::Duration;

use kube::Resource;
use kube::api::{ApiResource, DynamicObject};

use crate::model::Kind;

/// Says which objects to list and watch: a resource, and optionally a namespace, a name and a label selector.
#[derive(Clone)]
pub struct WatchSpec {
    resource: ApiResource,
    namespace: Option<String>,
    pub(super) field_selector: Option<String>,
    pub(super) label_selector: Option<String>,
    pub(super) page_size: u32,
    /// The longest time from the end of one list to the start of the next.
    pub(super) relist_interval: Duration,
    pub(super) has_short_watches: bool,
}

impl WatchSpec {
    /// Selects every object of type `K`, in all namespaces.
    pub fn of<K: Resource<DynamicType = ()>>() -> Self {
        Self::new(ApiResource::erase::<K>(&()))
    }

    /// Selects every object of `kind`, in all namespaces, and lists them again at least every `relist_interval`.
    pub fn of_kind(kind: Kind, relist_interval: Duration) -> Self {
        // A whole page is held in memory, and the schema of one CRD can take a megabyte.
        let page_size = if kind == Kind::CustomResourceDefinition { 20 } else { 250 };
        Self { page_size, relist_interval, ..Self::new(kind.api_resource()) }
    }

    /// Narrows the selection to one namespace.
    pub fn in_namespace(self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    /// Narrows the selection to the object `name`. RBAC can grant such a watch by `resourceNames`.
    pub fn named(self, name: &str) -> Self {
        Self { field_selector: Some(format!("metadata.name={name}")), ..self }
    }

    /// Narrows the selection to the objects that match a label selector.
    pub fn labelled(self, selector: &str) -> Self {
        Self { label_selector: Some(selector.into()), ..self }
    }

    /// Limits each watch request to half a minute, so that a revoked permission is noticed soon. The API server checks
    /// permissions only when a request begins.
    pub(crate) fn with_short_watches(self) -> Self {
        Self { has_short_watches: true, ..self }
    }

    /// Whether the selection is not limited to one namespace.
    pub(crate) fn spans_namespaces(&self) -> bool {
        self.namespace.is_none()
    }

    /// The resource as RBAC names it, such as `services` or `endpointslices.discovery.k8s.io`.
    pub(crate) fn rbac_name(&self) -> String {
        let ApiResource { plural, group, .. } = &self.resource;
        if group.is_empty() { plural.clone() } else { format!("{plural}.{group}") }
    }

    /// A builder of requests for the resource in the selected namespace. The caller adds the selectors.
    pub(super) fn requests(&self) -> kube::core::Request {
        kube::core::Request::new(DynamicObject::url_path(&self.resource, self.namespace.as_deref()))
    }

    fn new(resource: ApiResource) -> Self {
        Self {
            resource,
            namespace: None,
            field_selector: None,
            label_selector: None,
            page_size: 500,
            relist_interval: Duration::from_secs(600),
            has_short_watches: false,
        }
    }
}
