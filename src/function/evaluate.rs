//! A call's functions on the CPU. Floats that follow from the score are `f64`. The others are `f32`, whose
//! roundings decide where a comparison turns.

use super::{
    Functions, Scalar, Table,
    graph::{Id, Op, Variable, needed_by},
    typed::Type,
};

unsafe extern "C" {
    /// The standard library's is not stable yet.
    safe fn erf(x: f64) -> f64;
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    pub batch: u32,
    pub head: u32,
    pub query: u32,
    pub key: u32,
    pub queries: u32,
    pub keys: u32,
}

/// Only the field of its node's type counts. A truth is 0 or 1.
#[derive(Clone, Copy, Default)]
struct Value {
    whole: i64,
    real: f64,
}

/// A score after its function.
#[derive(Debug)]
pub struct Evaluated {
    pub score: f64,
    pub slope: f64,
    /// For each load from a trained table: which that is, its index, and the derivative by it.
    pub terms: Vec<(usize, [u32; 4], f64)>,
}

/// `load` gives an element of a table, at an index of four axes that is within it.
pub struct Evaluator<'a, Load> {
    functions: &'a Functions,
    tables: &'a [Table],
    numbers: &'a [Scalar],
    load: Load,
    /// Of the score function with its derivatives, and of the mask function.
    orders: [Vec<Id>; 2],
    values: Vec<Value>,
}

impl<'a, Load: Fn(usize, [u32; 4]) -> f32> Evaluator<'a, Load> {
    pub fn new(functions: &'a Functions, tables: &'a [Table], numbers: &'a [Scalar], load: Load) -> Self {
        let Functions { graph, score, slope, terms, keep, .. } = functions;
        let of_score = score.iter().chain(slope).chain(terms.as_flattened()).copied();
        let orders = [needed_by(graph.nodes(), of_score), needed_by(graph.nodes(), *keep)];
        Self { functions, tables, numbers, load, orders, values: vec![Value::default(); graph.nodes().len()] }
    }

    pub fn keeps(&mut self, at: Position) -> bool {
        self.run(1, at, 0.0);
        self.functions.keep.is_none_or(|it| self.values[it].whole != 0)
    }

    pub fn score(&mut self, at: Position, score: f64) -> Evaluated {
        self.run(0, at, score);
        let term = |&[load, slope]: &[Id; 2]| match self.functions.graph.nodes()[load].op {
            Op::Table(place) => (place, self.index(place, load), self.values[slope].real),
            op => unreachable!("{op:?} is no load"),
        };
        Evaluated {
            score: self.functions.score.map_or(score, |it| self.values[it].real),
            slope: self.functions.slope.map_or(1.0, |it| self.values[it].real),
            terms: self.functions.terms.iter().map(term).collect(),
        }
    }

    fn run(&mut self, order: usize, at: Position, score: f64) {
        let graph = &self.functions.graph;
        for &id in &self.orders[order] {
            let Value { whole, real } = self.value(id, at, score);
            self.values[id] = Value {
                whole: if graph.types[id] == Type::Int { (whole as i32).into() } else { whole },
                real: if graph.reads(id, Variable::Score) { real } else { (real as f32).into() },
            };
        }
    }

    fn index(&self, place: usize, load: Id) -> [u32; 4] {
        let (sizes, given) = (self.tables[place].sizes(), &self.functions.graph.nodes()[load].operands);
        std::array::from_fn(|axis| {
            let (index, size) = (
                (axis + given.len()).checked_sub(4).map_or(0, |it| self.values[given[it]].whole),
                i64::from(sizes[axis]),
            );
            if (-size..size).contains(&index) { index.rem_euclid(size) as u32 } else { sizes[axis] - 1 }
        })
    }

    fn value(&self, id: Id, at: Position, score: f64) -> Value {
        let graph = &self.functions.graph;
        let (node, own) = (&graph.nodes()[id], graph.types[id]);
        let operand = |place: usize| node.operands.get(place).map_or(Value::default(), |&it| self.values[it]);
        let both = |real: f64| Value { whole: real as i64, real };
        let whole = |whole: i64| Value { whole, real: whole as f64 };
        let taken = node.operands.first().map(|&it| graph.types[it]);
        match node.op {
            Op::Variable(variable) => {
                let Position { batch, head, query, key, queries, keys } = at;
                let positions = [batch, head, query, key, queries, keys].map(f64::from);
                both((variable as usize).checked_sub(1).map_or(score, |it| positions[it]))
            }
            Op::Bool(value) => whole(value.into()),
            Op::Int(value) => whole(value),
            Op::Float(bits) => both(f32::from_bits(bits).into()),
            Op::Number(place) => match self.numbers[place] {
                Scalar::Int(value) => whole(value.into()),
                Scalar::Float(value) => both(value.0.into()),
            },
            Op::Table(place) => both((self.load)(place, self.index(place, id)).into()),
            Op::Where => operand(if operand(0).whole != 0 { 1 } else { 2 }),
            Op::ToInt if taken == Some(Type::Float) => whole((operand(0).real as i32).into()),
            op if taken == Some(Type::Float) => both(of_floats(op, operand(0).real, operand(1).real)),
            op => whole(of_integers(op, operand(0).whole, operand(1).whole, own)),
        }
    }
}

fn compared<T: PartialOrd>(op: Op, x: T, y: T) -> bool {
    match op {
        Op::Less => x < y,
        Op::AtMost => x <= y,
        Op::Greater => x > y,
        Op::AtLeast => x >= y,
        Op::Equal => x == y,
        Op::Unequal | Op::ToBool => x != y,
        _ => unreachable!("{op:?} does not take such operands"),
    }
}

fn of_floats(op: Op, x: f64, y: f64) -> f64 {
    match op {
        Op::Neg => -x,
        Op::Abs => x.abs(),
        Op::Floor => x.floor(),
        Op::Ceil => x.ceil(),
        Op::Tanh => x.tanh(),
        Op::Exp => x.exp(),
        Op::Exp2 => x.exp2(),
        Op::Expm1 => x.exp_m1(),
        Op::Log => x.ln(),
        Op::Log1p => x.ln_1p(),
        Op::Log2 => x.log2(),
        Op::Sqrt => x.sqrt(),
        Op::Sin => x.sin(),
        Op::Cos => x.cos(),
        Op::Erf => erf(x),
        Op::ToLong => x,
        Op::Add => x + y,
        Op::Sub => x - y,
        Op::Mul => x * y,
        Op::Div => x / y,
        Op::Fmod => x % y,
        Op::Pow => x.powf(y),
        Op::Min | Op::Max if x.is_nan() || y.is_nan() => f64::NAN,
        Op::Min => x.min(y),
        Op::Max => x.max(y),
        _ => compared(op, x, y).into(),
    }
}

fn of_integers(op: Op, x: i64, y: i64, own: Type) -> i64 {
    let bits = if own == Type::Long { 64 } else { 32 };
    let is_cut = || x.wrapping_rem(y) != 0 && (x < 0) != (y < 0);
    match op {
        Op::Neg => x.wrapping_neg(),
        Op::Not if own == Type::Bool => 1 - x,
        Op::Not => !x,
        Op::Abs => x.wrapping_abs(),
        Op::ToInt | Op::ToLong | Op::ToFloat => x,
        Op::Add => x.wrapping_add(y),
        Op::Sub => x.wrapping_sub(y),
        Op::Mul => x.wrapping_mul(y),
        Op::FloorDiv | Op::Rem if y == 0 => 0,
        Op::FloorDiv => x.wrapping_div(y) - i64::from(is_cut()),
        Op::Rem => x.wrapping_rem(y) + if is_cut() { y } else { 0 },
        Op::And => x & y,
        Op::Or => x | y,
        Op::Xor => x ^ y,
        Op::Shl if (0..bits).contains(&y) => x << y,
        Op::Shl => 0,
        Op::Shr => x >> if (0..bits).contains(&y) { y } else { 63 },
        Op::Min => x.min(y),
        Op::Max => x.max(y),
        _ => compared(op, x, y).into(),
    }
}
