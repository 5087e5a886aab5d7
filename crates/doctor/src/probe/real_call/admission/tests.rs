use serde_json::{Value, json};

use super::*;
use crate::inventory::read_inventory;
use crate::source::ObjectSource;

const SECOND: Duration = Duration::from_secs(1);

/// What became of one dry run that passes the mutating webhooks `a` and `b`, and then the validating one `c`.
struct Scene {
    /// The fields of `c` that are not the defaults.
    fields: Value,
    reply: WriteReply,
    /// The change in the metrics, if they could be read.
    change: Option<String>,
}

impl Scene {
    fn of(reply: WriteReply) -> Self {
        Self { fields: json!({}), reply, change: None }
    }

    /// Names the outcome for each of the three webhooks.
    async fn outcomes(self) -> [String; 3] {
        let webhook = |name: &str, mut fields: Value| {
            fields["name"] = name.into();
            fields["clientConfig"] = json!({"url": format!("https://{name}.test/")});
            fields
        };
        let configuration = |kind: &str, webhooks: Value| {
            let kind = format!("{kind}WebhookConfiguration");
            let version = "admissionregistration.k8s.io/v1";
            json!({"apiVersion": version, "kind": kind, "metadata": {"name": "all"}, "webhooks": webhooks})
        };
        let mutating = configuration("Mutating", json!([webhook("a", json!({})), webhook("b", json!({}))]));
        let validating = configuration("Validating", json!([webhook("c", self.fields)]));
        let source = ObjectSource::Files(hookway_base::yaml::parse(&format!("{mutating}\n---\n{validating}")).unwrap());

        let request = ApiRequest::get(String::new());
        let dry_run = DryRun { request: request.clone(), description: "the write".into(), matched: vec![0, 1, 2] };
        let change = self.change.as_deref().map(Metrics::parse);
        let evidence = AdmissionEvidence {
            inventory: &read_inventory(&source, "hookway-system").await.unwrap(),
            dry_runs: &vec![Ok(dry_run); 3],
            replies: &[(request, vec![self.reply])].into(),
            change: change.as_ref(),
            is_one_process: true,
        };
        [0, 1, 2].map(|index| match evidence.outcome(index) {
            CallOutcome::Worked { .. } => "worked".into(),
            CallOutcome::Failed(problem) | CallOutcome::FailedUnclearly(problem) => problem.code.name(),
            CallOutcome::Unanswered { .. } => "unanswered".into(),
            CallOutcome::Untested(_) => "untested".into(),
        })
    }
}

/// The metrics of one call that ended at once with `status`, and that did not refuse the write.
fn call(name: &str, status: u16) -> String {
    let labels = format!(r#"name="{name}",type="{}""#, if name == "c" { "validating" } else { "admit" });
    format!(
        r#"apiserver_admission_webhook_admission_duration_seconds_count{{{labels}}} 1
apiserver_admission_webhook_request_total{{code="{status}",rejected="false",{labels}}} 1
apiserver_admission_webhook_fail_open_count{{{labels}}} {}
"#,
        u8::from(status != 200)
    )
}

#[tokio::test]
async fn a_mutating_webhook_that_fails_leaves_the_later_ones_untested() {
    let message = r#"failed calling webhook "b": dial tcp 10.0.0.1:443: connect: connection refused"#.into();
    let scene = Scene { change: Some(call("a", 200)), ..Scene::of(WriteReply::Refused { status: 500, message }) };
    assert_eq!(scene.outcomes().await, ["worked", "connect-refused", "untested"]);
}

#[tokio::test]
async fn a_write_that_hangs_is_laid_to_the_first_webhook_that_has_not_answered() {
    let scene = || Scene::of(WriteReply::Pending(SECOND * 7));
    assert_eq!(scene().outcomes().await, ["untested"; 3]);
    assert_eq!(
        Scene { change: Some(call("a", 200)), ..scene() }.outcomes().await,
        ["worked", "unanswered", "untested"]
    );
}

#[tokio::test]
async fn a_write_that_passes_says_nothing_of_a_webhook_that_fails_open() {
    let scene = |status: Option<u16>| Scene {
        fields: json!({"failurePolicy": "Ignore"}),
        reply: WriteReply::Admitted(SECOND),
        change: status.map(|status| call("a", 200) + &call("b", 200) + &call("c", status)),
    };
    assert_eq!(scene(None).outcomes().await, ["worked", "worked", "untested"]);
    assert_eq!(scene(Some(200)).outcomes().await[2], "worked");
    assert_eq!(scene(Some(404)).outcomes().await[2], "bad-reply");
    assert_eq!(scene(Some(503)).outcomes().await[2], "call-failed");
}

#[tokio::test]
async fn a_write_that_passes_says_nothing_of_a_webhook_with_conditions() {
    let fields = json!({"matchConditions": [{"name": "never", "expression": "false"}]});
    assert_eq!(Scene { fields, ..Scene::of(WriteReply::Admitted(SECOND)) }.outcomes().await[2], "untested");
}

#[tokio::test]
async fn a_denial_is_an_answer_whatever_it_says() {
    let message = r#"admission webhook "c" denied the request: connection refused"#.into();
    assert_eq!(Scene::of(WriteReply::Refused { status: 500, message }).outcomes().await[2], "worked");
}
