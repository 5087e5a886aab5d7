//! Plans for one Service, under different settings of the API server.

use hookway_cluster::{Kind, snapshot_with_relays};
use serde_json::json;

use super::*;

/// The plan for `port` of a relayed Service. Each slice is given as a port name and an address.
fn plan_for(port: u16, slices: &[(&str, &str)], settings: &DialSettings) -> DialPlan {
    let mut objects = vec![json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"namespace": "a", "name": "hook"},
        "spec": {
            "clusterIP": "10.96.0.5",
            "clusterIPs": ["10.96.0.5", "fd00::5"],
            "ports": [{"name": "https", "port": 443}, {"name": "hookway-relay-443", "port": 61443}],
        },
    })];
    for (index, (port_name, ip)) in slices.iter().enumerate() {
        let labels = json!({"kubernetes.io/service-name": "hook"});
        objects.push(json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"namespace": "a", "name": format!("s{index}"), "labels": labels},
            "addressType": if ip.contains(':') { "IPv6" } else { "IPv4" },
            "ports": [{"name": port_name, "port": 9443}],
            "endpoints": [{"addresses": [ip]}],
        }));
    }
    let snapshot = snapshot_with_relays(&json!(objects).to_string()).unwrap();
    let client_config = json!({"service": {"namespace": "a", "name": "hook", "port": port}});
    let configuration = serde_json::from_value(json!({"webhooks": [{"clientConfig": client_config}]})).unwrap();
    let webhook = Webhook::all_in(Kind::ValidatingWebhookConfiguration, configuration).next().unwrap();
    DialPlan::new(&webhook, &snapshot, settings)
}

fn dialled_hosts(port: u16, slices: &[(&str, &str)]) -> Result<Vec<String>, Problem> {
    let settings = DialSettings { service_dialling: ServiceDialling::Endpoints, ..DialSettings::default() };
    let plan = plan_for(port, slices, &settings);
    match plan.problem {
        Some(problem) => Err(problem),
        None => Ok(plan.dials.into_iter().map(|dial| dial.host).collect()),
    }
}

#[test]
fn only_the_first_ip_family_is_dialled() {
    assert_eq!(dialled_hosts(443, &[("https", "10.244.1.7"), ("https", "fd01::7")]).unwrap(), ["10.244.1.7"]);
}

#[test]
fn a_relay_does_not_hide_that_the_pods_are_gone() {
    let relay = ("hookway-relay-443", "10.0.0.21");
    assert_eq!(dialled_hosts(61443, &[relay, ("https", "10.244.1.7")]).unwrap(), ["10.0.0.21"]);
    assert_eq!(
        dialled_hosts(61443, &[relay]),
        Err(Problem::new(Code::NoEndpoints, "behind the relay, a/hook has no endpoints".into()))
    );
}

#[test]
fn no_proxy_is_matched_against_what_the_api_server_puts_in_the_url() {
    for (resolves_services_before_proxy, no_proxy, expected) in [
        (false, ".svc", None),
        (false, "10.96.0.0/16", Some("hook.a.svc")),
        (true, ".svc", Some("10.96.0.5")),
        (true, "10.96.0.0/16", None),
    ] {
        let server = ApiServer::for_test("", &[("HTTPS_PROXY", "proxy.test"), ("NO_PROXY", no_proxy)]);
        let settings = DialSettings { resolves_services_before_proxy, ..DialSettings::read(&server, None) };
        let plan = plan_for(443, &[("https", "10.244.1.7")], &settings);
        let proxied = plan.all_dials().find(|dial| dial.uses_proxy_env);
        assert_eq!(proxied.map(|dial| dial.host.as_str()), expected, "{no_proxy}");
    }
}
