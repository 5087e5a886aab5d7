//! The kubeconfigs, and what kubectl and Hookway must make of each.
//!
//! A case is a change to a plain kubeconfig, in which `alice` has a certificate of X.509 version 1. Paths are relative
//! to the kubeconfig, and lead to the files that `fixtures.sh` makes.

use base64::prelude::{BASE64_STANDARD, Engine};
use hookway_e2e::Lab;
use serde_json::{Value, json};

use super::Verdict::{Both, Neither, OnlyHookway, OnlyKubectl};
use super::{Case, Verdict, cluster, kubeconfig, text, user};

pub(super) fn client_certificates(lab: &Lab) -> Vec<Case> {
    let pair = |certificate: &str, key: &str| user(json!({"client-certificate": certificate, "client-key": key}));
    let of_kind = |name: &str| pair(&format!("{name}.crt"), &format!("{name}.key"));
    let inline = |line_break: &str| {
        let data = wrapped_base64(lab, "combined.pem", line_break);
        user(json!({"client-certificate-data": data, "client-key-data": data}))
    };
    vec![
        of_kind("alice").expect("version 1, and EC PARAMETERS before the key", ALICE),
        of_kind("pkcs1").expect("RSA in PKCS #1", ALICE),
        of_kind("p384").expect("P-384", ALICE),
        of_kind("p521").expect("P-521", ALICE),
        of_kind("ed25519").expect("Ed25519", ALICE),
        of_kind("rsa1024").expect("RSA-1024", OnlyKubectl("1024 bits, which is too weak; issue it again with")),
        pair("alice.crt", "mislabelled.key").expect("a key with the label of another format", ALICE),
        pair("crlf.pem", "crlf.pem").expect("one file for both, with CRLF", ALICE),
        pair("missing/../alice.crt", "./alice.key").expect("paths that Go cleans", ALICE),
        inline("\n").expect("base64 in lines", ALICE),
        inline("\r\n").expect("base64 in lines with CRLF", ALICE),
        inline(" ").expect("base64 that YAML has folded", OnlyHookway("alice")),
        pair("alice.crt", "encrypted.key").expect("a passphrase", Neither("`openssl pkey -in")),
        pair("alice.crt", "p384.key").expect("another's key", Neither("key is not that of the client certificate")),
        pair("alice.crt", "").expect("no key", Neither("neither client-key nor client-key-data")),
        pair("alice.crt", "gone.key").expect("a missing key", Neither("gone.key: no such file")),
        user(json!({"client-certificate-data": "REDACTED", "client-key-data": "DATA+OMITTED"}))
            .expect("the output of kubectl config view", Neither("no PEM block of a CERTIFICATE")),
    ]
}

pub(super) fn tokens() -> Vec<Case> {
    let as_admin = |mut more: Value| {
        more["token"] = "roots-token".into();
        user(more)
    };
    let oidc = |token: &str| user(json!({"auth-provider": {"name": "oidc", "config": oidc_config(token)}}));
    vec![
        user(json!({"token": "bobs-token", "client-key": "gone.key"})).expect("a token, and a stray key", BOB),
        user(json!({"tokenFile": "token"})).expect("a token file that ends in a line break", BOB),
        user(json!({"tokenFile": "token", "token": "carols-token"})).expect("a token file before a token", BOB),
        user(json!({"tokenFile": "gone", "token": "bobs-token"})).expect("a token for a missing file", BOB),
        user(json!({"token": "bobs-token\n"})).expect("a token from a block scalar", OnlyHookway("bob")),
        user(json!({"token": "bobs\ntoken"})).expect("a broken token", Neither("the token has a line break")),
        user(json!({"token": "wrong"})).expect("a wrong token", Neither("rejected Hookway's credentials")),
        user(json!({"token": "bobs-token", "client-certificate-data": "", "username": "", "as": "", "exec": null}))
            .expect("empty and null fields", BOB),
        as_admin(json!({"as": "zoë"})).expect("impersonation", Both("zoë")),
        as_admin(json!({"as": "dan", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"a.io/b": ["c"]}}))
            .expect("impersonation with every field", Both("dan")),
        oidc(CURRENT_ID_TOKEN).expect("a saved ID token", Both("erin")),
        oidc("e30.eyJleHAiOjF9.e30").expect("an expired ID token", Neither("`kubectl auth whoami` saves a new one")),
    ]
}

pub(super) fn plugins(lab: &Lab) -> Vec<Case> {
    let exec = |status: Value, more: Value| {
        let mut exec = json!({
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": "bin/plugin",
            "args": [status.to_string()],
            "interactiveMode": "IfAvailable",
        });
        exec.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        exec
    };
    let bobs = |more: Value| user(json!({"exec": exec(json!({"token": "bobs-token"}), more)}));
    let printing = |status: Value| user(json!({"exec": exec(status, json!({}))}));
    let told = |text: &str| json!({"provideClusterInfo": true, "env": [{"name": "EXPECTED", "value": text}]});
    let pem = std::fs::read_to_string(lab.path("combined.pem")).unwrap();
    let missing = exec(json!({}), json!({"command": "no-such-plugin", "installHint": "Ask\nfor it."}));
    let beta = json!({
        "apiVersion": "client.authentication.k8s.io/v1beta1",
        "interactiveMode": null,
        "env": [{"name": "VERSION", "value": "v1beta1"}, {"name": "EMPTY"}],
    });
    vec![
        bobs(json!({"env": null, "provideClusterInfo": null})).expect("a plugin beside the kubeconfig", BOB),
        bobs(json!({"command": "plugin"})).env("PATH=$PWD/../bin:$PATH").expect("a plugin in PATH", BOB),
        bobs(beta).expect("v1beta1", BOB),
        bobs(told(r#""interactive":false"#)).expect("a plugin without a terminal", BOB),
        bobs(told(r#""server":"https://127.0.0.1""#)).with(loopback()).expect("provideClusterInfo", BOB),
        bobs(told("never")).expect("a plugin that fails", Neither("bin/plugin failed with exit status: 3")),
        printing(json!({"token": "bobs-token", "expirationTimestamp": "2020-01-01T00:00:00Z"}))
            .expect("an expiry in the past", BOB),
        printing(json!({"token": "bobs-token", "clientCertificateData": "", "clientKeyData": ""}))
            .expect("a plugin's empty fields", BOB),
        printing(json!({"clientCertificateData": pem, "clientKeyData": pem})).expect("a plugin's certificate", ALICE),
        printing(json!({})).expect("no credential", Neither("printed no ExecCredential")),
        user(json!({"exec": missing})).expect("a missing plugin", Neither("was not found; Ask for it.")),
        user(json!({"exec": missing, "client-certificate": "alice.crt", "client-key": "alice.key"}))
            .expect("a certificate before a plugin", ALICE),
    ]
}

pub(super) fn servers(lab: &Lab) -> Vec<Case> {
    let trusting = |file: &str| cluster(json!({"certificate-authority": file}));
    let server = |url: &str| cluster(json!({"server": url}));
    let front = json!({"tls-server-name": "front.example"});
    let inline =
        json!({"certificate-authority": "", "certificate-authority-data": wrapped_base64(lab, "ca.crt", "\n")});
    vec![
        cluster(inline).expect("a CA in lines of base64", ALICE),
        trusting("bundle.crt").expect("a bundle with text and broken blocks", ALICE),
        trusting("self-signed.crt").with(front).expect("a pinned certificate with CA:TRUE", ALICE),
        trusting("leaf.crt").with(json!({"tls-server-name": "leaf.example"})).expect("a pinned leaf", ALICE),
        trusting("leaf.crt").expect("another pinned leaf", UNTRUSTED),
        trusting("self-signed.crt").expect("another CA", UNTRUSTED),
        trusting("commented-out.crt").expect("a CA that is commented out", UNTRUSTED),
        trusting("").expect("no CA", UNTRUSTED),
        trusting("").env("SSL_CERT_FILE=../ca.crt").expect("the system's roots", ALICE),
        trusting("token").env("SSL_CERT_FILE=../ca.crt").expect("no fallback to them", Neither("no PEM block")),
        trusting("ca.der").expect("DER", Neither("`openssl x509 -inform der")),
        trusting("").with(json!({"insecure-skip-tls-verify": true})).expect("no verification", ALICE),
        cluster(json!({"tls-server-name": "other.example"})).expect("a wrong name", Neither("not for other.example")),
        cluster(json!({"tls-server-name": "10.96.0.1"})).expect("an address as the name", ALICE),
        cluster(json!({"tls-server-name": "", "proxy-url": "", "extensions": [{"name": "x"}]}))
            .expect("empty fields of a cluster", ALICE),
        server("HTTPS://127.0.0.1:443/").with(api_name()).expect("capitals and a slash", ALICE),
        server("https://[::1]").with(api_name()).expect("IPv6", ALICE),
        server("127.0.0.1:8001").expect("no scheme", PLAIN),
        server("http://127.0.0.1:8002/k8s/c-1/").expect("a path", PLAIN),
        user(json!({"token": "bobs-token"}))
            .with(json!({"server": "http://127.0.0.1:8001"}))
            .expect("no token without TLS", PLAIN),
        server("http://127.0.0.1:8429").expect("a 429", PLAIN),
    ]
}

pub(super) fn proxies() -> Vec<Case> {
    let hidden = || cluster(json!({"server": "https://kubernetes.default.svc:1"}));
    let through = |url: &str| hidden().with(json!({"proxy-url": url}));
    let plain = || cluster(json!({"server": "http://api.invalid"}));
    let direct = |variables: &str| cluster(json!({})).env(&format!("HTTPS_PROXY=127.0.0.1:1 {variables}"));
    vec![
        through("socks5://127.0.0.1").expect("SOCKS5", ALICE),
        through("socks5://me:p%40s@127.0.0.1:1081").expect("SOCKS5 with a password", ALICE),
        through("socks5://me:unused@127.0.0.1:1080").expect("SOCKS5 that wants no password", ALICE),
        through("socks5://127.0.0.1:1").expect("no SOCKS5", Neither("socks5://127.0.0.1:1, which proxy-url names")),
        through("http://me:p%40s@127.0.0.1:3129").env("NO_PROXY='*'").expect("proxy-url before NO_PROXY", ALICE),
        through("http://me:wrong@127.0.0.1:3129").expect("a wrong password", Neither("proxy http://127.0.0.1:3129,")),
        hidden().env("https_proxy=127.0.0.1:3128").expect("a variable without a scheme", ALICE),
        hidden().env("HTTPS_PROXY=socks5h://127.0.0.1 NO_PROXY=.svc:2,vc,").expect("no exemption", ALICE),
        hidden().env("HTTPS_PROXY=127.0.0.1:3128 no_proxy=svc").expect("a subdomain", Neither("no answer")),
        plain().env("HTTP_PROXY=me:p%40s@127.0.0.1:3129 HTTPS_PROXY=127.0.0.1:1").expect("plain HTTP", PLAIN),
        direct("").expect("a closed proxy", Neither("http://127.0.0.1:1, which HTTPS_PROXY names")),
        direct("").with(loopback()).expect("loopback", ALICE),
        direct("").with(json!({"server": "https://localhost"})).with(api_name()).expect("localhost", ALICE),
        direct("NO_PROXY=\"a b, 10.0.0.11:443,\"").expect("an address with a port", ALICE),
        direct("NO_PROXY=10.0.0.11/24").expect("a range", ALICE),
        cluster(json!({})).env("HTTP_PROXY=127.0.0.1:1 ALL_PROXY=127.0.0.1:1").expect("other variables", ALICE),
    ]
}

pub(super) fn files(lab: &Lab) -> Vec<Case> {
    let yaml = "apiVersion: v1\nkind: Config\npreferences: {}\ncurrent-context: a\nclusters:\n- name: c\n  \
        cluster: &c\n    server: https://127.0.0.1\n    insecure-skip-tls-verify: yes\ncontexts:\n\
        - {name: a, context: {cluster: c, user: bob}}\n- {name: b, context: {cluster: c, user: carol}}\n\
        - {name: unfinished, context: {user: bob}}\n\
        users:\n- {name: bob, user: {token: bobs-token}}\n- {name: carol, user: {token: carols-token}}\n";
    let without_current = yaml.replace("current-context: a", "current-context: ''");
    let utf16: Vec<u8> = format!("\u{feff}{yaml}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    lab.write("whole.yaml", yaml);
    lab.write("home/.kube/config", yaml);
    lab.write("empty.yaml", "");
    lab.write("unset.yaml", &without_current);
    lab.write("current.yaml", "current-context: b\nclusters: null\n");
    lab.write("bin/users.yaml", "users: [{name: carol, user: {tokenFile: ../token}}]");
    let listed = |list: &str| text("").flags("").env(&format!("KUBECONFIG={list}"));
    let in_pod = "KUBERNETES_SERVICE_HOST=127.0.0.1 KUBERNETES_SERVICE_PORT=1";
    vec![
        text(format!("\u{feff}{}", yaml.replace('\n', "\r\n"))).expect("a BOM and CRLF", BOB),
        text(utf16).expect("UTF-16", BOB),
        text(format!("{:#}", kubeconfig(&json!({}), None)).replace("  ", "\t")).expect("JSON with tabs", ALICE),
        text(format!("{yaml}current-context: b\n")).expect("a repeated key", CAROL),
        text(format!("---\n{yaml}---\ncurrent-context: b\n")).expect("a second document", BOB),
        text(
            yaml.replace("contexts:", "- {name: d, cluster: {<<: *c}}\ncontexts:")
                .replace("cluster: c,", "cluster: d,"),
        )
        .expect("a merge key", BOB),
        text(yaml).flags("--kubeconfig ../case --context b").expect("--context", CAROL),
        text(yaml).flags("--kubeconfig ../case --context z").expect("no such context", Neither(r#"one of ["a", "b""#)),
        text(without_current).expect("no current context", Neither("no current-context, so --context must be")),
        text(yaml.replace("{token: bobs-token}", "bobs-token")).expect("a wrong type", Neither("user must be a map")),
        text(yaml.replace("bobs-token}", "bobs-token")).expect("bad YAML", Neither("line 1")),
        listed(":gone::../empty.yaml:../whole.yaml:").expect("a list with gaps", BOB),
        listed("../unset.yaml:../current.yaml:../whole.yaml").expect("the first current-context", CAROL),
        listed("../bin/users.yaml:../current.yaml:../whole.yaml").expect("the first user, and its own paths", BOB),
        listed("").env("HOME=$PWD/../home").expect("the home directory", BOB),
        listed("").env(&format!("HOME=$PWD/../home {in_pod}")).expect("a pod without a ServiceAccount", BOB),
    ]
}

fn wrapped_base64(lab: &Lab, file: &str, line_break: &str) -> String {
    let base64 = BASE64_STANDARD.encode(std::fs::read(lab.path(file)).unwrap());
    base64.as_bytes().chunks(76).map(|line| String::from_utf8_lossy(line) + line_break).collect()
}

fn oidc_config(id_token: &str) -> Value {
    json!({"idp-issuer-url": "https://127.0.0.1:1", "client-id": "kubectl", "id-token": id_token})
}

fn loopback() -> Value {
    json!({"server": "https://127.0.0.1", "tls-server-name": "kubernetes.default.svc"})
}

fn api_name() -> Value {
    json!({"tls-server-name": "kubernetes.default.svc"})
}

/// A JWT that expires in the year 2286. The API server knows it as a static token of `erin`.
pub(super) const CURRENT_ID_TOKEN: &str = "e30.eyJleHAiOjk5OTk5OTk5OTl9.e30";

const ALICE: Verdict = Both("alice");
const BOB: Verdict = Both("bob");
const CAROL: Verdict = Both("carol");
/// The user of `kubectl proxy`, which serves plain HTTP.
const PLAIN: Verdict = Both("carol");
const UNTRUSTED: Verdict = Neither("from a CA that is not trusted here; check the kubeconfig's");
