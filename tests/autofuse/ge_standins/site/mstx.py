import sys

import standin_device

assert "acl" in sys.modules, "import acl first"


def range_start(message, stream):
    assert stream == "stream" and standin_device.state["context"] == "ours"
    return standin_device.start_range(message)


def range_end(number):
    assert standin_device.state["context"] == "ours", "the stream's context is not current"
    standin_device.end_range(number)
