//! Shows a webhook that times out, and Hookway curing it, on a real API server.

use std::io::IsTerminal;
use std::process::ExitCode;

use hookway_e2e::{ApiServerOptions, Host, Lab, Webhook, eventually, objects, repository_file};

fn main() -> ExitCode {
    hookway_e2e::program(demo)
}

fn demo(lab: &Lab) {
    say("Starting etcd and kube-apiserver on a host with no route to pods or Services, in namespaces of their own.");
    let host = lab.control_plane_host(0);
    let worker = lab.worker(1);
    worker.refuse_inbound();
    host.use_nameserver("127.0.0.153");
    let api = lab.api_server(&host, ApiServerOptions::default());
    let shell = Shell { host: &host, kubeconfig: &api.kubectl.kubeconfig, dir: lab.path("") };

    say("Adding a healthy webhook: the Service demo/hook at 10.96.0.50, with one pod on a worker \
         that takes no connections.");
    Webhook::start("hook", worker.listen("10.244.1.7:9443"), &lab.pki.issue("hook", None, &["hook.demo.svc"]));
    api.kubectl
        .run_on("create", &(objects::node(&worker) + &objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7")))
        .expect("the objects are valid");
    api.kubectl.apply(&objects::admission_webhook(
        "Validating",
        "pods",
        &objects::by_service(&lab.pki, "hook", "/validate"),
    ));
    lab.write("pod.yaml", objects::pod("web", Some("logger")));
    eventually("the API server to learn of the webhook", || {
        api.kubectl.run_on("create --dry-run=server", &objects::pod("probe", None)).err().ok_or("it has not")
    });

    say("Without Hookway, no pod can be created and the Service has no name:");
    shell.show(CREATE, false);
    shell.show(RESOLVE, false);

    say("Starting Hookway, and its agent, which dials in from the worker with mutual TLS. \
         The API server is neither changed nor restarted:");
    println!("cp-0$   hookway --capture webhooks --route tunnel --sidecar-dir deploy/sidecars &");
    println!("node-1$ hookway --role agent --kubeconfig kubelet.conf &");
    let sidecars = repository_file("deploy/sidecars");
    let hookway = lab.hookway(&host, &format!("--capture webhooks --route tunnel --sidecar-dir {sidecars}"));
    let _agent = lab.agent(&worker, &api, "").ready();
    let _hookway = hookway.ready();
    eventually("the API server to learn of the injector", || {
        let pod = api.kubectl.run_on("create --dry-run=server -o json", &objects::pod("probe", Some("logger")));
        hookway_e2e::holds(pod, |pod| pod.as_ref().is_ok_and(|pod| pod.contains("hookway.dev/injected"))).map(drop)
    });

    say("The same commands now work:");
    shell.show(CREATE, true);
    shell.show(RESOLVE, true);

    say("The pod is annotated `hookway.dev/inject: logger`, so it was stored with that sidecar:");
    let containers = shell.show("kubectl -n demo get pod web -o jsonpath='{.spec.containers[*].name}'", true);
    assert_eq!(containers, "app logger");

    say("Done. The hosts and all their files vanish with this process.");
}

struct Shell<'a> {
    host: &'a Host,
    kubeconfig: &'a str,
    dir: String,
}

impl Shell<'_> {
    /// Runs `command` for the audience. The demo fails if it does not do as was said.
    fn show(&self, command: &str, succeeds: bool) -> String {
        println!("$ {command}");
        let result = self.host.try_sh(&format!("cd {}; export KUBECONFIG={}; {command}", self.dir, self.kubeconfig));
        let (Ok(printed) | Err(printed)) = &result;
        println!("{}", if printed.is_empty() { "(nothing)" } else { printed });
        assert_eq!(result.is_ok(), succeeds);
        printed.clone()
    }
}

fn say(text: &str) {
    let (bold, plain) = if std::io::stdout().is_terminal() { ("\x1b[1m", "\x1b[0m") } else { ("", "") };
    println!("\n{bold}# {text}{plain}");
}

const CREATE: &str = "kubectl create -f pod.yaml";
const RESOLVE: &str = "getent hosts hook.demo.svc";
