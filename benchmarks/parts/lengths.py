"""What `compile` costs a whole run whose shapes keep changing."""

from benchmarks.harness import Job, Options, median, number, ratio, table, take_turns

#: The number of calls of each case in `workers/lengths.py`.
CALLS = {"rnn": 1000, "pooled": 3000, "seq2seq": 100}
HEADER = ["Case", "Calls", "Eager (s)", "Compiled / eager", "Shapes compiled"]


def row(case: str, calls: int, rounds: int) -> list[str]:
    jobs = {
        x: Job("lengths.measure", (case, calls, x == "compiled"), 1) for x in ("compiled", "eager")
    }
    runs = take_turns(jobs, rounds)
    compiled, eager = (median(runs[x], "seconds") for x in jobs)
    shapes = median(runs["compiled"], "compiled")
    return [case, f"{calls:,}", number(eager), ratio(compiled, eager), f"{shapes:.0f}"]


def run(options: Options) -> dict[str, str]:
    rows = []
    for case, calls in CALLS.items():
        with options.going_on():
            rows.append(row(case, calls, options.rounds))
    return {"lengths": table(HEADER, rows)}
