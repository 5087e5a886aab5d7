//! Asking a unit for its status, and telling the operator whether it is ready.
//!
//! The operator can move the admin server in the configuration file or in a drop-in. So its address is worked out from
//! the command line and the environment of the unit's running process.

use std::ffi::OsStr;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, fs, io};

use anyhow::{Error, Result, ensure};
use hookway_base::net::http;
use hookway_cluster::status::Status;
use hyper::Request;
use hyper::body::Bytes;
use hyper::header::HOST;
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep, timeout};

use crate::machine::Machine;
use crate::sandbox;
use crate::settings::{AdminAddresses, ProcessCommand, SettingsParser};
use crate::systemd::Unit;

/// Waits a while for `unit` to become ready, and prints the result. A unit that is not ready does not fail the install.
pub(crate) async fn report(unit: &Unit, machine: &Machine, parser: &dyn SettingsParser) {
    if machine.is_live() {
        let state = wait_until(unit, parser, READY_TIMEOUT, |status| status.ready).await;
        machine.say(format_args!("{} {state}", unit.name));
    }
}

/// Waits for at most `limit` until the status of `unit` meets `condition`. Returns the last state that it saw.
pub(crate) async fn wait_until(
    unit: &Unit,
    parser: &dyn SettingsParser,
    limit: Duration,
    condition: impl Fn(&Status) -> bool,
) -> UnitState {
    let start = Instant::now();
    loop {
        match state(unit, parser).await {
            UnitState::Answered(status) if condition(&status) => return UnitState::Answered(status),
            UnitState::AdminServerOff => return UnitState::AdminServerOff,
            state if start.elapsed() >= limit => return state,
            _ => sleep(POLL_INTERVAL).await,
        }
    }
}

/// Asks `unit` for its status once.
pub(crate) async fn state(unit: &Unit, parser: &dyn SettingsParser) -> UnitState {
    // The id is asked for each time, because systemd may have restarted the unit.
    match unit.main_pid().await {
        Ok(pid) => check(&pid, parser).await,
        Err(error) => UnitState::Unknown(error),
    }
}

/// The addresses of the gateways to which an agent has a tunnel.
pub(crate) fn connected_gateways(status: &Status) -> Vec<&str> {
    let gateways = status.agent.iter().flat_map(|agent| &agent.gateways);
    gateways.filter(|gateway| gateway.connected).map(|gateway| gateway.address.as_str()).collect()
}

/// The result of one check of a unit. It is displayed as the rest of a sentence that begins with the unit's name.
pub(crate) enum UnitState {
    Answered(Box<Status>),
    NotRunning,
    AdminServerOff,
    NoAnswer(AdminEndpoint, Error),
    /// The address of the admin server could not be worked out.
    Unknown(Error),
}

/// Where the installer connects to a unit's admin server.
#[derive(Debug, PartialEq)]
pub(crate) enum AdminEndpoint {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

/// Asks the Hookway with the process id `pid` for its status.
async fn check(pid: &str, parser: &dyn SettingsParser) -> UnitState {
    if pid == "0" {
        return UnitState::NotRunning;
    }
    let endpoint = match admin_endpoint(pid, parser) {
        Ok(Some(endpoint)) => endpoint,
        Ok(None) => return UnitState::AdminServerOff,
        Err(error) => return UnitState::Unknown(error),
    };
    match endpoint.fetch_status().await {
        Ok(status) => UnitState::Answered(Box::new(status)),
        Err(error) => UnitState::NoAnswer(endpoint, error),
    }
}

/// Where the process `pid` serves `/status`, or `None` if the installer has no way to reach that.
fn admin_endpoint(pid: &str, parser: &dyn SettingsParser) -> Result<Option<AdminEndpoint>> {
    let AdminAddresses { tcp, socket } = parser.admin_addresses(&read_process_command(pid)?)?;
    // The socket is preferred, because a process that has one also starts while another program holds its TCP port.
    if let Some(socket) = socket
        && !sandbox::is_hidden(&socket)
    {
        return Ok(Some(AdminEndpoint::Unix(socket)));
    }
    let Some(mut address) = tcp else { return Ok(None) };
    if address.ip().is_unspecified() {
        // Hookway's listeners on `[::]` accept IPv4 too, and a host need not have `::1`.
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    Ok(Some(AdminEndpoint::Tcp(address)))
}

fn read_process_command(pid: &str) -> io::Result<ProcessCommand> {
    let dir = Path::new("/proc").join(pid);
    // Both files are lists in which each item ends with a NUL.
    let command_line = fs::read(dir.join("cmdline"))?;
    let Some(command_line) = command_line.strip_suffix(b"\0") else {
        return Err(io::Error::other("its process has exited"));
    };
    let environment = fs::read(dir.join("environ"))?;
    let environment = String::from_utf8_lossy(&environment);
    let variables = environment.split('\0').filter_map(|variable| variable.split_once('='));
    Ok(ProcessCommand {
        arguments: command_line.split(|byte| *byte == 0).map(|word| OsStr::from_bytes(word).into()).collect(),
        environment: variables.map(|(name, value)| (name.into(), value.into())).collect(),
        working_dir: fs::read_link(dir.join("cwd"))?,
    })
}

impl AdminEndpoint {
    async fn fetch_status(&self) -> Result<Status> {
        let status = match self {
            Self::Tcp(address) => http::get_json(*address, "/status").await.map_err(Error::msg)?,
            Self::Unix(path) => timeout(SOCKET_TIMEOUT, get_status_by_socket(path)).await??,
        };
        Ok(serde_json::from_value(status)?)
    }
}

async fn get_status_by_socket(path: &Path) -> Result<serde_json::Value> {
    let request = Request::get("/status").header(HOST, "localhost").body(Bytes::new())?;
    let reply = http::exchange(UnixStream::connect(path).await?, request).await.map_err(Error::msg)?;
    ensure!(reply.status().is_success(), "it answered {}", reply.status());
    Ok(serde_json::from_slice(reply.body())?)
}

impl fmt::Display for UnitState {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Answered(status) if status.ready => write!(f, "is ready"),
            Self::Answered(status) => {
                write!(f, "is running, and keeps trying, but is not ready:")?;
                status.missing.iter().try_for_each(|line| write!(f, "\n  {line}"))
            }
            Self::NotRunning => write!(f, "was started, but has stopped again; its journal says why"),
            Self::AdminServerOff => write!(f, "is running. Its readiness is unknown, because admin-listen is off"),
            Self::NoAnswer(endpoint, error) => write!(
                f,
                "was started, but its admin server at {endpoint} does not answer: {error}. \
                 If you have just changed that address, restart the service"
            ),
            Self::Unknown(error) => write!(f, "was started, but its admin server cannot be found: {error}"),
        }
    }
}

impl fmt::Display for AdminEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(address) => write!(f, "{address}"),
            Self::Unix(path) => write!(f, "{}", path.display()),
        }
    }
}

/// How long an install waits for its unit by default.
pub(crate) const READY_TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const SOCKET_TIMEOUT: Duration = Duration::from_secs(3);

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpListener;
    use std::os::unix::net::UnixListener;
    use std::process::{Command, Stdio};

    use super::*;
    use crate::settings::HostSettings;

    /// Takes the TCP address from a process's last argument, and the socket from its variable `SOCKET`.
    struct FakeParser;

    impl SettingsParser for FakeParser {
        fn parse_config(&self, _: &Path, _: &str) -> Result<HostSettings> {
            unreachable!()
        }

        fn admin_addresses(&self, command: &ProcessCommand) -> Result<AdminAddresses> {
            Ok(AdminAddresses {
                tcp: command.arguments.last().unwrap().to_str().unwrap().parse().ok(),
                socket: command.environment.get("SOCKET").map(|path| command.working_dir.join(path)),
            })
        }
    }

    /// Starts a process that stands for a unit with these settings, and returns where the installer would ask it.
    fn endpoint_of(admin_listen: &str, admin_socket: Option<&str>) -> Option<AdminEndpoint> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", "echo; read line", admin_listen]).current_dir("/").env_clear();
        command.envs(admin_socket.map(|path| ("SOCKET", path)));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        // Once it has printed, it is running, and it exits when its input is closed.
        process.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let endpoint = admin_endpoint(&process.id().to_string(), &FakeParser);
        process.wait().unwrap();
        endpoint.unwrap()
    }

    fn tcp(address: &str) -> Option<AdminEndpoint> {
        Some(AdminEndpoint::Tcp(address.parse().unwrap()))
    }

    /// Answers one request as an admin server that is not ready.
    fn answer(mut stream: impl Read + Write) {
        let _ = stream.read(&mut [0; 1024]).unwrap();
        let body = r#"{"ready": false, "missing": ["tunnel: none"], "aLaterKey": 1}"#;
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    }

    #[test]
    fn a_unit_is_asked_at_the_address_that_it_was_given() {
        assert_eq!(endpoint_of("127.0.0.1:16000", None), tcp("127.0.0.1:16000"));
        assert_eq!(endpoint_of("192.0.2.10:15020", None), tcp("192.0.2.10:15020"));
        assert_eq!(endpoint_of("off", None), None);
    }

    #[test]
    fn a_unit_on_a_wildcard_address_is_asked_on_loopback() {
        assert_eq!(endpoint_of("0.0.0.0:16000", None), tcp("127.0.0.1:16000"));
        assert_eq!(endpoint_of("[::]:16000", None), tcp("127.0.0.1:16000"));
    }

    #[test]
    fn an_admin_socket_is_preferred_unless_it_is_private_to_the_unit() {
        let socket = Some(AdminEndpoint::Unix("/run/hookway/admin.sock".into()));
        assert_eq!(endpoint_of("127.0.0.1:16000", Some("run/hookway/admin.sock")), socket);
        assert_eq!(endpoint_of("off", Some("/run/hookway/admin.sock")), socket);
        assert_eq!(endpoint_of("127.0.0.1:16000", Some("/tmp/admin.sock")), tcp("127.0.0.1:16000"));
    }

    #[tokio::test]
    async fn the_status_is_read_by_tcp_and_by_a_socket() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("admin.sock");
        let unix = UnixListener::bind(&path).unwrap();
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoints = [AdminEndpoint::Tcp(tcp.local_addr().unwrap()), AdminEndpoint::Unix(path)];
        std::thread::spawn(move || {
            answer(tcp.accept().unwrap().0);
            answer(unix.accept().unwrap().0);
        });
        for endpoint in endpoints {
            assert_eq!(endpoint.fetch_status().await.unwrap().missing, ["tunnel: none"]);
        }
    }
}
