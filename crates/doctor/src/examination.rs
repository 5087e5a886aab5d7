//! One run of the doctor: read, plan, probe, diagnose and report.

use std::net::SocketAddr;
use std::time::SystemTime;

use hookway_base::host;
use hookway_base::net::http;
use hookway_cluster::ClusterDomain;
use hookway_cluster::status::Status;
use hookway_injector::Policy;
use tokio::time::Instant;

use crate::advice;
use crate::agent_examination::report_on_agent;
use crate::api_server::{ApiServer, static_webhooks};
use crate::certificate::{self, Certificates};
use crate::checks::{self, agent, api_servers, permissions};
use crate::diagnose::diagnose;
use crate::dial_plan::DialPlan;
use crate::finding::Severity;
use crate::host::local_hookway::LocalHookway;
use crate::host::resolver::ResolverConfig;
use crate::host::routes::RoutingTable;
use crate::inventory::pods::find_uninjected_pods;
use crate::inventory::read_inventory;
use crate::kubelets::test_kubelets;
use crate::names;
use crate::observations::Observations;
use crate::probe::{ProbeOrigin, ProbeProgress, Prober};
use crate::report::Report;
use crate::source::ObjectSource;
use crate::text::sanitize;

/// What to examine, and how.
pub struct Options {
    pub source: ObjectSource,
    /// The API server's settings. With `None`, those of the API server on this host are used if it serves the cluster.
    pub api_server: Option<ApiServer>,
    /// Whether to send each webhook a dry-run review even if the objects come from files.
    pub probe: bool,
    /// The namespace of Hookway's own objects.
    pub namespace: String,
    /// The address at which a Hookway on this host would have its admin server.
    pub admin: Option<SocketAddr>,
    pub domain: ClusterDomain,
    /// The injector's policy, by which the doctor tells which pods should have a sidecar.
    pub policy: Policy,
}

/// Examines every webhook and aggregated API of a cluster, and Hookway's own installation.
pub async fn examine(options: Options, progress: &ProbeProgress) -> Report {
    examine_named(options, &[], progress).await
}

/// Like [`examine`], but reports only on the webhooks that `names` select, unless there are no names.
///
/// A name is that of a webhook, of its object or of its Service, or a part of one. If a name selects nothing, the
/// report has a `failure`. The other webhooks are still tested, because a broken one can refuse a selected one's fix.
pub async fn examine_named(options: Options, names: &[String], progress: &ProbeProgress) -> Report {
    let started = Instant::now();
    let source = &options.source;
    let mut inventory = match read_inventory(source, &options.namespace).await {
        Ok(inventory) => inventory,
        Err(error) => {
            let forbidden = permissions::check_doctor(std::slice::from_ref(&error), Severity::Error);
            let mut report = report_on_agent(&LocalHookway::read(options.admin, None).await);
            report.cluster_findings.extend(forbidden);
            report.failure = Some(error.to_string());
            return report;
        }
    };

    let mut origin = ProbeOrigin::detect(options.api_server, source, &inventory);
    origin.notes.extend(static_webhooks::add_to(&mut inventory, origin.api_server.as_ref()));
    let selected = match names::select(&inventory.webhooks, names) {
        Ok(selected) => selected,
        Err(failure) => return Report { failure: Some(sanitize(&failure)), ..Report::default() },
    };
    let plan = |webhook| DialPlan::new(webhook, &inventory.snapshot, &origin.dial_settings);
    let plans: Vec<_> = inventory.webhooks.iter().map(plan).collect();

    let connection = source.connection();
    let sends_reviews = options.probe;
    let prober = Prober { origin: &origin, inventory: &inventory, connection, sends_reviews, progress, started };
    let own_gateway = inventory.gateways().into_iter().find(|gateway| gateway.host == host::name());
    let (results, pod_search, mut kubelets, local_hookway) = tokio::join!(
        prober.run(&plans),
        find_uninjected_pods(source, &inventory, &options.policy),
        test_kubelets(connection, &inventory),
        LocalHookway::read(options.admin, own_gateway.and_then(|gateway| gateway.address)),
    );
    if results.was_busy {
        kubelets.discount_silence();
    }
    // The status is read after the probes, so that it says why the gateway refused any of them.
    let hookway_status = match options.admin {
        Some(address) if origin.is_local => fetch_status(address).await,
        _ => None,
    };

    let default_server = ApiServer::default();
    let server = origin.api_server.as_ref().unwrap_or(&default_server);
    let observations = Observations {
        inventory: &inventory,
        uninjected_pods: pod_search.pods,
        domain: &options.domain,
        api_server: origin.api_server.as_ref(),
        dial_settings: &origin.dial_settings,
        probes: results.dials,
        hookway_status,
        local_hookway,
        calls_reach_pods: advice::calls_reach_pods(&inventory, &plans, &results.calls),
        routes: RoutingTable::read(),
        resolver: ResolverConfig::read(server),
        system_roots: read_system_roots(server),
        now: SystemTime::now(),
    };

    let mut diagnoses = Vec::new();
    for ((webhook, plan), call) in inventory.webhooks.iter().zip(&plans).zip(results.calls) {
        diagnoses.push(diagnose(webhook, plan, Some(call), &observations));
    }
    let mut notes = origin.notes.clone();
    notes.extend(pod_search.notes);
    notes.extend(kubelets.note);
    notes.extend(agent::note(&observations.local_hookway));
    // A forbidden read is reported as a finding instead.
    for error in inventory.failed_reads.iter().filter(|error| !error.is_forbidden()) {
        notes.push(format!("Some checks were left out: {error}."));
    }
    let mut cluster_findings = checks::check_cluster(&observations);
    cluster_findings.extend(api_servers::check(&results.unreached_api_servers, &kubelets.failures, &observations));
    let mut report = Report { notes, diagnoses, cluster_findings, ..Report::default() };
    advice::finish(&mut report, &observations, source, &options.namespace);
    report.server_version = inventory.server_version.as_ref().map(|version| version.name.clone());
    if !names.is_empty() {
        names::narrow(&mut report, &selected);
    }
    report
}

/// Reads `/status`. It returns `None` if nothing answers at `address`, or if what answers is not Hookway.
async fn fetch_status(address: SocketAddr) -> Option<Status> {
    let status: Status = serde_json::from_value(http::get_json(address, "/status").await.ok()?).ok()?;
    if status.roles.is_empty() { None } else { Some(status) }
}

/// Reads the trust bundle of the API server's system, from the first of the files that Go looks for.
fn read_system_roots(server: &ApiServer) -> Certificates {
    let mut paths = server.variable("SSL_CERT_FILE").into_iter().chain(SYSTEM_BUNDLES);
    let pem = paths.find_map(|path| std::fs::read(server.host_path(path)).ok());
    certificate::parse_bundle(&pem.unwrap_or_default())
}

const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
