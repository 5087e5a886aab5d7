//! A leaf certificate that the operator provides in place of a CA.

use std::path::PathBuf;

use hookway_base::files::FileError;

use crate::ca_files::CaFiles;
use crate::identity::Identity;
use crate::trust::Root;

/// The paths of the operator's three PEM files.
pub(super) struct ProvidedFiles {
    pub(super) certificate: PathBuf,
    pub(super) key: PathBuf,
    pub(super) roots: PathBuf,
}

impl ProvidedFiles {
    /// Reads the files into the same kind of map as a CA's files, so that changes are detected in the same way.
    pub(super) fn read(&self) -> Result<CaFiles, String> {
        let mut files = CaFiles::new();
        for (name, path) in [(CERTIFICATE, &self.certificate), (KEY, &self.key), (ROOTS, &self.roots)] {
            let content = std::fs::read(path).map_err(|error| FileError::io(path, &error).to_string())?;
            files.insert(name.into(), content);
        }
        Ok(files)
    }

    /// Parses the leaf and its key in the result of [`Self::read`].
    pub(super) fn parse_identity(&self, files: &CaFiles) -> Result<Identity, String> {
        Identity::from_pem(&files[CERTIFICATE], &files[KEY])
    }

    /// Parses the roots in the result of [`Self::read`].
    pub(super) fn parse_roots(&self, files: &CaFiles) -> Result<Vec<Root>, String> {
        Root::parse_all(&self.roots.display().to_string(), &files[ROOTS])
    }
}

const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";
const ROOTS: &str = "ca.crt";
