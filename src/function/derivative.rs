//! Differentiates a function by adding to its graph. `None` stands for 0.

use std::f32::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E};

use super::{
    graph::{Id, Node, Op, needed_by},
    typed::{Type, Typed},
};

impl Typed {
    /// Of `result`, by the value of the node `source`.
    pub fn derivative(&mut self, result: Id, source: Id) -> Option<Id> {
        let mut slopes = vec![None; self.nodes().len()];
        slopes[source] = Some(self.float(1.0));
        for id in needed_by(self.nodes(), [result]).into_iter().filter(|&it| it > source) {
            let Node { op, operands } = self.nodes()[id].clone();
            let inner: Vec<_> = operands.iter().map(|&it| slopes[it]).collect();
            if self.types[id] == Type::Float && inner.iter().any(Option::is_some) {
                slopes[id] = self.chain(id, op, &operands, &inner);
            }
        }
        slopes[result]
    }

    fn chain(&mut self, id: Id, op: Op, operands: &[Id], inner: &[Option<Id>]) -> Option<Id> {
        match op {
            Op::Where => Some(self.either(operands[0], inner[1], inner[2])),
            // At a tie it is the first operand's, as `clamp` has it.
            Op::Min | Op::Max => {
                let is_first = self.add(if op == Op::Min { Op::AtMost } else { Op::AtLeast }, operands);
                Some(self.either(is_first, inner[0], inner[1]))
            }
            Op::Floor | Op::Ceil => None,
            _ => {
                let term = |(place, slope): (usize, &Option<Id>)| {
                    let (slope, partial) = ((*slope)?, self.partial(id, op, operands, place));
                    let product = self.product(partial, slope);
                    // Where a branch is flat, as in `sqrt(max(0, x))`, an infinite partial must not count.
                    let may_be_infinite =
                        matches!(op, Op::Div | Op::Pow | Op::Sqrt | Op::Log | Op::Log2 | Op::Log1p);
                    let has_branch = || {
                        needed_by(self.nodes(), [slope]).iter().any(|&it| self.nodes()[it].op == Op::Where)
                    };
                    Some(if may_be_infinite && has_branch() {
                        self.unless_zero(slope, product)
                    } else {
                        product
                    })
                };
                let terms: Vec<_> = inner.iter().enumerate().filter_map(term).collect();
                terms.into_iter().reduce(|sum, term| self.add(Op::Add, &[sum, term]))
            }
        }
    }

    /// Of the node `own`, by its operand in `place`.
    fn partial(&mut self, own: Id, op: Op, operands: &[Id], place: usize) -> Id {
        let (x, y) = (operands[0], operands[operands.len() - 1]);
        let [zero, one, minus_one] = [0.0, 1.0, -1.0].map(|it| self.float(it));
        match (op, place) {
            (Op::Add, _) | (Op::Sub | Op::Fmod, 0) => one,
            (Op::Sub | Op::Neg, _) => minus_one,
            (Op::Mul, _) => operands[1 - place],
            (Op::Div, 0) => self.add(Op::Div, &[one, y]),
            (Op::Div, _) => self.then(Op::Div, &[own, y], Op::Neg),
            (Op::Fmod, _) => {
                let multiple = self.add(Op::Sub, &[own, x]);
                self.add(Op::Div, &[multiple, y])
            }
            (Op::Abs, _) => {
                let [is_above, is_below] = [Op::Greater, Op::Less].map(|it| self.add(it, &[x, zero]));
                let otherwise = self.add(Op::Where, &[is_below, minus_one, zero]);
                self.add(Op::Where, &[is_above, one, otherwise])
            }
            (Op::Tanh, _) => {
                let square = self.product(own, own);
                self.add(Op::Sub, &[one, square])
            }
            (Op::Exp, _) => own,
            (Op::Exp2, _) => self.with_number(Op::Mul, LN_2, own),
            (Op::Expm1, _) => self.add(Op::Exp, &[x]),
            (Op::Log1p, _) => {
                let sum = self.with_number(Op::Add, 1.0, x);
                self.with_number(Op::Div, 1.0, sum)
            }
            (Op::Log, _) => self.with_number(Op::Div, 1.0, x),
            (Op::Log2, _) => self.with_number(Op::Div, LOG2_E, x),
            (Op::Sqrt, _) => self.with_number(Op::Div, 0.5, own),
            (Op::Sin, _) => self.add(Op::Cos, &[x]),
            (Op::Cos, _) => self.then(Op::Sin, &[x], Op::Neg),
            (Op::Erf, _) => {
                let exponent = self.then(Op::Mul, &[x, x], Op::Neg);
                let bell = self.add(Op::Exp, &[exponent]);
                self.with_number(Op::Mul, FRAC_2_SQRT_PI, bell)
            }
            (Op::Pow, 0) => {
                let lower = self.add(Op::Sub, &[y, one]);
                let power = self.add(Op::Pow, &[x, lower]);
                let slope = self.product(y, power);
                self.unless_zero(y, slope)
            }
            (Op::Pow, _) => {
                let logarithm = self.add(Op::Log, &[x]);
                let slope = self.product(own, logarithm);
                self.unless_zero(x, slope)
            }
            _ => unreachable!("{op:?} makes no float from one"),
        }
    }

    fn product(&mut self, first: Id, second: Id) -> Id {
        match self.float(1.0) {
            one if first == one => second,
            one if second == one => first,
            _ => self.add(Op::Mul, &[first, second]),
        }
    }

    /// 0 where `factor` is, and elsewhere `value`.
    fn unless_zero(&mut self, factor: Id, value: Id) -> Id {
        let is_not_zero = self.add(Op::ToBool, &[factor]);
        self.either(is_not_zero, Some(value), None)
    }

    fn either(&mut self, condition: Id, then: Option<Id>, otherwise: Option<Id>) -> Id {
        let [then, otherwise] = [then, otherwise].map(|it| it.unwrap_or_else(|| self.float(0.0)));
        if then == otherwise { then } else { self.add(Op::Where, &[condition, then, otherwise]) }
    }

    fn with_number(&mut self, op: Op, number: f32, second: Id) -> Id {
        let first = self.float(number);
        self.add(op, &[first, second])
    }

    fn then(&mut self, op: Op, operands: &[Id], outer: Op) -> Id {
        let inner = self.add(op, operands);
        self.add(outer, &[inner])
    }
}
