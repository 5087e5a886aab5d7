//! Runs the commands of the guides for control-plane hosts, on machines that boot a real systemd.

use std::io::{BufRead, BufReader, Write};
use std::sync::Arc;

use hookway_e2e::objects::{self, by_service, service_with_pod};
use hookway_e2e::{
    Kubectl, Lab, Machine, Process, dns, eventually, full_test, guide_block, holds, repository_file, under_load,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::json;

use crate::support::{CREATE, assert_has, closed_worker, containers, mutating, serve, start_webhook};

const HARD_WAY: &str = "docs/guides/hard-way.md";
const KUBEADM: &str = "docs/guides/kubeadm.md";
const KONNECTIVITY: &str = "docs/guides/konnectivity.md";

#[test]
#[ignore = "needs root, for systemd"]
fn three_hard_way_hosts_install_under_a_webhook_that_refuses_every_write() {
    full_test(|lab| {
        let hosts = [0, 1, 2].map(|number| Machine::boot(lab, lab.control_plane_host(number)));
        let apis = hosts.each_ref().map(|host| wait_until_ready(host.start_api_server(lab, &[])));
        let worker = worker_with_webhook(lab, &hosts[0], &apis[0], "/var/lib/kubelet/kubeconfig");
        apis[0].apply(&objects::webhook_on_everything("*/*", &by_service(&lab.pki, "hook", "/validate")));
        let write = |api: &Kubectl| api.run("-n demo create secret generic probe --dry-run=server").map(drop);
        std::thread::scope(|scope| {
            for api in &apis {
                scope.spawn(move || eventually("writes to fail", || holds(write(api), Result::is_err)));
            }
        });
        let before = hosts.each_ref().map(Machine::files);
        let copy_admin_kubeconfig =
            |number: usize| hosts[number].sh(&format!("cp {} admin.kubeconfig", apis[number].kubeconfig));

        // The first install waits, because writes fail until the worker has run the command that it prints.
        copy_admin_kubeconfig(0);
        let mut first =
            Process::spawn("hookway-install", &mut hosts[0].command(&guide_block(HARD_WAY, "Control-plane hosts", 0)));
        first.wait_for_log("\nEOF\n");
        assert_has(&hosts[0].sh("stat -c %a /etc/hookway/kubeconfig; cat /etc/hookway/kubeconfig"), "600\n{");
        let printed = first.log();
        assert_has(
            &worker.sh(&printed[printed.find("sudo ./hookway install agent").unwrap()..]),
            "hookway-agent is ready",
        );
        assert!(first.wait().success(), "{}", first.log());
        for number in [1, 2] {
            copy_admin_kubeconfig(number);
            assert_has(&hosts[number].follow(HARD_WAY, "Control-plane hosts", 0), "0 errors");
        }
        let ca_fingerprint =
            |host: &Machine| host.sh("hookway status -o json | grep -o '\"ca\": *\"[0-9a-f]*\"' | head -1");
        for (host, api) in hosts.iter().zip(&apis) {
            write(api).unwrap();
            assert_eq!(ca_fingerprint(host), ca_fingerprint(&hosts[0]));
            host.sh(&format!(
                "! grep -r client-key /etc/hookway; test ! -e /var/lib/hookway/first-ca; \
                 grep -q {}:6443 /etc/hookway/kubeconfig",
                host.host.ip
            ));
        }
        assert!(!worker.follow(HARD_WAY, "Workers", 0).contains("start"), "a repeat changes nothing");
        eventually("a clean verdict", || hosts[2].try_sh(&guide_block(HARD_WAY, "Workers", 1)));

        let old_ca = ca_fingerprint(&hosts[0]);
        under_load(
            || apis.iter().try_for_each(write),
            || hosts[2].sh("hookway certs rotate --kubeconfig admin.kubeconfig"),
        );
        eventually("one new CA", || {
            holds(hosts.each_ref().map(ca_fingerprint), |all| all.iter().all(|one| *one == all[0] && *one != old_ca))
        });

        // Only the last uninstall removes the injector's registration.
        for number in [2, 1, 0] {
            let is_registered = || apis[0].run("get mutatingwebhookconfiguration hookway-injector").is_ok();
            assert!(is_registered());
            copy_admin_kubeconfig(number);
            hosts[number].sh("hookway uninstall --kubeconfig admin.kubeconfig");
            assert_eq!((is_registered(), hosts[number].files()), (number > 0, before[number].clone()));
        }
        assert_eq!(apis[0].must("-n hookway-system get secrets,roles -o name"), "secret/hookway-ca");
    });
}

#[test]
#[ignore = "needs root, for systemd"]
fn the_hard_way_guide_goes_on_to_ingress_and_an_aggregated_api() {
    full_test(|lab| {
        let host = Machine::boot(lab, lab.control_plane_host(0));
        let api = wait_until_ready(host.start_api_server(lab, &[]));
        let worker = worker_with_webhook(lab, &host, &api, "/var/lib/kubelet/kubeconfig");
        host.sh(&format!("cp {} admin.kubeconfig", api.kubeconfig));
        host.follow(HARD_WAY, "Control-plane hosts", 0);

        // The installer refuses a kubeconfig that the agent could not read, and prints the command that fixes it.
        worker.sh("chmod 600 /var/lib/kubelet/kubeconfig; chown 1000 /var/lib/kubelet/kubeconfig");
        let refusal = worker.try_sh(&guide_block(HARD_WAY, "Workers", 0)).unwrap_err();
        worker.sh(refusal.split_once("; run: ").unwrap().1.lines().next().unwrap());
        worker.follow(HARD_WAY, "Workers", 0);

        // ingress-nginx registers with no caBundle, and a Job patches one in later.
        let unbundled = json!({"service": {"namespace": "demo", "name": "hook", "path": "/validate"}});
        api.apply(
            &objects::admission_webhook("Validating", "ingresses", &unbundled)
                .replace(r#""apiGroups":[""]"#, r#""apiGroups":["networking.k8s.io"]"#),
        );
        let ingress =
            |name: &str| api.run(&format!("-n demo create ingress {name} --rule=a.test/=web:80 --dry-run=server"));
        let fails_with = |text: &'static str| {
            move |result: &Result<String, String>| result.as_ref().is_err_and(|error| error.contains(text))
        };
        eventually("the call to reach the webhook", || holds(ingress("web"), fails_with("unknown authority")))
            .unwrap_err();
        let patch = json!([{"op": "add", "path": "/webhooks/0/clientConfig/caBundle", "value": lab.pki.bundle()}]);
        api.must(&format!("patch validatingwebhookconfiguration ingresses --type json -p {patch}"));
        eventually("an Ingress", || ingress("web"));
        assert_has(&ingress("forbidden").unwrap_err(), "hook says no");

        let metrics =
            objects::api_service(&lab.pki, "metrics").replace("v1.metrics.lab.test", "v1beta1.metrics.k8s.io");
        let metrics = metrics
            .replace("metrics.lab.test", "metrics.k8s.io")
            .replace(r#""version":"v1""#, r#""version":"v1beta1""#);
        api.apply(&(service_with_pod("metrics", "10.32.0.51", "10.244.1.8") + &metrics));
        assert_has(&host.try_sh(&guide_block(HARD_WAY, "Workers", 1)).unwrap_err(), "aggregation-flags");
        host.follow(HARD_WAY, "Aggregated APIs", 0);
        host.follow(HARD_WAY, "Aggregated APIs", 1);
        let get_ca = "-n kube-system get configmap extension-apiserver-authentication \
                      -o jsonpath={.data.requestheader-client-ca-file}";
        let ca =
            eventually("the front proxy's CA", || holds(api.run(get_ca).unwrap_or_default(), |pem| !pem.is_empty()));
        serve_authenticated(lab, &worker, &ca);
        assert_eq!(
            eventually("the aggregated API", || host.try_sh(&guide_block(HARD_WAY, "Aggregated APIs", 2))),
            r#"{"caller":"admin"}"#
        );
    });
}

#[test]
#[ignore = "needs root, for systemd"]
fn restarts_and_upgrades_fail_no_call_and_names_resolve_while_stopped() {
    full_test(|lab| {
        let host = Machine::boot(lab, lab.control_plane_host(0));
        let api = wait_until_ready(host.start_api_server(lab, &[]));
        let worker = worker_with_webhook(lab, &host, &api, "/var/lib/kubelet/kubeconfig");
        let _upstream = dns::Upstream::start(&worker.host, "10.0.0.21");
        let install = format!("./hookway install host --kubeconfig {}", api.kubeconfig);
        host.sh(&install);
        worker.sh("./hookway install agent");
        for (machine, unit) in [(&host, "hookway"), (&worker, "hookway-agent")] {
            assert_eq!(
                machine.sh(&format!(
                    "SYSTEMD_UNIT_PATH=/etc/systemd/system systemd-analyze verify --man=no {unit}.service 2>&1"
                )),
                ""
            );
        }
        let logger = std::fs::read_to_string(repository_file("deploy/sidecars/logger.yaml")).unwrap();
        api.apply(
            &(mutating(lab, "hook")
                + &crate::support::config_map("hookway-system", "logger", "hookway.dev/sidecar=true", &logger)),
        );

        let expect = |result: Result<String, String>, wanted: &str| {
            holds(result, |result| result.as_deref() == Ok(wanted)).map(drop).map_err(|seen| format!("{seen:?}"))
        };
        let call = || {
            expect(api.run(CREATE), "hook")?;
            expect(containers(&api, Some("logger")), "app logger")?;
            expect(Ok(dns::over_udp(&host.host, "hook.demo.svc.", "A")), "NoError 10.32.0.50")
        };
        eventually("every call to work", call);
        let main_pid = || host.sh("systemctl show --property MainPID hookway");
        let first_pid = main_pid();
        assert!(!host.sh(&install).contains("write /") && main_pid() == first_pid, "a repeat changes nothing");
        under_load(call, || {
            host.sh("systemctl restart hookway");
            assert_has(
                &host.sh(&format!("cp hookway newer; echo >> newer; {}", install.replace("./hookway", "./newer"))),
                "restart hookway",
            );
            assert_has(&worker.sh("./newer install agent"), "restart hookway-agent");
        });

        // systemd's file descriptor store keeps the old listener open until a process with the new settings closes it.
        host.sh("echo 'admin-listen: 0.0.0.0:15020' >> /etc/hookway/config.yaml; systemctl restart hookway");
        host.host.connect("10.0.0.10:15020").unwrap();
        assert_has(&host.sh("getent hosts hook.demo.svc; getent ahostsv4 example.test"), "10.32.0.50");
        assert_has(&host.sh("systemctl stop hookway; timeout 2 getent ahostsv4 other.example.test"), "10.0.0.21");

        // A start that fails takes Hookway out of the resolver, and does not stop an uninstall.
        host.sh("echo 'no-such-key: 1' >> /etc/hookway/config.yaml");
        assert_has(&host.try_sh(&format!("{install} --capture webhooks")).unwrap_err(), "did not start");
        assert_eq!(host.sh("grep ^nameserver /etc/resolv.conf"), "nameserver 10.0.0.21");
        host.sh(&format!("./hookway uninstall --purge --kubeconfig {}; test ! -e /etc/hookway", api.kubeconfig));
        assert!(api.run("get mutatingwebhookconfiguration hookway-injector").is_err());
    });
}

#[test]
#[ignore = "needs root, for systemd"]
fn the_kubeadm_guide_keeps_loopback_from_pods() {
    full_test(|lab| {
        let host = Machine::boot(lab, lab.control_plane_host(0));
        let api = wait_until_ready(host.start_api_server(lab, &[]));
        let worker = worker_with_webhook(lab, &host, &api, "/etc/kubernetes/kubelet.conf");
        let manifest = json!({"spec": {"containers": [{"command": ["kube-apiserver"]}]}});
        host.sh(&format!(
            "install -D {} /etc/kubernetes/admin.conf; mkdir /etc/kubernetes/manifests; \
             echo '{manifest}' > /etc/kubernetes/manifests/kube-apiserver.yaml",
            api.kubeconfig
        ));
        api.apply(&mutating(lab, "hook"));
        let before = [&host, &worker].map(Machine::files);

        assert_has(&host.try_sh(&guide_block(KUBEADM, "Install", 0)).unwrap_err(), "connect-timeout");
        assert_has(&host.follow(KUBEADM, "Install", 1), "crictl stopp");
        worker.follow(KUBEADM, "Install", 2);
        assert_eq!(eventually("the webhook", || api.run(CREATE)), "hook");
        assert_eq!(host.sh("grep ^nameserver /etc/resolv.conf"), "nameserver 10.0.0.10\nnameserver 10.0.0.21");
        assert_has(&host.sh("getent hosts hook.demo.svc"), "10.32.0.50");

        for (machine, files_before) in [&host, &worker].into_iter().zip(before) {
            machine.follow(KUBEADM, "Remove", 0);
            assert_eq!(machine.files(), files_before);
        }
    });
}

#[test]
#[ignore = "needs root, for systemd"]
fn the_konnectivity_guide_moves_an_api_server_to_the_egress_socket() {
    full_test(|lab| {
        let host = Machine::boot(lab, lab.control_plane_host(0));
        let our_config = std::fs::read_to_string(repository_file("deploy/egress-selector.yaml")).unwrap();
        let their_config = lab.write(
            "konnectivity.yaml",
            our_config.replace("HTTPConnect", "GRPC").replace("hookway/egress", "konnectivity"),
        );
        let api =
            wait_until_ready(host.start_api_server(lab, &[&format!("--egress-selector-config-file={their_config}")]));
        let worker = worker_with_webhook(lab, &host, &api, "/etc/kubernetes/kubelet.conf");
        host.sh(&format!("install -D {} /etc/kubernetes/admin.conf", api.kubeconfig));

        assert_has(
            &host.follow(KONNECTIVITY, "Install beside it", 0),
            &format!("in place of the one that names {their_config}"),
        );
        worker.follow(KONNECTIVITY, "Install beside it", 1);
        api.apply(&mutating(lab, "hook"));
        host.follow(KONNECTIVITY, "Switch", 0);
        eventually("the webhook", || holds(api.run(CREATE), |result| result.as_deref() == Ok("hook"))).unwrap();
        host.follow(KONNECTIVITY, "Switch", 1);

        assert_has(
            &host.sh("hookway uninstall --purge"),
            "warning: the API server still points at Hookway's egress socket",
        );
        assert_eq!(host.sh("ls /etc/hookway"), "egress-selector.yaml");
        assert_eq!(api.must("-n hookway-system get secrets,configmaps -o name"), "");
    });
}

fn wait_until_ready(api: Kubectl) -> Kubectl {
    eventually("the API server", || api.run("get --raw /readyz"));
    api
}

/// Boots a worker that no control-plane host can reach. It runs the pod of the Service `demo/hook`, and has a kubelet's
/// credentials at the path `kubeconfig`.
fn worker_with_webhook(lab: &Lab, host: &Machine, api: &Kubectl, kubeconfig: &str) -> Machine {
    let worker = Machine::boot(lab, closed_worker(lab, 1));
    worker.sh(&format!("install -D {} {kubeconfig}", host.kubeconfig(lab, "system:node:node-1", "system:nodes")));
    start_webhook(lab, &worker.host, "hook", "10.244.1.7:9443");
    let service = service_with_pod("hook", "10.32.0.50", "10.244.1.7");
    api.run_on("create", &(objects::namespace("demo") + &objects::node(&worker.host) + &service)).unwrap();
    worker
}

/// Starts an aggregated API that replies with the name of its caller.
///
/// Like metrics-server, it trusts the header `X-Remote-User` only from a client whose certificate was issued by `ca`,
/// the front proxy's CA.
fn serve_authenticated(lab: &Lab, worker: &Machine, ca: &str) {
    let identity = lab.pki.issue("metrics", None, &["metrics.demo.svc"]);
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(ca.as_bytes()).unwrap()).unwrap();
    let clients =
        rustls::server::WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap();
    let builder = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let certificate = CertificateDer::from_pem_file(identity.certificate_file).unwrap();
    let key = PrivateKeyDer::from_pem_file(identity.key_file).unwrap();
    let config = Arc::new(builder.with_client_cert_verifier(clients).with_single_cert(vec![certificate], key).unwrap());
    serve(&worker.host, "10.244.1.8:9443", move |stream| {
        let mut stream = rustls::StreamOwned::new(rustls::ServerConnection::new(config.clone()).unwrap(), stream);
        let lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let body = json!({"caller": head.iter().find_map(|line| line.strip_prefix("X-Remote-User: "))}).to_string();
        write!(
            stream,
            "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: application/json\r\n\
             Content-Length: {}\r\n\r\n{body}",
            body.len()
        )
    });
}
