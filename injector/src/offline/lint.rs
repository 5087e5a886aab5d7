//! Checking definitions for mistakes.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::pod_security::{PodSecurityLevel, violations};
use crate::PodNamespace;
use crate::catalog::Catalog;
use crate::definition::{Sidecar, TemplateContext};
use crate::pod::items;

/// Like [`lint_for_level`], for the restricted level.
pub fn lint(catalog: &Catalog) -> Vec<String> {
    lint_for_level(catalog, PodSecurityLevel::Restricted)
}

/// Returns one line for each problem in the definitions, including what the Pod Security `level` would reject.
///
/// A template is checked as it renders for a minimal pod, which has no labels, annotations or ports.
pub fn lint_for_level(catalog: &Catalog, level: PodSecurityLevel) -> Vec<String> {
    let pod = json!({"metadata": {"name": "app"}, "spec": {"containers": [{"name": "app", "image": "app"}]}});
    let namespace = PodNamespace { namespace: "default", default: None }.into();
    let mut findings = catalog.problems().to_vec();
    for definition in catalog.all() {
        let ignored = |key| format!("the key {key:?} means nothing, and is ignored");
        let mut problems: Vec<_> = definition.unknown_keys.iter().map(ignored).collect();
        if let Some(text) = definition.plain_layers().find_map(unevaluated_expression) {
            problems.push(format!("{text:?} is taken literally; add `template: true`"));
        }
        match definition.render(&TemplateContext::new(&pod, namespace, &catalog.values)) {
            Ok(sidecar) => problems.extend(mistakes(&sidecar).into_iter().chain(violations(&sidecar, level))),
            Err(problem) => problems.push(problem),
        }
        findings.extend(problems.iter().map(|problem| format!("{}: {problem}", definition.name)));
    }
    findings
}

fn mistakes(sidecar: &Sidecar) -> Vec<String> {
    let unknown = |path| format!("{path} is not a field that Hookway knows; check its spelling");
    let mut problems: Vec<_> = sidecar.unknown_fields.iter().map(unknown).collect();

    let mut containers = BTreeSet::new();
    for container in sidecar.all_containers() {
        let name = &container["name"];
        if container["image"].is_null() {
            problems.push(format!("the container {name} has no image"));
        }
        if !containers.insert(name.as_str()) {
            problems.push(format!("two containers are named {name}; rename one"));
        }
    }

    let mut volumes = BTreeSet::new();
    let names = sidecar.volumes.iter().filter_map(|volume| volume["name"].as_str());
    for name in names.chain(sidecar.files.iter().map(|files| files.name.as_str())) {
        if !volumes.insert(name) {
            problems.push(format!("two volumes are named {name:?}; rename one"));
        }
    }
    let mounts = sidecar.all_containers().flat_map(|container| items(&container["volumeMounts"]));
    let mounts =
        mounts.chain(&sidecar.volume_mounts).chain(sidecar.app_containers.iter().flat_map(|edit| &edit.volume_mounts));
    let mounted: BTreeSet<_> = mounts.filter_map(|mount| mount["name"].as_str()).collect();
    for name in mounted.difference(&volumes) {
        problems.push(format!("it mounts {name:?} and adds no such volume, so a pod that lacks one is rejected"));
    }
    problems
}

/// Finds text that looks like one of Hookway's expressions. Other programs' templates, such as Vault's, do not count.
fn unevaluated_expression(sidecar: &Sidecar) -> Option<String> {
    let lists = [&sidecar.init_containers, &sidecar.containers, &sidecar.volumes, &sidecar.env, &sidecar.volume_mounts];
    let maps = [&sidecar.labels, &sidecar.annotations, &sidecar.pod];
    let values = lists.into_iter().flatten().chain(maps.into_iter().flat_map(|map| map.values()));
    let mut texts: Vec<_> = values.map(Value::to_string).collect();
    texts
        .extend(sidecar.app_containers.iter().flat_map(|edit| &edit.env).filter_map(|variable| variable.value.clone()));
    texts.extend(sidecar.files.iter().flat_map(|files| files.annotations()).map(|(_, content)| content.into()));
    texts.extend(sidecar.service_account_name.clone());

    let mut expressions =
        texts.iter().flat_map(|text| text.split("{{").skip(1)).filter_map(|rest| rest.split_once("}}"));
    let uses_variable = |source: &str| VARIABLES.iter().any(|name| source.trim_start().starts_with(name));
    expressions.find(|(source, _)| uses_variable(source)).map(|(source, _)| ["{{", source, "}}"].concat())
}

/// How the names of a template's variables begin.
const VARIABLES: [&str; 7] = ["annotations", "labels", "namespace", "pod", "ports", "serviceAccountName", "values"];

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_findings(definition: &str, level: PodSecurityLevel, expected: &[&str]) {
        let findings = lint_for_level(&Catalog::from_text(definition), level);
        assert_eq!(findings.len(), expected.len(), "{findings:#?}");
        for (finding, word) in findings.iter().zip(expected) {
            assert!(finding.starts_with("a: ") && finding.contains(word), "{finding}");
        }
    }

    #[test]
    fn each_level_names_what_it_forbids() {
        let definition = "{name: a, containers: [{name: c, image: c}], volumes: [{name: v, hostPath: {}}],
                           pod: {securityContext: {runAsUser: 0}}}";
        let restricted =
            ["allowPrivilegeEscalation", "runAsNonRoot", "drop: [ALL]", "seccompProfile", "runAsUser", "hostPath"];
        assert_findings(definition, PodSecurityLevel::Restricted, &restricted);
        assert_findings(definition, PodSecurityLevel::Baseline, &["hostPath"]);
        assert_findings(definition, PodSecurityLevel::Privileged, &[]);
    }

    #[test]
    fn every_mistake_is_named() {
        let definition = "
            name: a
            contianers: []
            initContainers: [{name: c}]
            containers:
              - name: c
                image: '{{ values.image }}'
                arg: [x]
                resources: {limit: {cpu: 1}}
                volumeMounts: [{name: none, mountPath: /x}]";
        let expected = [
            "contianers",
            "template: true",
            "containers[0].arg ",
            "containers[0].resources.limit ",
            "no image",
            "two containers",
            "mounts \"none\"",
        ];
        assert_findings(definition, PodSecurityLevel::Privileged, &expected);
    }

    #[test]
    fn another_programs_template_in_a_file_is_no_mistake() {
        let definition = "{name: a, files: [{name: f, data: {t: '{{ with secret \"db\" }}{{ .Data }}{{ end }}'}}]}";
        assert_findings(definition, PodSecurityLevel::Restricted, &[]);
    }
}
