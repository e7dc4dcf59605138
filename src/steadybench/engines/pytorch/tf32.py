"""TensorFloat-32 on CUDA."""

from typing import Any

import torch

from steadybench.engines.pytorch.step import Step

# The older flags. Once the newer precision API has been used, libraries that read these raise an error.
_FLAGS: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn)
_FIRST_CAPABILITY = (8, 0)


class Tf32(Step):
    key = "backend.allow_tf32"

    def prepare(self, loader: dict[str, Any]) -> None:
        if self.engine.device.type == "cuda":
            for flags in _FLAGS:
                self.session.cleanup.callback(setattr, flags, "allow_tf32", flags.allow_tf32)
                flags.allow_tf32 = self.config.allow_tf32
        elif self.config.allow_tf32:
            self.session.note(self.key, f"TF32 is for CUDA, and the device is {self.engine.device}")

    def effective(self, model: Any) -> dict[str, Any]:
        device = self.engine.device
        if device.type != "cuda":
            return {"tf32": False}
        capable = torch.cuda.get_device_capability(device) >= _FIRST_CAPABILITY
        used = capable and any(flags.allow_tf32 for flags in _FLAGS)
        if self.config.allow_tf32 and not capable:
            self.session.note(self.key, "this GPU is older than Ampere, and has no TF32")
        elif used != self.config.allow_tf32:
            self.session.warn(
                "tf32_differs",
                f"TF32 was {'on' if used else 'off'} against backend.allow_tf32. Check the model's own code, and the "
                "variable TORCH_ALLOW_TF32_CUBLAS_OVERRIDE.",
            )
        elif used and not any(weight.dtype == torch.float32 for weight in model.parameters()):
            self.session.note(self.key, "TF32 replaces float32 arithmetic, and the model has no float32 weight")
        return {"tf32": used}
