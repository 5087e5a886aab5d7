//! The advice for certificates, the `caBundle` and the TLS handshake.

use std::time::Duration;

use hookway_base::text::shell_word;
use hookway_certs::Validity;
use hookway_cluster::callers::CallKind;
use serde_json::json;

use super::{Advisor, Cause};
use crate::certificate::{self, VerifyOptions};
use crate::dial_plan::Dial;
use crate::finding::Code;
use crate::fixes::api_server_definition;
use crate::problem::Problem;
use crate::text::short_list;

impl Advisor<'_> {
    /// Explains a certificate that only some replicas serve, while the others have a newer one that is in order.
    pub(super) fn stale_replicas(&self, problem: &Problem) -> Option<Cause> {
        if !matches!(problem.code, Code::TlsUnknownCa | Code::TlsExpired | Code::TlsWrongName | Code::TlsHandshake) {
            return None;
        }
        let roots = certificate::parse_bundle(self.webhook.call.ca_bundle.as_ref()?);
        let mut good = Vec::new();
        let mut bad = Vec::new();
        for dial in self.plan.endpoints().iter().filter(|dial| self.answers(dial)) {
            let now = self.observations.now;
            let options = VerifyOptions { name: &dial.server_name, roots: &roots, now, is_auto_renewed: true };
            let problems = certificate::verify(&self.observations.probes[dial].chain, &options);
            if problems.iter().any(Problem::is_error) { bad.push(dial) } else { good.push(dial) }
        }
        if good.is_empty() || bad.is_empty() {
            return None;
        }

        let evidence = format!("the certificate at {} is in order", short_list(&good, ", "));
        let issued = |dial: &&Dial| {
            Validity::parse("", &self.observations.probes[*dial].chain[0]).ok().map(|validity| validity.not_before)
        };
        // A restart would give a pod the newest certificate, so if that is the untrusted one, the caBundle is behind.
        let newest_good = good.iter().filter_map(issued).max().map(|time| time + SAME_ISSUE);
        if problem.code == Code::TlsUnknownCa && bad.iter().filter_map(issued).min() > newest_good {
            let evidence = format!("{evidence}, but older");
            return Some(Cause { code: None, evidence, fix: self.fix_ca_bundle() });
        }
        let comment = "# Restart only what serves the stale certificate, and leave the caBundle as it is:";
        Some(Cause { code: None, evidence, fix: vec![comment.into(), self.replace_pods(&bad)] })
    }

    pub(super) fn fix_ca_bundle(&self) -> Vec<String> {
        let mut fix = vec![
            "# If a controller or a Job fills in the caBundle, see why it has not. \
             Otherwise, with the issuing CA in ca.crt:"
                .into(),
            self.add_ca(),
        ];
        if self.has_roots() && self.own_probes().next().is_none() && self.plan.endpoints().len() > 1 {
            fix.push("# Its pods' certificates cannot be seen from here. In case one is stale, replace them:".into());
            fix.push(self.kubectl.restart());
        }
        fix
    }

    /// The command that puts `ca.crt` in the `caBundle`. It keeps the CAs that are there, which a replica may need.
    pub(super) fn add_ca(&self) -> String {
        let bundle = if self.has_roots() {
            let path = match &self.webhook.call.kind {
                CallKind::Admission(admission) => format!(".webhooks[?(@.name==\"{}\")].clientConfig", admission.name),
                CallKind::Conversion { .. } => ".spec.conversion.webhook.clientConfig".into(),
                CallKind::Aggregation { .. } => ".spec".into(),
            };
            let output = shell_word(&format!("jsonpath={{{path}.caBundle}}"));
            // Unlike cat, awk ends each file's last line.
            format!("kubectl get {} -o {output} | base64 -d | awk 1 - ca.crt | base64 -w0", self.kubectl.object())
        } else {
            "base64 -w0 ca.crt".into()
        };
        // The placeholder is replaced after quoting, by text that leaves the quotes so that the shell runs it.
        let command = self.kubectl.patch_client_config(json!({"caBundle": "CA_BUNDLE"}));
        command.replacen(r#""CA_BUNDLE""#, &format!(r#""'"$({bundle})"'""#), 1)
    }

    /// The fix for a failed handshake. Only the words of `evidence`, which may be Go's, tell its causes apart.
    pub(super) fn fix_handshake(&self, evidence: &str) -> Vec<String> {
        // The API server quotes the webhook's name and URL, which can hold any word.
        let evidence = evidence.to_lowercase().split('"').step_by(2).collect::<String>();
        let mentions = |phrases: &[&str]| phrases.iter().any(|phrase| evidence.contains(phrase));
        if mentions(&NOT_TLS_PHRASES) {
            self.fix_listener()
        } else if mentions(&CLIENT_CERTIFICATE_PHRASES) {
            let definition = api_server_definition(self.observations);
            let remedy = if self.webhook.is_aggregated_api() {
                format!("# Or make it trust the CA of --proxy-client-cert-file, which is set in {definition}.")
            } else {
                format!(
                    "# Or, in {definition}, set --admission-control-config-file to a file whose kubeConfigFile has one."
                )
            };
            vec![
                "# It wants a client certificate that the API server does not have. Turn that demand off.".into(),
                remedy,
            ]
        } else if mentions(&["x509", "certificate", " ca ", "signature", " key", "its chain"]) {
            vec![
                "# Issue its certificate again without that fault, with an RSA 2048 or P-256 key, and restart it:"
                    .into(),
                self.kubectl.restart(),
            ]
        } else if mentions(&["protocol version", "protocolversion", "handshake failure", "handshakefailure", "cipher"])
        {
            vec![
                "# Let it use TLS 1.2 or 1.3, with a cipher suite that Go accepts. Its log says what it lacked:".into(),
                self.kubectl.on_pods("logs"),
            ]
        } else {
            let name = self.webhook.server_name();
            vec![
                format!("# Check that it has loaded a certificate and a key for {name}. Its log says why it gave up:"),
                self.kubectl.on_pods("logs"),
            ]
        }
    }

    fn has_roots(&self) -> bool {
        self.webhook.call.ca_bundle.as_ref().is_some_and(|bundle| !certificate::parse_bundle(bundle).is_empty())
    }

    /// The command that replaces the pods at `endpoints`, or a comment if nothing is known to create them again.
    fn replace_pods(&self, endpoints: &[&Dial]) -> String {
        let command = self.kubectl.workload.filter(|workload| !workload.controllers.is_empty()).and_then(|workload| {
            let name = |dial: &&Dial| Some(shell_word(workload.pod_names.get(&dial.host.parse().ok()?)?));
            let names: Vec<_> = endpoints.iter().map(name).collect::<Option<_>>()?;
            Some(format!("kubectl -n {} delete pod {}", shell_word(&workload.namespace), names.join(" ")))
        });
        command.unwrap_or_else(|| format!("# It is at {}.", short_list(endpoints, ", ")))
    }
}

/// Certificates that were issued within this time of each other are taken to be equally new.
const SAME_ISSUE: Duration = Duration::from_secs(60);
/// The doctor's own words, and then Go's.
const NOT_TLS_PHRASES: [&str; 4] =
    ["does not speak tls", "http response to https client", "does not look like a tls handshake", "oversized record"];
/// The first three are the alerts of a server that refuses its client, as Go words them.
const CLIENT_CERTIFICATE_PHRASES: [&str; 4] = [
    "remote error: tls: certificate required",
    "remote error: tls: bad certificate",
    "remote error: tls: unknown certificate authority",
    "client certificate",
];
