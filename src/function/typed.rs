//! A call's functions with their types, in operations whose operands agree.

use std::{
    collections::HashMap,
    sync::{LazyLock, Mutex},
};

use super::{
    Code, Expr, Function, Scalar, Table, cuda,
    graph::{Graph, Id, MOST_NODES, Node, Op, Variable, needed_by},
};
use crate::{
    error::{Result, ensure, error},
    problem::DType,
    threads::lock,
};

/// Each holds the values of those before it, and an operation has the highest of its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Type {
    Bool,
    Int,
    Long,
    Float,
}

/// All that kernels know of a call's functions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Signature {
    pub score: Option<Function>,
    pub keep: Option<Function>,
    /// Less their sizes and values.
    pub tables: Vec<Table>,
    pub numbers: Vec<Scalar>,
    /// The tables that get a gradient.
    pub trained: Vec<usize>,
}

#[derive(Debug)]
pub struct Functions {
    pub(super) graph: Typed,
    pub(super) score: Option<Id>,
    /// The derivative by the score, unless it is 1.
    pub(super) slope: Option<Id>,
    /// Each load from a trained table, with the derivative by it.
    pub(super) terms: Vec<[Id; 2]>,
    pub(super) keep: Option<Id>,
    code: [String; 4],
}

impl Functions {
    pub fn of(signature: Signature) -> Result<&'static Self> {
        static KNOWN: LazyLock<Mutex<HashMap<Signature, &Functions>>> = LazyLock::new(Mutex::default);
        let mut known = lock(&KNOWN);
        if let Some(functions) = known.get(&signature) {
            return Ok(functions);
        }
        let functions = Box::leak(Box::new(Self::new(signature.clone())?));
        Ok(known.entry(signature).or_insert(functions))
    }

    fn new(signature: Signature) -> Result<Self> {
        let (given_score, given_keep) = (signature.score, signature.keep);
        let mut graph = Typed { signature, graph: Graph::default(), types: Vec::new(), reads: Vec::new() };
        let mut lower = |name, function: Option<Function>| {
            let lowered = function.map(|it| graph.lower(it.expr())).transpose();
            lowered.map_err(|cause| cause.about(format!("in `{name}`")))
        };
        let (score, keep) = (lower("score", given_score)?, lower("keep", given_keep)?);
        if let Some((keep, text)) = keep.zip(given_keep) {
            let is_sound = graph.types[keep] == Type::Bool && !graph.reads(keep, Variable::Score);
            ensure!(
                is_sound,
                Invalid,
                "`keep` is `{text}`; make it true or false, as a comparison is, and leave the score out"
            );
        }
        let score = score.map(|it| graph.cast(it, Type::Float));
        let slope = score.and_then(|result| {
            let source = graph.add(Op::Variable(Variable::Score), &[]);
            let slope = graph.derivative(result, source).unwrap_or_else(|| graph.float(0.0));
            (slope != graph.float(1.0)).then_some(slope)
        });
        let is_trained =
            |&id: &Id| matches!(graph.nodes()[id].op, Op::Table(it) if graph.signature.trained.contains(&it));
        let loads: Vec<_> = needed_by(graph.nodes(), score).into_iter().filter(is_trained).collect();
        let terms =
            loads.into_iter().filter_map(|load| Some([load, graph.derivative(score?, load)?])).collect();
        let functions = Self { graph, score, slope, terms, keep, code: Default::default() };
        Ok(Self { code: cuda::bodies(&functions), ..functions })
    }

    /// The bodies of the score function, its slope, the gradients of its tables, and the mask function.
    pub fn code(&'static self) -> [Option<Code>; 4] {
        self.code.each_ref().map(|it| (!it.is_empty()).then_some(Code(it)))
    }

    /// How much code the score function and the mask function make, in plain operations.
    pub fn sizes(&self) -> [usize; 2] {
        let size =
            |result| needed_by(self.graph.nodes(), result).into_iter().map(|it| self.graph.size_of(it)).sum();
        [self.score, self.keep].map(size)
    }

    /// How many loads add to the gradient of a table.
    pub fn terms(&self) -> usize {
        self.terms.len()
    }

    pub fn keep_reads(&self, variable: Variable) -> bool {
        self.keep.is_some_and(|it| self.graph.reads(it, variable))
    }

    /// Whether an integer of 32 bits is divided by this number, for which kernels want its reciprocal.
    pub fn divides_by(&self, number: usize) -> bool {
        (0..self.graph.nodes().len()).any(|id| self.graph.divisor_of(id) == Some(number))
    }
}

#[derive(Debug)]
pub(super) struct Typed {
    pub signature: Signature,
    graph: Graph,
    pub types: Vec<Type>,
    /// A bit for each variable that a node depends on.
    reads: Vec<u8>,
}

impl Typed {
    pub fn nodes(&self) -> &[Node] {
        &self.graph.nodes
    }

    pub fn reads(&self, id: Id, variable: Variable) -> bool {
        self.reads[id] & 1 << variable as u8 != 0
    }

    pub fn divisor_of(&self, id: Id) -> Option<usize> {
        let Node { op: Op::FloorDiv | Op::Rem, operands } = &self.nodes()[id] else { return None };
        let Op::Number(number) = self.nodes()[operands[1]].op else { return None };
        Some(number)
    }

    /// Judged by compile times, on which branches and loops weigh most.
    fn size_of(&self, id: Id) -> usize {
        let Node { op, operands } = &self.nodes()[id];
        let is_by_constant = || matches!(self.nodes()[operands[1]].op, Op::Int(_) | Op::Number(_));
        let varies =
            [Variable::Score, Variable::Query, Variable::Key].into_iter().any(|it| self.reads(id, it));
        match op {
            _ if !varies => usize::from(!operands.is_empty()),
            Op::FloorDiv | Op::Rem if is_by_constant() => 3,
            Op::FloorDiv | Op::Rem | Op::Fmod | Op::Pow | Op::Sin | Op::Cos => 80,
            Op::Div if !self.reads(id, Variable::Score) => 34,
            Op::Log | Op::Log2 | Op::Log1p | Op::Expm1 | Op::Erf => 24,
            Op::Tanh | Op::Exp | Op::Exp2 | Op::Sqrt | Op::Table(_) => 6,
            _ => usize::from(!operands.is_empty()),
        }
    }

    /// The operands must have the types that it takes.
    pub fn add(&mut self, op: Op, operands: &[Id]) -> Id {
        let id = self.graph.add(op, operands);
        if id == self.types.len() {
            let own = if let Op::Variable(variable) = op { 1 << variable as u8 } else { 0 };
            self.reads.push(operands.iter().fold(own, |all, &it| all | self.reads[it]));
            self.types.push(self.type_of(op, operands));
        }
        id
    }

    pub fn float(&mut self, value: f32) -> Id {
        self.add(Op::float(value), &[])
    }

    fn type_of(&self, op: Op, operands: &[Id]) -> Type {
        match op {
            Op::Variable(Variable::Score) | Op::Float(_) | Op::ToFloat => Type::Float,
            Op::Int(value) if i32::try_from(value).is_err() => Type::Long,
            Op::ToLong => Type::Long,
            Op::Number(place) if matches!(self.signature.numbers[place], Scalar::Float(_)) => Type::Float,
            Op::Variable(_) | Op::Int(_) | Op::Number(_) | Op::ToInt => Type::Int,
            Op::Table(place) => match self.signature.tables[place].dtype {
                DType::Bool => Type::Bool,
                DType::I32 => Type::Int,
                DType::I64 => Type::Long,
                _ => Type::Float,
            },
            Op::Bool(_) | Op::ToBool => Type::Bool,
            Op::Less | Op::AtMost | Op::Greater | Op::AtLeast | Op::Equal | Op::Unequal => Type::Bool,
            _ => self.types[operands[operands.len() - 1]],
        }
    }

    fn cast(&mut self, id: Id, to: Type) -> Id {
        match (self.nodes()[id].op, to) {
            _ if self.types[id] == to => id,
            (Op::Int(value), Type::Float) => self.float(value as f32),
            _ => self.add([Op::ToBool, Op::ToInt, Op::ToLong, Op::ToFloat][to as usize], &[id]),
        }
    }

    /// On operands that are all cast to one type.
    fn add_as(&mut self, op: Op, operands: &[Id], common: Type) -> Id {
        let operands: Vec<_> = operands.iter().map(|&it| self.cast(it, common)).collect();
        self.add(op, &operands)
    }

    fn lower(&mut self, expr: &Expr) -> Result<Id> {
        let count = expr.0.len();
        ensure!(
            count <= MOST_NODES,
            Unsupported,
            "it has {count} operations, and the most is {MOST_NODES}; put a part in a table"
        );
        let mut places: Vec<Id> = Vec::with_capacity(count);
        for (id, node) in expr.0.iter().enumerate() {
            let operands: Vec<_> = node.operands.iter().map(|&it| places[it]).collect();
            let refusal = |cause| error!(Invalid, "`{}` {cause}", Expr::part(&expr.0, id));
            places.push(self.lower_node(node.op, &operands).map_err(refusal)?);
        }
        Ok(places[count - 1])
    }

    fn lower_node(&mut self, op: Op, operands: &[Id]) -> Result<Id, String> {
        let values = if op == Op::Where { &operands[1..] } else { operands };
        let common = values.iter().map(|&it| self.types[it]).max().unwrap_or(Type::Bool);
        let numeric = common.max(Type::Int);
        Ok(match op {
            Op::Number(place) if place >= self.signature.numbers.len() => {
                return Err(format!(
                    "is not among the call's {} numbers; add it",
                    self.signature.numbers.len()
                ));
            }
            Op::Table(place) => return self.lower_load(place, operands),
            Op::Variable(_) | Op::Bool(_) | Op::Int(_) | Op::Float(_) | Op::Number(_) => self.add(op, &[]),
            Op::ToBool => self.cast(operands[0], Type::Bool),
            Op::ToInt => self.cast(operands[0], Type::Int),
            Op::ToLong => self.cast(operands[0], Type::Long),
            Op::ToFloat => self.cast(operands[0], Type::Float),
            Op::Floor | Op::Ceil if common != Type::Float => operands[0],
            Op::Not | Op::And | Op::Or | Op::Xor | Op::Shl | Op::Shr if common == Type::Float => {
                return Err("works on bits, and is given a float; compare it, or take its `int`".to_owned());
            }
            Op::Not | Op::And | Op::Or | Op::Xor | Op::Equal | Op::Unequal => {
                self.add_as(op, operands, common)
            }
            Op::Add | Op::Max if common == Type::Bool => self.add(Op::Or, operands),
            Op::Mul | Op::Min if common == Type::Bool => self.add(Op::And, operands),
            Op::FloorDiv | Op::Rem if common == Type::Float => {
                let [x, y] = [0, 1].map(|it| self.cast(operands[it], common));
                self.lower_float_division(op, x, y)
            }
            Op::Pow => return self.lower_power(operands[0], operands[1], numeric),
            Op::Where => {
                let condition = self.cast(operands[0], Type::Bool);
                let [then, otherwise] = [1, 2].map(|it| self.cast(operands[it], common));
                self.add(op, &[condition, then, otherwise])
            }
            Op::Div
            | Op::Tanh
            | Op::Exp
            | Op::Exp2
            | Op::Expm1
            | Op::Log
            | Op::Log1p
            | Op::Log2
            | Op::Sqrt
            | Op::Sin
            | Op::Cos
            | Op::Erf => self.add_as(op, operands, Type::Float),
            _ => self.add_as(op, operands, numeric),
        })
    }

    /// From the exact remainder, as a rounded quotient may land on the next whole number.
    fn lower_float_division(&mut self, op: Op, x: Id, y: Id) -> Id {
        let (rest, [zero, half]) = (self.add(Op::Fmod, &[x, y]), [0.0, 0.5].map(|it| self.float(it)));
        let [is_below, is_above] = [Op::Less, Op::Greater].map(|it| self.add(it, &[rest, zero]));
        let is_divisor_negative = self.add(Op::Less, &[y, zero]);
        let is_cut = self.add(Op::Where, &[is_divisor_negative, is_above, is_below]);
        if op == Op::Rem {
            let wrapped = self.add(Op::Add, &[rest, y]);
            return self.add(Op::Where, &[is_cut, wrapped, rest]);
        }
        let steps = [(Op::Sub, rest), (Op::Div, y), (Op::Add, half)];
        let nearly = steps.into_iter().fold(x, |value, (op, operand)| self.add(op, &[value, operand]));
        let whole = self.add(Op::Floor, &[nearly]);
        self.add_as(Op::Sub, &[whole, is_cut], Type::Float)
    }

    fn lower_load(&mut self, place: usize, indices: &[Id]) -> Result<Id, String> {
        let count = self.signature.tables.len();
        let table = self
            .signature
            .tables
            .get(place)
            .ok_or(format!("is not among the call's {count} tables; add it"))?;
        if table.shape.len() != indices.len() {
            return Err(format!(
                "has {} indices for {} axes; give one for each",
                indices.len(),
                table.shape.len()
            ));
        }
        let narrowed = |&index: &Id| match self.types[index] {
            Type::Int => Ok(index),
            Type::Long => {
                let [low, high] = [i32::MIN, i32::MAX].map(|it| self.add(Op::Int(it.into()), &[]));
                let raised = self.add_as(Op::Max, &[index, low], Type::Long);
                let held = self.add_as(Op::Min, &[raised, high], Type::Long);
                Ok(self.cast(held, Type::Int))
            }
            _ => Err("has an index that is no integer; take its `int`".to_owned()),
        };
        let indices = indices.iter().map(narrowed).collect::<Result<Vec<_>, _>>()?;
        Ok(self.add(Op::Table(place), &indices))
    }

    fn lower_power(&mut self, base: Id, exponent: Id, common: Type) -> Result<Id, String> {
        let literal = match self.nodes()[exponent].op {
            Op::Int(value) => Some(value as f32),
            Op::Float(bits) => Some(f32::from_bits(bits)),
            _ => None,
        };
        match literal {
            Some(0.5) => Ok(self.add_as(Op::Sqrt, &[base], common)),
            Some(count @ 1.0..=8.0) if count.fract() == 0.0 => {
                let base = self.cast(base, common);
                Ok((1..count as u32).fold(base, |power, _| self.add(Op::Mul, &[power, base])))
            }
            _ if common == Type::Float => Ok(self.add_as(Op::Pow, &[base, exponent], common)),
            _ => Err("is a power of integers; give an exponent from 1 to 8, or a `float` base".to_owned()),
        }
    }
}
