//! Neither another webhook nor anything else in the process can fail a call, as judged by the API server's own calls.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;

use hookway_e2e::objects::endpoint;
use hookway_e2e::{ApiServerOptions, Hookway, Host, Inbound, Lab, Process, Writers, eventually, holds, test, within};
use nix::sys::signal::Signal;

use crate::loaded::{BLUE, GREEN, Loaded, assert_no_failure, hung_webhook, write};
use crate::support::assert_has;

#[test]
fn a_hung_webhook_fails_no_call_to_another_and_holds_nothing_once_its_callers_have_left() {
    test(|lab| {
        let cluster = Loaded::start(lab, Inbound::Capture, "--tunnel-streams 96");
        let _hung = hung_webhook(lab, &cluster.api, &cluster.worker);
        let healthy = cluster.writers();
        let callers = Writers::start(lab, &cluster.api.host, &[write("hung", 0); 4]);
        let gateway = &cluster.gateway;
        eventually("a refusal at the limit", || {
            holds(gateway.metric("hookway_proxy_limit_refusals_total", &["streams"]), |count| *count > 0.0)
        });
        eventually("the status to name the hung webhook", || {
            holds(gateway.status()["proxy"].take(), |proxy| {
                proxy["atLimit"][0]["target"] == "demo/hung" && proxy["refusals"][0]["code"] == "overloaded"
            })
        });
        healthy.wait_for(10);
        assert_no_failure(&healthy);

        drop((callers, healthy));
        // The API server gives up a handshake after 10 s, and a dial may wait for 4 s before that.
        within(30, "the abandoned streams to be freed", || {
            holds(cluster.agent.metric("hookway_agent_open_connections", &[]), |count| *count < 20.0)
        });
    });
}

#[test]
fn switching_a_services_pods_moves_pooled_connections_without_failing_a_call() {
    test(|lab| {
        let cluster = Loaded::start(lab, Inbound::Capture, "");
        let writers = cluster.writers();
        let evicted = || cluster.gateway.metric("hookway_proxy_evicted_connections_total", &[]);
        for pod in [GREEN, BLUE, GREEN] {
            let before = evicted();
            cluster.select(&[endpoint(pod)]);
            eventually("the connections to move", || holds(evicted() - before, |count| *count >= 3.0));
        }
        assert_no_failure(&writers);
    });
}

#[test]
fn calls_health_checks_and_a_stop_go_on_while_nothing_reads_the_log() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let log = LogPipe::open(lab);
        let flags =
            format!("--role proxy --capture webhooks --kubeconfig {}", lab.kubeconfig(&api.host, "hookway", None));
        let mut cluster = Loaded::with_gateway(lab, api, "", |host| log.hookway(host, &flags));
        let writers = cluster.writers();
        log.stall();
        writers.wait_for(20);
        assert_no_failure(&writers);
        assert_eq!(cluster.gateway.get("/healthz").unwrap().status, 200);
        drop(writers);
        cluster.gateway.stop();
    });
}

#[test]
fn log_lines_that_do_not_fit_the_queue_are_counted_and_reported() {
    test(|lab| {
        let log = LogPipe::open(lab);
        let flags = format!("--role proxy --route direct --manifests {}", lab.write("world.yaml", ""));
        let hookway = log.hookway(&lab.control_plane_host(0), &flags).ready();
        log.stall();
        // Each refusal is a line of the access log.
        let unknown = format!("{}example:443", "long.".repeat(45));
        eventually("lines to be dropped", || {
            for _ in 0..500 {
                assert_has(&hookway.dial(Inbound::EgressSocket, &unknown).unwrap_err(), "403");
            }
            holds(hookway.metric("hookway_log_dropped_lines_total", &[]), |count| *count > 0.0)
        });
        log.resume();
        log.reader.wait_for_log("log lines, because standard error was not being read");
    });
}

#[test]
fn a_thread_that_is_lost_to_a_lasting_error_ends_the_process_without_having_spun() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let reads = lab.path("reads");
        let failure = host.try_sh(&format!(
            "strace -f -qq -o {reads} -e trace=recvmmsg -e inject=recvmmsg:error=ENOMEM {} \
             --role dns --dns-upstream off --state-dir {} --manifests {}",
            Hookway::binary().display(),
            host.dir(),
            lab.write("world.yaml", ""),
        ));
        let log = failure.unwrap_err();
        assert_has(&log, "still cannot read DNS queries over UDP: ENOMEM");
        assert_has(&log, "hookway: dns ended");
        assert_eq!(host.sh(&format!("grep -c ENOMEM {reads}")), "101");
    });
}

/// A pipe for Hookway's standard error, whose reader can be stopped as journald or a log shipper can hang.
pub(crate) struct LogPipe {
    path: String,
    reader: Process,
    /// A write end that stays open, so that the reader sees no EOF between two processes.
    writer: File,
}

impl LogPipe {
    pub(crate) fn open(lab: &Lab) -> Self {
        let path = lab.path("log-pipe");
        nix::unistd::mkfifo(path.as_str(), nix::sys::stat::Mode::S_IRWXU).unwrap();
        let writer = OpenOptions::new().read(true).write(true).custom_flags(nix::libc::O_NONBLOCK).open(&path).unwrap();
        Self { reader: Process::spawn("hookway-log", Command::new("cat").arg(&path)), path, writer }
    }

    /// Starts a Hookway that logs each connection into the pipe.
    pub(crate) fn hookway(&self, host: &Host, flags: &str) -> Hookway {
        let binary = Hookway::binary();
        let state = format!("--state-dir {}/state", host.dir());
        let script = format!("exec {} --access-log {state} {flags} 2>{}", binary.display(), self.path);
        Hookway::spawn(host, host.command("sh").args(["-c", &script]))
    }

    /// Stops the reader and fills the pipe, so that the next write to it blocks.
    pub(crate) fn stall(&self) {
        self.reader.signal(Signal::SIGSTOP);
        eventually("the reader to stop", || {
            holds(std::fs::read_to_string(format!("/proc/{}/stat", self.reader.id())).unwrap(), |stat| {
                stat.contains(") T ")
            })
        });
        while (&self.writer).write(b"\n").is_ok() {}
    }

    pub(crate) fn resume(&self) {
        self.reader.signal(Signal::SIGCONT);
    }
}
