"""A method whose only state is that of its validation, if it has any."""

from workers.methods.sft_validation import Validator
from workers.stage.files import JsonObject
from workers.training.method import Method, Metrics, State


class ValidatedMethod(Method):
    _validator: Validator | None = None

    def go_on(self, done: int, total_steps: int) -> Metrics:
        return self._validator.go_on(done, total_steps) if self._validator else {}

    def stop_reason(self) -> str | None:
        return self._validator.stop_reason() if self._validator else None

    def evaluates_at(self, step: int) -> bool:
        return self._validator.is_due(step) if self._validator else False

    def after_step(self, step: int) -> Metrics:
        return self._validator.after_step(step) if self._validator else {}

    def state_dict(self) -> State:
        return self._validator.state_dict() if self._validator else {}

    def load_state_dict(self, state: State) -> None:
        if self._validator:
            self._validator.load_state_dict(state)

    def finish(self) -> JsonObject:
        result = self._validator.finish() if self._validator else {}
        if "highlights" in result:
            result["highlights"] += self.summary.get("highlights", [])
        return result
