//! Which rows each sequence has.

use std::ops::Range;

use super::Elements;
use crate::problem::{Operand, Problem};

#[derive(Clone, Debug)]
pub struct Sequence {
    /// The batch entry, or its place in a packed batch.
    pub index: u32,
    pub queries: Range<u32>,
    pub keys: Range<u32>,
}

impl Sequence {
    /// The key that one of its queries is aligned with.
    pub fn diagonal(&self, problem: &Problem, row: u32) -> i64 {
        let (queries, keys) = (self.queries.len() as u32, self.keys.len() as u32);
        i64::from(self.keys.start) + problem.rules.diagonal(row - self.queries.start, queries, keys)
    }

    /// The keys that the rules leave one of its queries.
    pub fn visible(&self, problem: &Problem, row: u32) -> Range<u32> {
        let (queries, keys) = (self.queries.len() as u32, self.keys.len() as u32);
        let own = problem.rules.visible(row - self.queries.start, queries, keys);
        self.keys.start + own.start..self.keys.start + own.end
    }
}

/// Those of one batch entry, in order.
#[derive(Clone, Debug, Default)]
pub struct Sequences(Vec<Sequence>);

impl Sequences {
    /// `None` if the offsets of a packed batch are malformed.
    pub fn of(problem: &Problem, elements: &impl Elements, batch: u32) -> Option<Self> {
        let rows = |index: u32, [offsets, lengths]: [Operand; 2], tokens: u32, longest: u32| {
            let offset = |at| u32::try_from(elements.integer(offsets, at)).ok();
            let (start, end) =
                if problem.is_packed() { (offset(index)?, offset(index + 1)?) } else { (0, tokens) };
            let room = end.checked_sub(start).filter(|_| end <= tokens)?;
            let used = problem
                .layout(lengths)
                .map_or(room, |_| room.min(elements.integer(lengths, index).max(0) as u32));
            (used <= longest).then_some(start..start + used)
        };
        let [max_len_q, max_len_k] = problem.max_lengths();
        let sequence = |index| {
            let queries =
                rows(index, [Operand::QueryOffsets, Operand::QueryLengths], problem.len_q(), max_len_q)?;
            let keys = rows(index, [Operand::KeyOffsets, Operand::KeyLengths], problem.len_k(), max_len_k)?;
            Some(Sequence { index, queries, keys })
        };
        let indices = if problem.is_packed() { 0..problem.sequences() } else { batch..batch + 1 };
        indices.map(sequence).collect::<Option<_>>().map(Self)
    }

    pub fn of_query(&self, row: u32) -> Option<&Sequence> {
        self.holding(row, |it| &it.queries)
    }

    pub fn of_key(&self, row: u32) -> Option<&Sequence> {
        self.holding(row, |it| &it.keys)
    }

    fn holding(&self, row: u32, rows: fn(&Sequence) -> &Range<u32>) -> Option<&Sequence> {
        self.0[..self.0.partition_point(|it| rows(it).start <= row)]
            .last()
            .filter(|it| rows(it).contains(&row))
    }
}
