//! A call's buffers as cudarc slices.

use std::{fmt, sync::Arc};

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};
use half::{bf16, f16};

use super::{
    PreparedMask, RawTensors,
    raw::{Needs, ROLES},
};
use crate::{
    error::{Result, ensure},
    plan::Role,
    problem::{DType, Layout},
};

/// The buffers of a call, for [`Plan::run`](super::Plan::run). Each starts at its tensor's first
/// element and reaches at least to the last; the problem has the shapes and strides.
#[must_use]
pub struct Tensors<'a> {
    slices: [Option<Slice<'a>>; ROLES.len()],
    /// The layout that the mask was prepared with, if it was, and how much of the summary the scan wrote.
    prepared: Option<(Layout, usize)>,
    backward: bool,
}

impl<'a> Tensors<'a> {
    /// Q, K, V and the output. 8-bit K and V are slices of `u8`.
    pub fn new<T: Element, KV: Element>(
        q: &'a impl DevicePtr<T>,
        k: &'a impl DevicePtr<KV>,
        v: &'a impl DevicePtr<KV>,
        out: &'a mut impl DevicePtrMut<T>,
    ) -> Self {
        Self { slices: Default::default(), prepared: None, backward: false }
            .with(Role::Q, Access::Read(q))
            .with(Role::K, Access::Read(k))
            .with(Role::V, Access::Read(v))
            .with(Role::Out, Access::Write(out))
    }

    /// For a [backward](crate::ProblemBuilder::backward) problem: the forward call's inputs, output and
    /// [`stats`](Self::stats), and the output's gradient. It also needs [`grads`](Self::grads), and the
    /// mask, key lengths and seed that the forward call had.
    ///
    /// ```no_run
    /// use sdpa_tune::{DType, Problem, Runtime, Tensors, half::bf16};
    ///
    /// let runtime = Runtime::new(0)?;
    /// let problem = Problem::builder(DType::Bf16, [2, 8, 1024, 64]).dropout(0.1);
    /// let (forward, backward) = (runtime.plan(&problem.build()?)?, runtime.plan(&problem.backward().build()?)?);
    ///
    /// let stream = runtime.context().default_stream();
    /// let tensor = || stream.alloc_zeros::<bf16>(2 * 8 * 1024 * 64);
    /// let (q, k, v, mut out) = (tensor()?, tensor()?, tensor()?, tensor()?);
    /// let mut stats = stream.alloc_zeros::<f32>(2 * 8 * 1024 * 2)?;
    /// let bytes = forward.workspace_bytes().max(backward.workspace_bytes());
    /// let mut workspace = stream.alloc_zeros::<u8>(bytes.max(1))?;
    /// let seed = stream.clone_htod(&[42, 0])?;
    /// let tensors = Tensors::new(&q, &k, &v, &mut out).stats(&mut stats);
    /// forward.run(&stream, tensors.seed(&seed).workspace(&mut workspace))?;
    ///
    /// let (out_grad, mut dq, mut dk, mut dv) = (tensor()?, tensor()?, tensor()?, tensor()?);
    /// let tensors = Tensors::backward(&q, &k, &v, &out, &stats, &out_grad).grads(&mut dq, &mut dk, &mut dv);
    /// backward.run(&stream, tensors.seed(&seed).workspace(&mut workspace))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn backward<T: Element>(
        q: &'a impl DevicePtr<T>,
        k: &'a impl DevicePtr<T>,
        v: &'a impl DevicePtr<T>,
        out: &'a impl DevicePtr<T>,
        stats: &'a impl DevicePtr<f32>,
        out_grad: &'a impl DevicePtr<T>,
    ) -> Self {
        Self { slices: Default::default(), prepared: None, backward: true }
            .with(Role::Q, Access::Read(q))
            .with(Role::K, Access::Read(k))
            .with(Role::V, Access::Read(v))
            .with(Role::Out, Access::Read(out))
            .with(Role::Stats, Access::Read(stats))
            .with(Role::OutGrad, Access::Read(out_grad))
    }

    /// Where a backward call writes the gradients of Q, K and V. It overwrites every element.
    pub fn grads<T: Element>(
        self,
        q: &'a mut impl DevicePtrMut<T>,
        k: &'a mut impl DevicePtrMut<T>,
        v: &'a mut impl DevicePtrMut<T>,
    ) -> Self {
        self.with(Role::QGrad, Access::Write(q))
            .with(Role::KGrad, Access::Write(k))
            .with(Role::VGrad, Access::Write(v))
    }

    /// Where a backward call writes the mask's gradient, if the problem
    /// [asks for it](crate::ProblemBuilder::mask_grad).
    pub fn mask_grad<T: Element>(self, grad: &'a mut impl DevicePtrMut<T>) -> Self {
        self.with(Role::MaskGrad, Access::Write(grad))
    }

    /// The mask tensor, if the problem has one. A boolean mask is a slice of `bool` or of `u8`.
    pub fn mask<T: Element>(self, mask: &'a impl DevicePtr<T>) -> Self {
        Self { prepared: None, ..self }.with(Role::Mask, Access::Read(mask))
    }

    /// In place of [`mask`](Self::mask), if the problem has a prepared one.
    pub fn prepared_mask<T: Element>(self, prepared: &PreparedMask<'a, T>) -> Self {
        Self { prepared: Some((prepared.layout, prepared.written_bytes)), ..self }
            .with(Role::Mask, Access::Read(prepared.mask))
            .with(Role::MaskSummary, Access::Read(prepared.summary))
    }

    /// The number of keys of each batch entry, if the problem has them.
    pub fn key_lengths(self, lengths: &'a impl DevicePtr<i32>) -> Self {
        self.with(Role::KeyLengths, Access::Read(lengths))
    }

    /// Asks for the row statistics, contiguous as (batch, heads, len_q, 2): a maximum `m` and the
    /// sum of `exp(score - m)`. A row's log-sum-exp is `m + ln(sum)`.
    pub fn stats(self, stats: &'a mut impl DevicePtrMut<f32>) -> Self {
        self.with(Role::Stats, Access::Write(stats))
    }

    /// Asks a forward call for each row's log-sum-exp, contiguous as (batch, heads, len_q). It is that of
    /// the scores before dropout, and `-inf` for a row that sees no key.
    pub fn lse(self, lse: &'a mut impl DevicePtrMut<f32>) -> Self {
        self.with(Role::Lse, Access::Write(lse))
    }

    /// For a backward call, the gradient of [`lse`](Self::lse), of its shape. The default is zeros.
    pub fn lse_grad(self, grad: &'a impl DevicePtr<f32>) -> Self {
        self.with(Role::LseGrad, Access::Read(grad))
    }

    /// A seed and an offset, if the problem has dropout. The same two numbers drop the same weights, so
    /// change either between steps. They are read on the device, where a graph's replay can change them.
    pub fn seed(self, seed_and_offset: &'a impl DevicePtr<u64>) -> Self {
        self.with(Role::Seed, Access::Read(seed_and_offset))
    }

    /// Where a forward call writes the attention weights, if the problem
    /// [asks for them](crate::ProblemBuilder::weights). It then needs [`stats`](Self::stats) too.
    ///
    /// ```no_run
    /// use sdpa_tune::{DType, Problem, Runtime, Tensors, Weights};
    ///
    /// let runtime = Runtime::new(0)?;
    /// let problem = Problem::builder(DType::F32, [32, 8, 20, 64]).len_k(10).weights(Weights::Averaged);
    /// let plan = runtime.plan(&problem.build()?)?;
    ///
    /// let stream = runtime.context().default_stream();
    /// let floats = |per_entry: usize| stream.alloc_zeros::<f32>(32 * per_entry);
    /// let (q, kv, mut out) = (floats(8 * 20 * 64)?, floats(8 * 10 * 64)?, floats(8 * 20 * 64)?);
    /// let (mut stats, mut weights) = (floats(8 * 20 * 2)?, floats(20 * 10)?);
    /// let mut workspace = stream.alloc_zeros::<u8>(plan.workspace_bytes().max(1))?;
    /// let tensors = Tensors::new(&q, &kv, &kv, &mut out).stats(&mut stats).weights(&mut weights);
    /// plan.run(&stream, tensors.workspace(&mut workspace))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn weights<T: Element>(self, weights: &'a mut impl DevicePtrMut<T>) -> Self {
        self.with(Role::Weights, Access::Write(weights))
    }

    /// The gradient of the weights, if a backward problem has them.
    pub fn weights_grad<T: Element>(self, grad: &'a impl DevicePtr<T>) -> Self {
        self.with(Role::WeightsGrad, Access::Read(grad))
    }

    /// Scratch memory of any contents: [`Plan::workspace_bytes`](super::Plan::workspace_bytes) or
    /// more, aligned to 16 bytes.
    pub fn workspace(self, workspace: &'a mut impl DevicePtrMut<u8>) -> Self {
        self.with(Role::Workspace, Access::Write(workspace))
    }

    fn with<T: Sealed>(mut self, role: Role, access: Access<'a, T>) -> Self {
        let place = ROLES.iter().position(|&known| known == role).expect("every setter's role is in ROLES");
        self.slices[place] = Some(T::erase(access));
        self
    }

    /// Checks every slice, then orders its use on `stream` until the guards are dropped.
    pub(super) fn bind<'s>(
        &'s mut self,
        needs: &Needs<'_>,
        stream: &'s CudaStream,
    ) -> Result<(RawTensors, [Option<SyncOnDrop<'s>>; ROLES.len()])> {
        needs.check_direction(self.backward)?;
        needs.check_prepared(self.prepared.as_ref().map(|(layout, _)| layout))?;
        for (role, slice) in ROLES.into_iter().zip(&self.slices) {
            slice.as_ref().map_or(Ok(()), |slice| slice.check(role, needs, stream))?;
        }
        let (mut raw, mut guards) = (RawTensors::new(0, 0, 0, 0), [const { None }; ROLES.len()]);
        for ((role, slice), held) in ROLES.into_iter().zip(&mut self.slices).zip(&mut guards) {
            let Some(slice) = slice else { continue };
            let (bytes, (address, guard)) = slice.bind(stream);
            raw.addresses.set(role, address);
            match role {
                Role::Workspace => raw.workspace_bytes = bytes,
                Role::MaskSummary => raw.summary_bytes = self.prepared.map_or(0, |(_, written)| written),
                _ => {}
            }
            *held = Some(guard);
        }
        Ok((raw, guards))
    }
}

impl fmt::Debug for Tensors<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let given = ROLES.iter().zip(&self.slices).filter(|(_, slice)| slice.is_some()).map(|(role, _)| role);
        formatter.debug_tuple("Tensors").field(&given.collect::<Vec<_>>()).finish()
    }
}

/// What a tensor's slice can hold: [`f16`](struct@f16), [`bf16`], `f32`, `bool`, or `u8` for any
/// dtype of one byte.
pub trait Element: Sealed {}

impl Element for f16 {}
impl Element for bf16 {}
impl Element for f32 {}
impl Element for bool {}
impl Element for u8 {}

pub trait Sealed: Sized + 'static {
    #[doc(hidden)]
    const HOLDS: &[DType];
    #[doc(hidden)]
    const NAME: &str;

    #[doc(hidden)]
    fn erase(access: Access<'_, Self>) -> Slice<'_>;
}

pub enum Access<'a, T> {
    Read(&'a dyn DevicePtr<T>),
    Write(&'a mut dyn DevicePtrMut<T>),
}

impl<T: Sealed> Access<'_, T> {
    fn slice(&self) -> &dyn DeviceSlice<T> {
        match self {
            Self::Read(slice) => *slice,
            Self::Write(slice) => &**slice,
        }
    }

    pub(super) fn check(&self, role: Role, needs: &Needs<'_>, stream: &CudaStream) -> Result<()> {
        let (theirs, ours) = (self.slice().stream().context(), stream.context());
        ensure!(
            theirs == ours,
            Invalid,
            "{role:?} is in another context (GPU {}) than the plan (GPU {}); copy it there",
            theirs.ordinal(),
            ours.ordinal()
        );
        ensure!(
            Arc::ptr_eq(theirs, ours),
            Invalid,
            "{role:?} and the stream come from two `CudaContext` values, whose work cudarc does not order; \
             make both from one, which `RuntimeBuilder::context` takes too"
        );
        needs.check_dtype(role, T::HOLDS, T::NAME)?;
        needs.check_size(role, self.slice().num_bytes())
    }

    fn bind<'s>(&'s mut self, stream: &'s CudaStream) -> Bound<'s> {
        let bytes = self.slice().num_bytes();
        match self {
            Self::Read(slice) => (bytes, slice.device_ptr(stream)),
            Self::Write(slice) => (bytes, slice.device_ptr_mut(stream)),
        }
    }
}

/// A slice's size in bytes, its address, and the guard that marks its use when dropped.
type Bound<'s> = (usize, (u64, SyncOnDrop<'s>));

/// Declares `Slice`, which holds a slice of any element type without allocating.
macro_rules! slices {
    ($($variant:ident($type:ty) holds $($dtype:ident)|*;)*) => {
        pub enum Slice<'a> {
            $($variant(Access<'a, $type>),)*
        }

        impl Slice<'_> {
            fn check(&self, role: Role, needs: &Needs<'_>, stream: &CudaStream) -> Result<()> {
                match self {
                    $(Self::$variant(access) => access.check(role, needs, stream),)*
                }
            }

            fn bind<'s>(&'s mut self, stream: &'s CudaStream) -> Bound<'s> {
                match self {
                    $(Self::$variant(access) => access.bind(stream),)*
                }
            }
        }

        $(impl Sealed for $type {
            const HOLDS: &[DType] = &[$(DType::$dtype),*];
            const NAME: &str = stringify!($type);

            fn erase(access: Access<'_, Self>) -> Slice<'_> {
                Slice::$variant(access)
            }
        })*
    };
}

slices! {
    F16(f16) holds F16;
    Bf16(bf16) holds Bf16;
    F32(f32) holds F32;
    Bool(bool) holds Bool;
    U8(u8) holds Bool | F8E4M3 | F8E5M2;
    I32(i32) holds;
    U64(u64) holds;
}
