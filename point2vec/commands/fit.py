"""Pretrain or fine-tune."""

from pathlib import Path

from point2vec.commands.arguments import write_json
from point2vec.commands.runs import assembly, resuming
from point2vec.commands.runs.lightning_cli import RunCLI
from point2vec.datasets.corpus import Corpus
from point2vec.errors import require, warn
from point2vec.tasks.task import Task, describe
from point2vec.training import ranks
from point2vec.training.run_folder import job_tag
from point2vec.training.trainer import Trainer


def run(arguments: list[str]) -> None:
    require(arguments, "Nothing to fit: give a config, as in `point2vec fit -c demo`.")
    cli = RunCLI("fit", __doc__, arguments)
    resumed, pretrained = cli.layers.checkpoint, cli.layers.pretrained
    corpus = assembly.open_data(cli)
    task, data = assembly.build_task(cli, corpus, cli.config.seed_everything)
    if pretrained is not None:
        task.start_from(pretrained)
    assembly.add_probes(task, cli.data_config)

    with assembly.run_folder(cli, task.name, job_tag(arguments)) as folder:
        limits = {"limit_val_batches": 0} if corpus.held_out("val") is None else {}
        trainer = assembly.build_trainer(cli, folder, saves=True, **limits)
        task.plan = task.make_plan(trainer, data)
        assembly.require_enough_batches(trainer, data, "val", task.plan)
        task.provenance = resuming.provenance(cli, task.plan, corpus)
        finished = False
        if resumed is not None:
            resuming.check(resumed, task)
            finished = (resumed.step or 0) >= task.plan.total_steps
            if finished and (resuming.was_reported(resumed) or not trainer.limit_val_batches):
                ranks.say("That run is finished. Raise --trainer.max_epochs or max_steps for more.")
                return
            resuming.carry_over(resumed, task, trainer, folder)
        assembly.save_config(cli, trainer, folder)

        if finished:
            ranks.say("That run has finished training; validating its final weights.")
            trainer.validate(task, datamodule=data, verbose=False)
        else:
            _announce(task, trainer, folder)
            for stored in filter(None, (resumed, pretrained)):
                stored.weights.clear()  # or they would stay in memory all run long
            trainer.fit(task, datamodule=data, ckpt_path=resumed.path if resumed else None)
        if trainer.is_global_zero:
            _report(task, corpus, folder)


def _announce(task: Task, trainer: Trainer, folder: Path) -> None:
    config, plan = task.config, task.plan
    if config.fix_estimated_stepping_batches is not None:
        ranks.say("model.fix_estimated_stepping_batches is not needed: the steps are computed.")
    frozen = getattr(config, "frozen_epochs", 0)
    if frozen and config.pretrained_ckpt_path is None:
        warn(
            "model.frozen_epochs freezes an untrained transformer. "
            "Give --model.pretrained_ckpt_path, or add -c from_scratch."
        )
    elif frozen != "all" and frozen * plan.steps_per_epoch >= plan.total_steps:
        ranks.say(f"The transformer stays frozen: the run ends within {frozen} epochs.")
    ranks.say(
        f"{plan.total_steps:,} steps ({plan.steps_per_epoch:,} an epoch) of "
        f"{plan.global_batch_size} clouds, on {trainer.world_size} x "
        f"{trainer.strategy.root_device.type} in {trainer.precision}. Writing to {folder}"
    )


def _report(task: Task, corpus: Corpus, folder: Path) -> None:
    if task.latest:
        split = "test" if corpus.val is None else "val"
        results = {"validated_on": split, "last": task.latest}
        print(f"Last epoch, on {split}: {describe(task.latest)}")
        if task.best:
            results[f"best_on_{split}"] = task.best
            print(f"Best on {split}: {describe(task.best)}")
        write_json(folder / "results.json", results)
        task.write_details(folder)
    if (last := folder / "checkpoints" / "last.ckpt").exists():
        print(f"Checkpoint: {last}")
