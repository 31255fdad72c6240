import atexit
import gc
import os

# In a test's child process, where collecting would walk all of torch many times and find nothing.
if "PYTEST_CURRENT_TEST" in os.environ:
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
