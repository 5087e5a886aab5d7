//! A session with an agent that the test plays, on a stream in memory and a paused clock.

use std::sync::Mutex;

use hookway_base::Health;
use hookway_certs::{Certs, Coordination, Pair, Purpose, Source, Wanted};
use hyper::Response;
use rustls::pki_types::pem::PemObject;
use tokio::io::DuplexStream;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::super::enrol::Enroller;
use super::*;
use crate::gateway::Gateway;
use crate::gateway::tests::{HOOK, dial, echo, gateway, is_ended_within, pooled};
use crate::io::stream::{Stream, StreamReader, StreamWriter, TunnelBudget, TunnelStream};

/// An agent on `node-1` whose pods all echo what they are sent.
pub(crate) struct FakeAgent {
    /// How far its stop has come, which it tells the gateway at once.
    stop: watch::Sender<Echo>,
    last_probe: watch::Receiver<Probe>,
    dialled: Arc<Mutex<Vec<String>>>,
    session: JoinHandle<io::Result<()>>,
    serving: AbortOnDropHandle<()>,
    _ca: tempfile::TempDir,
}

impl FakeAgent {
    /// Returns once the gateway is using the tunnel.
    pub(crate) async fn connect(gateway: &Arc<Gateway>, streams: u32) -> Self {
        let ca = tempfile::tempdir().unwrap();
        let (near, far) = tokio::io::duplex(1 << 20);
        let session = tokio::spawn(session(gateway, ca.path()).await.run(near));
        let (stop, stops) = watch::channel(Echo { streams, ..Echo::default() });
        let (probes, mut last_probe) = watch::channel(Probe::default());
        let dialled = Arc::<Mutex<Vec<String>>>::default();
        let serving = AbortOnDropHandle::new(tokio::spawn(serve(far, stops, probes, dialled.clone())));
        last_probe.wait_for(|probe| probe.in_use).await.unwrap();
        Self { stop, last_probe, dialled, session, serving, _ca: ca }
    }

    pub(crate) fn dialled(&self) -> Vec<String> {
        lock(&self.dialled).clone()
    }

    async fn tell(&self, edit: impl FnOnce(&mut Echo)) {
        self.stop.send_modify(edit);
        // On a paused clock, this returns once every task has run as far as it can.
        sleep(Duration::from_millis(1)).await;
    }
}

async fn session(gateway: &Arc<Gateway>, ca: &std::path::Path) -> ServerSession {
    let wanted = Wanted { gateway: true, lifetime: Duration::from_secs(3600), ..Wanted::default() };
    let check = Health::default().check("certificates", "a CA");
    let certs = Certs::start(Source::folder(ca, Purpose::Cluster), wanted, Coordination::Fixed, check).unwrap();
    let state = certs.ready().await;
    let certificate = state.issue_agent(&Pair::request().unwrap().1, "cluster.local", "node-1").unwrap();
    let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
    let agent = state.verify_agent(&chain, "cluster.local", SystemTime::now()).unwrap();
    let node = gateway.options.cluster.load().node("node-1").unwrap().clone();
    let peer = Peer { address: ([10, 0, 0, 21], 40_000).into(), node, chain, padding: String::new() };
    ServerSession::new(
        TunnelServer::new(gateway, certs, Enroller::new(None, None, "", "").unwrap()),
        peer,
        state,
        agent,
    )
}

async fn serve(
    stream: DuplexStream,
    stops: watch::Receiver<Echo>,
    probes: watch::Sender<Probe>,
    dialled: Arc<Mutex<Vec<String>>>,
) {
    let budget = TunnelBudget::of_bytes(1 << 20);
    let mut connection = transport::server_handshake(stream, MAX_STREAMS, Arc::default()).await.unwrap();
    while let Some(Ok((request, mut respond))) = connection.accept().await {
        let send = respond.send_response(Response::new(()), false).unwrap();
        if request.uri() == CONTROL_URI {
            let control = ControlStream::new(send, request.into_body(), &budget);
            tokio::spawn(answer_probes(control, stops.clone(), probes.clone()));
        } else {
            lock(&dialled).push(request.uri().to_string());
            tokio::spawn(echo_bytes(TunnelStream::new(send, request.into_body(), budget.account("pod"))));
        }
    }
}

async fn answer_probes(
    mut control: ControlStream,
    mut stops: watch::Receiver<Echo>,
    probes: watch::Sender<Probe>,
) -> io::Result<()> {
    loop {
        tokio::select! {
            Ok(()) = stops.changed() => {}
            probe = control.recv() => match probe? {
                Some(probe) => drop(probes.send_replace(probe)),
                None => return control.finish().await,
            },
        }
        let echo = serde_json::to_value(&*stops.borrow())?;
        control.send(&echo).await?;
    }
}

async fn echo_bytes(mut stream: TunnelStream) -> io::Result<()> {
    let (mut source, mut sink) = stream.split();
    while let Some(data) = source.recv().await? {
        sink.send(data).await?;
    }
    sink.finish().await
}

#[tokio::test(start_paused = true)]
async fn a_stopping_agent_is_used_while_its_node_has_no_other() {
    let gateway = gateway();
    let agent = FakeAgent::connect(&gateway, 16).await;
    let mut client = pooled(&gateway).await;
    agent.tell(|echo| echo.stopping = true).await;
    assert!(!is_ended_within(4, &mut client).await);
    echo(&mut dial(&gateway, HOOK).await.unwrap(), b"hello").await;
}

#[tokio::test(start_paused = true)]
async fn a_stopping_agent_gives_way_to_its_successor_between_calls() {
    let gateway = gateway();
    let old = FakeAgent::connect(&gateway, 16).await;
    let mut client = pooled(&gateway).await;
    old.tell(|echo| echo.stopping = true).await;
    let _new = FakeAgent::connect(&gateway, 16).await;
    assert!(is_ended_within(1, &mut client).await);
    old.session.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_drains_before_its_deadline_has_its_connections_ended_between_calls() {
    let gateway = gateway();
    let agent = FakeAgent::connect(&gateway, 16).await;
    let mut client = pooled(&gateway).await;
    agent.tell(|echo| *echo = Echo { stopping: true, draining: true, ..Echo::default() }).await;
    assert!(is_ended_within(1, &mut client).await);
}

#[tokio::test(start_paused = true)]
async fn a_dial_is_held_for_an_agent_that_is_restarting() {
    let gateway = gateway();
    let old = FakeAgent::connect(&gateway, 16).await;
    old.tell(|echo| *echo = Echo { stopping: true, draining: true, closing: true, ..Echo::default() }).await;
    let restarting = async {
        sleep(Duration::from_secs(2)).await;
        FakeAgent::connect(&gateway, 16).await
    };
    let (client, new) = tokio::join!(dial(&gateway, HOOK), restarting);
    echo(&mut client.unwrap(), b"hello").await;
    assert_eq!((old.dialled().len(), new.dialled().len()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn the_connections_of_an_agent_that_is_closing_end_at_their_next_pause() {
    let gateway = gateway();
    let agent = FakeAgent::connect(&gateway, 16).await;
    let mut client = dial(&gateway, HOOK).await.unwrap();
    echo(&mut client, b"no protocol that we know").await;
    agent.tell(|echo| *echo = Echo { stopping: true, draining: true, closing: true, ..Echo::default() }).await;
    assert!(is_ended_within(2, &mut client).await);
}

#[tokio::test(start_paused = true)]
async fn a_tunnel_that_is_retired_for_a_new_certificate_keeps_its_connections() {
    let gateway = gateway();
    let agent = FakeAgent::connect(&gateway, 16).await;
    let mut client = pooled(&gateway).await;
    agent.tell(|echo| echo.draining = true).await;
    assert!(!is_ended_within(20, &mut client).await);
    assert!(!agent.last_probe.borrow().in_use);
    drop(client);
    agent.session.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_agent_is_told_at_once_that_its_gateway_is_draining() {
    let gateway = gateway();
    let mut agent = FakeAgent::connect(&gateway, 16).await;
    let _keeps_it_draining = dial(&gateway, HOOK).await.unwrap();
    let started = Instant::now();
    tokio::select! {
        _ = gateway.options.shutdown.drain(std::future::pending()) => panic!("the drain ended"),
        _ = agent.last_probe.wait_for(|probe| probe.draining) => assert_eq!(started.elapsed(), Duration::ZERO),
    }
}

#[tokio::test(start_paused = true)]
async fn a_tunnel_that_breaks_is_an_error_and_takes_no_more_connections() {
    let gateway = gateway();
    let agent = FakeAgent::connect(&gateway, 16).await;
    drop(agent.serving);
    agent.session.await.unwrap().unwrap_err();
    assert_eq!(dial(&gateway, HOOK).await.unwrap_err().code(), "agent-missing");
}
