//! Measures a write through the API server, with its webhook behind the tunnel or directly routable.

use hookway_e2e::{ApiServerOptions, Lab, Webhook, eventually, holds, objects};
use serde_json::json;

use crate::api::Api;
use crate::client::times;
use crate::row::Target::AtMost;
use crate::row::{Row, median};
use crate::run::Run;
use crate::{idle, proxy};

pub(crate) fn measure(lab: &Lab, run: &Run) {
    let (host, worker) = proxy::hosts(lab);
    let server = lab.api_server(&host, ApiServerOptions::default());
    Webhook::start(
        "hook",
        worker.listen("0.0.0.0:9443"),
        &lab.pki.issue("hook", None, &["hook.demo.svc", "10.244.1.9"]),
    );
    let [gateway, _agent] = idle::with_agent(lab, run, &server, &worker, "--capture webhooks --route tunnel");
    server.kubectl.apply(&objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7"));
    let direct = json!({"url": "https://10.244.1.9:9443/mutate", "caBundle": lab.pki.bundle()});
    for (namespace, client) in [("behind", objects::by_service(&lab.pki, "hook", "/mutate")), ("direct", direct)] {
        let webhook = objects::admission_webhook("Mutating", "configmaps", &client)
            .replace(r#""name":"configmaps""#, &format!(r#""name":"{namespace}""#))
            .replace(r#"metadata.name":"demo""#, &format!(r#"metadata.name":"{namespace}""#));
        server.kubectl.apply(&(objects::namespace(namespace) + &webhook));
    }

    let api = Api::new(&server);
    let object = json!({"metadata": {"generateName": "bench-"}});
    let write = |namespace: &str| {
        let stored = api.send("POST", &format!("/api/v1/namespaces/{namespace}/configmaps"), &object);
        holds(stored, |stored| stored.as_ref().is_ok_and(|stored| stored.contains("mutated-by"))).map(drop)
    };
    eventually("both webhooks", || write("behind").and(write("direct")));
    // The API server's pace drifts by more than the tunnel costs, so the two take turns at every write.
    let time = |namespace| times(1, || write(namespace).unwrap())[0];
    let rounds =
        run.rounds(&[()], |()| (0..WRITES).map(|_| ["behind", "direct"].map(time)).collect::<Vec<_>>()).concat();
    let times = [0, 1].map(|side| {
        rounds.iter().map(|pairs| median(&pairs.iter().map(|pair| pair[side]).collect::<Vec<_>>())).collect::<Vec<_>>()
    });
    assert!(gateway.metric("hookway_proxy_bytes_total", &[]) > 100_000.0, "the calls did not take the tunnel");
    let row = Row::new("A write, its webhook behind the tunnel", "µs", &times[0], AtMost(1.1));
    run.record(row.beside("directly routable", &times[1]));
}

const WRITES: usize = 100;
