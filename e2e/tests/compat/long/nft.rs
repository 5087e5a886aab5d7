//! Capture with other versions of nft. A host's ruleset is shared, and kube-proxy's image brings an nft of its own.

use std::path::PathBuf;

use hookway_e2e::Inbound::Capture;
use hookway_e2e::{Hookway, Lab, eventually, objects, output, test};

use crate::compat::version::cache;
use crate::support::{SERVICE, assert_has, hosts, reach, serve_name};

/// A Debian suite, and the version of its nft.
struct Nft {
    suite: &'static str,
    version: &'static str,
}

const OLDER: Nft = Nft { suite: "bullseye", version: "v0.9.8" };
const NEWER: Nft = Nft { suite: "trixie", version: "v1.1.3" };

impl Nft {
    /// The directory that `e2e/compat/nft.sh` has put it in.
    fn dir(&self) -> PathBuf {
        cache().join(format!("nft-{}/bin", self.suite))
    }
}

#[test]
#[ignore = "run by `make compat`"]
fn capture_follows_services_with_the_older_nft() {
    test(|lab| drop(capture_two_services(lab, &OLDER)));
}

#[test]
#[ignore = "run by `make compat`"]
fn capture_follows_services_with_the_newer_nft() {
    test(|lab| drop(capture_two_services(lab, &NEWER)));
}

#[test]
#[ignore = "run by `make compat`"]
fn every_nft_lists_what_the_older_wrote() {
    test(|lab| assert_every_nft_lists_the_rules(&capture_two_services(lab, &OLDER)));
}

#[test]
#[ignore = "run by `make compat`"]
fn every_nft_lists_what_the_newer_wrote() {
    test(|lab| assert_every_nft_lists_the_rules(&capture_two_services(lab, &NEWER)));
}

/// Starts Hookway with `nft` first on its PATH. It must carry calls to one Service, and then to one that is added.
fn capture_two_services(lab: &Lab, nft: &Nft) -> Hookway {
    let (host, worker) = hosts(lab);
    // With no route to Services, every set of the table has elements.
    host.remove_default_routes();
    serve_name(&worker, "10.244.1.7:9443", "first");
    serve_name(&worker, "10.244.1.8:9443", "second");
    let first = objects::service("hook", &["10.96.0.50", "fd00:96::50"])
        + &objects::slice("hook", &[objects::endpoint("10.244.1.7")]);
    let manifests = lab.write("world.yaml", &first);

    let path = format!("{}:{}", nft.dir().display(), std::env::var("PATH").unwrap());
    assert_has(&output(host.command("nft").arg("--version").env("PATH", &path)).unwrap(), nft.version);
    let mut command = Hookway::command(&host, &format!("--role proxy --capture all --manifests {manifests}"));
    let hookway = Hookway::spawn(&host, command.env("PATH", &path)).ready();
    assert_eq!(reach(&hookway, Capture, SERVICE).unwrap(), "first");
    assert_eq!(reach(&hookway, Capture, "[fd00:96::50]:443").unwrap(), "first");

    lab.write("world.yaml", first + &objects::service_with_pod("added", "10.96.0.51", "10.244.1.8"));
    assert_eq!(eventually("the added Service", || reach(&hookway, Capture, "10.96.0.51:443")), "second");
    hookway
}

fn assert_every_nft_lists_the_rules(hookway: &Hookway) {
    let mut failures = Vec::new();
    for program in [OLDER.dir().join("nft"), NEWER.dir().join("nft"), "nft".into()] {
        let listed = hookway.host.command(&program).args(["list", "ruleset"]).output().unwrap();
        if !listed.status.success() || !String::from_utf8_lossy(&listed.stdout).contains("10.96.0.51 . 443") {
            let complaint = String::from_utf8_lossy(&listed.stderr);
            failures.push(format!("{} ended with {}: {complaint}", program.display(), listed.status));
        }
    }
    assert!(failures.is_empty(), "the ruleset was not listed:\n{}", failures.join("\n"));
}
