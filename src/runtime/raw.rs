//! A call's buffers as addresses, and what a plan needs of each.

use crate::{
    cuda::Addresses,
    error::{Result, ensure, error},
    plan::Binder,
    problem::{DType, Layout, Operand, Problem, Use, tensors},
};

/// The device addresses of a call, for [`Plan::run_raw`](super::Plan::run_raw). 0 stands for none.
/// [`Tensors`](super::Tensors) says what each holds.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RawTensors {
    pub(super) addresses: Addresses,
    pub(super) workspace_bytes: usize,
    pub(super) summary_bytes: usize,
}

impl RawTensors {
    /// The addresses of the first elements of Q, K, V and the output.
    pub fn new(q: u64, k: u64, v: u64, out: u64) -> Self {
        let addresses =
            [(Operand::Q, q), (Operand::K, k), (Operand::V, v), (Operand::Out, out)].into_iter().collect();
        Self { addresses, workspace_bytes: 0, summary_bytes: 0 }
    }

    /// For a backward problem: the forward call's inputs, output and row statistics, and the output's
    /// gradient. It also needs [`grads`](Self::grads).
    pub fn backward([q, k, v]: [u64; 3], out: u64, stats: u64, out_grad: u64) -> Self {
        Self::new(q, k, v, out).stats(stats).with(Operand::OutGrad, out_grad)
    }

    /// Where to write the gradients of Q, K and V.
    pub fn grads(self, q: u64, k: u64, v: u64) -> Self {
        self.with(Operand::QGrad, q).with(Operand::KGrad, k).with(Operand::VGrad, v)
    }

    /// The mask tensor.
    pub fn mask(self, address: u64) -> Self {
        self.with(Operand::Mask, address)
    }

    /// What [`MaskScan::run_raw`](super::MaskScan::run_raw) wrote for the mask, and its size. The call
    /// needs the [`mask`](Self::mask) too. With the summary of another, its result is unspecified.
    pub fn mask_summary(self, address: u64, bytes: usize) -> Self {
        Self { summary_bytes: bytes, ..self.with(Operand::MaskSummary, address) }
    }

    /// The address of what [`Tensors::table`](super::Tensors::table) takes. It panics as that does.
    pub fn table(self, place: usize, address: u64) -> Self {
        self.with(Operand::TABLES[place], address)
    }

    /// The same for [`Tensors::table_grad`](super::Tensors::table_grad).
    pub fn table_grad(self, place: usize, address: u64) -> Self {
        self.with(Operand::TABLE_GRADS[place], address)
    }

    /// Scratch memory, and its size.
    pub fn workspace(self, address: u64, bytes: usize) -> Self {
        Self { workspace_bytes: bytes, ..self.with(Operand::Workspace, address) }
    }

    /// Any tensor of the table.
    #[doc(hidden)]
    pub fn with(mut self, operand: Operand, address: u64) -> Self {
        self.addresses.set(operand, address);
        self
    }

    pub(super) fn checked(&self, needs: &Needs<'_>) -> Result<&Addresses> {
        needs.check_size(Operand::Workspace, self.workspace_bytes)?;
        needs.check_size(Operand::MaskSummary, self.summary_bytes)?;
        Operand::ALL.into_iter().try_for_each(|it| needs.check_address(it, self.addresses.address(it)))?;
        Ok(&self.addresses)
    }
}

macro_rules! declare_setters {
    ($($(#[$doc:meta])* $variant:ident $name:ident $(: $access:ident $type:ident)? = $spec:expr;)*) => {
        impl RawTensors {
            $($(
                #[doc = concat!("The address of what [`Tensors::", stringify!($name), "`](super::Tensors::", stringify!($name), ") takes, which the call ", stringify!($access), ".")]
                pub fn $name(self, address: u64) -> Self {
                    self.with(Operand::$variant, address)
                }
            )?)*
        }
    };
}
tensors!(declare_setters);

/// What a plan needs of the buffers of a run.
pub(super) struct Needs<'a> {
    pub problem: &'a Problem,
    pub workspace_bytes: u64,
    pub summary_bytes: u64,
    pub schedule_bytes: u64,
}

impl<'a> Needs<'a> {
    /// With no buffer that only kernels understand.
    pub fn of(problem: &'a Problem) -> Self {
        Self { problem, workspace_bytes: 0, summary_bytes: 0, schedule_bytes: 0 }
    }

    /// The size of a buffer, unless the problem has no place for one.
    pub fn bytes(&self, operand: Operand) -> Option<u64> {
        match operand {
            Operand::Workspace => Some(self.workspace_bytes),
            Operand::MaskSummary => self.problem.options.mask_prepared.then_some(self.summary_bytes),
            Operand::Schedule => self.problem.options.schedule.then_some(self.schedule_bytes),
            _ => self.problem.layout(operand).map(Layout::span_bytes),
        }
    }

    /// A backward call only borrows the output, which a forward plan would write.
    pub fn check_direction(&self, backward: bool) -> Result<()> {
        let (theirs, remedy) =
            if backward { ("forward", "Tensors::new") } else { ("backward", "Tensors::backward") };
        ensure!(
            backward == self.problem.is_backward(),
            Invalid,
            "the problem is a {theirs} one; start from `{remedy}`"
        );
        Ok(())
    }

    pub fn check_dtype(&self, operand: Operand, holds: &[DType], type_name: &str) -> Result<()> {
        match self.problem.layout(operand).map(|layout| layout.dtype) {
            Some(dtype) if !holds.contains(&dtype) => Err(error!(
                Invalid,
                "{operand:?} is a slice of {type_name}, and the problem has it as {dtype}; make them agree"
            )),
            _ => Ok(()),
        }
    }

    pub fn check_size(&self, operand: Operand, bytes: usize) -> Result<()> {
        let needed = self.bytes(operand).unwrap_or(0);
        ensure!(
            bytes as u64 >= needed,
            Invalid,
            "{operand:?} has {bytes} bytes and needs {needed}{}; pass a buffer that large",
            self.problem
                .layout(operand)
                .map(|it| format!(" for shape {:?} and strides {:?}", it.sizes, it.strides))
                .unwrap_or_default()
        );
        Ok(())
    }

    /// `prepared` is the layout that the call's mask was prepared with, if it was. This holds whether
    /// or not the config reads the summary, so that no new record can turn a call into an error.
    pub fn check_prepared(&self, prepared: Option<&Layout>) -> Result<()> {
        let wanted = self.problem.mask.filter(|_| self.problem.options.mask_prepared);
        let describe =
            |it: &Layout| format!("{} of shape {:?} and strides {:?}", it.dtype, it.sizes, it.strides);
        match (prepared, &wanted) {
            (Some(_), None) => {
                Err(error!(Invalid, "the mask is prepared; declare it with `prepared_mask` in the builder"))
            }
            (None, Some(_)) => {
                Err(error!(Invalid, "the problem has a prepared mask; pass one with `prepared_mask`"))
            }
            (Some(given), Some(wanted)) if !given.has_the_elements_of(wanted) => Err(error!(
                Invalid,
                "the mask was prepared as {}, and the problem has it as {}; prepare it for this problem",
                describe(given),
                describe(wanted)
            )),
            _ => Ok(()),
        }
    }

    pub fn check_address(&self, operand: Operand, address: u64) -> Result<()> {
        let (spec, layout) = (operand.spec(), self.problem.layout(operand));
        let Some(bytes) = self.bytes(operand) else {
            let is_result = spec.forward == Use::Write && self.problem.is_backward();
            ensure!(
                address == 0,
                Invalid,
                "{operand:?} is given, and the problem has none; {}",
                if is_result {
                    "a backward call takes only its gradient, if any"
                } else {
                    "declare it in the builder"
                }
            );
            return Ok(());
        };
        ensure!(
            address != 0 || bytes == 0 || spec.is_optional(&self.problem.options),
            Invalid,
            "{operand:?} is missing; the problem needs it"
        );
        let alignment = layout.map_or(spec.alignment, |layout| layout.alignment);
        ensure!(
            address & u64::from(alignment - 1) == 0 || bytes == 0,
            Invalid,
            "{operand:?} at {address:#x} is not aligned to {alignment} bytes; move it{}",
            if spec.is_strided { ", or state its alignment in the builder" } else { "" }
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::Weights;

    fn problem() -> Problem {
        let builder = Problem::builder(DType::Bf16, [2, 1, 5, 8]).strides(Operand::K, [100, 0, 16, 1]);
        builder.alignment(Operand::V, 2).key_lengths().build().unwrap()
    }

    #[test]
    fn addresses_are_present_and_aligned() {
        let problem = problem();
        let needs = Needs { workspace_bytes: 64, ..Needs::of(&problem) };
        let good = RawTensors::new(256, 512, 770, 1024).key_lengths(2052).workspace(4096, 64);
        assert!(good.checked(&needs).is_ok() && good.stats(8).checked(&needs).is_ok());
        for (tensors, words) in [
            (good.with(Operand::K, 514), "K at 0x202 is not aligned to 16"),
            (good.with(Operand::Out, 0), "Out is missing"),
            (good.key_lengths(0), "KeyLengths is missing"),
            (good.mask(256), "Mask is given"),
            (good.mask_summary(256, 16), "MaskSummary is given"),
            (good.stats(4), "Stats at 0x4"),
            (good.workspace(4096, 63), "Workspace has 63 bytes and needs 64"),
            (good.workspace(0, 64), "Workspace is missing"),
        ] {
            let message = tensors.checked(&needs).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }

    #[test]
    fn training_needs_what_its_problem_declares() {
        let builder = Problem::builder(DType::Bf16, [2, 3, 5, 8]).mask(DType::F32);
        let builder = builder.dropout(0.1).weights(Weights::Averaged);
        let problems =
            [builder.clone(), builder.backward().mask_grad([1, 3, 1, 5])].map(|it| it.build().unwrap());
        let [forward, backward] = problems.each_ref().map(Needs::of);
        let there = RawTensors::new(16, 16, 16, 16).mask(16).seed(8).stats(8).weights(16);
        let back = RawTensors::backward([16; 3], 16, 8, 16).grads(16, 16, 16);
        let back = back.mask(16).seed(8).weights_grad(16).mask_grad(16);
        for (tensors, needs) in
            [(there, &forward), (there.lse(4), &forward), (back, &backward), (back.lse_grad(4), &backward)]
        {
            tensors.checked(needs).unwrap();
        }
        for (tensors, needs, words) in [
            (there.seed(0), &forward, "Seed is missing"),
            (there.seed(4), &forward, "Seed at 0x4"),
            (there.stats(0), &forward, "Stats is missing"),
            (there.weights(0), &forward, "Weights is missing"),
            (there.lse_grad(4), &forward, "LseGrad is given"),
            (there.grads(16, 16, 16), &forward, "QGrad is given"),
            (back.stats(0), &backward, "Stats is missing"),
            (back.grads(16, 0, 16), &backward, "KGrad is missing"),
            (back.mask_grad(0), &backward, "MaskGrad is missing"),
            (back.weights_grad(2), &backward, "WeightsGrad at 0x2"),
            (back.lse(4), &backward, "takes only its gradient"),
        ] {
            let message = tensors.checked(needs).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
        for (operand, needs, bytes) in [
            (Operand::Seed, &forward, 16),
            (Operand::Lse, &forward, 120),
            (Operand::Weights, &forward, 100),
            (Operand::LseGrad, &backward, 120),
            (Operand::VGrad, &backward, 480),
            (Operand::MaskGrad, &backward, 60),
        ] {
            assert!(
                needs.check_size(operand, bytes).is_ok() && needs.check_size(operand, bytes - 1).is_err()
            );
        }
        assert!(forward.check_direction(true).is_err() && backward.check_direction(false).is_err());
        assert!(backward.check_dtype(Operand::MaskGrad, &[DType::Bf16], "bf16").is_err());
    }

    #[test]
    fn a_prepared_mask_must_be_the_problems() {
        let masked = |shape, dtype, strides| {
            let builder = Problem::builder(DType::Bf16, shape).prepared_mask(dtype);
            builder.strides(Operand::Mask, strides).build().unwrap()
        };
        let (shape, shared) = ([2, 4, 9, 8], [0, 0, 9, 1]);
        let prepared = masked(shape, DType::Bool, shared);
        let needs = Needs { summary_bytes: 80, ..Needs::of(&prepared) };
        assert!(needs.check_prepared(masked([1, 7, 9, 64], DType::Bool, shared).mask.as_ref()).is_ok());
        for other in [
            masked(shape, DType::Bf16, shared),
            masked(shape, DType::Bool, [0, 0, 1, 9]),
            masked(shape, DType::Bool, [81, 0, 9, 1]),
            masked([2, 4, 8, 8], DType::Bool, shared),
            masked([0, 4, 9, 8], DType::Bool, shared),
            problem(),
        ] {
            assert!(needs.check_prepared(other.mask.as_ref()).is_err(), "{:?}", other.mask);
        }
        assert!(Needs { problem: &problem(), ..needs }.check_prepared(needs.problem.mask.as_ref()).is_err());

        let tensors = RawTensors::new(256, 512, 768, 1024).mask(2048);
        let accepts = |address, bytes| tensors.mask_summary(address, bytes).checked(&needs).is_ok();
        assert!(accepts(4096, 80) && !accepts(4096, 79) && !accepts(4104, 80) && !accepts(0, 80));
    }

    #[test]
    fn a_slice_covers_its_strides_in_its_dtype() {
        let problem = problem();
        let needs = Needs::of(&problem);
        for (operand, bytes) in
            [(Operand::K, 2 * (100 + 64 + 8)), (Operand::KeyLengths, 8), (Operand::Stats, 80)]
        {
            assert!(
                needs.check_size(operand, bytes).is_ok() && needs.check_size(operand, bytes - 1).is_err(),
                "{operand:?}"
            );
        }
        assert!(needs.check_dtype(Operand::Q, &[DType::Bf16], "bf16").is_ok());
        assert!(needs.check_dtype(Operand::Q, &[DType::F16], "f16").is_err());
    }
}
