"""The fault run of `make soak`: clients submit, faults strike, and a journal is judged.

Seven clients submit jobs, containers and leases, whole cards and shares, to a simulated host with a
state folder and a Docker of its own. An eighth submits preemptible arrays with retries, a hook and
a dependant, and the urgent jobs that preempt them. Meanwhile clients, keepers, supervisors,
parents, standbys and the engine get SIGKILL, cards fail or vanish and return, the disk fills, and
shutdowns end every process but the engine. The run fails if:

- A card's memory or compute is overbooked, or a job starts on a lost card or during a shutdown.
- An attempt runs twice, a hook does not run once, or a dependant starts early.
- An accepted job does not finish with its exit status on record. The exceptions are counted: a job
  that a shutdown cut short, and a container that a crash ended or that may have begun.
- A job that did not finish is `succeeded`, or a log lacks output for a reason other than the full
  disk or the engine's crash.
- A client prints a traceback or hangs, or a process, booking, share or container is left.
- A keeper, the supervisor or a program that uses the library grows by 2 MiB or 8 descriptors.
- `ps` or `run` takes 15% more processor time than with a tenth of the history.

A failed run keeps its journal. Its seed repeats the requests, but not the timing. The test suite
has a short run, without the engine and the full disk.
"""
