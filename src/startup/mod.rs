//! The life of the process: bind, start, wait for a signal, drain.

mod advertise;
pub(crate) mod certificates;
pub(crate) mod context;
mod lease_owner;
pub(crate) mod listeners;
mod relay;
mod roles;

use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;
use hookway_base::{Health, Shutdown, handover, sockets, supervisor};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::runtime::Handle;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use self::context::Context;
use crate::admin::Admin;
use crate::admin::metrics::Metrics;
use crate::settings::{Role, Settings};
use crate::startup::listeners::Listeners;
use crate::{data_path, logging};

pub(crate) async fn run(settings: &Settings) -> Result<()> {
    let mut signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    let shutdown = Shutdown::default();
    let started = start(settings, &shutdown).await.inspect_err(|_| sockets::release_all())?;

    let failure = tokio::select! {
        () = stop_requested(&mut signals) => None,
        failure = supervisor::failure() => Some(failure),
    };
    if let Some(failure) = failure {
        // The calls in flight are still finished, and systemd keeps the sockets for the next start.
        stop(&shutdown, &started, std::future::ready(())).await;
        return Err(failure.into());
    }
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    info!("draining for up to {:?}; a second signal stops at once", settings.drain_timeout);
    let deadline = async {
        tokio::select! {
            () = sleep(settings.drain_timeout) => {}
            () = stop_requested(&mut signals) => {}
        }
    };
    stop(&shutdown, &started, deadline).await;
    Ok(())
}

/// What the stop needs to know of the start.
struct Started {
    /// Whether new connections would have nowhere else to go during a drain. An agent, capture and the egress socket
    /// have no load balancer in front of them, and systemd starts a successor only after this process has gone.
    is_only_server: bool,
}

async fn start(settings: &Settings, shutdown: &Shutdown) -> Result<Started> {
    logging::start_queue()?;
    raise_descriptor_limit();
    steady_the_heap();
    let data_path = data_path::start()?;
    let metrics = Metrics::install(data_path.clone())?;
    let health = Health::default();
    handover::enable(shutdown);

    let api = context::connect(settings).await?;
    let has_queued_clients = sockets::were_inherited();
    let mut listeners = Listeners::bind(settings)?;
    let is_only_server = sockets::are_kept() || settings.runs(Role::Agent) || listeners.has_local_entrance(settings);
    if is_only_server {
        handover::queue_until_exit();
    }
    let context = Context { settings, api, health: &health, shutdown, data_path: &data_path };
    let running = context.start(&mut listeners, has_queued_clients).await?;
    let roles = settings.role_names();
    info!(version = env!("CARGO_PKG_VERSION"), roles = roles.join(","), "started");
    listeners.bound.log();
    let admin = Admin {
        roles,
        bound: listeners.bound,
        running,
        health,
        shutdown: shutdown.clone(),
        data_path: data_path.clone(),
        metrics,
        as_tumblr: settings.as_tumblr,
    };
    admin.start(listeners.admin);
    handover::announce_serving();
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    supervisor::spawn("the watchdog", feed_watchdog(data_path));
    Ok(Started { is_only_server })
}

/// Serves on for as long as nothing else can, drains until `deadline`, and cleans up.
async fn stop(shutdown: &Shutdown, started: &Started, deadline: impl Future<Output = ()>) {
    let deadline = deadline.shared();
    shutdown.begin();
    let needed = async {
        if started.is_only_server {
            shutdown.linger(std::future::pending()).await;
        }
        handover::no_successor_starting().await;
    };
    tokio::select! {
        () = needed => {}
        () = handover::successor_serving() => {}
        () = deadline.clone() => {}
    }
    let cut = shutdown.drain(deadline).await;
    if timeout(CLEANUP_TIMEOUT, shutdown.finished()).await.is_err() {
        warn!("stopping before the clean-up has finished");
    }
    info!(connections_cut = cut, "stopped");
}

/// The usual soft limit of 1,024 descriptors would allow only 500 connections.
pub(crate) fn raise_descriptor_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// glibc gives free memory back past twice the largest block freed so far, as mallopt(3) describes. With only our
/// buffers to go by, it would shrink and regrow the heap, a page fault at a time, all through a transfer.
fn steady_the_heap() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(2 << 20)));
}

/// Tells systemd that both the default runtime and the data path are running, so that it restarts a stuck process.
async fn feed_watchdog(data_path: Handle) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    loop {
        let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        let _ = data_path.spawn(sleep(limit / 3)).await;
    }
}

async fn stop_requested([terminate, interrupt]: &mut [Signal; 2]) {
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
}

const CLEANUP_TIMEOUT: Duration = Duration::from_secs(10);
