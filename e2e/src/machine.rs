//! A lab host with a real systemd as its first process, and an `/etc`, `/usr/local/bin` and `/var/lib` of its own.

use std::process::Command;

use crate::{Hookway, Host, Kubectl, Lab, Process, eventually, guide_block, output};

/// A host that runs systemd, for testing the installer and the units that it writes.
pub struct Machine {
    pub host: Host,
    /// The working directory of commands. Every machine shares it, and it holds `./hookway`.
    pub dir: String,
    init: Process,
    pid: String,
    cgroup: String,
}

impl Machine {
    /// Starts systemd on `host`, and waits until it answers.
    pub fn boot(lab: &Lab, host: Host) -> Self {
        let name = &host.name;
        let own = host.dir();
        let dir = lab.path("home");
        let cgroup = host.sh(r#"own_cgroup=$(findmnt -nft cgroup2 -o TARGET)$(sed -n 's/^0:://p' /proc/self/cgroup)
            mktemp -d "$own_cgroup/hookway-lab-XXXXXX""#);
        // This systemd sees none of the real machine's units or generators, and cannot change the kernel's settings.
        let script = format!(
            r#"for path in /etc /usr/local/bin /tmp /var/tmp; do
                mkdir -p {own}/upper$path {own}/work$path; chmod --reference $path {own}/upper$path
                mount -t overlay -o lowerdir=$path,upperdir={own}/upper$path,workdir={own}/work$path overlay $path
            done
            for path in /var/lib /var/log /etc/systemd/system; do mount -t tmpfs -o mode=755 tmpfs $path; done
            mkdir -p {own}/run {dir}; mount -t tmpfs -o mode=755 tmpfs {own}/run; mkdir {own}/run/lab
            mount --bind /run/lab {own}/run/lab; mount --no-mtab --move {own}/run /run
            mount --bind -o ro /proc/sys /proc/sys; mount -o remount,bind,ro /sys
            mount -t cgroup2 cgroup2 /sys/fs/cgroup
            rm -rf /etc/resolv.conf /etc/hookway /etc/kubernetes /usr/local/bin/hookway
            cp {own}/hosts {own}/nsswitch.conf /etc/; echo {name} > /etc/hostname
            echo 'nameserver 10.0.0.21' > /etc/resolv.conf
            printf '#!/bin/sh\nexec "$@"\n' > /usr/local/bin/sudo; chmod +x /usr/local/bin/sudo
            ln -sf "$1" {dir}/hookway
            cd /etc/systemd/system; mkdir service.d
            for target in multi-user sysinit basic; do printf '[Unit]\nDefaultDependencies=no\n' > $target.target; done
            printf '[Service]\nStandardOutput=append:{logs}/90-%%N-{name}\n' > service.d/log.conf
            exec env container=lab SYSTEMD_UNIT_PATH=/etc/systemd/system \
                SYSTEMD_GENERATOR_PATH=/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/none \
                /lib/systemd/systemd --system --unit=multi-user.target --log-target=null --show-status=no"#,
            logs = lab.path("logs"),
        );
        let enter = format!(
            r#"echo $$ > {cgroup}/cgroup.procs
            exec unshare --cgroup --pid --fork --kill-child --mount-proc sh -ec "$@""#
        );
        let init = Process::spawn(
            &format!("hookway-systemd-{name}"),
            host.command("sh").args(["-ec", &enter, "sh", &script, "sh"]).arg(Hookway::binary()),
        );
        let pid = eventually("systemd's process", || {
            let pids = host.try_sh(&format!("cat {cgroup}/init.scope/cgroup.procs"))?;
            pids.lines().find(|pid| *pid != init.id().to_string()).map(String::from).ok_or(format!("only {pids:?}"))
        });
        let machine = Self { host, dir, init, pid, cgroup };
        eventually("systemd to answer", || machine.try_sh("systemctl is-active multi-user.target"));
        machine
    }

    /// A command that runs `script` on this machine, where it can reach systemd.
    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args([
            "--target",
            &self.pid,
            "--net",
            "--uts",
            "--mount",
            "--pid",
            "sh",
            "-ec",
            &format!("cd {}\n{script}", self.dir),
        ]);
        command.env("HOME", self.host.dir()).env("PATH", format!("/usr/local/bin:{}", std::env::var("PATH").unwrap()));
        command
    }

    pub fn try_sh(&self, script: &str) -> Result<String, String> {
        output(&mut self.command(script))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).unwrap_or_else(|error| panic!("on {}, `{script}` failed: {error}", self.host.name))
    }

    /// Runs the commands of a guide: the code block number `index` under `heading` on `page`.
    #[track_caller]
    pub fn follow(&self, page: &str, heading: &str, index: usize) -> String {
        self.sh(&guide_block(page, heading, index))
    }

    /// Lists every file that an install could touch, with its mode and checksum, and the nftables and routing rules.
    pub fn files(&self) -> String {
        self.sh("cd /; for path in etc/resolv.conf etc/dnssec-trust-anchors.d etc/hookway etc/systemd \
                 usr/local/bin/hookway var/lib; do \
                 [ ! -e $path ] || find $path -printf '%p %m %l\\n' -type f -exec cksum {} \\; ; \
                 done | sort; nft list ruleset; ip rule")
    }

    /// Starts an API server by a unit of the same form, and with the same flags, as Kubernetes the Hard Way's.
    pub fn start_api_server(&self, lab: &Lab, more_flags: &[&str]) -> Kubectl {
        let ip = self.host.ip.to_string();
        if !std::path::Path::new(&lab.path("accounts.key")).exists() {
            self.sh(&format!("openssl genrsa -out {} 2048", lab.path("accounts.key")));
            lab.restart_etcd();
        }
        let serving = lab.pki.issue("kubernetes", None, &[&ip, "127.0.0.1", "kubernetes.default.svc"]);
        let ca = &lab.pki.ca_file;
        let key = lab.path("accounts.key");
        let flags = format!(
            "--allow-privileged=true --apiserver-count=1 --authorization-mode=Node,RBAC \
             --bind-address=0.0.0.0 --client-ca-file={ca} \
             --enable-admission-plugins=NamespaceLifecycle,NodeRestriction,LimitRanger,ServiceAccount,\
             DefaultStorageClass,ResourceQuota \
             --etcd-servers=http://10.0.0.1:2379 --kubelet-certificate-authority={ca} \
             --kubelet-client-certificate={0} --kubelet-client-key={1} \
             --runtime-config='api/all=true' --service-account-key-file={key} --service-account-signing-key-file={key} \
             --service-account-issuer=https://server.kubernetes.local:6443 --service-cluster-ip-range=10.32.0.0/24 \
             --tls-cert-file={0} --tls-private-key-file={1} {2}",
            serving.certificate_file,
            serving.key_file,
            more_flags.join(" "),
        );
        let flags = flags.split_whitespace().collect::<Vec<_>>().join(" \\\n  ");
        let unit = lab.write(
            "unit",
            format!(
                "[Service]\nExecStart={} \\\n  {flags}\nRestart=on-failure\nTimeoutStopSec=1\n",
                self.sh("command -v kube-apiserver")
            ),
        );
        self.sh(&format!(
            "mkdir -p /var/lib/kubernetes; cp {unit} /etc/systemd/system/kube-apiserver.service
             systemctl daemon-reload; systemctl start kube-apiserver"
        ));
        Kubectl::new(&self.host, self.kubeconfig(lab, "admin", "system:masters"))
    }

    /// Writes a kubeconfig for `user` at this machine's API server, and returns its path.
    pub fn kubeconfig(&self, lab: &Lab, user: &str, group: &str) -> String {
        let path = lab.kubeconfig(&self.host, user, Some(group));
        let server = format!("https://{}", self.host.ip);
        std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace(&server, &format!("{server}:6443")))
            .unwrap();
        path
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.init.kill();
        eventually("the machine's processes to be gone", || {
            self.host.try_sh(&format!("find {} -depth -type d -delete", self.cgroup))
        });
    }
}
