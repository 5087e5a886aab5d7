//! Finding where a field of a parsed document was written, and how it was spelled.

use std::collections::{HashMap, HashSet};

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

/// The line and the original spelling of every value in a YAML or JSON text. A parsed value has lost both.
///
/// Documents are numbered as in the result of [`parse`](super::parse), so empty ones do not count. Lookups follow
/// aliases and merge keys (`<<`) to the place where the value was written.
pub struct SourceMap {
    /// Nodes refer to each other by index, so an alias costs no copy and deep nesting needs no recursion.
    nodes: Vec<Node>,
    /// The root node of each document.
    documents: Vec<NodeId>,
}

/// One step of the path from a document's root to a value. `containers[0].args` has three.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PathSegment<'a> {
    Key(&'a str),
    Index(usize),
}

impl SourceMap {
    /// Indexes `text`. A document with a YAML syntax error is left out, and so are the documents after it.
    ///
    /// Of several JSON objects with no `---` between them, only the first is indexed.
    pub fn new(text: &str) -> Self {
        let mut map = Self { nodes: Vec::new(), documents: Vec::new() };
        let mut anchors = HashMap::new();
        let mut open: Vec<OpenCollection> = Vec::new();
        for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
            let line = span.start.line();
            let finished = match event {
                Event::Scalar(text, style, anchor, tag) => {
                    let is_untagged_plain = style == ScalarStyle::Plain && tag.is_none();
                    let is_null = tag.is_some_and(|tag| tag.suffix() == "null")
                        || (is_untagged_plain && matches!(&*text, "" | "~" | "null" | "Null" | "NULL"));
                    let id = map.add(line, if is_null { Content::Null } else { Content::Scalar(text.into()) });
                    anchors.insert(anchor, id);
                    id
                }
                Event::SequenceStart(_, anchor, _) => {
                    let id = map.add(line, Content::Sequence(Vec::new()));
                    anchors.insert(anchor, id);
                    open.push(OpenCollection { id, key: None });
                    continue;
                }
                Event::MappingStart(_, anchor, _) => {
                    let id = map.add(line, Content::Mapping(HashMap::new()));
                    anchors.insert(anchor, id);
                    open.push(OpenCollection { id, key: None });
                    continue;
                }
                Event::SequenceEnd | Event::MappingEnd => match open.pop() {
                    Some(collection) => collection.id,
                    None => break,
                },
                Event::Alias(anchor) => match anchors.get(&anchor) {
                    Some(id) => *id,
                    None => break,
                },
                _ => continue,
            };
            match open.last_mut() {
                Some(parent) => map.attach(finished, parent),
                None if matches!(map.nodes[finished].content, Content::Null) => {}
                None => map.documents.push(finished),
            }
        }
        map
    }

    /// The line, counted from 1, on which the value at `path` starts.
    ///
    /// If the path leads to a missing field, this is the line of the deepest value on it that does exist.
    pub fn line(&self, document: usize, path: &[PathSegment<'_>]) -> Option<usize> {
        let mut id = *self.documents.get(document)?;
        for segment in path {
            match self.child(id, *segment) {
                Some(child) => id = child,
                None => break,
            }
        }
        Some(self.nodes[id].line)
    }

    /// The text of the scalar at `path` before it was given a type, such as `1.10` for the number 1.1.
    ///
    /// Returns `None` for a null, a mapping, a sequence or a missing field.
    pub fn scalar(&self, document: usize, path: &[PathSegment<'_>]) -> Option<&str> {
        let mut id = *self.documents.get(document)?;
        for segment in path {
            id = self.child(id, *segment)?;
        }
        self.text_of(id)
    }

    fn add(&mut self, line: usize, content: Content) -> NodeId {
        self.nodes.push(Node { line, content });
        self.nodes.len() - 1
    }

    /// Makes `child` the next item of a sequence, or the next key or value of a mapping.
    fn attach(&mut self, child: NodeId, parent: &mut OpenCollection) {
        if let Content::Sequence(items) = &mut self.nodes[parent.id].content {
            items.push(child);
            return;
        }
        let Some(key) = parent.key.take() else {
            parent.key = Some(child);
            return;
        };
        if let Some(key) = self.text_of(key).map(String::from)
            && let Content::Mapping(fields) = &mut self.nodes[parent.id].content
        {
            fields.insert(key, child);
        }
    }

    fn text_of(&self, id: NodeId) -> Option<&str> {
        match &self.nodes[id].content {
            Content::Scalar(text) => Some(text),
            _ => None,
        }
    }

    fn child(&self, parent: NodeId, segment: PathSegment<'_>) -> Option<NodeId> {
        match (&self.nodes[parent].content, segment) {
            (Content::Sequence(items), PathSegment::Index(index)) => items.get(index).copied(),
            (Content::Mapping(_), PathSegment::Key(key)) => self.field(parent, key),
            _ => None,
        }
    }

    /// Looks for `key` in a mapping, and then in the mappings that are merged into it, of which the first wins.
    fn field(&self, mapping: NodeId, key: &str) -> Option<NodeId> {
        let mut pending = vec![mapping];
        // A mapping can be merged many times over, or into itself.
        let mut visited = HashSet::new();
        while let Some(id) = pending.pop() {
            if !visited.insert(id) {
                continue;
            }
            match &self.nodes[id].content {
                Content::Mapping(fields) => match fields.get(key) {
                    Some(value) => return Some(*value),
                    None => pending.extend(fields.get(MERGE_KEY)),
                },
                Content::Sequence(merged) => pending.extend(merged.iter().rev()),
                Content::Null | Content::Scalar(_) => {}
            }
        }
        None
    }
}

/// An index into [`SourceMap::nodes`].
type NodeId = usize;

struct Node {
    line: usize,
    content: Content,
}

enum Content {
    Null,
    Scalar(String),
    Sequence(Vec<NodeId>),
    Mapping(HashMap<String, NodeId>),
}

/// A mapping or sequence whose end the parser has not reached yet.
struct OpenCollection {
    id: NodeId,
    /// The key of a mapping whose value comes next.
    key: Option<NodeId>,
}

const MERGE_KEY: &str = "<<";

#[cfg(test)]
mod tests {
    use super::PathSegment::{Index, Key};
    use super::*;

    #[test]
    fn a_path_gives_the_line_of_its_value_or_of_its_deepest_existing_parent() {
        let map = SourceMap::new("name: a # note\ncontainers:\n- name: log\n- name: proxy\n  args: {a: b}\n");
        assert_eq!(map.line(0, &[]), Some(1));
        assert_eq!(map.line(0, &[Key("containers"), Index(1), Key("args")]), Some(5));
        assert_eq!(map.line(0, &[Key("containers"), Index(1), Key("image")]), Some(4));
        assert_eq!(map.line(1, &[]), None);
    }

    #[test]
    fn documents_are_numbered_as_the_parser_numbers_them() {
        let text = "# note\n---\n---\na: 1\n---\nnull\n--- !!null\n--- 'null'\n---\nb: 2\n---\n";
        let map = SourceMap::new(text);
        assert_eq!(map.documents.len(), crate::yaml::parse(text).unwrap().len());
        assert_eq!(map.line(0, &[Key("a")]), Some(4));
        assert_eq!(map.line(2, &[Key("b")]), Some(10));
    }

    #[test]
    fn scalars_keep_their_spelling() {
        let map = SourceMap::new("[1.10, 0x1F, True, 'quoted', ~, []]");
        let scalars = [0, 1, 2, 3, 4, 5, 6].map(|index| map.scalar(0, &[Index(index)]));
        assert_eq!(scalars, [Some("1.10"), Some("0x1F"), Some("True"), Some("quoted"), None, None, None]);
    }

    #[test]
    fn json_is_indexed_too() {
        let map = SourceMap::new("{\n\t\"a\": [\n\t\t1.10\n\t]\n}\n");
        assert_eq!(map.line(0, &[Key("a"), Index(0)]), Some(3));
        assert_eq!(map.scalar(0, &[Key("a"), Index(0)]), Some("1.10"));
    }

    #[test]
    fn aliases_and_merges_lead_to_the_value_that_the_parser_takes() {
        let text = "a: &a {x: one, y: one}\nb: &b {x: two, z: two}\nc: {<<: [*a, *b], y: own}\nd: *b\n";
        let map = SourceMap::new(text);
        let parsed = crate::yaml::parse(text).unwrap().remove(0);
        for key in ["x", "y", "z"] {
            assert_eq!(map.scalar(0, &[Key("c"), Key(key)]), parsed["c"][key].as_str(), "{key}");
        }
        assert_eq!(map.line(0, &[Key("d"), Key("z")]), Some(2));
    }

    #[test]
    fn broken_or_circular_text_finds_nothing() {
        assert_eq!(SourceMap::new("a: [").line(0, &[Key("a")]), None);
        assert_eq!(SourceMap::new("&a {<<: *a}").scalar(0, &[Key("missing")]), None);
    }
}
