"""fewbits in JAX. The functional API takes JAX arrays by itself; this adds the optimizers.

Importing this module makes QuantizedTensor a pytree.
"""

from fewbits.jax import _tree
from fewbits.jax._optax import OptimizerState, optimizer

__all__ = ["OptimizerState", "optimizer"]

_tree.register()
