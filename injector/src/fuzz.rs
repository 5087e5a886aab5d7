//! What the fuzz targets run. The test runs their seeds, among which is everything that fuzzing has found.

use std::borrow::Cow;
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::admission::review::AdmissionReview;
use crate::catalog::CatalogEntry;
use crate::decision::decide_for_reply;
use crate::definition::{Definition, with_deep_stack};
use crate::patch::editor::PatchText;
use crate::{Catalog, Decision, Outcome, PodNamespace, Policy};

/// A definition that is taken can be applied, or says why not.
pub fn definitions(bytes: &[u8]) {
    let Ok(definitions) = Definition::parse_all(&String::from_utf8_lossy(bytes)) else { return };
    let names = Vec::from_iter(definitions.iter().map(|definition| definition.name.to_string())).join(",");
    let catalog = catalog_of(definitions);
    let pod =
        json!({"metadata": {"annotations": {"hookway.dev/inject": names}}, "spec": {"containers": [{"name": "app"}]}});
    with_deep_stack(move || drop(inject(&pod, &catalog))).expect("nothing panics");
}

/// Any review gets the same reply from its outline, and a pod that has been injected needs nothing more.
pub fn review(bytes: &[u8]) {
    static CATALOG: LazyLock<Catalog> = LazyLock::new(|| {
        let side = "{name: side, containers: [{name: side, image: a}], env: [{name: A, value: b}], volumes: [{name: v, emptyDir: {}}]}";
        catalog_of(Definition::parse_all(side).expect("it is valid"))
    });
    let decided = |parse: fn(&[u8]) -> Result<AdmissionReview, String>| {
        let review = parse(bytes).ok()?;
        let decision = inject(review.new_pod()?.0, &CATALOG);
        Some((review.reply(&decision), decision))
    };
    let (whole, outline) = (decided(AdmissionReview::parse), decided(AdmissionReview::parse_partial));
    assert_eq!(whole.as_ref().map(|(reply, _)| reply), outline.as_ref().map(|(reply, _)| reply));
    let Some((_, decision)) = whole else { return };
    if let Outcome::Injected { pod, .. } = decision.outcome {
        assert!(matches!(inject(&pod, &CATALOG).outcome, Outcome::Skipped(_)), "{pod}");
    }
}

fn catalog_of(definitions: Vec<Definition>) -> Catalog {
    Catalog::new(&[CatalogEntry::default().updated(Ok(definitions))], &[], minijinja::Value::UNDEFINED)
}

fn inject(pod: &Value, catalog: &Catalog) -> Decision<PatchText> {
    decide_for_reply(
        Cow::Borrowed(pod),
        PodNamespace { namespace: "demo", default: None },
        catalog,
        &Policy::new(None, "injector.tumblr.com"),
    )
}

#[test]
fn the_seeds_pass() {
    hookway_base::fuzz_seeds("definitions").for_each(|seed| definitions(&seed));
    hookway_base::fuzz_seeds("review").for_each(|seed| review(&seed));
}
