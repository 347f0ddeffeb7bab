//! A call's buffers as addresses, and what a plan needs of each.

use crate::{
    cuda::Addresses,
    error::{Result, ensure, error},
    plan::{Binder, Role},
    problem::{DType, Layout, Operand, Problem},
};

pub(super) const ROLES: [Role; Role::COUNT] = [
    Role::Q,
    Role::K,
    Role::V,
    Role::Out,
    Role::Mask,
    Role::KeyLengths,
    Role::Stats,
    Role::Workspace,
    Role::MaskSummary,
    Role::Lse,
    Role::LseGrad,
    Role::Seed,
    Role::Weights,
    Role::OutGrad,
    Role::WeightsGrad,
    Role::QGrad,
    Role::KGrad,
    Role::VGrad,
    Role::MaskGrad,
];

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
        let addresses = [(Role::Q, q), (Role::K, k), (Role::V, v), (Role::Out, out)].into_iter().collect();
        Self { addresses, workspace_bytes: 0, summary_bytes: 0 }
    }

    /// For a backward problem: the forward call's inputs, output and row statistics, and the output's
    /// gradient. It also needs [`grads`](Self::grads).
    pub fn backward([q, k, v]: [u64; 3], out: u64, stats: u64, out_grad: u64) -> Self {
        Self::new(q, k, v, out).stats(stats).with(Role::OutGrad, out_grad)
    }

    /// Where to write the gradients of Q, K and V.
    pub fn grads(self, q: u64, k: u64, v: u64) -> Self {
        self.with(Role::QGrad, q).with(Role::KGrad, k).with(Role::VGrad, v)
    }

    /// The mask tensor.
    pub fn mask(self, address: u64) -> Self {
        self.with(Role::Mask, address)
    }

    /// What [`MaskScan::run_raw`](super::MaskScan::run_raw) wrote for the mask, and its size. The call
    /// needs the [`mask`](Self::mask) too. With the summary of another, its result is unspecified.
    pub fn mask_summary(self, address: u64, bytes: usize) -> Self {
        Self { summary_bytes: bytes, ..self.with(Role::MaskSummary, address) }
    }

    /// The number of keys of each batch entry.
    pub fn key_lengths(self, address: u64) -> Self {
        self.with(Role::KeyLengths, address)
    }

    /// Where to write the row statistics.
    pub fn stats(self, address: u64) -> Self {
        self.with(Role::Stats, address)
    }

    /// Where to write the log-sum-exp.
    pub fn lse(self, address: u64) -> Self {
        self.with(Role::Lse, address)
    }

    /// The gradient of the log-sum-exp.
    pub fn lse_grad(self, address: u64) -> Self {
        self.with(Role::LseGrad, address)
    }

    /// Dropout's seed and offset.
    pub fn seed(self, address: u64) -> Self {
        self.with(Role::Seed, address)
    }

    /// Where to write the attention weights.
    pub fn weights(self, address: u64) -> Self {
        self.with(Role::Weights, address)
    }

    /// The gradient of the attention weights.
    pub fn weights_grad(self, address: u64) -> Self {
        self.with(Role::WeightsGrad, address)
    }

    /// Where to write the mask's gradient.
    pub fn mask_grad(self, address: u64) -> Self {
        self.with(Role::MaskGrad, address)
    }

    /// Scratch memory, and its size.
    pub fn workspace(self, address: u64, bytes: usize) -> Self {
        Self { workspace_bytes: bytes, ..self.with(Role::Workspace, address) }
    }

    fn with(mut self, role: Role, address: u64) -> Self {
        self.addresses.set(role, address);
        self
    }

    pub(super) fn checked(&self, needs: &Needs<'_>) -> Result<&Addresses> {
        needs.check_size(Role::Workspace, self.workspace_bytes)?;
        needs.check_size(Role::MaskSummary, self.summary_bytes)?;
        ROLES.into_iter().try_for_each(|role| needs.check_address(role, self.addresses.address(role)))?;
        Ok(&self.addresses)
    }
}

/// What a plan needs of the buffers of a run.
pub(super) struct Needs<'a> {
    pub problem: &'a Problem,
    pub workspace_bytes: u64,
    pub summary_bytes: u64,
}

impl Needs<'_> {
    fn layout(&self, role: Role) -> Option<&Layout> {
        self.problem.layout(match role {
            Role::Q => Operand::Q,
            Role::K => Operand::K,
            Role::V => Operand::V,
            Role::Out => Operand::Out,
            Role::Mask => Operand::Mask,
            Role::Weights => Operand::Weights,
            Role::OutGrad => Operand::OutGrad,
            Role::WeightsGrad => Operand::WeightsGrad,
            Role::QGrad => Operand::QGrad,
            Role::KGrad => Operand::KGrad,
            Role::VGrad => Operand::VGrad,
            Role::MaskGrad => Operand::MaskGrad,
            _ => return None,
        })
    }

    fn is_backward(&self) -> bool {
        self.problem.backward.is_some()
    }

    fn is_optional(&self, role: Role) -> bool {
        match role {
            Role::Stats => !self.is_backward() && self.problem.weights.is_none(),
            _ => matches!(role, Role::Lse | Role::LseGrad),
        }
    }

    /// The size and alignment of a buffer, unless the problem has no place for one.
    fn memory(&self, role: Role) -> Option<(u64, u32)> {
        match role {
            Role::KeyLengths => {
                self.problem.rules.key_lengths.then(|| (4 * u64::from(self.problem.batch()), 4))
            }
            Role::Stats => Some((self.problem.stats_bytes(), 8)),
            Role::Lse => (!self.is_backward()).then(|| (4 * self.problem.rows(), 4)),
            Role::LseGrad => self.is_backward().then(|| (4 * self.problem.rows(), 4)),
            Role::Seed => (self.problem.dropout > 0.0).then_some((16, 8)),
            Role::Workspace => Some((self.workspace_bytes, 16)),
            Role::MaskSummary => self.problem.mask_prepared.then_some((self.summary_bytes, 16)),
            _ => self.layout(role).map(|layout| (layout.span_bytes(), layout.alignment)),
        }
    }

    /// A backward call only borrows the output, which a forward plan would write.
    pub fn check_direction(&self, backward: bool) -> Result<()> {
        let (theirs, remedy) =
            if backward { ("forward", "Tensors::new") } else { ("backward", "Tensors::backward") };
        ensure!(
            backward == self.is_backward(),
            Invalid,
            "the problem is a {theirs} one; start from `{remedy}`"
        );
        Ok(())
    }

    pub fn check_dtype(&self, role: Role, holds: &[DType], type_name: &str) -> Result<()> {
        match self.layout(role).map(|layout| layout.dtype) {
            Some(dtype) if !holds.contains(&dtype) => Err(error!(
                Invalid,
                "{role:?} is a slice of {type_name}, and the problem has it as {dtype}; make them agree"
            )),
            _ => Ok(()),
        }
    }

    pub fn check_size(&self, role: Role, bytes: usize) -> Result<()> {
        let needed = self.memory(role).map_or(0, |(needed, _)| needed);
        ensure!(
            bytes as u64 >= needed,
            Invalid,
            "{role:?} has {bytes} bytes and needs {needed}{}; pass a buffer that large",
            self.layout(role)
                .map(|it| format!(" for shape {:?} and strides {:?}", it.sizes, it.strides))
                .unwrap_or_default()
        );
        Ok(())
    }

    /// `prepared` is the layout that the call's mask was prepared with, if it was. This holds whether
    /// or not the config reads the summary, so that no new record can turn a call into an error.
    pub fn check_prepared(&self, prepared: Option<&Layout>) -> Result<()> {
        let wanted = self.problem.mask.filter(|_| self.problem.mask_prepared);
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

    pub fn check_address(&self, role: Role, address: u64) -> Result<()> {
        let Some((bytes, alignment)) = self.memory(role) else {
            let remedy = match role {
                Role::Lse | Role::Weights if self.is_backward() => "a backward call takes only its gradient",
                _ => "declare it in the builder",
            };
            ensure!(address == 0, Invalid, "{role:?} is given, and the problem has none; {remedy}");
            return Ok(());
        };
        ensure!(
            address != 0 || bytes == 0 || self.is_optional(role),
            Invalid,
            "{role:?} is missing; the problem needs it"
        );
        ensure!(
            address.is_multiple_of(alignment.into()) || bytes == 0,
            Invalid,
            "{role:?} at {address:#x} is not aligned to {alignment} bytes; {}",
            if self.layout(role).is_some() {
                "move it, or state its alignment in the builder"
            } else {
                "move it"
            }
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
        let needs = Needs { problem: &problem(), workspace_bytes: 64, summary_bytes: 0 };
        let good = RawTensors::new(256, 512, 770, 1024).key_lengths(2052).workspace(4096, 64);
        assert!(good.checked(&needs).is_ok() && good.stats(8).checked(&needs).is_ok());
        for (tensors, words) in [
            (good.with(Role::K, 514), "K at 0x202 is not aligned to 16"),
            (good.with(Role::Out, 0), "Out is missing"),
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
        let [forward, backward] =
            problems.each_ref().map(|problem| Needs { problem, workspace_bytes: 0, summary_bytes: 0 });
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
        for (role, needs, bytes) in [
            (Role::Seed, &forward, 16),
            (Role::Lse, &forward, 120),
            (Role::Weights, &forward, 100),
            (Role::LseGrad, &backward, 120),
            (Role::VGrad, &backward, 480),
            (Role::MaskGrad, &backward, 60),
        ] {
            assert!(needs.check_size(role, bytes).is_ok() && needs.check_size(role, bytes - 1).is_err());
        }
        assert!(forward.check_direction(true).is_err() && backward.check_direction(false).is_err());
        assert!(backward.check_dtype(Role::MaskGrad, &[DType::Bf16], "bf16").is_err());
    }

    #[test]
    fn a_prepared_mask_must_be_the_problems() {
        let masked = |shape, dtype, strides| {
            let builder = Problem::builder(DType::Bf16, shape).prepared_mask(dtype);
            builder.strides(Operand::Mask, strides).build().unwrap()
        };
        let (shape, shared) = ([2, 4, 9, 8], [0, 0, 9, 1]);
        let needs =
            Needs { problem: &masked(shape, DType::Bool, shared), workspace_bytes: 0, summary_bytes: 80 };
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
        let needs = Needs { problem: &problem(), workspace_bytes: 0, summary_bytes: 0 };
        for (role, bytes) in [(Role::K, 2 * (100 + 64 + 8)), (Role::KeyLengths, 8), (Role::Stats, 80)] {
            assert!(
                needs.check_size(role, bytes).is_ok() && needs.check_size(role, bytes - 1).is_err(),
                "{role:?}"
            );
        }
        assert!(needs.check_dtype(Role::Q, &[DType::Bf16], "bf16").is_ok());
        assert!(needs.check_dtype(Role::Q, &[DType::F16], "f16").is_err());
    }
}
