"""A Jupyter client. It starts the kernel that its argument names, and obeys the lines of stdin.

A line is `restart`, `restart now`, `shutdown`, `interrupt CODE` or a cell's code. Each is answered
with a line of JSON.
"""

import json
import subprocess
import sys

from jupyter_client.manager import start_new_kernel

manager, client = start_new_kernel(kernel_name=sys.argv[1], stdout=subprocess.DEVNULL)


def run_cell(code, *, interrupts):
    printed = []

    def on_output(message):
        if message["msg_type"] == "stream":
            printed.append(message["content"]["text"])
            if interrupts and len(printed) == 1:
                manager.interrupt_kernel()

    reply = client.execute_interactive(code, output_hook=on_output, timeout=60)["content"]
    error = f"{reply['ename']}: {reply['evalue']}" if reply["status"] == "error" else ""
    return error or "".join(printed).strip()


for line in sys.stdin:
    answer, line = None, line.strip()
    if line.startswith("restart"):
        manager.restart_kernel(now=line.endswith("now"))
        client.wait_for_ready(60)
    elif line == "shutdown":
        manager.shutdown_kernel()
    else:
        answer = run_cell(line.removeprefix("interrupt "), interrupts=line.startswith("interrupt"))
    print(json.dumps(answer), flush=True)
