//! Follows the kubeadm guide from its first command to its last, on a cluster that the real kubeadm has made.

use std::collections::BTreeSet;

use hookway_e2e::full::pod_spec;
use hookway_e2e::{
    KubeadmCluster, Lab, Machine, Process, build_deb, eventually, full_test, guide_block, holds, objects,
    repository_file, under_load,
};
use serde_json::{Value, json};

use crate::support::{CREATE, assert_has, mutating};

const GUIDE: &str = "docs/guides/kubeadm.md";
const EGRESS: &str = "kubectl logs and exec";
const LOGS: &str = "-n demo logs hook";

/// The steps share one test, because each starts from the state that the one before it leaves.
#[test]
#[ignore = "the full tier needs root"]
fn needing_1_34_the_guide_leads_from_the_package_through_an_upgrade_to_removal() {
    full_test(|lab| {
        let cluster = KubeadmCluster::start(lab);
        run_webhook(lab, &cluster);
        let before = state(&cluster);
        cluster.worker.host.refuse_inbound();
        cluster.kubectl.apply(&patient(&mutating(lab, "hook")));
        // The API server takes 30 s to give up on a kubelet, so this runs beside the install.
        let mut logs = Process::spawn("kubectl-logs", &mut cluster.kubectl.command(LOGS));

        the_webhook_fails_as_the_readme_says(&cluster);
        install(lab, &cluster);
        the_host_and_its_pods_resolve_names(&cluster);
        assert!(!logs.wait().success());
        assert_has(&logs.log(), "dial tcp 10.0.0.21:10250");
        let kubeadm_config = cluster.kubectl.must(KUBEADM_CONFIG);
        switch_to_the_egress_socket(lab, &cluster);
        a_webhook_with_a_url_answers(lab, &cluster);
        upgrade(lab, &cluster);

        cluster.worker.sh("nft delete table inet firewall");
        remove(lab, &cluster, &kubeadm_config);
        eventually("the webhook, by the host's own route", || call_webhook(&cluster));
        a_pod_resolves_names(&cluster);
        cluster.kubectl.must("delete mutatingwebhookconfiguration configmaps");
        let after = state(&cluster);
        let differences: Vec<_> = before.symmetric_difference(&after).collect();
        assert!(differences.is_empty(), "only before, or only afterwards: {differences:#?}");
    });
}

/// Runs the pod of the Service `demo/hook` on the worker.
fn run_webhook(lab: &Lab, cluster: &KubeadmCluster) {
    let identity = lab.pki.issue("hook", None, &["hook.demo.svc"]);
    let script = format!(
        "echo started; exec /run/lab/bin/examples/webhook hook {} {}",
        identity.certificate_file, identity.key_file
    );
    let mut spec = pod_spec(&["sh", "-c", &script]);
    spec["dnsPolicy"] = json!("ClusterFirst");
    spec["containers"][0]["readinessProbe"] = json!({"tcpSocket": {"port": 9443}, "periodSeconds": 1});
    cluster.kubectl.apply(&(objects::namespace("demo") + &pod("hook", &spec)));
    cluster.kubectl.must("-n demo expose pod hook --port 443 --target-port 9443 --cluster-ip 10.96.0.50");
    cluster.kubectl.must("-n demo wait --for condition=Ready --timeout 90s pod/hook");
    eventually("kube-proxy to lead to the pod", || cluster.control_plane.host.connect("10.96.0.50:443"));
}

fn the_webhook_fails_as_the_readme_says(cluster: &KubeadmCluster) {
    let readme = std::fs::read_to_string(repository_file("README.md")).unwrap();
    let quoted = readme.lines().find(|line| line.contains("failed calling webhook")).unwrap();
    let is_as_quoted = |error: &String| quoted.split('…').all(|part| error.contains(part.trim_matches([' ', '"'])));
    eventually(quoted, || holds(cluster.kubectl.run(CREATE), |result| result.as_ref().is_err_and(is_as_quoted)))
        .unwrap_err();
}

fn install(lab: &Lab, cluster: &KubeadmCluster) {
    let KubeadmCluster { control_plane, worker, .. } = cluster;
    let package = build_deb(lab, "0.1.0");
    for machine in [control_plane, worker] {
        machine.follow(GUIDE, "Install", 0);
    }
    std::fs::remove_file(package).unwrap();

    let verdict = control_plane.try_sh(&guide_block(GUIDE, "Install", 1)).unwrap_err();
    assert_has(&verdict, "connect-timeout");
    let printed = control_plane.follow(GUIDE, "Install", 2);
    assert_has(&printed, "crictl stopp");
    assert_has(&printed, "`kubectl logs` and `kubectl exec` fail on node-1,");
    assert_has(&printed, "--egress");
    worker.follow(GUIDE, "Install", 3);
    call_webhook(cluster).unwrap();
    let verdict = control_plane.try_sh(&guide_block(GUIDE, "Install", 4)).unwrap_err();
    assert_has(&verdict, "FAIL kubelet-unreachable");
    assert_has(&verdict, " 1 error, ");
}

fn the_host_and_its_pods_resolve_names(cluster: &KubeadmCluster) {
    let site = cluster.nameserver.ip.to_string();
    assert_has(&cluster.control_plane.sh("getent hosts hook.demo.svc"), "10.96.0.50");
    assert_has(&cluster.control_plane.sh("getent hosts www.example.test"), &site);

    let mut spec = pod_spec(&["sleep", "600"]);
    spec["nodeName"] = json!("cp-0");
    cluster.kubectl.apply(&pod("probe", &spec));
    // A new CoreDNS on that host forwards to the same nameservers, and exits if they lead back to it.
    cluster.kubectl.must("cordon node-1");
    cluster.kubectl.must("-n kube-system delete pods -l k8s-app=kube-dns --grace-period 1");
    cluster.kubectl.must("-n demo wait --for condition=Ready --timeout 90s pod/probe");
    let nameservers = cluster.kubectl.must("-n demo exec probe -- grep ^nameserver /etc/resolv.conf");
    assert_eq!(nameservers, format!("nameserver 10.0.0.10\nnameserver {site}"));
    assert_has(&cluster.kubectl.must("-n demo exec probe -- nslookup -type=a www.example.test 10.0.0.10"), &site);
    cluster.kubectl.must("-n demo delete pod probe");
    cluster.kubectl.must("-n kube-system rollout status --timeout 90s deployment/coredns");
    cluster.kubectl.must("uncordon node-1");
}

/// Looks up a name of the cluster and one of the site, in a pod that uses CoreDNS.
fn a_pod_resolves_names(cluster: &KubeadmCluster) {
    let site = cluster.nameserver.ip.to_string();
    for (name, address) in [("hook.demo.svc.cluster.local", "10.96.0.50"), ("brief.example.test", &site)] {
        eventually(name, || {
            let answer = cluster.kubectl.run(&format!("-n demo exec hook -- nslookup -type=a {name}"))?;
            holds(answer, |answer| answer.contains(address))
        });
    }
}

fn switch_to_the_egress_socket(lab: &Lab, cluster: &KubeadmCluster) {
    let host = &cluster.control_plane;
    let printed = host.follow(GUIDE, EGRESS, 0);
    let edit = guide_block(GUIDE, EGRESS, 1);
    let additions: Vec<_> = printed.lines().filter_map(|line| line.strip_prefix("    - ")).collect();
    assert_eq!(additions.len(), 5, "{printed}");
    additions.iter().for_each(|addition| assert_has(&edit, addition));

    cluster.restarting_api_server(|| host.sh(&edit));
    assert_eq!(eventually("the pod's log", || cluster.kubectl.run(LOGS)), "started");
    eventually("the webhook", || call_webhook(cluster));
    a_pod_resolves_names(cluster);
    host.follow(GUIDE, "Install", 4);
    let manifest = || host.sh("cat /etc/kubernetes/manifests/kube-apiserver.yaml");
    let edited = manifest();
    host.sh(&edit);
    assert_eq!(manifest(), edited, "a repeat changes nothing");

    assert_ne!(lost_in_a_kubeadm_upgrade(host), Vec::<String>::new());
    let guide = std::fs::read_to_string(repository_file(GUIDE)).unwrap();
    let entries = guide.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    let entries = entries.lines().map(|line| line.strip_prefix("   ").unwrap()).collect::<Vec<_>>().join("\n");
    let config = cluster.kubectl.must(KUBEADM_CONFIG).replace("apiServer: {}\n", &entries);
    edit_kubeadm_config(lab, host, &guide_block(GUIDE, EGRESS, 2), &config);
    assert_eq!(lost_in_a_kubeadm_upgrade(host), Vec::<String>::new());
}

/// The API server's pod is new, so it has the nameservers that the install gave the host.
fn a_webhook_with_a_url_answers(lab: &Lab, cluster: &KubeadmCluster) {
    let by_url = json!({"url": "https://hook.demo.svc/validate", "caBundle": lab.pki.bundle()});
    cluster.kubectl.apply(&patient(&objects::admission_webhook("Validating", "secrets", &by_url)));
    eventually("the webhook's refusal", || {
        let result = cluster.kubectl.run("-n demo create secret generic forbidden --dry-run=server");
        holds(result, |result| result.as_ref().is_err_and(|error| error.contains("hook says no"))).map(drop)
    });
    cluster.kubectl.must("delete validatingwebhookconfiguration secrets");
}

fn upgrade(lab: &Lab, cluster: &KubeadmCluster) {
    let machines = [(&cluster.control_plane, "hookway"), (&cluster.worker, "hookway-agent")];
    // `build_deb` appends the package's version to the binary.
    let running_versions = || {
        machines.map(|(machine, unit)| {
            machine.sh(&format!("tail -c 6 /proc/$(systemctl show --value --property MainPID {unit})/exe"))
        })
    };
    assert_eq!(running_versions(), ["0.1.0"; 2]);
    build_deb(lab, "0.2.0");
    under_load(
        || call_webhook(cluster),
        || {
            cluster.control_plane.follow(GUIDE, "Upgrade", 0);
            cluster.worker.follow(GUIDE, "Upgrade", 1);
        },
    );
    assert_eq!(running_versions(), ["0.2.0"; 2]);
    assert_eq!(cluster.kubectl.must(LOGS), "started");
}

fn remove(lab: &Lab, cluster: &KubeadmCluster, kubeadm_config: &str) {
    let KubeadmCluster { control_plane, worker, .. } = cluster;
    edit_kubeadm_config(lab, control_plane, &guide_block(GUIDE, "Remove", 0), &format!("{kubeadm_config}\n"));
    cluster.restarting_api_server(|| control_plane.follow(GUIDE, "Remove", 1));
    let printed = control_plane.follow(GUIDE, "Remove", 2);
    assert_has(&printed, "calls demo/hook:443 through Hookway");
    assert!(!printed.contains("egress socket"), "{printed}");
    worker.follow(GUIDE, "Remove", 2);
    control_plane.follow(GUIDE, "Remove", 3);
}

fn call_webhook(cluster: &KubeadmCluster) -> Result<(), String> {
    holds(cluster.kubectl.run(CREATE)?, |answered_by| answered_by == "hook").map(drop)
}

/// Runs `kubectl_edit` with an editor that saves `config` as kubeadm's ClusterConfiguration.
fn edit_kubeadm_config(lab: &Lab, host: &Machine, kubectl_edit: &str, config: &str) {
    let patch = lab.write("patch.json", json!({"data": {"ClusterConfiguration": config}}).to_string());
    let editor =
        format!(r#"saved=$(kubectl patch --local -f "$1" --patch-file {patch} -o yaml); echo "$saved" > "$1""#);
    host.sh(&format!("export KUBE_EDITOR='bash -e {}'\n{kubectl_edit}", lab.write("editor", editor)));
}

/// The lines that kubeadm would take out of the static pods' manifests, and not merely move.
fn lost_in_a_kubeadm_upgrade(host: &Machine) -> Vec<String> {
    let diff = host.sh("kubeadm upgrade diff $(kubeadm version --output short)");
    let lines = |sign: &str| diff.lines().filter_map(|line| line.strip_prefix(sign)).collect::<BTreeSet<_>>();
    lines("- ").difference(&lines("+ ")).map(ToString::to_string).collect()
}

/// One line for each file, rule and object that Hookway could leave behind or alter.
fn state(cluster: &KubeadmCluster) -> BTreeSet<String> {
    let kinds = cluster.kubectl.must("api-resources --verbs list -o name");
    // Events expire by themselves, and the test has replaced CoreDNS's pods.
    let kinds: Vec<_> = kinds.lines().filter(|kind| !kind.starts_with("events") && *kind != "pods").collect();
    let columns = "custom-columns=:.kind,:.metadata.namespace,:.metadata.name";
    let objects = cluster.kubectl.must(&format!("get {} --all-namespaces -o {columns}", kinds.join(",")));
    let parts = [
        ("cluster", objects),
        ("kubeadm-config", cluster.kubectl.must(KUBEADM_CONFIG)),
        ("cp-0", cluster.control_plane.sh(MACHINE_STATE)),
        ("node-1", cluster.worker.sh(MACHINE_STATE)),
    ];
    let without_padding = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let lines = parts.iter().flat_map(|(place, text)| text.lines().map(move |line| (place, line)));
    lines.map(|(place, line)| format!("{place}: {}", without_padding(line))).collect()
}

fn pod(name: &str, spec: &Value) -> String {
    let metadata = json!({"name": name, "namespace": "demo", "labels": {"app": name}});
    objects::document(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
}

/// Gives a webhook Kubernetes' default timeout of 10 s in place of the lab's short one.
fn patient(configuration: &str) -> String {
    configuration.replace(r#""timeoutSeconds":3"#, r#""timeoutSeconds":10"#)
}

const KUBEADM_CONFIG: &str = "-n kube-system get configmap kubeadm-config -o jsonpath={.data.ClusterConfiguration}";
/// Lists a machine's settings, leaving out what the kubelet, containerd and kube-proxy change as pods come and go. The
/// upper layers of its overlays hold the files that differ from the real machine's.
const MACHINE_STATE: &str = r"
    find ~/upper/etc ~/upper/usr/local/bin /etc/systemd/system -printf '%p %m %l\n' -type f -exec cksum {} +
    find ~/upper/usr/bin ~/upper/usr/share /run -xdev -name '*hookway*' ! -path /run/hookway
    ls -A /var/lib; [ ! -e /run/hookway ] || ls -A /run/hookway
    dpkg --get-selections; systemctl list-units --all --plain --no-legend 'hookway*'
    nft list tables; ip rule; ip -6 rule; ip -4 route show table all
    resolvectl dns eth0; resolvectl domain | grep Global; cat /run/systemd/resolve/resolv.conf";
