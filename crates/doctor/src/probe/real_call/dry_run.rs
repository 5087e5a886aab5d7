//! Choosing, for each admission webhook, a dry-run write for which the API server calls it.
//!
//! That is the creation of a made-up object, the creation of a copy of a custom object, or an empty patch of an object
//! that exists. It is never a deletion, because a webhook that overlooks `dryRun` would clean up after a real object.

use futures_util::future::join_all;
use hookway_cluster::admission::Admission;
use hyper::Method;
use kube::Client;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::inventory::Inventory;
use crate::probe::api_client::ApiRequest;
use crate::probe::sample::{Operation, SampleWrite};
use crate::source::collection_path;
use crate::webhook::Webhook;

/// A write that changes nothing.
#[derive(Clone)]
pub(super) struct DryRun {
    pub(super) request: ApiRequest,
    /// The write in words, such as `a dry-run creation of a Pod`.
    pub(super) description: String,
    /// The positions in the inventory of all the webhooks whose rules and selectors match it.
    pub(super) matched: Vec<usize>,
}

/// Returns the dry run for each webhook in the inventory's order, or why there is none.
pub(super) async fn choose_all(
    client: &Client,
    inventory: &Inventory,
    deadline: Instant,
) -> Vec<Result<DryRun, String>> {
    let chooser = Chooser { client, inventory, deadline };
    let choices = inventory.webhooks.iter().map(async |webhook| match webhook.admission() {
        Some(admission) if admission.allows_dry_run() => chooser.choose(webhook, admission).await,
        Some(_) => Err("it has side effects, so the API server does not call it for a dry run".into()),
        None => Err("it is not an admission webhook".into()),
    });
    join_all(choices).await
}

impl DryRun {
    /// The creation of `sample`, with the content `object`.
    pub(super) fn creating(sample: &SampleWrite, object: &Value) -> Self {
        let request = ApiRequest::new(Method::POST, format!("{}?dryRun=All", sample.collection()), object.to_string());
        Self { request, description: format!("a dry-run creation of a {}", sample.kind), matched: Vec::new() }
    }

    fn patching(sample: &SampleWrite) -> Self {
        let subresource = sample.operation.subresource().map(|name| format!("/{name}")).unwrap_or_default();
        let path = format!("{}/{}{subresource}?dryRun=All", sample.collection(), sample.name);
        let description = format!("a dry-run update of the {} {}", sample.kind, sample.name);
        Self { request: ApiRequest::new(Method::PATCH, path, "{}".into()), description, matched: Vec::new() }
    }
}

struct Chooser<'a> {
    client: &'a Client,
    inventory: &'a Inventory,
    deadline: Instant,
}

impl Chooser<'_> {
    async fn choose(&self, webhook: &Webhook, admission: &Admission) -> Result<DryRun, String> {
        let samples = SampleWrite::matching(admission, self.inventory).into_iter();
        let (creations, updates): (Vec<_>, Vec<_>) = samples
            .filter(|sample| sample.operation != Operation::Delete)
            .partition(|sample| sample.operation == Operation::Create);
        let (custom, built_in): (Vec<_>, Vec<_>) = creations.into_iter().partition(|sample| sample.is_custom);
        let made_up =
            |sample: &SampleWrite| self.with_matches(DryRun::creating(sample, &sample.padded_json(admission)), sample);
        let obstacles = |sample: &SampleWrite| sample.obstacles(webhook, self.inventory);
        if let Some(sample) = built_in.iter().min_by_key(|sample| obstacles(sample)) {
            return Ok(made_up(sample));
        }

        // A made-up custom object is seldom valid, and validating webhooks are called only for valid ones.
        let lookups = custom.iter().chain(&updates).take(MAX_LOOKUPS).map(|sample| self.on_existing(sample, admission));
        let on_existing = join_all(lookups).await.into_iter().flatten().min_by_key(|(write, _)| obstacles(write));
        on_existing
            .map(|(write, dry_run)| self.with_matches(dry_run, &write))
            .or_else(|| custom.first().map(made_up))
            .ok_or_else(|| {
                if updates.is_empty() {
                    "it takes no write that the doctor can make in a dry run".into()
                } else {
                    "it takes only updates, and the doctor found no object that it matches".into()
                }
            })
    }

    /// Makes the write of `sample` about an object that exists and that the webhook matches, if there is one.
    async fn on_existing(&self, sample: &SampleWrite, admission: &Admission) -> Option<(SampleWrite, DryRun)> {
        let is_creation = sample.operation == Operation::Create;
        // A selector that takes `default` mostly takes other namespaces too.
        let namespace = sample.namespace.as_deref().filter(|name| *name != "default");
        let collection = collection_path(&sample.group, &sample.version, namespace, &sample.plural);
        let selector: Vec<_> = sample.labels.keys().map(String::as_str).collect();
        let mut list = ApiRequest::get(format!("{collection}?limit={PAGE_SIZE}&labelSelector={}", selector.join(",")));
        if !is_creation {
            list.accept = METADATA_ONLY;
        }
        let objects = list.send_by(self.client, self.deadline).await.ok()?.items();
        objects.into_iter().find_map(|mut object| {
            let write = sample.about(&object["metadata"], self.inventory)?;
            if !write.is_matched_by(admission) {
                return None;
            }
            let dry_run = if is_creation {
                // The copy keeps the name. Admission comes before the API server finds that the name is taken.
                let annotations = object["metadata"]["annotations"].take();
                object["metadata"] = json!({"name": write.name, "labels": write.labels, "annotations": annotations});
                DryRun::creating(&write, &object)
            } else {
                DryRun::patching(&write)
            };
            Some((write, dry_run))
        })
    }

    fn with_matches(&self, dry_run: DryRun, sample: &SampleWrite) -> DryRun {
        let webhooks = self.inventory.webhooks.iter().enumerate();
        let is_called = |other: &Admission| sample.is_matched_by(other) && !other.is_suspended();
        let matched = webhooks.filter(|(_, other)| other.admission().is_some_and(is_called));
        DryRun { matched: matched.map(|(index, _)| index).collect(), ..dry_run }
    }
}

/// How many kinds of object are listed for one webhook.
const MAX_LOOKUPS: usize = 4;
const PAGE_SIZE: u32 = 20;
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
