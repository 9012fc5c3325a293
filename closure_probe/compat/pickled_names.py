"""The private functions and attributes that libraries write into their pickles.

`explain` runs nothing, so it knows an object only by these.
"""

NAMES = (
    "cloudpickle.cloudpickle:_make_function",
    "cloudpickle.cloudpickle:_make_skeleton_class",
    "numpy._core.multiarray|numpy.core.multiarray:_reconstruct",
    "numpy._core.numeric|numpy.core.numeric:_frombuffer",
    "torch._utils:_rebuild_parameter",
    "torch:nn.Module.__getattr__@_parameters",
    "torch:nn.Module.__getattr__@_buffers",
    "torch:nn.Module.__getattr__@_modules",
)

FUNCTION_MAKER = "_make_function"
CLASS_MAKER = "_make_skeleton_class"
ARRAY_FROM_BUFFER = "_frombuffer"
ARRAY_FROM_STATE = "_reconstruct"
TENSOR_MAKER_PREFIX = "_rebuild"
MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")

JOBLIB_ARRAY, JOBLIB_PADDING = "NumpyArrayWrapper", "numpy_array_alignment_bytes"
