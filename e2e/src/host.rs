//! Hosts of the lab, each of which is a set of Linux namespaces.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use nix::sched::{CloneFlags, setns};

use crate::lab::{self, LAB_DIR};
use crate::process::{Process, output};
use crate::wait::eventually;

/// A machine in the lab, with its own network, name, resolver and `/run/hookway`.
#[derive(Clone)]
pub struct Host {
    pub name: String,
    pub ip: Ipv4Addr,
    /// A sleeping process that keeps the namespaces alive.
    holder: Arc<Process>,
}

impl Host {
    /// A command that runs `program` on this host.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.holder.id().to_string(), "--net", "--uts", "--mount", "--"]).arg(program);
        command.env("HOME", self.dir());
        command
    }

    /// Runs a script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).unwrap_or_else(|error| panic!("on {}, `{script}` failed: {error}", self.name))
    }

    /// Runs a script on this host. The error is what the script printed before it failed.
    pub fn try_sh(&self, script: &str) -> Result<String, String> {
        output(self.command("sh").args(["-ec", script]))
    }

    /// Runs `work` in this host's network namespace. Sockets that it opens stay in that namespace.
    pub fn on<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.enter("net", work)
    }

    /// Binds a TCP listener on this host.
    pub fn listen(&self, address: &str) -> TcpListener {
        self.on(|| TcpListener::bind(address)).unwrap()
    }

    /// Connects from this host. The timeout is only 2 s, since an address in the lab answers at once or never.
    pub fn connect(&self, address: &str) -> io::Result<TcpStream> {
        let address: SocketAddr = address.parse().unwrap();
        let stream = self.on(|| TcpStream::connect_timeout(&address, Duration::from_secs(2)))?;
        stream.set_read_timeout(Some(Duration::from_secs(60)))?;
        Ok(stream)
    }

    /// Adds routes from this host to the pods of `worker`. ClusterIPs remain unreachable.
    pub fn route_to_pods_of(&self, worker: &Self) {
        let last = worker.ip.octets()[3];
        let number = last - 20;
        self.sh(&format!("ip route add 10.244.{number}.0/24 via {}", worker.ip));
        self.sh(&format!("ip route add fd00:244:{number}::/64 via fd00::{last}"));
    }

    /// Drops every connection that a control-plane host starts to this one, as a firewall would.
    pub fn refuse_inbound(&self) {
        self.sh("nft 'table inet firewall { chain inbound { type filter hook prerouting priority -310; \
                 ip saddr 10.0.0.10-10.0.0.19 tcp flags & (syn | ack) == syn drop; }; }'");
    }

    /// Removes the IPv4 and IPv6 default routes, so that a dial to an unknown network fails at once.
    pub fn remove_default_routes(&self) {
        self.sh("ip route del default; ip -6 route del default");
    }

    /// Silently drops the packets to this host that match an nftables expression.
    pub fn drop_incoming(&self, matching: &str) {
        self.sh(&format!(
            "nft 'table inet fault {{ chain incoming {{ type filter hook prerouting priority -300; \
             {matching} drop; }}; }}'"
        ));
    }

    /// Undoes [`Self::drop_incoming`].
    pub fn stop_dropping(&self) {
        self.sh("nft delete table inet fault");
    }

    /// Makes `address` the only nameserver in this host's resolv.conf.
    pub fn use_nameserver(&self, address: &str) {
        self.sh(&format!("echo nameserver {address} > {}/resolv.conf", self.dir()));
    }

    /// The directory for files that belong to this host.
    pub fn dir(&self) -> String {
        format!("{LAB_DIR}/{}", self.name)
    }

    /// The path at which the test can open the file that this host sees at `path`.
    pub fn file(&self, path: &str) -> String {
        format!("/proc/{}/root{path}", self.holder.id())
    }

    /// Makes the network of a pod on this worker, behind a veth that has the pod's `name`, as a CNI would.
    ///
    /// The veth joins `bridge`, which must have the first address of the pod's /24. Without one, the worker routes to
    /// the veth.
    pub fn add_pod(&self, name: &str, ip: &str, bridge: Option<&str>) -> Self {
        let pod = Self { name: name.into(), ip: ip.parse().unwrap(), holder: Arc::new(hold_new_namespaces(name)) };
        let router = Ipv4Addr::from_bits(pod.ip.to_bits() & !0xff | 1);
        let (attach, prefix) = match bridge {
            Some(bridge) => (format!("ip link set {name} master {bridge}"), 24),
            None => (format!("ip address add {router}/32 dev {name}; ip route add {ip} dev {name}"), 32),
        };
        let pid = pod.holder.id();
        self.sh(&format!("ip link add {name} up type veth peer name eth0 netns {pid}; {attach}"));
        pod.sh(&format!(
            "echo 0 > /proc/sys/net/ipv6/conf/eth0/accept_dad
            ip link set lo up
            ip link set eth0 up
            ip address add {ip}/{prefix} dev eth0
            ip route add default via {router} dev eth0 onlink"
        ));
        pod
    }

    pub(crate) fn new(name: &str, last: u8) -> Self {
        let holder = hold_new_namespaces(name);
        let pid = holder.id();
        let link = format!("ip link add {name} type veth peer name eth0 netns {pid}; ip link set {name} master lab up");
        output(Command::new("sh").args(["-ec", &link])).unwrap();

        let host = Self { name: name.into(), ip: Ipv4Addr::new(10, 0, 0, last), holder: Arc::new(holder) };
        host.enter("uts", || nix::unistd::sethostname(name)).unwrap();
        lab::write(&format!("{name}/resolv.conf"), "nameserver 127.0.0.1\n");
        lab::write(&format!("{name}/nsswitch.conf"), "passwd: files\ngroup: files\nhosts: files dns\n");
        lab::write(&format!("{name}/hosts"), "127.0.0.1 localhost\n");
        // resolv.conf is often a link into /run, which the lab has emptied.
        host.sh(&format!(
            r#"
            for file in resolv.conf nsswitch.conf hosts; do
                target=$(readlink -m /etc/$file)
                case $target in /run/*) mkdir -p "${{target%/*}}"; touch "$target";; esac
                if [ -e "$target" ]; then mount --bind {dir}/$file "$target"; fi
            done
            mount -t tmpfs -o mode=755 tmpfs /run/hookway
            echo 0 > /proc/sys/net/ipv6/conf/eth0/accept_dad
            ip link set lo up
            ip link set eth0 up
            ip address add {ip}/24 dev eth0
            ip address add fd00::{last}/64 dev eth0 nodad
            ip route add default via 10.0.0.1
            ip route add default via fd00::1"#,
            dir = host.dir(),
            ip = host.ip,
        ));
        host
    }

    /// Runs `work` on a new thread that has joined this host's namespace of the given kind.
    fn enter<T: Send>(&self, kind: &str, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/proc/{}/ns/{kind}", self.holder.id())).unwrap();
        let joined = std::thread::scope(|scope| {
            let entering = scope.spawn(|| {
                setns(namespace, CloneFlags::empty()).unwrap();
                work()
            });
            entering.join()
        });
        joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// Starts a sleeping process in new namespaces, and waits until it is in them.
fn hold_new_namespaces(name: &str) -> Process {
    let holder = Process::spawn(name, Command::new("unshare").args(["--net", "--uts", "--mount", "sleep", "infinity"]));
    let pid = holder.id();
    eventually("the host's namespaces", || {
        crate::holds(fs::read_to_string(format!("/proc/{pid}/comm")).unwrap(), |name| name == "sleep\n")
    });
    holder
}
