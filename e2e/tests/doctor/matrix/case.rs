//! What a row of the table in `cases.rs` can say.

use super::setup::Setup;

/// One webhook, aggregated API or kubelet, and what the doctor owes its user about it.
pub(super) struct Case {
    /// The name of its Service, its Deployment and its webhook configuration.
    pub(super) name: &'static str,
    /// Changes a healthy webhook into this case.
    pub(super) change: fn(&mut Setup),
    pub(super) health: Health,
    /// The vantages that must report an error whenever the call fails, whether by this fault or by an outage.
    pub(super) seen_from: &'static [Vantage],
    /// The code that an administrator must get for this fault.
    pub(super) code: Option<&'static str>,
    /// Whether a gateway's own check of the webhook can see this fault.
    pub(super) is_seen_by_status: bool,
    /// The words by which an error must name the cause.
    pub(super) cause: &'static str,
    /// Whether the vantages in `seen_from` must call it `ok` while it works. Otherwise `untested` will do.
    pub(super) is_confirmed: bool,
    /// What the first fix must achieve when it is pasted. It is `None` if no commands could do the job alone.
    pub(super) fix: Option<Fix>,
}

/// Whether calls work when the cluster is otherwise in order.
///
/// This only tells the test when its set-up has taken effect. The doctor is judged by what the API server then does.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Health {
    Broken,
    Working,
    /// It depends on how the API server's connections are routed.
    Varies,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fix {
    /// The API server calls the webhook successfully afterwards.
    Repairs,
    /// The write passes afterwards, if need be without the webhook.
    Unblocks,
}

/// Where the doctor runs, and with which rights.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Vantage {
    /// As root on a control-plane host, with an administrator's kubeconfig.
    Host,
    /// On a laptop, with an administrator's kubeconfig.
    Elsewhere,
    /// On a laptop, as a user who may get, list and watch every resource.
    ReadOnly,
}

/// A case whose calls fail.
pub(super) fn fault(name: &'static str, change: fn(&mut Setup)) -> Case {
    Case {
        name,
        change,
        health: Health::Broken,
        seen_from: ADMINS,
        code: None,
        cause: "",
        is_confirmed: false,
        is_seen_by_status: false,
        fix: None,
    }
}

/// A case whose calls work, although something about it could mislead the doctor.
pub(super) fn oddity(name: &'static str, change: fn(&mut Setup)) -> Case {
    Case { health: Health::Working, is_confirmed: true, ..fault(name, change) }
}

impl Case {
    pub(super) fn seen_from(self, seen_from: &'static [Vantage]) -> Self {
        Self { seen_from, ..self }
    }

    pub(super) fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub(super) fn cause(self, cause: &'static str) -> Self {
        Self { cause, ..self }
    }

    pub(super) fn may_stay_untested(self) -> Self {
        Self { is_confirmed: false, ..self }
    }

    pub(super) fn seen_by_status(self) -> Self {
        Self { is_seen_by_status: true, ..self }
    }

    pub(super) fn fix(self, fix: Fix) -> Self {
        Self { fix: Some(fix), ..self }
    }

    pub(super) fn in_some_clusters(self) -> Self {
        Self { health: Health::Varies, ..self }
    }
}

/// For what the cluster's objects show, or a read.
pub(super) const EVERYWHERE: &[Vantage] = &[Vantage::Host, Vantage::Elsewhere, Vantage::ReadOnly];
/// For what a dry run shows. This is the default.
pub(super) const ADMINS: &[Vantage] = &[Vantage::Host, Vantage::Elsewhere];
/// For a webhook that no made-up request is sure to reach, so that only a dial shows its state.
pub(super) const HOST: &[Vantage] = &[Vantage::Host];
/// For what cannot be told from a healthy oddity in ten seconds. It must still never be called `ok`.
pub(super) const NOWHERE: &[Vantage] = &[];
