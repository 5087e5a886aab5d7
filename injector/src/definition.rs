//! One sidecar definition, in the format of tumblr's k8s-sidecar-injector.

use std::fmt;
use std::str::FromStr;

use hookway_base::yaml;
use k8s_openapi::api::core::v1::{Container, EnvVar, HostAlias, Volume, VolumeMount};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What a pod gains. The parts stay JSON, so that fields newer than this program reach the pod.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Definition {
    pub(crate) name: Name,
    /// The file that it builds on, relative to its own.
    pub(crate) inherits: Option<String>,
    pub(crate) containers: Vec<Value>,
    pub(crate) init_containers: Vec<Value>,
    pub(crate) volumes: Vec<Value>,
    pub(crate) env: Vec<Value>,
    pub(crate) volume_mounts: Vec<Value>,
    pub(crate) host_aliases: Vec<Value>,
    pub(crate) service_account_name: Option<String>,
    pub(crate) host_network: bool,
    pub(crate) host_pid: bool,
}

impl Definition {
    /// Reads each document of `text`.
    pub(crate) fn parse_all(text: &str) -> Result<Vec<Self>, String> {
        let typed = yaml::documents::<Typed>(text)?;
        yaml::documents::<Value>(text)?.into_iter().zip(typed).map(|(raw, typed)| Self::new(raw, typed)).collect()
    }

    /// This definition laid over `parent`: an item with the same name replaces the parent's, and others follow.
    pub(crate) fn inheriting(self, parent: Self) -> Self {
        Self {
            name: self.name,
            inherits: parent.inherits,
            containers: overlay(parent.containers, self.containers),
            init_containers: overlay(parent.init_containers, self.init_containers),
            volumes: overlay(parent.volumes, self.volumes),
            env: overlay(parent.env, self.env),
            volume_mounts: overlay(parent.volume_mounts, self.volume_mounts),
            host_aliases: [parent.host_aliases, self.host_aliases].concat(),
            service_account_name: self.service_account_name.or(parent.service_account_name),
            host_network: parent.host_network,
            host_pid: parent.host_pid,
        }
    }

    fn new(mut raw: Value, typed: Typed) -> Result<Self, String> {
        restore_text(&mut raw, &serde_json::to_value(&typed).map_err(|error| error.to_string())?);
        let name: Name = typed.name.as_deref().ok_or("it has no `name`; add one, such as `name: logger`")?.parse()?;
        let list = |key: &str| raw[key].as_array().cloned().unwrap_or_default();
        let named = |key: &str| match list(key).iter().position(|item| item["name"].as_str().is_none_or(str::is_empty))
        {
            Some(index) => Err(format!("{name}: {key}[{index}] has no `name`; add one")),
            None => Ok(list(key)),
        };
        Ok(Self {
            inherits: typed.inherits.filter(|path| !path.is_empty()),
            containers: named("containers")?,
            init_containers: named("initContainers")?,
            volumes: named("volumes")?,
            env: named("env")?,
            volume_mounts: named("volumeMounts")?,
            host_aliases: list("hostAliases"),
            service_account_name: typed.service_account_name.filter(|name| !name.is_empty()),
            host_network: typed.host_network.unwrap_or(false),
            host_pid: typed.host_pid.unwrap_or(false),
            name,
        })
    }
}

/// `name[:version]` in lower case. No version is the same as `latest`, which is a tag like any other.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Name(String);

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_lowercase();
        let (name, version) = lower.split_once(':').unwrap_or((&lower, ""));
        if name.is_empty() || version.contains(':') || lower.contains(',') {
            return Err(format!("{text:?} is not a definition's name; write NAME or NAME:VERSION"));
        }
        Ok(Self(if matches!(version, "" | "latest") { name.into() } else { lower }))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The format by Kubernetes' own types. A patch that the API server cannot decode fails the pod even under `Ignore`,
/// so a wrong type must be found here, where the error can name its line.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase", expecting = "a sidecar definition")]
struct Typed {
    name: Option<String>,
    inherits: Option<String>,
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
    volumes: Option<Vec<Volume>>,
    env: Option<Vec<EnvVar>>,
    volume_mounts: Option<Vec<VolumeMount>>,
    host_aliases: Option<Vec<HostAlias>>,
    service_account_name: Option<String>,
    host_network: Option<bool>,
    #[serde(rename = "hostPID")]
    host_pid: Option<bool>,
}

/// Where Kubernetes wants text, an unquoted `8080` or `yes` means that text, as it was typed.
fn restore_text(raw: &mut Value, typed: &Value) {
    match raw {
        Value::Object(fields) => fields.iter_mut().for_each(|(key, value)| restore_text(value, &typed[key])),
        Value::Array(items) => items.iter_mut().enumerate().for_each(|(at, item)| restore_text(item, &typed[at])),
        _ if typed.is_null() => {}
        _ => *raw = typed.clone(),
    }
}

fn overlay(mut items: Vec<Value>, over: Vec<Value>) -> Vec<Value> {
    for item in over {
        match items.iter_mut().find(|existing| existing["name"] == item["name"]) {
            Some(existing) => *existing = item,
            None => items.push(item),
        }
    }
    items
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(text: &str) -> Result<Definition, String> {
        Definition::parse_all(text).map(|mut all| all.remove(0))
    }

    #[test]
    fn unquoted_values_become_what_kubernetes_wants() {
        let definition = parse(
            "name: Logger:V1\ncontainers:\n- name: log\n  args: [8080, yes, 1.10, 0644]\n  futureField: 7\n  \
             resources: {limits: {cpu: 1}}\n  readinessProbe: {tcpSocket: {port: 80}}\n\
             volumes:\n- {name: v, secret: {defaultMode: 0644}}\n",
        )
        .unwrap();
        assert_eq!(definition.name.to_string(), "logger:v1");
        let container = json!({
            "name": "log",
            "args": ["8080", "yes", "1.10", "0644"],
            "futureField": 7,
            "resources": {"limits": {"cpu": "1"}},
            "readinessProbe": {"tcpSocket": {"port": 80}},
        });
        assert_eq!(definition.containers, [container]);
        assert_eq!(definition.volumes, [json!({"name": "v", "secret": {"defaultMode": 420}})]);
    }

    #[test]
    fn faults_are_named() {
        let wrong_type = parse("name: a\ncontainers:\n- name: log\n  args: {a: b}\n").unwrap_err();
        assert!(wrong_type.contains("line 4"), "{wrong_type}");
        assert_eq!(parse("name: a\nvolumes: [{emptyDir: {}}]").unwrap_err(), "a: volumes[0] has no `name`; add one");
        assert!(parse("containers: []").unwrap_err().contains("no `name`"));
        assert!(parse("name: a:b:c").unwrap_err().contains("NAME:VERSION"));
    }

    #[test]
    fn no_version_means_latest() {
        for text in ["a:", "A:Latest", " a "] {
            assert_eq!(text.parse::<Name>(), "a".parse());
        }
    }
}
