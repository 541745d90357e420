"""Lightning's own command line, on one of our tasks.

python examples/own_cli.py fit --data.data_dir generated --trainer.max_steps 100
"""

from pytorch_lightning.cli import LightningCLI

import point2vec

LightningCLI(point2vec.Pretrain, point2vec.DataModule)
