//! Draws the ratios to the peers as an SVG picture, with a dot for each median and a line for its spread.

use crate::row::{Row, Target};

/// Draws each row that has a peer and a target. The target says whether a larger figure is better.
pub(crate) fn svg(rows: &[Row]) -> String {
    let drawn: Vec<_> = rows
        .iter()
        .filter(|row| !matches!(row.target, Target::None))
        .filter_map(|row| Some((row, &row.peer.as_ref()?.0)))
        .collect();
    let height = TOP + STEP * drawn.len();
    let font = r#"font-family="sans-serif" font-size="12""#;
    let caption = "Hookway's cost divided by the peer's, so left is better.";
    let mut parts = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 960 {height}" {font}>"#),
        format!(r#"<rect width="960" height="{height}" fill="white"/>"#),
        format!(r#"<text x="950" y="16" text-anchor="end">{caption}</text>"#),
    ];
    for cost in [0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 10.0] {
        let x = x_of(cost);
        let colour = if cost == 1.0 { "#888" } else { "#e4e4e4" };
        parts.push(format!(r#"<path d="M{x} 42V{height}" stroke="{colour}"/>"#));
        parts.push(format!(r#"<text x="{x}" y="37" text-anchor="middle">{cost}×</text>"#));
    }
    for (index, (row, peer)) in drawn.into_iter().enumerate() {
        let is_rate = matches!(row.target, Target::AtLeast(_));
        let [low, middle, high] = row.spread().map(|ratio| x_of(if is_rate { ratio.recip() } else { ratio }));
        let y = TOP + STEP * index;
        let peer = peer.split(" (").next().unwrap_or_default();
        parts.push(format!(r#"<text x="510" y="{}" text-anchor="end">{} / {peer}</text>"#, y + 4, row.work));
        parts.push(format!(r#"<path d="M{low} {y}H{high}" stroke="{COLOUR}" stroke-width="2"/>"#));
        parts.push(format!(r#"<circle cx="{middle}" cy="{y}" r="4" fill="{COLOUR}"/>"#));
    }
    parts.join("\n") + "\n</svg>\n"
}

/// The position of a cost ratio on the logarithmic axis.
fn x_of(cost: f64) -> f64 {
    (735.0 + 170.0 * cost.clamp(0.06, 18.0).log10()).round()
}

const COLOUR: &str = "#0072b2";
const TOP: usize = 56;
const STEP: usize = 20;
