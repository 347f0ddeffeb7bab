//! Reads a TOML document a part at a time, as a parsed one takes about 40 times the memory of its text.
//!
//! A part is a top-level key, an element of a top-level list, or a `[[table]]` with the tables under it.
//! Each is parsed as a document of its own.

use std::{collections::HashSet, iter, ops::Range};

use serde::{Deserialize, de::DeserializeOwned};
use toml_parser::{
    Source,
    lexer::{Lexer, Token, TokenKind},
};

use super::{line_at, parse_toml};
use crate::error::{Result, ensure};

const MAX_PART_BYTES: usize = 2 << 20;

pub struct Part<'a> {
    document: &'a str,
    /// With the comments directly above it, and those that follow until the next part's.
    extent: Range<usize>,
    statement: Statement<'a>,
}

impl<'a> Part<'a> {
    pub fn with_its_comments(&self) -> &'a str {
        &self.document[self.extent.clone()]
    }

    pub fn line(&self) -> usize {
        line_at(self.document.as_bytes(), self.statement.span.start)
    }

    fn parse<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let Statement { span, before, after, .. } = &self.statement;
        ensure!(
            span.len() <= MAX_PART_BYTES,
            File,
            "{name}, line {}: what starts here is over {} MiB; split it, or close its bracket",
            self.line(),
            MAX_PART_BYTES >> 20
        );
        parse_toml(&[before, &self.document[span.clone()], after].concat(), name, || self.line())
    }
}

/// Each part of a document as a `T`, all of whose keys must be optional. `name` is for errors.
pub fn parse_parts<'a, T: DeserializeOwned>(
    text: &'a str,
    name: &str,
) -> impl Iterator<Item = Result<(T, Part<'a>)>> {
    let mut keys = HashSet::new();
    parts(text).map(move |part| {
        let (parsed, Statement { kind, key, .. }) = (part.parse(name)?, &part.statement);
        let is_new = match kind {
            Kind::Pair => keys.insert(*key),
            Kind::Element => true,
            Kind::ListHeader | Kind::OtherHeader => !keys.contains(key),
        };
        ensure!(is_new, File, "{name}, line {}: duplicate key `{key}`", part.line());
        Ok((parsed, part))
    })
}

/// The `format` that a document states, if any, which must be from 1 to `known`. A later format may have keys
/// that this release does not know, so this reads no other.
pub fn check_format(text: &str, name: &str, known: u32) -> Result<Option<u32>> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let mut top = parts(text).take_while(|part| matches!(part.statement.kind, Kind::Pair | Kind::Element));
    let Some(part) = top.find(|part| part.statement.key == "format") else { return Ok(None) };
    let Header { format } = part.parse(name)?;
    ensure!(
        format <= known,
        File,
        "{name} has format {format}, and this release reads {known}; upgrade sdpa-tune"
    );
    ensure!(format > 0, File, "{name} has format {format}, which no release writes; expected {known}");
    Ok(Some(format))
}

fn parts(text: &str) -> impl Iterator<Item = Part<'_>> {
    let document = text.trim_start_matches('\u{feff}');
    let tokens = Source::new(document).lex();
    let statements = Statements { document, tokens, line_is_empty: true, open_list: None, in_tables: false };
    let (mut statements, mut start) = (statements.peekable(), 0);
    iter::from_fn(move || {
        let mut statement = statements.next()?;
        if matches!(statement.kind, Kind::ListHeader | Kind::OtherHeader) {
            while let Some(next) = statements.next_if(|next| next.kind != Kind::ListHeader) {
                statement.span.end = next.span.end;
            }
        }
        let extent = start..statements.peek().map_or(document.len(), |next| next.comments_start);
        start = extent.end;
        Some(Part { document, extent, statement })
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// A key with its value, or with the bracket that opens a top-level list.
    Pair,
    /// Of that list, with the comma or the bracket after it.
    Element,
    /// `[[key]]`
    ListHeader,
    OtherHeader,
}

struct Statement<'a> {
    kind: Kind,
    /// The first of a dotted one.
    key: &'a str,
    span: Range<usize>,
    /// Where the comments directly above it start, or else itself.
    comments_start: usize,
    /// What makes a whole list of a piece of one.
    before: &'a str,
    after: &'static str,
}

/// This only finds where statements end. Whatever is malformed ends up in one, for the parser to refuse.
struct Statements<'a> {
    document: &'a str,
    tokens: Lexer<'a>,
    line_is_empty: bool,
    /// As in `key = [`.
    open_list: Option<&'a str>,
    in_tables: bool,
}

impl<'a> Statements<'a> {
    fn text(&self, token: Token) -> &'a str {
        &self.document[token.span().start()..token.span().end()]
    }

    /// A comment or a line end that TOML forbids counts as code.
    fn kind(&self, token: Token) -> TokenKind {
        let is_forbidden = |letter: char| letter.is_ascii_control() && letter != '\t';
        match token.kind() {
            TokenKind::Comment if self.text(token).contains(is_forbidden) => TokenKind::Atom,
            TokenKind::Newline if self.text(token) == "\r" => TokenKind::Atom,
            kind => kind,
        }
    }

    /// The next statement's first token, and where the comments directly above it start.
    fn skip_to_code(&mut self) -> Option<(Token, usize)> {
        let mut comments_start = None;
        loop {
            let token = self.tokens.next()?;
            match self.kind(token) {
                TokenKind::Whitespace => continue,
                TokenKind::Newline if self.line_is_empty => comments_start = None,
                TokenKind::Comment if self.line_is_empty => {
                    comments_start = comments_start.or(Some(token.span().start()))
                }
                TokenKind::Newline | TokenKind::Comment => {}
                TokenKind::Eof if self.open_list.is_none() => return None,
                _ => return Some((token, comments_start.unwrap_or(token.span().start()))),
            }
            self.line_is_empty = token.kind() == TokenKind::Newline;
        }
    }
}

impl<'a> Iterator for Statements<'a> {
    type Item = Statement<'a>;

    fn next(&mut self) -> Option<Statement<'a>> {
        use TokenKind::*;
        let (mut token, comments_start) = self.skip_to_code()?;
        let (start, before) = (token.span().start(), self.open_list.unwrap_or_default());
        let mut kind = match (self.open_list, token.kind()) {
            (Some(_), _) => Kind::Element,
            (_, LeftSquareBracket) if self.document[start..].starts_with("[[") => Kind::ListHeader,
            (_, LeftSquareBracket) => Kind::OtherHeader,
            _ => Kind::Pair,
        };
        self.in_tables |= matches!(kind, Kind::ListHeader | Kind::OtherHeader);
        let (mut key, mut end, mut depth, mut previous) = (None, start, 0_usize, Newline);
        let after = loop {
            let (found, in_list) = (self.kind(token), depth == 0 && self.open_list.is_some());
            if !matches!(found, Whitespace | Comment | Newline | Eof) {
                end = token.span().end();
            }
            match found {
                Eof => break "",
                Newline if depth == 0 && !in_list => break "",
                Comma if in_list => break "]",
                RightSquareBracket if in_list => self.open_list = None,
                LeftSquareBracket
                    if depth == 0 && previous == Equals && kind == Kind::Pair && !self.in_tables =>
                {
                    self.open_list = Some(&self.document[start..end]);
                    break "]";
                }
                LeftSquareBracket | LeftCurlyBracket => depth += 1,
                RightSquareBracket | RightCurlyBracket => depth = depth.saturating_sub(1),
                Dot if kind == Kind::ListHeader => kind = Kind::OtherHeader,
                Atom | BasicString | LiteralString if kind != Kind::Element => key = key.or(Some(token)),
                _ => {}
            }
            if found != Whitespace {
                previous = found;
            }
            token = self.tokens.next()?;
        };
        self.line_is_empty = token.kind() == Newline;
        let key = key.map_or("", |key| self.text(key).trim_matches(['"', '\'']));
        Some(Statement { kind, key, span: start..end, comments_start, before, after })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use toml::{Table, Value};

    use super::*;

    /// The parts put together again.
    fn in_parts(text: &str) -> Result<Table> {
        let mut whole = Table::new();
        for part in parse_parts::<Table>(text, "mine") {
            for (key, value) in part?.0 {
                match (whole.get_mut(&key), value) {
                    (Some(Value::Array(list)), Value::Array(more)) => list.extend(more),
                    (_, value) => drop(whole.insert(key, value)),
                }
            }
        }
        Ok(whole)
    }

    const SAMPLE: &str = "# a [ comment\nformat = 1\nlist = [ # more\n  { a = [1, 2] }, 'x,]',\n  [3], 4\n]\nnone = []\n\n\
        [[table]] # beside\ntext = '''\n[[table]]\n'''\nrows = [\n[[1]],\n]\n[table.under]\nb = 1\n[[table.list]]\n\
        # above\n[[ \"table\" ]]\r\nc = { d = 1 }";

    #[test]
    fn the_parts_are_the_whole() {
        assert_eq!(in_parts(SAMPLE).unwrap(), SAMPLE.parse::<Table>().unwrap());
        let extents: Vec<_> = parts(SAMPLE).map(|part| part.with_its_comments()).collect();
        assert_eq!((extents.concat().as_str(), extents.len()), (SAMPLE, 10));
        assert!(extents[9].starts_with("# above"), "{extents:?}");
    }

    #[test]
    fn an_error_has_its_line_in_the_whole() {
        let huge = format!("a = 1\n[[b]]\nc = [{}]", "1,".repeat(MAX_PART_BYTES));
        for (text, start) in [
            ("a = [\n1,\n\n{ b = = },\n]", "mine, line 4"),
            ("a = [\n1,\n", "mine, line 3: unclosed array"),
            ("[[a]]\n\n[[a]]\nb = 1\nb = 2", "mine, line 5: duplicate key"),
            ("a = 1\n'a' = 2", "mine, line 2: duplicate key"),
            ("a = []\n[[a]]", "mine, line 2: duplicate key"),
            (&huge, "mine, line 2: what starts here is over 2 MiB"),
        ] {
            let message = in_parts(text).unwrap_err().to_string();
            assert!(message.starts_with(start), "{message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn damage_is_refused_where_the_whole_parser_refuses_it(
            at in 0..SAMPLE.len(),
            removed in 0..3_usize,
            inserted in "[\\[\\]{},='\"#\n\r\u{1} ]{0,2}",
        ) {
            let text = [&SAMPLE[..at], &inserted, &SAMPLE[SAMPLE.len().min(at + removed)..]].concat();
            let whole = text.parse::<Table>();
            // A table that clashes with another part's is of no type that our files have.
            prop_assume!(!whole.as_ref().is_err_and(|cause| cause.message().contains("duplicate key")));
            prop_assert_eq!(in_parts(&text).ok(), whole.ok(), "{}", text);
        }
    }
}
