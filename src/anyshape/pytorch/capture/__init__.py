"""Graph capture: turns torch's modules and FX graphs into a plain-data ATen program."""

import torch

from anyshape.pytorch.versions import check_version

# Here and not in the package above: the kit imports that whenever torch is there, for any torch.
check_version(torch.__version__)
