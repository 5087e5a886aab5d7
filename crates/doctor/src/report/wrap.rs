//! Breaking sentences, comments and shell commands into lines of a given width.

use super::causes::OFFERED_COMMAND;

/// Breaks `text` at spaces. A word that is longer than `width` gets a line to itself.
pub(super) fn sentence(text: &str, width: usize) -> Vec<String> {
    fill(text.split(' '), width)
}

/// Breaks one line of a fix, so that a shell does the same with the pieces as with the whole.
pub(super) fn fix_line(line: &str, width: usize) -> Vec<String> {
    if line.chars().count() <= width || line.starts_with(OFFERED_COMMAND) {
        return vec![line.into()];
    }
    let Some(comment) = line.strip_prefix('#') else { return command(line, width) };
    if let Some((advice, arguments)) = comment.split_once(": kubectl ") {
        let mut lines = fix_line(&format!("#{advice}:"), width);
        lines.push(format!("{OFFERED_COMMAND}kubectl {arguments}"));
        return lines;
    }
    sentence(comment.trim_start(), width - "# ".len()).iter().map(|piece| format!("# {piece}")).collect()
}

/// Breaks a command between its words, but not after a flag, and ends each line but the last with a backslash.
fn command(line: &str, width: usize) -> Vec<String> {
    let words = shell_words(line);
    let is_flag_and_value = |word: &&str, next: &&str| word.starts_with('-') && !next.starts_with('-');
    let units: Vec<_> = words.chunk_by(is_flag_and_value).map(|unit| unit.join(" ")).collect();
    let pieces = fill(units.iter().map(String::as_str), width - "  ".len() - " \\".len());
    pieces.join(" \\\n  ").lines().map(Into::into).collect()
}

/// Splits a command at the spaces that are not quoted, escaped or in a comment. The words keep their quotes.
///
/// The command in a `$(…)` is split too, even if that is in double quotes.
fn shell_words(line: &str) -> Vec<&str> {
    let mut words = Vec::new();
    let mut start = 0;
    // The quotes and parentheses that are open, with the innermost last.
    let mut open = Vec::new();
    let mut characters = line.char_indices();
    while let Some((index, character)) = characters.next() {
        match (open.last(), character) {
            (Some('\''), '\'') | (Some('"'), '"') | (Some('('), ')') => drop(open.pop()),
            (Some('\''), _) => {}
            (_, '\\') => drop(characters.next()),
            (Some('"'), '$') if line[index..].starts_with("$(") => open.extend(characters.next().map(|(_, next)| next)),
            (Some('"'), _) => {}
            (_, '\'' | '"' | '(') => open.push(character),
            (_, '#') if index == start => break,
            (_, ' ') => {
                words.push(&line[start..index]);
                start = index + 1;
            }
            _ => {}
        }
    }
    words.push(&line[start..]);
    words
}

fn fill<'a>(words: impl IntoIterator<Item = &'a str>, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in words {
        match lines.last_mut() {
            Some(line) if line.chars().count() + 1 + word.chars().count() <= width => *line += &format!(" {word}"),
            _ => lines.push(word.into()),
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use hookway_base::text::shell_word;

    use super::*;

    fn run_in_shell(script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).output().unwrap();
        assert!(output.status.success(), "{script}\n{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn a_shell_does_the_same_with_a_wrapped_fix() {
        let mut random = fastrand::Rng::with_seed(4);
        let alphabet: Vec<char> = "ab é'\"\\#$ ".chars().collect();
        let mut word = || {
            let characters = (0..random.usize(1..30)).filter_map(|_| random.choice(&alphabet));
            shell_word(&characters.collect::<String>())
        };
        let mut fix = vec![
            format!("# {}; echo this comment ran", "word ".repeat(30)),
            format!("# {}: kubectl delete {}", "word ".repeat(30), "name ".repeat(30)),
            format!(r#"printf '[%s]' a\ b '{{"k":"'"$(echo a b c)"'"}}' {} # it's a comment"#, "word ".repeat(20)),
            format!(r#"printf '[%s]' "a  b $(printf '(%s) ' "c  )" {0}| cat) {0}" "\$(d {0})""#, "word ".repeat(20)),
        ];
        fix.extend((0..200).map(|_| format!("printf '[%s]' {}", [(); 6].map(|()| word()).join(" "))));

        let wrapped: Vec<_> = fix.iter().flat_map(|line| fix_line(line, 40)).collect();
        assert!(wrapped.len() > 2 * fix.len());
        assert_eq!(run_in_shell(&wrapped.join("\n       ")), run_in_shell(&fix.join("\n")));
    }

    #[test]
    fn a_command_inside_an_argument_is_wrapped_too() {
        let line = format!(r#"kubectl patch x -p '{{"a":"'"$(echo {})"'"}}'"#, "word ".repeat(30));
        assert!(fix_line(&line, 40).iter().all(|piece| piece.len() <= 40));
    }

    #[test]
    fn a_command_in_a_comment_stays_on_one_line() {
        let lines = fix_line("# Only if that is safe: kubectl delete apiservice v1.example.test", 30);
        assert_eq!(lines, ["# Only if that is safe:", "#   kubectl delete apiservice v1.example.test"]);
    }
}
