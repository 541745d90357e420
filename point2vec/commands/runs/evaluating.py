"""What `validate` and `test` do, each on its split."""

from typing import Literal

from point2vec.commands.arguments import write_json
from point2vec.commands.runs import assembly
from point2vec.commands.runs.lightning_cli import RunCLI
from point2vec.errors import UserError
from point2vec.tasks.task import describe


def evaluate(
    command: Literal["validate", "test"], description: str | None, arguments: list[str]
) -> None:
    cli = RunCLI(command, description, arguments)
    stored = cli.layers.checkpoint
    if stored is None:
        raise UserError(f"`point2vec {command}` needs --ckpt_path, the model to evaluate.")
    corpus = assembly.open_data(cli)
    task, data = assembly.build_task(cli, corpus, cli.config.seed_everything)
    for part, module in task.named_children():
        stored.load_into(module, part)
    assembly.add_probes(task, cli.data_config)
    stage = "val" if command == "validate" else "test"
    clouds = data.held_out(stage)
    with assembly.run_folder(cli, command) as folder:
        trainer = assembly.build_trainer(cli, folder, saves=False)
        assembly.require_enough_batches(trainer, data, stage, plan=None)
        assembly.save_config(cli, trainer, folder)
        getattr(trainer, command)(task, datamodule=data, verbose=False)
        if trainer.is_global_zero and task.latest:
            split = "val" if clouds is corpus.val else "test"
            write_json(folder / "results.json", {"split": split, **task.latest})
            task.write_details(folder)
            print(f"On {len(task.results):,} {split} clouds: {describe(task.latest)}")
            print(f"Results: {folder}")
