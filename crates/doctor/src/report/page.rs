//! Writing indented, wrapped and coloured lines.

use super::{TextStyle, wrap};
use crate::finding::Severity;
use crate::text::sanitize;

/// The text of a report, as far as it has been written. Everything that is added is sanitised.
pub(super) struct Page {
    text: String,
    use_colour: bool,
    width: usize,
}

/// The text at the start of a line. If the line is wrapped, the rest of it is indented to after the marker.
#[derive(Clone, Copy)]
pub(super) struct Marker {
    text: &'static str,
    /// An ANSI colour code.
    colour: Option<u8>,
}

impl Page {
    pub(super) fn new(style: &TextStyle) -> Self {
        Self { text: String::new(), use_colour: style.use_colour, width: style.columns.max(MIN_WIDTH) }
    }

    pub(super) fn write(&mut self, indent: usize, marker: Marker, text: &str) {
        let margin = indent + marker.text.chars().count();
        for (index, line) in wrap::sentence(&sanitize(text), self.width - margin).iter().enumerate() {
            self.text += &match marker.colour {
                _ if index > 0 => format!("{:margin$}{line}\n", ""),
                Some(colour) if self.use_colour => {
                    let (word, padding) = marker.text.split_at(marker.text.trim_end().len());
                    format!("{:indent$}\x1b[{colour}m{word}\x1b[0m{padding}{line}\n", "")
                }
                _ => format!("{:indent$}{}{line}\n", "", marker.text),
            };
        }
    }

    /// Writes a command or a comment of a fix, so that it can still be pasted into a shell.
    pub(super) fn write_fix_line(&mut self, indent: usize, line: &str) {
        for piece in wrap::fix_line(&sanitize(line), self.width - indent) {
            self.text += &format!("{:indent$}{piece}\n", "");
        }
    }

    pub(super) fn start_paragraph(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    pub(super) fn into_text(self) -> String {
        self.text
    }
}

impl Marker {
    pub(super) const NONE: Self = Self { text: "", colour: None };
    pub(super) const ITEM: Self = Self { text: "- ", colour: None };
    pub(super) const OK: Self = Self { text: "ok   ", colour: Some(GREEN) };
    pub(super) const UNTESTED: Self = Self { text: "?    ", colour: Some(YELLOW) };
    pub(super) const PASSED: Self = Self { text: "✓ ", colour: Some(GREEN) };
    pub(super) const FAILED: Self = Self { text: "✗ ", colour: Some(RED) };

    pub(super) fn for_severity(severity: Severity) -> Self {
        match severity {
            Severity::Error => Self { text: "FAIL ", colour: Some(RED) },
            Severity::Warning => Self { text: "warn ", colour: Some(YELLOW) },
            Severity::Info => Self { text: "info ", colour: Some(YELLOW) },
        }
    }
}

const MIN_WIDTH: usize = 40;
const RED: u8 = 31;
const GREEN: u8 = 32;
const YELLOW: u8 = 33;
