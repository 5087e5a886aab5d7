//! Standing in for tumblr's k8s-sidecar-injector, by translating its flags and variables into Hookway's flags.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

/// Returns Hookway's equivalent of `arguments` if they are meant for tumblr's injector, and `None` if they are not.
pub(super) fn translate(
    arguments: &[OsString],
    variable: &dyn Fn(&str) -> Option<String>,
) -> Result<Option<Vec<OsString>>, String> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let Some((program, words)) = words.split_first() else { return Ok(None) };
    let Some(launcher) = Launcher::detect(Path::new(program), words, variable) else { return Ok(None) };
    let tumblr = TumblrCommandLine::parse(words, launcher, variable)?;

    let mut translated = vec![program.clone()];
    translated.extend(["--as-tumblr", "--role=injector", "--injector-registration=off"].map(String::from));
    translated.push(format!("--injector-listen=:{}", tumblr.port("tls-port")?));
    translated.push(format!("--admin-listen=:{}", tumblr.port("lifecycle-port")?));
    translated.push(format!("--configmap-labels={}", tumblr.value("configmap-labels")));

    // If either of these is empty, tumblr's injector serves plain HTTP.
    let certificate = tumblr.value("tls-cert-file");
    let key = tumblr.value("tls-key-file");
    if !certificate.is_empty() && !key.is_empty() {
        translated.push(format!("--tls-cert-file={certificate}"));
        translated.push(format!("--tls-key-file={key}"));
    }
    for name in ["annotation-namespace", "configmap-namespace", "kubeconfig", "master-url"] {
        let value = tumblr.value(name);
        if !value.is_empty() {
            translated.push(format!("--{name}={value}"));
        }
    }
    // The default directory always exists in tumblr's image. It need not in Hookway's, so its absence is no error.
    let dir = tumblr.value("config-directory");
    let is_default_dir = ["conf", "/conf"].contains(&dir.trim_end_matches('/'));
    if !is_default_dir || Path::new(&dir).exists() {
        translated.push(format!("--sidecar-dir={dir}"));
    }
    if tumblr.value("v").parse::<u8>().is_ok_and(|verbosity| verbosity >= 4) {
        translated.push("--log-level=debug".into());
    }
    translated.extend(tumblr.other_words);
    Ok(Some(translated.into_iter().map(OsString::from).collect()))
}

/// How tumblr's injector would have been started, which decides its defaults.
#[derive(Clone, Copy)]
enum Launcher {
    /// The binary `k8s-sidecar-injector` was run directly.
    Binary,
    /// The `entrypoint.sh` of its image was run.
    Entrypoint,
}

impl Launcher {
    /// Recognises tumblr's injector by the program's name, or by a flag that only it has.
    fn detect(program: &Path, words: &[String], variable: &dyn Fn(&str) -> Option<String>) -> Option<Self> {
        let mut flags = words.iter().filter_map(|word| split_flag(word));
        let has_tumblr_flag = flags.any(|(name, _)| DISTINCTIVE_FLAGS.contains(&name));
        // LOG_LEVEL is too common a name to be a sign of tumblr's injector.
        let mut variables = FLAGS.iter().filter_map(|flag| flag.variable).filter(|name| *name != "LOG_LEVEL");
        let has_tumblr_variable = variables.any(|name| variable(name).is_some());

        // A container with no `command` runs the entrypoint of Hookway's image, so only its settings show which program
        // it expects.
        let replaces_entrypoint = program.ends_with("hookway-entrypoint") && (has_tumblr_flag || has_tumblr_variable);
        if program.ends_with("entrypoint.sh") || replaces_entrypoint {
            Some(Self::Entrypoint)
        } else if program.ends_with("k8s-sidecar-injector") || has_tumblr_flag {
            Some(Self::Binary)
        } else {
            None
        }
    }
}

/// The settings with which tumblr's injector would have run.
struct TumblrCommandLine {
    /// The value of each of [`FLAGS`], by its name.
    values: BTreeMap<&'static str, String>,
    /// The arguments that tumblr's injector does not have, which are passed on as Hookway's own.
    other_words: Vec<String>,
}

impl TumblrCommandLine {
    /// Takes each setting from its flag, or else from its variable, or else from its default.
    fn parse(words: &[String], launcher: Launcher, variable: &dyn Fn(&str) -> Option<String>) -> Result<Self, String> {
        let mut values = BTreeMap::<_, String>::new();
        let mut other_words = Vec::new();
        let mut words = words.iter();
        while let Some(word) = words.next() {
            let Some((name, inline_value)) = split_flag(word) else {
                other_words.push(word.clone());
                continue;
            };
            if let Some(flag) = FLAGS.iter().find(|flag| flag.name == name) {
                let value = inline_value.or_else(|| words.next().map(String::as_str));
                let value = value.ok_or_else(|| format!("--{name} needs a value"))?;
                // Repeats of this one flag add up. Of any other, the last one counts.
                let value = match values.get(name) {
                    Some(earlier) if name == "configmap-labels" => format!("{earlier},{value}"),
                    _ => value.into(),
                };
                values.insert(flag.name, value);
            } else if GLOG_SWITCHES.contains(&name) {
                // Hookway always logs to standard error.
            } else if name.len() > 1 {
                other_words.push(format!("--{}", word.trim_start_matches('-')));
            } else {
                other_words.push(word.clone());
            }
        }
        for flag in &FLAGS {
            let default = match launcher {
                Launcher::Binary => flag.default,
                Launcher::Entrypoint => flag.entrypoint_default.unwrap_or(flag.default),
            };
            values.entry(flag.name).or_insert_with(|| flag.variable.and_then(variable).unwrap_or(default.into()));
        }
        Ok(Self { values, other_words })
    }

    fn value(&self, name: &str) -> String {
        self.values.get(name).cloned().unwrap_or_default()
    }

    fn port(&self, name: &str) -> Result<u16, String> {
        self.value(name).parse().map_err(|_| format!("--{name} must be a port number"))
    }
}

/// Splits a flag into its name and the value after `=`, if any. Go's flag package takes one dash or two.
fn split_flag(word: &str) -> Option<(&str, Option<&str>)> {
    let flag = word.strip_prefix("--").or_else(|| word.strip_prefix('-'))?;
    match flag.split_once('=') {
        Some((name, value)) => Some((name, Some(value))),
        None => Some((flag, None)),
    }
}

/// A flag of tumblr's injector that takes a value.
struct TumblrFlag {
    name: &'static str,
    /// The environment variable that sets it, if there is one.
    variable: Option<&'static str>,
    default: &'static str,
    /// Its default under `entrypoint.sh`, if that differs.
    entrypoint_default: Option<&'static str>,
}

impl TumblrFlag {
    const fn new(name: &'static str, variable: &'static str, default: &'static str) -> Self {
        Self { name, variable: Some(variable), default, entrypoint_default: None }
    }

    /// A flag that has no variable, and is empty by default.
    const fn plain(name: &'static str) -> Self {
        Self { name, variable: None, default: "", entrypoint_default: None }
    }

    const fn with_entrypoint_default(self, default: &'static str) -> Self {
        Self { entrypoint_default: Some(default), ..self }
    }
}

const FLAGS: [TumblrFlag; 15] = [
    TumblrFlag::new("tls-port", "TLS_PORT", "9443"),
    TumblrFlag::new("lifecycle-port", "LIFECYCLE_PORT", "9000"),
    TumblrFlag::new("tls-cert-file", "TLS_CERT_FILE", "/var/lib/secrets/cert.pem")
        .with_entrypoint_default("/var/lib/secrets/cert.crt"),
    TumblrFlag::new("tls-key-file", "TLS_KEY_FILE", "/var/lib/secrets/cert.key"),
    TumblrFlag::new("config-directory", "CONFIG_DIR", "conf/").with_entrypoint_default("/conf"),
    TumblrFlag::new("annotation-namespace", "ANNOTATION_NAMESPACE", ""),
    TumblrFlag::new("configmap-namespace", "CONFIGMAP_NAMESPACE", ""),
    TumblrFlag::new("configmap-labels", "CONFIGMAP_LABELS", "").with_entrypoint_default("app=k8s-sidecar-injector"),
    TumblrFlag::plain("master-url"),
    TumblrFlag::plain("kubeconfig"),
    // The rest are glog's. Only the verbosity has an effect.
    TumblrFlag::new("v", "LOG_LEVEL", "2"),
    TumblrFlag::plain("vmodule"),
    TumblrFlag::plain("stderrthreshold"),
    TumblrFlag::plain("log_dir"),
    TumblrFlag::plain("log_backtrace_at"),
];
/// The flags of glog that take no value.
const GLOG_SWITCHES: [&str; 2] = ["logtostderr", "alsologtostderr"];
/// Flags that tumblr's injector has and Hookway has not, and by which its command line is recognised.
const DISTINCTIVE_FLAGS: [&str; 3] = ["tls-port", "lifecycle-port", "config-directory"];

#[cfg(test)]
mod tests {
    use super::*;

    /// The translation of `line` with `TLS_PORT=8443`, without the four words with which every translation begins.
    fn translated(line: &str) -> Option<String> {
        let arguments: Vec<_> = line.split(' ').map(OsString::from).collect();
        let variable = |name: &str| if name == "TLS_PORT" { Some("8443".into()) } else { None };
        let translated = translate(&arguments, &variable).unwrap()?;
        let words: Vec<_> = translated[4..].iter().map(|word| word.to_string_lossy()).collect();
        Some(words.join(" "))
    }

    #[test]
    fn the_image_has_its_own_defaults() {
        assert_eq!(translated("hookway --role injector --tls-cert-file a"), None);
        let expected = "--injector-listen=:8443 --admin-listen=:9000 --configmap-labels=app=k8s-sidecar-injector \
                        --tls-cert-file=/var/lib/secrets/cert.crt --tls-key-file=/var/lib/secrets/cert.key";
        assert_eq!(translated("/bin/entrypoint.sh").unwrap(), expected);
        assert_eq!(translated("hookway-entrypoint").unwrap(), expected);
        assert_eq!(translate(&["hookway-entrypoint".into()], &|_| None), Ok(None));
    }

    #[test]
    fn flags_take_one_dash_or_two_and_beat_variables() {
        let line = "hookway -tls-port 1 --lifecycle-port=2 -tls-cert-file= -configmap-labels a=b \
                    --configmap-labels=c=d -logtostderr -v 5 -config-directory /x --log-format json";
        let expected = "--injector-listen=:1 --admin-listen=:2 --configmap-labels=a=b,c=d --sidecar-dir=/x \
                        --log-level=debug --log-format json";
        assert_eq!(translated(line).unwrap(), expected);
    }
}
