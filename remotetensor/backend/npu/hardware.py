"""The parameters of the NPU's timing model."""

import dataclasses
import types

# Wide enough for any chip, and narrow enough that the model's arithmetic cannot overflow.
_COUNTS = (1, 1 << 30)
_RATES = (1, 1e18)
_DELAYS = (0, 60)
_SHARES = (0.001, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hardware:
    """An NPU to simulate. docs/npu.md has the formulas that these go into.

    Both presets share the defaults. `array_efficiency`, `layer_seconds` and the three costs are
    fitted to published times, and the other defaults are assumed.
    """

    tiles: int
    clock_hz: float
    on_chip_bytes: int
    """In each tile."""
    dram_bytes_per_second: float
    dma_bytes_per_second: float
    """What all ports together achieve."""
    dram_latency_seconds: float
    macs_per_cycle: int
    """Half-precision multiply-adds in each tile."""
    int8_macs_per_cycle: int
    array_rows: int = 4
    array_columns: int = 16
    """With `array_rows`, the patch of a matmul's result that a tile works on at once."""
    array_efficiency: float = 0.75
    """The share of its cycles in which the array multiplies."""
    vector_lanes: int = 16
    """Elements that a tile's vector unit adds or multiplies in a cycle."""
    function_cost: int = 13
    norm_cost: int = 90
    softmax_cost: int = 36
    """How many times longer an element takes in an activation such as GELU, a norm or a softmax."""
    launch_seconds: float = 10e-6
    layer_seconds: float = 2e-6
    """Between the tasks of a compiled graph, for barriers and descriptors."""
    host_macs_per_second: float = 100e9
    """For the matmuls that fall back."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            whole = field.type is int
            kind = "a whole number" if whole else "a number"
            if isinstance(value, bool) or not isinstance(value, int if whole else int | float):
                raise TypeError(f"{field.name} must be {kind}, not {value!r}")
            rates = _SHARES if field.name == "array_efficiency" else _RATES
            low, high = _COUNTS if whole else _DELAYS if field.name.endswith("_seconds") else rates
            if not low <= value <= high:
                raise ValueError(f"{field.name} must be from {low} to {high:.3g}, not {value!r}")


# From Intel's public npu-nn-cost-model and npu_compiler repositories.
PRESETS = types.MappingProxyType(
    {
        "meteor-lake": Hardware(
            tiles=2,
            clock_hz=1.3e9,
            on_chip_bytes=1936 * 1024,
            dram_bytes_per_second=27e9,
            dma_bytes_per_second=2 * 31e9,
            dram_latency_seconds=956e-9,
            macs_per_cycle=1024,
            int8_macs_per_cycle=2048,
        ),
        "lunar-lake": Hardware(
            tiles=6,
            clock_hz=1.7e9,
            on_chip_bytes=1439 * 1024,
            dram_bytes_per_second=136e9,
            dma_bytes_per_second=70e9,  # Fitted: its two ports are rated at 124e9.
            dram_latency_seconds=300e-9,
            macs_per_cycle=1024,
            int8_macs_per_cycle=2048,
        ),
    }
)
