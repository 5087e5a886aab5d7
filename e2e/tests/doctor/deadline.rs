//! The doctor's promise to answer in ten seconds.

use std::io;
use std::time::Instant;

use hookway_e2e::objects::{self, by_service, service_with_pod};
use hookway_e2e::{ApiClient, Webhook, eventually, holds, test};
use serde_json::json;

use super::matrix::hang;
use super::{DIALS_ENDPOINTS, doctor, parse_document, webhook_with};
use crate::support::{hosts, serve};

#[test]
#[ignore = "needs the machine to itself"]
fn a_hundred_webhooks_that_hang_are_examined_in_ten_seconds() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        let api = lab.api_server(&host, DIALS_ENDPOINTS);
        let tls = lab.pki.issue("hook", None, &["*.demo.svc"]).server_config();
        let client = ApiClient::new(lab, (host.ip, 443).into());
        let mut manifests = objects::node(&worker);
        for number in 100..200 {
            let name = format!("hook-{number}");
            // They hang at the connection, in the TLS handshake, or in the handler.
            let ip = format!("10.244.{}.{number}", if number % 3 == 0 { 2 } else { 1 });
            let address = format!("{ip}:9443");
            match number % 3 {
                0 => {}
                1 => serve(&worker, &address, |mut stream| io::copy(&mut stream, &mut io::sink()).map(drop)),
                _ => Webhook::start_with_quirk(&name, worker.listen(&address), tls.clone(), hang),
            }
            // From another machine, the doctor reaches each pod through the API server.
            let mut pod = client.create(&parse_document(&objects::pod(&name, None)));
            pod["status"]["podIP"] = ip.clone().into();
            client.must(&format!("PUT {}/status", ApiClient::path_of(&pod)), &pod);
            // Half are called for the same writes, and half each for writes of their own.
            let labels = json!({"case": if number % 2 == 0 { "shared" } else { &name }});
            let fields = json!({"timeoutSeconds": 30, "objectSelector": {"matchLabels": labels}});
            manifests += &service_with_pod(&name, &format!("10.96.0.{number}"), &ip);
            manifests += &webhook_with(&name, &by_service(&lab.pki, &name, "/validate"), &fields);
        }
        worker.drop_incoming("tcp dport 10250");
        api.kubectl.run_on("create", &manifests).unwrap();

        for machine in [&host, &worker] {
            // A doctor that waits for the webhooks is late every time, and one on a busy machine only now and then.
            eventually(&format!("a timely and full answer on {}", machine.name), || {
                let started = Instant::now();
                let summary = doctor(machine, &api, "").summary();
                // From elsewhere, a write that hangs does not show which of the webhooks that share it is to blame.
                let is_reported = |number: i32| {
                    let may_be_a_warning = machine.ip == worker.ip && number % 2 == 0;
                    let has = |mark| summary.contains(&format!("hook-{number} connect-timeout{mark}"));
                    has("") || (may_be_a_warning && has("?"))
                };
                let missed: Vec<_> = (100..200).filter(|number| number % 3 == 0 && !is_reported(*number)).collect();
                println!("on {}, the doctor took {:?}", machine.name, started.elapsed());
                holds((started.elapsed(), missed), |(elapsed, missed)| elapsed.as_secs() < 10 && missed.is_empty())
            });
        }
    });
}
