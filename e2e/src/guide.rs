//! The commands of the manual's guides, so that tests run what readers do.

use crate::lab::repository_file;

/// The `index`-th `sh` block, from 0, under `heading` of `page`, such as `docs/guides/in-cluster.md`.
///
/// The heading is given without its `#`s. Its section ends at the next heading of any level.
#[track_caller]
pub fn guide_block(page: &str, heading: &str, index: usize) -> String {
    let text = std::fs::read_to_string(repository_file(page)).unwrap_or_else(|error| panic!("{page}: {error}"));
    let found = blocks(&text, heading).into_iter().nth(index);
    found.unwrap_or_else(|| panic!("{page} has no sh block {index} under the heading {heading:?}"))
}

fn blocks(text: &str, heading: &str) -> Vec<String> {
    let (mut lines, mut is_under, mut found) = (text.lines(), false, Vec::new());
    while let Some(line) = lines.next() {
        if let Some(language) = line.trim_start().strip_prefix("```") {
            let indent = &line[..line.len() - line.trim_start().len()];
            let body = lines.by_ref().take_while(|line| line.trim() != "```");
            let body: String = body.flat_map(|line| [line.strip_prefix(indent).unwrap_or(line), "\n"]).collect();
            found.extend((is_under && language == "sh").then_some(body));
        } else if line.starts_with('#') {
            is_under = line.trim_start_matches('#').trim() == heading;
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_sections_own_shell_blocks_count() {
        let page =
            "# A\n```sh\na\n```\n## B\n```yaml\n# C\n```\n```sh\n# C\nb\n```\n1. x\n   ```sh\n   c\n   ```\n## C\n";
        assert_eq!(blocks(page, "B"), ["# C\nb\n", "c\n"]);
        assert!(blocks(page, "C").is_empty());
    }
}
