//! A call's buffers as cudarc slices.

use std::fmt;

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
    /// The layout that the mask was prepared with, if it was.
    prepared: Option<Layout>,
}

impl<'a> Tensors<'a> {
    /// Q, K, V and the output. 8-bit K and V are slices of `u8`.
    pub fn new<T: Element, KV: Element>(
        q: &'a impl DevicePtr<T>,
        k: &'a impl DevicePtr<KV>,
        v: &'a impl DevicePtr<KV>,
        out: &'a mut impl DevicePtrMut<T>,
    ) -> Self {
        Self { slices: Default::default(), prepared: None }
            .with(Role::Q, Access::Read(q))
            .with(Role::K, Access::Read(k))
            .with(Role::V, Access::Read(v))
            .with(Role::Out, Access::Write(out))
    }

    /// The mask tensor, if the problem has one. A boolean mask is a slice of `bool` or of `u8`.
    pub fn mask<T: Element>(self, mask: &'a impl DevicePtr<T>) -> Self {
        Self { prepared: None, ..self }.with(Role::Mask, Access::Read(mask))
    }

    /// In place of [`mask`](Self::mask), if the problem has a prepared one.
    pub fn prepared_mask<T: Element>(self, prepared: &PreparedMask<'a, T>) -> Self {
        Self { prepared: Some(prepared.layout), ..self }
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
        needs.check_prepared(self.prepared.as_ref())?;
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
                Role::MaskSummary => raw.summary_bytes = bytes,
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
    const HOLDS: &[DType];
    const NAME: &str;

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
}
