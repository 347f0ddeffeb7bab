//! Numbers that are computed both ways at once.

use std::ops::AddAssign;

use crate::problem::DType;

#[derive(Clone, Copy, Debug)]
pub struct Number {
    pub exact: f64,
    /// With every intermediate tensor rounded to Q's precision, and sums accumulated in `f32`.
    pub plain: f32,
    /// False where it is a sum of no terms, which every kernel must give as exactly zero.
    pub has_terms: bool,
}

impl Number {
    pub const ZERO: Self = Self { exact: 0.0, plain: 0.0, has_terms: false };

    pub(super) fn new(exact: f64, plain: f64) -> Self {
        Self { exact, plain: plain as f32, has_terms: true }
    }

    pub(super) fn dot_product(left: &[f32], right: &[f32]) -> Self {
        let (exact, plain) = left.iter().zip(right).fold((0.0, 0.0), |(wide, narrow), (&x, &y)| {
            (wide + f64::from(x) * f64::from(y), narrow + x * y)
        });
        Self { exact, plain, has_terms: true }
    }

    /// The same, where the plain way has first rounded both to the precision of E4M3.
    pub(super) fn coarse_dot_product(left: &[f32], right: &[f32]) -> Self {
        let plain = left.iter().zip(right).map(|(&x, &y)| coarse(x) * coarse(y)).sum();
        Self { plain, ..Self::dot_product(left, right) }
    }

    /// Like [`add_multiple`](Self::add_multiple), with this and the row so rounded.
    pub(super) fn add_coarse_multiple(self, row: &[f32], sums: &mut [Self]) {
        for (sum, &value) in sums.iter_mut().zip(row) {
            *sum += Self {
                exact: self.exact * f64::from(value),
                plain: coarse(self.plain) * coarse(value),
                ..self
            };
        }
    }

    pub(super) fn rounded(self, dtype: DType) -> Self {
        Self { plain: rounded(dtype, self.plain.into()) as f32, ..self }
    }

    pub(super) fn scaled(self, factor: f64) -> Self {
        Self { exact: self.exact * factor, plain: (f64::from(self.plain) * factor) as f32, ..self }
    }

    pub(super) fn times(self, other: Self) -> Self {
        Self { exact: self.exact * other.exact, plain: self.plain * other.plain, ..self }
    }

    /// Adds this multiple of `row` to `sums`.
    pub(super) fn add_multiple(self, row: &[f32], sums: &mut [Self]) {
        for (sum, &value) in sums.iter_mut().zip(row) {
            *sum += Self { exact: self.exact * f64::from(value), plain: self.plain * value, ..self };
        }
    }
}

impl AddAssign for Number {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        self.exact += other.exact;
        self.plain += other.plain;
        self.has_terms |= other.has_terms;
    }
}

fn coarse(value: f32) -> f32 {
    rounded(DType::F8E4M3, value.into()) as f32
}

/// The largest relative error of one rounding to `dtype`.
pub fn unit_roundoff(dtype: DType) -> f64 {
    0.5_f64.powi(significant_bits(dtype))
}

fn significant_bits(dtype: DType) -> i32 {
    match dtype {
        DType::F8E4M3 => 4,
        DType::Bf16 => 8,
        DType::F16 => 11,
        _ => 24,
    }
}

/// Rounds to the precision of `dtype` but not to its range: an overflow would excuse any error.
pub fn rounded(dtype: DType, value: f64) -> f64 {
    if !value.is_finite() {
        return value;
    }
    let dropped = f64::MANTISSA_DIGITS as i32 - significant_bits(dtype);
    let bits = value.to_bits();
    let to_even = (1 << (dropped - 1)) - 1 + (bits >> dropped & 1);
    f64::from_bits((bits + to_even) >> dropped << dropped)
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn rounding_agrees_with_the_real_types() {
        for value in [1.003_906_25, 1.011_718_75, -0.3, 1234.567, 1.000_488_281_25] {
            assert_eq!(rounded(DType::Bf16, value), bf16::from_f64(value).to_f64());
            assert_eq!(rounded(DType::F16, value), f16::from_f64(value).to_f64());
            assert_eq!(rounded(DType::F32, value), f64::from(value as f32));
        }
    }
}
