//! The settings of the API server on this host.

pub(crate) mod egress;
pub(crate) mod proxy_env;

mod manifest;
mod process;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hookway_base::files::FileError;

/// How a kube-apiserver is run.
#[derive(Debug, Default)]
pub struct ApiServer {
    /// Where this was learnt.
    pub origin: String,
    /// The unit or the static pod's manifest, in which its flags are changed.
    pub definition: Option<PathBuf>,
    pub uid: u32,
    pub(crate) gid: u32,
    /// What could not be read, for lack of privilege.
    pub(crate) hidden: Option<String>,
    arguments: Vec<String>,
    variables: BTreeMap<String, String>,
    /// Its folders, and where this process finds each. Any other path is the same for both.
    mounts: Vec<(PathBuf, PathBuf)>,
}

impl ApiServer {
    /// The one that runs on this host's network, else the one that its files under `root` define.
    pub fn find(root: &Path) -> Option<Self> {
        let defined = DEFINITIONS.iter().find_map(|path| Self::from_file(&root.join(path)).ok());
        match process::find(&root.join("proc")) {
            Some(running) => Some(Self { definition: defined.and_then(|defined| defined.definition), ..running }),
            None => defined.map(|mut defined| {
                defined
                    .mounts
                    .iter_mut()
                    .for_each(|(_, outside)| *outside = root.join(outside.strip_prefix("/").unwrap_or(outside)));
                defined.mounts.push(("/".into(), root.into()));
                defined
            }),
        }
    }

    /// From a static pod's manifest or a systemd unit.
    pub fn from_file(path: &Path) -> Result<Self, FileError> {
        Ok(Self { origin: path.display().to_string(), definition: Some(path.into()), ..manifest::read(path)? })
    }

    /// The last value of `--name`.
    pub fn flag(&self, name: &str) -> Option<&str> {
        self.values(name).last().filter(|value| !value.is_empty())
    }

    /// Whether it runs in a pod, and so with files and a resolver of its own.
    pub fn is_static_pod(&self) -> bool {
        self.definition.as_ref().is_some_and(|path| path.extension().is_none_or(|extension| extension != "service"))
    }

    pub fn uses_hookways_socket(&self) -> bool {
        egress::EgressSelections::of(self).cluster.is_hookways()
    }

    /// Every item of a flag that takes a list, which may also be repeated.
    pub(crate) fn list(&self, name: &str) -> impl Iterator<Item = &str> {
        self.values(name).flat_map(|value| value.split(',')).map(str::trim)
    }

    /// Whether it dials a Service's endpoints in place of its ClusterIP.
    pub(crate) fn dials_endpoints(&self) -> bool {
        let settings = self.arguments.iter().map(|argument| argument.replace('_', "-"));
        let mut values =
            settings.filter_map(|argument| Some(argument.strip_prefix("--enable-aggregator-routing")?.to_lowercase()));
        values.next_back().is_some_and(|value| ["", "=true", "=t", "=1"].contains(&value.as_str()))
    }

    /// Go reads the upper-case spelling first.
    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        let set = |name: &str| self.variables.get(name).map(String::as_str).filter(|value| !value.is_empty());
        set(name).or_else(|| set(&name.to_lowercase()))
    }

    /// Where this process finds the file that the API server has at `path`.
    pub(crate) fn file(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        let within =
            self.mounts.iter().filter_map(|(inside, outside)| Some((path.strip_prefix(inside).ok()?, outside)));
        match within.min_by_key(|(rest, _)| rest.components().count()) {
            Some((rest, outside)) => outside.components().chain(rest.components()).collect(),
            None => path.into(),
        }
    }

    fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        self.arguments.iter().enumerate().filter_map(move |(index, argument)| {
            let (flag, inline) =
                argument.split_once('=').map_or((&**argument, None), |(flag, value)| (flag, Some(value)));
            let value = inline.or_else(|| self.arguments.get(index + 1).map(String::as_str));
            value.filter(|_| flag.strip_prefix("--").is_some_and(|flag| flag.replace('_', "-") == name))
        })
    }

    #[cfg(test)]
    pub(crate) fn with(arguments: &str, variables: &[(&str, &str)]) -> Self {
        let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        Self { arguments: arguments.split_whitespace().map(Into::into).collect(), variables, ..Self::default() }
    }
}

const DEFINITIONS: [&str; 4] = [
    "etc/kubernetes/manifests/kube-apiserver.yaml",
    "etc/systemd/system/kube-apiserver.service",
    "usr/lib/systemd/system/kube-apiserver.service",
    "lib/systemd/system/kube-apiserver.service",
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_read_in_each_spelling_that_the_api_server_takes() {
        let server = ApiServer::with("--a=1 --a 2 --b_c=3 --list=x,y --list z --empty=", &[]);
        assert_eq!([server.flag("a"), server.flag("b-c"), server.flag("empty")], [Some("2"), Some("3"), None]);
        assert_eq!(Vec::from_iter(server.list("list")), ["x", "y", "z"]);
        for (arguments, expected) in [
            ("--enable-aggregator-routing --v=2", true),
            ("--enable-aggregator-routing=True", true),
            ("--enable-aggregator-routing=true --enable-aggregator-routing=false", false),
            ("", false),
        ] {
            assert_eq!(ApiServer::with(arguments, &[]).dials_endpoints(), expected, "{arguments}");
        }
    }
}
