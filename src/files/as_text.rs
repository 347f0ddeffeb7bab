//! The types that files and messages hold as their `Display` and `FromStr` spell them.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use crate::{
    arch::Arch,
    function::{Function, Table},
    identity::KernelId,
    kernels::Config,
    problem::DType,
    workload::Mask,
};

macro_rules! as_text {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
            }
        }
    )*};
}

as_text!(Arch, Config, DType, Function, KernelId, Mask, Table);
