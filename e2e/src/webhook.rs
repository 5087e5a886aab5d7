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
/// `/v1beta1` (which replies as that version does), `/convert`, and the aggregated API `metrics.lab.test/v1`.
///
/// It keeps connections alive. The paths below `/validate/` vary the timing: `quick` answers at once, `slow` after 100
/// ms, `split` writes its header and its body 50 ms apart, and `closing` closes the connection after its reply. Each of
/// those names may end in `-large`, which gives the API server a separate connection pool for it.
pub struct Webhook {
    /// The name that appears in its replies, so that a test can tell which server answered.
    name: String,
    tls: Arc<ServerConfig>,
}

impl Webhook {
    /// Serves `listener` on background threads until the process ends.
    pub fn start(name: &str, listener: TcpListener, identity: &Identity) {
        let webhook = Arc::new(Self { name: name.into(), tls: identity.server_config() });
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let webhook = webhook.clone();
                thread::spawn(move || webhook.serve(stream));
            }
        });
    }

    /// Has every webhook in this process close each connection after its next reply, as a server that is stopping does.
    pub fn drain() {
        IS_DRAINING.store(true, Ordering::Relaxed);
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
            let is_closing = style == "closing" || IS_DRAINING.load(Ordering::Relaxed);
            let closing = if is_closing { "\r\nConnection: close" } else { "" };
            let reply = match self.answer(path, &serde_json::from_str(&body).unwrap_or_default()) {
                Some(answer) => message(&format!("HTTP/1.1 200 OK{closing}"), &answer.to_string()),
                None => message("HTTP/1.1 404 Not Found", "{}"),
            };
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
        let mut response = match path {
            "/validate" if request["name"] == "forbidden" => {
                json!({"allowed": false, "status": {"message": format!("{} says no", self.name)}})
            }
            "/validate" | "/apis/metrics.lab.test/v1/reviews" => json!({"allowed": true}),
            "/v1beta1" => return Some(json!({"response": {"uid": request["uid"], "allowed": true}})),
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
            "/apis/metrics.lab.test/v1" => {
                let resources = json!([{"name": "readings", "kind": "Reading", "namespaced": false, "verbs": ["get"]}]);
                return Some(
                    json!({"kind": "APIResourceList", "groupVersion": "metrics.lab.test/v1", "resources": resources}),
                );
            }
            "/apis/metrics.lab.test/v1/readings/now" => return Some(json!({"servedBy": self.name})),
            _ => return None,
        };
        response["uid"] = request["uid"].clone();
        Some(json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response}))
    }
}

fn adding(path: &str, value: Value) -> Value {
    let patch = json!([{"op": "add", "path": path, "value": value}]);
    json!({"allowed": true, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch.to_string())})
}

static IS_DRAINING: AtomicBool = AtomicBool::new(false);
