//! Keeping the [`CertState`] in step with the CA and the clock.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hookway_base::{Check, Health};
use rustls::ServerConfig;
use tracing::{info, warn};

use crate::authority::{Authority, Files};
use crate::inspect::{self, Validity};
use crate::source::Source;
use crate::state::{CertState, Certs};

/// The certificates that this process needs.
pub struct Wanted {
    /// The names and addresses that the injector is called by. Empty if it does not run.
    pub injector_hosts: Vec<String>,
}

impl Certs {
    /// Starts following the CA. An error is a fault in a CA on disk; a Secret is waited for.
    pub fn start(source: Source, wanted: Wanted, health: &Health) -> Result<Self, String> {
        let check = health.check("certificates", &source.to_string());
        let mut keeper = Keeper { source, wanted, certs: Self::default(), in_use: None, complaint: None };
        if let Some(files) = keeper.source.load_offline()? {
            keeper.adopt(files, SystemTime::now())?;
        }
        let certs = keeper.certs.clone();
        tokio::spawn(keeper.run(check));
        Ok(certs)
    }
}

struct Keeper {
    source: Source,
    wanted: Wanted,
    certs: Certs,
    in_use: Option<(Files, Authority)>,
    complaint: Option<String>,
}

impl Keeper {
    async fn run(mut self, check: Check) {
        if self.in_use.is_some() {
            check.report(&self.renew_if_due(SystemTime::now()));
        }
        loop {
            let loaded = self.source.load(self.in_use.as_ref().map(|(files, _)| files)).await;
            let now = SystemTime::now();
            let problem = loaded.and_then(|files| self.adopt(files, now)).err();
            match &problem {
                Some(problem) if self.in_use.is_none() => check.fail(problem),
                Some(problem) if self.complaint.as_ref() != Some(problem) => warn!("{problem}; keeping the CA in use"),
                _ => {}
            }
            self.complaint = problem;
            if self.in_use.is_some() {
                check.report(&self.renew_if_due(now));
            }
            // A short poll of the wall clock notices a suspend or a corrected clock. One long timer would not.
            tokio::select! {
                () = self.source.changed() => {}
                () = tokio::time::sleep(POLL_INTERVAL) => {}
            }
        }
    }

    fn adopt(&mut self, files: Files, now: SystemTime) -> Result<(), String> {
        if self.in_use.as_ref().is_some_and(|(in_use, _)| *in_use == files) {
            return Ok(());
        }
        let authority = Authority::open(&files).map_err(|problem| {
            format!("{} is unusable: {problem}; restore it from a backup, or remove it to start afresh", self.source)
        })?;
        self.publish(&authority, now)?;
        info!(fingerprint = inspect::fingerprint(&authority.certificate), "using {}", self.source);
        self.source.remember(&files);
        self.in_use = Some((files, authority));
        Ok(())
    }

    fn renew_if_due(&self, now: SystemTime) -> Result<(), String> {
        let Some((_, authority)) = &self.in_use else { return Ok(()) };
        if self.certs.state().is_none_or(|state| state.leaf_validity.is_due(now)) {
            self.publish(authority, now)?;
        }
        authority.validity.check(now).map_err(|problem| format!("{} {problem}", self.source))
    }

    fn publish(&self, authority: &Authority, now: SystemTime) -> Result<(), String> {
        let state =
            build(authority, &self.wanted, now).map_err(|error| format!("cannot issue a certificate: {error}"))?;
        self.certs.publish(state);
        Ok(())
    }
}

fn build(authority: &Authority, wanted: &Wanted, now: SystemTime) -> Result<CertState, Box<dyn std::error::Error>> {
    let leaf_validity = Validity::starting(now, LEAF_LIFETIME);
    let mut injector = None;
    if !wanted.injector_hosts.is_empty() {
        let leaf = authority.issue_server(&wanted.injector_hosts, leaf_validity)?;
        let mut config = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(leaf.chain, leaf.key)?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        injector = Some(Arc::new(config));
    }
    Ok(CertState {
        roots_pem: pem::encode_config(&pem::Pem::new("CERTIFICATE", authority.certificate.to_vec()), UNIX_LINES),
        ca_fingerprint: inspect::fingerprint(&authority.certificate),
        ca_validity: authority.validity,
        leaf_validity,
        injector,
    })
}

const POLL_INTERVAL: Duration = Duration::from_secs(2);
const LEAF_LIFETIME: Duration = Duration::from_hours(24);
const UNIX_LINES: pem::EncodeConfig = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
