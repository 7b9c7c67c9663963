"""Imported once by the server that ranks are forked from, so that no rank pays for Dynamo's first start."""

import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Dynamo would start CUDA, which does not survive a fork

import torch

torch.set_num_threads(1)
torch.compile(lambda x: x + x, backend="eager", dynamic=True)(torch.ones(2))
torch.compiler.reset()
