"""A module that notes the rows that it is given. Spawned ranks import it."""

import json
from pathlib import Path

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy

from support.data import ids


class Model(lightning.LightningModule):
    def __init__(self, *, estimates=True, fails_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.estimates, self.fails_at = estimates, fails_at
        self.trained, self.validated = [], []

    def training_step(self, batch, index):
        if self.global_step == self.fails_at:
            raise InterruptedError
        if isinstance(batch, dict):
            self.trained.append(ids([batch]))
        else:
            self.trained.append([part and ids([part]) for part in batch])
        return self.weight.square().sum()

    def validation_step(self, batch, index):
        if not self.trainer.sanity_checking:
            self.validated += ids([batch])

    def predict_step(self, batch, index):
        return ids([batch])

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_fit_end(self):
        seen = json.dumps([self.trained, self.validated])
        Path(f"seen-by-{self.global_rank}.json").write_text(seen)


class Spawned(DDPStrategy):
    """`ddp_spawn`, with ranks that meet through a file and not through a port."""

    def __init__(self):
        super().__init__(start_method="spawn")

    def setup_distributed(self):
        self.set_world_ranks()
        store = Path("store").absolute().as_uri()
        torch.distributed.init_process_group("gloo", store, rank=self.global_rank, world_size=2)
        super().setup_distributed()
