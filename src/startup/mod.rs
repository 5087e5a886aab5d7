//! The life of the server process: it binds its listeners, starts its roles, waits for a signal, and drains.
//!
//! Read [`run`] first. `components.rs` then has the order in which the roles start.

mod advertise;
pub(crate) mod certificates;
mod cluster;
mod components;
mod context;
mod lease_owner;
mod listeners;
mod relay;
mod roles;

use std::future::pending;
use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;
use hookway_base::net::{handover, socket_store};
use hookway_base::{Health, Shutdown, supervisor};
use hookway_proxy::DataPath;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use self::context::StartupContext;
use self::listeners::{Listeners, ProxyListeners};
use crate::admin::{AdminServer, Metrics};
use crate::settings::{Role, Settings};
use crate::{data_path, logging};

/// Runs the chosen roles until SIGTERM or SIGINT comes, or until a supervised task fails.
pub(crate) async fn run(settings: &Settings) -> Result<()> {
    let mut signals = StopSignals::register()?;
    let shutdown = Shutdown::default();
    let stop_mode = match start(settings, &shutdown).await {
        Ok(stop_mode) => stop_mode,
        Err(error) => {
            // Refusing clients is better than leaving them to queue for a process that will fail again.
            socket_store::release_all();
            return Err(error);
        }
    };

    tokio::select! {
        () = signals.next() => {}
        failure = supervisor::failure() => {
            // The calls in flight are still finished, and systemd keeps the sockets for the next start.
            stop(&shutdown, stop_mode, std::future::ready(())).await;
            return Err(failure.into());
        }
    }

    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    info!("draining for up to {:?}; a second signal stops at once", settings.drain_timeout);
    let deadline = async {
        tokio::select! {
            () = sleep(settings.drain_timeout) => {}
            () = signals.next() => {}
        }
    };
    stop(&shutdown, stop_mode, deadline).await;
    Ok(())
}

/// Raises the soft limit on file descriptors to the hard one. The usual 1,024 would allow only 500 proxied connections.
pub(crate) fn raise_descriptor_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// What the process does with new connections once it has been told to stop.
#[derive(Clone, Copy, PartialEq)]
enum StopMode {
    /// It goes on accepting for as long as it has open connections, because new ones would have nowhere else to go. An
    /// agent, capture and the egress socket have no load balancer in front of them, and systemd starts a successor
    /// only after this process has exited.
    KeepAccepting,
    /// It stops accepting as soon as no successor is starting, so that clients go to another replica.
    StopAccepting,
}

async fn start(settings: &Settings, shutdown: &Shutdown) -> Result<StopMode> {
    logging::start_queue()?;
    raise_descriptor_limit();
    raise_heap_trim_threshold();
    let data_path = data_path::start()?;
    let metrics = Metrics::install(data_path.clone())?;
    let health = Health::default();
    // A successor can take over only the listeners that are bound after this call.
    handover::enable(shutdown);
    let api = cluster::connect(settings).await?;

    // Binding uses up the inherited sockets, so ask about them first.
    let has_queued_clients = socket_store::has_inherited_sockets();
    let Listeners { admin: admin_listeners, roles: role_listeners, addresses } = Listeners::bind(settings)?;
    let serves_this_host = role_listeners.proxy.as_ref().is_some_and(ProxyListeners::serves_this_host);
    let stop_mode = if socket_store::is_available() || settings.runs(Role::Agent) || serves_this_host {
        handover::queue_until_exit();
        StopMode::KeepAccepting
    } else {
        StopMode::StopAccepting
    };

    let context =
        StartupContext { settings, api, addresses: &addresses, health: &health, shutdown, data_path: &data_path };
    let components = components::start(&context, role_listeners, has_queued_clients).await?;
    let roles = settings.role_names();
    info!(version = env!("CARGO_PKG_VERSION"), roles = roles.join(","), "started");
    for (name, address) in addresses.by_name() {
        info!("{name} is listening on {address}");
    }

    let admin = AdminServer {
        roles,
        listeners: addresses.by_name().collect(),
        captures: components.gateway.is_some() && settings.capture_scope().is_some(),
        state_dir: settings.state_dir(),
        components,
        health,
        shutdown: shutdown.clone(),
        data_path: data_path.clone(),
        metrics,
        as_tumblr: settings.as_tumblr,
    };
    admin.start(admin_listeners);
    // A predecessor stops accepting when it hears this, so every listener must be served by now.
    handover::announce_serving();
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    supervisor::spawn("the watchdog", feed_watchdog(data_path));
    Ok(stop_mode)
}

/// Keeps serving for as long as no other process can, drains until `deadline`, and then cleans up.
async fn stop(shutdown: &Shutdown, mode: StopMode, deadline: impl Future<Output = ()>) {
    let deadline = deadline.shared();
    shutdown.begin();
    let no_longer_needed = async {
        if mode == StopMode::KeepAccepting {
            shutdown.linger(pending()).await;
        }
        handover::no_successor_starting().await;
    };
    tokio::select! {
        () = no_longer_needed => {}
        () = handover::successor_serving() => {}
        () = deadline.clone() => {}
    }
    let unfinished = shutdown.drain(deadline).await;
    if timeout(CLEANUP_TIMEOUT, shutdown.finished()).await.is_err() {
        warn!("stopping before the clean-up has finished");
    }
    info!(connections_cut = unfinished, "stopped");
}

/// Stops glibc from shrinking and regrowing the heap, a page fault at a time, all through a transfer.
///
/// As mallopt(3) describes, glibc returns free memory to the kernel once there is twice as much of it as the largest
/// block freed so far. Hookway's buffers are small, so this frees one large block to raise that threshold.
fn raise_heap_trim_threshold() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(2 << 20)));
}

/// Feeds systemd's watchdog, so that systemd restarts a process that is stuck. The loop runs on the default runtime and
/// sleeps on each thread of the data path, so it stops if any of them does.
async fn feed_watchdog(data_path: DataPath) {
    let Some(watchdog_timeout) = sd_notify::watchdog_enabled() else { return };
    loop {
        let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        data_path::sleep_on_each(&data_path, watchdog_timeout / 3).await;
    }
}

/// The signals that ask the process to stop. One that comes during the start is acted on after it.
struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn register() -> std::io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

const CLEANUP_TIMEOUT: Duration = Duration::from_secs(10);
