//! Looking up how a parsed document was written.

use hookway_base::yaml::{PathSegment, SourceMap};

/// The text of one YAML document. A parsed value has lost its line numbers and the spelling of its scalars.
#[derive(Clone, Copy)]
pub(crate) struct DocumentSource<'a> {
    pub(super) map: &'a SourceMap,
    /// The position of the document among those of its file.
    pub(super) index: usize,
}

impl<'a> DocumentSource<'a> {
    /// The scalar at `path` as it was spelled, such as `1.10` for the number 1.1.
    pub(super) fn scalar(self, path: &[PathSegment<'_>]) -> Option<&'a str> {
        self.map.scalar(self.index, path)
    }
}

/// Appends to `message` the line of the value at `path`, if there is a source to find it in.
pub(super) fn with_line(message: String, source: Option<DocumentSource<'_>>, path: &[PathSegment<'_>]) -> String {
    match source.and_then(|source| source.map.line(source.index, path)) {
        Some(line) => format!("{message} at line {line}"),
        None => message,
    }
}
