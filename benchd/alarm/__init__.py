"""The latency regression alarm. It reads the record stream, does no I/O and has no clock.

From the bottom up:

- `blocks` groups requests into blocks of time, and summarises each block.
- `noise` learns how much those summaries vary on a healthy server.
- `baseline` holds a signal's healthy level, and derives the thresholds from the noise.
- `signal_detector` compares one signal's blocks with a baseline, and raises an `active_alarm`.
- `evidence` and `diagnosis` name the likely cause, `attribution` and `server_changes` name the
  change that the alarm followed, and `description` puts both in a sentence.
- `probe_detector`, `workload_baselines` and `target_context` hold the state of a probe, of the
  replicas that share a workload, and of a target.
- `detector` routes the record stream to them. `status` and `replay` read the results.
"""
