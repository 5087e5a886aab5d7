//! The agent's connection loop with a gateway that the test plays, on streams in memory and a paused clock.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;
use h2::client::SendRequest;
use hookway_certs::{Authority, Pair};
use hyper::{Request, StatusCode};
use tokio::io::DuplexStream;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::dialer::Connector;
use super::*;
use crate::tunnel::protocol::{CONTROL_URI, ControlStream, Echo, Enrolment, Probe, REASON_HEADER, Verdict};
use crate::tunnel::transport;

/// An agent, and what arrives at its one gateway.
struct Fixture {
    agent: Arc<Agent>,
    health: Health,
    gateway: Arc<FakeGateway>,
    tunnels: mpsc::UnboundedReceiver<DuplexStream>,
    _wanted: watch::Sender<BTreeSet<String>>,
    _state: tempfile::TempDir,
}

struct FakeGateway {
    authority: Authority,
    /// Its next answers to a request for a tunnel. After them it accepts.
    answers: Mutex<VecDeque<Result<Verdict, String>>>,
    enrolments: Mutex<usize>,
    tunnels: mpsc::UnboundedSender<DuplexStream>,
}

/// The gateway's end of a tunnel.
struct GatewayEnd {
    requests: SendRequest<Bytes>,
    control: ControlStream,
    _connection: AbortOnDropHandle<Result<(), h2::Error>>,
}

impl Connector for Arc<FakeGateway> {
    type Stream = DuplexStream;

    async fn enrol(&self, _: Option<&Pair>, enrolment: &Enrolment) -> Result<Verdict, String> {
        *lock(&self.enrolments) += 1;
        let name = "spiffe://cluster.local/node/node-1";
        let certificate = self.authority.issue_agent(&enrolment.request, name, self.authority.root.validity)?;
        Ok(Verdict { certificate: Some(certificate), ..Verdict::default() })
    }

    async fn open(&self, _: &Pair) -> Result<(DuplexStream, Verdict), String> {
        let (near, far) = tokio::io::duplex(1 << 20);
        let verdict = lock(&self.answers).pop_front().unwrap_or_else(|| Ok(Verdict::default()))?;
        if verdict.refusal.is_none() {
            self.tunnels.send(far).unwrap();
        }
        Ok((near, verdict))
    }
}

impl Fixture {
    async fn start(answers: impl IntoIterator<Item = Result<Verdict, String>>) -> Self {
        let state = tempfile::tempdir().unwrap();
        std::fs::write(state.path().join("token"), "a token").unwrap();
        let options = AgentOptions {
            api: None,
            namespace: "hookway-system".into(),
            servers: Vec::new(),
            ca_file: None,
            proof: Proof::Token(state.path().join("token")),
            node_name: None,
            state_dir: state.path().into(),
            kubelet_port: 10250,
            streams: 16,
            guard: DenyList::default(),
            mark: "0x40".parse().unwrap(),
            half_close_timeout: Duration::from_secs(300),
            budget: TunnelBudget::of_bytes(1 << 20),
            shutdown: Shutdown::default(),
        };
        let health = Health::default();
        let agent = Agent::start(options, &health).await.unwrap();
        let (sender, tunnels) = mpsc::unbounded_channel();
        let gateway = Arc::new(FakeGateway {
            authority: Authority::in_memory().unwrap(),
            answers: Mutex::new(answers.into_iter().collect()),
            enrolments: Mutex::default(),
            tunnels: sender,
        });
        let wanted = watch::Sender::new(BTreeSet::from(["gateway".to_owned()]));
        tokio::spawn(connector::run(agent.clone(), "gateway".into(), gateway.clone(), wanted.subscribe()));
        Self { agent, health, gateway, tunnels, _wanted: wanted, _state: state }
    }

    /// Accepts the agent's next tunnel, and tells the agent that it is in use.
    async fn accept(&mut self) -> GatewayEnd {
        let (mut requests, connection) = transport::client_handshake(self.tunnels.recv().await.unwrap()).await.unwrap();
        let connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let (response, send) = requests.send_request(Request::post(CONTROL_URI).body(()).unwrap(), false).unwrap();
        let control = ControlStream::new(send, response.await.unwrap().into_body(), &self.agent.options.budget);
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

    /// The status and the reason with which the agent refuses a CONNECT.
    async fn refusal_of(&mut self, address: &str) -> (StatusCode, String) {
        let (response, _send) = self.requests.send_request(Request::connect(address).body(()).unwrap(), false).unwrap();
        let response = response.await.unwrap();
        (response.status(), response.headers()[REASON_HEADER].to_str().unwrap().into())
    }
}

#[tokio::test(start_paused = true)]
async fn an_agent_enrols_and_is_ready_only_once_its_tunnel_is_in_use() {
    let mut fixture = Fixture::start([]).await;
    assert_eq!(fixture.health.missing(), ["tunnel: waiting for a gateway to connect to"]);
    let _tunnel = fixture.accept().await;
    assert_eq!((fixture.health.missing().len(), *lock(&fixture.gateway.enrolments)), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_gateway_that_is_down_is_named_and_dialled_at_most_two_seconds_apart() {
    let mut fixture = Fixture::start((0..20).map(|_| Err("connection refused".into()))).await;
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
    fixture.agent.options.shutdown.begin();
    let echo = tunnel.next_echo().await;
    assert!(echo.stopping && !echo.draining);
    tunnel.control.send(&Probe { in_use: false, ..Probe::default() }).await.unwrap();
    timeout(Duration::from_secs(5), fixture.tunnels.recv()).await.unwrap_err();
    assert!(!tunnel.next_echo().await.draining);
}

#[tokio::test(start_paused = true)]
async fn an_agent_does_not_dial_its_own_loopback_for_a_gateway() {
    let mut fixture = Fixture::start([]).await;
    let refusal = fixture.accept().await.refusal_of("127.0.0.1:22").await;
    assert_eq!(refusal, (StatusCode::BAD_GATEWAY, "127.0.0.1:22 is a loopback address".into()));
}

#[tokio::test(start_paused = true)]
async fn an_address_that_has_its_share_of_the_agents_connections_is_refused_as_overloaded() {
    let mut fixture = Fixture::start([]).await;
    let mut tunnel = fixture.accept().await;
    let holder = crate::io::limiter::LimitKey { group: hookway_cluster::Key::global("127.0.0.1:22"), endpoint: None };
    let _held: Vec<_> = std::iter::from_fn(|| fixture.agent.connections.try_acquire(holder.clone()).ok()).collect();
    assert_eq!(tunnel.refusal_of("127.0.0.1:22").await.0, StatusCode::SERVICE_UNAVAILABLE);
    assert_eq!(tunnel.refusal_of("127.0.0.1:23").await.0, StatusCode::BAD_GATEWAY);
}
