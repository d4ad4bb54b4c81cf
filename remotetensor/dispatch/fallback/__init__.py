"""The calls that no kernel runs, and that cannot simply be handed to torch with dispatch off.

All other fallbacks are in csrc/bindings/dispatch.cpp. dispatch.py connects these to it.
"""
