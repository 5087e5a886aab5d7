//! One result, and the table of them all.

use serde::{Deserialize, Serialize};

/// One measurement of Hookway, with the peer's figures from the same rounds if it has a peer.
#[derive(Deserialize, Serialize)]
pub(crate) struct Row {
    pub(crate) work: String,
    unit: String,
    /// One figure for each round.
    ours: Vec<f64>,
    pub(crate) peer: Option<(String, Vec<f64>)>,
    pub(crate) target: Target,
}

/// A bound on the ratio to the peer, or on the figure itself if there is no peer.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) enum Target {
    AtMost(f64),
    AtLeast(f64),
    None,
}

impl Row {
    pub(crate) fn new(work: impl Into<String>, unit: &str, ours: &[f64], target: Target) -> Self {
        Self { work: work.into(), unit: unit.into(), ours: ours.into(), peer: None, target }
    }

    pub(crate) fn beside(self, peer: &str, theirs: &[f64]) -> Self {
        Self { peer: Some((peer.into(), theirs.into())), ..self }
    }

    /// The lowest, the median and the highest of the rounds. A ratio is taken within each round.
    pub(crate) fn spread(&self) -> [f64; 3] {
        let judged = match &self.peer {
            Some((_, theirs)) => self.ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs).collect(),
            None => self.ours.clone(),
        };
        [0.0, 0.5, 1.0].map(|share| quantile(&judged, share))
    }

    pub(crate) fn is_met(&self) -> Option<bool> {
        match self.target {
            Target::AtMost(bound) => Some(self.spread()[1] <= bound),
            Target::AtLeast(bound) => Some(self.spread()[1] >= bound),
            Target::None => None,
        }
    }

    pub(crate) fn line(&self) -> String {
        let Self { work, unit, .. } = self;
        let [low, middle, high] = self.spread();
        let figure = |samples: &[f64]| format!("{} {unit}", rounded(median(samples)));
        let (peer, ratio, suffix) = match &self.peer {
            Some((name, theirs)) => (format!("{name}: {}", figure(theirs)), format!("{middle:.2}×"), "×".into()),
            None => (String::new(), String::new(), format!(" {unit}")),
        };
        let spread =
            if self.ours.len() > 1 { format!("{}–{}", rounded(low), rounded(high)) } else { "one run".into() };
        let target = match self.target {
            Target::AtMost(bound) => format!("≤ {bound}{suffix}"),
            Target::AtLeast(bound) => format!("≥ {bound}{suffix}"),
            Target::None => String::new(),
        };
        let verdict = self.is_met().map_or("", |is_met| if is_met { "met" } else { "**missed**" });
        format!("| {work} | {} | {peer} | {ratio} | {spread} | {target} | {verdict} |", figure(&self.ours))
    }
}

pub(crate) fn table(rows: &[Row]) -> String {
    let head = "| Work | Hookway | Peer | Ratio | Spread | Target | |\n|---|---|---|---|---|---|---|\n";
    rows.iter().fold(head.into(), |table, row| table + &row.line() + "\n")
}

pub(crate) fn median(samples: &[f64]) -> f64 {
    quantile(samples, 0.5)
}

pub(crate) fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|limit| value < **limit).count();
    format!("{value:.decimals$}")
}
