//! What a call's functions read besides their position: tables on the device, and numbers.

use std::{
    fmt,
    hash::{Hash, Hasher},
    ops::Deref,
    str::FromStr,
};

use ordered_float::OrderedFloat;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use crate::{
    error::{Error, Result, error},
    problem::DType,
};

pub const MOST_TABLES: usize = 8;
pub const MOST_NUMBERS: usize = 32;

/// Up to `N` items, in place. It counts those that it had no room for, so that validation can refuse them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct List<T, const N: usize> {
    pub count: usize,
    items: [T; N],
}

impl<T: Copy + Default, const N: usize> List<T, N> {
    pub fn push(&mut self, item: T) {
        self.items.get_mut(self.count).into_iter().for_each(|it| *it = item);
        self.count += 1;
    }
}

impl<T: Copy + Default, const N: usize> Default for List<T, N> {
    fn default() -> Self {
        Self { count: 0, items: [T::default(); N] }
    }
}

impl<T: Copy + Default, const N: usize> FromIterator<T> for List<T, N> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut list = Self::default();
        items.into_iter().for_each(|it| list.push(it));
        list
    }
}

impl<T, const N: usize> Deref for List<T, N> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items[..self.count.min(N)]
    }
}

impl<T: Hash, const N: usize> Hash for List<T, N> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self[..].hash(state);
    }
}

impl<T: Serialize, const N: usize> Serialize for List<T, N> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self[..].serialize(serializer)
    }
}

impl<'de, T: Copy + Default + Deserialize<'de>, const N: usize> Deserialize<'de> for List<T, N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Vec::deserialize(deserializer)?.into_iter().collect())
    }
}

/// A [number](crate::ProblemBuilder::number) that a function reads. Make one from an `i32` or an `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Scalar {
    #[doc(hidden)]
    Int(i32),
    #[doc(hidden)]
    Float(OrderedFloat<f32>),
}

impl Scalar {
    /// One of the same type, which any function can take.
    pub(crate) fn less_value(self) -> Self {
        if matches!(self, Self::Int(_)) { 1.into() } else { 1.0.into() }
    }
}

impl Default for Scalar {
    fn default() -> Self {
        Self::Int(0)
    }
}

impl From<i32> for Scalar {
    fn from(value: i32) -> Self {
        Self::Int(value)
    }
}

impl From<f32> for Scalar {
    fn from(value: f32) -> Self {
        Self::Float(value.into())
    }
}

impl Serialize for Scalar {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Int(value) => serializer.serialize_i32(value),
            Self::Float(value) => serializer.serialize_f64(value.0.into()),
        }
    }
}

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        toml::Value::deserialize(deserializer)?.to_string().parse().map_err(D::Error::custom)
    }
}

impl FromStr for Scalar {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = text.trim();
        let parsed = match number.contains(|it: char| it == '.' || it.is_alphabetic()) {
            true => number.parse::<f32>().ok().map(Self::from),
            false => number.parse::<i32>().ok().map(Self::from),
        };
        parsed.ok_or_else(|| {
            error!(Invalid, "`{text}` is no number; give a float, or an integer that fits 32 bits")
        })
    }
}

/// A tensor that functions index. It is spelled `fp32[16, 257]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Table {
    pub dtype: DType,
    pub shape: List<u32, 4>,
}

impl Table {
    pub fn new(dtype: DType, shape: impl IntoIterator<Item = usize>) -> Self {
        Self { dtype, shape: shape.into_iter().map(|size| size.try_into().unwrap_or(u32::MAX)).collect() }
    }

    /// With ones in front.
    pub fn sizes(&self) -> [u32; 4] {
        std::array::from_fn(|axis| (axis + self.shape.len()).checked_sub(4).map_or(1, |it| self.shape[it]))
    }

    /// Kernels depend only on its dtype and rank.
    pub fn less_sizes(&self) -> Self {
        Self::new(self.dtype, self.shape.iter().map(|_| 2))
    }
}

impl Default for Table {
    fn default() -> Self {
        Self::new(DType::F32, [])
    }
}

impl fmt::Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{:?}", self.dtype, &self.shape[..])
    }
}

impl FromStr for Table {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unreadable = || {
            error!(Invalid, "cannot read the table `{text}`; give a dtype and a shape, as in fp32[16, 257]")
        };
        let (dtype, sizes) =
            text.trim().strip_suffix(']').and_then(|it| it.split_once('[')).ok_or_else(unreadable)?;
        let sizes = sizes.split(',').map(str::trim).filter(|it| !it.is_empty());
        let shape = sizes.map(|it| it.parse().map_err(|_| unreadable())).collect::<Result<Vec<_>>>()?;
        Ok(Self::new(DType::among(dtype, &DType::OF_TABLES)?, shape))
    }
}
