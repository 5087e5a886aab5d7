//! The cluster's suspended webhooks, for `/status` and the metrics.

use hookway_cluster::callers::CallerObject;
use hookway_cluster::suspension::Suspension;
use hookway_cluster::{Kind, Reflector, WatchSpec};

use crate::settings::Settings;

/// Watches of the webhook configurations. The snapshot would not do, because it keeps only the Services that they call.
pub(crate) struct Suspensions {
    configurations: [(Kind, Reflector<CallerObject>); 2],
}

impl Suspensions {
    /// Starts to watch both kinds of webhook configuration.
    pub(crate) fn watch(client: &kube::Client, settings: &Settings) -> Self {
        let watch = |kind| (kind, Reflector::start(client, WatchSpec::of_kind(kind, settings.relist_interval)));
        Self { configurations: [Kind::MutatingWebhookConfiguration, Kind::ValidatingWebhookConfiguration].map(watch) }
    }

    /// Every suspension, including those that were undone. It is `None` until the configurations have been listed.
    pub(super) fn current(&self) -> Option<Vec<Suspension>> {
        let mut suspensions = Vec::new();
        for (kind, reflector) in &self.configurations {
            suspensions.extend(reflector.latest()?.values().flat_map(|object| object.suspensions(*kind)));
        }
        Some(suspensions)
    }
}
