//! Hookway's watches keep up with the cluster, as its DNS answers show.

use hookway_e2e::{
    ApiServer, ApiServerOptions, Hookway, Host, Inbound, Lab, dns, eventually, holds, objects, test, under_load,
};
use nix::sys::signal::Signal;

use crate::support::{SERVICE, assert_has};

#[test]
fn watches_and_manifests_give_the_same_answers_over_udp_and_tcp() {
    test(|lab| {
        let api = cluster(lab);
        let headless = objects::service_with_pod("headless", "None", "10.244.1.7");
        api.kubectl.apply(&(objects::service("dual", &["10.96.0.51", "fd00:96::51"]) + &headless));
        let saved = lab.write("saved.yaml", api.kubectl.must("get services,endpointslices,apiservices -A -o yaml"));
        let (questions, expected): (Vec<_>, Vec<_>) = [
            (("hook.demo.svc.", "A"), "NoError 10.96.0.50"),
            (("hook.demo.svc.cluster.local.", "A"), "NoError 10.96.0.50"),
            (("hook.demo.svc.", "AAAA"), "NoError"),
            (("DUAL.demo.svc.", "AAAA"), "NoError fd00:96::51"),
            (("headless.demo.svc.", "A"), "NoError 10.244.1.7"),
            (("gone.demo.svc.", "A"), "NXDomain"),
            (("lab.test.", "A"), "Refused"),
        ]
        .into_iter()
        .unzip();

        for source in [format!("--kubeconfig {}", api.kubectl.kubeconfig), format!("--manifests {saved}")] {
            let _hookway = Hookway::start(&api.host, &format!("--role dns --dns-upstream off {source}")).ready();
            let over_udp: Vec<_> =
                questions.iter().map(|(name, wanted)| dns::over_udp(&api.host, name, wanted)).collect();
            assert_eq!(over_udp, expected);
            assert_eq!(dns::over_tcp(&api.host, &questions.repeat(20)), expected.repeat(20));
        }
    });
}

#[test]
fn it_starts_before_the_api_server_and_serves_after_it() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        dns::Upstream::start(&host, "127.0.0.1");
        let mut hookway = lab.hookway(&host, "");
        hookway.wait_until_unready("services: cannot list services: no answer from the API server");
        assert_eq!(
            [address_of(&host, "hook"), dns::over_udp(&host, "www.test.", "A")],
            ["ServFail", "NoError 127.0.0.1"]
        );
        assert_has(
            &hookway.dial(Inbound::EgressSocket, SERVICE).unwrap_err(),
            "503 hookway: the cluster has not been read",
        );

        let mut api = lab.api_server(&host, ApiServerOptions::default());
        api.kubectl.apply(&objects::service("hook", &["10.96.0.50"]));
        hookway = hookway.ready();
        wait_for(&host, "hook", "NoError 10.96.0.50");
        let cache = format!("{}/state/snapshot.json", host.dir());
        eventually("the cache", || {
            holds(std::fs::read_to_string(&cache).unwrap_or_default(), |text| text.contains("demo/hook"))
        });

        api.kill();
        eventually("the data to age", || {
            holds(hookway.metric("hookway_cluster_data_age_seconds", &[]), |age| *age > 0.0)
        });
        assert_eq!(hookway.get("/readyz").unwrap().status, 200);
        hookway.kill();
        hookway = lab.hookway(&host, "");
        hookway.wait_until_unready("cannot list services");
        assert_eq!(address_of(&host, "hook"), "NoError 10.96.0.50");
        assert!(hookway.status()["certificates"]["ca"].is_string());
    });
}

#[test]
fn missing_permissions_are_named_and_waited_for() {
    test(|lab| {
        let api = cluster(lab);
        api.kubectl.must("delete clusterrolebinding hookway");
        let hookway = lab.hookway(&api.host, "");
        hookway.wait_until_unready("grant the verb list on endpointslices.discovery.k8s.io");
        api.kubectl.must("create clusterrolebinding hookway --clusterrole hookway --user hookway");
        hookway.ready();
    });
}

#[test]
fn changes_missed_by_an_expired_watch_are_made_up_without_a_flicker() {
    test(|lab| {
        let mut api = cluster(lab);
        let hookway = lab.hookway(&api.host, "--role dns --log-level debug").ready();
        add_old_by_watch(&api);

        // A restarted API server keeps no history from before its start.
        hookway.signal(Signal::SIGSTOP);
        api.kill();
        let elsewhere = lab.api_server(&lab.control_plane_host(1), ApiServerOptions::default());
        replace_old_with_new(&elsewhere);
        api.restart();
        api.wait_until_ready();
        hookway.signal(Signal::SIGCONT);

        assert_caught_up(&api.host);
        assert_has(&hookway.log(), "too old resource version");
    });
}

#[test]
fn a_watch_that_goes_silent_is_reopened() {
    test(|lab| {
        let api = cluster(lab);
        let _hookway = lab.hookway(&api.host, "--role dns").ready();
        add_old_by_watch(&api);
        let ports =
            api.host.sh(r#"ss -Htnp 'dport = 443' | awk '/"hookway"/ {sub(/.*:/, "", $4); print $4}' | paste -sd,"#);
        api.host.drop_incoming(&format!("tcp dport {{ {ports} }}"));
        replace_old_with_new(&api);
        assert_caught_up(&api.host);
    });
}

#[test]
fn everything_is_listed_again_from_time_to_time_without_a_flicker() {
    test(|lab| {
        let api = cluster(lab);
        let hookway = lab.hookway(&api.host, "--role dns --relist-interval 1s").ready();
        let lists = || {
            let metrics = api.kubectl.must("get --raw /metrics");
            let is_ours = |line: &&str| {
                ["apiserver_request_total{", "\"endpointslices\"", "\"LIST\""].iter().all(|part| line.contains(part))
            };
            metrics
                .lines()
                .filter(is_ours)
                .map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap())
                .sum::<u32>()
        };
        let before = lists();
        under_load(
            || holds(address_of(&api.host, "hook"), |answer| answer == "NoError 10.96.0.50").map(drop),
            || eventually("five more lists", || holds(lists(), |count| *count >= before + 5)),
        );
        assert!(!hookway.log().contains("WARN"), "{}", hookway.log());
    });
}

#[test]
fn a_bad_object_stops_neither_the_list_nor_the_watch() {
    test(|lab| {
        let api = cluster(lab);
        // The API server accepts leading zeros, which some read as octal. Hookway does not guess.
        let ambiguous =
            |name| objects::slice(name, &[objects::endpoint("10.244.1.7")]).replace("[\"10.244.1.7", "[\"10.244.1.07");
        api.kubectl.apply(&ambiguous("listed"));
        let hookway = lab.hookway(&api.host, "--role dns").ready();
        api.kubectl.apply(&(ambiguous("watched") + &objects::service_with_pod("later", "None", "10.244.1.8")));
        wait_for(&api.host, "later", "NoError 10.244.1.8");
        for name in ["listed", "watched"] {
            assert_has(&hookway.log(), &format!("ignoring EndpointSlice demo/{name}-ipv4: endpoints.addresses"));
        }
    });
}

#[test]
fn manifests_are_followed_and_a_broken_one_keeps_its_last_good_content() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let first = lab.write("manifests/first.yaml", objects::service("hook", &["10.96.0.50"]));
        let hookway = Hookway::start(&host, &format!("--role dns --manifests {}", lab.path("manifests"))).ready();

        lab.write("manifests/first.yaml", "kind: [");
        lab.write("manifests/more/second.yml", objects::service("new", &["10.96.0.52"]));
        wait_for(&host, "new", "NoError 10.96.0.52");
        hookway.wait_for_log("first.yaml: ");
        assert_eq!(address_of(&host, "hook"), "NoError 10.96.0.50");

        std::fs::remove_file(first).unwrap();
        wait_for(&host, "hook", "NXDomain");
    });
}

/// Adds the Service `old`, and waits for Hookway to see it. Hookway is ready once it has listed, so only a change shows
/// that its watch is open too.
fn add_old_by_watch(api: &ApiServer) {
    api.kubectl.apply(&objects::service("old", &["10.96.0.51"]));
    wait_for(&api.host, "old", "NoError 10.96.0.51");
}

fn replace_old_with_new(api: &ApiServer) {
    api.kubectl.must("-n demo delete service old");
    api.kubectl.apply(&objects::service("new", &["10.96.0.52"]));
}

/// Waits until `old` no longer resolves and `new` does, and checks that `hook` resolves throughout.
fn assert_caught_up(host: &Host) {
    under_load(
        || holds(address_of(host, "hook"), |answer| answer == "NoError 10.96.0.50").map(drop),
        || {
            wait_for(host, "old", "NXDomain");
            wait_for(host, "new", "NoError 10.96.0.52");
        },
    );
}

fn cluster(lab: &Lab) -> ApiServer {
    let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
    api.kubectl.apply(&objects::service("hook", &["10.96.0.50"]));
    api
}

fn address_of(host: &Host, service: &str) -> String {
    dns::over_udp(host, &format!("{service}.demo.svc."), "A")
}

#[track_caller]
fn wait_for(host: &Host, service: &str, expected: &str) {
    eventually(expected, || holds(address_of(host, service), |answer| answer == expected));
}
