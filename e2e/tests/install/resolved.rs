//! An install on a host that runs real systemd-resolved.

use hookway_e2e::{Machine, dns, full_test};

use crate::support::assert_has;

#[test]
#[ignore = "needs root, for systemd"]
fn systemd_resolved_asks_the_nameserver_of_its_link() {
    full_test(|lab| {
        let host = Machine::boot(lab, lab.control_plane_host(0));
        let site = lab.worker(1);
        let _upstream = dns::Upstream::start(&site, "10.0.0.21");
        host.start_resolved(&["10.0.0.21"]);
        assert_has(&host.sh("getent ahostsv4 example.test"), "10.0.0.21");
    });
}
