//! The contents of a cache: its tables, what in it no query may see, and what a call must leave in it.

use std::collections::HashSet;

use super::{
    inputs::{Inputs, Integers},
    output::Mismatch,
    tensor::{read_row, write_row},
};
use crate::{
    problem::{Operand, Problem},
    reference::{Sequences, appended_rows},
};

/// The most that the call appends to a sequence, if its packed new keys are shared out evenly.
fn new_keys_each(problem: &Problem) -> u32 {
    let rows = problem.options.new_keys.unwrap_or(0) as u32;
    if problem.options.new_offsets { rows.div_ceil(problem.sequences().max(1)) } else { rows }
}

/// The key lengths to give, for sequences that are to have these queries and keys.
pub fn stored_lengths(problem: &Problem, sequences: &[[u32; 2]]) -> Vec<i32> {
    sequences.iter().map(|[_, keys]| keys.saturating_sub(new_keys_each(problem)) as i32).collect()
}

/// Adds those that are missing. Each sequence then has its share of the cache, in pages that lie in random order.
/// The entries that it does not need are -1.
pub fn add_usual_integers(problem: &Problem, seed: u64, integers: &mut Integers) {
    let ([pages, _, page_keys, _], sequences) = (problem.k.sizes, problem.sequences());
    let share =
        (u64::from(pages / sequences.max(1)) * u64::from(page_keys)).min(problem.max_lengths()[1].into());
    let lengths = integers
        .entry(Operand::KeyLengths)
        .or_insert_with(|| stored_lengths(problem, &[[0, share as u32]]))
        .clone();
    let (each, new_rows) = (new_keys_each(problem), problem.options.new_keys.unwrap_or(0) as u32);
    let evenly = || (0..=sequences).map(|index| (index * each).min(new_rows) as i32).collect();
    let new_offsets = integers.entry(Operand::NewOffsets).or_insert_with(evenly).clone();
    for operand in [Operand::KeyStarts, Operand::RotaryPositions] {
        integers.entry(operand).or_insert(vec![0]);
    }
    let Some(width) = problem.layout(Operand::PageTable).map(|table| table.sizes[3]) else { return };
    integers.entry(Operand::PageTable).or_insert_with(|| {
        let mut free: Vec<_> = (0..pages as i32).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut free);
        // A cache that is too small for the lengths has its pages shared.
        let (mut free, mut table) = (free.into_iter().cycle(), Vec::new());
        for (index, &length) in lengths.iter().cycle().take(sequences as usize).enumerate() {
            let stored = if problem.options.key_lengths { length.max(0) as u32 } else { problem.len_k() };
            let added = if problem.options.new_offsets {
                new_offsets[index + 1].abs_diff(new_offsets[index])
            } else {
                each
            };
            let used = stored.saturating_add(added).div_ceil(page_keys);
            table.extend((0..width).map(|column| if column < used { free.next().unwrap_or(0) } else { -1 }));
        }
        table
    });
}

/// The pages and rows that must hold numbers before the call: those of stored keys, but for pages that lie wholly
/// before a window. `None` if the lengths are malformed.
pub fn filled_places(counts: &Inputs) -> Option<HashSet<[u32; 2]>> {
    let (problem, mut places) = (&counts.problem, HashSet::new());
    for batch in 0..problem.batch() {
        for sequence in Sequences::of(problem, counts, batch)?.iter().filter(|it| !it.queries.is_empty()) {
            let first_seen = sequence.visible(problem, sequence.queries.start).start;
            let in_its_page =
                (sequence.first_place + first_seen - sequence.keys.start) % problem.k.sizes[2].max(1);
            let keys = first_seen.saturating_sub(in_its_page).max(sequence.keys.start)..sequence.keys.end;
            let stored = keys.filter(|&key| sequence.as_new(key).is_none());
            places.extend(stored.filter_map(|key| sequence.place_of(problem, counts, key)));
        }
    }
    Some(places)
}

/// `span` is K or V after the call. Just the new rows must have changed. What malformed lengths append is not
/// defined, as long as it stays within the tensor.
pub fn check_appended(inputs: &Inputs, operand: Operand, span: &[u8]) -> Result<(), Mismatch> {
    if Sequences::of(&inputs.problem, inputs, 0).is_none() {
        return Ok(());
    }
    let (tensor, mut found) = (&inputs.tensors[&operand], span.to_vec());
    let mut expected = tensor.period().to_vec();
    for (row, elements) in appended_rows(&inputs.problem, inputs, operand) {
        let written: Vec<_> = read_row(tensor.layout(), span, row).collect();
        if written.iter().zip(&elements).any(|(one, other)| one != other && !(one.is_nan() && other.is_nan()))
        {
            return Err(Mismatch(format!("row {row:?} of {operand:?} is {written:?}, not {elements:?}")));
        }
        // NaN and zero have several spellings.
        [&mut found, &mut expected].into_iter().for_each(|it| write_row(tensor.layout(), it, row, &elements));
    }
    let changed = found.iter().zip(&expected).position(|(one, other)| one != other);
    changed.map_or(Ok(()), |at| {
        Err(Mismatch(format!("byte {at} of {operand:?} has changed, but is in no new row")))
    })
}
