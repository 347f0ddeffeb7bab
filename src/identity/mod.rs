//! Which kernel a launch runs. This one identity keys the cache, names a bundle's cubins, and tells whether
//! a record is stale.

mod code;

use std::{
    fmt,
    str::FromStr,
    sync::{LazyLock, PoisonError, RwLock},
};

use foldhash::HashMap;

use self::code::code_of;
use crate::{
    arch::Arch,
    cuda::COMMON_FLAGS,
    error::{Error, Result, error},
    plan::{Kernel, Launch, Program},
    render::render,
};

/// A hash of a kernel's [code](code_of), its architecture and the compiler's flags. The code declares all
/// else that a launch must agree on: the parameters, the threads and the layout of shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KernelId(u128);

impl KernelId {
    /// This renders each kernel once in a process.
    pub fn of(launch: &Launch) -> Result<Self> {
        static KNOWN: LazyLock<RwLock<HashMap<Kernel, KernelId>>> = LazyLock::new(RwLock::default);
        if let Some(&id) = KNOWN.read().unwrap_or_else(PoisonError::into_inner).get(&launch.kernel) {
            return Ok(id);
        }
        tracing::debug!("identifying {}", launch.kernel.name);
        let id = Self::of_source(&render(launch)?, launch.kernel.arch);
        KNOWN.write().unwrap_or_else(PoisonError::into_inner).insert(launch.kernel.clone(), id);
        Ok(id)
    }

    pub fn of_source(source: &str, arch: Arch) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{} {}\n", arch.compiler_target(), COMMON_FLAGS.join(" ")).as_bytes());
        let mut bytes = [0; 16];
        hasher.update(&code_of(source)).finalize_xof().fill(&mut bytes);
        Self(u128::from_be_bytes(bytes))
    }
}

/// Changes whenever one of the program's kernels does.
pub fn hash_of_kernels(program: &Program) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    for launch in program.launches() {
        hasher.update(&KernelId::of(launch)?.0.to_be_bytes());
    }
    Ok(hasher.finalize().to_hex()[..16].to_owned())
}

impl fmt::Display for KernelId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:032x}", self.0)
    }
}

impl FromStr for KernelId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = u128::from_str_radix(text, 16);
        number.map(Self).map_err(|_| error!(Invalid, "`{text}` is no kernel's id, which is 32 hex digits"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        arch::Target,
        kernels,
        problem::{DType, Problem},
        render::{Renderer, templates},
    };

    #[test]
    fn only_a_kernels_own_code_and_architecture_change_its_id() {
        let problem = Problem::builder(DType::Bf16, [4, 16, 1024, 64]).build().unwrap();
        let target = Target::typical(Arch::SM_90);
        let program = kernels::program(&problem, &"hopper".parse().unwrap(), &target).unwrap();
        let launch = program.launches().last().unwrap();
        let id_with = |ending: &str, names: &str, arch| {
            let edit = |(name, text): (&'static str, &str)| {
                (name, if name.starts_with(names) { format!("{text}\n{ending}\n") } else { text.to_owned() })
            };
            let edited: Vec<_> = templates().into_iter().map(edit).collect();
            let renderer = Renderer::new(edited.iter().map(|(name, text)| (*name, &text[..]))).unwrap();
            KernelId::of_source(&renderer.render(launch).unwrap(), arch)
        };
        let id = KernelId::of(launch).unwrap();
        assert_eq!(id_with("  // A comment in every template.", "", Arch::SM_90), id);
        assert_eq!(id_with("int mended;", "kernels/warp_", Arch::SM_90), id);
        assert_ne!(id_with("int mended;", "kernels/hopper_", Arch::SM_90), id);
        assert_ne!(id_with("", "", "sm_80".parse().unwrap()), id);
        assert_eq!(id.to_string().parse::<KernelId>().unwrap(), id);
    }
}
