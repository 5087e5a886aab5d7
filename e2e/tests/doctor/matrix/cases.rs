//! The table of cases. To add one, add a row whose closure changes a healthy webhook, which [`Setup`] describes.

use std::thread::sleep;
use std::time::Duration;

use hookway_e2e::{CertificateSpec, Pki};
use serde_json::{Value, json};

use super::case::Fix::{Repairs, Unblocks};
use super::case::{Case, EVERYWHERE, HOST, NOWHERE, fault, oddity};
use super::cluster::{HAS_CLIENT_CERTIFICATE, OUTSIDE_IP, RESOLVED_BY_HOST_ONLY};
use super::setup::{Caller, PodState, Server, Setup};

/// The name of the case that has nothing odd about it, by which an outage is detected and its fix is chosen.
pub(super) const PLAIN: &str = "plain";

/// Every case that can share a cluster with the others.
pub(super) fn all() -> Vec<Case> {
    let groups = [in_objects(), in_pods(), in_the_network(), in_certificates(), in_replies(), beyond_admission()];
    groups.into_iter().flatten().chain(ordinary()).chain(oddities()).collect()
}

/// A healthy webhook on every write in the cluster, which therefore needs a cluster of its own.
pub(super) fn on_every_write() -> Case {
    oddity(PLAIN, |hook| {
        hook.webhook["rules"] =
            json!([{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["*"], "resources": ["*"]}]);
        hook.webhook["objectSelector"] = json!({});
    })
}

fn in_objects() -> Vec<Case> {
    let faults = [
        fault("service-missing", |hook| hook.service = Value::Null).code("service-missing").fix(Unblocks),
        fault("port-missing", |hook| hook.client_config["service"]["port"] = 9443.into())
            .code("port-missing")
            .fix(Repairs),
        fault("scaled-to-zero", |hook| hook.pods.clear()).code("no-endpoints").cause("replicas: 0").fix(Repairs),
        fault("not-ready", |hook| hook.pods[0].state = PodState::NotReady).code("none-ready"),
        fault("crash-loop", |hook| hook.pods[0].state = PodState::Crashing("Error")).cause("CrashLoopBackOff"),
        fault("out-of-memory", out_of_memory).cause("OOMKilled").fix(Repairs),
        fault("refuses-own-repair", |hook| {
            out_of_memory(hook);
            let rule = json!({"apiGroups": ["apps"], "apiVersions": ["v1"], "operations": ["*"], "resources": ["*"]});
            hook.webhook["rules"].as_array_mut().unwrap().push(rule);
        })
        .fix(Repairs),
        fault("ignored-no-pods", |hook| hook.fail_open().pods.clear()).code("no-endpoints").fix(Repairs),
    ];
    let headless = fault("headless", |hook| hook.service["spec"]["clusterIP"] = "None".into()).in_some_clusters();
    faults.into_iter().map(|case| case.seen_from(EVERYWHERE).seen_by_status()).chain([headless]).collect()
}

fn in_pods() -> Vec<Case> {
    vec![
        fault("not-listening", |hook| hook.pods[0].server = Server::None).code("connect-refused").seen_by_status(),
        fault("plain-http", |hook| hook.pods[0].server = Server::PlainHttp).seen_by_status(),
        fault("frozen", |hook| hook.impatient().pods[0].server = Server::Frozen).seen_by_status(),
        fault("hangs", |hook| hook.impatient().pods[0].quirk = hang),
        fault("too-slow", |hook| hook.impatient().pods[0].quirk = |_| after(3)),
        fault("hangs-for-ten-seconds", |hook| hook.pods[0].quirk = hang).seen_from(NOWHERE),
        fault("ignored-hangs", |hook| hook.impatient().fail_open().pods[0].quirk = hang),
        fault("one-hung-replica", |hook| hook.impatient().add_replica().quirk = hang),
        fault("one-frozen-replica", |hook| hook.impatient().add_replica().server = Server::Frozen),
        // A gateway tries the next pod, and kube-proxy does not.
        fault("one-closed-replica", |hook| hook.add_replica().server = Server::None).in_some_clusters(),
    ]
}

fn in_the_network() -> Vec<Case> {
    vec![
        fault("firewall", |hook| hook.impatient().pods[0].drops = Some("tcp dport 9443")).seen_by_status(),
        fault("mtu", |hook| hook.impatient().pods[0].drops = Some("meta length > 1400")),
        fault("url-unknown-name", |hook| hook.call_url("missing.policy.test:8443")).code("host-dns"),
        fault("url-unknown-to-pod", |hook| hook.call_url(&format!("{RESOLVED_BY_HOST_ONLY}:8443"))).code("host-dns"),
        fault("url-refused", |hook| hook.call_url(&format!("{OUTSIDE_IP}:8444"))).code("connect-refused"),
    ]
}

fn in_certificates() -> Vec<Case> {
    let faults = [
        fault("expired", |hook| hook.valid_for_days([-9, -1])).code("tls-expired"),
        fault("not-yet-valid", |hook| hook.valid_for_days([1, 400])).code("tls-not-yet-valid"),
        fault("wrong-name", |hook| hook.pods[0].identity = hook.lab.pki.issue("hook", None, &["other.demo.svc"]))
            .code("tls-wrong-name"),
        fault("common-name-only", |hook| hook.pods[0].identity = hook.lab.pki.issue(&hook.dns_name(), None, &[]))
            .code("tls-wrong-name"),
        fault("wrong-bundle", wrong_bundle).code("tls-unknown-ca").fix(Repairs),
        fault("no-bundle", |hook| hook.client_config["caBundle"] = Value::Null).code("ca-bundle-empty").fix(Repairs),
        fault("no-ca-injector", |hook| {
            hook.annotations = json!({"cert-manager.io/inject-ca-from": "demo/serving"});
            hook.client_config["caBundle"] = Value::Null;
        })
        .code("ca-bundle-empty")
        .cause("cainjector")
        .fix(Repairs),
        fault("ignored-wrong-bundle", |hook| wrong_bundle(hook.fail_open())),
    ];
    let mut cases: Vec<_> = faults.into_iter().map(Case::seen_by_status).collect();
    cases.extend([
        fault("one-stale-replica", |hook| {
            let stale = Pki::new(hook.name).issue("hook", None, &[&hook.dns_name()]);
            let replica = hook.add_replica();
            replica.identity = stale;
            replica.is_cured_by_restart = true;
        })
        .fix(Repairs),
        fault("wants-client-certificate", |hook| hook.pods[0].server = Server::MutualTls),
    ]);
    cases
}

fn in_replies() -> Vec<Case> {
    vec![
        fault("wrong-path", |hook| hook.call_path("/none")).code("bad-reply"),
        fault("mutating-wrong-path", |hook| hook.called_as(Caller::Mutating).call_path("/none")).code("bad-reply"),
        fault("ignored-wrong-path", |hook| hook.fail_open().call_path("/none")),
        fault("old-review-version", |hook| hook.call_path("/v1beta1")).code("review-version").fix(Repairs),
        fault("validates-with-patch", |hook| hook.call_path("/mutate")).code("bad-reply"),
        fault("empty-reply", |hook| hook.pods[0].quirk = |_| Some((200, json!({})))),
        fault("answers-503", |hook| hook.pods[0].quirk = |_| Some((503, json!({})))),
        // To a made-up object, this looks like `needs-real-objects`.
        fault("answers-500", |hook| hook.pods[0].quirk = |_| Some((500, json!({})))).seen_from(NOWHERE),
        fault("update-wrong-path", |hook| hook.on("UPDATE", "v1", "ConfigMap").call_path("/none")).seen_from(HOST),
    ]
}

/// Faults of the other things that an API server calls. A read is enough to show each of them.
fn beyond_admission() -> Vec<Case> {
    let faults = [
        fault("conversion-wrong-bundle", |hook| wrong_bundle(hook.called_as(Caller::Conversion)))
            .code("tls-unknown-ca")
            .seen_by_status()
            .fix(Repairs),
        fault("conversion-wrong-path", |hook| hook.called_as(Caller::Conversion).call_path("/none")),
        fault("api-wrong-bundle", |hook| wrong_bundle(hook.called_as(Caller::Aggregation)))
            .code("tls-unknown-ca")
            .seen_by_status()
            .fix(Repairs),
        fault("api-forbids", |hook| hook.called_as(Caller::Aggregation).pods[0].quirk = |_| Some((403, json!({})))),
        fault("api-service-missing", |hook| hook.called_as(Caller::Aggregation).service = Value::Null)
            .code("service-missing")
            .seen_by_status(),
        fault("kubelet-unknown-name", |hook| hook.on_own_node("Hostname", "missing.node.test")),
        fault("kubelet-unreachable", |hook| hook.on_own_node("InternalIP", "10.0.9.9")),
    ];
    faults.into_iter().map(|case| case.seen_from(EVERYWHERE)).collect()
}

/// One healthy webhook of each sort.
fn ordinary() -> Vec<Case> {
    vec![
        oddity(PLAIN, |_| {}),
        oddity("mutating", |hook| _ = hook.called_as(Caller::Mutating)),
        oddity("conversion", |hook| _ = hook.called_as(Caller::Conversion)).seen_from(EVERYWHERE),
        oddity("api", |hook| _ = hook.called_as(Caller::Aggregation)).seen_from(EVERYWHERE),
        oddity("kubelet", |hook| hook.caller = Caller::Kubelet).seen_from(EVERYWHERE),
        oddity("url", |hook| hook.call_url(&format!("{OUTSIDE_IP}:8443"))),
        oddity("ignored", |hook| _ = hook.fail_open()),
    ]
}

fn oddities() -> Vec<Case> {
    vec![
        oddity("behind-kubernetes", |hook| {
            hook.has_api_service = true;
            let path = format!("/apis/{}/v1/reviews", hook.group());
            hook.client_config = json!({"service": {"namespace": "default", "name": "kubernetes", "path": path}});
        }),
        oddity("unready-replica", |hook| hook.add_replica().state = PodState::Crashing("Error")),
        oddity("slow", |hook| {
            hook.webhook["timeoutSeconds"] = 12.into();
            hook.pods[0].quirk = |_| after(8);
        })
        .may_stay_untested()
        .seen_from(HOST),
        oddity("takes-old-reviews", |hook| {
            hook.webhook["admissionReviewVersions"] = json!(["v1beta1"]);
            hook.call_path("/v1beta1");
        }),
        // What it is called for.
        oddity("whole-group", |hook| {
            hook.on("CREATE", "policy/v1", "PodDisruptionBudget");
            hook.webhook["rules"][0]["resources"] = json!(["*"]);
            hook.webhook["objectSelector"] = json!({});
        })
        .seen_from(HOST),
        oddity("matches-nothing", |hook| {
            hook.webhook["namespaceSelector"] = json!({"matchLabels": {"no-namespace": "has-this"}});
            hook.is_ever_called = false;
            hook.pods.clear();
        })
        .may_stay_untested(),
        oddity("conditional", |hook| {
            let condition = json!({"name": "real", "expression": "has(object.metadata.annotations)"});
            hook.webhook["matchConditions"] = json!([condition]);
        })
        .may_stay_untested()
        .seen_from(HOST),
        oddity("takes-only-roles", |hook| {
            hook.on("CREATE", "rbac.authorization.k8s.io/v1", "Role");
            hook.pods[0].quirk = |review| fail_unless(review["request"]["kind"]["kind"] == "Role");
        })
        .seen_from(HOST),
        oddity("takes-only-deletions", |hook| {
            hook.on("DELETE", "v1", "ConfigMap");
            hook.pods[0].quirk = |review| fail_unless(review["request"]["oldObject"].is_object());
        })
        .may_stay_untested()
        .seen_from(HOST),
        oddity("needs-real-objects", |hook| {
            hook.pods[0].quirk =
                |review| fail_unless(review["request"]["object"]["metadata"]["annotations"]["padding"].is_string());
        })
        .may_stay_untested(),
        oddity("denies-everything", |hook| {
            hook.pods[0].quirk = |review| {
                let status = json!({"code": 500, "message": "the policy says no: connection refused"});
                let response = json!({"uid": review["request"]["uid"], "allowed": false, "status": status});
                Some((200, json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response})))
            };
        }),
        // TLS that Go accepts.
        oddity("expires-soon", |hook| hook.valid_for_days([-360, 5])),
        oddity("pinned-certificate", |hook| hook.pin(CertificateSpec::new("/CN=hook", WILDCARD))),
        oddity(HAS_CLIENT_CERTIFICATE, |hook| hook.pods[0].server = Server::MutualTls),
        oddity("cbc-ciphers", |hook| {
            hook.pods[0].server = Server::OpenSsl("max-version=TLS1.2,cipher=ECDHE-ECDSA-AES128-SHA");
        }),
        oddity("small-rsa-key", |hook| {
            hook.pin(CertificateSpec { key: "-newkey rsa:1024", ..CertificateSpec::new("/CN=hook", WILDCARD) });
            hook.pods[0].server = Server::OpenSsl("cipher=DEFAULT@SECLEVEL=0");
        }),
    ]
}

fn out_of_memory(hook: &mut Setup) {
    hook.pods[0].state = PodState::Crashing("OOMKilled");
    hook.pods[0].is_cured_by_restart = true;
}

fn wrong_bundle(hook: &mut Setup) {
    hook.client_config["caBundle"] = Pki::new(hook.name).bundle().into();
}

pub(crate) fn hang(_review: &Value) -> Option<(u16, Value)> {
    after(40)
}

/// The quirk of replying as usual, but only after `seconds`.
fn after(seconds: u64) -> Option<(u16, Value)> {
    sleep(Duration::from_secs(seconds));
    None
}

fn fail_unless(is_understood: bool) -> Option<(u16, Value)> {
    (!is_understood).then(|| (500, json!({})))
}

const WILDCARD: &str = "subjectAltName=DNS:*.demo.svc";
