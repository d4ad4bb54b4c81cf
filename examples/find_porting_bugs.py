"""Two bugs that a CPU hides, found on simulated devices: an overflow and a misplaced tensor."""

import torch
from torch import nn

import remotetensor as rt


class PriceModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Linear(8, 64)
        self.mix = nn.Linear(64, 64)
        self.norm = nn.LayerNorm(64)
        self.head = nn.Linear(64, 1)
        with torch.no_grad():
            self.mix.weight *= 300  # Bug 1: harmless before a norm in float32, but not in float16.

    def forward(self, prices: torch.Tensor) -> torch.Tensor:
        hidden = self.norm(self.mix(self.encode(prices).relu()))
        decay = 0.9 ** torch.arange(len(prices))  # Bug 2: made on the host, wherever `prices` is.
        forecast: torch.Tensor = self.head(hidden).squeeze(-1) * decay
        return forecast


def main() -> None:
    torch.manual_seed(0)
    model, prices = PriceModel(), torch.rand(16, 8) * 1000
    print(f"On the CPU: {rt.testing.compare(model, prices, device='cpu')}")

    report = rt.testing.compare(model, prices, device="npu")
    print(f"On the NPU: {report}")

    with rt.testing.simulate_cuda():
        try:
            model.cuda()(prices.cuda())
        except RuntimeError as error:
            print(f"On a GPU: {error}")


if __name__ == "__main__":
    main()
