//! Which rows each sequence has.

use std::ops::Range;

use super::Elements;
use crate::problem::{Operand, Problem};

#[derive(Clone, Debug)]
pub struct Sequence {
    /// The batch entry, or its place in a packed batch.
    pub index: u32,
    pub queries: Range<u32>,
    /// On a cache, they are numbered through the sequences of a batch entry.
    pub keys: Range<u32>,
    /// On a cache: where its first key lies among those that it has room for.
    pub first_place: u32,
    /// The rows of the tensor of new keys that are its last.
    pub new_keys: Range<u32>,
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
    /// `None` if offsets, or lengths on a cache, are malformed.
    pub fn of(problem: &Problem, elements: &impl Elements, batch: u32) -> Option<Self> {
        let given = |operand, index| problem.layout(operand).map(|_| elements.integer(operand, index));
        let count = |operand, index, otherwise| {
            given(operand, index).map_or(Some(otherwise), |it| it.try_into().ok())
        };
        let between = |offsets, index: u32, tokens: u32| {
            let (start, end) = (count(offsets, index, 0)?, count(offsets, index + 1, tokens)?);
            (start <= end && end <= tokens).then_some(start..end)
        };
        let rows = |index: u32, [offsets, lengths]: [Operand; 2], tokens: u32| {
            let Range { start, end } = between(offsets, index, tokens)?;
            Some(
                start
                    ..given(lengths, index)
                        .map_or(end, |used| end.min(start + used.clamp(0, 1 << 30) as u32)),
            )
        };
        let ([max_len_q, max_len_k], room, mut keys_so_far) = (problem.max_lengths(), problem.len_k(), 0);
        let sequence = |index| {
            let queries = rows(index, [Operand::QueryOffsets, Operand::QueryLengths], problem.len_q())?;
            let new_keys = between(Operand::NewOffsets, index, problem.options.new_keys.unwrap_or(0) as u32)?;
            let stored = count(Operand::KeyLengths, index, room);
            let first_place = stored.map_or(Some(0), |_| count(Operand::KeyStarts, index, 0))?;
            let keys = if problem.is_on_cache() {
                let end = stored.map_or(0, |stored| stored + new_keys.len() as u32);
                let first = keys_so_far;
                keys_so_far += end.checked_sub(first_place).filter(|_| end <= room)?;
                first..keys_so_far
            } else {
                rows(index, [Operand::KeyOffsets, Operand::KeyLengths], room)?
            };
            let fits = queries.len() as u32 <= max_len_q && keys.len() as u32 <= max_len_k;
            fits.then_some(Sequence { index, queries, keys, first_place, new_keys })
        };
        let indices = if problem.is_ragged() { 0..problem.sequences() } else { batch..batch + 1 };
        let mut all: Vec<_> = indices.map(sequence).collect::<Option<_>>()?;
        all.retain(|it| problem.is_packed() || it.index == batch);
        Some(Self(all))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Sequence> {
        self.0.iter()
    }

    /// From the first of any to the last.
    pub fn keys(&self) -> Range<u32> {
        self.0.first().zip(self.0.last()).map_or(0..0, |(first, last)| first.keys.start..last.keys.end)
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
