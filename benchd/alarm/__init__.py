"""The latency regression alarm. It reads the record stream, does no I/O and has no clock.

From the bottom up:

- `blocks` groups requests into blocks of time, and `statistic` lists what is judged of each block.
  `sizes` makes the later turns of conversations comparable, and `uncached` measures the cache.
  `recent_blocks` and `floats` keep blocks and numbers in little memory.
- `baseline` holds what is healthy for each statistic: its level, its `noise`, the `thresholds` that
  follow from the noise, its daily `cycle` and its `pattern`. `learning` makes the first one.
- `shift` finds and ends a lasting move of one statistic, and `own_part` says whether the signal or
  its control made it. `statistic_detector` applies both to one replica's blocks.
- `signal_detector` has an `active_alarm` while any statistic has regressed, and `improvement` lets
  the baseline follow the other shifts.
- `evidence`, `comparison`, `cold_cache` and `diagnosis` name the likely cause, `attribution` and
  `server_changes` name the change that the alarm followed, and `description` words both.
- `probe_detector`, `workload_baselines` and `target_context` hold the state of a probe, of the
  replicas that share a workload, and of a target.
- `detector` routes the record stream to them, and `closed_blocks` acts on each block that closes.
  `alarm_events`, `status` and `replay` report results.
"""
