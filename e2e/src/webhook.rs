//! A mock webhook server.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::http::{message, read_message};
use crate::pki::Identity;

/// An HTTPS server that answers every kind of call that an API server makes: `/validate`, `/mutate`, `/add-container`,
/// `/v1beta1` (which replies as that version does), `/convert`, a kubelet's `/containerLogs/`, and the aggregated APIs
/// `metrics.lab.test/v1` and `NAME.lab.test/v1`. It denies the objects whose names start with `forbidden`.
///
/// It keeps connections alive. The paths below `/validate/` vary the timing: `quick` answers at once, `slow` after 100
/// ms, `split` writes its header and its body 50 ms apart, and `closing` closes the connection after its reply. Each of
/// those names may end in `-large`, which gives the API server a separate connection pool for it.
pub struct Webhook {
    /// The name that appears in its replies, so that a test can tell which server answered.
    name: String,
    tls: Arc<ServerConfig>,
    quirk: Quirk,
    keeps_alive: bool,
}

/// A function that sees each request to a path that the server has. It can delay the reply, or return the status and
/// the body of another.
pub type Quirk = fn(review: &Value) -> Option<(u16, Value)>;

impl Webhook {
    /// Serves `listener` on background threads until the process ends.
    pub fn start(name: &str, listener: TcpListener, identity: &Identity) {
        Self { name: name.into(), tls: identity.server_config(), quirk: |_| None, keeps_alive: true }.spawn(listener);
    }

    /// Like [`Self::start`], for a server with a quirk. This one closes each connection after its reply, so that no
    /// pooled connection hides a change of route or a broken replica.
    pub fn start_with_quirk(name: &str, listener: TcpListener, tls: Arc<ServerConfig>, quirk: Quirk) {
        Self { name: name.into(), tls, quirk, keeps_alive: false }.spawn(listener);
    }

    /// Has every webhook in this process close each connection after its next reply, as a server that is stopping does.
    pub fn drain() {
        IS_DRAINING.store(true, Ordering::Relaxed);
    }

    fn spawn(self, listener: TcpListener) {
        let webhook = Arc::new(self);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let webhook = webhook.clone();
                thread::spawn(move || webhook.serve(stream));
            }
        });
    }

    fn serve(&self, stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut stream = StreamOwned::new(ServerConnection::new(self.tls.clone()).map_err(io::Error::other)?, stream);
        loop {
            let (first_line, body) = read_message(&mut stream)?;
            let path = first_line.split([' ', '?']).nth(1).unwrap_or_default();
            let (path, style) = path
                .strip_prefix("/validate/")
                .map_or((path, ""), |name| ("/validate", name.trim_end_matches("-large")));
            let is_closing = style == "closing" || !self.keeps_alive || IS_DRAINING.load(Ordering::Relaxed);
            let closing = if is_closing { "\r\nConnection: close" } else { "" };
            let review = serde_json::from_str(&body).unwrap_or_default();
            let (status, answer) = match self.answer(path, &review) {
                Some(answer) => (self.quirk)(&review).unwrap_or((200, answer)),
                None => (404, json!({})),
            };
            let reason = match status {
                200 => "OK",
                404 => "Not Found",
                _ => "Error",
            };
            let reply = message(&format!("HTTP/1.1 {status} {reason}{closing}"), &answer.to_string());
            let (before_pause, pause) = match style {
                "slow" => (0, 100),
                "split" => (reply.find('{').unwrap_or(0), 50),
                _ => (0, 0),
            };
            let (early, late) = reply.split_at(before_pause);
            stream.write_all(early.as_bytes())?;
            thread::sleep(Duration::from_millis(pause));
            stream.write_all(late.as_bytes())?;
        }
    }

    fn answer(&self, path: &str, review: &Value) -> Option<Value> {
        let request = &review["request"];
        let own_group = format!("{}.lab.test", self.name);
        let group = if path.starts_with(&format!("/apis/{own_group}/")) { &own_group } else { "metrics.lab.test" };
        let mut response = match path.strip_prefix(&format!("/apis/{group}")).unwrap_or(path) {
            "/validate" | "/v1/reviews" => self.verdict(request),
            "/v1beta1" => {
                let mut response = self.verdict(request);
                response["uid"] = request["uid"].clone();
                return Some(json!({"response": response}));
            }
            "/mutate" => adding("/data", json!({"mutated-by": self.name})),
            "/add-container" => adding("/spec/containers/-", json!({"name": self.name, "image": self.name})),
            "/convert" => {
                let mut objects = request["objects"].as_array()?.clone();
                for object in &mut objects {
                    object["apiVersion"] = request["desiredAPIVersion"].clone();
                    object["convertedBy"] = json!(self.name);
                }
                json!({"result": {"status": "Success"}, "convertedObjects": objects})
            }
            "/v1" => {
                let resources = json!([{"name": "readings", "kind": "Reading", "namespaced": false, "verbs": ["get"]}]);
                let version = format!("{group}/v1");
                return Some(json!({"kind": "APIResourceList", "groupVersion": version, "resources": resources}));
            }
            "/v1/readings/now" => return Some(json!({"servedBy": self.name})),
            log if log.starts_with("/containerLogs/") => return Some(json!({"servedBy": self.name})),
            _ => return None,
        };
        response["uid"] = request["uid"].clone();
        Some(json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response}))
    }

    fn verdict(&self, request: &Value) -> Value {
        if request["name"].as_str().is_some_and(|name| name.starts_with("forbidden")) {
            json!({"allowed": false, "status": {"message": format!("{} says no", self.name)}})
        } else {
            json!({"allowed": true})
        }
    }
}

fn adding(path: &str, value: Value) -> Value {
    let patch = json!([{"op": "add", "path": path, "value": value}]);
    json!({"allowed": true, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch.to_string())})
}

static IS_DRAINING: AtomicBool = AtomicBool::new(false);
