"""Pretrain or fine-tune."""

from pathlib import Path

from point2vec.commands.arguments import write_json
from point2vec.commands.runs import assembly
from point2vec.commands.runs.layers import recipe
from point2vec.commands.runs.lightning_cli import RunCLI
from point2vec.commands.runs.resuming import check_resumption
from point2vec.datasets.corpus import Corpus
from point2vec.errors import require
from point2vec.tasks.task import Task, describe
from point2vec.training import ranks
from point2vec.training.csv_log import CsvLog
from point2vec.training.run_folder import job_tag


def run(arguments: list[str]) -> None:
    require(arguments, "Nothing to fit: give a config, as in `point2vec fit -c demo`.")
    cli = RunCLI("fit", __doc__, arguments)
    resumed, pretrained = cli.layers.checkpoint, cli.layers.pretrained
    if stored := resumed or pretrained:
        assembly.require_same_architecture(cli, stored)
    corpus = assembly.open_data(cli)
    task, data = assembly.build_task(cli, corpus, cli.config.seed_everything)
    if pretrained is not None:
        task.start_from(pretrained)
    assembly.add_probes(task, cli.data_config)

    with assembly.run_folder(cli, task.name, job_tag(arguments)) as folder:
        validates = corpus.held_out("val") is not None
        trainer = assembly.build_trainer(
            cli, folder, saves=True, **({} if validates else {"limit_val_batches": 0})
        )
        plan = task.plan = task.make_plan(trainer, data)
        task.provenance = {
            "settings": recipe(cli.settings()),
            "from_files": recipe(cli.layers.from_files),
            "training_clouds": len(corpus.train),
            "global_batch_size": plan.global_batch_size,
            "steps_per_epoch": plan.steps_per_epoch,
            "total_steps": plan.total_steps,
        }
        if resumed is not None:
            check_resumption(resumed, task)
            task.provenance["from_files"] = {
                **(resumed.run or {})["from_files"],
                **task.provenance["from_files"],
            }
            if (resumed.step or 0) >= plan.total_steps:
                ranks.say("That run is finished. Raise --trainer.max_epochs or max_steps for more.")
                return
            if trainer.is_global_zero and isinstance(trainer.logger, CsvLog):
                earlier = resumed.path.parent.parent / "metrics.csv"
                trainer.logger.continue_from(earlier, resumed.step or 0)
        if task.config.fix_estimated_stepping_batches is not None:
            ranks.say("model.fix_estimated_stepping_batches is not needed: the steps are computed.")
        ranks.say(
            f"{plan.total_steps:,} steps ({plan.steps_per_epoch:,} an epoch) of "
            f"{plan.global_batch_size} clouds, on {trainer.world_size} x "
            f"{trainer.strategy.root_device.type} in {trainer.precision}. Writing to {folder}"
        )
        assembly.save_config(cli, folder)
        path = resumed.path if resumed else None
        del cli, resumed, pretrained, stored  # their weights would stay in memory all run long
        trainer.fit(task, datamodule=data, ckpt_path=path)
        if trainer.is_global_zero:
            _report(task, corpus, folder)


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
