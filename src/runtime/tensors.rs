//! A call's buffers as cudarc slices.

use std::{fmt, sync::Arc};

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use super::{PreparedMask, RawTensors, raw::Needs};
use crate::{
    error::{Result, ensure},
    problem::{DType, Layout, Operand, tensors},
};

/// The buffers of a call, for [`Plan::run`](super::Plan::run). Each starts at its tensor's first
/// element and reaches at least to the last; the problem has the shapes and strides.
#[must_use]
pub struct Tensors<'a> {
    slices: [Option<Slice<'a>>; Operand::COUNT],
    /// The layout that the mask was prepared with, if it was, and how much of the summary the scan wrote.
    prepared: Option<(Layout, usize)>,
    backward: bool,
}

impl<'a> Tensors<'a> {
    /// Q, K, V and the output. 8-bit K and V are slices of their own type, or of `u8`.
    pub fn new<T: Element, KV: Element>(
        q: &'a impl DevicePtr<T>,
        k: &'a impl DevicePtr<KV>,
        v: &'a impl DevicePtr<KV>,
        out: &'a mut impl DevicePtrMut<T>,
    ) -> Self {
        Self::of_any_types(Access::Read(q), [Access::Read(k), Access::Read(v)], out)
    }

    /// Like [`new`](Self::new), where Q is [8-bit](crate::ProblemBuilder::fp8) too.
    pub fn fp8<T: Element, Narrow: Element>(
        q: &'a impl DevicePtr<Narrow>,
        k: &'a impl DevicePtr<Narrow>,
        v: &'a impl DevicePtr<Narrow>,
        out: &'a mut impl DevicePtrMut<T>,
    ) -> Self {
        Self::of_any_types(Access::Read(q), [Access::Read(k), Access::Read(v)], out)
    }

    fn of_any_types<Q: Element, KV: Element, T: Element>(
        q: Access<'a, Q>,
        [k, v]: [Access<'a, KV>; 2],
        out: &'a mut impl DevicePtrMut<T>,
    ) -> Self {
        Self::lengths()
            .with(Operand::Q, q)
            .with(Operand::K, k)
            .with(Operand::V, v)
            .with(Operand::Out, Access::Write(out))
    }

    /// Like [`new`](Self::new), for a problem that [appends](crate::ProblemBuilder::append) to K and V. If those
    /// lie in one buffer, use [`Plan::run_raw`](super::Plan::run_raw).
    pub fn appending<Q: Element, KV: Element, T: Element>(
        q: &'a impl DevicePtr<Q>,
        k: &'a mut impl DevicePtrMut<KV>,
        v: &'a mut impl DevicePtrMut<KV>,
        out: &'a mut impl DevicePtrMut<T>,
    ) -> Self {
        Self::of_any_types(Access::Read(q), [Access::Write(k), Access::Write(v)], out)
    }

    /// None yet. A [`Scheduler`](super::Scheduler) needs only lengths and offsets.
    pub fn lengths() -> Self {
        Self { slices: [const { None }; Operand::COUNT], prepared: None, backward: false }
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
        Self { backward: true, ..Self::lengths() }
            .with(Operand::Q, Access::Read(q))
            .with(Operand::K, Access::Read(k))
            .with(Operand::V, Access::Read(v))
            .with(Operand::Out, Access::Read(out))
            .with(Operand::Stats, Access::Read(stats))
            .with(Operand::OutGrad, Access::Read(out_grad))
    }

    /// Where a backward call writes the gradients of Q, K and V. It overwrites every element.
    pub fn grads<T: Element>(
        self,
        q: &'a mut impl DevicePtrMut<T>,
        k: &'a mut impl DevicePtrMut<T>,
        v: &'a mut impl DevicePtrMut<T>,
    ) -> Self {
        self.with(Operand::QGrad, Access::Write(q))
            .with(Operand::KGrad, Access::Write(k))
            .with(Operand::VGrad, Access::Write(v))
    }

    /// The mask tensor, if the problem has one. A boolean mask is a slice of `bool` or of `u8`.
    pub fn mask<T: Element>(self, mask: &'a impl DevicePtr<T>) -> Self {
        Self { prepared: None, ..self }.with(Operand::Mask, Access::Read(mask))
    }

    /// In place of [`mask`](Self::mask), if the problem has a prepared one.
    pub fn prepared_mask<T: Element>(self, prepared: &PreparedMask<'a, T>) -> Self {
        Self { prepared: Some((prepared.layout, prepared.written_bytes)), ..self }
            .with(Operand::Mask, Access::Read(prepared.mask))
            .with(Operand::MaskSummary, Access::Read(prepared.summary))
    }

    /// One of the problem's [tables](crate::ProblemBuilder::table), counted from 0.
    ///
    /// # Panics
    /// If `place` is 8 or more, which no problem has.
    pub fn table<T: Entry>(self, place: usize, table: &'a impl DevicePtr<T>) -> Self {
        self.with(Operand::TABLES[place], Access::Read(table))
    }

    /// Where a backward call writes that table's [gradient](crate::ProblemBuilder::table_grad).
    ///
    /// # Panics
    /// As [`table`](Self::table) does.
    pub fn table_grad(self, place: usize, grad: &'a mut impl DevicePtrMut<f32>) -> Self {
        self.with(Operand::TABLE_GRADS[place], Access::Write(grad))
    }

    /// Scratch memory of any contents: [`Plan::workspace_bytes`](super::Plan::workspace_bytes) or
    /// more, aligned to 16 bytes.
    pub fn workspace(self, workspace: &'a mut impl DevicePtrMut<u8>) -> Self {
        self.with(Operand::Workspace, Access::Write(workspace))
    }

    fn with<T: Sealed>(mut self, operand: Operand, access: Access<'a, T>) -> Self {
        self.slices[operand as usize] = Some(T::erase(access));
        self
    }

    /// Checks every slice, then orders its use on `stream` until the guards are dropped.
    pub(super) fn bind<'s>(
        &'s mut self,
        needs: &Needs<'_>,
        stream: &'s CudaStream,
    ) -> Result<(RawTensors, [Option<SyncOnDrop<'s>>; Operand::COUNT])> {
        needs.check_direction(self.backward)?;
        needs.check_prepared(self.prepared.as_ref().map(|(layout, _)| layout))?;
        for (operand, slice) in Operand::ALL.into_iter().zip(&self.slices) {
            slice.as_ref().map_or(Ok(()), |slice| slice.check(operand, needs, stream))?;
        }
        let (mut raw, mut guards) = (RawTensors::new(0, 0, 0, 0), [const { None }; Operand::COUNT]);
        for ((operand, slice), held) in Operand::ALL.into_iter().zip(&mut self.slices).zip(&mut guards) {
            let Some(slice) = slice else { continue };
            let (bytes, (address, guard)) = slice.bind(stream);
            raw.addresses.set(operand, address);
            match operand {
                Operand::Workspace => raw.workspace_bytes = bytes,
                Operand::MaskSummary => raw.summary_bytes = self.prepared.map_or(0, |(_, written)| written),
                _ => {}
            }
            *held = Some(guard);
        }
        Ok((raw, guards))
    }
}

/// `T` stands for any [`Element`].
macro_rules! setter {
    ($(#[$doc:meta])* $variant:ident $name:ident) => {};
    ($(#[$doc:meta])* $variant:ident $name:ident reads T) => {
        $(#[$doc])*
        pub fn $name<T: Element>(self, $name: &'a impl DevicePtr<T>) -> Self {
            self.with(Operand::$variant, Access::Read($name))
        }
    };
    ($(#[$doc:meta])* $variant:ident $name:ident writes T) => {
        $(#[$doc])*
        pub fn $name<T: Element>(self, $name: &'a mut impl DevicePtrMut<T>) -> Self {
            self.with(Operand::$variant, Access::Write($name))
        }
    };
    ($(#[$doc:meta])* $variant:ident $name:ident reads i32) => {
        $(#[$doc])*
        pub fn $name<T: Index>(self, $name: &'a impl DevicePtr<T>) -> Self {
            self.with(Operand::$variant, Access::Read($name))
        }
    };
    ($(#[$doc:meta])* $variant:ident $name:ident reads $type:ident) => {
        $(#[$doc])*
        pub fn $name(self, $name: &'a impl DevicePtr<$type>) -> Self {
            self.with(Operand::$variant, Access::Read($name))
        }
    };
    ($(#[$doc:meta])* $variant:ident $name:ident writes $type:ident) => {
        $(#[$doc])*
        pub fn $name(self, $name: &'a mut impl DevicePtrMut<$type>) -> Self {
            self.with(Operand::$variant, Access::Write($name))
        }
    };
}

macro_rules! declare_setters {
    ($($(#[$doc:meta])* $variant:ident $name:ident $(: $access:ident $type:ident)? = $spec:expr;)*) => {
        impl<'a> Tensors<'a> {
            $(setter!($(#[$doc])* $variant $name $($access $type)?);)*
        }
    };
}
tensors!(declare_setters);

impl fmt::Debug for Tensors<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let given = Operand::ALL
            .iter()
            .zip(&self.slices)
            .filter(|(_, slice)| slice.is_some())
            .map(|(operand, _)| operand);
        formatter.debug_tuple("Tensors").field(&given.collect::<Vec<_>>()).finish()
    }
}

/// What a tensor's slice can hold: [`f16`](struct@f16), [`bf16`], `f32`, `bool`, [`F8E4M3`], [`F8E5M2`],
/// or `u8` for any dtype of one byte.
pub trait Element: Sealed {}

impl Element for f16 {}
impl Element for bf16 {}
impl Element for f32 {}
impl Element for bool {}
impl Element for u8 {}
impl Element for F8E4M3 {}
impl Element for F8E5M2 {}

/// What a slice of offsets, lengths or pages can hold: `i32`, or `u32`, whose numbers from 2³¹ on count as negative.
pub trait Index: Sealed {}

impl Index for i32 {}
impl Index for u32 {}

/// What a table's slice can hold: an [`Element`], `i32` or `i64`.
pub trait Entry: Sealed {}

impl<T: Element> Entry for T {}
impl Entry for i32 {}
impl Entry for i64 {}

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

    pub(super) fn bytes(&self) -> usize {
        self.slice().num_bytes()
    }

    pub(super) fn check(&self, operand: Operand, needs: &Needs<'_>, stream: &CudaStream) -> Result<()> {
        self.check_context(operand, stream)?;
        ensure!(
            matches!(self, Self::Write(_)) || !operand.spec().is_appended_to(&needs.problem.options),
            Invalid,
            "the problem appends to {operand:?}; start from `Tensors::appending`"
        );
        needs.check_dtype(operand, T::HOLDS, T::NAME)?;
        needs.check_size(operand, self.bytes())
    }

    pub(super) fn check_context(&self, operand: impl fmt::Debug, stream: &CudaStream) -> Result<()> {
        let (theirs, ours) = (self.slice().stream().context(), stream.context());
        ensure!(
            theirs == ours,
            Invalid,
            "{operand:?} is in another context (GPU {}) than the plan (GPU {}); copy it there",
            theirs.ordinal(),
            ours.ordinal()
        );
        ensure!(
            Arc::ptr_eq(theirs, ours),
            Invalid,
            "{operand:?} and the stream come from two `CudaContext` values, whose work cudarc does not order; \
             make both from one, which `RuntimeBuilder::context` takes too"
        );
        Ok(())
    }

    fn bind<'s>(&'s mut self, stream: &'s CudaStream) -> Bound<'s> {
        let bytes = self.bytes();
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
            fn check(&self, operand: Operand, needs: &Needs<'_>, stream: &CudaStream) -> Result<()> {
                match self {
                    $(Self::$variant(access) => access.check(operand, needs, stream),)*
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
    E4M3(F8E4M3) holds F8E4M3;
    E5M2(F8E5M2) holds F8E5M2;
    I32(i32) holds I32;
    U32(u32) holds I32;
    I64(i64) holds I64;
    U64(u64) holds U64;
}
