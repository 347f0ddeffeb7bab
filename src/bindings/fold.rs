//! Fits tensors of any rank and strides to the kernels' (batch, head, row, column), without copying.

use std::{array, cmp::Reverse};

use crate::problem::{Axis, BatchAxes, Operand, Options, Weights};

/// A tensor as Python has it: any number of batch dimensions, then those of its axes that are not
/// [`Axis::One`]. It is broadcast over the dimensions that have size 1, and over leading ones that it lacks.
#[derive(Clone, Debug, Default)]
pub struct View {
    pub shape: Vec<usize>,
    /// In elements.
    pub strides: Vec<usize>,
    /// Only its low bits count.
    pub address: usize,
}

/// A size and a stride.
pub(super) type Step = (usize, usize);

impl View {
    /// From the last dimension, without end.
    pub(super) fn steps(&self) -> impl Iterator<Item = Step> {
        let own = self.shape.iter().zip(&self.strides).rev();
        own.map(|(&size, &stride)| (size, if size == 1 { 0 } else { stride }))
            .chain(std::iter::repeat((1, 0)))
    }
}

/// The fewest steps that visit the same distinct elements in the same order. Both lists start outermost.
pub(super) fn simplified(steps: impl IntoIterator<Item = Step>) -> Vec<Step> {
    let mut kept: Vec<Step> = Vec::new();
    for (size, stride) in steps.into_iter().filter(|&(size, stride)| size != 1 && stride != 0) {
        match kept.last_mut() {
            Some(outer) if outer.1 == size.saturating_mul(stride) => {
                *outer = (outer.0.saturating_mul(size), stride);
            }
            _ => kept.push((size, stride)),
        }
    }
    kept
}

/// One dimension of every operand.
#[derive(Clone, Copy, Debug)]
pub(super) struct Dimension([Step; Operand::COUNT]);

impl Dimension {
    fn broadcast(size: usize) -> Self {
        Self([(size, 0); Operand::COUNT])
    }

    pub fn of(&self, operand: Operand) -> Step {
        self.0[operand as usize]
    }

    pub fn size(&self) -> usize {
        self.of(Operand::Out).0
    }

    pub fn stride(&self, operand: Operand) -> usize {
        self.of(operand).1
    }

    /// One that walks both, if every tensor steps over `inner` exactly as this one advances.
    fn joined(&self, inner: &Self) -> Option<Self> {
        let mut joined = *inner;
        for ((size, near), (count, far)) in joined.0.iter_mut().zip(self.0) {
            if *size == 1 {
                *near = far;
            } else if far != size.saturating_mul(*near) {
                return None;
            }
            *size = size.saturating_mul(count);
        }
        Some(joined)
    }
}

#[derive(Debug)]
pub(super) struct Folded {
    /// The dimensions that join neither the batch nor the heads. Each of their indices is a run of the plan.
    pub outer: Vec<Dimension>,
    /// From the outermost. Their sizes are the call's, also where a tensor is broadcast.
    pub batch: Vec<Dimension>,
    /// Heads, rows and columns. The sizes of the first are the call's, and those of the others each tensor's own.
    pub matrices: [Dimension; 3],
}

impl Folded {
    /// `views` has the output, and nothing opaque. Of `options`, the sizes are not read.
    pub fn new(views: &[(Operand, &View)], options: &Options) -> Self {
        let has_axis = |operand: Operand, index: usize| match operand.spec().axes[index] {
            Axis::WeightHeads => options.weights != Some(Weights::Averaged),
            axis => axis != Axis::One,
        };
        let operands = || views.iter().map(|&(operand, _)| operand);
        // In a packed batch, a tensor that has something for each sequence has a dimension for those.
        let is_own = |operand: Operand, index: usize| match operand.spec().axes[index] {
            Axis::Sequences | Axis::Offsets => options.sequences.is_some(),
            _ => index > 0 && has_axis(operand, index),
        };
        let (mut batches, [sequences, heads, rows, columns]) = dimensions(views, is_own);
        let mut heads = with_shared_heads(heads, operands());
        if options.sequences.is_some() {
            batches.retain(|it| it.size() != 1);
            return Self { outer: batches, batch: vec![sequences], matrices: [heads, rows, columns] };
        }

        // A tensor with no batch axis may differ between runs, but not within one.
        let can_be_batch = |it: &Dimension| operands().all(|one| has_axis(one, 0) || it.stride(one) == 0);
        batches.retain(|it| it.size() != 1);
        // Dropout follows a matrix's number within its run, and backward may meet other strides than forward did.
        // A contiguous tensor likewise has its entries in the order of the shape.
        let drops = *options.dropout > 0.0;
        if !drops && operands().all(|it| it.spec().is_strided || !has_axis(it, 0)) {
            batches.sort_by_key(|it| (can_be_batch(it), Reverse(it.stride(Operand::Out))));
        }
        batches = join_neighbours(batches);
        if !drops && operands().all(|it| has_axis(it, 0) && has_axis(it, 1)) {
            join_to_heads(&mut batches, &mut heads);
        }
        let fits = |batch: &[Dimension]| {
            batch.iter().all(can_be_batch) && operands().all(|it| batch_axes(batch, it).is_some())
        };
        // One that is too long is for validation to refuse.
        let last = batches.len() - usize::from(batches.last().is_some_and(can_be_batch));
        let batch = batches.split_off((0..last).find(|&first| fits(&batches[first..])).unwrap_or(last));
        Self { outer: batches, batch, matrices: [heads, rows, columns] }
    }

    /// In a packed batch, a tensor that has nothing for each sequence has one entry.
    pub fn sizes(&self, operand: Operand) -> [usize; 4] {
        let [heads, rows, columns] = self.matrices.each_ref().map(|it| it.of(operand).0);
        [self.batch.iter().map(|it| it.of(operand).0).fold(1, usize::saturating_mul), heads, rows, columns]
    }

    /// The first is that of the batch's innermost dimension.
    pub fn strides(&self, operand: Operand) -> [usize; 4] {
        let [head, row, column] = self.matrices.each_ref().map(|it| it.stride(operand));
        [self.batch.last().map_or(0, |it| it.stride(operand)), head, row, column]
    }

    /// `None` if the batch has one dimension at most.
    pub fn batch_axes(&self, operand: Operand) -> Option<BatchAxes> {
        batch_axes(&self.batch, operand).filter(|_| self.batch.len() > 1)
    }
}

fn batch_axes(batch: &[Dimension], operand: Operand) -> Option<BatchAxes> {
    let axis = |it: &Dimension| (u32::try_from(it.size()).unwrap_or(u32::MAX), it.stride(operand) as u64);
    BatchAxes::of(batch.iter().rev().map(axis))
}

/// The output's batch dimensions, and the sequences, heads, rows and columns.
fn dimensions(
    views: &[(Operand, &View)],
    is_own: impl Fn(Operand, usize) -> bool,
) -> (Vec<Dimension>, [Dimension; 4]) {
    let out = views.iter().find(|(operand, _)| *operand == Operand::Out).map(|(_, view)| &view.shape[..]);
    let batch_sizes = out.and_then(|shape| shape.split_last_chunk::<3>()).map_or(&[][..], |(sizes, _)| sizes);
    let mut batches: Vec<_> = batch_sizes.iter().map(|&size| Dimension::broadcast(size)).collect();
    let mut matrices = [Dimension::broadcast(1); 4];
    for &(operand, view) in views {
        let mut steps = view.steps();
        let own = matrices.iter_mut().enumerate().rev().filter(|(index, _)| is_own(operand, *index));
        own.zip(&mut steps).for_each(|((_, axis), step)| axis.0[operand as usize] = step);
        batches.iter_mut().rev().zip(steps).for_each(|(it, (_, stride))| it.0[operand as usize].1 = stride);
    }
    (batches, matrices)
}

/// Gives each tensor the call's number of heads: Q's, K's or V's.
fn with_shared_heads(own: Dimension, operands: impl Iterator<Item = Operand>) -> Dimension {
    let is_shared = |operand: &Operand| matches!(operand.spec().axes[1], Axis::KeyHeads | Axis::ValueHeads);
    // As one head, which a decoding kernel reads once for all query heads.
    let is_one_head = operands.filter(is_shared).all(|operand| own.stride(operand) == 0);
    Dimension(array::from_fn(|index| {
        let operand = Operand::ALL[index];
        let size = match operand.spec().axes[1] {
            _ if is_one_head && is_shared(&operand) => 1,
            Axis::KeyHeads => own.of(Operand::K).0,
            Axis::ValueHeads => own.of(Operand::V).0,
            _ => own.size(),
        };
        (size, own.stride(operand))
    }))
}

fn join_neighbours(batches: Vec<Dimension>) -> Vec<Dimension> {
    let mut folded: Vec<Dimension> = Vec::new();
    for inner in batches {
        match folded.last_mut().and_then(|outer| Some((outer.joined(&inner)?, outer))) {
            Some((joined, outer)) => *outer = joined,
            None => folded.push(inner),
        }
    }
    folded
}

/// Until one is left, or none can be.
fn join_to_heads(batches: &mut Vec<Dimension>, heads: &mut Dimension) {
    for index in (0..batches.len()).rev() {
        if let Some(joined) = batches[index].joined(heads).filter(|_| batches.len() > 1) {
            batches.remove(index);
            *heads = joined;
        }
    }
}
