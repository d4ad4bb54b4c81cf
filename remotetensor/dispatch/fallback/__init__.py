"""The calls that no kernel runs, and that cannot simply be handed to torch.

All other fallbacks are in csrc/bindings/dispatch.cpp, to which routes.py connects these.
"""
