"""fewbits in JAX. The functional API takes JAX arrays by itself; this adds the optimizers.

Importing this module makes QuantizedTensor a pytree.
"""

from fewbits._arrays import jax_adapter
from fewbits.jax import _operations, _tree
from fewbits.jax._optax import OptimizerState, optimizer

__all__ = ["OptimizerState", "optimizer"]

_tree.register()
jax_adapter.ADAPTER.operations = _operations
