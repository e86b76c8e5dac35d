#!/usr/bin/env python3
"""Runs the commands in docs/performance.md, and updates their output there: all.py [WORD...]

With arguments, it runs only the commands that contain one of them. It then redraws the chart.
"""

import re
import subprocess
import sys

import chart
import rig

PERFORMANCE_DOC = rig.ROOT / "docs/performance.md"


def main() -> None:
    for command in re.findall(r"^\$ (.*)$", PERFORMANCE_DOC.read_text(), re.MULTILINE):
        if any(pattern in command for pattern in sys.argv[1:] or [""]):
            print(f"$ {command}", flush=True)
            output = subprocess.check_output(command.split(), cwd=rig.ROOT, text=True)
            print(output, flush=True)
            before, line, after = PERFORMANCE_DOC.read_text().partition(f"$ {command}\n")
            PERFORMANCE_DOC.write_text(before + line + output + after[after.index("```") :])
    chart.main()


if __name__ == "__main__":
    main()
