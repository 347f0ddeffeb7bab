//! Expressions, as Rust builds them.

use std::ops;

use super::graph::{Graph, Id, Node, Op, Variable};

/// A [score](crate::ProblemBuilder::score) or [mask](crate::ProblemBuilder::keep) function. Build it with the
/// operators and these methods, or parse it. Types and results are those that PyTorch would give: `/` makes a
/// float, and `%` has the sign of its divisor.
///
/// ```
/// use sdpa_tune::Expr;
///
/// let built = Expr::score() + Expr::table(0, [Expr::head()]) * (Expr::key() - Expr::query());
/// assert_eq!(built, "s + table0[h] * (j - i)".parse()?);
/// assert_eq!(built.to_string(), "score + table0[head] * (key - query)");
/// # Ok::<(), sdpa_tune::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
#[must_use]
pub struct Expr(
    /// From the left, each after its operands. The last is the result.
    pub(super) Vec<Node>,
);

macro_rules! variables {
    ($($(#[$doc:meta])* $name:ident $variant:ident;)*) => {
        $($(#[$doc])* pub fn $name() -> Self {
            Self::apply(Op::Variable(Variable::$variant), [])
        })*
    };
}

macro_rules! methods {
    ($($(#[$doc:meta])* $name:ident($($other:ident),*) $op:ident;)*) => {
        $($(#[$doc])* pub fn $name(self $(, $other: impl Into<Self>)*) -> Self {
            Self::apply(Op::$op, [self $(, $other.into())*])
        })*
    };
}

impl Expr {
    variables! {
        /// After the scale and any softcap. Only a score function has it.
        score Score;
        /// The batch entry, or the sequence of a packed batch.
        batch Batch;
        /// The head of the query.
        head Head;
        /// The query's position within its sequence.
        query Query;
        /// The key's position within its sequence.
        key Key;
        /// How many queries the sequence has.
        queries Queries;
        /// How many keys the sequence has.
        keys Keys;
    }

    /// One of the call's [numbers](crate::ProblemBuilder::number), counted from 0.
    pub fn number(place: usize) -> Self {
        Self::apply(Op::Number(place), [])
    }

    /// An element of one of the call's [tables](crate::ProblemBuilder::table), counted from 0. A negative index
    /// counts from the end, and any that is still out of range reads the last element of its axis.
    pub fn table(place: usize, indices: impl IntoIterator<Item = Self>) -> Self {
        Self::apply(Op::Table(place), indices)
    }

    methods! {
        /// Its magnitude.
        abs() Abs;
        /// Rounded down.
        floor() Floor;
        /// Rounded up.
        ceil() Ceil;
        /// The hyperbolic tangent.
        tanh() Tanh;
        /// e to this power.
        exp() Exp;
        /// 2 to this power.
        exp2() Exp2;
        /// e to this power, less 1.
        exp_m1() Expm1;
        /// The natural logarithm of 1 more than this.
        log_1p() Log1p;
        /// The natural logarithm.
        log() Log;
        /// The logarithm to base 2.
        log2() Log2;
        /// The square root.
        sqrt() Sqrt;
        /// The sine.
        sin() Sin;
        /// The cosine.
        cos() Cos;
        /// The error function.
        erf() Erf;
        /// Whether it is not 0.
        bool() ToBool;
        /// As an integer of 32 bits. A float is rounded towards 0.
        int() ToInt;
        /// As an integer of 64 bits.
        long() ToLong;
        /// As a float of 32 bits.
        float() ToFloat;
        /// The quotient, rounded down.
        floor_div(divisor) FloorDiv;
        /// To this power.
        pow(exponent) Pow;
        /// The lesser, or NaN if either is.
        min(other) Min;
        /// The greater, or NaN if either is.
        max(other) Max;
        /// `<`
        less_than(other) Less;
        /// `<=`
        at_most(other) AtMost;
        /// `>`
        greater_than(other) Greater;
        /// `>=`
        at_least(other) AtLeast;
        /// `==`
        equals(other) Equal;
        /// `!=`
        differs_from(other) Unequal;
        /// `then` where this is true, and `otherwise` elsewhere.
        select(then, otherwise) Where;
    }

    /// Held within these bounds.
    pub fn clamp(self, low: impl Into<Self>, high: impl Into<Self>) -> Self {
        self.max(low).min(high)
    }

    pub(super) fn apply(op: Op, operands: impl IntoIterator<Item = Self>) -> Self {
        let mut graph = Graph::default();
        let operands: Vec<_> = operands.into_iter().map(|it| graph.add_all(&it.0)).collect();
        graph.add(op, &operands);
        Self(graph.nodes)
    }

    /// One node of a graph, with all that it uses.
    pub(super) fn part(nodes: &[Node], id: Id) -> Self {
        fn copy(nodes: &[Node], id: Id, to: &mut Graph, copies: &mut [Option<Id>]) -> Id {
            if let Some(known) = copies[id] {
                return known;
            }
            let operands: Vec<_> = nodes[id].operands.iter().map(|&it| copy(nodes, it, to, copies)).collect();
            *copies[id].insert(to.add(nodes[id].op, &operands))
        }
        let mut graph = Graph::default();
        copy(nodes, id, &mut graph, &mut vec![None; nodes.len()]);
        Self(graph.nodes)
    }
}

macro_rules! literals {
    ($($type:ty => $op:expr;)*) => {
        $(impl From<$type> for Expr {
            fn from(value: $type) -> Self {
                Self::apply($op(value.into()), [])
            }
        })*
    };
}

literals! {
    bool => Op::Bool;
    i32 => Op::Int;
    i64 => Op::Int;
    f32 => Op::float;
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident;)*) => {
        $(impl<Other: Into<Expr>> ops::$name<Other> for Expr {
            type Output = Self;

            fn $method(self, other: Other) -> Self {
                Self::apply(Op::$op, [self, other.into()])
            }
        })*
    };
}

operators! {
    Add add Add;
    Sub sub Sub;
    Mul mul Mul;
    Div div Div;
    Rem rem Rem;
    BitAnd bitand And;
    BitOr bitor Or;
    BitXor bitxor Xor;
    Shl shl Shl;
    Shr shr Shr;
}

impl ops::Neg for Expr {
    type Output = Self;

    fn neg(self) -> Self {
        Self::apply(Op::Neg, [self])
    }
}

impl ops::Not for Expr {
    type Output = Self;

    fn not(self) -> Self {
        Self::apply(Op::Not, [self])
    }
}
