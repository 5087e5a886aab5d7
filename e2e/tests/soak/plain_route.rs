//! The same events, at the same time, for two API servers of one cluster. One reaches the webhooks through Hookway,
//! and the other through kube-proxy's DNAT and a route. Hookway must lose no more calls than that plain route does.

use std::thread::sleep;
use std::time::{Duration, Instant};

use hookway_e2e::objects::{self, endpoint, endpoint_with};
use hookway_e2e::{ApiProxy, ApiServer, ApiServerOptions, Writers, eventually, full_test, holds, setting};
use serde_json::json;

use crate::isolation::LogPipe;
use crate::loaded::{BLUE, GREEN, Loaded, Order, WRITES, configuration, hung_webhook, plain_route, webhook, write};

/// An event in the cluster. It returns once the event is over, and its sleeps are how long the event lasts.
type Event = fn(&mut Comparison<'_>);

const EVENTS: [(&str, Event); 11] = [
    ("switch of a selector", switch_selector),
    ("rollout of a webhook", roll_out),
    ("hung webhook beside a healthy one", hang_a_webhook),
    ("registration of a webhook", register_a_webhook),
    ("stalled log reader", |comparison| {
        comparison.log.stall();
        sleep(SETTLE_TIME);
        // A call that the stall has blocked must run into its timeout.
        comparison.writers[0].wait_for(2);
        comparison.log.resume();
    }),
    ("rollout while lists get 429", |comparison| {
        comparison.api_proxy.refuse_pages(0.2);
        roll_out_during_a_relist(comparison);
        comparison.api_proxy.refuse_pages(0.0);
    }),
    ("rollout during a slow relist", |comparison| {
        comparison.api_proxy.delay_pages(Duration::from_millis(500));
        roll_out_during_a_relist(comparison);
        comparison.api_proxy.delay_pages(Duration::ZERO);
    }),
    ("overlapping restart of the gateway", |comparison| comparison.ours.restart_gateway(Order::DuringTheDrain)),
    ("overlapping restart of the agent", |comparison| comparison.ours.restart_agent(Order::DuringTheDrain)),
    ("stop and start of the gateway", |comparison| comparison.ours.restart_gateway(Order::AfterTheExit)),
    ("stop and start of the agent", |comparison| comparison.ours.restart_agent(Order::AfterTheExit)),
];

/// The two API servers that are compared, and the means to disturb them.
struct Comparison<'a> {
    /// The writers through Hookway, and those by the plain route. They come first, so that they stop before their API
    /// servers do.
    writers: [Writers; 2],
    ours: Loaded<'a>,
    plain: ApiServer,
    /// The proxy between the gateway and its API server.
    api_proxy: &'a ApiProxy,
    log: &'a LogPipe,
    selected: &'static str,
}

#[test]
#[ignore = "needs root, for kube-proxy"]
fn hookway_loses_no_more_calls_than_a_plain_route() {
    full_test(|lab| {
        let seconds = Duration::from_secs(setting("LAB_SOAK_SECONDS").unwrap_or(0));
        let mut random = fastrand::Rng::with_seed(setting("LAB_SOAK_SEED").unwrap_or(1));
        let mut events = super::chosen(&EVENTS, |(name, _)| name);
        if events.is_empty() {
            return println!("the chosen fault belongs to the other soak test");
        }

        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let api_proxy = ApiProxy::start(lab, &api.host, "hookway", None);
        let log = LogPipe::open(lab);
        // With pages of two, these make a list of twelve pages, whose last has the webhook's slice.
        api_proxy.shrink_pages(Some(2));
        api.kubectl.apply(&(0..22).map(|number| objects::slice(&format!("a{number}"), &[])).collect::<String>());
        let flags =
            format!("--role proxy --capture webhooks --relist-interval 4s --kubeconfig {}", api_proxy.kubeconfig);
        let ours = Loaded::with_gateway(lab, api, "--tunnel-streams 96", |host| log.hookway(host, &flags));
        let (plain, _kube_proxy) = plain_route(lab, &ours.api, &ours.worker);
        let writers = [ours.writers(), Writers::start(lab, &plain.host, &WRITES)];
        eventually("the plain route to work", || holds(writers[1].take(), |results| results.failures.is_empty()));
        let mut comparison = Comparison { ours, plain, api_proxy: &api_proxy, log: &log, selected: BLUE, writers };

        let started = Instant::now();
        loop {
            random.shuffle(&mut events);
            for (name, event) in &events {
                event(&mut comparison);
                compare(&format!("{:4} s  {name}", started.elapsed().as_secs()), &comparison.writers);
            }
            if started.elapsed() >= seconds {
                break;
            }
        }
    });
}

pub(super) fn has_event(part: &str) -> bool {
    EVENTS.iter().any(|(name, _)| name.contains(part))
}

#[track_caller]
fn compare(event: &str, writers: &[Writers; 2]) {
    let [ours, plain] = writers.each_ref().map(Writers::take);
    let [lost, plainly_lost] = [&ours, &plain].map(|results| results.failures.len());
    println!(
        "{event}: Hookway lost {lost} of {} calls, the plain route {plainly_lost} of {}",
        ours.writes, plain.writes
    );
    assert!(lost <= plainly_lost, "{:#?}", ours.failures);
}

/// Points the Service at the other pod, while both go on serving.
fn switch_selector(comparison: &mut Comparison<'_>) {
    comparison.selected = other_pod(comparison.selected);
    comparison.ours.select(&[endpoint(comparison.selected)]);
    sleep(SETTLE_TIME);
}

/// Replaces the pod. The old one terminates beside the new one, and then refuses connections.
fn roll_out(comparison: &mut Comparison<'_>) {
    let old = comparison.selected;
    comparison.selected = other_pod(old);
    let terminating = endpoint_with(old, json!({"ready": false, "serving": true, "terminating": true}));
    comparison.ours.select(&[endpoint(comparison.selected), terminating]);
    sleep(SETTLE_TIME);
    let worker = &comparison.ours.worker;
    worker.sh(&format!(
        "nft 'table ip stopped {{ chain in {{ type filter hook input priority 0; \
         ip daddr {old} tcp flags syn reject with tcp reset; }}; }}'"
    ));
    comparison.ours.select(&[endpoint(comparison.selected)]);
    sleep(SETTLE_TIME);
    worker.sh("nft delete table ip stopped");
}

fn roll_out_during_a_relist(comparison: &mut Comparison<'_>) {
    let lists = || comparison.api_proxy.requests("endpointslices").first_pages;
    let before = lists();
    eventually("a relist to begin", || holds(lists(), |count| *count > before));
    roll_out(comparison);
}

fn hang_a_webhook(comparison: &mut Comparison<'_>) {
    let Comparison { ours, plain, .. } = comparison;
    let _hung = hung_webhook(ours.lab, &ours.api, &ours.worker);
    let refusals = || ours.gateway.metric("hookway_proxy_limit_refusals_total", &[]);
    let before = refusals();
    let callers = [&ours.api, &*plain].map(|api| Writers::start(ours.lab, &api.host, &[write("hung", 0); 4]));
    eventually("the hung webhook to reach its limit", || holds(refusals(), |count| *count > before));
    sleep(SETTLE_TIME);
    drop(callers);
    ours.api.kubectl.must("delete validatingwebhookconfiguration hung");
}

/// Registers a webhook as `helm install` does: the Service is there first, and writes follow the registration at once.
fn register_a_webhook(comparison: &mut Comparison<'_>) {
    let Comparison { ours, plain, .. } = comparison;
    ours.api.kubectl.apply(&objects::service_with_pod("late", "10.96.0.52", BLUE));
    eventually("kube-proxy's rule", || plain.host.try_sh("nft list map ip kube-proxy service-ips | grep 10.96.0.52"));
    let eager = hookway_e2e::Write { pause: Duration::ZERO, ..write("late", 0) };
    let writers = [&ours.api, &*plain].map(|api| Writers::start(ours.lab, &api.host, &[eager]));
    ours.api.kubectl.apply(&configuration("late", vec![webhook(ours.lab, "late", "late", "/validate/closing")]));
    for writers in &writers {
        writers.wait_for(50);
    }
    compare("        the new webhook itself", &writers);
    drop(writers);
    ours.api.kubectl.must("-n demo delete validatingwebhookconfiguration/late service/late endpointslice/late-ipv4");
}

fn other_pod(pod: &str) -> &'static str {
    if pod == BLUE { GREEN } else { BLUE }
}

/// How long each step of an event lasts. It is long enough for kube-proxy, which waits a second between two syncs.
const SETTLE_TIME: Duration = Duration::from_secs(3);
