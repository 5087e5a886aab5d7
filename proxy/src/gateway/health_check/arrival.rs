//! Showing that the API server on this host sends a call to this gateway, which the shield must be sure of.
//!
//! Unlike a health check, this takes nothing on trust from earlier connections, since any local client can make those.

use std::net::SocketAddr;

use futures_util::future::join_all;
use hookway_cluster::callers::{ApiServerDialling, VerifiedCall};
use hookway_cluster::status::CallRoute;
use tokio::time::Instant;

use super::delivery::{self, Delivery, Evidence};
use crate::gateway::Gateway;
use crate::io::dial::{self, DIAL_TIMEOUT};

/// Tests that `api_server` sends `call` to `gateway`. An error says why that is not so, or is not known.
pub(in crate::gateway) async fn test_arrival(
    gateway: &Gateway,
    api_server: &ApiServerDialling,
    call: &VerifiedCall,
) -> Result<(), String> {
    let decide = || {
        let evidence = Evidence { api_server: Some(api_server), ..Evidence::default() };
        delivery::decide(call, &gateway.cluster().load(), evidence)
    };
    let addresses = match decide() {
        Delivery::Gateway(CallRoute::Egress) => return Ok(()),
        Delivery::Gateway(_) => return Err("the API server calls it through the relay".into()),
        Delivery::Loopback => return Err("the API server calls itself".into()),
        Delivery::Fails(reason) => return Err(reason),
        Delivery::OtherProxy(doubt) | Delivery::Unknown(doubt) => return Err(doubt.into()),
        Delivery::Addresses(addresses) => addresses,
        Delivery::Name(name) => dial::resolve(&name, Instant::now() + DIAL_TIMEOUT)
            .await
            .map_err(|error| format!("the API server's host cannot resolve {name}: {error}"))?,
    };
    let test = |address: SocketAddr| async move {
        let captured = match gateway.capture.get() {
            Some(capture) => capture.test(address, Some(api_server.uid)).await,
            None => Err("capture is off".into()),
        };
        match (captured, decide()) {
            // An endpoint that has left its Service during the test was bound to fail it.
            (Err(_), Delivery::Addresses(latest)) if !latest.contains(&address) => Ok(()),
            (captured, _) => captured.map_err(|why| format!("the API server dials {address} without Hookway: {why}")),
        }
    };
    join_all(addresses.into_iter().map(test)).await.into_iter().collect()
}
