"""Exports one model, and stops inside the export of the next: by `raise`, or else by a signal."""

import os
import signal
import sys

import torch
from torch.export import export

INPUTS = (torch.ones(2),)


class Fine(torch.nn.Module):
    def forward(self, x):
        return x.relu()


class Stopping(torch.nn.Module):
    def forward(self, x):
        if sys.argv[1] == "raise":
            raise ValueError("no good")
        os.kill(os.getpid(), signal.SIGKILL)


export(Fine(), INPUTS)
export(Stopping(), INPUTS)
