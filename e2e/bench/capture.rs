//! `--capture all` in a cluster with very many Services: its cost when idle, and how soon a new one is captured.

use std::cell::Cell;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use hookway_e2e::{ApiServerOptions, Host, Lab};

use crate::api::{Api, cluster_ip};
use crate::client::micros;
use crate::row::Row;
use crate::row::Target::AtMost;
use crate::run::Run;
use crate::usage::cpu_seconds_with_children;

pub(crate) fn measure(lab: &Lab, run: &Run) {
    let host = lab.control_plane_host(0);
    let server = lab.api_server(&host, ApiServerOptions::default());
    let api = Api::new(&server);
    api.create_services(0..SERVICES);
    // A dial that is not captured then fails at once, and can be repeated.
    host.sh("nft 'table ip lab { chain out { type filter hook output priority 0; \
             ip daddr 10.96.0.0/16 tcp dport 443 reject with tcp reset; }; }'");
    let flags = format!("--role proxy --route direct --capture all --kubeconfig {}", server.kubectl.kubeconfig);
    let hookway = run.hookway(&host, &flags).ready();

    // By then the first snapshot has been stored.
    sleep(IDLE_TIME / 4);
    let before = cpu_seconds_with_children(&hookway);
    sleep(IDLE_TIME);
    let percent = (cpu_seconds_with_children(&hookway) - before) / IDLE_TIME.as_secs_f64() * 100.0;
    run.record(Row::new(format!("Capture of {SERVICES} Services, idle"), "% of a core", &[percent], AtMost(1.0)));

    let next = Cell::new(SERVICES);
    let times = run.rounds(&[()], |()| time_to_capture(&api, &host, next.replace(next.get() + 1)));
    run.record(Row::new(format!("Capture of one more Service beside {SERVICES}"), "ms", &times[0], AtMost(100.0)));
}

/// From sending the write until a connection to the new ClusterIP is accepted.
fn time_to_capture(api: &Api, host: &Host, number: u32) -> f64 {
    sleep(Duration::from_millis(500));
    let address = format!("{}:443", cluster_ip(number));
    let start = Instant::now();
    scope(|threads| {
        threads.spawn(|| api.create_services(number..number + 1));
        // The Service has no endpoints, so a captured connection is reset at once.
        while host.connect(&address).is_err_and(|error| error.kind() != std::io::ErrorKind::ConnectionReset) {
            assert!(start.elapsed().as_secs() < 30, "the Service was never captured");
            sleep(Duration::from_millis(1));
        }
        micros(start) / 1e3
    })
}

const SERVICES: u32 = 50_000;
const IDLE_TIME: Duration = Duration::from_secs(20);
