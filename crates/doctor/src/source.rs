//! Listing Kubernetes objects, from an API server or from manifest files.

use std::path::{Path, PathBuf};

use hookway_base::files::{FileError, Listing, read_text};
use hookway_base::yaml;
use hookway_cluster::api::{self, ApiError, Connection};
use kube::Client;
use kube::api::ListParams;
use kube::core::Request;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

/// Where the doctor reads the cluster's objects from.
pub enum ObjectSource {
    /// A running API server.
    Cluster(Box<Connection>),
    /// The objects that were read from manifest files.
    Files(Vec<Value>),
}

/// A request for some objects of one kind.
///
/// Label and field selectors only save work. Files are not filtered by them, so the caller must check what it gets.
#[derive(Default)]
pub(crate) struct ListQuery {
    group: &'static str,
    kind: &'static str,
    plural: &'static str,
    namespace: Option<String>,
    params: ListParams,
    is_first_page_only: bool,
    is_metadata_only: bool,
}

/// A function that is given the JSON text of each listed object. An error ends the listing.
pub(crate) type ObjectVisitor<'a> = &'a mut (dyn FnMut(&str) -> serde_json::Result<()> + Send);

impl ObjectSource {
    /// Reads the objects in the given files and directories.
    pub fn read_files(roots: &[PathBuf]) -> Result<Self, FileError> {
        let mut objects = Vec::new();
        for path in Listing::of(roots)?.paths() {
            objects.extend(Self::read_objects(path)?);
        }
        Ok(Self::Files(objects))
    }

    /// Reads the objects in one file.
    pub(crate) fn read_objects(path: &Path) -> Result<Vec<Value>, FileError> {
        let mut objects = Vec::new();
        for document in yaml::parse(&read_text(path)?).map_err(|error| FileError::new(path, error.to_string()))? {
            flatten_lists(document, None, &mut objects);
        }
        Ok(objects.iter().map(without_nulls).collect())
    }

    /// The connection to the API server. It is `None` if the objects come from files.
    pub(crate) fn connection(&self) -> Option<&Connection> {
        match self {
            Self::Cluster(connection) => Some(connection),
            Self::Files(_) => None,
        }
    }

    /// Lists objects, and decodes each as a `T`.
    pub(crate) async fn list<T: DeserializeOwned + Send>(&self, query: ListQuery) -> Result<Vec<T>, ApiError> {
        let mut objects = Vec::new();
        let mut decode = |json: &str| {
            objects.push(serde_json::from_str(json)?);
            Ok(())
        };
        self.for_each(query, &mut decode).await?;
        Ok(objects)
    }

    /// Passes each object to `visit`. Only one page of a long list is in memory at a time.
    ///
    /// To keep the binary small, this is not generic, and both sources give JSON text, so one decoder serves both.
    pub(crate) async fn for_each(&self, query: ListQuery, visit: ObjectVisitor<'_>) -> Result<(), ApiError> {
        match self {
            Self::Cluster(connection) => query.visit_pages(&connection.client, visit).await,
            Self::Files(objects) => {
                for object in objects.iter().filter(|object| query.matches(object)) {
                    visit(&without_nulls(object).to_string()).map_err(|error| query.decode_error(&error))?;
                }
                Ok(())
            }
        }
    }
}

impl ListQuery {
    /// Asks for every object of the kind `K`. Only the names of `K` are used, not its fields.
    pub(crate) fn of<K: k8s_openapi::Resource>() -> Self {
        Self { group: K::GROUP, kind: K::KIND, plural: K::URL_PATH_SEGMENT, ..Self::default() }
    }

    pub(crate) fn in_namespace(self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    pub(crate) fn with_label_selector(self, selector: &str) -> Self {
        Self { params: self.params.labels(selector), ..self }
    }

    pub(crate) fn with_field_selector(self, selector: &str) -> Self {
        Self { params: self.params.fields(selector), ..self }
    }

    pub(crate) fn with_page_size(self, size: u32) -> Self {
        Self { params: self.params.limit(size), ..self }
    }

    /// Asks the API server for no more than one object.
    pub(crate) fn first_only(self) -> Self {
        Self { is_first_page_only: true, ..self.with_page_size(1) }
    }

    /// Asks the API server for each object's `metadata` alone.
    pub(crate) fn metadata_only(self) -> Self {
        Self { is_metadata_only: true, ..self }
    }

    async fn visit_pages(&self, client: &Client, visit: ObjectVisitor<'_>) -> Result<(), ApiError> {
        let request = Request::new(collection_path(self.group, "v1", self.namespace.as_deref(), self.plural));
        let mut params = self.params.clone();
        params.limit.get_or_insert(DEFAULT_PAGE_SIZE);
        loop {
            let built = if self.is_metadata_only { request.list_metadata(&params) } else { request.list(&params) };
            let fetch = async { client.request_text(built.map_err(kube::Error::BuildRequest)?).await };
            let body = api::call("list", &self.resource(), fetch).await?;
            let page: ListPage<'_> = serde_json::from_str(&body).map_err(|error| self.decode_error(&error))?;
            for item in page.items.unwrap_or_default() {
                visit(item.get()).map_err(|error| self.decode_error(&error))?;
            }
            params.continue_token = page.metadata.r#continue.filter(|token| !token.is_empty());
            if params.continue_token.is_none() || self.is_first_page_only {
                return Ok(());
            }
        }
    }

    /// Whether an object from a file has this query's kind, group and namespace.
    fn matches(&self, object: &Value) -> bool {
        let api_version = object["apiVersion"].as_str().unwrap_or_default();
        let group = api_version.rsplit_once('/').map_or("", |(group, _)| group);
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
        object["kind"] == self.kind
            && group == self.group
            && self.namespace.as_ref().is_none_or(|wanted| wanted == namespace)
    }

    /// The resource as RBAC names it, such as `deployments.apps`.
    fn resource(&self) -> String {
        if self.group.is_empty() { self.plural.into() } else { format!("{}.{}", self.plural, self.group) }
    }

    fn decode_error(&self, error: &serde_json::Error) -> ApiError {
        // serde_json appends a position in JSON text that the user never saw.
        let message = error.to_string();
        let position = format!(" at line {} column {}", error.line(), error.column());
        ApiError::unreadable(&self.resource(), message.trim_end_matches(&position))
    }
}

/// The URL path of a collection, such as `/apis/apps/v1/namespaces/demo/deployments`.
pub(crate) fn collection_path(group: &str, version: &str, namespace: Option<&str>, plural: &str) -> String {
    let root = if group.is_empty() { "/api".into() } else { format!("/apis/{group}") };
    let scope = namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
    format!("{root}/{version}{scope}/{plural}")
}

#[derive(Deserialize)]
struct ListPage<'a> {
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
    metadata: ListPageMetadata,
}

#[derive(Deserialize)]
struct ListPageMetadata {
    r#continue: Option<String>,
}

/// Adds `document` to `objects` or, if it is a list, its items.
///
/// `parent` is the list that holds the document. The items of a typed list, such as a ServiceList, omit their own kind.
fn flatten_lists(mut document: Value, parent: Option<&Value>, objects: &mut Vec<Value>) {
    if let Value::Array(items) = document {
        for item in items {
            flatten_lists(item, parent, objects);
        }
        return;
    }
    let Some(fields) = document.as_object_mut() else { return };
    if let Some(parent) = parent
        && !fields.contains_key("kind")
    {
        fields.insert("apiVersion".into(), parent["apiVersion"].clone());
        fields.insert("kind".into(), parent["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).into());
    }
    match fields.remove("items") {
        Some(items) => flatten_lists(items, Some(&document), objects),
        None => objects.push(document),
    }
}

/// Drops the keys whose value is null, as an API server would. In YAML, a key with nothing after it is null.
fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .iter()
            .filter(|(_, inner)| !inner.is_null())
            .map(|(key, inner)| (key.clone(), without_nulls(inner)))
            .collect(),
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        scalar => scalar.clone(),
    }
}

const DEFAULT_PAGE_SIZE: u32 = 500;
