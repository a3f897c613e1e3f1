"""Summarizes `go test -json`: one line per package, the output of failed tests, and totals.

Exits with 1 if anything failed, if a test was skipped, or if no test ran.
"""

import json
import sys
from collections import Counter, defaultdict
from typing import TypedDict


class Event(TypedDict, total=False):
    """One line of the input; `go doc cmd/test2json` describes it."""

    Action: str
    Package: str
    Test: str
    Output: str


def main() -> int:
    output: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    counts: Counter[str] = Counter()
    for line in sys.stdin:
        event: Event = json.loads(line)
        action, package, test = event["Action"], event.get("Package", ""), event.get("Test", "")
        if action == "build-output":
            sys.stdout.write(event["Output"])
        elif action == "output":
            output[package, test].append(event["Output"])
        elif action in ("pass", "fail", "skip") and test:
            counts[action] += 1
            lines = output.pop((package, test), [])
            if action != "pass":
                sys.stdout.writelines(lines)
        elif action == "pass":
            sys.stdout.writelines(output.pop((package, ""), [])[-1:])
        elif action == "fail":
            # After a panic or timeout, the cause is in the output of tests that did not finish.
            counts["package_failure"] += 1
            for key in sorted((key for key in output if key[0] == package), reverse=True):
                sys.stdout.writelines(output.pop(key))
        sys.stdout.flush()

    if counts["skip"]:
        print("A skipped test fails CI: add its dependencies to .ci/install.")
    print(f"{counts['pass']} passed, {counts['fail'] or counts['package_failure']} failed, {counts['skip']} skipped")
    return int(bool(counts["fail"] or counts["package_failure"] or counts["skip"] or not counts["pass"]))


if __name__ == "__main__":
    sys.exit(main())
