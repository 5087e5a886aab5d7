//! Where the CA is kept, and making it when there is none.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hookway_base::files::FileError;
use kube::Client;
use tracing::{info, warn};

use crate::authority::{Authority, Files};
use crate::folder::Locked;
use crate::secret::{self, CaSecret};

/// Where the CA is kept.
pub struct Source(Place);

enum Place {
    Folder(PathBuf),
    Secret { secret: Box<CaSecret>, copy: PathBuf },
}

impl Source {
    pub fn folder(path: &Path) -> Self {
        Self(Place::Folder(path.into()))
    }

    /// The Secret in `namespace`. A copy under `state_dir` serves while the API server is down.
    pub fn secret(client: &Client, namespace: &str, state_dir: &Path) -> Self {
        Self(Place::Secret { secret: Box::new(CaSecret::watch(client, namespace)), copy: state_dir.join("ca-copy") })
    }

    /// What can be had with no API server. A folder's faults show here, so that they stop the start.
    pub(crate) fn load_offline(&self) -> Result<Option<Files>, String> {
        match &self.0 {
            Place::Folder(path) => read_or_create(path, None).map(Some),
            Place::Secret { copy, .. } => {
                let files = Locked::open(copy).and_then(|folder| folder.read()).ok();
                Ok(files.filter(|files| Authority::open(files).is_ok()))
            }
        }
    }

    /// Reads the CA. If it is absent, stores the one `in_use`, which other hosts trust, or else a new one.
    pub(crate) async fn load(&mut self, in_use: Option<&Files>) -> Result<Files, String> {
        match &mut self.0 {
            Place::Folder(path) => {
                let (path, in_use) = (path.clone(), in_use.cloned());
                let reading = tokio::task::spawn_blocking(move || read_or_create(&path, in_use.as_ref()));
                reading.await.map_err(|error| error.to_string())?
            }
            Place::Secret { secret, .. } => {
                if let Some(files) = secret.read().await.map_err(|error| error.to_string())? {
                    return Ok(files);
                }
                secret.create(or_new(in_use)?).await.map_err(|error| format!("{error}; --ca-dir needs no write"))
            }
        }
    }

    /// Notes that `files` are good and in use.
    pub(crate) fn remember(&self, files: &Files) {
        if let Place::Secret { copy, .. } = &self.0
            && let Err(error) = Locked::open(copy).and_then(|folder| folder.write(files))
        {
            warn!("cannot keep a copy of the CA in {}: {error} (see --state-dir)", copy.display());
        }
    }

    /// Completes early when the source is known to have changed. A folder is only polled.
    pub(crate) async fn changed(&mut self) {
        match &mut self.0 {
            Place::Folder(_) => std::future::pending().await,
            Place::Secret { secret, .. } => secret.changed().await,
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Place::Folder(path) => write!(f, "the CA in {}", path.display()),
            Place::Secret { secret, .. } => write!(f, "the CA in the Secret {}/{}", secret.namespace, secret::NAME),
        }
    }
}

fn read_or_create(path: &Path, in_use: Option<&Files>) -> Result<Files, String> {
    let failed = |error| format!("cannot keep the CA in {} (see --ca-dir)", FileError::io(path, &error));
    let folder = Locked::open(path).map_err(failed)?;
    let mut files = folder.read().map_err(failed)?;
    if files.is_empty() {
        files = or_new(in_use)?;
        folder.write(&files).map_err(failed)?;
        info!("wrote a CA to {}", path.display());
    }
    Ok(files)
}

fn or_new(in_use: Option<&Files>) -> Result<Files, String> {
    match in_use {
        Some(files) => Ok(files.clone()),
        None => Authority::generate(SystemTime::now()).map_err(|error| format!("cannot make a CA: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_that_start_together_share_one_ca() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/ca");
        let made: Vec<Files> = std::thread::scope(|scope| {
            let racers: Vec<_> = (0..8).map(|_| scope.spawn(|| read_or_create(&path, None).unwrap())).collect();
            racers.into_iter().map(|racer| racer.join().unwrap()).collect()
        });
        assert!(made.iter().all(|files| *files == made[0]));
    }

    #[test]
    fn half_a_ca_is_not_replaced() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("ca.crt"), "precious").unwrap();
        assert_eq!(read_or_create(folder.path(), None).unwrap(), [("ca.crt".into(), b"precious".to_vec())].into());
    }
}
