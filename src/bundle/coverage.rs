//! Which kinds a bundle covers, and why it lacks a call's kernel.

use std::collections::BTreeSet;

use super::{Bundle, PackedShape};
use crate::{
    arch::Arch,
    error::{Error, error},
    kind::Kind,
    plan::{Kernel, Launch},
    problem::Problem,
};

impl Bundle {
    /// Those that it was packed to serve at every batch and length.
    pub fn covered_kinds(&self) -> BTreeSet<(Arch, Kind)> {
        let parts = self.kinds.iter().filter_map(|it| Some((it.arch, it.part().ok()?)));
        // Kinds share their single steps, so the other part tells which they are.
        parts.filter(|(_, part)| !part.has_single_steps).map(|(arch, part)| (arch, part.kind)).collect()
    }

    /// Those that it has at their own sizes alone.
    pub fn uncovered_shapes(&self) -> Vec<&PackedShape> {
        let covered = self.covered_kinds();
        self.shapes.iter().filter(|shape| shape.kind().is_ok_and(|kind| !covered.contains(&kind))).collect()
    }

    /// Why it lacks a kernel of `problem`, as a clause about "the bundle".
    pub fn lack(&self, launch: &Launch, problem: &Problem) -> String {
        let (Kernel { arch, name, .. }, kind) = (&launch.kernel, Kind::of(problem));
        if self.has_outdated(launch) {
            return format!("has {name} only from another release");
        }
        if self.covered_kinds().contains(&(*arch, kind.clone())) {
            return format!(
                "covers that kind, but not with this call's {name}, as when a record is newer than it"
            );
        }
        let kinds: BTreeSet<_> =
            self.shapes.iter().filter(|it| it.arch == *arch).flat_map(PackedShape::kind).collect();
        match kinds
            .iter()
            .map(|(_, other)| (kind.differences(other), other))
            .min_by_key(|(words, _)| words.len())
        {
            None => format!("has nothing for {arch}"),
            Some((words, _)) if words.is_empty() => "has that kind only at other sizes".to_owned(),
            Some((words, other)) => {
                format!("has no such kind; the nearest, `{other}`, differs in {}", words.join(" and "))
            }
        }
    }

    /// The error for a kernel of `problem` that is not here, and cannot be compiled because of `cause`.
    pub fn miss(&self, launch: &Launch, problem: &Problem, cause: &Error) -> Error {
        let (Kernel { arch, name, .. }, kind) = (&launch.kernel, Kind::of(problem));
        let file = self.path.as_ref().map_or("FILE".to_owned(), |path| quoted(&path.to_string_lossy()));
        let (state, start) = match self.name.is_empty() {
            true => ("There is no bundle".to_owned(), String::new()),
            false => (format!("The bundle {}", self.lack(launch, problem)), format!("--upgrade {file} ")),
        };
        error!(
            Unavailable,
            "this call, of the kind `{kind}`, needs {name} for {arch}, and cannot compile it: {cause}. {state}. \
             This adds it, on any machine with NVRTC:\nsdpa-tune bundle {start}--gpu {arch} --call '{problem}'"
        )
    }
}

/// As one word of a shell.
fn quoted(word: &str) -> String {
    if word.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-./".contains(letter)) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
