//! A kubelet's certificate enrols its agent exactly if the API server takes it for that kubelet.

use hookway_e2e::{
    ApiServerOptions, CertificateSpec, Hookway, Identity, Kubectl, Lab, Pki, eventually, holds, objects, test,
};

use crate::support::{assert_has, beside, closed_worker};

const CA: &str = "basicConstraints=critical,CA:TRUE\n";
const CLIENT: &str = "extendedKeyUsage=clientAuth\n";
const KUBELET: CertificateSpec = CertificateSpec::new("/O=system:nodes/CN=system:node:node-1", CLIENT);

/// One kubelet's certificate, and the reason for which it is refused. The reason is empty if it is accepted.
type Case = (&'static str, Identity, &'static str);

#[test]
fn a_kubelet_enrols_exactly_if_the_api_server_accepts_it() {
    test(|lab| {
        let mut trusted = lab.pki.pems().0;
        let mut cases = leaves(&mut trusted);
        cases.extend(roots(&mut trusted));
        cases.extend(intermediates(&mut trusted));
        let client_ca = format!("--client-ca-file={}", lab.write("client-ca.crt", trusted));
        let host = lab.control_plane_host(0);
        let api = lab.api_server_with(&host, ApiServerOptions::default(), |command| command.arg(&client_ca));
        let worker = closed_worker(lab, 1);
        api.kubectl.run_on("create", &objects::node(&worker)).unwrap();
        let _gateway = lab.hookway(&host, &format!("--role proxy --ca-dir {} {client_ca}", lab.path("ca"))).ready();

        for ((form, identity, reason), number) in cases.iter().zip(1..) {
            let kubeconfig = lab.kubeconfig_of(&host, identity);
            let user = Kubectl::new(&worker, kubeconfig.clone()).run("auth whoami -o jsonpath={.status.userInfo}");
            let is_kubelet = user
                .as_ref()
                .is_ok_and(|user| user.contains(r#""system:node:node-1""#) && user.contains(r#""system:nodes""#));
            assert_eq!(is_kubelet, reason.is_empty(), "the API server on {form}: {user:?}");

            let agent = Hookway::start(&worker, &agent_flags(lab, &kubeconfig, number));
            if is_kubelet {
                eprintln!("enrolling with {form}");
                agent.ready();
            } else {
                eventually(form, || holds(agent.log(), |log| log.contains(reason)));
                assert!(!agent.log().contains("enrolled;"), "{form}");
            }
        }
    });
}

#[test]
fn a_weak_kubelet_key_is_refused_with_the_command_for_a_good_one() {
    test(|lab| {
        let ca = CertificateSpec::new("/CN=ca", CA).self_signed();
        let weak = CertificateSpec { key: "-newkey rsa:1024", ..KUBELET }.signed_by(&ca);
        let worker = lab.worker(1);
        lab.write("ca/ca.crt", Pki::new("gateways").pems().0);
        let mut agent = Hookway::start(&worker, &agent_flags(lab, &lab.kubeconfig_of(&worker, &weak), 1));
        assert!(!agent.wait().success());
        assert_has(&agent.log(), "openssl genrsa");
    });
}

fn agent_flags(lab: &Lab, kubeconfig: &str, number: u16) -> String {
    let roots = lab.path("ca/ca.crt");
    format!("--role agent --server 10.0.0.10 --ca-file {roots} --kubeconfig {kubeconfig} {}", beside(lab, number))
}

/// Certificates in different forms from one ordinary CA, which is added to `trusted`.
fn leaves(trusted: &mut String) -> Vec<Case> {
    let ca = CertificateSpec { key: "-newkey rsa:2048", ..CertificateSpec::new("/CN=ca", CA) }.self_signed();
    let pinned = KUBELET.self_signed();
    *trusted += &(ca.pem() + &pinned.pem());
    let with = |extensions| CertificateSpec { extensions, ..KUBELET }.signed_by(&ca);
    let named = |subject, string_mask| CertificateSpec { subject, string_mask, ..KUBELET }.signed_by(&ca);
    let signed = |flags| CertificateSpec { flags, ..KUBELET }.signed_by(&ca);
    vec![
        ("version 1", CertificateSpec { extensions: "", key: "-newkey rsa:2048", ..KUBELET }.signed_by(&ca), ""),
        ("CA:TRUE", with(CA), ""),
        ("any usage", with("extendedKeyUsage=anyExtendedKeyUsage\nkeyUsage=critical,keyEncipherment"), ""),
        ("Ed25519", CertificateSpec { key: "-newkey ed25519", ..KUBELET }.signed_by(&ca), ""),
        ("RSA-PSS", signed("-sha384 -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest"), ""),
        ("BMP strings in one RDN", named("/O=ops/O=system:nodes+CN=system:node:node-1", "MASK:0x800"), ""),
        ("a certificate that is itself trusted", pinned, ""),
        ("a later common name", named("/O=system:nodes/CN=system:node:node-1/CN=bob", "default"), "not a kubelet"),
        ("a server's usage", with("extendedKeyUsage=serverAuth"), "lacks clientAuth"),
        ("an unknown critical extension", with("1.2.3.4=critical,ASN1:NULL"), "critical extension"),
        ("SHA-1", signed("-sha1"), "SHA-1"),
        ("a future start", CertificateSpec { issued: "+2d", ..KUBELET }.signed_by(&ca), "this host's clock says"),
        ("self-signed version 1", CertificateSpec { extensions: "", ..KUBELET }.self_signed(), "not trusted"),
        (
            "a CA of the same name with another key",
            KUBELET.signed_by(&CertificateSpec::new("/CN=ca", CA).self_signed()),
            "not trusted",
        ),
    ]
}

/// Ordinary certificates from roots in different forms, which are added to `trusted`.
fn roots(trusted: &mut String) -> Vec<Case> {
    let expired = CertificateSpec { issued: "-2y", ..CertificateSpec::new("/CN=renewed", CA) }.self_signed();
    *trusted += &expired.pem();
    let mut under = |root: CertificateSpec| {
        let root = root.self_signed();
        *trusted += &root.pem();
        CertificateSpec { extensions: "subjectAltName=DNS:node-1.example.com", ..KUBELET }.signed_by(&root)
    };
    let old_key = format!("-key {}", expired.key_file);
    let permitted = format!("{CA}nameConstraints=critical,permitted;DNS:example.com");
    let excluded = format!("{CA}nameConstraints=excluded;DNS:example.com");
    let for_servers = format!("{CA}extendedKeyUsage=serverAuth");
    vec![
        ("a version 1 root", under(CertificateSpec::new("/CN=v1", "")), ""),
        ("a renewed root", under(CertificateSpec { key: &old_key, ..CertificateSpec::new("/CN=renewed", CA) }), ""),
        ("a permitted name", under(CertificateSpec::new("/CN=permits", &permitted)), ""),
        ("an excluded name", under(CertificateSpec::new("/CN=excludes", &excluded)), "name constraints"),
        ("a root for servers", under(CertificateSpec::new("/CN=servers", &for_servers)), "lacks clientAuth"),
        ("a root that is no CA", under(CertificateSpec::new("/CN=no-ca", CLIENT)), "lacks CA:TRUE"),
        (
            "an expired root",
            under(CertificateSpec { issued: "-2y", ..CertificateSpec::new("/CN=expired", CA) }),
            "this host's clock says",
        ),
    ]
}

/// Chains through an intermediate. Their roots are added to `trusted`.
fn intermediates(trusted: &mut String) -> Vec<Case> {
    let root = CertificateSpec::new("/CN=root", CA).self_signed();
    let leaves_only = CertificateSpec::new("/CN=leaves-only", "basicConstraints=CA:TRUE,pathlen:0").self_signed();
    *trusted += &(root.pem() + &leaves_only.pem());
    let through = |extensions: &str, root: &Identity| {
        let intermediate = CertificateSpec::new("/CN=intermediate", extensions).signed_by(root);
        KUBELET.signed_by(&intermediate).followed_by(&intermediate)
    };
    vec![
        ("an intermediate", through(CA, &root), ""),
        ("a version 1 leaf as the intermediate", through("", &root), "lacks CA:TRUE"),
        ("a version 3 leaf as the intermediate", through(CLIENT, &root), "lacks CA:TRUE"),
        ("no keyCertSign", through(&format!("{CA}keyUsage=digitalSignature"), &root), "lacks keyCertSign"),
        ("too long a path", through(CA, &leaves_only), "path length"),
        (
            "a policy that is demanded and absent",
            through(&format!("{CA}policyConstraints=requireExplicitPolicy:0"), &root),
            "requireExplicitPolicy",
        ),
    ]
}
