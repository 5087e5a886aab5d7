//! What `/metrics` gives. The roles count events as they happen, and states are sampled here at each scrape.

mod help;
mod process;

use std::time::{Duration, SystemTime};

use hookway_base::supervisor;
use hookway_certs::{Certs, Validity};
use hookway_cluster::data_age;
use hookway_injector::TUMBLR_BUCKETS;
use metrics::{counter, gauge, with_local_recorder};
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};
use tokio::runtime::Handle;

use crate::startup::context::Running;

pub(crate) struct Metrics {
    counted: PrometheusHandle,
    started: SystemTime,
    data_path: Handle,
}

impl Metrics {
    /// Must come before the roles start, since they look their metrics up once.
    pub(crate) fn install(data_path: Handle) -> Result<Self, BuildError> {
        let with_buckets = |builder: PrometheusBuilder, (name, buckets): (&str, _)| {
            builder.set_buckets_for_metric(Matcher::Full(name.into()), buckets)
        };
        let builder = PrometheusBuilder::new().set_buckets(&SECONDS)?;
        let counted = TUMBLR_BUCKETS.into_iter().try_fold(builder, with_buckets)?.install_recorder()?;
        // Histograms keep each sample until this runs, whether or not anyone scrapes.
        let upkeep = counted.clone();
        supervisor::spawn_forever("the upkeep of metrics", async move {
            loop {
                tokio::time::sleep(Duration::from_secs(5)).await;
                upkeep.run_upkeep();
            }
        });
        help::describe();
        gauge!("hookway_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
        Ok(Self { counted, started: SystemTime::now(), data_path })
    }

    pub(crate) fn render(&self, running: &Running, is_ready: bool) -> String {
        // A recorder never forgets a series. With a new one each time, those of a deleted webhook end with it.
        let sampled = PrometheusBuilder::new().build_recorder();
        with_local_recorder(&sampled, || {
            help::describe();
            gauge!("hookway_ready").set(u8::from(is_ready));
            gauge!("process_start_time_seconds").set(unix_seconds(self.started));
            counter!("hookway_log_dropped_lines_total").absolute(crate::logging::dropped_lines());
            process::sample(&self.data_path);
            sample_roles(running);
            sample_certificates(running);
        });
        self.counted.render() + &sampled.handle().render() + &process::cpu_time().unwrap_or_default()
    }
}

fn sample_roles(Running { cluster, gateway, definitions, peers, .. }: &Running) {
    let count = |name: &'static str, count: Option<usize>| count.map(|count| gauge!(name).set(count as f64));
    gauge!("hookway_cluster_data_age_seconds").set(data_age(cluster.as_ref()));
    count("hookway_gateways", peers.as_ref().and_then(|peers| peers.live_gateways()));
    if let Some(gateway) = gateway {
        count("hookway_tunnel_nodes_without_agent", Some(gateway.nodes_without_agent()));
        for check in gateway.webhook_checks() {
            let labels = [("webhook", check.webhook)];
            gauge!("hookway_webhook_up", &labels).set(u8::from(check.is_up));
            if let Some(validity) = check.certificate {
                sample_validity("hookway_webhook_certificate", &labels, validity);
            }
        }
    }
    if let Some(definitions) = definitions {
        let (catalog, ours) = (definitions.catalog(), definitions.fingerprint());
        count("hookway_injector_definitions", Some(catalog.names().len()));
        count("hookway_injector_definition_problems", Some(catalog.problems().len()));
        count(
            "hookway_injector_differing_hosts",
            peers.as_ref().and_then(|peers| peers.differing_injectors(ours.as_deref())),
        );
    }
}

fn sample_certificates(Running { certs, egress_certs, agent, .. }: &Running) {
    let [cluster, egress] = [certs, egress_certs].map(|certs| certs.as_ref().and_then(Certs::state));
    let all = [
        ("ca", cluster.as_ref().map(|state| state.root.validity)),
        ("leaf", cluster.as_ref().map(|state| state.leaf_validity)),
        ("egress-ca", egress.as_ref().map(|state| state.root.validity)),
        ("egress-leaf", egress.as_ref().map(|state| state.leaf_validity)),
        ("agent", agent.as_ref().and_then(|agent| agent.validity())),
    ];
    for (name, validity) in all.into_iter().filter_map(|(name, validity)| Some((name, validity?))) {
        sample_validity("hookway_certificate", &[("certificate", name.into())], validity);
    }
}

/// With both bounds, an alert can tell a certificate that is overdue from one that is short-lived by design.
fn sample_validity(prefix: &str, labels: &[(&'static str, String); 1], validity: Validity) {
    gauge!(format!("{prefix}_start_timestamp_seconds"), labels).set(unix_seconds(validity.not_before));
    gauge!(format!("{prefix}_expiry_timestamp_seconds"), labels).set(unix_seconds(validity.not_after));
}

fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs() as f64
}

/// From a dial on the local network to the limit on a review.
const SECONDS: [f64; 13] = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 4.0, 10.0];
