//! A call on tensors of any rank, as a problem and the runs of its plan.

use std::ffi::c_void;

use toml::Table;

use super::{
    View,
    fold::{Folded, simplified},
    four_axes::{problem_on_cache, problem_with_functions},
};
use crate::{
    Plan, RawTensors,
    error::{Result, ensure, error},
    files::toml_complaint,
    problem::{BatchAxes, Call, Operand, Options, Problem, Use},
};

/// A call is one run. More are needed only where `vmap` gives each sample its own seed, sinks or offsets, for
/// dropout with sinks above rank 4, and past three batch dimensions that no strides can join.
#[derive(Clone, Debug)]
pub struct Runs {
    problem: Problem,
    operands: Vec<Operand>,
    loops: Loops,
    summary_bytes: usize,
    can_sum_mask_grad: bool,
}

/// Each has a count, and how many bytes each tensor advances in a turn. The first is outermost.
#[derive(Clone, Debug)]
pub(super) struct Loops(pub Vec<(usize, Vec<usize>)>);

impl Loops {
    pub fn turns(&self) -> usize {
        self.0.iter().fold(1, |turns, (count, _)| turns.saturating_mul(*count))
    }

    pub fn offset(&self, mut turn: usize, tensor: usize) -> usize {
        let mut offset = 0;
        for (count, advances) in self.0.iter().rev() {
            offset += turn % count * advances[tensor];
            turn /= count;
        }
        offset
    }
}

impl Runs {
    /// `settings` has the keys of a call that its tensors do not tell. The views must broadcast to the
    /// output's, and be contiguous where the table says so. A mask's summary has a row for each matrix.
    pub fn new(settings: Table, tensors: &[(Operand, View)]) -> Result<Self> {
        let view = |wanted| tensors.iter().find(|(operand, _)| *operand == wanted).map(|(_, view)| view);
        let views = tensors.iter().filter(|(operand, _)| *operand != Operand::MaskSummary);
        let views: Vec<_> = views.map(|(operand, view)| (*operand, view)).collect();
        let mut operands: Vec<_> = views.iter().map(|&(operand, _)| operand).collect();
        let options = declaring(settings, &operands)?;
        let folded = Folded::new(&views, &options);
        let mut call = Call::from(sized(options, &folded, &operands));

        let element_bytes = |it: Operand| it.spec().element.dtype(&options).map_or(1, |dtype| dtype.bytes());
        let advance =
            |index: usize, it| folded.outer[index].stride(it).wrapping_mul(element_bytes(it) as usize);
        let advances = |index| operands.iter().map(|&operand| advance(index, operand)).collect();
        let counts = folded.outer.iter().map(|it| it.size());
        let mut loops = Loops(counts.zip((0..).map(advances)).collect());
        for &(operand, view) in views.iter().filter(|(operand, _)| operand.spec().is_strided) {
            // Each run may change the low bits.
            let starts = (0..folded.outer.len()).fold(view.address, |bits, it| bits | advance(it, operand));
            call.strides.insert(operand, folded.strides(operand));
            call.alignment.insert(operand, starts);
            call.set_batch_axes(operand, folded.batch_axes(operand));
        }
        let can_sum_mask_grad = sum_mask_grad(&mut call, &folded);

        let mut summary_bytes = 0;
        if let Some((mask, summary)) = view(Operand::Mask).zip(view(Operand::MaskSummary))
            && let Some(matrices) = matrices_per_turn(&folded, mask)
        {
            let matrix_bytes = summary.shape.last().copied().unwrap_or(0);
            for ((_, advances), count) in loops.0.iter_mut().zip(matrices) {
                advances.push(count.saturating_mul(matrix_bytes));
            }
            operands.push(Operand::MaskSummary);
            summary_bytes = summary.shape.iter().product();
            call.options.mask_prepared = true;
        }
        Ok(Self { problem: call.build()?, operands, loops, summary_bytes, can_sum_mask_grad })
    }

    /// One run. Each view has the four axes of the table, but that a schedule is bytes.
    pub fn on_cache(settings: Table, tensors: &[(Operand, View)]) -> Result<Self> {
        Ok(Self::single(problem_on_cache(settings, tensors)?, tensors))
    }

    /// Likewise, for a rectangular batch with functions.
    pub fn with_functions(settings: Table, tensors: &[(Operand, View)]) -> Result<Self> {
        Ok(Self::single(problem_with_functions(settings, tensors)?, tensors))
    }

    fn single(problem: Problem, tensors: &[(Operand, View)]) -> Self {
        let operands = tensors.iter().map(|(it, _)| *it).collect();
        Self { problem, operands, loops: Loops(Vec::new()), summary_bytes: 0, can_sum_mask_grad: true }
    }

    /// That of each run.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// What [`run`](Self::run) takes the addresses of. A summary is left out if the runs would walk its
    /// matrices in another order.
    pub fn operands(&self) -> &[Operand] {
        &self.operands
    }

    /// The sizes and strides of a tensor within a run. Of a batch of several axes, it has only the innermost.
    pub fn layout(&self, operand: Operand) -> Option<([u32; 4], [u64; 4])> {
        let layout = self.problem.layout(operand)?;
        let (size, stride) = layout.batch_axes().axis(0);
        let inner = layout.with_batch(BatchAxes::flat(size, stride));
        Some((inner.sizes, inner.strides))
    }

    /// Whether a gradient is summed over dimensions that the runs cannot sum. Then they must not be run.
    pub fn collide(&self) -> bool {
        let is_written = |operand: &Operand| operand.spec().use_in(&self.problem.options) == Use::Write;
        let stays = |place: usize| self.loops.0.iter().any(|(_, advances)| advances[place] == 0);
        !self.can_sum_mask_grad
            || self.operands.iter().enumerate().any(|(place, operand)| is_written(operand) && stays(place))
    }

    /// Enqueues them all. `plan` is that of the [`problem`](Self::problem).
    ///
    /// # Safety
    /// As for [`Plan::run_raw`], with an address for each of the [`operands`](Self::operands) that covers its
    /// whole view. `workspace` has the plan's size.
    pub unsafe fn run(
        &self,
        plan: &Plan,
        stream: *mut c_void,
        addresses: &[u64],
        workspace: u64,
    ) -> Result<()> {
        let (given, wanted) = (addresses.len(), self.operands.len());
        ensure!(given == wanted, Invalid, "the call has {wanted} tensors, and {given} addresses are given");
        for turn in 0..self.loops.turns() {
            let mut tensors = RawTensors::new(0, 0, 0, 0).workspace(workspace, plan.workspace_bytes());
            for (place, (&operand, &start)) in self.operands.iter().zip(addresses).enumerate() {
                let offset = self.loops.offset(turn, place);
                // An empty tensor has no address.
                let address = if start == 0 { 0 } else { start + offset as u64 };
                tensors = match operand {
                    Operand::MaskSummary => {
                        tensors.mask_summary(address, self.summary_bytes.saturating_sub(offset))
                    }
                    _ => tensors.with(operand, address),
                };
            }
            // SAFETY: the caller's promise. Each run's tensors lie within their views.
            unsafe { plan.run_raw(stream, &tensors) }?;
        }
        Ok(())
    }
}

/// The options, with the flag of each given tensor that needs one. A flag has its tensor's name.
pub(super) fn declaring(mut settings: Table, operands: &[Operand]) -> Result<Options> {
    settings.insert("shape".into(), vec![0; 4].into());
    let read = |settings: &Table| {
        let options = settings.clone().try_into::<Options>();
        options.map_err(|cause| error!(Invalid, "cannot read the call's options: {}", toml_complaint(&cause)))
    };
    let mut options = read(&settings)?;
    // A tensor's flag may declare its gradient too. That of the mask is declared by its shape.
    let (gradients, others) =
        operands.iter().partition::<Vec<&Operand>, _>(|it| it.spec().gradient_of.is_some());
    for operand in others.into_iter().chain(gradients).filter(|&&it| it != Operand::MaskGrad) {
        if operand.spec().use_in(&options) == Use::Unused {
            settings.insert(operand.name().into(), true.into());
            options = read(&settings)?;
        }
    }
    Ok(options)
}

fn sized(options: Options, folded: &Folded, operands: &[Operand]) -> Options {
    let [q, k, v] = [Operand::Q, Operand::K, Operand::V].map(|it| folded.sizes(it));
    let (scores, strides) = ([q[0], q[1], q[2], k[2]], folded.strides(Operand::MaskGrad));
    let summed = std::array::from_fn(|axis| if strides[axis] == 0 { 1 } else { scores[axis] });
    Options {
        shape: q,
        heads_k: Some(k[1]),
        heads_v: Some(v[1]),
        len_k: Some(k[2]),
        head_dim_v: Some(v[3]),
        mask_grad: operands.contains(&Operand::MaskGrad).then_some(summed),
        ..options
    }
}

/// Gives the mask's gradient just its distinct batch entries. Kernels sum over all of the batch or none, or over
/// what the mask is broadcast over. For any other part this returns false.
fn sum_mask_grad(call: &mut Call, folded: &Folded) -> bool {
    let (Some(shape), Some(axes)) = (&mut call.options.mask_grad, folded.batch_axes(Operand::MaskGrad))
    else {
        return true;
    };
    let entries = if axes.entries() == 0 { 1 } else { axes.distinct().entries() };
    let follows_mask = folded.batch_axes(Operand::Mask).is_some_and(|it| it.packed(1) == axes.packed(1));
    let can_sum = follows_mask || entries == 1 || entries == axes.entries();
    shape[0] = if can_sum { entries as usize } else { 1 };
    call.set_batch_axes(Operand::MaskGrad, can_sum.then(|| axes.distinct()));
    can_sum
}

/// How many of the mask's distinct matrices each outer dimension advances by. `None` if the runs take them in
/// another order than its summary has them.
fn matrices_per_turn(folded: &Folded, mask: &View) -> Option<Vec<usize>> {
    let walked: Vec<_> = folded
        .outer
        .iter()
        .chain(&folded.batch)
        .chain(&folded.matrices[..1])
        .map(|it| it.of(Operand::Mask))
        .collect();
    let distinct = |&(size, stride): &(usize, usize)| if stride == 0 { 1 } else { size };
    let per_turn = |index: usize| match walked[index] {
        (_, 0) => 0,
        _ => walked[index + 1..].iter().map(distinct).fold(1, usize::saturating_mul),
    };
    let is_in_order = simplified(walked.iter().copied()) == super::scans::distinct_matrices(mask);
    is_in_order.then(|| (0..folded.outer.len()).map(per_turn).collect())
}

#[cfg(test)]
mod tests;
