//! `--shard`: one machine's part of a suite, from the flag or from the scheduler that started it.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use crate::{
    error::{Error, Result, ensure, error},
    files::text_variable,
};

/// Kubernetes tells a pod its index, but not how many there are.
const COUNT_VARIABLE: &str = "SDPA_TUNE_SHARDS";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shard {
    /// From 1 to `count`. They differ only for a task that cannot tell its place, and takes all that it may have.
    first: u32,
    last: u32,
    count: u32,
}

impl Shard {
    pub const WHOLE: Self = Self { first: 1, last: 1, count: 1 };

    fn new(number: u32, count: u32) -> Result<Self> {
        ensure!(
            (1..=count).contains(&number),
            Invalid,
            "there is no shard {number} of {count}; they count from 1"
        );
        Ok(Self { first: number, last: number, count })
    }

    /// This task's, in a Slurm array or an indexed Kubernetes job.
    pub fn of_scheduler() -> Result<Self> {
        Self::of_variables(text_variable)
            .map_err(|cause| error!(Invalid, "{cause}. Or give --shard, where 1/1 is everything"))
    }

    fn of_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let number = |name: &str| {
            let text = variable(name)
                .ok_or_else(|| error!(Invalid, "this is a task of an array, but {name} is not set"))?;
            text.parse::<u32>().map_err(|_| error!(Invalid, "{name} is `{text}`; give a whole number"))
        };
        if variable("SLURM_ARRAY_TASK_ID").is_some() {
            let slurm = |suffix| number(&format!("SLURM_ARRAY_TASK_{suffix}"));
            let (id, first, last, count) = (slurm("ID")?, slurm("MIN")?, slurm("MAX")?, slurm("COUNT")?);
            Self::of_slurm_task(id, first..=last, count, slurm("STEP").unwrap_or(1).max(1))
        } else if variable("JOB_COMPLETION_INDEX").is_some() {
            let (index, count) = (number("JOB_COMPLETION_INDEX")?, number(COUNT_VARIABLE));
            let count = count.ok().filter(|&count| index < count).ok_or_else(|| {
                error!(
                    Invalid,
                    "this is index {index} of a Kubernetes job; set {COUNT_VARIABLE} to its completions"
                )
            })?;
            Self::new(index + 1, count)
        } else {
            Ok(Self::WHOLE)
        }
    }

    /// Slurm tells only the ends of an array and its size, which bound a task's place in it.
    fn of_slurm_task(id: u32, ids: RangeInclusive<u32>, count: u32, step: u32) -> Result<Self> {
        let (&lowest, &highest) = (ids.start(), ids.end());
        let is_stepped =
            u64::from(highest.saturating_sub(lowest)) == u64::from(step) * u64::from(count.saturating_sub(1));
        let room = |ids: u32| if is_stepped { ids / step } else { ids };
        let [below, above] = [id.saturating_sub(lowest), highest.saturating_sub(id)].map(room);
        let first = count.saturating_sub(above).max(1 + below.min(1));
        let last = below.saturating_add(1).min(count.saturating_sub(above.min(1)));
        ensure!(
            ids.contains(&id) && first <= last,
            Invalid,
            "a Slurm array of {count} tasks from {lowest} to {highest} has no task {id}"
        );
        Ok(Self { first, last, count })
    }

    /// A stretch of the list, as neighbours in a suite share kernels and winners.
    pub fn select<T>(self, mut items: Vec<T>) -> Vec<T> {
        let length = items.len() as u64;
        let boundary = |number: u32| (length * u64::from(number)).div_ceil(self.count.into()) as usize;
        items.drain(boundary(self.first - 1)..boundary(self.last)).collect()
    }
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers =
            text.split_once('/').and_then(|(one, all)| one.trim().parse().ok().zip(all.trim().parse().ok()));
        let (number, count) =
            numbers.ok_or_else(|| error!(Invalid, "give a shard as in 3/8, the third of eight"))?;
        Self::new(number, count)
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self { first, last, count } if first == last => write!(formatter, "{first}/{count}"),
            Self { first, last, count } => write!(
                formatter,
                "{first} to {last} of {count}, as Slurm does not tell a task its place in a list; a range, or --shard, spares the overlap"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(variables: &str) -> String {
        let variables = variables.replace('$', "SLURM_ARRAY_TASK_");
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        let shard = Shard::of_variables(|name| pairs().find(|it| it.0 == name).map(|it| it.1.to_owned()));
        shard.map_or_else(|cause| cause.to_string(), |shard| shard.to_string())
    }

    #[test]
    fn the_shards_are_the_whole_list_in_even_parts() {
        for (length, count) in [(47, 8), (3, 8), (16, 4), (0, 2), (5, 1)] {
            let all: Vec<_> = (0..length).collect();
            let parts: Vec<_> =
                (1..=count).map(|it| Shard::new(it, count).unwrap().select(all.clone())).collect();
            assert_eq!(parts.concat(), all);
            assert!(parts.iter().all(|part| part.len() as u32 <= length / count + 1));
        }
    }

    #[test]
    fn schedulers_name_the_shard() {
        for (variables, words) in [
            ("", "1/1"),
            ("$ID=0 $MIN=0 $MAX=7 $COUNT=8 $STEP=1", "1/8"),
            ("$ID=8 $MIN=1 $MAX=8 $COUNT=8", "8/8"),
            ("$ID=14 $MIN=10 $MAX=18 $COUNT=3 $STEP=4", "2/3"),
            ("$ID=5 $MIN=1 $MAX=7 $COUNT=3 $STEP=1", "2/3"),
            ("$ID=5 $MIN=1 $MAX=9 $COUNT=4", "2 to 3 of 4"),
            ("$ID=0 $MIN=1 $MAX=3 $COUNT=3", "has no task 0"),
            ("$ID=5", "SLURM_ARRAY_TASK_MIN is not set"),
            ("JOB_COMPLETION_INDEX=2 SDPA_TUNE_SHARDS=8", "3/8"),
            ("JOB_COMPLETION_INDEX=8 SDPA_TUNE_SHARDS=8", "set SDPA_TUNE_SHARDS to its completions"),
            ("JOB_COMPLETION_INDEX=2", "set SDPA_TUNE_SHARDS"),
            ("JOB_COMPLETION_INDEX=two", "is `two`"),
        ] {
            assert!(found(variables).contains(words), "{variables}: {}", found(variables));
        }
    }

    #[test]
    fn the_tasks_of_any_slurm_list_leave_out_nothing() {
        for tasks in (1_u32..1 << 9).map(|bits| Vec::from_iter((0..9).filter(|id| bits >> id & 1 == 1))) {
            let (first, last, count) = (tasks[0], tasks[tasks.len() - 1], tasks.len() as u32);
            let shards = tasks.iter().map(|&id| Shard::of_slurm_task(id, first..=last, count, 1).unwrap());
            let mut done: Vec<_> = shards.flat_map(|shard| shard.select(Vec::from_iter(0..40))).collect();
            assert!(done.len() == 40 || count > 3 && last - first >= count, "{tasks:?}");
            done.sort_unstable();
            done.dedup();
            assert_eq!(done.len(), 40, "{tasks:?}");
        }
    }

    #[test]
    fn bad_shards_are_refused() {
        for text in ["0/8", "9/8", "1/0", "3", "3/8/2", "-1/8", ""] {
            assert!(text.parse::<Shard>().is_err(), "{text}");
        }
    }
}
