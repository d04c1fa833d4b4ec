"""Attach as an editor does, stop at FILE's LINE, and print EXPRESSION's value there.

Arguments: the entry of launch.json, FILE, LINE and EXPRESSION.
"""

import json
import os
import sys
import time
from itertools import count
from socket import create_connection

entry, path, line, expression = json.loads(sys.argv[1]), *sys.argv[2:]
numbers = count(1)


def connect():
    for _ in range(600):
        try:
            return create_connection((entry["connect"]["host"], entry["connect"]["port"]), 60)
        except ConnectionRefusedError:
            time.sleep(0.1)
    sys.exit("nothing listens")


def ask(command, awaited, **arguments):
    """Send a request, and return the body of the response or the event of that name."""
    request = {"seq": next(numbers), "type": "request", "command": command, "arguments": arguments}
    data = json.dumps(request).encode()
    stream.write(b"Content-Length: %d\r\n\r\n%b" % (len(data), data))
    stream.flush()
    while True:
        size = int(stream.readline().split()[1])
        message = json.loads(stream.read(size + 2))
        if awaited in (message.get("command"), message.get("event")):
            return message.get("body")


stream = connect().makefile("rwb")
ask("initialize", "initialize", adapterID=entry["type"], linesStartAt1=True, pathFormat="path")
ask(entry["request"], "initialized", **entry)
source = {"path": os.path.abspath(path)}
ask("setBreakpoints", "setBreakpoints", source=source, breakpoints=[{"line": int(line)}])
thread = ask("configurationDone", "stopped")["threadId"]
frame = ask("stackTrace", "stackTrace", threadId=thread)["stackFrames"][0]["id"]
print(ask("evaluate", "evaluate", expression=expression, frameId=frame)["result"])
ask("disconnect", "disconnect")
