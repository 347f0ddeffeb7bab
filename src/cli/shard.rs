//! `--shard`: one machine's part of a suite, from the flag or from the scheduler that started it.

use std::{env, fmt, str::FromStr};

use crate::error::{Error, Result, ensure, error};

/// Kubernetes tells a pod its index, but not how many there are.
const COUNT_VARIABLE: &str = "SDPA_TUNE_SHARDS";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shard {
    /// From 1 to `count`.
    number: u32,
    count: u32,
}

impl Shard {
    pub const WHOLE: Self = Self { number: 1, count: 1 };

    fn new(number: u32, count: u32) -> Result<Self> {
        ensure!(
            (1..=count).contains(&number),
            Invalid,
            "there is no shard {number} of {count}; they count from 1"
        );
        Ok(Self { number, count })
    }

    /// This task's, in a Slurm array or an indexed Kubernetes job.
    pub fn of_scheduler() -> Result<Self> {
        Self::of_variables(|name| env::var(name).ok().filter(|value| !value.trim().is_empty()))
            .map_err(|cause| error!(Invalid, "{cause}. Or give --shard, where 1/1 is everything"))
    }

    fn of_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let number = |name: &str| {
            let text = variable(name)
                .ok_or_else(|| error!(Invalid, "this is a task of an array, but {name} is not set"))?;
            text.trim().parse::<u32>().map_err(|_| error!(Invalid, "{name} is `{text}`; give a whole number"))
        };
        if variable("SLURM_ARRAY_TASK_ID").is_some() {
            let slurm = |suffix| number(&format!("SLURM_ARRAY_TASK_{suffix}"));
            let (id, first, last, count) = (slurm("ID")?, slurm("MIN")?, slurm("MAX")?, slurm("COUNT")?);
            let step = slurm("STEP").unwrap_or(1).max(1);
            let place = |id: u32| {
                id.checked_sub(first).filter(|it| it % step == 0).map(|it| (it / step).saturating_add(1))
            };
            let place = place(id).filter(|_| place(last) == Some(count)).ok_or_else(|| {
                error!(Invalid, "this Slurm array's {count} tasks from {first} to {last} are not evenly spaced; submit a range")
            })?;
            Self::new(place, count)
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

    /// A stretch of the list, as neighbours in a suite share kernels and winners.
    pub fn select<T>(self, mut items: Vec<T>) -> Vec<T> {
        let length = items.len() as u64;
        let boundary = |number: u32| (length * u64::from(number)).div_ceil(self.count.into()) as usize;
        items.drain(boundary(self.number - 1)..boundary(self.number)).collect()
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
        write!(formatter, "{}/{}", self.number, self.count)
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
            ("$ID=5 $MIN=1 $MAX=7 $COUNT=3 $STEP=1", "not evenly spaced"),
            ("$ID=0 $MIN=1 $MAX=3 $COUNT=3", "not evenly spaced"),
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
    fn bad_shards_are_refused() {
        for text in ["0/8", "9/8", "1/0", "3", "3/8/2", "-1/8", ""] {
            assert!(text.parse::<Shard>().is_err(), "{text}");
        }
    }
}
