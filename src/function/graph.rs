//! The operations, and a list of them in which each stands once.

use foldhash::HashMap;

/// The place of a node in its graph. Operands come before what uses them.
pub type Id = usize;

/// Of one expression.
pub const MOST_NODES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Variable {
    Score,
    Batch,
    Head,
    Query,
    Key,
    Queries,
    Keys,
}

impl Variable {
    /// Each with its name, and the letter that may stand for it.
    pub(super) const ALL: [(Self, &str, Option<&str>); 7] = [
        (Self::Score, "score", Some("s")),
        (Self::Batch, "batch", Some("b")),
        (Self::Head, "head", Some("h")),
        (Self::Query, "query", Some("i")),
        (Self::Key, "key", Some("j")),
        (Self::Queries, "queries", None),
        (Self::Keys, "keys", None),
    ];

    pub(super) fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Variable(Variable),
    Bool(bool),
    Int(i64),
    /// Its bits.
    Float(u32),
    Number(usize),
    /// Its operands are the indices.
    Table(usize),
    Neg,
    Not,
    Abs,
    Floor,
    Ceil,
    Tanh,
    Exp,
    Exp2,
    Expm1,
    Log,
    Log2,
    Log1p,
    Sqrt,
    Sin,
    Cos,
    Erf,
    ToBool,
    ToInt,
    ToLong,
    ToFloat,
    Add,
    Sub,
    Mul,
    Div,
    FloorDiv,
    Rem,
    /// The exact remainder of floats, with the sign of the dividend. No text has it.
    Fmod,
    Pow,
    And,
    Or,
    Xor,
    Shl,
    Shr,
    Less,
    AtMost,
    Greater,
    AtLeast,
    Equal,
    Unequal,
    Min,
    Max,
    Where,
}

/// How tightly an operator binds, as in Python.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Binding {
    WordOr,
    WordAnd,
    WordNot,
    Comparison,
    Or,
    Xor,
    And,
    Shift,
    Sum,
    Product,
    Sign,
    Power,
    Atom,
}

impl Op {
    /// A symbol comes before any that it starts with.
    pub const INFIX: [(&str, Self, Binding); 18] = [
        ("**", Self::Pow, Binding::Power),
        ("//", Self::FloorDiv, Binding::Product),
        ("<<", Self::Shl, Binding::Shift),
        (">>", Self::Shr, Binding::Shift),
        ("<=", Self::AtMost, Binding::Comparison),
        (">=", Self::AtLeast, Binding::Comparison),
        ("==", Self::Equal, Binding::Comparison),
        ("!=", Self::Unequal, Binding::Comparison),
        ("<", Self::Less, Binding::Comparison),
        (">", Self::Greater, Binding::Comparison),
        ("+", Self::Add, Binding::Sum),
        ("-", Self::Sub, Binding::Sum),
        ("*", Self::Mul, Binding::Product),
        ("/", Self::Div, Binding::Product),
        ("%", Self::Rem, Binding::Product),
        ("&", Self::And, Binding::And),
        ("|", Self::Or, Binding::Or),
        ("^", Self::Xor, Binding::Xor),
    ];

    /// With the number of their operands.
    pub const CALLS: [(&str, Self, usize); 21] = [
        ("abs", Self::Abs, 1),
        ("floor", Self::Floor, 1),
        ("ceil", Self::Ceil, 1),
        ("tanh", Self::Tanh, 1),
        ("exp", Self::Exp, 1),
        ("exp2", Self::Exp2, 1),
        ("expm1", Self::Expm1, 1),
        ("log", Self::Log, 1),
        ("log2", Self::Log2, 1),
        ("log1p", Self::Log1p, 1),
        ("sqrt", Self::Sqrt, 1),
        ("sin", Self::Sin, 1),
        ("cos", Self::Cos, 1),
        ("erf", Self::Erf, 1),
        ("bool", Self::ToBool, 1),
        ("int", Self::ToInt, 1),
        ("long", Self::ToLong, 1),
        ("float", Self::ToFloat, 1),
        ("min", Self::Min, 2),
        ("max", Self::Max, 2),
        ("where", Self::Where, 3),
    ];

    /// All NaNs are one.
    pub fn float(value: f32) -> Self {
        Self::Float(if value.is_nan() { f32::NAN } else { value }.to_bits())
    }

    pub fn infix(self) -> Option<(&'static str, Binding)> {
        Self::INFIX.iter().find(|it| it.1 == self).map(|&(symbol, _, binding)| (symbol, binding))
    }

    pub fn call(self) -> Option<&'static str> {
        Self::CALLS.iter().find(|it| it.1 == self).map(|it| it.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub op: Op,
    pub operands: Vec<Id>,
}

#[derive(Debug, Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    places: HashMap<Node, Id>,
}

impl Graph {
    pub fn add(&mut self, op: Op, operands: &[Id]) -> Id {
        *self.places.entry(Node { op, operands: operands.to_vec() }).or_insert_with_key(|node| {
            self.nodes.push(node.clone());
            self.nodes.len() - 1
        })
    }

    /// Adds those of another graph, and returns the place of the last.
    pub fn add_all(&mut self, nodes: &[Node]) -> Id {
        let mut places: Vec<Id> = Vec::with_capacity(nodes.len());
        for node in nodes {
            let operands: Vec<_> = node.operands.iter().map(|&it| places[it]).collect();
            places.push(self.add(node.op, &operands));
        }
        places[nodes.len() - 1]
    }
}

/// These nodes and all that they use, in order.
pub fn needed_by(nodes: &[Node], results: impl IntoIterator<Item = Id>) -> Vec<Id> {
    let mut is_needed = vec![false; nodes.len()];
    results.into_iter().for_each(|it| is_needed[it] = true);
    for (id, node) in nodes.iter().enumerate().rev() {
        if is_needed[id] {
            node.operands.iter().for_each(|&it| is_needed[it] = true);
        }
    }
    (0..nodes.len()).filter(|&id| is_needed[id]).collect()
}
