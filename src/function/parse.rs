//! Reads an expression. The grammar is Python's, with `name = part;` before the result for parts that are used twice.

use std::{collections::HashMap, fmt::Display, str::FromStr};

use super::{
    Expr,
    graph::{Binding, Graph, Id, MOST_NODES, Op, Variable},
};
use crate::error::{Error, Result, ensure, error, suggestion};

const MOST_BYTES: usize = 32 << 10;
const DEEPEST: usize = 64;
const WORDS: [&str; 8] = ["and", "or", "not", "true", "false", "inf", "nan", "clamp"];

impl FromStr for Expr {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = text.len();
        ensure!(
            bytes <= MOST_BYTES,
            Invalid,
            "the function has {bytes} bytes, and the most is {MOST_BYTES}; shorten it"
        );
        let mut parser = Parser { text, at: 0, graph: Graph::default(), names: HashMap::new(), depth: 0 };
        let result = parser.statements()?;
        Ok(Self::part(&parser.graph.nodes, result))
    }
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    graph: Graph,
    names: HashMap<&'a str, Id>,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn statements(&mut self) -> Result<Id> {
        loop {
            let (name, start) = (self.word(), self.at);
            let after = self.text[start + name.len()..].trim_start();
            if name.is_empty() || !after.starts_with('=') || after.starts_with("==") {
                break;
            }
            if is_reserved(name) {
                return Err(self.refusal(format!("`{name}` has a meaning already; choose another name")));
            }
            self.at = self.text.len() - after.len() + 1;
            let part = self.expression(Binding::WordOr)?;
            self.expect(";")?;
            self.names.insert(name, part);
        }
        let result = self.expression(Binding::WordOr)?;
        self.take(";");
        if self.rest().is_empty() {
            Ok(result)
        } else {
            Err(self.refusal("expected an operator, or the end"))
        }
    }

    /// Up to the first operator that binds less tightly than `least`.
    fn expression(&mut self, least: Binding) -> Result<Id> {
        self.depth += 1;
        if self.depth > DEEPEST {
            return Err(
                self.refusal(format!("it is nested over {DEEPEST} deep; name a part, as in `x = …; x`"))
            );
        }
        let (mut left, mut has_compared) = (self.operand()?, false);
        while let Some((symbol, op, binding)) = self.operator().filter(|it| it.2 >= least) {
            if binding == Binding::Comparison && has_compared {
                return Err(
                    self.refusal("comparisons do not chain; join them with `and`, or put each in brackets")
                );
            }
            has_compared = binding == Binding::Comparison;
            self.at += symbol.len();
            let right = self.expression(tighter_than(binding))?;
            left = self.add(op, &[left, right])?;
        }
        self.depth -= 1;
        Ok(left)
    }

    fn operator(&mut self) -> Option<(&'static str, Op, Binding)> {
        let rest = self.rest();
        match self.word() {
            "and" => Some(("and", Op::And, Binding::WordAnd)),
            "or" => Some(("or", Op::Or, Binding::WordOr)),
            _ => Op::INFIX.into_iter().find(|it| rest.starts_with(it.0)),
        }
    }

    fn operand(&mut self) -> Result<Id> {
        if let Some(number) = self.number()? {
            return self.add(number, &[]);
        }
        for (symbol, op) in [("-", Op::Neg), ("~", Op::Not)] {
            if self.take(symbol) {
                let operand = self.expression(Binding::Sign)?;
                return self.add(op, &[operand]);
            }
        }
        if self.take("(") {
            let inner = self.expression(Binding::WordOr)?;
            return self.expect(")").map(|()| inner);
        }
        let (word, start) = (self.word(), self.at);
        self.at += word.len();
        self.named(word)?.ok_or_else(|| {
            self.at = start;
            let known = Variable::ALL.iter().map(|it| it.1).chain(Op::CALLS.iter().map(|it| it.0));
            let known: Vec<_> = known.chain(["clamp", "table0", "number0"]).collect();
            match word {
                "" => self.refusal("expected a number, a name or a bracket"),
                _ => self.refusal(format!("unknown name `{word}`; {}", suggestion(word, &known))),
            }
        })
    }

    fn named(&mut self, word: &str) -> Result<Option<Id>> {
        let (op, operands) = if let Some(op) = leaf(word) {
            (op, Vec::new())
        } else if let Some(place) = numbered(word, "table") {
            (Op::Table(place), self.list(["[", "]"])?)
        } else if let Some(&(_, op, count)) = Op::CALLS.iter().find(|it| it.0 == word) {
            (op, self.arguments(word, count)?)
        } else if word == "clamp" {
            let given = self.arguments(word, 3)?;
            (Op::Min, vec![self.add(Op::Max, &given[..2])?, given[2]])
        } else if word == "not" {
            let operand = self.expression(Binding::WordNot)?;
            (Op::Not, vec![self.add(Op::ToBool, &[operand])?])
        } else {
            return Ok(self.names.get(word).copied());
        };
        self.add(op, &operands).map(Some)
    }

    fn arguments(&mut self, name: &str, count: usize) -> Result<Vec<Id>> {
        let (start, given) = (self.at, self.list(["(", ")"])?);
        if given.len() == count {
            return Ok(given);
        }
        self.at = start;
        Err(self.refusal(format!("`{name}` takes {count}, and is given {}", given.len())))
    }

    fn list(&mut self, [open, close]: [&str; 2]) -> Result<Vec<Id>> {
        self.expect(open)?;
        let mut items = Vec::new();
        while !self.take(close) {
            items.push(self.expression(Binding::WordOr)?);
            if !self.take(",") {
                return self.expect(close).map(|()| items);
            }
        }
        Ok(items)
    }

    /// With its sign, unless a power follows.
    fn number(&mut self) -> Result<Option<Op>> {
        let rest = self.rest();
        let (bytes, sign) = (rest.as_bytes(), usize::from(rest.starts_with('-')));
        let goes_on = |&at: &usize| match bytes[at] {
            b'+' | b'-' => at > sign && bytes[at - 1].eq_ignore_ascii_case(&b'e'),
            byte => byte.is_ascii_alphanumeric() || b"._".contains(&byte),
        };
        let (token, after) = rest.split_at(sign + (sign..bytes.len()).take_while(goes_on).count());
        let unsigned = &token[sign..];
        let is_number = unsigned.starts_with(|it: char| it.is_ascii_digit() || it == '.')
            || ["inf", "nan"].contains(&unsigned);
        if !is_number || sign > 0 && after.trim_start().starts_with("**") {
            return Ok(None);
        }
        let digits = token.replace('_', "");
        let op = match unsigned.bytes().all(|it| it.is_ascii_digit() || it == b'_') {
            true => digits.parse().map(Op::Int).ok(),
            false => digits.parse().map(Op::float).ok(),
        };
        let op = op.ok_or_else(|| self.refusal("expected a decimal number that fits 64 bits"))?;
        self.at += token.len();
        Ok(Some(op))
    }

    fn add(&mut self, op: Op, operands: &[Id]) -> Result<Id> {
        let id = self.graph.add(op, operands);
        if id < MOST_NODES {
            Ok(id)
        } else {
            Err(self.refusal(format!("it has over {MOST_NODES} operations; put a part in a table")))
        }
    }

    /// From the next token on.
    fn rest(&mut self) -> &'a str {
        let rest = self.text[self.at..].trim_start();
        self.at = self.text.len() - rest.len();
        rest
    }

    fn word(&mut self) -> &'a str {
        let rest = self.rest();
        &rest[..rest.bytes().take_while(|it| it.is_ascii_alphanumeric() || *it == b'_').count()]
    }

    fn take(&mut self, symbol: &str) -> bool {
        let is_next = self.rest().starts_with(symbol);
        self.at += if is_next { symbol.len() } else { 0 };
        is_next
    }

    fn expect(&mut self, symbol: &str) -> Result<()> {
        if self.take(symbol) { Ok(()) } else { Err(self.refusal(format!("expected `{symbol}`"))) }
    }

    fn refusal(&self, cause: impl Display) -> Error {
        let (before, rest) = self.text.split_at(self.at);
        let place = match rest.chars().take(16).collect::<String>() {
            next if next.is_empty() => "its end".to_owned(),
            next => format!("`{}`", next.escape_debug()),
        };
        error!(Invalid, "in the function at character {} ({place}): {cause}", before.chars().count() + 1)
    }
}

/// What the right operand of such an operator may hold.
fn tighter_than(binding: Binding) -> Binding {
    use Binding::*;
    match binding {
        WordOr => WordAnd,
        WordAnd | WordNot => Comparison,
        Comparison => Or,
        Or => Xor,
        Xor => And,
        And => Shift,
        Shift => Sum,
        Sum => Product,
        Product | Sign | Power | Atom => Sign,
    }
}

fn leaf(word: &str) -> Option<Op> {
    let variable = Variable::ALL.into_iter().find(|&(_, name, letter)| name == word || letter == Some(word));
    let truth = || word.to_lowercase().parse().ok().map(Op::Bool);
    variable.map(|it| Op::Variable(it.0)).or_else(|| numbered(word, "number").map(Op::Number)).or_else(truth)
}

fn numbered(word: &str, stem: &str) -> Option<usize> {
    word.strip_prefix(stem)?.parse().ok()
}

fn is_reserved(word: &str) -> bool {
    let is_call = Op::CALLS.iter().any(|it| it.0 == word);
    let is_number = word.starts_with(|it: char| it.is_ascii_digit());
    is_call || is_number || WORDS.contains(&word) || leaf(word).is_some() || numbered(word, "table").is_some()
}
