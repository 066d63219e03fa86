class BackendError(RuntimeError):
    """The kernels that were asked for cannot run here. The message gives the cause and the cure."""
