"""Reading other threads' stacks must not hang or crash the process, as it can in CPython 3.11."""

import subprocess
import sys

LOOKING = """
import gc, threading
from pytest_llmfault._clock import top_frames as look

def fresh_frame():
    return look()

for threshold in range(1, 40):
    gc.collect()
    gc.disable()
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    gc.set_threshold(gc.get_count()[0] + threshold)
    gc.enable()
    kept = [fresh_frame() for _ in range(40)]
assert gc.isenabled()
"""
# A collection ends the thread, as a slow finalizer would let it end, and its frames are freed.
WALKING = """
import gc, threading
from pytest_llmfault._clock import inspection, top_frames

may_end, is_deep = threading.Event(), threading.Event()

def descend(levels):
    if levels:
        return descend(levels - 1)
    is_deep.set()
    may_end.wait()

def end_the_thread(*_):
    may_end.set()
    thread.join()

thread = threading.Thread(target=descend, args=(500,), daemon=True)
thread.start()
is_deep.wait()
top = top_frames()[thread.ident]
gc.collect()
gc.set_threshold(50)
gc.callbacks.append(end_the_thread)
stack = inspection.thread_stack(top)
gc.callbacks.clear()
assert sum(frame.name == "descend" for frame in stack) == 501
assert gc.isenabled()
"""


def test_a_collection_during_a_look_does_not_deadlock():
    subprocess.run([sys.executable, "-c", LOOKING], check=True, timeout=60)


def test_a_collection_during_a_walk_does_not_crash():
    subprocess.run([sys.executable, "-c", WALKING], check=True, timeout=60)
