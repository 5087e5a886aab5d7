//! Listing objects page by page, with retries.

use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use hookway_base::limits::Backoff;
use hookway_base::text::root_cause;
use http_body_util::BodyExt;
use kube::Client;
use kube::api::ListParams;
use serde::Deserialize;

use super::object::{RawObject, ResourceVersion};
use super::request::{self, MAX_BACKOFF, RequestFailure};
use super::spec::WatchSpec;
use crate::client::error::{ApiError, ApiErrorKind};

/// One page of a list.
pub(super) struct Page {
    /// The resource version of the list, which is the same in all of its pages.
    pub(super) version: ResourceVersion,
    pub(super) objects: Vec<RawObject>,
    pub(super) is_first: bool,
    pub(super) is_last: bool,
}

/// Lists the objects of `spec`. The stream yields each page, and each failure along the way.
///
/// A page that fails is requested again. Only if that cannot succeed does the list start over with a new first page.
/// The stream never ends by itself, so the caller drops it after the last page.
pub(super) fn pages(spec: WatchSpec, client: Client) -> BoxStream<'static, Result<Page, ApiError>> {
    let pager = Pager {
        spec,
        client,
        continue_token: None,
        backoff: Backoff::up_to(MAX_BACKOFF),
        last_failure: None,
        retries: 0,
    };
    stream::unfold(pager, async |mut pager| Some((pager.next_page().await, pager))).boxed()
}

struct Pager {
    spec: WatchSpec,
    client: Client,
    continue_token: Option<String>,
    backoff: Backoff,
    /// The failure of the previous request, if it failed. The next request first waits as that failure demands.
    last_failure: Option<RequestFailure>,
    /// How many times the current page has failed, not counting responses with status 429.
    retries: u32,
}

#[derive(Deserialize)]
struct ListResponse {
    metadata: ListMeta,
    items: Option<Vec<RawObject>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ListMeta {
    resource_version: String,
    r#continue: Option<String>,
}

impl Pager {
    async fn next_page(&mut self) -> Result<Page, ApiError> {
        if let Some(failure) = self.last_failure.take() {
            failure.wait(&mut self.backoff).await;
        }
        let resource = self.spec.rbac_name();
        let fetched = tokio::time::timeout(PAGE_TIMEOUT, self.fetch(&resource)).await;
        match fetched.unwrap_or_else(|_| Err(ApiError::unanswered("list", &resource, "timed out").into())) {
            Ok(page) => {
                // A first page does not reset the backoff. Otherwise a list that always fails on its second page would
                // start over at full speed.
                if !page.is_first {
                    self.backoff.reset();
                }
                self.retries = 0;
                Ok(page)
            }
            Err(failure) => {
                let error = failure.error.clone();
                // A 429 is not counted, because starting over would add to the load of a server that is shedding it.
                if error.kind() != ApiErrorKind::TooManyRequests {
                    self.retries = self.retries.saturating_add(1);
                }
                if !error.is_transient() || self.retries > MAX_RETRIES {
                    self.continue_token = None;
                }
                self.last_failure = Some(failure);
                Err(error)
            }
        }
    }

    async fn fetch(&mut self, resource: &str) -> Result<Page, RequestFailure> {
        let params = ListParams {
            label_selector: self.spec.label_selector.clone(),
            field_selector: self.spec.field_selector.clone(),
            limit: Some(self.spec.page_size),
            continue_token: self.continue_token.clone(),
            ..ListParams::default()
        };
        let response = request::send(&self.client, "list", resource, self.spec.requests().list(&params)).await?;
        let mut body = response.into_body();
        let mut json = Vec::new();
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|error| ApiError::unanswered("list", resource, &root_cause(&error)))?;
            json.extend_from_slice(&frame.into_data().unwrap_or_default());
            if json.len() > MAX_PAGE_BYTES {
                return Err(ApiError::unreadable(resource, "a page is larger than 1 GiB").into());
            }
        }
        let list: ListResponse =
            serde_json::from_slice(&json).map_err(|error| ApiError::unreadable(resource, &error.to_string()))?;
        let Ok(version) = list.metadata.resource_version.parse() else {
            return Err(ApiError::unreadable(resource, "a list has no numeric resource version").into());
        };
        self.continue_token = list.metadata.r#continue.filter(|token| !token.is_empty());
        Ok(Page {
            version,
            objects: list.items.unwrap_or_default(),
            is_first: params.continue_token.is_none(),
            is_last: self.continue_token.is_none(),
        })
    }
}

const PAGE_TIMEOUT: Duration = Duration::from_secs(60);
/// How many times one page is retried before the list starts over. client-go has the same limit on retries.
const MAX_RETRIES: u32 = 10;
/// The largest response that is read. It is more than a full page of the largest objects that etcd stores.
const MAX_PAGE_BYTES: usize = 1 << 30;
