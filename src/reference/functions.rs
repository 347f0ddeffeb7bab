//! The score function, the mask function and the block mask, for one query.

use super::{Elements, Number, Row, Sequence, rounded};
use crate::{
    function::{Evaluator, Position},
    problem::{Operand, Problem},
};

type Load<'a> = Box<dyn Fn(usize, [u32; 4]) -> f32 + 'a>;

pub struct RowFunctions<'a> {
    problem: &'a Problem,
    evaluator: Option<Evaluator<'a, Load<'a>>>,
    /// Of the sequence's first key, which is `first_key` of the tensors.
    position: Position,
    first_key: u32,
    /// The keys of a block, and the partial and the full ones of the query's row.
    blocks: Option<(u32, [Vec<f32>; 2])>,
}

pub struct Changed {
    /// The exact one and the plain one.
    pub scores: [f64; 2],
    pub slope: Number,
    pub table_slopes: Vec<(usize, [u32; 4], Number)>,
}

impl<'a> RowFunctions<'a> {
    pub fn new(
        problem: &'a Problem,
        elements: &'a impl Elements,
        sequence: &Sequence,
        [batch, head, row]: Row,
    ) -> Self {
        let options = &problem.options;
        let load = move |place, [batch, head, row, column]: [u32; 4]| {
            elements.row(Operand::TABLES[place], [batch, head, row], column..column + 1)[0]
        };
        let evaluator = problem
            .functions
            .map(|it| Evaluator::new(it, &options.tables, &options.numbers, Box::new(load) as Load));
        let position = Position {
            batch: sequence.index,
            head,
            query: row - sequence.queries.start,
            key: 0,
            queries: sequence.queries.len() as u32,
            keys: sequence.keys.len() as u32,
        };
        let blocks = options.block_mask.map(|[queries, keys]| {
            let own = [batch, head, row / queries as u32];
            let list = |&[counts, blocks]: &[Operand; 2]| {
                let count = (elements.row(counts, own, 0..1)[0] as u32).min(problem.tensor(blocks).sizes[3]);
                elements.row(blocks, own, 0..count)
            };
            let (pairs, _) = Operand::BLOCK_LISTS.as_chunks();
            (keys as u32, [list(&pairs[0]), list(&pairs[1])])
        });
        Self { problem, evaluator, position, first_key: sequence.keys.start, blocks }
    }

    fn at(&self, key: u32) -> Position {
        Position { key: key - self.first_key, ..self.position }
    }

    pub fn keeps(&mut self, key: u32) -> bool {
        let [is_partial, is_full] = self.blocks.as_ref().map_or([true, false], |(keys, lists)| {
            lists.each_ref().map(|it| it.contains(&((key / keys) as f32)))
        });
        let at = self.at(key);
        is_full || is_partial && self.evaluator.as_mut().is_none_or(|it| it.keeps(at))
    }

    pub fn score(&mut self, key: u32, scores: [f64; 2]) -> Changed {
        let (at, dtype) = (self.at(key), self.problem.dtype());
        let Some(evaluator) = self.evaluator.as_mut().filter(|_| self.problem.options.score.is_some()) else {
            return Changed { scores, slope: Number::new(1.0, 1.0), table_slopes: Vec::new() };
        };
        let [exact, plain] = scores.map(|score| evaluator.score(at, score));
        let terms = exact.terms.iter().zip(&plain.terms);
        Changed {
            scores: [exact.score, rounded(dtype, plain.score)],
            slope: Number::new(exact.slope, plain.slope),
            table_slopes: terms
                .map(|(&(table, index, exact), plain)| (table, index, Number::new(exact, plain.2)))
                .collect(),
        }
    }
}
