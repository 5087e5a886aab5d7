//! Telling the operator whether a unit that has just been started is ready.

use std::time::Duration;

use hookway_base::net::http;
use hookway_cluster::status::Status;
use tokio::time::{Instant, sleep};

use crate::machine::Machine;
use crate::systemd::Unit;

/// Waits a while for `unit` to become ready, and prints the result. A unit that is not ready does not fail the install.
pub(crate) async fn report(unit: &Unit, machine: &Machine) {
    if !machine.is_live() {
        return;
    }
    let deadline = Instant::now() + READY_TIMEOUT;
    let verdict = loop {
        match fetch_status(unit).await {
            Ok(status) if status.ready => break "is ready".into(),
            _ if Instant::now() < deadline => sleep(POLL_INTERVAL).await,
            Ok(status) => {
                let missing: String = status.missing.iter().map(|line| format!("\n  {line}")).collect();
                break format!("is running, and keeps trying, but is not ready:{missing}");
            }
            Err(problem) => {
                break format!("was started, but its admin server at port {} is silent: {problem}", unit.admin_port);
            }
        }
    };
    machine.say(format_args!("{} {verdict}", unit.name));
}

async fn fetch_status(unit: &Unit) -> Result<Status, String> {
    let status = http::get_json(([127, 0, 0, 1], unit.admin_port).into(), "/status").await?;
    serde_json::from_value(status).map_err(|error| error.to_string())
}

const READY_TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
