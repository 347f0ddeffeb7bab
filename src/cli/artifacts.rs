//! From chosen configs to cubins, source files and bundles. None of it needs a GPU.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    bundle::{Destination, Packer, Reach, contents, coverage},
    nvrtc, output,
};
use crate::{
    arch::Target,
    bundle::Bundle,
    db::{Database, Dispatcher, Record},
    error::{Error, Result},
    files,
    kernels::{self, Config},
    plan::{Program, distinct_launches},
    render::render,
    tune::{Built, Toolchain},
    workload::Workload,
};

/// A workload and the config to build for it.
#[derive(Clone, Debug)]
pub struct Pick {
    pub workload: Workload,
    pub config: Config,
    pub program: Arc<Program>,
    /// The measurement that speaks for the config, of this workload or of a near one.
    pub record: Option<Record>,
}

impl Pick {
    pub fn of_config(workload: Workload, config: Config, target: &Target) -> Result<Self> {
        let program = kernels::program(&workload.problem()?, &config, target);
        let program = Arc::new(program.map_err(|cause| cause.about(&workload))?);
        Ok(Self { workload, config, program, record: None })
    }

    pub fn of_dispatch(workload: Workload, dispatcher: &Dispatcher) -> Result<Self> {
        let choice = dispatcher.lookup(&workload.problem()?, None).map_err(|cause| cause.about(&workload))?;
        let record = choice.origin.record.as_deref().cloned();
        Ok(Self { workload, config: choice.config.clone(), program: choice.program.clone(), record })
    }

    /// Records that cannot be used are skipped with a warning.
    pub fn of_records<'a>(records: impl IntoIterator<Item = &'a Record>) -> Vec<Self> {
        let pick = |record: &Record| {
            let pick =
                Self::of_config(record.workload.clone(), record.checked()?.1, &record.measured_on.target())?;
            Ok(Self { record: Some(record.clone()), ..pick })
        };
        let usable = |record: &Record| {
            let warn = |cause: &Error| tracing::warn!("skipping the record of {}: {cause}", record.workload);
            pick(record).inspect_err(warn).ok()
        };
        records.into_iter().filter_map(usable).collect()
    }
}

/// Picks with their kernels compiled.
pub struct Artifacts<'a> {
    pub built: Vec<(Pick, Built)>,
    toolchain: Toolchain<'a>,
}

impl<'a> Artifacts<'a> {
    pub fn compile(toolchain: Toolchain<'a>, picks: &[Pick]) -> Result<Self> {
        let builder =
            nvrtc::compile_all(toolchain, &distinct_launches(picks.iter().map(|pick| &*pick.program)));
        let build = |pick: &Pick| {
            Ok((pick.clone(), builder.build(&pick.program).map_err(|cause| cause.about(&pick.workload))?))
        };
        Ok(Self { built: picks.iter().map(build).collect::<Result<_>>()?, toolchain })
    }

    /// The bundle that [`write`](Self::write) will add to. One that it could not is better found before the work.
    pub fn earlier_bundle(folder: &Path, target: &Target) -> Result<Bundle> {
        Bundle::read_replaceable(&bundle_path(folder, target))
    }

    /// Adds to `<arch>.bundle`, and writes each kernel's source in `<arch>/`. Returns a sentence that says so.
    pub fn write(&self, folder: &Path, target: &Target, reach: Reach) -> Result<String> {
        let (sources, packed) = (folder.join(target.arch.to_string()), bundle_path(folder, target));
        let (mut kernels, mut uses) = (HashSet::new(), HashMap::new());
        for (pick, _) in &self.built {
            for launch in pick.program.launches().filter(|launch| kernels.insert(&launch.kernel)) {
                // Named after the first workload that uses it, and numbered if that has several configs.
                let shape = pick.workload.to_string().replace(|it: char| !it.is_ascii_alphanumeric(), "-");
                let stem = format!("{}-{shape}", launch.kernel.name);
                let name = match *uses.entry(stem.clone()).and_modify(|count| *count += 1).or_insert(1) {
                    1 => format!("{stem}.cu"),
                    number => format!("{stem}.{number}.cu"),
                };
                files::write_atomically(&sources.join(name), render(launch)?.as_bytes())?;
            }
        }
        let bundle = self.write_bundle(&packed, target, reach)?;
        Ok(format!(
            "Wrote {} as source to {}/, and a bundle of {} to {}. {}",
            output::count(kernels.len(), "kernel"),
            sources.display(),
            contents(&bundle),
            packed.display(),
            coverage(&bundle, &packed)
        ))
    }

    fn write_bundle(&self, path: &Path, target: &Target, reach: Reach) -> Result<Bundle> {
        let records: Database = self.built.iter().filter_map(|(pick, _)| pick.record.clone()).collect();
        let mut packer = Packer::new(Bundle::default(), &records, reach)?;
        let destination = Destination { target: *target, gpu: None };
        for (Pick { workload, config, record, .. }, _) in &self.built {
            packer.add_config(
                &workload.to_string(),
                &workload.problem()?,
                config,
                record.as_ref(),
                &destination,
            )?;
        }
        packer.write(path, |_| Ok(self.toolchain))
    }
}

fn bundle_path(folder: &Path, target: &Target) -> PathBuf {
    folder.join(format!("{}.bundle", target.arch))
}
