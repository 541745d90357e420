"""What a task with EMA teachers needs: they follow their students after each optimizer step."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from point2vec.model.loading import ModelFile
from point2vec.model.manifest import UPDATES_KEY
from point2vec.objectives.teacher import Teacher, TeacherConfig
from point2vec.train.optimizer import step_was_skipped
from point2vec.train.schedule import ramp
from point2vec.train.tasks.base import Config, Result, Task


class Teaching(Task[Config, Result]):
    teacher_group: str  # the group under `model` that has the setting `teacher`
    teacher_updates = 0

    def teachers(self) -> list[tuple[Teacher, nn.Module]]:
        """Each teacher, with its student."""
        raise NotImplementedError

    @property
    def _teacher_config(self) -> TeacherConfig:
        return getattr(self.config, self.teacher_group).teacher

    def copy_students(self) -> None:
        for teacher, student in self.teachers():
            teacher.average.load_state_dict(student.state_dict())

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.teachers():
            name = f"model.{self.teacher_group}.teacher.ramp_epochs"
            epochs = self._teacher_config.ramp_epochs
            self._ramp_steps = self.plan.span(name, epochs, at_most=1.0, otherwise=0.25)
            # Lightning's hooks also fire while gradients accumulate, and after an overflow. The
            # optimizer is the trainer's, so that this holds for any `configure_optimizers`.
            self.trainer.optimizers[0].register_step_post_hook(self._update_teachers)

    def _decay(self) -> float:
        """For the coming update. The first one copies the student."""
        settings, update = self._teacher_config, self.teacher_updates
        decay = ramp(update, self._ramp_steps, settings.decay_start, settings.decay_end)
        return decay if update else 0.0

    def _update_teachers(self, optimizer: Optimizer, *_: Any) -> None:
        if not step_was_skipped(optimizer):
            for teacher, student in self.teachers():
                teacher.follow(student, self._decay())
            self.teacher_updates += 1

    def schedule_metrics(self) -> dict[str, float]:
        decay = {"ema_decay": self._decay()} if self.teachers() else {}
        return super().schedule_metrics() | decay

    def _load_weights(self, checkpoint: ModelFile) -> None:
        super()._load_weights(checkpoint)
        self.teacher_updates = checkpoint.teacher_updates

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[UPDATES_KEY] = self.teacher_updates

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.teacher_updates = checkpoint.get(UPDATES_KEY, 0)
