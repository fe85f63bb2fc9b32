"""The older library: each call runs GEInitialize and GEFinalize."""

import standin_device


def execute_graph(*arguments):
    assert not standin_device.state["ge"], "GE is already running"
    standin_device.state["ge"] = True
    try:
        standin_device.execute_graph(*arguments)
    finally:
        standin_device.state["ge"] = False
