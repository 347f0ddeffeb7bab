//! Element types.

use std::{fmt, str::FromStr};

use crate::error::{Error, error, suggestion};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DType {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// IEEE single precision.
    F32,
    /// 8-bit float with 4 exponent bits and no infinities. For K and V, and [with them](crate::ProblemBuilder::fp8) Q.
    F8E4M3,
    /// 8-bit float with 5 exponent bits. For K and V only.
    F8E5M2,
    /// One byte, zero or not. For masks and tables only.
    Bool,
    /// For lengths and tables only.
    I32,
    /// For tables only.
    I64,
    /// For dropout's seed only.
    U64,
}

impl DType {
    /// Those that a call may name.
    const ALL: [Self; 6] = [Self::F16, Self::Bf16, Self::F32, Self::F8E4M3, Self::F8E5M2, Self::Bool];

    pub(crate) const OF_TABLES: [Self; 6] =
        [Self::F16, Self::Bf16, Self::F32, Self::Bool, Self::I32, Self::I64];

    pub(crate) fn among(text: &str, known: &[Self]) -> Result<Self, Error> {
        let lower = text.trim().to_lowercase();
        let name = lower.strip_prefix("torch.").unwrap_or(&lower);
        known.iter().copied().find(|dtype| dtype.spellings().contains(&name)).ok_or_else(|| {
            let names: Vec<_> = known.iter().map(|dtype| dtype.spellings()[0]).collect();
            error!(Invalid, "unknown dtype `{text}`; {}", suggestion(name, &names))
        })
    }

    pub(crate) fn bytes(self) -> u32 {
        match self {
            Self::I64 | Self::U64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::F8E4M3 | Self::F8E5M2 | Self::Bool => 1,
        }
    }

    pub(crate) fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16)
    }

    pub(crate) fn is_fp8(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2)
    }

    /// The canonical spelling comes first.
    fn spellings(self) -> &'static [&'static str] {
        match self {
            Self::F16 => &["fp16", "f16", "float16", "half"],
            Self::Bf16 => &["bf16", "bfloat16"],
            Self::F32 => &["fp32", "f32", "float32", "float"],
            Self::F8E4M3 => &["e4m3", "fp8", "fp8_e4m3", "float8_e4m3fn"],
            Self::F8E5M2 => &["e5m2", "fp8_e5m2", "float8_e5m2"],
            Self::Bool => &["bool", "boolean"],
            Self::I32 => &["i32", "int32"],
            Self::I64 => &["i64", "int64"],
            Self::U64 => &["u64"],
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.spellings()[0])
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::among(text, &Self::ALL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_spellings_name_the_same_dtype() {
        for spelling in ["bf16", "BF16", "bfloat16", " torch.bfloat16 "] {
            assert_eq!(spelling.parse::<DType>().unwrap(), DType::Bf16);
        }
        for dtype in DType::ALL {
            assert_eq!(dtype.to_string().parse::<DType>().unwrap(), dtype);
        }
    }

    #[test]
    fn a_typo_suggests_the_near_dtype() {
        let message = "bf61".parse::<DType>().unwrap_err().to_string();
        assert!(message.contains("did you mean `bf16`"), "{message}");
    }
}
