"""The random generator that needs no seed."""

import random

UNSEEDED = random.Random()  # for what need not be repeatable, such as jitter
