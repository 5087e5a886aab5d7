//! Reading a text file that a person may have saved with any editor.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::error::FileError;

/// Reads a text file of at most 256 MiB, and removes its BOMs.
///
/// The file may be UTF-8, or UTF-16 with a BOM, which is what PowerShell writes.
pub fn read_text(path: &Path) -> Result<String, FileError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| FileError::io(path, &error))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(FileError::new(path, format!("is larger than {} MiB; split it", MAX_FILE_BYTES >> 20)));
    }
    decode(&bytes).map_err(|problem| FileError::new(path, problem))
}

/// Decodes the content of a text file. An error names the first line that is malformed or contains a NUL.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, String> {
    // `decode` switches to UTF-16 if the bytes start with its BOM.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if let Some(offset) = text.find(|c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER)) {
        let line = text[..offset].split('\n').count();
        return Err(format!("line {line} is not UTF-8 text; save the file as UTF-8"));
    }
    // Files that were joined with `cat` have a BOM at the start of each part.
    Ok(text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n"))
}

const MAX_FILE_BYTES: u64 = 256 << 20;
