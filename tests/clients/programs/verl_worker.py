"""Make one of verl's workers, which rewrites the device variables, and report what is left."""

import os

from report import report
from verl.single_controller.base.worker import Worker

os.environ |= {"WORLD_SIZE": "1", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
Worker()
report()
