#!/usr/bin/env bash
# Tunes a suite on several machines. Submit it twice, from a folder that they share: as an array,
# whose tasks each tune one shard, and then as a plain job, which merges and packs their results.
#
#     export GPU=H100 SUITE=shapes.toml
#     shards=$(sbatch --parsable --array=1-8 --gpus=1 --cpus-per-task=16 tune.sbatch)
#     sbatch --dependency="afterany:$shards" --cpus-per-task=16 tune.sbatch
#
# The tasks pass their arguments, such as --budget 10m, on to sdpa-tune. To go on after a failure,
# submit the whole array again: finished shapes are kept.

#SBATCH --job-name=sdpa-tune
#SBATCH --time=60

set -euo pipefail
problems=(--gpu "${GPU:-sm_90}" --suite "${SUITE:-default}")

if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
  shard=shards/$SLURM_ARRAY_TASK_ID
  # So that merging warns of a task that measured nothing.
  mkdir -p shards && touch "$shard.toml"
  sdpa-tune "${problems[@]}" --db "$shard.toml" --out "$shard" "$@"
else
  sdpa-tune merge shards/*.toml --db tuning.toml
  sdpa-tune bundle "${problems[@]}" --db tuning.toml --out kernels.bundle
fi
