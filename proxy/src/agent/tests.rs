//! Tests of the agent's connector and session against a fake gateway, on streams in memory and with a paused clock.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::net::TcpListener;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::client::SendRequest;
use hookway_base::{Shutdown, lock};
use hookway_certs::{Authority, Identity};
use hookway_cluster::Key;
use hookway_cluster::status::GatewayConnection;
use hyper::{Request, Response, StatusCode};
use tokio::io::DuplexStream;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::dialer::{GatewayDialer, OpenedTunnel};
use super::error::TunnelError;
use super::*;
use crate::io::deny_list::DenyList;
use crate::io::limiter::LimitKey;
use crate::io::stream::TunnelBudget;
use crate::tunnel::protocol::{
    CONTROL_URI, ControlStream, DIAL_FAILURE_HEADER, Echo, Enrolment, Probe, REASON_HEADER, Verdict,
};
use crate::tunnel::transport;

/// An agent that is connected to one fake gateway.
struct Fixture {
    context: Arc<AgentContext>,
    health: Health,
    gateway: Arc<FakeGateway>,
    /// The gateway's end of each stream that the agent opens for a tunnel.
    tunnels: mpsc::UnboundedReceiver<DuplexStream>,
    _known_gateways: watch::Sender<BTreeSet<String>>,
    _state_dir: tempfile::TempDir,
}

struct FakeGateway {
    authority: Authority,
    /// The results of the next requests for a tunnel. When they run out, the gateway accepts.
    answers: Mutex<VecDeque<Result<Verdict, TunnelError>>>,
    enrolments: Mutex<usize>,
    tunnels: mpsc::UnboundedSender<DuplexStream>,
}

/// The gateway's end of a tunnel.
struct GatewayEnd {
    requests: SendRequest<Bytes>,
    control: ControlStream,
    _connection: AbortOnDropHandle<Result<(), h2::Error>>,
}

impl GatewayDialer for Arc<FakeGateway> {
    type Stream = DuplexStream;

    async fn enrol(&self, _: Option<&Identity>, enrolment: &Enrolment) -> Result<Verdict, TunnelError> {
        *lock(&self.enrolments) += 1;
        let name = "spiffe://cluster.local/node/node-1";
        let certificate = self.authority.issue_agent(&enrolment.request, name, self.authority.root.validity).unwrap();
        Ok(Verdict { certificate: Some(certificate), ..Verdict::default() })
    }

    async fn open_tunnel(&self, _: &Identity, _: &Handle) -> Result<OpenedTunnel<DuplexStream>, TunnelError> {
        let (agent_end, gateway_end) = tokio::io::duplex(1 << 20);
        let verdict = lock(&self.answers).pop_front().unwrap_or_else(|| Ok(Verdict::default()))?;
        if verdict.refusal.is_none() {
            self.tunnels.send(gateway_end).unwrap();
        }
        Ok(OpenedTunnel { stream: agent_end, verdict, dedicated_dialer: None })
    }
}

impl Fixture {
    async fn start(answers: impl IntoIterator<Item = Result<Verdict, TunnelError>>) -> Self {
        let state_dir = tempfile::tempdir().unwrap();
        std::fs::write(state_dir.path().join("token"), "a token").unwrap();
        let options = AgentOptions {
            api: None,
            namespace: "hookway-system".into(),
            servers: Vec::new(),
            ca_file: None,
            proof: Proof::Token(state_dir.path().join("token")),
            node_name: None,
            state_dir: state_dir.path().into(),
            kubelet_port: 10250,
            streams: 16,
            guard: DenyList::default(),
            mark: "0x40".parse().unwrap(),
            half_close_timeout: Duration::from_secs(300),
            budget: TunnelBudget::of_bytes(1 << 20),
            shutdown: Shutdown::default(),
        };
        let health = Health::default();
        let context = Agent::start(options, &health).await.unwrap().context.clone();
        let (sender, tunnels) = mpsc::unbounded_channel();
        let gateway = Arc::new(FakeGateway {
            authority: Authority::in_memory().unwrap(),
            answers: Mutex::new(answers.into_iter().collect()),
            enrolments: Mutex::default(),
            tunnels: sender,
        });
        let known_gateways = watch::Sender::new(BTreeSet::from(["gateway".to_owned()]));
        tokio::spawn(connector::run(context.clone(), "gateway".into(), gateway.clone(), known_gateways.subscribe()));
        Self { context, health, gateway, tunnels, _known_gateways: known_gateways, _state_dir: state_dir }
    }

    /// Accepts the agent's next tunnel, and tells the agent that it is in use.
    async fn accept(&mut self) -> GatewayEnd {
        let (mut requests, connection) = transport::client_handshake(self.tunnels.recv().await.unwrap()).await.unwrap();
        let connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let (response, send) = requests.send_request(Request::post(CONTROL_URI).body(()).unwrap(), false).unwrap();
        let control = ControlStream::new(send, response.await.unwrap().into_body(), &self.context.options.budget);
        let mut end = GatewayEnd { requests, control, _connection: connection };
        end.control.send(&Probe { in_use: true, ends_connections: true, ..Probe::default() }).await.unwrap();
        end.next_echo().await;
        end
    }
}

impl GatewayEnd {
    async fn next_echo(&mut self) -> Echo {
        self.control.recv().await.unwrap().unwrap()
    }

    /// Sends a CONNECT, and returns the agent's response.
    async fn connect(&mut self, address: &str) -> Response<RecvStream> {
        let (response, _send) = self.requests.send_request(Request::connect(address).body(()).unwrap(), false).unwrap();
        response.await.unwrap()
    }
}

/// Returns a listener on loopback and its address. The agent could connect to it, if its deny list did not stop it.
fn loopback_listener() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

#[tokio::test(start_paused = true)]
async fn an_agent_enrols_and_is_ready_only_once_its_tunnel_is_in_use() {
    let mut fixture = Fixture::start([]).await;
    assert_eq!(fixture.health.missing(), ["tunnel: waiting for a gateway to connect to"]);
    let _tunnel = fixture.accept().await;
    assert!(fixture.health.missing().is_empty());
    assert_eq!(*lock(&fixture.gateway.enrolments), 1);
}

#[tokio::test(start_paused = true)]
async fn a_gateway_that_is_down_is_named_and_dialled_at_most_two_seconds_apart() {
    let refused = || Err(TunnelError::Connect(io::ErrorKind::ConnectionRefused.into()));
    let mut fixture = Fixture::start((0..20).map(|_| refused())).await;
    let started = Instant::now();
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(fixture.health.missing(), ["tunnel: no gateway is connected (gateway: connection refused)"]);
    fixture.accept().await;
    assert!((10..=40).contains(&started.elapsed().as_secs()), "{:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_certificate_that_the_gateway_rejects_is_replaced() {
    let rejection = || Ok(Verdict { refusal: Some("it has expired".into()), renew: true, certificate: None });
    let mut fixture = Fixture::start((0..6).map(|_| rejection())).await;
    fixture.accept().await;
    assert!(*lock(&fixture.gateway.enrolments) > 1);
}

#[tokio::test(start_paused = true)]
async fn a_tunnel_that_falls_silent_is_replaced() {
    let mut fixture = Fixture::start([]).await;
    let _silent = fixture.accept().await;
    let started = Instant::now();
    fixture.accept().await;
    assert!((transport::READ_TIMEOUT..transport::READ_TIMEOUT * 2).contains(&started.elapsed()));
}

#[tokio::test(start_paused = true)]
async fn the_tunnel_to_a_draining_gateway_is_retired_only_once_its_successor_is_in_use() {
    let mut fixture = Fixture::start([]).await;
    let mut old = fixture.accept().await;
    old.control.send(&Probe { in_use: true, draining: true, ..Probe::default() }).await.unwrap();
    assert!(!old.next_echo().await.draining);
    let _new = fixture.accept().await;
    let echo = old.next_echo().await;
    assert!(echo.draining && !echo.stopping);
}

#[tokio::test(start_paused = true)]
async fn a_stopping_agent_keeps_its_tunnel_and_opens_no_other() {
    let mut fixture = Fixture::start([]).await;
    let mut tunnel = fixture.accept().await;
    fixture.context.options.shutdown.begin();
    let echo = tunnel.next_echo().await;
    assert!(echo.stopping && !echo.draining);
    tunnel.control.send(&Probe { in_use: false, ..Probe::default() }).await.unwrap();
    timeout(Duration::from_secs(5), fixture.tunnels.recv()).await.unwrap_err();
    assert!(!tunnel.next_echo().await.draining);
}

#[tokio::test(start_paused = true)]
async fn an_agent_does_not_dial_its_own_loopback_for_a_gateway() {
    let mut fixture = Fixture::start([]).await;
    let mut tunnel = fixture.accept().await;
    let (_listener, address) = loopback_listener();
    let response = tunnel.connect(&address).await;
    assert_eq!(response.status(), StatusCode::BAD_GATEWAY);
    assert_eq!(response.headers()[REASON_HEADER], format!("{address} is a loopback address"));
    assert_eq!(response.headers()[DIAL_FAILURE_HEADER], "other");
}

#[tokio::test(start_paused = true)]
async fn an_address_that_has_used_up_its_part_of_the_agents_connections_is_refused_as_overloaded() {
    let mut fixture = Fixture::start([]).await;
    let mut tunnel = fixture.accept().await;
    let (_busy_listener, busy) = loopback_listener();
    let (_other_listener, other) = loopback_listener();
    let key = LimitKey { group: Key::new(&busy), endpoint: None };
    let mut permits = Vec::new();
    while let Ok(permit) = fixture.context.connection_limiter.try_acquire(key.clone()) {
        permits.push(permit);
    }
    for (address, status) in [(busy, StatusCode::SERVICE_UNAVAILABLE), (other, StatusCode::BAD_GATEWAY)] {
        let response = tunnel.connect(&address).await;
        assert_eq!(response.status(), status);
        assert!(response.headers().contains_key(REASON_HEADER));
    }
}

#[tokio::test(start_paused = true)]
async fn the_status_names_the_node_and_each_gateway() {
    let mut fixture = Fixture::start([]).await;
    let _tunnel = fixture.accept().await;
    let status = Agent { context: fixture.context.clone() }.agent_status();
    assert_eq!(status.node.as_deref(), Some("node-1"));
    assert!(status.certificate_expires.is_some());
    assert_eq!(status.gateways, [GatewayConnection { address: "gateway".into(), connected: true, problem: None }]);
}
