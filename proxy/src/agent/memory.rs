//! What an agent keeps between runs, so that it can rejoin while the API server is down.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use hookway_base::files::{create_private_folder, write_atomically};
use hookway_certs::Trust;
use serde::{Deserialize, Serialize};
use tracing::warn;

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Memory {
    /// A certificate and its key, as PEM.
    pub(super) identity: Option<(String, String)>,
    pub(super) gateways: BTreeSet<String>,
    from_file: Trust,
    from_cluster: Trust,
    from_gateways: Trust,
}

/// Who told the agent of some roots.
pub(super) enum Teller {
    File,
    Cluster,
    Gateway,
}

impl Memory {
    /// All of it can be had again, so what cannot be read is dropped.
    pub(super) fn load(state_dir: &Path) -> Self {
        let Ok(bytes) = std::fs::read(state_dir.join(FILE)) else { return Self::default() };
        let stored = serde_json::from_slice::<Stored>(&bytes).ok().filter(|stored| stored.version == VERSION);
        stored.map(|stored| stored.memory).unwrap_or_else(|| {
            warn!("starting without {}, which cannot be read", state_dir.join(FILE).display());
            Self::default()
        })
    }

    pub(super) fn store(&self, state_dir: &Path) -> io::Result<()> {
        create_private_folder(state_dir)?;
        write_atomically(
            &state_dir.join(FILE),
            &serde_json::to_vec(&Stored { version: VERSION, memory: self.clone() })?,
            0o600,
        )
    }

    pub(super) fn trust(&self) -> Trust {
        self.from_gateways.merged(&self.from_cluster).merged(&self.from_file)
    }

    pub(super) fn learn(&mut self, teller: Teller, told: Trust) {
        let known = match teller {
            Teller::Gateway => return self.from_gateways = self.from_gateways.merged(&told),
            Teller::File => &mut self.from_file,
            Teller::Cluster => &mut self.from_cluster,
        };
        // An operator who replaces the CA outright means the old one to be forgotten.
        if *known != told && !told.is_related_to(&self.from_gateways) {
            self.from_gateways = Trust::default();
        }
        *known = told;
    }
}

#[derive(Deserialize, Serialize)]
struct Stored {
    version: u32,
    #[serde(flatten)]
    memory: Memory,
}

const FILE: &str = "agent.json";
const VERSION: u32 = 1;
