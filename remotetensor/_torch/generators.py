"""Where a torch.Generator keeps its state, for csrc/bindings/generators.cpp."""

ADDRESS_ATTRIBUTE = "_cdata"
