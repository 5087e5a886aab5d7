//! Following one collection of the API for as long as the process runs.
//!
//! The [`reflector`] runs a [`pager`] and a [`watcher`] side by side, and [`merge`] decides which of their objects is
//! the newer. The reflectors of client-go and kube-rs do not watch while they list, and so are blind for that long.

mod list_watch;
mod merge;
mod object;
mod pager;
mod request;
mod watcher;

use std::time::Duration;

use futures_util::future::BoxFuture;
use kube::api::{ApiResource, DynamicObject};
use kube::{Client, Resource};

use self::list_watch::ListWatch;
pub(crate) use self::list_watch::Store;
pub(crate) use self::object::RawObject;
use crate::model::Kind;

/// Which objects to follow.
#[derive(Clone)]
pub struct WatchSpec {
    resource: ApiResource,
    namespace: Option<String>,
    field_selector: Option<String>,
    label_selector: Option<String>,
    page_size: u32,
    relist_interval: Duration,
    has_short_watches: bool,
}

impl WatchSpec {
    /// Every object of type `K`.
    pub fn of<K: Resource<DynamicType = ()>>() -> Self {
        Self::new(ApiResource::erase::<K>(&()))
    }

    pub fn in_namespace(self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    /// One object. RBAC can grant this by `resourceNames`.
    pub fn named(self, name: &str) -> Self {
        Self { field_selector: Some(format!("metadata.name={name}")), ..self }
    }

    pub fn labelled(self, selector: &str) -> Self {
        Self { label_selector: Some(selector.into()), ..self }
    }

    pub fn of_kind(kind: Kind, relist_interval: Duration) -> Self {
        // A page is held in memory whole, and one CRD's schema can be a megabyte.
        let page_size = if kind == Kind::CustomResourceDefinition { 20 } else { 250 };
        Self { page_size, relist_interval, ..Self::new(kind.api_resource()) }
    }

    /// The same with watches of half a minute, since the API server checks permissions only when one begins.
    pub(crate) fn with_short_watches(self) -> Self {
        Self { has_short_watches: true, ..self }
    }

    pub(crate) fn is_in_one_namespace(&self) -> bool {
        self.namespace.is_some()
    }

    /// The resource as RBAC names it.
    pub(crate) fn rbac_name(&self) -> String {
        [self.resource.plural.as_str(), &self.resource.group].join(".").trim_end_matches('.').into()
    }

    /// Keeps `store` equal to the spec. Never returns.
    pub(crate) fn follow(self, client: Client, store: Box<dyn Store>) -> BoxFuture<'static, ()> {
        Box::pin(ListWatch::new(self, client, store).run())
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

    fn requests(&self) -> kube::core::Request {
        kube::core::Request::new(DynamicObject::url_path(&self.resource, self.namespace.as_deref()))
    }
}

const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
