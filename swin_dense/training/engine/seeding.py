"""Random draws follow from the seed and the place in the run, so there is no state to save."""

import random

import numpy as np
import torch

SAMPLE, STEP, VALIDATION = range(3)


def reseed(seed: int, purpose: int, *place: int) -> None:
    (derived,) = np.random.SeedSequence([seed, purpose, *place]).generate_state(1).tolist()
    random.seed(derived)
    np.random.seed(derived)
    # Loader workers must not touch CUDA.
    (torch.default_generator if purpose == SAMPLE else torch).manual_seed(derived)
