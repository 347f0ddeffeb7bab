//! An expression as text that reads back as the same.

use std::fmt;

use super::{
    Expr,
    graph::{Binding, Node, Op},
};

/// A part that is deeper gets a name, which keeps any text within the parser's limit.
const DEEPEST: usize = 12;

#[derive(Clone)]
struct Phrase {
    text: String,
    binding: Binding,
    depth: usize,
}

impl Phrase {
    fn within(&self, least: Binding) -> String {
        if self.binding < least { format!("({})", self.text) } else { self.text.clone() }
    }
}

fn phrase_of(node: &Node, earlier: &[Phrase]) -> Phrase {
    let operands: Vec<_> = node.operands.iter().map(|&it| &earlier[it]).collect();
    let list = || operands.iter().map(|it| &it.text[..]).collect::<Vec<_>>().join(", ");
    let number = |text: String| (if text.starts_with('-') { Binding::Sign } else { Binding::Atom }, text);
    let (binding, text) = match (node.op, node.op.infix()) {
        (Op::Variable(variable), _) => (Binding::Atom, variable.name().to_owned()),
        (Op::Bool(value), _) => (Binding::Atom, value.to_string()),
        (Op::Int(value), _) => number(value.to_string()),
        (Op::Float(bits), _) => number(format!("{:?}", f32::from_bits(bits)).to_lowercase()),
        (Op::Number(place), _) => (Binding::Atom, format!("number{place}")),
        (Op::Table(place), _) => (Binding::Atom, format!("table{place}[{}]", list())),
        // A sign before a number would become part of it.
        (Op::Neg, _) if operands[0].text.parse::<f32>().is_ok() => {
            (Binding::Sign, format!("-({})", operands[0].text))
        }
        (Op::Neg, _) => (Binding::Sign, format!("-{}", operands[0].within(Binding::Atom))),
        (Op::Not, _) => (Binding::Sign, format!("~{}", operands[0].within(Binding::Atom))),
        (_, Some((symbol, binding))) => {
            // Few readers know how bit operators rank.
            let (left, right) = match binding {
                Binding::Sum => (Binding::Sum, Binding::Product),
                Binding::Product => (Binding::Product, Binding::Sign),
                Binding::Power => (Binding::Atom, Binding::Atom),
                _ if operands[0].binding == binding && binding != Binding::Comparison => {
                    (binding, Binding::Sum)
                }
                _ => (Binding::Sum, Binding::Sum),
            };
            (binding, format!("{} {symbol} {}", operands[0].within(left), operands[1].within(right)))
        }
        (op, None) => (Binding::Atom, format!("{}({})", op.call().unwrap_or_default(), list())),
    };
    Phrase { text, binding, depth: operands.iter().map(|it| it.depth + 1).max().unwrap_or(0) }
}

/// A part that is used twice is named first, as in `x0 = key - query; x0 * x0`.
fn text_of(nodes: &[Node]) -> String {
    let mut uses = vec![0; nodes.len()];
    nodes.iter().flat_map(|it| &it.operands).for_each(|&it| uses[it] += 1);
    let (mut phrases, mut statements) = (Vec::with_capacity(nodes.len()), Vec::new());
    for (node, uses) in nodes.iter().zip(uses) {
        let mut phrase = phrase_of(node, &phrases);
        if uses > 1 && phrase.depth > 0 || uses > 0 && phrase.depth >= DEEPEST {
            let name = format!("x{}", statements.len());
            statements.push(format!("{name} = {}", phrase.text));
            phrase = Phrase { text: name, binding: Binding::Atom, depth: 0 };
        }
        phrases.push(phrase);
    }
    statements.extend(phrases.pop().map(|it| it.text));
    statements.join("; ")
}

impl fmt::Display for Expr {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&text_of(&self.0))
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "`{self}`")
    }
}
