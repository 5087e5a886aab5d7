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

    /// The row as a line of a Markdown table.
    pub(crate) fn line(&self) -> String {
        let [low, middle, high] = self.spread();
        let figure = |samples: &[f64]| format!("{} {}", rounded(median(samples)), self.unit);
        let peer_and_ratio = match &self.peer {
            Some((name, theirs)) => format!("{name}: {} | {middle:.2}×", figure(theirs)),
            None => " | ".into(),
        };
        let spread =
            if self.ours.len() > 1 { format!("{}–{}", rounded(low), rounded(high)) } else { "one run".into() };
        format!("| {} | {} | {peer_and_ratio} | {spread} |", self.work, figure(&self.ours))
    }

    /// Says how the median misses the row's target, if it does.
    pub(crate) fn missed_target(&self) -> Option<String> {
        let [_, middle, _] = self.spread();
        let wanted = match self.target {
            Target::AtMost(bound) if middle > bound => format!("at most {bound}"),
            Target::AtLeast(bound) if middle < bound => format!("at least {bound}"),
            _ => return None,
        };
        let unit = if self.peer.is_some() { "×".into() } else { format!(" {}", self.unit) };
        Some(format!("{}: {}{unit}, where the target is {wanted}{unit}", self.work, rounded(middle)))
    }
}

/// The Markdown table of docs/reference/performance.md.
pub(crate) fn table(rows: &[Row]) -> String {
    let head = "| Work | Hookway | Peer | Ratio | Spread |\n|---|---|---|---|---|\n";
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
