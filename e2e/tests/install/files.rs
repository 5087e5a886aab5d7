//! What an install writes, under `--root`. These need neither root nor systemd.

use hookway_e2e::{
    ApiServer, ApiServerOptions, Hookway, Kubectl, Lab, Pki, eventually, holds, objects, output, repository_file, test,
};

use crate::support::{assert_has, cluster_with_webhook, mutating, two_api_servers, wait_for_failure};

/// A directory that stands for a host's root filesystem, and the API server that an install there uses.
struct Root<'a> {
    api: &'a ApiServer,
    path: String,
}

impl<'a> Root<'a> {
    /// Creates the directory `name`, with `files` as pairs of a path and its content.
    fn with(lab: &Lab, api: &'a ApiServer, name: &str, files: &[(&str, &str)]) -> Self {
        for (path, content) in files {
            lab.write(&format!("{name}{path}"), content);
        }
        Self { api, path: lab.path(name) }
    }

    /// Runs `hookway COMMAND --root` as an administrator. Returns what it printed, as an error if it failed.
    fn run(&self, command: &str) -> Result<String, String> {
        let flags = format!("--kubeconfig {} {command} --root {}", self.api.kubectl.kubeconfig, self.path);
        output(&mut Hookway::command(&self.api.host, &flags))
    }

    fn read(&self, path: &str) -> String {
        std::fs::read_to_string(format!("{}{path}", self.path)).unwrap()
    }

    /// The path, mode, link target and checksum of everything under the root.
    fn listing(&self) -> String {
        self.api.host.sh(&format!("cd {}; find . -printf '%p %m %l\\n' -type f -exec cksum {{}} \\; | sort", self.path))
    }
}

const RESOLV_CONF_PATH: &str = "/etc/resolv.conf";
/// This has CRLF, a comment and no final newline, all of which an uninstall must preserve.
const RESOLV_CONF_TEXT: &str = "search lab.test\r\nnameserver 10.0.0.2 # first\r\nnameserver 10.0.0.3";
const RESOLV_CONF: (&str, &str) = (RESOLV_CONF_PATH, RESOLV_CONF_TEXT);

#[test]
fn an_install_is_safe_to_repeat_and_an_uninstall_leaves_the_files_as_they_were() {
    test(|lab| {
        let (api, _worker) = cluster_with_webhook(lab, ApiServerOptions::default());
        api.kubectl.must("delete clusterroles,clusterrolebindings hookway");
        let root =
            Root::with(lab, &api, "root", &[RESOLV_CONF, ("/etc/systemd/system/hookway.service", "an older unit")]);
        let before = root.listing();
        assert_has(&root.run("install host --dry-run").unwrap(), "would apply ClusterRole hookway");
        assert_eq!(root.listing(), before);
        assert!(api.kubectl.run("get clusterrole hookway").is_err());

        let printed = root.run("install host --egress").unwrap();
        assert_has(&printed, "--egress-selector-config-file=/etc/hookway/egress-selector.yaml");
        assert_has(&printed, "hostPath");
        assert_has(&root.read("/etc/hookway/config.yaml"), "capture: webhooks\nadvertise: \"10.0.0.10\"");
        assert!(root.read(RESOLV_CONF_PATH).ends_with(&format!("\nnameserver 127.0.0.153\n{}", RESOLV_CONF_TEXT)));
        let own = Kubectl::new(&api.host, format!("{}/etc/hookway/kubeconfig", root.path));
        eventually("its permissions", || own.run("get services -A"));
        assert_has(&own.run("get secrets -n kube-system").unwrap_err(), "hookway-system:hookway-host");

        let installed = root.listing();
        assert!(!root.run("install host --egress").unwrap().contains("write /"));
        root.run("uninstall --dry-run").unwrap();
        assert_eq!(root.listing(), installed);
        root.run("uninstall").unwrap();
        assert_eq!(root.listing(), before);
        assert_eq!(api.kubectl.must("-n hookway-system get secrets,roles -o name"), "");
    });
}

#[test]
fn a_host_that_reaches_its_webhooks_is_not_captured_and_each_resolver_is_treated_by_its_kind() {
    test(|lab| {
        let (api, _worker) =
            cluster_with_webhook(lab, ApiServerOptions { aggregator_routing: true, ..Default::default() });
        api.kubectl.apply(&mutating(lab, "hook"));
        let stub_text = "nameserver 127.0.0.53\n";
        let stub = (RESOLV_CONF_PATH, stub_text);
        let uplink = ("/run/systemd/resolve/resolv.conf", "nameserver 10.0.0.2\n");
        let resolved = Root::with(lab, &api, "resolved", &[stub, uplink]);
        assert_has(&resolved.run("install host --cluster-domain lab.test").unwrap(), "capture stays off");
        assert_eq!(resolved.read("/etc/resolv.conf"), stub_text);
        assert_eq!(
            resolved.read("/etc/systemd/resolved.conf.d/hookway.conf"),
            "[Resolve]\nDNS=127.0.0.153\nDomains=~svc ~lab.test\n"
        );

        let global_dns =
            Root::with(lab, &api, "global_dns", &[stub, ("/etc/systemd/resolved.conf", "[Resolve]\nDNS=10.0.0.2\n")]);
        assert_has(
            &global_dns.run("install host").unwrap(),
            "The resolver is left alone, since systemd-resolved has a DNS= setting",
        );

        let own_ca = Root::with(lab, &api, "own-ca", &[RESOLV_CONF]);
        let flags = "--cluster-domain lab.test --ca-dir /srv/ca --capture off --egress";
        assert_has(&own_ca.run(&format!("install host {flags}")).unwrap(), flags);
        assert_has(&own_ca.read("/etc/systemd/system/hookway.service.d/writable.conf"), r#"ReadWritePaths="/srv/ca""#);
        lab.write("own-ca/etc/hookway/config.yaml", "role: proxy\n");
        assert_has(&own_ca.run("install host --capture off").unwrap(), "this host serves no DNS");
        assert_eq!(own_ca.read(RESOLV_CONF_PATH), RESOLV_CONF_TEXT);

        let config_path = "/etc/hookway/config.yaml";
        let config_text = "\u{feff}# mine\r\nkubeconfig: /etc/hookway/kubeconfig\r\ncapture: off\r\n";
        let config = (config_path, config_text);
        let kubelet = Root::with(lab, &api, "kubelet", &[RESOLV_CONF, ("/var/lib/kubelet/config.yaml", ""), config]);
        assert_has(
            &kubelet.run("install host --capture all").unwrap(),
            "the kubelet would hand a loopback nameserver to pods",
        );
        assert_eq!(kubelet.read(RESOLV_CONF_PATH), RESOLV_CONF_TEXT);
        assert_eq!(kubelet.read(config_path), "# mine\nkubeconfig: /etc/hookway/kubeconfig\ncapture: all\n");
        kubelet.run("uninstall").unwrap();
        assert_eq!(kubelet.read(config_path), config_text);
    });
}

#[test]
fn a_nameserver_that_no_longer_fits_is_removed_and_a_resolv_conf_that_became_a_link_is_kept() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let installed = |name: &str| {
            let root = Root::with(lab, &api, name, &[RESOLV_CONF]);
            root.run("install host --capture off").unwrap();
            assert_has(&root.read(RESOLV_CONF_PATH), "nameserver 127.0.0.153");
            root
        };
        for (name, path, text) in [
            ("moved", "/etc/hookway/config.yaml", "dns-listen: 127.0.0.153:1053"),
            ("kubelet", "/var/lib/kubelet/config.yaml", ""),
        ] {
            let root = installed(name);
            lab.write(&format!("{name}{path}"), text);
            root.run("install host --capture off").unwrap();
            assert_eq!(root.read(RESOLV_CONF_PATH), RESOLV_CONF_TEXT, "{name}");
        }

        let root = installed("linked");
        let link = format!("{}{}", root.path, RESOLV_CONF_PATH);
        api.host.sh(&format!("ln -sf {} {link}", lab.write("stub-resolv.conf", "nameserver 127.0.0.53\n")));
        root.run("uninstall --host-only").unwrap();
        assert!(std::path::Path::new(&link).is_symlink());
    });
}

#[test]
fn a_hardened_host_with_its_own_dns_server_is_installed_all_the_same() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let locked = Root::with(lab, &api, "locked", &[RESOLV_CONF]);
        let hookway = format!("{} --kubeconfig {}", Hookway::binary().display(), api.kubectl.kubeconfig);
        let printed = api.host.sh(&format!(
            "cd {}; umask 077; mount --bind etc/resolv.conf etc/resolv.conf; mount -o remount,bind,ro etc/resolv.conf
             {hookway} install host --capture off --root $PWD; stat -c %a etc/systemd; {hookway} uninstall --root $PWD",
            locked.path
        ));
        assert_has(&printed, "warning: the resolver is left alone");
        assert_has(&printed, "\n755\n");

        let root = Root::with(lab, &api, "root", &[RESOLV_CONF]);
        let _dnsmasq = api.host.listen("0.0.0.0:53");
        assert_has(&root.run("install host --capture off").unwrap(), "so DNS stays off");
        assert_has(&root.read("/etc/hookway/config.yaml"), r#"dns-listen: "off""#);
        assert_eq!(root.read(RESOLV_CONF_PATH), RESOLV_CONF_TEXT);
    });
}

#[test]
fn hosts_that_are_uninstalled_at_the_same_time_leave_no_registration() {
    test(|lab| {
        let apis = two_api_servers(lab);
        let roots = apis.each_ref().map(|api| Root::with(lab, api, &api.host.name, &[RESOLV_CONF]));
        for root in &roots {
            root.run("install host --capture off").unwrap();
        }
        let flags = format!("--role injector --sidecar-dir {}", repository_file("deploy/sidecars"));
        let mut running = apis.each_ref().map(|api| lab.hookway(&api.host, &flags).ready());
        let registration = || apis[0].kubectl.run("get mutatingwebhookconfiguration hookway-injector");
        eventually("the registration", registration);
        eventually("both Leases", || apis[0].kubectl.run("-n hookway-system get leases injector-cp-0 injector-cp-1"));
        for hookway in &mut running {
            hookway.kill();
        }

        std::thread::scope(|scope| {
            for root in &roots {
                scope.spawn(|| root.run("uninstall").unwrap());
            }
        });
        assert_has(&registration().unwrap_err(), "not found");
        assert_eq!(apis[0].kubectl.must("-n hookway-system get roles -o name"), "");
    });
}

#[test]
fn an_install_whose_writes_are_refused_says_so_and_is_finished_by_a_repeat() {
    test(|lab| {
        let (api, _worker) = cluster_with_webhook(lab, ApiServerOptions::default());
        api.kubectl.apply(&objects::webhook_on_everything("*/*", &objects::by_service(&lab.pki, "gone", "/")));
        eventually("writes to fail", || {
            holds(api.kubectl.run("create namespace probe --dry-run=server"), Result::is_err)
        })
        .unwrap_err();
        let root = Root::with(lab, &api, "root", &[RESOLV_CONF]);
        assert_has(&root.run("install host --capture webhooks").unwrap_err(), "the install is not finished");
        let first_ca = root.read("/var/lib/hookway/first-ca/ca.crt");
        assert_has(&root.read("/etc/hookway/kubeconfig"), "client-key-data");

        api.kubectl.must("delete validatingwebhookconfiguration all");
        eventually("the repeat", || root.run("install host --capture webhooks"));
        assert!(!root.read("/etc/hookway/kubeconfig").contains("client-key-data"));
        assert!(!root.listing().contains("first-ca"));
        let get_ca = r"-n hookway-system get secret hookway-ca -o 'jsonpath={.data.ca\.crt}'";
        let stored = api.host.sh(&format!("kubectl --kubeconfig {} {get_ca} | base64 -d", api.kubectl.kubeconfig));
        assert_eq!(stored, first_ca.trim());
    });
}

#[test]
fn another_api_server_is_verified_by_name_and_each_one_that_was_tried_is_named() {
    test(|lab| {
        let (api, worker) = cluster_with_webhook(lab, ApiServerOptions::default());
        api.host.remove_default_routes();
        // Only the second API server reaches the webhook. Like the hard way's, its certificate lacks the ClusterIP.
        let other_host = lab.control_plane_host(1);
        other_host.route_to_pods_of(&worker);
        let serving = lab.pki.issue("hard-way", None, &["10.0.0.11", "kubernetes.default.svc"]);
        let options = ApiServerOptions { aggregator_routing: true, ..Default::default() };
        let other = lab.api_server_with(&other_host, options, |command| {
            command.args(["--tls-cert-file", &serving.certificate_file, "--tls-private-key-file", &serving.key_file])
        });
        let endpoints = || api.kubectl.must("get endpointslice kubernetes -o jsonpath={.endpoints}");
        eventually("its endpoint", || holds(endpoints(), |found| found.contains("10.0.0.11")));
        api.kubectl
            .apply(&objects::webhook_on_everything("secrets", &objects::by_service(&lab.pki, "hook", "/validate")));
        let write = "create secret generic probe --dry-run=server";
        wait_for_failure(&api, write, "failed calling webhook");
        eventually("the other API server to write", || other.kubectl.run(write));

        let root = Root::with(lab, &api, "root", &[RESOLV_CONF]);
        let printed = root.run("install host --capture webhooks").unwrap_err();
        assert_has(&printed, "were tried:\n  https://10.0.0.10: cannot patch secrets: ");
        assert_has(&printed, "\n  https://10.0.0.11:443: accepts the writes");
        let own = Kubectl::new(&api.host, format!("{}/etc/hookway/kubeconfig", root.path));
        assert_has(&root.read("/etc/hookway/kubeconfig"), "https://10.0.0.11:443");
        assert_has(&own.must("auth whoami"), "hookway-system:hookway-host");
    });
}

#[test]
fn an_install_lists_its_changes_for_the_chosen_roles_and_warns_on_a_host_with_no_api_server() {
    test(|lab| {
        let (api, worker) = cluster_with_webhook(lab, ApiServerOptions::default());
        let root = Root::with(lab, &api, "root", &[RESOLV_CONF]);
        let injector = "would have Hookway maintain MutatingWebhookConfiguration hookway-injector";
        let roots = "would have Hookway maintain ConfigMap hookway-system/hookway-roots";
        let all_roles = root.run("install host --capture off --dry-run").unwrap();
        assert!(all_roles.contains(injector) && all_roles.contains(roots), "{all_roles}");
        assert!(!all_roles.contains("no API server"), "{all_roles}");
        let proxy = root.run("install host --capture off --dry-run --role proxy").unwrap();
        assert!(!proxy.contains(injector) && proxy.contains(roots), "{proxy}");
        assert_has(&root.run("install host --capture off --role dns --egress").unwrap_err(), "needs the proxy role");

        let printed = root.run("install host --capture off --role proxy").unwrap();
        assert_has(&printed, "\napply ClusterRole hookway\n");
        assert_has(&printed, " --role proxy --capture off\n");
        assert_has(&root.read("/etc/hookway/config.yaml"), "\nrole: proxy\n");
        assert_eq!(root.read(RESOLV_CONF_PATH), RESOLV_CONF_TEXT);
        root.run("install host --capture off --role proxy --role dns").unwrap();
        assert_has(&root.read(RESOLV_CONF_PATH), "nameserver 127.0.0.153");

        let flags = format!("--kubeconfig {} install host --capture off --root {}", api.kubectl.kubeconfig, root.path);
        let on_worker = output(&mut Hookway::command(&worker, &format!("{flags} --dry-run"))).unwrap();
        assert_has(&on_worker, "warning: no API server was found on this host");
    });
}

#[test]
fn the_wrong_credentials_are_refused_with_the_remedy() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let root = Root::with(lab, &api, "root", &[RESOLV_CONF]);
        let before = root.listing();
        assert_has(&root.run("install agent").unwrap_err(), "holds no kubelet's client certificate");
        let kubelet_kubeconfig = lab.kubelet_kubeconfig(&api, "node-1");
        let kubelet = format!("--kubeconfig {kubelet_kubeconfig}");
        assert_has(
            &root.run(&format!("install host --capture off {kubelet}")).unwrap_err(),
            "administrator's --kubeconfig",
        );
        assert_eq!(root.listing(), before);

        root.run(&format!("install agent --namespace own {kubelet}")).unwrap();
        let installed = root.listing();
        output(&mut Hookway::command(&api.host, &format!("install agent --root {}", root.path))).unwrap();
        assert_eq!(root.listing(), installed, "an upgrade keeps the namespace and the kubeconfig");
        assert_has(
            &root.read("/etc/systemd/system/hookway-agent.service.d/hookway-kubeconfig.conf"),
            &kubelet_kubeconfig,
        );
        root.run("uninstall").unwrap();
        assert_eq!(root.listing(), before);

        root.run("install host --capture off").unwrap();
        let mut stored: serde_json::Value = serde_json::from_str(&root.read("/etc/hookway/kubeconfig")).unwrap();
        stored["clusters"][0]["cluster"]["certificate-authority-data"] = Pki::new("other").bundle().into();
        lab.write("root/etc/hookway/kubeconfig", stored.to_string());
        let installed = root.listing();
        for command in ["install host --capture off", "uninstall --purge"] {
            assert_has(&root.run(command).unwrap_err(), "has another CA than the cluster");
        }
        assert_eq!(root.listing(), installed);
    });
}
