"""What `specrelease evaluate --help` says after its flags."""

EPILOG = """\
**The verdict**

End-to-end speed is the tokens of completed requests over the seconds that all requests took,
waiting included. Its JSON key is `goodput`. A primary cell is one whose role is `gain` or
`no-harm`.

- Pass: in every primary cell, that speed is proven above its margin and the tail below its own. No
  reply broke the promise, and unfinished requests rose by no more than their margin.
- Fail: a reply broke the promise, in any cell. Or a primary cell proves a loss of speed, or a rise
  past its margin in the tail, the time to first token or unfinished requests.
- Unavailable: in a primary cell, over 1% of an open loop's requests left later than
  `maxLagSeconds`, the baseline lost over 10% of its requests, a `system_fingerprint` changed, or
  too little was timed. Or no reply could be checked.
- Insufficient: nothing is proven either way.

**The ranking**

It ends with the candidates from best to worst: by verdict, and then by the lower bound of the gain
in their worst `gain` cell. Each has its change in speed in every primary cell, with an uncorrected
interval, and `proven` where it clears its margin after correction. `-o json` prints the same.

If one passed, it prints its bundle, which `specrelease serve` gives at `/bundle`, or for any other
server its fingerprint. If one is Insufficient with every estimate on the right side of its margin,
it prints how many more blocks would prove it four times in five, were those estimates true, and the
`looks` to run it with.

**Workloads**

The built-in one is 48 short prompts in the segments `copy`, `code`, `chat`, `retrieval` and
`reasoning`, and says little about your traffic. A file is JSON Lines or a JSON array, in UTF-8 or
UTF-16, plain or in gzip, bzip2 or xz, of up to 1 GiB. A record is sent by what it has:

- `prompt`: as a completion. Token IDs are refused.
- `messages`, also inside a batch file's `body` or a log's `request`: as that chat request, with its
  sampling options, cap, seed, stops and tools, and one choice. If it ends in a reply, it is read
  like ShareGPT.
- `conversations` (ShareGPT): as one chat request for each user's turn, with the recorded history.
- `turns` (Spec-Bench, MT-Bench): as one for each turn, with the earlier turns in the same message.
- `question`, `instruction`, `query`, `input` or `text`, or a bare string: as one user's message,
  with the record's `context`.

`system`, `system_prompt` or `instructions` opens a chat that has no system message. The cap is
`max_completion_tokens`, `max_tokens`, `max_new_tokens` or `max_output_tokens`. Numbers may be in
quotes, and an empty field is an absent one. A warning names each field that is not used, and the
first record that is left out for an empty prompt. A pod reads the file of `canary.replay` in the
same way.

`segment` or `category` names a record's segment, and `conversation_id`, `session_id` or `thread_id`
its conversation. Without one, records with the same first user's message are one conversation. In a
batch file, or where every record opens alike, only records that continue each other are. A
conversation is never in both splits, nor in two of a cell's blocks until all have been used. The
report says when they were used again.

**Traces**

A trace is CSV with any common delimiter, or JSON Lines. Only its times are read, from a column with
a name such as `timestamp`, `time` or `arrival`, or from `--trace-column`. Each block takes a
separate run of consecutive arrivals, with silences cut to 60 seconds.

Times are dates with seconds, or numbers. Numbers are seconds, unless the column's name (`time_ms`),
a row of units, their size since 1970 or Mooncake's `hash_ids` says otherwise. Totals at the end are
left out with a warning, as are rows with no time: one, or up to 1%. `--dry-run` shows the length
and rate that were read. A time that can be read in two ways is refused with its line, until
`--trace-format` settles it:

- `s`, `ms`, `us`, `ns`, `minutes`, `hours` or `days`: for a number that may be a spreadsheet's date
  or a clock's digits, or whose size fits no unit. These also override a column's name.
- `decimal-point` or `decimal-comma`: for `1,250`, or `1.250` between semicolons.
- `day-first`, `month-first` or `year-first`: for `01/02/2024` or `24/01/02`, where the order
  changes the gaps.
- `past-midnight`: for times with no date, in order, that go back over 30 minutes or forward over 12
  hours.
- `utc`: for times with no zone that jump an hour early on a Sunday in spring or autumn, if the
  clock did not change.

Where a zone's name changes, as from EDT to EST, write offsets such as `-05:00` in the file.

**The folder**

- `manifest.json`: the design, each policy's model and fingerprint, the measured capacities, and
  digests of the split, the requests and the arrivals. It is written once, after calibration, and
  its digest is the experiment's ID.
- `bundles.json`: the bundle of each endpoint that gives one.
- `trials.jsonl`: every request's timings and outcome, appended after each block. Its format is
  private.
- `report.json`: `formatVersion` 1, with the `ranking`, `decisions` and their claims, `warnings`,
  `cells` with each policy's figures and each candidate's effects, and the `manifest`. Times are in
  seconds.
- `report.html`: the same as one page, with no script and nothing to fetch.

None holds a prompt, an output, an endpoint's URL or its key. Acceptance by depth, the choice of K,
prefix hits and preemptions come from the endpoint's `/metrics`, where it has the built-in engine's
or vLLM's. The latter are read by their names, and have not been tried against a running vLLM.

Ctrl-C or SIGTERM writes the report of what was measured, with open requests counted as cancelled.
An endpoint that cannot be reached for a whole block ends the run too, and those failures count. The
same command then goes on from the unfinished block. It refuses a folder whose design, workload,
trace or releases differ, so an experiment cannot be extended after its result is known.
"""
