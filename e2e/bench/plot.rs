//! The ratios as a picture: a dot for each median, a line for its spread, and a tick for its target.

use crate::row::{Row, Target};

pub(crate) fn svg(rows: &[Row]) -> String {
    let drawn: Vec<_> = rows
        .iter()
        .filter_map(|row| match (row.target, &row.peer) {
            (Target::AtMost(bound), Some((peer, _))) => Some((row, peer, bound, false)),
            (Target::AtLeast(bound), Some((peer, _))) => Some((row, peer, bound, true)),
            _ => None,
        })
        .collect();
    let height = TOP + STEP * drawn.len();
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 960 {height}" font-family="sans-serif" font-size="12">"#
        ),
        format!(r#"<rect width="960" height="{height}" fill="white"/>"#),
        r#"<text x="950" y="16" text-anchor="end">Cost beside the peer's, so left is better. The tick is the target.</text>"#
            .into(),
    ];
    for cost in [0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 10.0] {
        let x = place(cost);
        let colour = if cost == 1.0 { "#888" } else { "#e4e4e4" };
        parts.push(format!(r#"<path d="M{x} 42V{height}" stroke="{colour}"/>"#));
        parts.push(format!(r#"<text x="{x}" y="37" text-anchor="middle">{cost}×</text>"#));
    }
    for (index, (row, peer, bound, is_rate)) in drawn.into_iter().enumerate() {
        let at = |ratio: f64| place(if is_rate { ratio.recip() } else { ratio });
        let y = TOP + STEP * index;
        let [low, middle, high] = row.spread().map(at);
        let target = at(bound);
        let colour = if row.is_met() == Some(true) { "#0072b2" } else { "#d55e00" };
        let peer = peer.split(" (").next().unwrap_or_default();
        parts.push(format!(r#"<text x="510" y="{}" text-anchor="end">{} / {peer}</text>"#, y + 4, row.work));
        parts.push(format!(r#"<path d="M{low} {y}H{high}" stroke="{colour}" stroke-width="2"/>"#));
        parts.push(format!(r#"<circle cx="{middle}" cy="{y}" r="4" fill="{colour}"/>"#));
        parts.push(format!(r#"<path d="M{target} {}v14" stroke="black" stroke-width="2"/>"#, y - 7));
    }
    parts.join("\n") + "\n</svg>\n"
}

fn place(cost: f64) -> f64 {
    (735.0 + 170.0 * cost.clamp(0.06, 18.0).log10()).round()
}

const TOP: usize = 56;
const STEP: usize = 20;
