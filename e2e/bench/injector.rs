//! Measures admission reviews per CPU second, beside nginx giving a fixed reply.

use std::process::Command;

use hookway_e2e::{Lab, eventually, output, repository_file};
use serde_json::{Value, json};

use crate::row::Row;
use crate::row::Target::AtLeast;
use crate::run::{Run, load_beside, number_after, spawn};
use crate::usage::cpu_micros;

pub(crate) fn measure(lab: &Lab, run: &Run) {
    let host = lab.control_plane_host(0);
    let identity = lab.pki.issue("injector", None, &["127.0.0.1"]);
    lab.write("sidecars/logger.yaml", std::fs::read(repository_file("deploy/sidecars/logger.yaml")).unwrap());
    let world = lab.write("world.yaml", "");
    let sidecars = lab.path("sidecars");
    let flags = format!("--role injector --manifests {world} --sidecar-dir {sidecars} {}", identity.flags());
    let hookway = run.hookway(&host, &flags).ready();

    let review = lab.write("review.json", review().to_string());
    let post = |url: &str| {
        let mut curl: Command = host.command("curl");
        output(curl.args([
            "-fsS",
            "--cacert",
            &lab.pki.ca_file,
            "-H",
            JSON,
            "--data-binary",
            &format!("@{review}"),
            url,
        ]))
    };
    let reply = eventually("the injector", || post(OURS));
    assert!(reply.contains("JSONPatch"), "{reply}");
    let dir = host.dir();
    let certificate = &identity.certificate_file;
    let key = &identity.key_file;
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {dir};"));
    let config = format!(
        "daemon off; master_process off; user root; pid {dir}/nginx.pid; events {{}}
         http {{ access_log off; keepalive_requests 1000000; default_type application/json; {}
           server {{ listen 127.0.0.1:9444 ssl; ssl_protocols TLSv1.3; ssl_certificate {certificate};
             ssl_certificate_key {key}; location / {{ return 200 '{reply}'; }} }} }}",
        temporary.concat()
    );
    let nginx = spawn(&host, "nginx", &format!("-e stderr -c {}", lab.write("nginx.conf", config)));
    assert_eq!(eventually("nginx", || post(THEIRS)), reply);

    let rates = run.rounds(&[(&*hookway, OURS), (&nginx, THEIRS)], |(server, url)| {
        let before = cpu_micros(server);
        let count = REVIEWS.to_string();
        let report =
            load_beside(server, &host, &["h2load", "--h1", "-n", &count, "-c", "8", "-H", JSON, "-d", &review, url]);
        assert_eq!(number_after(&report, "status codes:"), REVIEWS, "{report}");
        REVIEWS * 1e6 / (cpu_micros(server) - before)
    });
    let row = Row::new("Injector, reviews per CPU second", "/s", &rates[0], AtLeast(0.4));
    run.record(row.beside("nginx", &rates[1]));
}

/// A Deployment's pod as the API server sends it, with variables added until it has 4 KiB.
fn review() -> Value {
    let probe = json!({"httpGet": {"path": "/healthz", "port": 8080, "scheme": "HTTP"}, "timeoutSeconds": 1,
        "periodSeconds": 10, "successThreshold": 1, "failureThreshold": 3});
    let toleration = |key| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
    let owned = json!({
        "f:metadata": {
            "f:annotations": {".": {}, "f:hookway.dev/inject": {}},
            "f:generateName": {},
            "f:labels": {".": {}, "f:app": {}, "f:pod-template-hash": {}},
        },
        "f:spec": {
            "f:containers": {"k:{\"name\":\"app\"}": {
                ".": {}, "f:env": {}, "f:image": {}, "f:imagePullPolicy": {}, "f:livenessProbe": {}, "f:name": {},
                "f:ports": {}, "f:readinessProbe": {}, "f:resources": {".": {}, "f:limits": {}, "f:requests": {}},
            }},
            "f:dnsPolicy": {}, "f:enableServiceLinks": {}, "f:restartPolicy": {}, "f:schedulerName": {},
            "f:securityContext": {},
        },
    });
    let container = json!({
        "name": "app", "image": "registry.example/shop/checkout:1.42.0", "imagePullPolicy": "IfNotPresent",
        "ports": [{"name": "http", "containerPort": 8080, "protocol": "TCP"}], "env": [],
        "resources": {"limits": {"memory": "512Mi"}, "requests": {"cpu": "100m", "memory": "256Mi"}},
        "volumeMounts": [{"name": "kube-api-access-x7k2p", "readOnly": true,
            "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"}],
        "livenessProbe": probe, "readinessProbe": probe,
        "terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File",
    });
    let token = json!({"name": "kube-api-access-x7k2p", "projected": {"defaultMode": 420, "sources": [
        {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        {"downwardAPI": {"items": [
            {"path": "namespace", "fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.namespace"}},
        ]}},
    ]}});
    let mut pod = json!({
        "kind": "Pod", "apiVersion": "v1", "status": {},
        "metadata": {
            "generateName": "checkout-7d9c6b5f48-", "namespace": "demo",
            "labels": {"app": "checkout", "pod-template-hash": "7d9c6b5f48"},
            "annotations": {"hookway.dev/inject": "logger"},
            "ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "checkout-7d9c6b5f48",
                "uid": UID, "controller": true, "blockOwnerDeletion": true}],
            "managedFields": [{"manager": "kube-controller-manager", "operation": "Update", "apiVersion": "v1",
                "time": "2026-01-01T00:00:00Z", "fieldsType": "FieldsV1", "fieldsV1": owned}],
        },
        "spec": {
            "volumes": [token], "containers": [container], "restartPolicy": "Always",
            "terminationGracePeriodSeconds": 30,
            "dnsPolicy": "ClusterFirst", "serviceAccountName": "default", "serviceAccount": "default",
            "securityContext": {}, "schedulerName": "default-scheduler", "priority": 0, "enableServiceLinks": true,
            "tolerations": [toleration("node.kubernetes.io/not-ready"), toleration("node.kubernetes.io/unreachable")],
        },
    });
    while pod.to_string().len() < 4096 {
        let variables = pod["spec"]["containers"][0]["env"].as_array_mut().unwrap();
        variables
            .push(json!({"name": format!("SETTING_{}", variables.len()), "value": "https://service.demo.svc:8443"}));
    }
    let kind = json!({"group": "", "version": "v1", "kind": "Pod"});
    let resource = json!({"group": "", "version": "v1", "resource": "pods"});
    json!({"kind": "AdmissionReview", "apiVersion": "admission.k8s.io/v1", "request": {
        "uid": UID, "kind": kind, "resource": resource, "requestKind": kind, "requestResource": resource,
        "namespace": "demo", "operation": "CREATE", "object": pod, "oldObject": null, "dryRun": false,
        "userInfo": {"username": "system:serviceaccount:kube-system:replicaset-controller", "uid": UID,
            "groups": ["system:serviceaccounts", "system:serviceaccounts:kube-system", "system:authenticated"]},
        "options": {"kind": "CreateOptions", "apiVersion": "meta.k8s.io/v1"},
    }})
}

const OURS: &str = "https://127.0.0.1:9443/mutate";
const THEIRS: &str = "https://127.0.0.1:9444/mutate";
const JSON: &str = "Content-Type: application/json";
const UID: &str = "0b5a1c7e-1c2d-4e5f-8a9b-0c1d2e3f4a5b";
const REVIEWS: f64 = 10_000.0;
