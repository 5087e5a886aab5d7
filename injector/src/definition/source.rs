//! Looking up how a parsed document was written.

use hookway_base::yaml::{PathSegment, SourceMap};

/// The text of one YAML document. A parsed value has lost its line numbers and the spelling of its scalars.
#[derive(Clone, Copy)]
pub(crate) struct DocumentSource<'a> {
    pub(super) map: &'a SourceMap,
    /// The position of the document among those of its file.
    pub(super) index: usize,
}

/// Appends to `message` the line of the value at `path`, if there is a source to find it in.
pub(super) fn with_line(message: String, source: Option<DocumentSource<'_>>, path: &[PathSegment<'_>]) -> String {
    match source.and_then(|source| source.map.line(source.index, path)) {
        Some(line) => format!("{message} at line {line}"),
        None => message,
    }
}
