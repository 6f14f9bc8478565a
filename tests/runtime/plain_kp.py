"""Runs what `--spirv-dir FOLDER` wrote, without irflow: `python plain_kp.py FOLDER`.

It reads FOLDER/arguments.npz and writes FOLDER/results.npz.
"""

import json
import sys
from pathlib import Path

import kp
import numpy as np

folder = Path(sys.argv[1])
manifest = json.loads((folder / "manifest.json").read_text())
plan, manager = manifest["plan"], kp.Manager()
tensors = [manager.tensor_t(np.zeros(size // 4, np.uint32), kp.host) for size in plan["buffer_sizes"]]


def memory(place):
    return tensors[place["buffer"]].data().view(np.uint8)[place["offset"] :][: place["size"]]


def run(commands):
    """Each command is complete before the next begins, which stands in for the barriers."""
    for command in commands:
        if "source" in command:
            memory(command["destination"])[:] = memory(command["source"])
            continue
        spirv = (folder / manifest["kernels"][command["kernel"]]["file"]).read_bytes()
        bound, push = [tensors[number] for number in command["bindings"]], np.array(command["push"], np.uint32)
        algorithm = manager.algorithm(bound, spirv, command["grid"], np.zeros(0, np.uint32), push)
        manager.sequence().record(kp.OpAlgoDispatch(algorithm, push)).eval()


constants = np.fromfile(folder / manifest["constants_file"], np.uint8)
for place in plan["constants"]:
    memory(place)[:] = constants[place["file_offset"] :][: place["size"]]
run(plan["setup"])
for _ in range(2):  # A call must leave the constants and the setup's results for the next.
    for place, array in zip(plan["arguments"], np.load(folder / "arguments.npz").values(), strict=True):
        memory(place)[:] = array.reshape(-1).view(np.uint8)
    run(plan["commands"])
results = [memory(place).view(place["dtype"]).reshape(place["shape"]) for place in plan["results"]]
np.savez(folder / "results.npz", *results)
assert not any(name.startswith("irflow") for name in sys.modules)
