//! Runs the real kubectl.

use std::process::Command;

use serde_json::Value;

use crate::host::Host;
use crate::process::output;

/// kubectl on a host, with one kubeconfig. Its methods split their arguments at spaces.
#[derive(Clone)]
pub struct Kubectl {
    host: Host,
    pub kubeconfig: String,
}

impl Kubectl {
    pub fn new(host: &Host, kubeconfig: String) -> Self {
        Self { host: host.clone(), kubeconfig }
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.host.command("kubectl");
        command.env("KUBECONFIG", &self.kubeconfig).args(arguments.split_whitespace());
        command
    }

    /// Runs kubectl, and returns what it printed.
    pub fn run(&self, arguments: &str) -> Result<String, String> {
        output(&mut self.command(arguments))
    }

    /// Runs kubectl, and panics if it fails.
    #[track_caller]
    pub fn must(&self, arguments: &str) -> String {
        self.run(arguments).unwrap_or_else(|error| panic!("kubectl {arguments}: {error}"))
    }

    /// Runs `arguments` on the objects in `manifest`.
    pub fn run_on(&self, arguments: &str, manifest: &str) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new_in(self.host.dir()).unwrap();
        std::fs::write(&file, crate::objects::with_endpoints_if_needed(manifest)).unwrap();
        // Validating would fetch every schema, which takes longer than the rest of the call.
        self.run(&format!("{arguments} --validate=false -f {}", file.path().display()))
    }

    /// Applies `manifest` on the server, and panics if that fails.
    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        self.run_on("apply --server-side --force-conflicts", manifest)
            .unwrap_or_else(|error| panic!("{error}\n{manifest}"));
    }

    /// Runs `kubectl get`, and parses its JSON.
    pub fn get(&self, what: &str) -> Result<Value, String> {
        self.run(&format!("get {what} -o json")).map(|json| serde_json::from_str(&json).unwrap())
    }
}
