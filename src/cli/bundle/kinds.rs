//! Decides which kinds a bundle covers, and with which kernels.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use super::{Destination, Reach};
use crate::{
    arch::{Arch, Target},
    bundle::Bundle,
    db::{Database, Dispatcher, PackedKind, Variants},
    error::Result,
    kind::Kind,
    plan::Program,
};

pub struct Kinds {
    /// Those that an earlier bundle covers.
    kept: BTreeSet<(Arch, Kind)>,
    /// Those of the new shapes.
    named: BTreeSet<(Arch, Kind)>,
    /// The sets of the bundle that is added to. They stay, as its earlier release has kernels for no others.
    earlier: Vec<PackedKind>,
    destinations: BTreeMap<Arch, Destination>,
}

pub struct Chosen {
    pub name: String,
    pub parts: Vec<PackedKind>,
    pub programs: Vec<Arc<Program>>,
    /// If it is left out unless it is compiled by then.
    pub deadline: Option<Instant>,
}

impl Kinds {
    pub fn starting_from(bundle: &Bundle) -> Self {
        let (named, destinations) = Default::default();
        Self { kept: bundle.covered_kinds(), named, earlier: bundle.kinds().to_vec(), destinations }
    }

    pub fn keep(&mut self, earlier: &Bundle) {
        self.kept.extend(earlier.covered_kinds());
    }

    pub fn name(&mut self, arch: Arch, kind: Kind) {
        self.named.insert((arch, kind));
    }

    pub fn is_named(&self, arch: Arch, kind: Kind) -> bool {
        self.named.contains(&(arch, kind))
    }

    /// The first GPU of an architecture stands for all.
    pub fn choose_for(&mut self, destination: &Destination) {
        self.destinations.entry(destination.target.arch).or_insert_with(|| destination.clone());
    }

    /// `bundle` has all its shapes and records.
    pub fn choose(&self, bundle: &Bundle, user: &Database, reach: Reach) -> Result<Vec<Chosen>> {
        let named = self.named.iter().filter(|_| reach != Reach::SizesOnly);
        let (mut dispatchers, mut chosen) = (BTreeMap::new(), Vec::new());
        let databases = bundle.databases(user)?;
        for key @ (arch, kind) in self.kept.iter().chain(named).collect::<BTreeSet<_>>() {
            let dispatcher = dispatchers.entry(*arch).or_insert_with(|| {
                let earlier = || self.earlier.iter().filter(|it| it.arch == *arch);
                let usual = earlier().next().map_or(Target::typical(*arch), PackedKind::target);
                let (target, gpu) =
                    self.destinations.get(arch).map_or((usual, None), |it| (it.target, it.gpu.as_deref()));

                Dispatcher::new(target, gpu, databases).with_packed(bundle.packed(*arch))
            });
            let (mut parts, mut programs) = (Vec::new(), Vec::new());
            for part in kind.parts() {
                let is_same =
                    |it: &&PackedKind| it.arch == *arch && it.part().is_ok_and(|theirs| theirs == part);
                let earlier = self.earlier.iter().find(is_same).into_iter().flat_map(PackedKind::variants);
                let mut variants = Variants::default();
                earlier.chain(dispatcher.variants_of_part(&part)).for_each(|it| variants.add(it));
                parts.push(PackedKind::new(dispatcher.target(), &part, variants.iter())?);
                programs.extend(parts.last().into_iter().flat_map(PackedKind::variants).map(|it| it.program));
            }
            let deadline = if let Reach::KindsBy(moment) = reach { Some(moment) } else { None };
            chosen.push(Chosen {
                name: kind.to_string(),
                parts,
                programs,
                deadline: deadline.filter(|_| !self.kept.contains(key)),
            });
        }
        Ok(chosen)
    }
}
