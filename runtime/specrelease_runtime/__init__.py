"""The model server, whose speculation can be switched off between two rounds.

A pod has two processes. The front (`server`) speaks HTTP and the control protocol, and the engine
process (`worker`) holds the model and the governor. `link` has their messages. The engine process
repeats `Supervisor.turn`: follow the governor's goal, run one live round under a permit, and run
one round of a chore (certifying, profiling, an audit or a replay).

Each of these imports only those below it:

- `safety`: the supervisor, its chores and the faults of drills.
- `certify`: certification, profiles and replayed traffic.
- `remote`: the remote drafter and the link to it.
- `ladder`: what makes each rung true.
- `proposers`, `engine`, `model`, `kernels`: the round. They run without pydantic or llguidance,
  since a request carries its `grammar`.
"""
