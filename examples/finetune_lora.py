"""Fine-tune LoRA adapters and a head, until the validation loss stops falling.

python examples/finetune_lora.py PRETRAINED FOLDER
"""

import sys

import pytorch_lightning as pl
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint

import point2vec

if __name__ == "__main__":
    pretrained, folder = sys.argv[1:]  # the folder has a subfolder for each class
    pl.seed_everything(0)
    data = point2vec.DataModule(folder, batch_size=16, val_fraction=0.2)
    overrides = {"model.pretrained_ckpt_path": pretrained, "model.lora.rank": 8}
    task = point2vec.Classify.from_config("finetune", overrides=overrides, data=data)

    best = ModelCheckpoint(monitor="val_loss")
    trainer = pl.Trainer(
        max_epochs=30,
        callbacks=[EarlyStopping("val_loss", patience=4), best],
        log_every_n_steps=1,
        default_root_dir="runs",
    )
    trainer.fit(task, datamodule=data)
    trainer.test(task, datamodule=data, ckpt_path="best")

    # The adapters are added into the weights, so this is an ordinary model.
    point2vec.load(best.best_model_path).save("classifier.safetensors")
