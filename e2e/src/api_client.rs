//! A client of the Kubernetes API, for tests that make too many requests to start kubectl for each.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use rustls::{ClientConfig, ClientConnection, StreamOwned};
use serde_json::Value;

use crate::http::{Reply, exchange};
use crate::lab::Lab;

/// An administrator's client of one API server.
pub struct ApiClient {
    address: SocketAddr,
    tls: Arc<ClientConfig>,
}

impl ApiClient {
    pub fn new(lab: &Lab, address: SocketAddr) -> Self {
        Self { address, tls: lab.pki.issue("admin", Some("system:masters"), &[]).client_config(&lab.pki.ca_file) }
    }

    /// Sends one request, such as `GET /readyz`, on a new connection. A `body` of null is left out.
    pub fn send(&self, request: &str, body: &Value, timeout: Duration) -> io::Result<Reply> {
        let stream = TcpStream::connect_timeout(&self.address, timeout)?;
        stream.set_read_timeout(Some(timeout))?;
        stream.set_nodelay(true)?;
        let tls = ClientConnection::new(self.tls.clone(), self.address.ip().into()).map_err(io::Error::other)?;
        let body = if body.is_null() { String::new() } else { body.to_string() };
        exchange(StreamOwned::new(tls, stream), request, &body)
    }

    /// Sends a request, and returns the object in its reply. The error is the reply's text, or why there was none.
    pub fn run(&self, request: &str, body: &Value) -> Result<Value, String> {
        let reply = self.send(request, body, Duration::from_secs(60)).map_err(|error| error.to_string())?;
        if reply.status < 300 { Ok(serde_json::from_str(&reply.body).unwrap_or_default()) } else { Err(reply.body) }
    }

    /// Sends a request, and panics if it fails.
    #[track_caller]
    pub fn must(&self, request: &str, body: &Value) -> Value {
        self.run(request, body).unwrap_or_else(|error| panic!("{request}: {error}"))
    }

    pub fn get(&self, path: &str) -> Result<Value, String> {
        self.run(&format!("GET {path}"), &Value::Null)
    }

    /// Creates `object`, and returns it as it was stored.
    #[track_caller]
    pub fn create(&self, object: &Value) -> Value {
        self.must(&format!("POST {}", Self::collection_of(object)), object)
    }

    /// The path at which an object such as `object` is created. The plural of its kind must be regular.
    pub fn collection_of(object: &Value) -> String {
        let version = object["apiVersion"].as_str().unwrap();
        let root = if version == "v1" { "api" } else { "apis" };
        let namespace = object["metadata"]["namespace"].as_str().map(|name| format!("/namespaces/{name}"));
        let kind = object["kind"].as_str().unwrap().to_lowercase();
        format!("/{root}/{version}{}/{kind}s", namespace.unwrap_or_default())
    }

    /// The path of `object` itself.
    pub fn path_of(object: &Value) -> String {
        format!("{}/{}", Self::collection_of(object), object["metadata"]["name"].as_str().unwrap())
    }
}
