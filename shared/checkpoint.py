"""Find a checkpoint and read it strictly: what a handler of your own needs of `checkpoints/`."""

from shared.checkpoints.json_files import read_json
from shared.checkpoints.locating import locate
from shared.checkpoints.tensors import Tensors, guard_pickles, weight_files

__all__ = ["Tensors", "guard_pickles", "locate", "read_json", "weight_files"]
