//! `hookway status --cluster`: every gateway and agent, as the cluster's Leases describe them.

mod summary;
mod text;

use std::time::Duration;

use anyhow::Result;
use hookway_cluster::api::{self, ApiError};
use hookway_cluster::well_known::LEASES_RESOURCE;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::jiff::Timestamp;
use k8s_openapi::jiff::fmt::rfc2822::DateTimeParser;
use kube::api::{ListParams, ObjectMeta, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use tokio::time::timeout;

pub(in crate::commands) use self::summary::ClusterSummary;
use self::summary::{Observed, Writes};
pub(super) use self::text::render;
use crate::commands::suspend::list_suspensions;

/// Reads the state of the Hookway whose objects are in `namespace`. It stores nothing.
pub(in crate::commands) async fn read(client: &Client, namespace: &str) -> Result<ClusterSummary> {
    let leases = Api::<Lease>::namespaced(client.clone(), namespace);
    let list_leases = async {
        let list = api::call("list", LEASES_RESOURCE, leases.list(&ListParams::default())).await;
        (list, api_server_time(client).await)
    };
    let ((list, now), nodes, suspensions, writes) =
        tokio::join!(list_leases, node_names(client), list_suspensions(client), try_a_write(&leases));
    let nodes = nodes.map_err(|error| error.to_string());
    let suspensions = suspensions.map_err(|error| error.to_string());
    let now = now.unwrap_or_else(Timestamp::now);
    Ok(ClusterSummary::of(&Observed { leases: list?.items, nodes, suspensions, writes, now }))
}

async fn node_names(client: &Client) -> Result<Vec<String>, ApiError> {
    let nodes = Api::<Node>::all(client.clone());
    let mut params = ListParams::default().limit(NODES_PER_PAGE);
    let mut names = Vec::new();
    loop {
        let page = api::call("list", "nodes", nodes.list_metadata(&params)).await?;
        names.extend(page.iter().map(ResourceExt::name_any));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(names);
        }
    }
}

/// Writes a Lease in a dry run, to tell a gateway that has stopped from one whose writes are refused.
async fn try_a_write(leases: &Api<Lease>) -> Writes {
    const NAME: &str = "hookway-status-dry-run";
    let lease = Lease { metadata: ObjectMeta { name: Some(NAME.into()), ..ObjectMeta::default() }, spec: None };
    let params = PatchParams::apply(NAME).dry_run();
    match api::call_expecting_refusal("patch", LEASES_RESOURCE, leases.patch(NAME, &params, &Patch::Apply(lease))).await
    {
        Ok(_) => Writes::Accepted,
        Err(error) if error.is_forbidden() || error.is_not_found() => Writes::Untested,
        Err(error) => Writes::Refused(error.to_string()),
    }
}

/// The API server's clock, by which Leases are judged because a laptop's is more often wrong.
async fn api_server_time(client: &Client) -> Option<Timestamp> {
    let request = hyper::Request::get("/version").body(Vec::new().into()).ok()?;
    let response = timeout(CLOCK_TIMEOUT, client.send(request)).await.ok()?.ok()?;
    DateTimeParser::new().parse_timestamp(response.headers().get(hyper::header::DATE)?.as_bytes()).ok()
}

const NODES_PER_PAGE: u32 = 500;
const CLOCK_TIMEOUT: Duration = Duration::from_secs(3);
