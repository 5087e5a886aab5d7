//! The bodies of the fuzz targets.
//!
//! The test here runs them on their seeds, which include every failing input that fuzzing has found.

use std::borrow::Cow;
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::admission::AdmissionReview;
use crate::catalog::CatalogEntry;
use crate::decision::{DecisionNeeds, NamespaceDetails, decide_for_reply, needs};
use crate::definition::{Definition, with_deep_stack};
use crate::patch::PatchText;
use crate::{Catalog, Decision, Outcome, PodNamespace, Policy};

/// Checks that any definition which parses can be applied to a pod, or rejected with a reason, without a panic.
pub fn definitions(bytes: &[u8]) {
    let Ok(definitions) = Definition::parse_all(&String::from_utf8_lossy(bytes)) else { return };
    let names: Vec<_> = definitions.iter().map(|definition| definition.name.to_string()).collect();
    let catalog = catalog_of(definitions);
    let pod = json!({
        "metadata": {"annotations": {"hookway.dev/inject": names.join(",")}},
        "spec": {"containers": [{"name": "app"}]},
    });
    with_deep_stack(move || drop(inject(&pod, &catalog))).expect("nothing panics");
}

/// Checks that any review gets the same reply from its partial pod as from its whole pod, if the server would use the
/// partial one, and that a pod which has been injected is not injected again.
pub fn review(bytes: &[u8]) {
    static CATALOG: LazyLock<Catalog> = LazyLock::new(|| {
        let definition = "{name: side, containers: [{name: side, image: a}], env: [{name: A, value: b}], \
                          volumes: [{name: v, emptyDir: {}}]}";
        catalog_of(Definition::parse_all(definition).expect("it is valid"))
    });
    let answer = |parsed: Result<AdmissionReview, String>| {
        let review = parsed.ok()?;
        let (pod, _namespace) = review.new_pod()?;
        let decision = inject(pod, &CATALOG);
        let is_enough = matches!(needs(pod, namespace(), &CATALOG, &policy()), DecisionNeeds::PartialPod);
        Some((review.reply(&decision), decision, is_enough))
    };
    let whole = answer(AdmissionReview::parse(bytes));
    let partial = answer(AdmissionReview::parse_partial(bytes));
    if partial.as_ref().is_none_or(|(_, _, is_enough)| *is_enough) {
        assert_eq!(whole.as_ref().map(|(reply, ..)| reply), partial.as_ref().map(|(reply, ..)| reply));
    }
    if let Some((_, Decision { outcome: Outcome::Injected { pod, .. }, .. }, _)) = whole {
        assert!(matches!(inject(&pod, &CATALOG).outcome, Outcome::Skipped(_)), "{pod}");
    }
}

fn catalog_of(definitions: Vec<Definition>) -> Catalog {
    Catalog::new(&[CatalogEntry::default().updated(Ok(definitions))], &[], minijinja::Value::UNDEFINED)
}

fn inject(pod: &Value, catalog: &Catalog) -> Decision<PatchText> {
    decide_for_reply(Cow::Borrowed(pod), namespace(), catalog, &policy())
}

fn namespace() -> NamespaceDetails<'static> {
    PodNamespace { namespace: "demo", default: None }.into()
}

fn policy() -> Policy {
    Policy::new(None, "injector.tumblr.com")
}

#[test]
fn the_seeds_pass() {
    for seed in hookway_base::fuzz_seeds("definitions") {
        definitions(&seed);
    }
    for seed in hookway_base::fuzz_seeds("review") {
        review(&seed);
    }
}
