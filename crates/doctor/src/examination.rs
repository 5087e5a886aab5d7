//! The order of the work: read, plan, dial, judge.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, stream};
use hookway_base::host;
use hookway_cluster::ClusterDomain;
use hookway_injector::Policy;
use nix::unistd::geteuid;
use tokio::time::timeout;

use crate::api_server::ApiServer;
use crate::api_server::egress::EgressTransport;
use crate::certificate::{self, Chain};
use crate::checks::{flags, injection, installation};
use crate::diagnose::{CallResult, Observations, diagnose};
use crate::dial_plan::{DialPlan, DialSettings, plan};
use crate::finding::{Finding, Severity};
use crate::host::resolver::Resolver;
use crate::host::routes::Routes;
use crate::instance::Instance;
use crate::inventory::Inventory;
use crate::probe::Dialer;
use crate::probe::{remote, review};
use crate::report::Report;
use crate::source::ObjectSource;

pub struct Options {
    pub source: ObjectSource,
    /// `None` is the one on this host, if it serves this cluster.
    pub api_server: Option<ApiServer>,
    /// Also send each webhook a dry-run review.
    pub probe: bool,
    /// Where Hookway's own objects are.
    pub namespace: String,
    /// Where a Hookway on this host would have its admin server.
    pub admin: Option<SocketAddr>,
    pub domain: ClusterDomain,
    pub policy: Policy,
}

/// How many checks have ended, of how many.
#[derive(Default)]
pub struct ProbeProgress {
    pub done: AtomicUsize,
    pub total: AtomicUsize,
}

pub async fn examine(mut options: Options, progress: &ProbeProgress) -> Report {
    let inventory = match Inventory::read(&options.source, &options.namespace).await {
        Ok(inventory) => inventory,
        Err(error) => {
            let others =
                Vec::from_iter(installation::doctor_is_forbidden(std::slice::from_ref(&error), Severity::Error));
            return Report { failure: Some(error.to_string()), others, ..Report::default() };
        }
    };
    let ProbeOrigin { server, is_local, routing, user, mut notes } =
        ProbeOrigin::find(options.api_server.take(), &options.source, &inventory);
    let plans = Vec::from_iter(inventory.webhooks.iter().map(|webhook| plan(webhook, &inventory.snapshot, &routing)));
    let is_dialled =
        |plan: &DialPlan| is_local && plan.dials.iter().all(|dial| !matches!(dial.egress, EgressTransport::Unknown(_)));
    let dials = BTreeSet::from_iter(
        plans.iter().filter(|plan| is_dialled(plan)).flat_map(|plan| plan.dials.iter().chain(&plan.behind)),
    );
    progress.total.store(dials.len() + plans.len(), Ordering::Relaxed);

    let network = Dialer { user, proxy: routing.proxy.as_ref() };
    let seen = stream::iter(dials).map(async |dial| (dial.clone(), progress.count(network.examine(dial)).await));
    let answer = async |(webhook, plan): (_, &DialPlan)| match (plan.dials.first()?, options.source.connection()) {
        (dial, _) if is_dialled(plan) && options.probe => review::probe(webhook, dial, &network, &inventory).await,
        _ if is_dialled(plan) => None,
        (_, Some(connection)) => Some(remote::test(&connection.client, webhook, &inventory).await),
        (_, None) => Some(CallResult::Unknown("there is no API server to test it through".into())),
    };
    let answers = stream::iter(inventory.webhooks.iter().zip(&plans)).map(|both| progress.count(answer(both)));
    let (seen, answers, missed) = tokio::join!(
        seen.buffer_unordered(PARALLEL_DIALS).collect::<BTreeMap<_, _>>(),
        answers.buffered(PARALLEL_DIALS).collect::<Vec<_>>(),
        missed_injections(&options, &inventory, &mut notes),
    );

    let observations = Observations {
        // Asked last, so that it can say why it refused the doctor's dials.
        instance: if let Some(admin) = options.admin.filter(|_| is_local) { Instance::ask(admin).await } else { None },
        routes: Routes::read(),
        resolver: server.as_ref().map_or_else(|| Resolver::read(&ApiServer::default()), Resolver::read),
        system_roots: system_roots(server.as_ref().unwrap_or(&ApiServer::default())),
        now: SystemTime::now(),
        inventory: &inventory,
        server: server.as_ref(),
        routing: &routing,
        domain: &options.domain,
        seen,
    };
    let diagnoses = inventory
        .webhooks
        .iter()
        .zip(&plans)
        .zip(answers)
        .map(|((webhook, plan), answer)| diagnose(webhook, plan, answer, &observations));
    let mut others = installation::findings(&observations);
    others.extend(flags::proxy_env(&observations).into_iter().chain(missed));
    others.extend(installation::doctor_is_forbidden(&inventory.unread, Severity::Info));
    notes.extend(
        inventory
            .unread
            .iter()
            .filter(|error| !error.is_forbidden())
            .map(|error| format!("Some checks were left out: {error}.")),
    );
    Report { notes, diagnoses: diagnoses.collect(), others, failure: None }
}

impl ProbeProgress {
    async fn count<T>(&self, work: impl Future<Output = T>) -> T {
        let result = work.await;
        self.done.fetch_add(1, Ordering::Relaxed);
        result
    }
}

/// Where the doctor stands, relative to the API server.
struct ProbeOrigin {
    server: Option<ApiServer>,
    /// Whether a dial from here goes where the API server's does.
    is_local: bool,
    routing: DialSettings,
    user: Option<(u32, u32)>,
    notes: Vec<String>,
}

impl ProbeOrigin {
    fn find(given: Option<ApiServer>, source: &ObjectSource, inventory: &Inventory) -> Self {
        let (here, own) = (host::name(), host::addresses().unwrap_or_default());
        let is_own = |ip: IpAddr| ip.is_loopback() || own.contains(&ip);
        let url = source.connection().and_then(|connection| connection.config.cluster_url.host());
        let is_asked_here =
            url.is_none_or(|host| host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(is_own));
        let is_listed =
            inventory.api_server_addresses().any(is_own) || inventory.api_server_hosts().contains_key(&here);
        // A port on loopback can lead anywhere, so it counts only beside an API server.
        let found = ApiServer::find(Path::new("/")).filter(|_| is_listed || is_asked_here);
        let is_local = found.is_some() || source.connection().is_none() || (given.is_some() && is_listed);
        let server = given.or(found);

        let mut routing = server.as_ref().map(DialSettings::of).unwrap_or_default();
        let mut notes = vec![match &server {
            Some(server) if is_local => {
                format!("Dialling from {here} as its API server does ({}, user {}).", server.origin, server.uid)
            }
            None if is_local => format!("Dialling from {here}, where no API server was found."),
            _ if is_listed => format!(
                "The API server on {here} cannot be read (see --apiserver-manifest), so testing through it, with dry runs."
            ),
            _ => format!("{here} is not a control-plane host, so testing through the API server, with dry runs."),
        }];
        let other_user = server.as_ref().filter(|server| is_local && server.uid != geteuid().as_raw());
        let hidden =
            other_user.and_then(|server| server.hidden.as_ref()).map(|hidden| format!(", and cannot read {hidden}"));
        if other_user.is_some() && !geteuid().is_root() {
            notes.push(format!(
                "Without sudo, the doctor cannot dial as that user{}. So testing through the API server.",
                hidden.unwrap_or_default()
            ));
            let unknown = EgressTransport::Unknown(String::new());
            (routing.egress.cluster, routing.egress.control_plane) = (unknown.clone(), unknown);
        } else if let (true, EgressTransport::Unknown(why)) = (is_local, &routing.egress.cluster) {
            notes.push(format!("Services are tested through the API server, since {why}."));
        }
        let user = other_user.map(|server| (server.uid, server.gid));
        Self { server, is_local, routing, user, notes }
    }
}

async fn missed_injections(options: &Options, inventory: &Inventory, notes: &mut Vec<String>) -> Vec<Finding> {
    let mut findings = Vec::new();
    match timeout(AUDIT_LIMIT, injection::audit(&options.source, &inventory.namespaces, &options.policy, &mut findings))
        .await
    {
        Ok(Ok(())) if findings.len() < injection::MAX_PODS => {}
        Ok(Ok(())) => notes.push(format!("Only the first {} pods that lack a sidecar are listed.", findings.len())),
        Ok(Err(error)) => notes.push(format!("Pods were not checked for missing sidecars: {error}.")),
        Err(_) => notes.push("There was no time to check every pod for missing sidecars.".into()),
    }
    findings
}

/// The first of the files that Go looks for.
fn system_roots(server: &ApiServer) -> Chain {
    let files = server.variable("SSL_CERT_FILE").into_iter().chain(SYSTEM_BUNDLES);
    files
        .filter_map(|path| std::fs::read(server.file(path)).ok())
        .next()
        .map(|pem| certificate::roots(&pem))
        .unwrap_or_default()
}

const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const PARALLEL_DIALS: usize = 400;
const AUDIT_LIMIT: Duration = Duration::from_secs(6);
