//! An operator's own CA, in the forms that companies' CAs have. The API server and openssl judge what Hookway issues.

use std::fs;

use hookway_e2e::{
    ApiServer, ApiServerOptions, CertificateSpec, Hookway, Identity, Lab, eventually, holds, objects, output,
    repository_file, test,
};

use crate::support::{Tunnel, assert_has, beside, closed_worker, containers};

const CA: &str = "basicConstraints=critical,CA:TRUE\n";

#[test]
fn every_form_of_ca_issues_certificates_that_verify() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let worker = closed_worker(lab, 1);
        api.kubectl.run_on("create", &objects::node(&worker)).unwrap();
        let plain = CertificateSpec::new("/CN=Office CA", CA);
        let root = CertificateSpec::new("/DC=example/CN=Root", CA).self_signed();
        let expired = CertificateSpec { issued: "-2y", ..plain }.self_signed();
        let renewed = CertificateSpec { key: &format!("-key {}", expired.key_file), ..plain }.self_signed();
        let with =
            |extensions: &str| CertificateSpec { extensions: &format!("{CA}{extensions}"), ..plain }.self_signed();
        let named = |subject, string_mask, key| CertificateSpec { subject, string_mask, key, ..plain }.self_signed();
        let cases = [
            ("repeated attributes", named("/DC=example/DC=office/OU=a/OU=b/CN=CA", "utf8only", "-newkey rsa:2048")),
            ("a multi-valued RDN", named("/O=Office+OU=IT/CN=CA", "utf8only", "-newkey ed25519")),
            (
                "printable, teletex and BMP strings",
                named("/OU=IT/O=Büro/CN=認証局", "default", "-newkey ec -pkeyopt ec_paramgen_curve:P-384"),
            ),
            (
                "the subject of our leaves",
                named("/CN=hookway", "utf8only", "-newkey ec -pkeyopt ec_paramgen_curve:P-521"),
            ),
            ("no key identifier", with("subjectKeyIdentifier=none\nauthorityKeyIdentifier=none")),
            (
                "its own key identifier, and name constraints",
                with(
                    "subjectKeyIdentifier=0a:0b:0c\nnameConstraints=critical,permitted;DNS:hookway-gateway,\
                     permitted;DNS:localhost,permitted;IP:127.0.0.0/255.0.0.0",
                ),
            ),
            ("version 1", CertificateSpec { extensions: "", ..plain }.self_signed()),
            ("an intermediate", plain.signed_by(&root).followed_by(&root)),
            ("an expired certificate before its renewal", expired.followed_by(&renewed)),
        ];
        for ((form, ca), number) in cases.iter().zip(1..) {
            eprintln!("a CA with {form}");
            let mut hookway = start(lab, &api, ca, "injector,proxy").ready();
            eventually(form, || holds(containers(&api.kubectl, Some("logger")), Result::is_ok)).unwrap();
            let anchor = if *form == "an intermediate" { &root } else { ca };
            api.host.sh(&format!(
                "openssl s_client -connect 127.0.0.1:9443 -verify_return_error -CAfile {} < /dev/null",
                anchor.certificate_file
            ));
            lab.agent(&worker, &api, &beside(lab, number)).ready().kill();
            hookway.kill();
            api.kubectl.must("-n hookway-system delete configmap/hookway-roots lease/gateway-cp-0");
        }
    });
}

#[test]
fn a_ca_whose_certificates_the_api_server_refuses_is_not_ready() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        for (extensions, reason, symptom) in [
            ("nameConstraints=permitted;DNS:example.com", r#"do not allow "localhost""#, "not permitted by any"),
            ("extendedKeyUsage=clientAuth", "lacks serverAuth", "incompatible key usage"),
            ("keyUsage=cRLSign", "lacks keyCertSign", "parent certificate cannot sign"),
            ("1.2.3.4=critical,ASN1:NULL", "critical extension 1.2.3.4", "unhandled critical extension"),
        ] {
            let ca = CertificateSpec::new("/CN=Office CA", &format!("{CA}{extensions}")).self_signed();
            let mut hookway = start(lab, &api, &ca, "injector");
            hookway.wait_until_unready(reason);
            let is_refused = |result: &Result<String, String>| result.as_ref().is_err_and(|e| e.contains(symptom));
            eventually(symptom, || holds(containers(&api.kubectl, Some("logger")), is_refused)).unwrap_err();
            hookway.kill();
        }
    });
}

#[test]
fn a_ca_that_rules_out_the_tunnel_replaces_no_good_one() {
    test(|lab| {
        let Tunnel { gateway, agent, .. } = Tunnel::start(lab, "", "");
        let in_use = || gateway.status()["certificates"]["ca"].clone();
        let good = in_use();
        let originals = ["ca/ca.crt", "ca/ca.key"].map(|name| (name, fs::read(lab.path(name)).unwrap()));
        let limited = |constraint: &str| {
            CertificateSpec::new("/CN=Office CA", &format!("{CA}nameConstraints=permitted;{constraint}")).self_signed()
        };

        store(lab, "ca/ca", &limited("DNS:example.com"));
        gateway.wait_for_log("agents would refuse the gateway, since the CA's name constraints do not allow");
        store(lab, "ca/ca", &limited("URI:example.com"));
        gateway.wait_for_log("the gateway would refuse agents, since the CA's name constraints do not allow");
        for (name, content) in originals {
            lab.write(name, content);
        }
        store(lab, "ca/next", &limited("DNS:example.com"));
        gateway.wait_for_log("because with its next.crt agents would refuse the gateway");
        assert_eq!(in_use(), good);
        for process in [&gateway, &agent] {
            assert_eq!(process.get("/readyz").unwrap().status, 200);
        }
    });
}

#[test]
fn a_given_certificate_from_another_ca_than_the_given_one_is_not_ready() {
    test(|lab| {
        let leaf = CertificateSpec::new("/CN=injector", "subjectAltName=IP:127.0.0.1");
        let given = leaf.signed_by(&CertificateSpec::new("/CN=Office CA", CA).self_signed()).flags();
        let world = lab.write("world.yaml", objects::service("hook", &["10.96.0.50"]));
        let flags = format!("--role injector --manifests {world} {given} --ca-file {}", lab.pki.ca_file);
        Hookway::start(&lab.control_plane_host(0), &flags).wait_until_unready(
            "API servers would refuse the injector, since its certificate is from a CA that is not",
        );
    });
}

#[test]
fn a_weak_ca_key_is_refused_with_the_sizes_that_work() {
    test(|lab| {
        let weak = CertificateSpec { key: "-newkey rsa:1024", ..CertificateSpec::new("/CN=Office CA", CA) };
        store(lab, "ca/ca", &weak.self_signed());
        let status = format!("certs status --ca-dir {}", lab.path("ca"));
        let refusal = output(&mut Hookway::command(&lab.control_plane_host(0), &status)).unwrap_err();
        assert_has(&refusal, "ca.key is not an unencrypted PEM key of type RSA (2048 to 8192 bits)");
    });
}

#[test]
fn the_egress_listener_and_the_injector_take_clients_that_go_would() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let ca = CertificateSpec::new("/DC=example/DC=office", CA).self_signed();
        store(lab, "ca/egress/ca", &ca);
        store(lab, "ca/ca", &ca);
        let flags = format!(
            "--role proxy,injector --manifests {} --ca-dir {} --egress-listen 127.0.0.1:8131 --injector-client-ca {}",
            lab.write("world.yaml", objects::service("hook", &["10.96.0.50"])),
            lab.path("ca"),
            ca.certificate_file
        );
        let hookway = Hookway::start(&host, &flags).ready();
        for (extensions, is_accepted) in [("", true), (CA, true), ("extendedKeyUsage=serverAuth", false)] {
            let Identity { certificate_file, key_file } = CertificateSpec::new("/CN=api", extensions).signed_by(&ca);
            for (port, version) in [(8131, "1.2"), (8131, "1.3"), (9443, "1.3")] {
                let reply = host.try_sh(&format!(
                    "curl -sS --tls-max {version} --cacert {} --cert {certificate_file} --key {key_file} \
                     https://127.0.0.1:{port}/",
                    ca.certificate_file
                ));
                assert_eq!(reply.is_ok(), is_accepted, "{extensions:?} at {port} with TLS {version}: {reply:?}");
            }
        }
        hookway
            .wait_for_log("refused an egress client: its certificate has an extended key usage that lacks clientAuth");
    });
}

fn start(lab: &Lab, api: &ApiServer, ca: &Identity, roles: &str) -> Hookway {
    store(lab, "ca/ca", ca);
    let sidecars = repository_file("deploy/sidecars");
    lab.hookway(&api.host, &format!("--role {roles} --ca-dir {} --sidecar-dir {sidecars}", lab.path("ca")))
}

/// Copies a CA to the lab's files `STEM.crt` and `STEM.key`.
fn store(lab: &Lab, stem: &str, ca: &Identity) {
    lab.write(&format!("{stem}.crt"), ca.pem());
    lab.write(&format!("{stem}.key"), fs::read(&ca.key_file).unwrap());
}
