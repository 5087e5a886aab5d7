//! The image, the Helm chart and the manifests made from it, by the commands of their guide.

use std::process::Command;
use std::time::{Duration, Instant};

use hookway_e2e::full::{Controllers, KubeNode, image_test, pod_spec, product_image};
use hookway_e2e::{
    ApiServer, ApiServerOptions, Hookway, Lab, dns, eventually, exchange, guide_block, holds, objects, output,
    repository_file, test, under_load, within,
};
use serde_json::{Value, json};

use crate::support::{assert_has, config_map, containers};

const REGISTRATION: &str = "mutatingwebhookconfiguration hookway-injector";

#[test]
fn the_manifests_are_what_the_chart_renders() {
    test(|lab| {
        output(Command::new(repository_file("deploy/packaging/manifests.sh")).arg(lab.path("rendered"))).unwrap();
        let same =
            output(Command::new("diff").args(["-ru", &repository_file("deploy/manifests"), &lab.path("rendered")]));
        same.unwrap_or_else(|difference| panic!("run `make manifests`:\n{difference}"));

        let everything = render(&["injector", "dns", "gateway"], &[]).unwrap();
        for unwanted in ["kind: Secret", "kind: Job", "helm.sh/hook", "caBundle"] {
            assert!(!everything.contains(unwanted), "{unwanted}");
        }
        assert_has(&everything, &format!("localhost/hookway:{}", env!("CARGO_PKG_VERSION")));
    });
}

#[test]
fn only_agents_that_shield_get_a_capability() {
    test(|_| {
        let added = |flags| render(&["injector", "dns", "gateway", "relay"], flags).unwrap().matches("add: [").count();
        assert_eq!(added(&[]), 0);
        assert_eq!(added(&["--set=agent.shield=true"]), 1);
    });
}

#[test]
fn values_are_checked_and_stay_text() {
    test(|lab| {
        assert_has(&render(&[], &[]).unwrap_err(), "nothing is turned on");
        assert_has(&render(&["dns"], &["--set=dns.enable=true"]).unwrap_err(), "'enable' not allowed");
        assert_has(&render(&["gateway"], &["--set=gateway.route=direct"]).unwrap_err(), "uses no agents");

        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        api.kubectl.must("label namespace hookway-system pod-security.kubernetes.io/warn=restricted");
        let text = "  a: \"{{ b }}\"\r\n---\n# c\n\n";
        let values = json!({
            "agent": {"enabled": false},
            "injector": {"sidecars": {"1.0": text}, "values": {"text": text}, "teamNamespaces": ["demo", "*"]},
            "server": {"extraArgs": [text], "podAnnotations": {"on": "no"}},
        });
        let file = lab.write("values.json", values.to_string());
        let rendered = render(&["injector", "dns", "gateway"], &["--values", &file]).unwrap();
        // `create` fails on a name that deploy/rbac.yaml has taken, and the warnings are Pod Security's.
        api.kubectl.run_on("create --warnings-as-errors", &rendered).unwrap();
        assert_eq!(api.kubectl.get("-n hookway-system configmap hookway-chart-sidecars").unwrap()["data"]["1.0"], text);
        let stored =
            &api.kubectl.get("-n hookway-system configmap hookway-chart-values").unwrap()["data"]["values.json"];
        assert_eq!(serde_json::from_str::<Value>(stored.as_str().unwrap()).unwrap()["text"], text);
        let pod = &api.kubectl.get("-n hookway-system deployment hookway").unwrap()["spec"]["template"];
        assert_eq!(pod["spec"]["containers"][0]["args"].as_array().unwrap().last().unwrap(), text);
        assert_eq!(pod["metadata"]["annotations"]["on"], "no");
        let server = "system:serviceaccount:hookway-system:hookway-chart-server";
        eventually("the grant", || api.kubectl.run(&format!("auth can-i watch configmaps -n default --as {server}")));
    });
}

#[test]
#[ignore = "the full tier needs root"]
fn a_release_does_every_job_through_an_upgrade_and_a_rotation_and_leaves_pods_creatable() {
    image_test(|lab| {
        let cluster = Cluster::start(lab, 2);
        let kubectl = &cluster.api.kubectl;
        // As on a cluster that has no Hookway on its hosts.
        kubectl.must("-n hookway-system delete serviceaccount,role,rolebinding hookway-agent");
        cluster.follow("Install").unwrap();
        eventually("the injector", || answers(cluster.follow("Try the injector"), "app logger"));
        let image = "create --dry-run=server -o jsonpath={.spec.initContainers[0].image}";
        eventually("its values", || {
            answers(kubectl.run_on(image, &objects::pod("mesh", Some("mesh-proxy"))), "mesh.example/proxy:2")
        });
        let resolver = cluster.follow("Use the DNS").unwrap();
        cluster.api.host.use_nameserver(&resolver);
        eventually("the gateway", || {
            holds(cluster.follow("Call the gateway"), |said| said.as_ref().is_ok_and(|text| text.ends_with("\npage")))
        })
        .unwrap();

        let every_job = || {
            answers(containers(kubectl, Some("logger")), "app logger")?;
            cluster.resolves_at(&resolver)?;
            cluster.calls_gateway()
        };
        eventually("an agent to carry a call", || every_job().and_then(|()| cluster.carried_by_an_agent()));

        let old = cluster.pods("app.kubernetes.io/name=hookway");
        assert_eq!(old.len(), 4);
        under_load(every_job, || {
            cluster.follow("Upgrade").unwrap();
            eventually("the old pods, and their Leases, to go", || {
                let left = kubectl.must("-n hookway-system get pods,leases -o name");
                holds(left, |left| old.iter().all(|pod| !left.contains(pod["metadata"]["name"].as_str().unwrap())))
            });
            cluster.sh("hookway certs rotate --wait 80s").unwrap();
        });

        let bundle = || kubectl.must(&format!("get {REGISTRATION} -o jsonpath={{.webhooks[0].clientConfig.caBundle}}"));
        kubectl.must(&format!(
            r#"patch {REGISTRATION} --type json -p [{{"op":"remove","path":"/webhooks/0/clientConfig/caBundle"}}]"#
        ));
        within(5, "the caBundle", || holds(bundle(), |bundle| !bundle.is_empty()));

        cluster.follow("Uninstall").unwrap();
        eventually("the pods to go", || holds(cluster.pods("app.kubernetes.io/name=hookway").len(), |left| *left == 0));
        eventually("a pod to be admitted", || answers(containers(kubectl, Some("logger")), "app"));
        assert_has(&kubectl.get(REGISTRATION).unwrap_err(), "NotFound");
    });
}

#[test]
#[ignore = "the full tier needs root"]
fn the_manifests_of_each_use_work_alone() {
    image_test(|lab| {
        let cluster = Cluster::start(lab, 1);
        let kubectl = &cluster.api.kubectl;
        let using = |name: &str, check: &dyn Fn() -> Result<(), String>| {
            cluster.sh(&format!("kubectl apply -k deploy/manifests/{name}")).unwrap();
            eventually(name, check);
            cluster.sh(&format!("kubectl delete -k deploy/manifests/{name}")).unwrap();
        };

        let on_host = lab.hookway(&cluster.api.host, "--role proxy --route tunnel");
        using("agents", &|| {
            let stream = on_host.dial(hookway_e2e::Inbound::EgressSocket, "web.demo.svc:80")?;
            answers(exchange(stream, "GET /", "").map(|reply| reply.body).map_err(|error| error.to_string()), "page\n")
        });
        using("dns", &|| cluster.resolves_at(&cluster.follow("Use the DNS")?));
        cluster.sh("hookway certs issue kube-apiserver --out egress-client").unwrap();
        using("gateway", &|| cluster.calls_gateway().and_then(|()| cluster.carried_by_an_agent()));

        kubectl.apply(&config_map("hookway-system", "side", "hookway.dev/sidecar=true", SIDECAR));
        cluster.follow("Without Helm").unwrap();
        eventually("the injector", || answers(containers(kubectl, Some("side")), "app side"));
    });
}

#[test]
#[ignore = "the full tier needs root"]
fn the_charts_injector_and_one_in_tumblrs_deployment_wait_for_late_role_bindings() {
    image_test(|lab| {
        let cluster = Cluster::start(lab, 1);
        let kubectl = &cluster.api.kubectl;
        let serving = lab.pki.issue("injector", None, &["k8s-sidecar-injector.hookway-system.svc"]);
        kubectl.must(&format!(
            "-n hookway-system create secret generic k8s-sidecar-injector \
             --from-file sidecar-injector.crt={} --from-file sidecar-injector.key={}",
            serving.certificate_file, serving.key_file
        ));
        kubectl.apply(&config_map("hookway-system", "ours", "hookway.dev/sidecar=true", SIDECAR));
        kubectl.apply(&config_map(
            "hookway-system",
            "theirs",
            "app=k8s-sidecar-injector",
            "name: side\ncontainers: [{name: theirs, image: t}]",
        ));
        let theirs = include_str!("tumblr_deployment.yaml").replace("CA_BUNDLE", &lab.pki.bundle());
        let theirs = theirs
            .replace("tumblr/k8s-sidecar-injector:latest", concat!("localhost/hookway:", env!("CARGO_PKG_VERSION")));
        let all = format!("{}\n---\n{theirs}", render(&["injector"], &[]).unwrap());
        let (bindings, rest): (Vec<_>, Vec<_>) =
            all.split("\n---\n").partition(|object| object.contains("RoleBinding\n"));
        kubectl.apply(&rest.join("\n---\n"));

        let says = |pod: &Value, port: u16, missing: &str| {
            holds(cluster.admin(pod, port, "/readyz"), |reply| reply.as_ref().is_ok_and(|body| body.contains(missing)))
                .is_ok()
        };
        let all_wait = || {
            let ours = cluster.pods("app.kubernetes.io/name=hookway");
            let theirs = cluster.pods("k8s-app");
            let explained = ours.iter().filter(|pod| says(pod, 15020, "cannot list secrets")).count()
                + theirs.iter().filter(|pod| says(pod, 9000, "cannot list configmaps")).count();
            holds((explained, cluster.ready_and_restarts()), |seen| *seen == (3, (0, 0)))
        };
        eventually("each pod to say what it lacks", all_wait);
        // The delay is what is being tested.
        let since = Instant::now();
        while since.elapsed() < Duration::from_secs(20) {
            all_wait().unwrap();
            std::thread::sleep(Duration::from_secs(4));
        }
        assert_has(&kubectl.get(REGISTRATION).unwrap_err(), "NotFound");

        kubectl.apply(&bindings.join("\n---\n"));
        eventually("each pod to be ready", || holds(cluster.ready_and_restarts(), |seen| *seen == (3, 0)));
        let create = "create --dry-run=server -o jsonpath={.spec.containers[*].name}";
        eventually("the registration", || kubectl.get(REGISTRATION));
        eventually("the chart's injector", || answers(containers(kubectl, Some("side")), "app side"));

        // The chart's would answer tumblr's annotation too.
        kubectl.must("delete clusterrole hookway-chart-injector");
        eventually("the registration to go with its owner", || {
            holds(kubectl.get(REGISTRATION), Result::is_err).map(drop)
        });
        let asking = objects::pod("probe", Some("side")).replace("hookway.dev/inject", "injector.tumblr.com/request");
        eventually("tumblr's Deployment", || answers(kubectl.run_on(create, &asking), "app theirs"));
        eventually("the chart's pods to give up", || holds(cluster.ready_and_restarts(), |seen| *seen == (1, 0)));
        assert_has(&kubectl.get(REGISTRATION).unwrap_err(), "NotFound");
    });
}

#[test]
#[ignore = "it shares the full tier's static build"]
fn a_tarball_matches_its_checksum_and_its_binary_needs_no_other_file() {
    image_test(|lab| {
        let version = env!("CARGO_PKG_VERSION");
        let binaries = repository_file("target/static/dev");
        let arch = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
        let printed = lab.control_plane_host(0).sh(&format!(
            "COMPRESSION=none {} {binaries} {WORK} {arch} >/dev/null; cd {WORK}
             sha256sum --quiet --check SHA256SUMS; tar -xf hookway-{version}-linux-{arch}.tar.gz --strip-components 1
             grep -q doctor completions/hookway.bash; test -s LICENSE; test -s deploy/helm/hookway/Chart.yaml
             chroot . /hookway --version",
            repository_file("deploy/packaging/dist.sh"),
        ));
        assert_eq!(printed, format!("hookway {version}"));
    });
}

/// Nodes that have the image, an API server that reaches their pods and Services, and the Service `demo/web`.
pub(crate) struct Cluster {
    pub(crate) api: ApiServer,
    _controllers: Controllers,
    pub(crate) nodes: Vec<KubeNode>,
}

impl Cluster {
    pub(crate) fn start(lab: &Lab, count: u8) -> Self {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let controllers = lab.controllers_with(&api, &["garbagecollector"]);
        let nodes: Vec<_> =
            (1..=count).map(|number| lab.kube_node(&lab.bare_worker(number), number, &api, "nftables")).collect();
        api.host.sh(&format!(
            "mkdir -p {WORK}/dist {WORK}/bin; cd {WORK}; ln -s {} deploy; ln -s {} dist; ln -s {} bin
             ip route add 10.96.0.0/16 via {}",
            repository_file("deploy"),
            product_image(),
            Hookway::binary().display(),
            nodes[0].host.ip,
        ));
        for node in &nodes {
            api.host.route_to_pods_of(&node.host);
            for other in nodes.iter().filter(|other| other.host.ip != node.host.ip) {
                other.host.route_to_pods_of(&node.host);
            }
            // Calls to a Service come in by eth0 and may leave by it, and a redirect would send them past kube-proxy.
            node.host
                .sh("echo 0 | tee /proc/sys/net/ipv4/conf/*/send_redirects; echo 1 > /proc/sys/net/ipv4/ip_forward");
            node.wait_until_ready(&api);
            node.sh(&format!("cd {WORK}; {}", guide_block(GUIDE, "The image", 1)));
        }
        let spec = pod_spec(&["sh", "-c", "echo page > /tmp/index.html; httpd -f -p 8080 -h /tmp"]);
        let metadata = json!({"name": "web", "namespace": "demo", "labels": {"app": "web"}});
        api.kubectl
            .apply(&objects::document(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})));
        api.kubectl.must("-n demo expose pod web --port 80 --target-port 8080 --cluster-ip 10.96.0.50");
        Self { api, _controllers: controllers, nodes }
    }

    /// Runs the first commands under a heading of the guide.
    fn follow(&self, heading: &str) -> Result<String, String> {
        self.sh(&guide_block(GUIDE, heading, 0).replace(" --wait", " --wait --timeout 90s"))
    }

    pub(crate) fn sh(&self, script: &str) -> Result<String, String> {
        let kubeconfig = &self.api.kubectl.kubeconfig;
        self.api.host.try_sh(&format!("cd {WORK}; export KUBECONFIG={kubeconfig} PATH={WORK}/bin:$PATH\n{script}"))
    }

    pub(crate) fn resolves_at(&self, resolver: &str) -> Result<(), String> {
        let reply =
            dns::ask(&self.api.host, &format!("{resolver}:53"), &dns::query("web.demo.svc.cluster.local.", "A"));
        answers(Ok(dns::summary(reply)), "NoError 10.96.0.50")
    }

    /// Calls `demo/web` through the gateway. It dials by address, so that it needs no DNS.
    fn calls_gateway(&self) -> Result<(), String> {
        let address =
            self.api.kubectl.run("-n hookway-system get service hookway-egress -o jsonpath={.spec.clusterIP}")?;
        let guide = guide_block(GUIDE, "Call the gateway", 0);
        let curl = guide[guide.find("curl").unwrap()..].trim_end();
        answers(
            self.sh(&format!("{curl} --max-time 6 --resolve hookway-egress.hookway-system.svc:8131:{address}")),
            "page",
        )
    }

    fn carried_by_an_agent(&self) -> Result<(), String> {
        let pods = self.pods("app.kubernetes.io/component=server");
        let metrics: String = pods.iter().filter_map(|pod| self.admin(pod, 15020, "/metrics").ok()).collect();
        let mut paths = metrics.lines().filter(|line| line.starts_with("hookway_proxy_paths_total"));
        paths.any(|line| line.contains("\"agent\"") && !line.ends_with(" 0")).then_some(()).ok_or("none has".into())
    }

    fn pods(&self, selector: &str) -> Vec<Value> {
        self.api.kubectl.get(&format!("-n hookway-system pods -l {selector}")).unwrap()["items"]
            .as_array()
            .unwrap()
            .clone()
    }

    fn admin(&self, pod: &Value, port: u16, path: &str) -> std::io::Result<String> {
        let ip = pod["status"]["podIP"].as_str().ok_or(std::io::ErrorKind::NotConnected)?;
        Ok(exchange(self.api.host.connect(&format!("{ip}:{port}"))?, &format!("GET {path}"), "")?.body)
    }

    /// How many pods of Hookway's namespace are ready, and how many times they have restarted.
    fn ready_and_restarts(&self) -> (usize, u64) {
        let pods = self.pods("pod-template-hash");
        let statuses = || pods.iter().map(|pod| &pod["status"]["containerStatuses"][0]);
        let ready = statuses().filter(|status| status["ready"] == true).count();
        (ready, statuses().filter_map(|status| status["restartCount"].as_u64()).sum())
    }
}

pub(crate) fn render(uses: &[&str], flags: &[&str]) -> Result<String, String> {
    let chart = repository_file("deploy/helm/hookway");
    let mut helm = Command::new("helm");
    helm.args(["template", "hookway", &chart, "--namespace=hookway-system"]);
    output(helm.args(uses.iter().map(|name| format!("--values={chart}/uses/{name}.yaml"))).args(flags))
}

fn answers(result: Result<String, String>, expected: &str) -> Result<(), String> {
    holds(result?, |answer| answer == expected).map(drop)
}

const GUIDE: &str = "docs/guides/in-cluster.md";
/// The working directory of the guide's commands. It stands in for the repository, which they must not write to.
pub(crate) const WORK: &str = "/run/lab/work";
const SIDECAR: &str = "name: side\ncontainers: [{name: side, image: side}]";
