"""Running an app's tasks under the real scheduler, with no worker process, on a clock that the test moves."""
