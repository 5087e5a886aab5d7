//! The DNS settings that a site adds, and the clients for which names are forwarded.

use hookway_e2e::dns::{self, Upstream};
use hookway_e2e::{ApiServerOptions, Hookway, Host, Lab, eventually, holds, objects, output, test};
use serde_json::json;

use crate::support::{assert_has, hosts};

#[test]
fn a_zone_in_the_cluster_domain_is_forwarded_but_no_service_is() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        let upstream = Upstream::start(&worker, "10.0.0.21");
        for zone in ["git.office.test", "office.test"] {
            let _hookway =
                start(lab, &host, &format!("--cluster-domain office.test --dns-upstream off,{zone}=10.0.0.21"));
            let names =
                ["git.office.test.", "hook.demo.svc.office.test.", "gone.demo.svc.office.test.", "x.pod.office.test."];
            let answers = names.map(|name| dns::over_udp(&host, name, "A"));
            assert_eq!(answers, ["NoError 10.0.0.21", "NoError 10.96.0.50", "NXDomain", "NXDomain"]);
        }
        assert_eq!(upstream.queries_for("svc").len(), 0);

        let refused =
            output(&mut Hookway::command(&host, "--role dns --dns-upstream demo.svc.cluster.local=10.0.0.21"));
        assert_has(&refused.unwrap_err(), "demo.svc.cluster.local. holds the cluster's own names");
    });
}

#[test]
fn a_hosts_file_is_followed_and_wins_over_a_cached_answer() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        Upstream::start(&worker, "10.0.0.21");
        let file = lab.write("hosts", "192.0.2.7 git.test");
        let _hookway = start(lab, &host, &format!("--dns-upstream 10.0.0.21 --dns-hosts {file}"));
        let questions =
            [("Git.test.", "A"), ("git.test.", "AAAA"), ("7.2.0.192.in-addr.arpa.", "PTR"), ("www.test.", "A")];
        let answers = questions.map(|(name, wanted)| dns::over_udp(&host, name, wanted));
        assert_eq!(answers, ["NoError 192.0.2.7", "NoError", "NoError git.test.", "NoError 10.0.0.21"]);

        lab.write("hosts", "192.0.2.8 www.test");
        eventually("the change", || {
            holds(dns::over_udp(&host, "www.test.", "A"), |found| found == "NoError 192.0.2.8")
        });
        assert_eq!(dns::over_udp(&host, "git.test.", "A"), "NoError 10.0.0.21");
    });
}

#[test]
fn glibc_takes_a_rewritten_name_and_the_query_log_shows_it() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        host.use_nameserver("127.0.0.153");
        let rewrites = "app.corp.test=hook.demo.svc,*.old.test=*.demo.svc.cluster.local";
        let hookway = start(lab, &host, &format!("--dns-upstream off --dns-rewrite {rewrites} --dns-query-log"));
        for name in ["app.corp.test", "hook.old.test"] {
            let found = host.sh(&format!("getent hosts {name}"));
            assert_eq!(found.split_whitespace().collect::<Vec<_>>(), ["10.96.0.50", name]);
        }
        assert_eq!(dns::over_udp(&host, "gone.old.test.", "A"), "NXDomain");
        hookway.wait_for_log(r#"client=127.0.0.1 name="gone.old.test." type="A" code="NXDOMAIN" answers=0"#);
    });
}

#[test]
fn a_pod_behind_two_services_reverses_to_its_host_name_alone() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let mut endpoint = objects::endpoint("10.244.1.7");
        endpoint["hostname"] = json!("store-0");
        let members = objects::service("members", &["None"]) + &objects::slice("members", &[endpoint]);
        let _hookway =
            start(lab, &host, &format!("--dns-upstream off --manifests {}", lab.write("members.yaml", members)));
        let found = dns::over_udp(&host, "7.1.244.10.in-addr.arpa.", "PTR");
        assert_eq!(found, "NoError store-0.members.demo.svc.cluster.local.");
    });
}

#[test]
fn pods_and_nodes_with_public_addresses_may_look_up_other_names_and_strangers_may_not() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let (host, kubectl) = (&api.host, &api.kubectl);
        Upstream::start(&lab.worker(1), "10.0.0.21");
        let status = json!({"addresses": [{"type": "ExternalIP", "address": "192.0.2.1"}]});
        let spec = json!({"podCIDR": "2001:db8:7::/64"});
        kubectl.apply(&objects::document(
            &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "far"}, "spec": spec, "status": status}),
        ));
        host.sh("ip address add 192.0.2.1 dev eth0");
        let hookway = lab.hookway(host, "--role dns --dns-listen [::]:53 --dns-upstream 10.0.0.21").ready();
        // The host asks itself at the address, so that is the query's source too.
        let ask_from = |ip: &str| {
            host.sh(&format!("ip address replace {ip} dev lo"));
            let server = if ip.contains(':') { format!("[{ip}]:53") } else { format!("{ip}:53") };
            dns::summary(dns::ask(host, &server, &dns::query("www.test.", "A")))
        };
        let found = "NoError 10.0.0.21";
        eventually("the addresses to be read", || holds(ask_from("192.0.2.1"), |answer| answer == found));
        assert_eq!(["2001:db8:7::5", "2001:db8:8::5"].map(ask_from), [found, "Refused"]);
        hookway.wait_for_log("refused to look up names outside the cluster for 2001:db8:8::5");
        assert_eq!(hookway.metric("hookway_dns_forwards_total", &["refused"]), 1.0);

        // Many CNIs give out addresses that are in no Node's range.
        kubectl.run_on("create", &objects::pod("web", None)).unwrap();
        kubectl.must(r#"-n demo patch pod web --subresource status -p {"status":{"podIPs":[{"ip":"2001:db8:8::5"}],"podIP":"2001:db8:8::5"}}"#);
        eventually("the pod", || holds(ask_from("2001:db8:8::5"), |answer| answer == found));
        kubectl.must("-n demo delete pod web");
        eventually("the pod to go", || holds(ask_from("2001:db8:8::5"), |answer| answer == "Refused"));
    });
}

fn start(lab: &Lab, host: &Host, flags: &str) -> Hookway {
    let world = lab.write("world.yaml", objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7"));
    Hookway::start(host, &format!("--role dns --manifests {world} {flags}")).ready()
}
