//! An install on a host that runs real systemd-resolved.

use hookway_e2e::objects::{self, service_with_pod};
use hookway_e2e::{Host, Lab, Machine, Process, dns, eventually, full_test, holds};

use super::guides::wait_until_ready;
use crate::support::assert_has;

const INSTALL: &str = "./hookway install host --capture off";

#[test]
#[ignore = "needs root, for systemd"]
fn pods_get_their_answers_from_the_links_new_nameserver_without_a_loop() {
    full_test(|lab| {
        let host = control_plane_host(lab);
        let [old_site, new_site] = [1, 2].map(|number| lab.worker(number));
        let _old = dns::Upstream::start(&old_site, "10.0.0.21");
        let new = dns::Upstream::start(&new_site, "10.0.0.22");
        host.start_resolved(&["10.0.0.21"]);
        host.sh(&format!("mkdir /var/lib/kubelet; {INSTALL}"));
        // This is the file that a kubelet hands to pods.
        assert_has(&host.sh("grep -m 1 ^nameserver /run/systemd/resolve/resolv.conf"), "10.0.0.10");
        let ask_as_pod = |name: &str| dns::summary(dns::ask(&old_site, "10.0.0.10:53", &dns::query(name, "A")));
        assert_eq!(ask_as_pod("before.test."), "NoError 10.0.0.21");

        host.set_link_nameservers(&["10.0.0.22"]);
        eventually("the new nameserver", || holds(ask_as_pod("brief.test."), |answer| answer == "NoError 10.0.0.22"));
        // Through the stub, a query would reach the link's nameserver, and also come back to Hookway.
        let transactions = || host.sh("resolvectl statistics | grep 'Total Transactions'");
        let before = transactions();
        assert_eq!(ask_as_pod("missing.after.test."), "NXDomain");
        assert_eq!(transactions(), before);
        assert_eq!(new.queries_for("missing.after").len(), 1);
    });
}

#[test]
#[ignore = "needs root, for systemd"]
fn the_clusters_names_resolve_under_dnssec_and_other_names_are_validated_as_before() {
    full_test(|lab| {
        let host = control_plane_host(lab);
        let (_root_server, trust_anchor) = start_signed_root(lab, &lab.worker(1));
        host.start_resolved(&["10.0.0.21"]);
        host.sh(&format!(
            "mkdir /etc/dnssec-trust-anchors.d; echo '{trust_anchor}' > /etc/dnssec-trust-anchors.d/lab.positive
             echo DNSSEC=allow-downgrade >> /etc/systemd/resolved.conf"
        ));
        let restart_resolved = || host.sh("systemctl reset-failed; systemctl restart systemd-resolved");
        let is_validated = || assert_has(&host.sh("resolvectl query -t A www.example"), "authenticated: yes");
        let anchors = || host.sh("resolvectl nta").split_whitespace().map(String::from).collect::<Vec<_>>();
        restart_resolved();
        is_validated();
        let built_in = anchors();
        assert!(built_in.contains(&"corp".into()), "{built_in:?}");
        let files_before = host.files();

        host.sh(&format!("{INSTALL} --cluster-domain k8s.example"));
        assert_has(&host.sh("getent hosts hook.demo.svc"), "10.32.0.50");
        assert_has(&host.sh("getent hosts hook.demo.svc.k8s.example"), "10.32.0.50");
        is_validated();
        let installed = anchors();
        assert!(built_in.iter().all(|zone| installed.contains(zone)), "{built_in:?} became {installed:?}");

        host.sh("rm /etc/dnssec-trust-anchors.d/hookway.negative");
        restart_resolved();
        assert_has(&host.try_sh("resolvectl query -t A hook.demo.svc").unwrap_err(), "DNSSEC validation failed");

        host.sh(&format!("{INSTALL}; hookway uninstall --purge"));
        assert_eq!(host.files(), files_before);
    });
}

/// Boots a machine with an API server that has the Service `demo/hook`, and whose kubeconfig Hookway finds by itself.
fn control_plane_host(lab: &Lab) -> Machine {
    let host = Machine::boot(lab, lab.control_plane_host(0));
    let api = wait_until_ready(host.start_api_server(lab, &[]));
    host.sh(&format!("install -D {} /etc/kubernetes/admin.conf", api.kubeconfig));
    api.run_on("create", &(objects::namespace("demo") + &service_with_pod("hook", "10.32.0.50", "10.244.1.7")))
        .unwrap();
    host
}

/// Has CoreDNS serve a signed root zone on `site`, in which `svc` does not exist. Returns the zone's trust anchor too.
fn start_signed_root(lab: &Lab, site: &Host) -> (Process, String) {
    let zone = lab.write("root.zone", ". 60 SOA ns. admin. 1 60 60 60 60\n. 60 NS ns.\nwww.example. 60 A 192.0.2.1\n");
    let key = lab.path("root");
    // Algorithm 15 is Ed25519, whose raw keys are the last 32 bytes of their DER forms. The anchor is a DS
    // record (RFC 4034), as the real root's is. Given a DNSKEY in its place, systemd-resolved accepts unsigned names.
    let trust_anchor = site.sh(&format!(
        r#"openssl genpkey -algorithm ed25519 -out {key}.pem
        raw() {{ openssl pkey -in {key}.pem -outform DER "$@" | tail -c 32; }}
        printf 'Private-key-format: v1.3\nAlgorithm: 15 (ED25519)\nPrivateKey: %s\n' "$(raw | base64)" > {key}.private
        echo ". IN DNSKEY 257 3 15 $(raw -pubout | base64)" > {key}.key
        record() {{ printf '\001\001\003\017'; raw -pubout; }}
        tag=$(record | od -An -v -tu2 --endian=big -w2 |
            awk '{{ s += $1 }} END {{ print (s + int(s / 65536)) % 65536 }}')
        echo ". IN DS $tag 15 2 $( (printf '\000'; record) | sha256sum | cut -c 1-64)"
        "#
    ));
    let corefile = lab.write("Corefile", format!(".:53 {{\nfile {zone}\ndnssec {{\nkey file {key}\n}}\n}}\n"));
    let server = Process::spawn("coredns", site.command("coredns").args(["-conf", &corefile]));
    eventually("CoreDNS", || dns::ask(site, "10.0.0.21:53", &dns::query("www.example.", "A")));
    (server, trust_anchor)
}
