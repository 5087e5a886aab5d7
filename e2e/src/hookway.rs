//! Runs the `hookway` binary on a host of the lab, and queries it.

use std::io::{self, Write};
use std::ops::{Deref, DerefMut};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;
use socket2::Socket;

use crate::control_plane::ApiServer;
use crate::host::Host;
use crate::http::{Reply, exchange, read_message};
use crate::lab::Lab;
use crate::process::Process;
use crate::wait::{eventually, holds};

/// A running `hookway`, with its listeners where they are by default.
pub struct Hookway {
    pub host: Host,
    process: Process,
    admin: String,
}

/// The listener through which a connection enters the proxy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Inbound {
    Capture,
    EgressSocket,
}

impl Lab {
    /// Starts Hookway against the API server on its host, with the permissions of `deploy/rbac.yaml` and no more.
    pub fn hookway(&self, host: &Host, flags: &str) -> Hookway {
        Hookway::start(host, &format!("--kubeconfig {} {flags}", self.kubeconfig(host, "hookway", None)))
    }

    /// Starts an agent that holds the kubeconfig of its node's kubelet, and nothing else.
    pub fn agent(&self, worker: &Host, api: &ApiServer, flags: &str) -> Hookway {
        Hookway::start(
            worker,
            &format!("--role agent --kubeconfig {} {flags}", self.kubelet_kubeconfig(api, &worker.name)),
        )
    }
}

impl Hookway {
    /// The binary that Cargo built beside the running test or demo.
    pub fn binary() -> PathBuf {
        let beside = std::env::current_exe().unwrap();
        let found = beside.ancestors().skip(1).take(2).map(|dir| dir.join("hookway")).find(|path| path.is_file());
        found.expect("the hookway binary is missing; run `cargo build`")
    }

    /// A command that runs this tree's binary on `host`. The flags are split at spaces.
    pub fn command(host: &Host, flags: &str) -> Command {
        Self::command_of(&Self::binary(), host, flags)
    }

    /// A command that runs another binary, such as a release's, on `host`.
    pub fn command_of(binary: &Path, host: &Host, flags: &str) -> Command {
        let mut command = host.command(binary);
        command.env("HOOKWAY_STATE_DIR", format!("{}/state", host.dir())).args(flags.split_whitespace());
        command
    }

    /// Starts Hookway on `host`, without waiting for it to be ready.
    pub fn start(host: &Host, flags: &str) -> Self {
        Self::spawn(host, &mut Self::command(host, flags))
    }

    /// Starts a prepared Hookway command, and notes the address of its admin server.
    pub fn spawn(host: &Host, command: &mut Command) -> Self {
        let admin = command.get_args().skip_while(|flag| *flag != "--admin-listen").nth(1);
        let admin = admin.map_or("127.0.0.1:15020".into(), |address| address.display().to_string());
        Self { admin, host: host.clone(), process: Process::spawn(&format!("hookway-{}", host.name), command) }
    }

    /// Waits until `/readyz` answers 200.
    #[track_caller]
    pub fn ready(mut self) -> Self {
        eventually("Hookway to be ready", || {
            assert!(!self.process.has_exited(), "Hookway exited: {}", self.log());
            holds(self.get("/readyz"), |reply| reply.as_ref().is_ok_and(|reply| reply.status == 200))
        })
        .unwrap();
        self
    }

    /// Waits until `/readyz` answers 503 with `reason` in its body, and returns the body.
    #[track_caller]
    pub fn wait_until_unready(&self, reason: &str) -> String {
        let gives_reason = |reply: &Reply| reply.status == 503 && reply.body.contains(reason);
        eventually(reason, || holds(self.get("/readyz"), |reply| reply.as_ref().is_ok_and(gives_reason))).unwrap().body
    }

    /// Waits until this gateway's tunnels are from exactly these nodes, in order.
    #[track_caller]
    pub fn wait_for_agents(&self, nodes: &[&str]) {
        eventually("the agents", || holds(self.agents(), |found| found == nodes));
    }

    /// The node of each tunnel that this gateway is using.
    pub fn agents(&self) -> Vec<String> {
        let status: Value = self.get("/status").map_or(Value::Null, |reply| serde_json::from_str(&reply.body).unwrap());
        status["proxy"]["agents"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|agent| agent["node"].as_str().unwrap().into())
            .collect()
    }

    /// Sends SIGTERM, and waits for a clean exit.
    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::SIGTERM);
        assert!(self.wait().success());
    }

    /// Sends a GET request to the admin server.
    pub fn get(&self, path: &str) -> io::Result<Reply> {
        exchange(self.host.connect(&self.admin)?, &format!("GET {path}"), "")
    }

    /// The JSON at `/status`. It is left untyped, so that the tests check the keys that users see.
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.get("/status").unwrap().body).unwrap()
    }

    /// The sum of the series of `name` that have all of `labels`, such as `result="connected"`.
    pub fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let text = self.get("/metrics").unwrap().body;
        let series = text.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        let series = series.filter(|line| labels.iter().all(|label| line.contains(label)));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    /// How many connections that entered through `inbound` have reached an endpoint.
    pub fn connections(&self, inbound: Inbound) -> f64 {
        let name = if inbound == Inbound::Capture { "\"capture\"" } else { "\"egress-socket\"" };
        self.metric("hookway_proxy_connections_total", &[name, "\"connected\""])
    }

    /// Connects to `target` as the API server would. If the egress socket refuses, the error is its status code and
    /// reason.
    pub fn dial(&self, inbound: Inbound, target: &str) -> Result<Socket, String> {
        if inbound == Inbound::Capture {
            return self.host.connect(target).map(Socket::from).map_err(|error| error.to_string());
        }
        let mut stream = self.egress_socket().map_err(|error| error.to_string())?;
        stream.write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n").as_bytes()).unwrap();
        let (status_line, _) = read_message(&mut stream).map_err(|error| error.to_string())?;
        match status_line.strip_prefix("HTTP/1.1 ").unwrap() {
            "200 OK" => Ok(stream.into()),
            refusal => Err(refusal.into()),
        }
    }

    /// Connects to the egress socket, without sending CONNECT.
    pub fn egress_socket(&self) -> io::Result<UnixStream> {
        let stream = UnixStream::connect(self.host.file("/run/hookway/egress.sock"))?;
        stream.set_read_timeout(Some(Duration::from_secs(60)))?;
        Ok(stream)
    }
}

impl Deref for Hookway {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Hookway {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
