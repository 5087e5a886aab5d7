//! Certificates that Hookway issues and renews, and those that an operator supplies.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use hookway_e2e::Inbound::EgressSocket;
use hookway_e2e::{
    ApiServerOptions, Egress, Hookway, Host, Identity, Lab, Pki, eventually, faketime_library, holds, objects, output,
    repository_file, test, under_load, within,
};
use rustls::{ClientConnection, StreamOwned};
use serde_json::{Value, json};

use crate::support::{
    CREATE, SERVICE, Tunnel, ask, assert_has, beside, call, closed_worker, containers, mutating, serve_name,
    start_webhook, two_api_servers, wait_for_failure, wait_for_mutation,
};

#[test]
fn a_rotation_across_hosts_fails_no_call_and_ends_the_old_ca() {
    test(|lab| {
        let apis = two_api_servers(lab);
        let api = &apis[0];
        let worker = closed_worker(lab, 1);
        serve_name(&worker, "10.244.1.7:9443", "pod");
        api.kubectl
            .run_on(
                "create",
                &(objects::node(&worker) + &objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7")),
            )
            .unwrap();
        let flags = format!("--route tunnel --sidecar-dir {}", repository_file("deploy/sidecars"));
        let gateways = apis.each_ref().map(|api| lab.hookway(&api.host, &flags));
        let agent = lab.agent(&worker, api, "").ready();
        let gateways = gateways.map(Hookway::ready);
        let inject = |api: &hookway_e2e::ApiServer| {
            let pod = api.kubectl.run_on("create --dry-run=server -o json", &objects::pod("probe", Some("logger")))?;
            holds(pod, |pod| pod.contains("hookway.dev/injected")).map(drop)
        };
        for api in &apis {
            eventually("the injector", || inject(api));
        }
        let old_ca = gateways[0].status()["certificates"]["ca"].clone();
        let old_agent = stored_identity(lab, &worker);

        let certs = |arguments: &str| {
            output(&mut Hookway::command(
                &api.host,
                &format!("certs {arguments} --kubeconfig {}", api.kubectl.kubeconfig),
            ))
        };
        let open = gateways[0].dial(EgressSocket, SERVICE).unwrap();
        let dials = || gateways.iter().try_for_each(|gateway| call(gateway, SERVICE)).and(ask(&open).map(drop));
        let printed = under_load(
            || apis.iter().try_for_each(inject),
            || under_load(dials, || certs("rotate --wait 90s").unwrap()),
        );
        for step in ["trusting-new: waiting for", "signing-with-new: waiting for", "Done: "] {
            assert_has(&printed, step);
        }

        let status: Value = serde_json::from_str(&certs("status -o json").unwrap()).unwrap();
        let only_new = json!([status["ca"]["fingerprint"]]);
        assert!(status["rotation"] == "steady" && only_new[0] != old_ca, "{status}");
        eventually("the second host", || holds(certs("status")?, |text| text.contains("gateway-cp-1: up to date")));
        eventually("the agent", || holds(agent.status(), |status| status["agent"]["trusts"] == only_new));
        for gateway in &gateways {
            eventually("the gateway", || {
                holds(gateway.status(), |status| status["certificates"]["trusts"] == only_new)
            });
        }
        lab.agent(&worker, api, &format!("{} {}", old_agent.flags(), beside(lab, 1)))
            .wait_until_unready("not trusted here");
        assert!(!gateways[0].log().contains("PRIVATE KEY"));
    });
}

#[test]
fn a_rotation_waits_for_a_host_that_has_not_caught_up() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let start = |host: &Host, dir: &str| {
            Hookway::start(
                host,
                &format!("--role proxy --kubeconfig {} --ca-dir {}", api.kubectl.kubeconfig, lab.path(dir)),
            )
        };
        let first = start(&api.host, "first").ready();
        let elsewhere = lab.control_plane_host(1);
        eventually("the roots", || api.kubectl.run("-n hookway-system get configmap hookway-roots"));
        start(&elsewhere, "stranger").wait_until_unready("this host's CA is not the one published");

        api.host.sh(&format!("cp -r {} {}", lab.path("first"), lab.path("second")));
        let second = start(&elsewhere, "second").ready();
        eventually("its Lease", || api.kubectl.run("-n hookway-system get lease gateway-cp-1"));
        let rotate = |wait: &str| {
            let flags = format!(
                "certs rotate --wait {wait} --kubeconfig {} --ca-dir {}",
                api.kubectl.kubeconfig,
                lab.path("first")
            );
            output(&mut Hookway::command(&api.host, &flags))
        };
        assert_has(&rotate("16s").unwrap_err(), "is still at trusting-new: waiting for gateway-cp-1;");

        api.host.sh(&format!("cp {}/next.* {}", lab.path("first"), lab.path("second")));
        rotate("90s").unwrap();
        let trusts = |gateway: &Hookway| gateway.status()["certificates"]["trusts"].as_array().unwrap().clone();
        eventually("one new CA", || holds([&first, &second].map(trusts), |[a, b]| a == b && a.len() == 1));
    });
}

#[test]
fn a_ca_that_has_expired_is_named_and_rotates_by_itself() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let flags = format!("--role injector --kubeconfig {}", lab.kubeconfig(&api.host, "hookway", None));
        let mut long_ago = Hookway::command(&api.host, &flags);
        long_ago
            .env("LD_PRELOAD", faketime_library())
            .envs([("FAKETIME", "-11y"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")]);
        Hookway::spawn(&api.host, &mut long_ago).ready().stop();

        let hookway = Hookway::start(&api.host, &flags);
        hookway.wait_until_unready("and this host's clock says");
        let _hookway = hookway.ready();
        eventually("the API server to trust it", || {
            holds(containers(&api.kubectl, Some("none")), |result| {
                result.as_ref().is_err_and(|error| error.contains("there are none"))
            })
            .map(drop)
        });
    });
}

#[test]
fn short_lived_certificates_from_an_operators_intermediate_are_renewed_unnoticed() {
    test(|lab| {
        // As cert-manager lays out a CA's Secret.
        let root = Pki::new("root");
        let intermediate = |root: &Pki| root.intermediate("intermediate").pems();
        let (certificate, key) = intermediate(&root);
        lab.write("ca/tls.crt", certificate.clone() + &root.pems().0);
        lab.write("ca/tls.key", key);
        lab.write("ca/ca.crt", root.pems().0);
        let roots = lab.write("intermediate.crt", certificate);
        let Tunnel { gateway, agent, worker } =
            Tunnel::start(lab, "--cert-lifetime 10s", &format!("--ca-file {roots}"));
        serve_name(&worker, "10.244.1.7:9443", "pod");

        let open = gateway.dial(EgressSocket, SERVICE).unwrap();
        under_load(
            || call(&gateway, SERVICE).and(ask(&open).map(drop)),
            || eventually("three renewals", || holds(agent.log().matches("enrolled;").count(), |count| *count > 3)),
        );
        assert!(!agent.log().contains("disconnected"));
        let state = fs::metadata(format!("{}/state/agent.json", worker.dir())).unwrap();
        assert_eq!(state.permissions().mode() & 0o777, 0o600);
    });
}

#[test]
fn a_ca_that_is_swapped_and_swapped_back_locks_no_agent_out() {
    test(|lab| {
        let Tunnel { gateway, mut agent, worker } = Tunnel::start(lab, "", "");
        serve_name(&worker, "10.244.1.7:9443", "pod");
        let original = ["ca/ca.crt", "ca/ca.key"].map(|name| fs::read_to_string(lab.path(name)).unwrap());
        for ((certificate, key), enrolments) in [Pki::new("mistake").pems(), original.into()].into_iter().zip(2..) {
            lab.write("ca/ca.crt", certificate);
            lab.write("ca/ca.key", key);
            eventually("a new certificate", || {
                holds(agent.log().matches("enrolled;").count(), |count| *count >= enrolments)
            });
        }
        agent.stop();
        let _restarted = Hookway::start(&worker, &Tunnel::agent_flags(lab, &gateway.host, "node-1")).ready();
        call(&gateway, SERVICE).unwrap();
    });
}

#[test]
fn renewal_follows_the_wall_clock_and_a_slow_clock_is_tolerated() {
    test(|lab| {
        let Tunnel { mut gateway, mut agent, worker } = Tunnel::start(lab, "", "");
        serve_name(&worker, "10.244.1.7:9443", "pod");
        agent.stop();
        gateway.stop();
        let set_clock = |host: &Host, offset: &str| lab.write(&format!("{}.clock", host.name), offset);
        let start = |host: &Host, offset: &str, flags: &str| {
            let mut command = Hookway::command(host, flags);
            command.env("LD_PRELOAD", faketime_library()).env("FAKETIME_TIMESTAMP_FILE", set_clock(host, offset));
            Hookway::spawn(host, command.env("FAKETIME_CACHE_DURATION", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1"))
        };
        gateway = start(&gateway.host, "+0", &Tunnel::gateway_flags(lab));
        agent = start(
            &worker,
            "-120",
            &format!("{} {}", Tunnel::agent_flags(lab, &gateway.host, "node-1"), beside(lab, 1)),
        )
        .ready();

        let expiries = || {
            [
                gateway.status()["certificates"]["leafExpires"].clone(),
                agent.status()["agent"]["certificateExpires"].clone(),
            ]
            .map(|time| time.to_string())
        };
        let before = expiries();
        set_clock(&gateway.host, "+48h");
        eventually("the reason", || {
            holds(agent.status().to_string(), |status| status.contains("and this host's clock says"))
        });
        set_clock(&worker, "+48h");
        within(30, "both renewals", || holds(expiries(), |now| now[0] != before[0] && now[1] != before[1]));
        eventually("a call", || call(&gateway, SERVICE));
    });
}

#[test]
fn given_certificate_files_reload_and_a_bad_pair_keeps_the_last_good() {
    test(|lab| {
        let pki = Pki::new("issuer");
        let host = lab.control_plane_host(0);
        let worker = closed_worker(lab, 1);
        serve_name(&worker, "10.244.1.7:9443", "pod");
        // As a kubelet updates a mounted Secret: one link moves to a new directory.
        let mount = |version: &str, certificate: &Identity, key: &Identity| {
            lab.write(&format!("{version}/tls.crt"), fs::read(&certificate.certificate_file).unwrap());
            lab.write(&format!("{version}/tls.key"), fs::read(&key.key_file).unwrap());
            symlink(version, lab.path("next")).and_then(|()| fs::rename(lab.path("next"), lab.path("tls"))).unwrap();
        };
        let [first, second] = ["first", "second"].map(|name| pki.issue(name, None, &["hookway-gateway", name]));
        mount("v1", &first, &first);
        let world = lab.write(
            "world.yaml",
            objects::node(&worker) + &objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7"),
        );
        let given = format!(
            "--tls-cert-file {0}/tls.crt --tls-key-file {0}/tls.key --ca-file {1}",
            lab.path("tls"),
            pki.ca_file
        );
        let gateway = Hookway::start(&host, &format!("--route tunnel --manifests {world} {given}"));
        let agent_flags =
            format!("--role agent --server 10.0.0.10 --ca-file {} {}", pki.ca_file, pki.issue_agent("node-1").flags());
        let _agent = Hookway::start(&worker, &agent_flags).ready();
        let injector_is = |name: &str| {
            let tls =
                ClientConnection::new(Pki::client_trusting(&pki.ca_file), name.to_owned().try_into().unwrap()).unwrap();
            hookway_e2e::exchange(StreamOwned::new(tls, host.connect("127.0.0.1:9443").unwrap()), "GET /", "")
        };
        injector_is("first").unwrap();

        under_load(
            || call(&gateway, SERVICE),
            || {
                mount("v2", &second, &second);
                eventually("the new pair", || injector_is("second"));
                mount("v3", &first, &second);
                gateway.wait_for_log("the certificate does not match the key; keeping what is in use");
                let misnamed = pki.issue("third", None, &["third"]);
                mount("v4", &misnamed, &misnamed);
                gateway.wait_for_log("agents would refuse it");
                injector_is("second").unwrap();
            },
        );
    });
}

#[test]
fn the_egress_listener_serves_the_api_server_and_curl_but_no_agent() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let worker = closed_worker(lab, 1);
        let ca_dir = format!("--ca-dir {}", lab.path("ca"));
        let client = lab.path("egress-client");
        let issue = |out: &str| {
            output(&mut Hookway::command(&host, &format!("certs issue kube-apiserver --out {out} {ca_dir}")))
        };
        issue(&client).and_then(|_| issue(&client)).unwrap();
        lab.write("managed/tls.crt", lab.pki.pems().0);
        lab.write("managed/tls.key", lab.pki.pems().1);
        assert!(issue(&lab.path("managed")).unwrap_err().contains("holds a CA"));
        assert_eq!(fs::metadata(format!("{client}/tls.key")).unwrap().permissions().mode() & 0o777, 0o600);
        let api = lab.api_server(&host, ApiServerOptions { egress: Egress::Listener, ..ApiServerOptions::default() });
        start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
        let manifests = objects::node(&worker)
            + &objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7")
            + &mutating(lab, "hook");
        api.kubectl.run_on("create", &manifests).unwrap();
        wait_for_failure(&api, CREATE, "127.0.0.1:8131");

        let gateway = lab.hookway(&host, &format!("--role proxy --egress-listen 0.0.0.0:8131 {ca_dir}")).ready();
        let _agent = lab.agent(&worker, &api, "").ready();
        wait_for_mutation(&api, "hook");

        let curl = |credentials: &str| {
            worker.try_sh(&format!(
                "curl -sS --proxy https://10.0.0.10:8131 --proxy-cacert {client}/ca.crt {credentials} \
                 --cacert {} https://hook.demo.svc/apis/metrics.lab.test/v1/readings/now",
                lab.pki.ca_file
            ))
        };
        assert_eq!(
            curl(&format!("--proxy-cert {client}/tls.crt --proxy-key {client}/tls.key")).unwrap(),
            r#"{"servedBy":"hook"}"#
        );
        let Identity { certificate_file, key_file } = stored_identity(lab, &worker);
        curl(&format!("--proxy-cert {certificate_file} --proxy-key {key_file}")).unwrap_err();
        gateway.wait_for_log("refused an egress client: invalid peer certificate: UnknownIssuer");
        curl("").unwrap_err();
        gateway.wait_for_log("refused an egress client: peer sent no certificates");
    });
}

/// A copy of the certificate and key that the agent on `worker` has now. It stores them in the background.
fn stored_identity(lab: &Lab, worker: &Host) -> Identity {
    let state = eventually("the agent's stored identity", || {
        let stored = fs::read(format!("{}/state/agent.json", worker.dir())).unwrap_or_default();
        holds(serde_json::from_slice::<Value>(&stored).unwrap_or_default(), |state| state["identity"].is_array())
    });
    let save = |name: &str, index: usize| lab.write(name, state["identity"][index].as_str().unwrap());
    Identity { certificate_file: save("agent.crt", 0), key_file: save("agent.key", 1) }
}
