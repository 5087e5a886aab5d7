//! The text that `/metrics` serves.
//!
//! There are two kinds of metric. The roles count events as they happen, in the global recorder. States, such as the
//! expiry of a certificate, are sampled here at each scrape.

mod help;
mod process;
mod webhooks;

use std::time::{Duration, SystemTime};

use hookway_base::supervisor;
use hookway_certs::{Certs, Validity};
use hookway_cluster::data_age;
use hookway_injector::{Definitions, TUMBLR_BUCKETS};
use hookway_proxy::DataPath;
use hookway_proxy::Gateway;
use metrics::{counter, gauge, with_local_recorder};
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};

use super::components::Components;
use super::peers::Peers;
use super::suspensions::Suspensions;

/// The process's metrics.
pub(crate) struct Metrics {
    /// The recorder in which the roles count events.
    global: PrometheusHandle,
    start_time: SystemTime,
    data_path: DataPath,
}

impl Metrics {
    /// Installs the global recorder. Call it before the roles start, because they look their metrics up only once.
    pub(crate) fn install(data_path: DataPath) -> Result<Self, BuildError> {
        let mut builder = PrometheusBuilder::new().set_buckets(&DURATION_BUCKETS)?;
        for (name, buckets) in TUMBLR_BUCKETS {
            builder = builder.set_buckets_for_metric(Matcher::Full(name.into()), buckets)?;
        }
        let global = builder.install_recorder()?;
        // A histogram keeps every sample until the next upkeep, so without this it would grow while nobody scrapes.
        let handle = global.clone();
        supervisor::spawn_forever("the upkeep of metrics", async move {
            loop {
                tokio::time::sleep(UPKEEP_INTERVAL).await;
                handle.run_upkeep();
            }
        });
        help::describe();
        gauge!("hookway_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
        Ok(Self { global, start_time: SystemTime::now(), data_path })
    }

    /// All metrics, in Prometheus's text format.
    pub(super) fn render(&self, components: &Components, is_ready: bool) -> String {
        // A recorder never forgets a series. With a new one for each scrape, the series of a deleted webhook disappear.
        let figures = components.gateway.as_ref().map(|gateway| gateway.webhook_figures()).unwrap_or_default();
        let sampled = PrometheusBuilder::new().build_recorder();
        with_local_recorder(&sampled, || {
            help::describe();
            gauge!("hookway_ready").set(u8::from(is_ready));
            gauge!("process_start_time_seconds").set(unix_seconds(self.start_time));
            counter!("hookway_log_dropped_lines_total").absolute(crate::logging::dropped_lines());
            process::sample(&self.data_path);
            sample_components(components);
            webhooks::sample(&figures);
        });
        self.global.render()
            + &sampled.handle().render()
            + &webhooks::render_reply_times(&figures)
            + &process::render_cpu_time().unwrap_or_default()
    }
}

fn sample_components(components: &Components) {
    gauge!("hookway_cluster_data_age_seconds").set(data_age(components.cluster.as_ref()));
    if let Some(gateways) = components.peers.as_ref().and_then(Peers::gateways) {
        gauge!("hookway_gateways").set(gateways.iter().filter(|gateway| gateway.live).count() as f64);
    }
    if let Some(suspensions) = components.suspensions.as_ref().and_then(Suspensions::current) {
        gauge!("hookway_suspended_webhooks").set(suspensions.iter().filter(|found| !found.undone).count() as f64);
    }
    if let Some(gateway) = &components.gateway {
        sample_gateway(gateway);
    }
    if let Some(definitions) = &components.definitions {
        sample_injector(definitions, components.peers.as_ref());
    }
    if let Some(state) = components.certs.as_ref().and_then(Certs::state) {
        sample_own_certificate("ca", state.root.validity);
        sample_own_certificate("leaf", state.leaf_validity);
    }
    if let Some(state) = components.egress_certs.as_ref().and_then(Certs::state) {
        sample_own_certificate("egress-ca", state.root.validity);
        sample_own_certificate("egress-leaf", state.leaf_validity);
    }
    if let Some(validity) = components.agent.as_ref().and_then(|agent| agent.validity()) {
        sample_own_certificate("agent", validity);
    }
}

fn sample_gateway(gateway: &Gateway) {
    gauge!("hookway_tunnel_nodes_without_agent").set(gateway.nodes_without_agent() as f64);
    for shield in gateway.shields() {
        gauge!("hookway_shielded", "webhook" => shield.service).set(u8::from(shield.shielded));
    }
    for check in gateway.webhook_checks() {
        gauge!("hookway_webhook_up", "webhook" => check.webhook).set(u8::from(check.is_up));
    }
    for (webhook, validity) in gateway.webhook_certificates() {
        sample_validity("hookway_webhook_certificate", &[("webhook", webhook)], validity);
    }
}

fn sample_injector(definitions: &Definitions, peers: Option<&Peers>) {
    let status = definitions.status();
    gauge!("hookway_injector_definitions").set(status.definitions.len() as f64);
    gauge!("hookway_injector_definition_problems").set(status.problems.len() as f64);
    if let Some(injectors) = peers.and_then(|peers| peers.injectors(status.fingerprint.as_deref())) {
        let differing = injectors.iter().filter(|injector| injector.differs == Some(true)).count();
        gauge!("hookway_injector_differing_hosts").set(differing as f64);
    }
}

fn sample_own_certificate(name: &str, validity: Validity) {
    sample_validity("hookway_certificate", &[("certificate", name.into())], validity);
}

/// Records when a certificate became valid and when it expires. With both, an alert can tell a certificate that is
/// overdue for renewal from one that is short-lived by design.
fn sample_validity(prefix: &str, labels: &[(&'static str, String); 1], validity: Validity) {
    gauge!(format!("{prefix}_start_timestamp_seconds"), labels).set(unix_seconds(validity.not_before));
    gauge!(format!("{prefix}_expiry_timestamp_seconds"), labels).set(unix_seconds(validity.not_after));
}

fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs() as f64
}

/// The histograms' buckets, in seconds. They span from a dial on the local network to the timeout of a review.
const DURATION_BUCKETS: [f64; 13] = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 4.0, 10.0];
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);
