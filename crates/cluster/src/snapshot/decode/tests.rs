use serde_json::json;

use super::*;

fn decode_value(kind: Kind, mut object: Value) -> Result<Option<Object>, String> {
    if object.get("metadata").is_none() {
        object["metadata"] = json!({});
    }
    Decoder::default().decode(kind, &kind.key(Some("demo"), "hook"), &object.to_string())
}

fn calls(kind: Kind, object: Value) -> Vec<String> {
    match decode_value(kind, object).unwrap() {
        Some(Object::Caller(StoredCaller { caller, .. })) => {
            caller.calls.iter().map(|c| format!("{}:{}", c.service, c.port)).collect()
        }
        _ => Vec::new(),
    }
}

#[test]
fn every_way_to_call_a_service_is_found() {
    let webhooks = json!({"webhooks": [
        {"clientConfig": {"service": {"namespace": "a", "name": "plain"}}},
        {"clientConfig": {"url": "https://By-Url.b.svc.cluster.local.:8443/check"}},
        {"clientConfig": {"url": "https://hooks.example.com"}},
    ]});
    assert_eq!(calls(Kind::MutatingWebhookConfiguration, webhooks), ["a/plain:443", "b/by-url:8443"]);

    let service = json!({"service": {"namespace": "a", "name": "s", "port": 7}});
    let crd = json!({"spec": {"conversion": {"webhook": {"clientConfig": service}}}});
    assert_eq!(calls(Kind::CustomResourceDefinition, crd), ["a/s:7"]);
    assert_eq!(calls(Kind::ApiService, json!({"spec": service})), ["a/s:7"]);
    assert_eq!(decode_value(Kind::ApiService, json!({"spec": {"service": null}})), Ok(None));
}

#[test]
fn a_url_outside_the_cluster_domain_is_not_a_call_to_a_service() {
    for url in ["https://policy.prod.svc.corp.example/", "https://policy.prod.svc.clusterset.local/"] {
        let webhooks = json!({"webhooks": [{"clientConfig": {"url": url}}]});
        assert_eq!(calls(Kind::ValidatingWebhookConfiguration, webhooks), [""; 0], "{url}");
    }
}

#[test]
fn a_url_in_a_custom_cluster_domain_is_a_call_to_a_service() {
    let decoder = Decoder::new(&"corp.example".parse().unwrap());
    let webhooks = json!({"webhooks": [{"clientConfig": {"url": "https://policy.prod.svc.corp.example/"}}]});
    let decoded = decoder.decode(Kind::ValidatingWebhookConfiguration, &Key::global("a"), &webhooks.to_string());
    let Ok(Some(Object::Caller(stored))) = decoded else { panic!("{decoded:?}") };
    assert_eq!(*stored.caller.calls, [Call { service: Key::new("prod/policy"), port: 443 }]);
    assert_eq!(stored.verified[0].server_name(), "policy.prod.svc.corp.example");
}

#[test]
fn the_ca_bundle_is_kept_in_memory_and_left_out_of_the_disk_cache() {
    let spec = json!({"service": {"namespace": "a", "name": "s"}, "caBundle": "cm9vdHM="});
    let object = decode_value(Kind::ApiService, json!({"spec": spec})).unwrap().unwrap();
    assert_eq!(json!(object), json!({"Caller": {"calls": [{"service": "a/s", "port": 443}]}}));
    let Object::Caller(stored) = object else { panic!("{object:?}") };
    assert_eq!(stored.verified[0].ca_bundle.as_deref(), Some(&b"roots"[..]));
}

#[test]
fn a_mistake_in_a_field_that_routing_does_not_use_loses_no_call() {
    let config = json!({"service": {"namespace": "a", "name": "s"}, "caBundle": ["placeholder"]});
    let webhook = json!({"clientConfig": config, "conversionReviewVersions": "v1"});
    assert_eq!(calls(Kind::MutatingWebhookConfiguration, json!({"webhooks": [webhook]})), ["a/s:443"]);
    let crd = json!({"spec": {"versions": [{"served": null}], "conversion": {"webhook": webhook}}});
    assert_eq!(calls(Kind::CustomResourceDefinition, crd), ["a/s:443"]);
    let api_service = json!({"spec": {"service": config["service"], "insecureSkipTLSVerify": "true"}});
    assert_eq!(calls(Kind::ApiService, api_service), ["a/s:443"]);
}

#[test]
fn services_have_three_types() {
    let type_of = |spec: Value| match decode_value(Kind::Service, json!({"spec": spec})) {
        Ok(Some(Object::Service(stored))) => format!("{:?}", stored.service.service_type),
        other => panic!("{other:?}"),
    };
    let dual = json!({"clusterIP": "fd00::1", "clusterIPs": ["fd00::1", "10.96.0.1"], "ports": null});
    assert_eq!(type_of(dual), "ClusterIp([fd00::1, 10.96.0.1])");
    assert_eq!(type_of(json!({"clusterIP": "None"})), "Headless");
    assert_eq!(type_of(json!({"type": "ExternalName", "externalName": "A.test."})), r#"ExternalName("a.test")"#);
}

#[test]
fn slices_without_a_service_or_with_dns_names_are_left_out() {
    let labelled = json!({"labels": {"kubernetes.io/service-name": "hook"}});
    let names = json!({"metadata": labelled, "addressType": "FQDN", "endpoints": [{"addresses": ["a.test"]}]});
    assert_eq!(decode_value(Kind::EndpointSlice, names), Ok(None));
    assert_eq!(decode_value(Kind::EndpointSlice, json!({"addressType": "IPv4", "endpoints": null})), Ok(None));
}

#[test]
fn a_bad_field_is_named() {
    let error = decode_value(Kind::Service, json!({"spec": {"ports": [{"port": 70000}]}})).unwrap_err();
    assert_eq!(error, "spec.ports[0].port: invalid value: integer `70000`, expected u16");
}
