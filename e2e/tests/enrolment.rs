//! Which clients may enrol as an agent, and which are refused.

use std::io::{BufRead, BufReader, Write};
use std::sync::Arc;

use hookway_e2e::Inbound::EgressSocket;
use hookway_e2e::{ApiServer, ApiServerOptions, Hookway, Host, Lab, Pki, eventually, holds, objects, test, within};
use rustls::{ClientConnection, StreamOwned};
use serde_json::json;

use crate::support::{SERVICE, ask, assert_has, assert_reset, beside, closed_worker, serve_name};

#[test]
fn an_agent_without_a_good_certificate_is_refused_with_the_reason() {
    test(|lab| {
        let ours = Pki::new("operator");
        let foreign = Pki::new("foreign");
        lab.write("ca/ca.crt", ours.pems().0);
        lab.write("ca/ca.key", ours.pems().1);
        let (api, worker, gateway) = cluster(lab, &format!("--ca-dir {}", lab.path("ca")));
        let by_kubeconfig = |identity| format!("--kubeconfig {}", lab.kubeconfig_of(&api.host, &identity));
        let kubelet =
            |pki: &Pki, node: &str| by_kubeconfig(pki.issue(&format!("system:node:{node}"), Some("system:nodes"), &[]));
        let user = lab.pki.issue("alice", Some("system:masters"), &[]);

        let expired =
            "its certificate is valid from 1975-01-01T00:00:00Z to 2020-01-01T00:00:00Z, and this host's clock says";
        let untrusted = "its certificate is from a CA that is not trusted here";
        for ((credentials, reason), number) in [
            (by_kubeconfig(lab.pki.issue_expired("node-1")), expired),
            (kubelet(&foreign, "node-1"), untrusted),
            (
                by_kubeconfig(lab.pki.issue("alice", Some("system:masters"), &[])),
                r#"is for "alice", which is not a kubelet"#,
            ),
            (by_kubeconfig(lab.pki.issue("system:node:node-1", None, &[])), "which is not a kubelet"),
            (kubelet(&lab.pki, "node-9"), "there is no Node node-9"),
            (kubelet(&lab.pki, "node-1") + " --node-name node-2", "node-1 claims to be node-2"),
            // These skip enrolment, and go straight for a tunnel.
            (ours.issue_expired("node-1").flags(), expired),
            (foreign.issue_agent("node-1").flags(), untrusted),
            (user.flags(), untrusted),
            (ours.issue("alice", None, &[]).flags(), "its certificate is not for spiffe://cluster.local/node/NAME"),
        ]
        .into_iter()
        .zip(1..)
        {
            let flags = format!(
                "--role agent --server 10.0.0.10 --ca-file {} {credentials} {}",
                ours.ca_file,
                beside(lab, number)
            );
            Hookway::start(&worker, &flags).wait_until_unready(reason);
            gateway.wait_for_log(reason);
        }

        for (protocol, request) in [("hookway-tunnel/1", ""), ("hookway-enrol/1", "{\"request\": \"\"}\n")] {
            let mut anonymous = Arc::unwrap_or_clone(Pki::client_trusting(&ours.ca_file));
            anonymous.alpn_protocols = vec![protocol.into()];
            let tls = ClientConnection::new(anonymous.into(), "hookway-gateway".try_into().unwrap()).unwrap();
            let mut stream = StreamOwned::new(tls, worker.connect("10.0.0.10:15443").unwrap());
            let mut verdict = String::new();
            stream.write_all(request.as_bytes()).and_then(|()| BufReader::new(stream).read_line(&mut verdict)).unwrap();
            assert_has(&verdict, "it sent no certificate");
        }
        gateway.wait_for_log("refused an agent: it sent no certificate");
        assert!(!gateway.log().contains("an agent connected"));

        let flags =
            format!("--role agent --server 10.0.0.10 --ca-file {} {}", foreign.ca_file, kubelet(&lab.pki, "node-1"));
        // An agent also trusts the roots that are published in its namespace, so this one gets a namespace with none.
        Hookway::start(&worker, &format!("{flags} --namespace demo")).wait_until_unready(untrusted);
    });
}

#[test]
fn a_token_enrols_only_the_node_of_its_own_live_pod() {
    test(|lab| {
        let (api, worker, gateway) = cluster(lab, "");
        api.kubectl.must("-n hookway-system create serviceaccount other");
        for (name, account) in [("agent", "hookway-agent"), ("gone", "hookway-agent"), ("other", "other")] {
            let containers = json!([{"name": "a", "image": "a"}]);
            let spec = json!({"nodeName": "node-1", "serviceAccountName": account, "containers": containers});
            let metadata = json!({"name": name, "namespace": "hookway-system"});
            api.kubectl.apply(&objects::document(
                &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}),
            ));
        }
        let token =
            |account: &str, flags: &str| api.kubectl.must(&format!("-n hookway-system create token {account} {flags}"));
        let bound = |pod: &str, audience: &str| {
            format!("--audience {audience} --bound-object-kind Pod --bound-object-name {pod}")
        };
        let good = token("hookway-agent", &bound("agent", "hookway"));
        let orphaned = token("hookway-agent", &bound("gone", "hookway"));
        api.kubectl.must("-n hookway-system delete pod gone --force");
        let forged = format!("{}.{}", orphaned.rsplit_once('.').unwrap().0, good.rsplit_once('.').unwrap().1);
        let roots = || api.kubectl.run(r"-n hookway-system get configmap hookway-roots -o jsonpath={.data.ca\.crt}");
        let roots = lab.write("roots.crt", eventually("the roots", roots));
        let start = |token: &str, flags: &str| {
            let file = lab.write("token", format!("{token}\r\n"));
            Hookway::start(
                &worker,
                &format!("--role agent --server 10.0.0.10 --ca-file {roots} --token-file {file} {flags}"),
            )
        };

        for (token, flags, reason) in [
            (token("hookway-agent", &bound("agent", "vault")), "", "its token is not for the audience hookway"),
            (
                token("other", &bound("other", "hookway")),
                "",
                "its token is for system:serviceaccount:hookway-system:other, not",
            ),
            (token("hookway-agent", "--audience hookway"), "", "its token is not bound to a pod"),
            (orphaned, "", "its token is for the pod gone, which is gone"),
            (forged, "", "its token was not signed by this cluster"),
            (good.clone(), "--node-name node-2", "node-1 claims to be node-2"),
        ] {
            start(&token, flags).wait_until_unready(reason);
            gateway.wait_for_log(reason);
            assert!(!gateway.log().contains(&token[token.len() - 30..]));
        }
        let agent = start(&good, "").ready();
        assert_eq!((gateway.agents(), &agent.status()["agent"]["node"]), (vec!["node-1".into()], &json!("node-1")));
    });
}

#[test]
fn deleting_a_node_closes_its_tunnel_and_keeps_it_out() {
    test(|lab| {
        let (api, worker, gateway) = cluster(lab, "");
        serve_name(&worker, "10.244.1.7:9443", "pod");
        api.kubectl.apply(&objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7"));
        let agent = lab.agent(&worker, &api, "").ready();
        let open = eventually("the Service", || gateway.dial(EgressSocket, SERVICE));
        ask(&open).unwrap();

        api.kubectl.must("delete node node-1");
        within(5, "the tunnel to close", || holds(gateway.agents(), Vec::is_empty));
        assert_reset(&open);
        agent.wait_until_unready("there is no Node node-1");
    });
}

fn cluster(lab: &Lab, flags: &str) -> (ApiServer, Host, Hookway) {
    let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
    let worker = closed_worker(lab, 1);
    api.kubectl.run_on("create", &(objects::node(&worker) + &objects::node(&lab.worker(2)))).unwrap();
    let gateway = lab.hookway(&api.host, &format!("--role proxy {flags}")).ready();
    (api, worker, gateway)
}
