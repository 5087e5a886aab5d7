//! Where objects are read from.

use std::path::PathBuf;

use hookway_base::files::{FileError, Listing};
use hookway_base::yaml;
use hookway_cluster::api::{self, ApiError, Connection};
use kube::api::ListParams;
use kube::core::Request;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub enum ObjectSource {
    Cluster(Box<Connection>),
    /// The objects in some files.
    Files(Vec<Value>),
}

/// Some objects of one kind. Selectors only save work: files are not filtered by them.
#[derive(Clone, Default)]
pub(crate) struct ListQuery {
    group: &'static str,
    kind: &'static str,
    plural: &'static str,
    namespace: Option<String>,
    params: ListParams,
    page: Option<u32>,
    metadata_only: bool,
}

impl ObjectSource {
    pub fn read_files(roots: &[PathBuf]) -> Result<Self, FileError> {
        let mut objects = Vec::new();
        for path in Listing::of(roots)?.paths() {
            let documents =
                yaml::documents(&yaml::read_text(path)?).map_err(|problem| FileError::new(path, problem))?;
            documents.into_iter().for_each(|document| flatten(document, None, &mut objects));
        }
        Ok(Self::Files(objects))
    }

    pub(crate) fn connection(&self) -> Option<&Connection> {
        match self {
            Self::Cluster(connection) => Some(connection),
            Self::Files(_) => None,
        }
    }

    pub(crate) async fn list<T: DeserializeOwned>(&self, query: ListQuery) -> Result<Vec<T>, ApiError> {
        let mut all = Vec::new();
        self.pages(query, |page| all.extend(page)).await.map(|()| all)
    }

    /// Hands over one page at a time, so that a long list need not be held. A query with a limit gets only the first.
    pub(crate) async fn pages<T: DeserializeOwned>(
        &self,
        query: ListQuery,
        mut take: impl FnMut(Vec<T>),
    ) -> Result<(), ApiError> {
        let resource = [query.plural, query.group].join(".").trim_end_matches('.').to_owned();
        let client = match self {
            Self::Cluster(connection) => &connection.client,
            Self::Files(objects) => {
                let wanted = objects.iter().filter(|object| query.admits(object));
                let read = wanted.map(T::deserialize).collect::<Result<_, _>>().map_err(kube::Error::SerdeError);
                return api::call("read", &resource, async { read }).await.map(take);
            }
        };
        let (request, mut params) = (Request::new(query.path()), query.params.clone());
        params.limit.get_or_insert(query.page.unwrap_or(PAGE));
        loop {
            let built = if query.metadata_only { request.list_metadata(&params) } else { request.list(&params) };
            let fetch = async { client.request::<Page<T>>(built.map_err(kube::Error::BuildRequest)?).await };
            let Page { items, metadata } = api::call("list", &resource, fetch).await?;
            take(items.unwrap_or_default());
            params.continue_token = metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() || query.params.limit.is_some() {
                return Ok(());
            }
        }
    }
}

impl ListQuery {
    pub(crate) fn of<K: k8s_openapi::Resource>() -> Self {
        Self { group: K::GROUP, kind: K::KIND, plural: K::URL_PATH_SEGMENT, ..Self::default() }
    }

    pub(crate) fn in_namespace(self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    pub(crate) fn labelled(self, selector: &str) -> Self {
        Self { params: self.params.labels(selector), ..self }
    }

    pub(crate) fn with_fields(self, selector: &str) -> Self {
        Self { params: self.params.fields(selector), ..self }
    }

    pub(crate) fn first(self) -> Self {
        Self { params: self.params.limit(1), ..self }
    }

    pub(crate) fn in_pages_of(self, size: u32) -> Self {
        Self { page: Some(size), ..self }
    }

    pub(crate) fn metadata_only(self) -> Self {
        Self { metadata_only: true, ..self }
    }

    fn path(&self) -> String {
        collection_path(self.group, "v1", self.namespace.as_deref(), self.plural)
    }

    fn admits(&self, object: &Value) -> bool {
        let api_group = object["apiVersion"].as_str().and_then(|version| version.rsplit_once('/')).unzip().0;
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
        object["kind"] == self.kind
            && api_group.unwrap_or_default() == self.group
            && self.namespace.as_ref().is_none_or(|wanted| wanted == namespace)
    }
}

pub(crate) fn collection_path(group: &str, version: &str, namespace: Option<&str>, plural: &str) -> String {
    let root = if group.is_empty() { "/api".into() } else { format!("/apis/{group}") };
    let scope = namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
    format!("{root}/{version}{scope}/{plural}")
}

#[derive(Deserialize)]
struct Page<T> {
    items: Option<Vec<T>>,
    metadata: kube::core::ListMeta,
}

/// `list` is the typed list, such as a ServiceList, whose items leave out their own kind.
fn flatten(mut document: Value, list: Option<&Value>, objects: &mut Vec<Value>) {
    if let Value::Array(items) = document {
        return items.into_iter().for_each(|item| flatten(item, list, objects));
    }
    let Some(fields) = document.as_object_mut() else { return };
    if let Some(list) = list.filter(|_| !fields.contains_key("kind")) {
        fields.insert("apiVersion".into(), list["apiVersion"].clone());
        fields.insert("kind".into(), list["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).into());
    }
    match fields.remove("items") {
        Some(items) => flatten(items, Some(&document), objects),
        None => objects.push(document),
    }
}

const PAGE: u32 = 500;
