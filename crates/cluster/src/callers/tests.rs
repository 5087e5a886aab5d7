use serde_json::{Value, json};

use super::*;

fn read(object: Value) -> CallerObject {
    serde_json::from_value(object).unwrap()
}

fn service(port: u16) -> CallDestination {
    CallDestination::Service { key: Key::new("demo/hook"), port }
}

#[test]
fn each_admission_webhook_is_a_call_site_that_knows_its_index() {
    let configuration = read(json!({"webhooks": [
        {"clientConfig": {"service": {"namespace": "demo", "name": "hook", "path": "/check"}, "caBundle": "UEVN"}},
        {"clientConfig": {}},
        {"clientConfig": {"url": "https://[FD00::1]:8443"}},
    ]}));
    let [by_service, by_url] = &configuration.call_sites[..] else { panic!("expected two call sites") };

    assert_eq!(by_service.destination, service(443));
    assert_eq!(by_service.destination.server_name(), "hook.demo.svc");
    assert_eq!(by_service.path, "/check");
    assert_eq!(by_service.ca_bundle.as_deref(), Some(&b"PEM"[..]));

    assert_eq!(by_url.destination, CallDestination::Url { host: "fd00::1".into(), port: 8443 });
    assert_eq!(by_url.path, "/");
    assert_eq!(by_url.pointer(), "/webhooks/2/clientConfig");
}

#[test]
fn a_crd_is_a_call_site_only_with_a_conversion_webhook() {
    let mut crd = json!({"spec": {
        "group": "demo.test",
        "scope": "Namespaced",
        "names": {"kind": "Widget", "plural": "widgets"},
        "versions": [{"name": "v1", "served": true, "storage": true, "schema": {}}],
        "conversion": {"strategy": "None"},
    }});
    let plain = read(crd.clone());
    assert!(plain.call_sites.is_empty());
    assert_eq!(plain.custom_resource.unwrap().plural, "widgets");

    crd["spec"]["conversion"]["webhook"] = json!({
        "clientConfig": {"service": {"namespace": "demo", "name": "hook", "port": 7}},
        "conversionReviewVersions": ["v1"],
    });
    let site = read(crd).call_sites.remove(0);
    assert_eq!(site.destination, service(7));
    assert_eq!(site.pointer(), "/spec/conversion/webhook/clientConfig");
    let CallKind::Conversion { resource, review_versions } = site.kind else { panic!("expected a conversion") };
    assert_eq!(resource.kind, "Widget");
    assert_eq!(review_versions.unwrap(), ["v1"]);
}

#[test]
fn an_api_service_is_a_call_site_unless_it_is_local() {
    assert!(read(json!({"spec": {"group": "apps", "service": null}})).call_sites.is_empty());

    let mut api_service = read(json!({
        "spec": {"group": "demo.test", "service": {"namespace": "demo", "name": "hook"}, "insecureSkipTLSVerify": true},
        "status": {"conditions": [{"type": "Available", "status": "False", "message": "no endpoints"}]},
    }));
    assert_eq!(api_service.custom_resource, None);
    let site = api_service.call_sites.remove(0);
    assert_eq!(site.destination, service(443));
    assert_eq!(site.ca_bundle, None);
    let CallKind::Aggregation { unavailable_message } = site.kind else { panic!("expected an aggregated API") };
    assert_eq!(unavailable_message.unwrap(), "no endpoints");
}

#[test]
fn known_annotations_are_read_and_others_skipped() {
    let annotated = |annotations: Value| read(json!({"metadata": {"annotations": annotations}}));
    assert_eq!(annotated(Value::Null).metadata.annotations, None);
    assert_eq!(annotated(json!({"other": 1})).metadata.annotations, Some(KnownAnnotations::default()));
    for key in ["cert-manager.io/inject-ca-from", "hookway.dev/installed-by"] {
        assert!(annotated(json!({key: "x"})).metadata.annotations.unwrap().has_certificate_renewer, "{key}");
    }

    let record = annotated(json!({"hookway.dev/relayed": r#"{"demo/hook:61443": 443}"#})).relay_record();
    assert_eq!(record[&relay_record_key(&Key::new("demo/hook"), 61443)], 443);
    assert!(annotated(json!({"hookway.dev/relayed": "not JSON"})).relay_record().is_empty());
}
