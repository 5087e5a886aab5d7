//! A session with an agent that the test plays, on a stream in memory and a paused clock.

use std::sync::Mutex;

use hookway_base::Health;
use hookway_certs::{CaKind, CertOptions, CertStore, Certs, Coordination, KeyAndCsr};
use hookway_cluster::status::RefusalCode;
use hyper::{Response, StatusCode};
use rustls::pki_types::pem::PemObject;
use tokio::io::DuplexStream;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::*;
use crate::gateway::Gateway;
use crate::gateway::tests::{HOOK, connect, echo, gateway, is_closed_within, pooled};
use crate::io::stream::{Stream, StreamReader, StreamWriter, TunnelBudget, TunnelStream};
use crate::tunnel::protocol::{DIAL_FAILURE_HEADER, REASON_HEADER};

/// An agent on `node-1` whose pods all echo what they are sent.
pub(crate) struct FakeAgent {
    /// The echo that the agent sends for each probe, and at once whenever it changes.
    echo: watch::Sender<Echo>,
    last_probe: watch::Receiver<Probe>,
    dials: Arc<Mutex<FakeDials>>,
    session: JoinHandle<io::Result<()>>,
    serving: AbortOnDropHandle<()>,
    _ca: tempfile::TempDir,
}

#[derive(Default)]
struct FakeDials {
    /// The addresses that the agent has been asked to dial.
    addresses: Vec<String>,
    /// The response to every CONNECT, if dials are to fail.
    refusal: Option<Response<()>>,
}

impl FakeAgent {
    /// Returns once the gateway is using the tunnel.
    pub(crate) async fn connect(gateway: &Arc<Gateway>, streams: u32) -> Self {
        let ca = tempfile::tempdir().unwrap();
        let (gateway_end, agent_end) = tokio::io::duplex(1 << 20);
        let session = tokio::spawn(session(gateway, ca.path()).await.run(gateway_end));
        let (echo, echoes) = watch::channel(Echo { streams, ..Echo::default() });
        let (probes, mut last_probe) = watch::channel(Probe::default());
        let dials = Arc::new(Mutex::new(FakeDials::default()));
        let serving = AbortOnDropHandle::new(tokio::spawn(serve(agent_end, echoes, probes, dials.clone())));
        last_probe.wait_for(|probe| probe.in_use).await.unwrap();
        Self { echo, last_probe, dials, session, serving, _ca: ca }
    }

    pub(crate) fn dialled(&self) -> Vec<String> {
        lock(&self.dials).addresses.clone()
    }

    /// Makes every further dial fail. An agent of the first release sends no `dial_failure`.
    pub(crate) fn fail_dials(&self, dial_failure: Option<&str>) {
        let mut refusal = Response::builder().status(StatusCode::BAD_GATEWAY).header(REASON_HEADER, "it failed");
        if let Some(dial_failure) = dial_failure {
            refusal = refusal.header(DIAL_FAILURE_HEADER, dial_failure);
        }
        lock(&self.dials).refusal = Some(refusal.body(()).unwrap());
    }

    async fn send_echo(&self, edit: impl FnOnce(&mut Echo)) {
        self.echo.send_modify(edit);
        // On a paused clock, this returns once every task has run as far as it can.
        sleep(Duration::from_millis(1)).await;
    }
}

async fn session(gateway: &Arc<Gateway>, ca: &std::path::Path) -> ServerSession {
    let options = CertOptions { gateway: true, lifetime: Duration::from_secs(3600), ..CertOptions::default() };
    let check = Health::default().check("certificates", "a CA");
    let certs = Certs::start(CertStore::dir(ca, CaKind::Cluster), options, Coordination::Fixed, check).unwrap();
    let state = certs.ready().await;
    let certificate = state.issue_agent(&KeyAndCsr::generate().unwrap().csr_pem, "cluster.local", "node-1").unwrap();
    let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
    let agent = state.verify_agent(&chain, "cluster.local", SystemTime::now()).unwrap();
    let node = gateway.cluster().load().node("node-1").unwrap().clone();
    let context = gateway.tunnel_server_context();
    let assignment = context.tunnel_threads.assign();
    let peer =
        SessionPeer { address: ([10, 0, 0, 21], 40_000).into(), node, chain, padding: String::new(), assignment };
    ServerSession::new(ServerState::new(context, certs), peer, state, agent)
}

async fn serve(
    stream: DuplexStream,
    echoes: watch::Receiver<Echo>,
    probes: watch::Sender<Probe>,
    dials: Arc<Mutex<FakeDials>>,
) {
    let budget = TunnelBudget::of_bytes(1 << 20);
    let mut connection = transport::server_handshake(stream, MAX_STREAMS, Arc::default()).await.unwrap();
    while let Some(Ok((request, mut respond))) = connection.accept().await {
        if let Some(refusal) = lock(&dials).refusal.clone() {
            respond.send_response(refusal, true).unwrap();
            continue;
        }
        let send = respond.send_response(Response::new(()), false).unwrap();
        if request.uri() == CONTROL_URI {
            let control = ControlStream::new(send, request.into_body(), &budget);
            tokio::spawn(answer_probes(control, echoes.clone(), probes.clone()));
        } else {
            lock(&dials).addresses.push(request.uri().to_string());
            tokio::spawn(echo_bytes(TunnelStream::new(send, request.into_body(), budget.account("pod"))));
        }
    }
}

async fn answer_probes(
    mut control: ControlStream,
    mut echoes: watch::Receiver<Echo>,
    probes: watch::Sender<Probe>,
) -> io::Result<()> {
    loop {
        tokio::select! {
            Ok(()) = echoes.changed() => {}
            probe = control.recv() => match probe? {
                Some(probe) => drop(probes.send_replace(probe)),
                None => return control.finish().await,
            },
        }
        let echo = serde_json::to_value(&*echoes.borrow())?;
        control.send(&echo).await?;
    }
}

async fn echo_bytes(mut stream: TunnelStream) -> io::Result<()> {
    let (mut reader, mut writer) = stream.split();
    while let Some(data) = reader.recv().await? {
        writer.send(data).await?;
    }
    writer.finish().await
}

#[tokio::test(start_paused = true)]
async fn a_stopping_agent_is_used_while_its_node_has_no_other() {
    let gateway = gateway();
    let agent = FakeAgent::connect(&gateway, 16).await;
    let mut client = pooled(&gateway).await;
    agent.send_echo(|echo| echo.stopping = true).await;
    assert!(!is_closed_within(4, &mut client).await);
    echo(&mut connect(&gateway, HOOK).await.unwrap(), b"hello").await;
}

#[tokio::test(start_paused = true)]
async fn a_stopping_agent_is_replaced_by_its_successor_between_calls() {
    let gateway = gateway();
    let old = FakeAgent::connect(&gateway, 16).await;
    let mut client = pooled(&gateway).await;
    old.send_echo(|echo| echo.stopping = true).await;
    let _new = FakeAgent::connect(&gateway, 16).await;
    assert!(is_closed_within(1, &mut client).await);
    old.session.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_drains_before_its_deadline_has_its_connections_closed_between_calls() {
    let gateway = gateway();
    let agent = FakeAgent::connect(&gateway, 16).await;
    let mut client = pooled(&gateway).await;
    agent.send_echo(|echo| *echo = Echo { stopping: true, draining: true, ..Echo::default() }).await;
    assert!(is_closed_within(1, &mut client).await);
}

#[tokio::test(start_paused = true)]
async fn a_dial_waits_for_an_agent_that_is_restarting() {
    let gateway = gateway();
    let old = FakeAgent::connect(&gateway, 16).await;
    old.send_echo(|echo| *echo = Echo { stopping: true, draining: true, closing: true, ..Echo::default() }).await;
    let restarting = async {
        sleep(Duration::from_secs(2)).await;
        FakeAgent::connect(&gateway, 16).await
    };
    let (client, new) = tokio::join!(connect(&gateway, HOOK), restarting);
    echo(&mut client.unwrap(), b"hello").await;
    assert_eq!(old.dialled().len(), 0);
    assert_eq!(new.dialled().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_connections_of_an_agent_that_is_closing_end_at_their_next_pause() {
    let gateway = gateway();
    let agent = FakeAgent::connect(&gateway, 16).await;
    let mut client = connect(&gateway, HOOK).await.unwrap();
    echo(&mut client, b"no protocol that we know").await;
    agent.send_echo(|echo| *echo = Echo { stopping: true, draining: true, closing: true, ..Echo::default() }).await;
    assert!(is_closed_within(2, &mut client).await);
}

#[tokio::test(start_paused = true)]
async fn a_tunnel_that_is_retired_for_a_new_certificate_keeps_its_connections() {
    let gateway = gateway();
    let agent = FakeAgent::connect(&gateway, 16).await;
    let mut client = pooled(&gateway).await;
    agent.send_echo(|echo| echo.draining = true).await;
    assert!(!is_closed_within(20, &mut client).await);
    assert!(!agent.last_probe.borrow().in_use);
    drop(client);
    agent.session.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_agent_is_told_at_once_that_its_gateway_is_draining() {
    let gateway = gateway();
    let mut agent = FakeAgent::connect(&gateway, 16).await;
    let _keeps_it_draining = connect(&gateway, HOOK).await.unwrap();
    let started = Instant::now();
    tokio::select! {
        _ = gateway.shutdown().drain(std::future::pending()) => panic!("the drain ended"),
        _ = agent.last_probe.wait_for(|probe| probe.draining) => assert_eq!(started.elapsed(), Duration::ZERO),
    }
}

#[tokio::test(start_paused = true)]
async fn a_tunnel_that_breaks_is_an_error_and_takes_no_more_connections() {
    let gateway = gateway();
    let agent = FakeAgent::connect(&gateway, 16).await;
    drop(agent.serving);
    agent.session.await.unwrap().unwrap_err();
    assert_eq!(connect(&gateway, HOOK).await.unwrap_err().code(), RefusalCode::AgentMissing);
}
