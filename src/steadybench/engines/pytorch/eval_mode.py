"""Dropout on or off."""

from typing import Any

from steadybench.engines.pytorch.step import Step


class EvalMode(Step):
    key = "backend.eval_mode"
    _is_fixed = False

    def apply(self, model: Any) -> Any:
        # Also when it is true: an adapter's layers are made in training mode.
        try:
            model.train(not self.config.eval_mode)
        except NotImplementedError:
            self._is_fixed = True
            if not self.config.eval_mode:
                self.session.note(self.key, "an exported module keeps the mode in which it was exported")
        return model

    def effective(self, model: Any) -> dict[str, Any]:
        if self._is_fixed:
            return {}
        evaluating = not self.engine.base.training
        if evaluating and not self.config.eval_mode:
            self.session.warn(
                "eval_mode_forced",
                "backend.eval_mode=false was asked for, but another option put the model in evaluation mode, so "
                "dropout was off. Remove the key.",
            )
        return {"eval_mode": evaluating}
