//! A call's functions as CUDA, on the helpers of `templates/attention/operations.cuh`.
//!
//! It is written from the typed graph alone, so none of a user's text reaches it.

use super::{
    Functions,
    graph::{Id, Node, Op, Variable, needed_by},
    typed::{Type, Typed},
};
use crate::{problem::Operand, render::type_name};

/// The statements of a function. Only this module makes any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Code(pub(super) &'static str);

impl Code {
    pub fn as_str(self) -> &'static str {
        self.0
    }
}

/// For [`Functions::code`]. One that the call lacks is empty.
pub(super) fn bodies(Functions { graph, score, slope, terms, keep, .. }: &Functions) -> [String; 4] {
    let returning = |result: &Option<Id>| {
        result.map_or_else(String::new, |it| body(graph, &[it], [format!("return {};", name(graph, it))]))
    };
    let adding = terms.iter().enumerate().map(|(run, &[load, slope])| {
        let (place, index) = indexed(graph, load);
        let address = format!("p.{} + 4 * dense_place({index})", Operand::TABLE_GRADS[place].name());
        format!("runs.add({run}, {address}, grad * {});", name(graph, slope))
    });
    let indices =
        terms.iter().flat_map(|&[load, slope]| graph.nodes()[load].operands.iter().copied().chain([slope]));
    [returning(score), returning(slope), body(graph, &Vec::from_iter(indices), adding), returning(keep)]
}

fn body(graph: &Typed, results: &[Id], last: impl IntoIterator<Item = String>) -> String {
    let computed =
        needed_by(graph.nodes(), results.iter().copied()).into_iter().filter(|&id| !is_leaf(graph, id));
    let statement = |id: Id| {
        let kind = ["bool", "int", "i64", "float"][graph.types[id] as usize];
        format!("const {kind} v{id} = {};", operation(graph, id))
    };
    computed.map(statement).chain(last).collect::<Vec<_>>().join("\n  ")
}

fn is_leaf(graph: &Typed, id: Id) -> bool {
    graph.nodes()[id].operands.is_empty() && !matches!(graph.nodes()[id].op, Op::Table(_))
}

fn name(graph: &Typed, id: Id) -> String {
    match graph.nodes()[id].op {
        Op::Variable(Variable::Score) => "score".to_owned(),
        Op::Variable(variable) => format!("at.{}", variable.name()),
        Op::Bool(value) => value.to_string(),
        Op::Int(value) if graph.types[id] == Type::Long => format!("i64({:#x}ull)", value as u64),
        Op::Int(value) if value == i64::from(i32::MIN) => "int(0x80000000u)".to_owned(),
        Op::Int(value) => value.to_string(),
        Op::Float(bits) if f32::from_bits(bits).is_finite() => format!("{:?}f", f32::from_bits(bits)),
        Op::Float(bits) => format!("as_float({bits:#x})"),
        Op::Number(place) => format!("p.number{place}"),
        _ => format!("v{id}"),
    }
}

/// A load's table, and its sizes and indices as arguments.
fn indexed(graph: &Typed, load: Id) -> (usize, String) {
    let Node { op: Op::Table(place), operands } = &graph.nodes()[load] else { unreachable!("it is a load") };
    let indices: Vec<_> = operands.iter().map(|&it| name(graph, it)).collect();
    let first_size = 4 * (place + 1) - indices.len();
    (*place, format!("Index<{}>(p.table_sizes + {first_size}, {{{}}})", indices.len(), indices.join(", ")))
}

fn operation(graph: &Typed, id: Id) -> String {
    let (Node { op, operands }, own) = (&graph.nodes()[id], graph.types[id]);
    let mut names: Vec<_> = operands.iter().map(|&it| name(graph, it)).collect();
    if let Some(number) = graph.divisor_of(id) {
        names[1] = format!("p.divisor{number}");
    }
    // What follows from the score is smooth, or has steps whose places no rounding decides exactly.
    let is_smooth = graph.reads(id, Variable::Score);
    if let Some(fused) = fused(graph, id).filter(|_| is_smooth) {
        return fused;
    }
    let helper = match (op, own) {
        (Op::Table(_), _) => {
            let (place, index) = indexed(graph, id);
            let dtype = type_name(graph.signature.tables[place].dtype);
            return format!("element<{dtype}>(p.{}, {index})", Operand::TABLES[place].name());
        }
        (Op::Where, _) => return format!("{} ? {} : {}", names[0], names[1], names[2]),
        (Op::Not, Type::Bool) => return format!("!{}", names[0]),
        (Op::Not, _) => return format!("~{}", names[0]),
        (Op::Neg, Type::Float) => return format!("-({})", names[0]),
        (Op::ToBool, _) => return format!("{} != 0", names[0]),
        (Op::Neg, _) => "wrapping_neg",
        (Op::Add, Type::Int | Type::Long) => "wrapping_add",
        (Op::Sub, Type::Int | Type::Long) => "wrapping_sub",
        (Op::Mul, Type::Int | Type::Long) => "wrapping_mul",
        (Op::Mul, _) => "rounded_product",
        (Op::Div, _) if is_smooth => "smooth_quotient",
        (Op::Div, _) => "rounded_quotient",
        (Op::Tanh, _) if is_smooth => "smooth_tanh",
        (Op::Exp, _) if is_smooth => "smooth_exp",
        (Op::FloorDiv, _) => "floor_div",
        (Op::Rem, _) => "floor_rem",
        (Op::Shl, _) => "shifted_left",
        (Op::Shr, _) => "shifted_right",
        (Op::Abs, Type::Float) => "fabsf",
        (Op::Abs, _) => "wrapping_abs",
        (Op::Min, Type::Float) => "min_or_nan",
        (Op::Max, Type::Float) => "max_or_nan",
        (Op::Min, _) => "min",
        (Op::Max, _) => "max",
        (Op::ToInt, _) => "converted<int>",
        (Op::ToLong, _) => "converted<i64>",
        (Op::ToFloat, _) => "float",
        (Op::Pow, _) => "powf",
        (Op::Fmod, _) => "fmodf",
        _ => {
            return match op.infix() {
                Some((symbol, _)) => format!("{} {symbol} {}", names[0], names[1]),
                None => format!("{}f({})", op.call().unwrap_or_default(), names[0]),
            };
        }
    };
    format!("{helper}({})", names.join(", "))
}

/// A sum with a product. The compiler is left no choice in this, so forward and backward round alike.
fn fused(graph: &Typed, id: Id) -> Option<String> {
    let Node { op: op @ (Op::Add | Op::Sub), operands } = &graph.nodes()[id] else { return None };
    let side = (0..2)
        .rev()
        .find(|&it| graph.nodes()[operands[it]].op == Op::Mul)
        .filter(|_| graph.types[id] == Type::Float)?;
    let factors = &graph.nodes()[operands[side]].operands;
    let signed = |id, is_second: bool| match name(graph, id) {
        name if is_second && *op == Op::Sub => format!("-({name})"),
        name => name,
    };
    let (first, addend) = (signed(factors[0], side == 1), signed(operands[1 - side], side == 0));
    Some(format!("fmaf({first}, {}, {addend})", name(graph, factors[1])))
}
