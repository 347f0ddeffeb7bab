//! Reads text and TOML, with errors that name the file and the line.

use serde::de::DeserializeOwned;

use crate::error::{Result, error, suggestion};

/// Bytes as text. The error gives `name` and the line.
pub fn as_utf8<'a>(bytes: &'a [u8], name: &str) -> Result<&'a str> {
    str::from_utf8(bytes)
        .map_err(|cause| error!(File, "{name}, line {}: not UTF-8 text", line_at(bytes, cause.valid_up_to())))
}

/// Reads TOML that starts at `first_line` of the file `name`. An error gives the line, and suggests the near
/// key for an unknown one.
pub fn parse_toml<T: DeserializeOwned>(
    text: &str,
    name: &str,
    first_line: impl FnOnce() -> usize,
) -> Result<T> {
    toml::from_str(text).map_err(|cause| {
        let below = line_at(text.as_bytes(), cause.span().map_or(0, |span| span.start)) - 1;
        let hint = text.lines().nth(below).and_then(pasting_hint).unwrap_or_default();
        error!(File, "{name}, line {}: {}{hint}", first_line() + below, toml_complaint(&cause))
    })
}

/// Text from a web page or a word processor has characters that only look like TOML's.
fn pasting_hint(line: &str) -> Option<String> {
    let is_space = |it: char| it.is_whitespace() && !it.is_ascii() || "\u{200b}\u{feff}".contains(it);
    let odd = line.split('#').next()?.chars().find(|&it| is_space(it) || "‘’“”".contains(it))?;
    let kind = if is_space(odd) { "space" } else { "quote" };
    Some(format!("; the line has U+{:04X}, so type a plain {kind} there", u32::from(odd)))
}

pub fn toml_complaint(cause: &toml::de::Error) -> String {
    let message = cause.message().trim_end();
    // Serde quotes the unknown key, then every known one.
    let quoted: Vec<_> = message.split('`').skip(1).step_by(2).collect();
    match quoted.split_first() {
        Some((key, known)) if message.starts_with("unknown field") => {
            format!("unknown key `{key}`; {}", suggestion(key, known))
        }
        Some((value, known)) if message.starts_with("unknown variant") => {
            format!("unknown value `{value}`; {}", suggestion(value, known))
        }
        _ => message
            .replace("expected u32", "expected a whole number")
            .replace("expected usize", "expected a whole number")
            .replace("expected f32", "expected a number")
            .replace("expected f64", "expected a number"),
    }
}

pub fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn characters_that_only_look_right_are_named() {
        for (line, ending) in [
            ("b\u{a0}= 1", "U+00A0, so type a plain space there"),
            ("b = “1”", "U+201C, so type a plain quote there"),
            ("b = '1' # “one”", "expected a whole number"),
        ] {
            let read =
                parse_toml::<std::collections::HashMap<String, u32>>(&format!("a = 1\n{line}"), "mine", || 1);
            let message = read.unwrap_err().to_string();
            assert!(message.starts_with("mine, line 2") && message.ends_with(ending), "{message}");
        }
    }
}
