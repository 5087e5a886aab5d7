//! The filters that templates have besides MiniJinja's own.
//!
//! MiniJinja charges fuel for each filter's input and output. A filter whose work can be greater charges the rest.

use base64::prelude::{BASE64_STANDARD, Engine};
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind, State};
use regex_lite::RegexBuilder;

pub(super) fn add_to(environment: &mut Environment<'static>) {
    environment.add_filter("b64encode", |text: &str| BASE64_STANDARD.encode(text));
    environment.add_filter("fromjson", from_json);
    environment.add_filter("regex_replace", regex_replace);
}

fn from_json(state: &State, text: &str) -> Result<minijinja::Value, Error> {
    // Two bytes of JSON can make a value that takes a hundred in memory.
    state.consume_fuel(text.len() as u64)?;
    let parsed: serde_json::Value = serde_json::from_str(text)
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, format!("the text is not JSON: {error}")))?;
    Ok(Serde(parsed).into())
}

/// Replaces every match of `pattern`. In `replacement`, `$1` or `${name}` stands for a group.
fn regex_replace(state: &State, text: &str, pattern: &str, replacement: &str) -> Result<String, Error> {
    state.consume_fuel(FUEL_TO_COMPILE + text.len() as u64 / BYTES_PER_FUEL)?;
    let regex = RegexBuilder::new(pattern).size_limit(MAX_COMPILED_BYTES).build();
    let regex = regex.map_err(|error| Error::new(ErrorKind::InvalidOperation, format!("bad pattern: {error}")))?;
    let group_references = replacement.matches('$').count();
    let mut replaced = String::new();
    let mut copied = 0;
    for groups in regex.captures_iter(text) {
        let Some(found) = groups.get(0) else { continue };
        // The next search may read the whole rest of the text, and each reference may copy the whole match.
        let bytes = text.len() - found.end() + replacement.len() + group_references * found.len();
        state.consume_fuel(1 + bytes as u64 / BYTES_PER_FUEL)?;
        replaced.push_str(&text[copied..found.start()]);
        groups.expand(replacement, &mut replaced);
        copied = found.end();
    }
    Ok(replaced + &text[copied..])
}

const MAX_COMPILED_BYTES: usize = 16 << 10;
const FUEL_TO_COMPILE: u64 = 50;
const BYTES_PER_FUEL: u64 = 4;
