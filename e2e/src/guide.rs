//! Reads the commands in the manual's guides, so that tests run exactly what a reader would.

use crate::lab::repository_file;

/// Returns one `sh` block of a page of the manual, such as `docs/guides/in-cluster.md`.
///
/// `heading` is given without its `#` marks, and its section ends at the next heading of any level. `index` counts the
/// `sh` blocks of that section from 0. Panics if there is no such block.
#[track_caller]
pub fn guide_block(page: &str, heading: &str, index: usize) -> String {
    let text = std::fs::read_to_string(repository_file(page)).unwrap_or_else(|error| panic!("{page}: {error}"));
    let found = shell_blocks(&text, heading).into_iter().nth(index);
    found.unwrap_or_else(|| panic!("{page} has no sh block {index} under the heading {heading:?}"))
}

/// Returns the `sh` blocks under `heading`. A block inside a list item loses the item's indentation.
fn shell_blocks(text: &str, heading: &str) -> Vec<String> {
    let mut lines = text.lines();
    let mut is_in_section = false;
    let mut blocks = Vec::new();
    while let Some(line) = lines.next() {
        if let Some(language) = line.trim_start().strip_prefix("```") {
            // Every block is read to its end, so that a `#` comment inside it is not taken for a heading.
            let indent = &line[..line.len() - line.trim_start().len()];
            let mut block = String::new();
            for line in lines.by_ref().take_while(|line| line.trim() != "```") {
                block.push_str(line.strip_prefix(indent).unwrap_or(line));
                block.push('\n');
            }
            if is_in_section && language == "sh" {
                blocks.push(block);
            }
        } else if line.starts_with('#') {
            is_in_section = line.trim_start_matches('#').trim() == heading;
        }
    }
    blocks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_sections_own_shell_blocks_count() {
        let page =
            "# A\n```sh\na\n```\n## B\n```yaml\n# C\n```\n```sh\n# C\nb\n```\n1. x\n   ```sh\n   c\n   ```\n## C\n";
        assert_eq!(shell_blocks(page, "B"), ["# C\nb\n", "c\n"]);
        assert!(shell_blocks(page, "C").is_empty());
    }
}
