"""Scripts that run with the released packages, and none of the checkout's."""

import os

from scripts.released import variables
from tests.support.processes import run_python, start_python


def run_released(code, *args, **options):
    return run_python(code, *args, env=os.environ | variables(), **options)


def start_released(code, *args, **options):
    return start_python(code, *args, env=os.environ | variables(), **options)
