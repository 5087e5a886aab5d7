//! Choosing the webhooks to report on by the names that the operator gave.

use std::collections::BTreeSet;

use crate::finding::Code;
use crate::report::Report;
use crate::text::short_list;
use crate::webhook::Webhook;

/// Says for each of `webhooks` whether one of `names` selects it. With no names, all are selected.
///
/// A name selects the webhooks that are known by exactly that name or, if there are none, by a name that contains it.
/// One that selects nothing is an error, because a report on nothing would look like good news.
pub(crate) fn select(webhooks: &[Webhook], names: &[String]) -> Result<Vec<bool>, String> {
    let mut selected = vec![names.is_empty(); webhooks.len()];
    for given in names {
        let name = given.to_lowercase();
        let matching = |is_match: fn(&Webhook, &str) -> bool| -> Vec<usize> {
            (0..webhooks.len()).filter(|&index| !name.is_empty() && is_match(&webhooks[index], &name)).collect()
        };
        let exact = matching(has_name);
        let found = if exact.is_empty() { matching(has_name_containing) } else { exact };
        if found.is_empty() {
            let known: BTreeSet<_> = webhooks.iter().map(|webhook| &webhook.object_name).collect();
            let known = if known.is_empty() { "none".into() } else { short_list(known, ", ") };
            return Err(format!("no webhook or aggregated API matches {given:?}; the cluster has {known}"));
        }
        for index in found {
            selected[index] = true;
        }
    }
    Ok(selected)
}

/// Keeps only the `selected` webhooks in `report`, and those findings about the cluster that can affect a webhook.
pub(crate) fn narrow(report: &mut Report, selected: &[bool]) {
    let mut selected = selected.iter();
    report.diagnoses.retain(|_| selected.next() == Some(&true));
    report.cluster_findings.retain(|finding| finding.code != Code::InjectionMissed);
}

fn has_name(webhook: &Webhook, name: &str) -> bool {
    let subject = webhook.subject();
    let full_name = webhook.admission().map(|admission| format!("{subject}/{}", admission.name));
    short_names(webhook).chain([subject]).chain(full_name).any(|known| known.to_lowercase() == name)
}

fn has_name_containing(webhook: &Webhook, part: &str) -> bool {
    short_names(webhook).any(|known| known.to_lowercase().contains(part))
}

/// The names of the webhook's object, of the webhook itself, of its Service and of its server.
fn short_names(webhook: &Webhook) -> impl Iterator<Item = String> {
    let own_name = webhook.admission().map(|admission| admission.name.clone());
    let service = webhook.service().map(ToString::to_string);
    [webhook.object_name.clone(), webhook.server_name()].into_iter().chain(own_name).chain(service)
}

#[cfg(test)]
mod tests {
    use hookway_cluster::Kind;
    use serde_json::json;

    use super::*;

    fn select_by(names: &[&str]) -> Result<Vec<bool>, String> {
        let webhooks = [("policy", "a.test", "one"), ("policy", "b.test", "one"), ("policy-2", "c.test", "two")];
        let webhooks = webhooks.iter().flat_map(|(object, name, service)| {
            let webhook = json!({"name": name, "clientConfig": {"service": {"namespace": "demo", "name": service}}});
            let object = json!({"metadata": {"name": object}, "webhooks": [webhook]});
            Webhook::all_in(Kind::ValidatingWebhookConfiguration, serde_json::from_value(object).unwrap())
        });
        select(&webhooks.collect::<Vec<_>>(), &names.iter().map(|name| name.to_string()).collect::<Vec<_>>())
    }

    #[test]
    fn a_webhook_is_selected_by_any_name_that_an_error_or_the_report_gives_it() {
        for (names, expected) in [
            (&[][..], [true, true, true]),
            (&["policy"], [true, true, false]),
            (&["pol"], [true, true, true]),
            (&["b.test", "demo/two"], [false, true, true]),
            (&["two.demo.svc"], [false, false, true]),
            (&["validatingwebhookconfiguration/policy-2"], [false, false, true]),
            (&["ValidatingWebhookConfiguration/policy/a.test"], [true, false, false]),
        ] {
            assert_eq!(select_by(names).unwrap(), expected, "{names:?}");
        }
    }

    #[test]
    fn a_name_that_selects_nothing_is_an_error_even_beside_one_that_does() {
        for name in ["typo", "", "configuration"] {
            let error = select_by(&["policy", name]).unwrap_err();
            assert!(error.ends_with(&format!("matches {name:?}; the cluster has policy, policy-2")), "{error}");
        }
    }
}
