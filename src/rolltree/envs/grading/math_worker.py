"""Answers questions of mathematical equivalence, a JSON line each, as a process of its own.

math-verify times out by signal, which works only on the main thread, and cannot interrupt a power
such as 9^9^9^9 at all. A process can be ended whatever it is doing.
"""

import faulthandler
import json
import logging
import os
import signal
import sys


def serve(seconds: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    from math_verify import parse, verify

    # The first call builds the grammar, which should not count against a reply's time.
    parse("$x^2$", parsing_timeout=0)
    print(json.dumps("ready"), file=replies, flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            reply, answers = json.loads(line)
            # This watchdog is a C thread, so it fires even while a calculation holds the GIL.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            said = parse(reply, parsing_timeout=0)
            wanted = [parse(answer, parsing_timeout=0) for answer in answers]
            equal = any(verify(one, said, timeout_seconds=None) for one in wanted)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(equal if any(wanted) else None), file=replies, flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
