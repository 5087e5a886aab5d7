//! Runs the commands of the hard-way guide, on the machines of [`HardWay`], which boot a real systemd.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::sync::Arc;

use hookway_e2e::objects::{self, by_service, service_with_pod};
use hookway_e2e::{HardWay, Kubectl, Lab, Machine, Process, eventually, full_test, guide_block, holds, under_load};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::json;

use crate::support::{assert_has, serve, start_webhook};

const HARD_WAY: &str = "docs/guides/hard-way.md";

#[test]
#[ignore = "needs root, for systemd"]
fn three_hard_way_hosts_install_under_a_webhook_that_refuses_every_write() {
    full_test(|lab| {
        let cluster = HardWay::new(lab);
        let hosts = [0, 1, 2].map(|number| cluster.start_server(number));
        let apis = hosts.each_ref().map(|host| cluster.kubectl(host));
        let worker = worker_with_webhook(lab, &cluster, &apis[0]);
        apis[0].apply(&objects::webhook_on_everything("*/*", &by_service(&lab.pki, "hook", "/validate")));
        let write = |api: &Kubectl| api.run("-n demo create secret generic probe --dry-run=server").map(drop);
        std::thread::scope(|scope| {
            for api in &apis {
                scope.spawn(move || eventually("writes to fail", || holds(write(api), Result::is_err)));
            }
        });
        let before = hosts.each_ref().map(Machine::files);

        // The first install waits, because writes fail until the worker has run the command that it prints.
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
        // The doctor that ends an install asks every API server, so it names the one that is still to do.
        assert_has(&hosts[1].follow(HARD_WAY, "Control-plane hosts", 0), "10.0.0.12");
        assert_has(&hosts[2].follow(HARD_WAY, "Control-plane hosts", 0), "0 errors");
        let ca_fingerprint =
            |host: &Machine| host.sh("hookway status -o json | grep -o '\"ca\": *\"[0-9a-f]*\"' | head -1");
        for (host, api) in hosts.iter().zip(&apis) {
            write(api).unwrap();
            assert_eq!(ca_fingerprint(host), ca_fingerprint(&hosts[0]));
            host.sh("if grep -r client-key /etc/hookway; then exit 1; fi; test ! -e /var/lib/hookway/first-ca");
            host.sh("grep -q https://127.0.0.1:6443 /etc/hookway/kubeconfig");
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
            hosts[number].sh("hookway uninstall --kubeconfig admin.kubeconfig");
            assert_eq!((is_registered(), hosts[number].files()), (number > 0, before[number].clone()));
        }
        assert_eq!(apis[0].must("-n hookway-system get secrets,roles -o name"), "secret/hookway-ca");
    });
}

#[test]
#[ignore = "needs root, for systemd"]
fn the_hard_way_guide_goes_on_to_ingress_an_aggregated_api_and_logs() {
    full_test(|lab| {
        let cluster = HardWay::new(lab);
        let host = cluster.start_server(0);
        let api = cluster.kubectl(&host);
        let worker = worker_with_webhook(lab, &cluster, &api);
        host.follow(HARD_WAY, "Control-plane hosts", 0);

        // The installer refuses a kubeconfig that the agent could not read, and prints the command that fixes it.
        worker.sh("chmod 600 /var/lib/kubelet/kubeconfig; chown 1000 /var/lib/kubelet/kubeconfig");
        let refusal = worker.try_sh(&guide_block(HARD_WAY, "Workers", 0)).unwrap_err();
        worker.sh(refusal.split_once("; run: ").unwrap().1.lines().next().unwrap());
        worker.follow(HARD_WAY, "Workers", 0);

        // On a worker, the doctor finds a stopped agent without a kubeconfig.
        worker.sh("systemctl stop hookway-agent");
        let report: serde_json::Value = serde_json::from_str(&worker.sh("! hookway doctor -o json")).unwrap();
        worker.sh(report["findings"][0]["fix"].as_str().unwrap());
        assert_has(&eventually("the agent", || worker.try_sh("hookway doctor")), "has a tunnel to");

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
        api.apply(&(service_with_pod("metrics", "10.0.0.51", "10.244.1.8") + &metrics));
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

        serve_logs(&cluster, &worker, &api);
        let logs = || api.run("-n demo logs web --request-timeout=3s");
        logs().unwrap_err();
        host.follow(HARD_WAY, "If `kubectl logs` times out", 0);
        host.follow(HARD_WAY, "If `kubectl logs` times out", 1);
        assert_eq!(eventually("the pod's log", logs), "a line of the log");
        eventually("an Ingress through the egress socket", || ingress("web"));
    });
}

/// Boots the worker, which runs the pod of the Service `demo/hook`.
fn worker_with_webhook(lab: &Lab, cluster: &HardWay, api: &Kubectl) -> Machine {
    let worker = cluster.start_worker();
    start_webhook(lab, &worker.host, "hook", "10.244.1.7:9443");
    // The kubelet reports its host name too. The API server prefers that, and its certificate has no address.
    let node = objects::node(&worker.host)
        .replace(r#""addresses":["#, r#""addresses":[{"type":"Hostname","address":"node-1"},"#);
    let service = service_with_pod("hook", "10.0.0.50", "10.244.1.7");
    api.run_on("create", &(objects::namespace("demo") + &node + &service)).unwrap();
    worker
}

/// Creates the pod `demo/web` on the worker, and serves its log on the kubelet's port with the kubelet's certificate.
fn serve_logs(cluster: &HardWay, worker: &Machine, api: &Kubectl) {
    api.must(r#"-n demo run web --image=web --overrides={"spec":{"nodeName":"node-1"}}"#);
    let config = cluster.kubelet.server_config();
    serve(&worker.host, "10.0.0.21:10250", move |stream| reply(&config, stream, |_| "a line of the log".into()));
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
    let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let certificate = CertificateDer::from_pem_file(identity.certificate_file).unwrap();
    let key = PrivateKeyDer::from_pem_file(identity.key_file).unwrap();
    let config = Arc::new(builder.with_client_cert_verifier(clients).with_single_cert(vec![certificate], key).unwrap());
    serve(&worker.host, "10.244.1.8:9443", move |stream| {
        reply(&config, stream, |head| {
            json!({"caller": head.iter().find_map(|line| line.strip_prefix("X-Remote-User: "))}).to_string()
        })
    });
}

/// Answers one HTTPS request. `body` makes the reply from the lines of the request's head.
fn reply(config: &Arc<ServerConfig>, stream: TcpStream, body: impl Fn(&[String]) -> String) -> io::Result<()> {
    let mut stream = rustls::StreamOwned::new(rustls::ServerConnection::new(config.clone()).unwrap(), stream);
    let lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
    let body = body(&lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>());
    write!(
        stream,
        "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}
