//! The comments of a record, kept apart from its values so that they outlive a new measurement.

use std::mem;

use toml_parser::{Source, lexer::TokenKind};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    Above,
    Beside,
    /// After the last line, whichever that is.
    Below,
}

#[derive(Clone, Debug)]
struct Block {
    /// The record's key that it goes with, or nothing for `[[record]]`.
    key: Box<str>,
    place: Place,
    /// Whole lines, unless it is beside one.
    text: String,
}

#[derive(Clone, Debug, Default)]
pub struct Comments(Vec<Block>);

impl Comments {
    /// Those of a sound part of a file. One inside a value goes above its key, as a value is written on one line.
    pub fn of(part: &str) -> Self {
        let (mut comments, mut lines) = (Self::default(), String::new());
        let (mut key, mut table, mut depth) = ("", "", 0_usize);
        let (mut has_code, mut previous) = (false, TokenKind::Newline);
        for token in Source::new(part).lex() {
            let (start, kind) = (token.span().start(), token.kind());
            let text = &part[start..token.span().end()];
            match kind {
                TokenKind::Whitespace | TokenKind::Eof => continue,
                TokenKind::Comment if depth > 0 => comments.push(key, Place::Above, format!("{text}\n")),
                TokenKind::Comment if has_code => comments.push(key, Place::Beside, format!(" {text}")),
                TokenKind::Comment => lines.extend([text, "\n"]),
                TokenKind::Newline if depth > 0 => {}
                TokenKind::Newline if previous == TokenKind::Newline => lines.push('\n'),
                TokenKind::Newline => has_code = false,
                _ if has_code => {}
                _ => {
                    if kind == TokenKind::LeftSquareBracket {
                        table =
                            part[start..].split(']').next().and_then(|it| it.split('.').nth(1)).unwrap_or("");
                    }
                    let is_own = table.is_empty() && kind != TokenKind::LeftSquareBracket;
                    key = if is_own { text } else { table }.trim_matches([' ', '"', '\'']);
                    comments.push(key, Place::Above, mem::take(&mut lines).trim_start().to_owned());
                    has_code = true;
                }
            }
            match kind {
                TokenKind::LeftSquareBracket | TokenKind::LeftCurlyBracket => depth += 1,
                TokenKind::RightSquareBracket | TokenKind::RightCurlyBracket => {
                    depth = depth.saturating_sub(1)
                }
                _ => {}
            }
            previous = kind;
        }
        comments.push("", Place::Below, format!("{}\n", lines.trim_end_matches('\n')));
        comments
    }

    fn push(&mut self, key: &str, place: Place, text: String) {
        match self.0.last_mut() {
            _ if text.trim().is_empty() => {}
            Some(last) if (&*last.key, last.place) == (key, place) => last.text += &text,
            _ => self.0.push(Block { key: key.into(), place, text }),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Adds those of another copy of the record, as far as they are new.
    pub fn merge(&mut self, mut other: Self) {
        other.0.retain(|new| !self.0.iter().any(|held| held.says(&new.text)));
        self.append(other);
    }

    /// Appends `code`, which has a line for each key, with the comments. Those of a key that it lacks go on top.
    pub fn write_around(&self, code: &str, out: &mut String) {
        let at = |key: &str, place| -> String {
            let blocks = self.0.iter().filter(|it| (&*it.key, it.place) == (key, place));
            blocks.map(|it| it.text.as_str()).collect()
        };
        for (number, line) in code.lines().enumerate() {
            // The header has no key, and neither have the further lines of a string.
            let own = |place| {
                if number == 0 || !key_of(line).is_empty() { at(key_of(line), place) } else { String::new() }
            };
            *out += &own(Place::Above);
            let is_stray =
                |it: &&Block| it.place != Place::Below && code.lines().all(|line| *key_of(line) != *it.key);
            for stray in self.0.iter().filter(|_| number == 0).filter(is_stray) {
                out.extend([stray.text.trim(), "\n"]);
            }
            out.extend([line, &own(Place::Beside), "\n"]);
        }
        *out += &at("", Place::Below);
    }
}

impl Block {
    /// Whether it has these whole comments, in one piece.
    fn says(&self, comments: &str) -> bool {
        let comments = comments.trim();
        let is_whole = |rest: &str| rest.is_empty() || rest.starts_with('\n') || rest.starts_with(" #");
        self.text.match_indices(comments).any(|(at, _)| is_whole(self.text[at + comments.len()..].trim_end()))
    }
}

fn key_of(line: &str) -> &str {
    line.split_once(" = ").map_or("", |(key, _)| key)
}
