"""What an NPU's compiler does to a model, as far as its time depends on it.

`recorder` notes a call's operations, with the work that `operators` finds in each. `fusion` groups
them into layers, and `schedule` places their data and times them by the clock's formulas.
"""
