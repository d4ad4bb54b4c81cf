"""The hooks that version 0.1.0 named in a pickle of a whole quantized or offloaded model.

Such a pickle holds plain tensors, so they have nothing to do. Nothing else imports this module.
"""

import contextlib

_give_values = _thaw_assigned = contextlib.nullcontext.__exit__  # It takes any arguments.
