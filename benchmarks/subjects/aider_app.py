"""aider, scripted as its documentation shows, editing one file."""

from pathlib import Path

from aider.coders import Coder
from aider.io import InputOutput
from aider.models import Model


def make_app():
    Path("greeting.py").write_text('print("hello")\n')
    io = InputOutput(yes=True, pretty=False, fancy_input=False)
    coder = Coder.create(main_model=Model("gpt-4o"), io=io, fnames=["greeting.py"], use_git=False)
    return coder.run
