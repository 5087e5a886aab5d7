//! Staying current while the API server is slow, overloaded or frozen.

use std::time::{Duration, Instant};

use hookway_e2e::{
    ApiProxy, ApiServer, ApiServerOptions, Hookway, Kubectl, Lab, dns, eventually, holds, objects, test, under_load,
    within,
};
use nix::sys::signal::Signal;

#[test]
fn the_front_passes_writes_and_reads_through() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let api_proxy = ApiProxy::start(lab, &api.host, "admin", Some("system:masters"));
        let kubectl = Kubectl::new(&api.host, api_proxy.kubeconfig.clone());
        kubectl.apply(&objects::service("hook", &["10.96.0.50"]));
        assert_eq!(kubectl.must("-n demo get services -o name"), "service/hook");
        assert_eq!(api_proxy.requests("services").pages, 1);
    });
}

#[test]
fn a_refused_page_is_asked_for_again_without_starting_over() {
    test(|lab| {
        let (api, api_proxy) = long_list(lab);
        api_proxy.refuse_pages(0.25);
        let _hookway = start(&api, &api_proxy, "").ready();
        let requests = api_proxy.requests("services");
        assert!(requests.refused_pages >= 3 && requests.first_pages == 1, "{requests:?}");
    });
}

#[test]
fn changes_are_followed_during_a_slow_relist() {
    test(|lab| {
        let (api, api_proxy) = long_list(lab);
        let _hookway = start(&api, &api_proxy, "--relist-interval 1s").ready();
        slow_down_a_relist(&api_proxy);
        api.kubectl.apply(&objects::service("new", &["10.96.0.52"]));
        within(3, "the new Service", || answers(&api, "new", "NoError 10.96.0.52"));
    });
}

#[test]
fn a_slow_relist_does_not_undo_what_the_watch_has_seen() {
    test(|lab| {
        let (api, api_proxy) = long_list(lab);
        let _hookway = start(&api, &api_proxy, "--relist-interval 1s").ready();
        let lists = slow_down_a_relist(&api_proxy);
        api.kubectl.must("-n demo delete service s9");
        api.kubectl.apply(&objects::service("new", &["10.96.0.52"]));
        eventually("the new Service", || answers(&api, "new", "NoError 10.96.0.52"));
        assert_eq!(api_proxy.requests("services").first_pages, lists, "the relist should still be running");

        api_proxy.delay_pages(Duration::from_millis(100));
        under_load(
            || answers(&api, "s9", "NXDomain").and_then(|()| answers(&api, "new", "NoError 10.96.0.52")),
            || eventually("the next list", || holds(api_proxy.requests("services"), |now| now.first_pages > lists)),
        );
    });
}

#[test]
fn a_broken_watch_resumes_without_waiting_for_a_list() {
    test(|lab| {
        let (api, api_proxy) = long_list(lab);
        let _hookway = start(&api, &api_proxy, "").ready();
        wait_for_the_watch(&api);
        api_proxy.refuse_pages(1.0);
        api_proxy.cut_watches();
        api.kubectl.apply(&objects::service("new", &["10.96.0.52"]));
        within(10, "the new Service", || answers(&api, "new", "NoError 10.96.0.52"));
    });
}

#[test]
fn the_data_ages_for_as_long_as_watches_are_refused() {
    test(|lab| {
        let (api, api_proxy) = long_list(lab);
        api_proxy.refuse_watches(1.0);
        let hookway = start(&api, &api_proxy, "").ready();
        eventually("an age in both places", || holds(ages(&hookway), |ages| ages.iter().all(|age| *age >= 3.0)));
        api_proxy.refuse_watches(0.0);
        eventually("no age", || holds(ages(&hookway), |ages| *ages == [0.0; 2]));
    });
}

#[test]
fn the_data_does_not_age_while_only_relists_are_refused() {
    test(|lab| {
        let (api, api_proxy) = long_list(lab);
        let hookway = start(&api, &api_proxy, "--relist-interval 1s").ready();
        wait_for_the_watch(&api);
        api_proxy.refuse_pages(1.0);
        eventually("refusals", || holds(api_proxy.requests("services"), |now| now.refused_pages >= 2));
        assert_eq!(ages(&hookway), [0.0; 2]);
    });
}

#[test]
fn a_frozen_api_server_is_noticed_and_the_age_counts_its_silence() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let hookway = lab.hookway(&api.host, "--role dns").ready();
        wait_for_the_watch(&api);
        api.signal(Signal::SIGSTOP);
        let frozen_at = Instant::now();
        let ages = within(35, "an age", || holds(ages(&hookway), |ages| ages.iter().all(|age| *age > 0.0)));
        assert!(ages.iter().all(|age| age + 3.0 > frozen_at.elapsed().as_secs_f64()), "{ages:?}");
    });
}

/// A cluster whose list of Services takes a dozen pages through the API proxy, and ends with `demo/s9`.
fn long_list(lab: &Lab) -> (ApiServer, ApiProxy) {
    let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
    let service = |number| objects::service(&format!("s{number}"), &[&format!("10.96.1.{number}")]);
    api.kubectl.apply(&(1..=12).map(service).collect::<String>());
    let api_proxy = ApiProxy::start(lab, &api.host, "hookway", None);
    api_proxy.shrink_pages(Some(1));
    (api, api_proxy)
}

fn start(api: &ApiServer, api_proxy: &ApiProxy, flags: &str) -> Hookway {
    Hookway::start(&api.host, &format!("--role dns --kubeconfig {} {flags}", api_proxy.kubeconfig))
}

/// Waits until a list that will take half a minute has its second page on the way. Returns how many have begun.
fn slow_down_a_relist(api_proxy: &ApiProxy) -> usize {
    let before = api_proxy.requests("services");
    // Slow enough that the list cannot end unseen.
    api_proxy.delay_pages(Duration::from_millis(200));
    let begun =
        eventually("a relist", || holds(api_proxy.requests("services"), |now| now.first_pages > before.first_pages));
    api_proxy.delay_pages(Duration::from_secs(3));
    eventually("its next page", || holds(api_proxy.requests("services"), |now| now.pages > begun.pages));
    begun.first_pages
}

/// Makes a change, and waits for Hookway to see it. Hookway is ready once it has listed, so only a change shows that
/// its watch is open too.
fn wait_for_the_watch(api: &ApiServer) {
    api.kubectl.apply(&objects::service("watched", &["10.96.0.51"]));
    eventually("the watch", || answers(api, "watched", "NoError 10.96.0.51"));
}

fn answers(api: &ApiServer, service: &str, expected: &str) -> Result<(), String> {
    holds(dns::over_udp(&api.host, &format!("{service}.demo.svc."), "A"), |answer| answer == expected).map(drop)
}

/// The data's age in seconds, from `/status` and from the metric.
fn ages(hookway: &Hookway) -> [f64; 2] {
    let status = hookway.status()["cluster"]["dataAgeSeconds"].as_f64().unwrap();
    [status, hookway.metric("hookway_cluster_data_age_seconds", &[])]
}
