"""One of two processes, each of which loads a block from a folder that has only its own experts."""

import pathlib
import sys

import jax

import jax_ep
from jax_ep import launch
from tests import checkpoints

launch.join()
jax_ep.initialize()
jax.set_mesh(jax.make_mesh((2,), ("ep",)))
folder = checkpoints.write(pathlib.Path(sys.argv[1]) / f"host{jax.process_index()}")
for expert in [[3, 4], [0, 1, 2]][jax.process_index()]:
    (folder / f"expert{expert}.safetensors").unlink()
checkpoints.check(jax_ep.nnx.MoE.from_pretrained(folder, 1, axis_name="ep"))
