"""The Python half of the simulated devices: what `torch.cuda` would ask of the CUDA build."""

import ctypes
import functools
import importlib.machinery
import os
import sys
import types

CAPACITY = 8 * 2**30

_PROPERTIES = types.SimpleNamespace(total_memory=CAPACITY, multi_processor_count=1)


@functools.cache
def native():
    """The compiled half. Loading it registers the devices, which has to precede torch's import."""
    [torch] = importlib.machinery.PathFinder.find_spec("torch").submodule_search_locations
    ctypes.CDLL(os.path.join(torch, "lib", "libtorch_cpu.so"))  # what devices.so links to
    library = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "devices.so"), os.RTLD_GLOBAL)
    for counter in (library.allocated_bytes, library.reserved_bytes, library.peak_bytes):
        counter.restype = ctypes.c_size_t
    library.set_capacity.argtypes = [ctypes.c_size_t]
    library.set_fraction.argtypes = [ctypes.c_double]
    return library


def wait_for_torch():
    """Have the devices load with torch, so that a process which never imports it pays nothing."""

    def find_spec(name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        run_torch = spec.loader.exec_module

        def exec_module(torch):
            native()
            run_torch(torch)
            for complete in (_devices, _memory, _graphs, _storages, _recurrent_layers):
                complete(torch)

        spec.loader.exec_module = exec_module
        return spec

    if "torch" not in sys.modules:
        sys.meta_path.insert(0, types.SimpleNamespace(find_spec=find_spec))


def _devices(torch):
    def exchange(index):
        if index < 0:
            return -1
        previous = native().get_device()
        native().set_device(index)
        return previous

    vars(torch.cuda).update(  # the compiler hashes these, which it cannot a function from ctypes
        is_available=lambda: native().count_devices() > 0,
        device_count=lambda: native().count_devices(),
        current_device=lambda: native().get_device(),
        get_device_name=lambda device=None: "simulated",
        get_device_properties=lambda device=None: _PROPERTIES,
        is_bf16_supported=lambda including_emulation=True: True,
        synchronize=lambda device=None: None,
        is_current_stream_capturing=lambda: False,
        _lazy_init=lambda: None,
        _exchange_device=exchange,
        _maybe_exchange_device=exchange,
        # These hold a state to save and restore. No kernel draws from them.
        default_generators=(torch.Generator(), torch.Generator()),
    )


def _memory(torch):
    def for_device(function):
        def call(device=None):
            index = device if device is None or type(device) is int else torch.device(device).index
            return function(native().get_device() if index is None else index)

        return call

    vars(torch.cuda).update(
        memory_allocated=for_device(native().allocated_bytes),
        memory_reserved=for_device(native().reserved_bytes),
        max_memory_allocated=for_device(native().peak_bytes),
        reset_peak_memory_stats=for_device(native().reset_peak),
        empty_cache=lambda: native().empty_cache(),
        set_per_process_memory_fraction=lambda share, device=None: native().set_fraction(share),
    )


def _graphs(torch):
    """A graph replays the kernels that it captured, and takes nothing from the allocator."""
    base = torch._C._CUDAGraph
    base.__new__, base.__init__ = (lambda cls, *_, **__: object.__new__(cls)), lambda *_, **__: None
    base.replay = lambda graph: None


def _storages(torch):
    """The CPU build's constructor has no branch for CUDA, so a tensor supplies the storage."""
    construct = torch._C.StorageBase.__new__

    def new(cls, *args, **options):
        if torch.device(options.get("device") or "cpu").type != "cuda":
            return construct(cls, *args, **options)
        return torch.empty(args or 0, dtype=torch.uint8, **options).untyped_storage()

    torch.UntypedStorage.__new__ = new


def _recurrent_layers(torch):
    """On CUDA these use kernels that the CPU lacks, and keep their weights in one buffer."""

    def with_bias(gates, bias):
        return gates if bias is None else gates + bias

    def lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
        gates = with_bias(from_input, input_bias) + with_bias(from_hidden, hidden_bias)
        admit, keep, candidate, emit = gates.chunk(4, dim=1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        return emit.sigmoid() * cell.tanh(), cell, gates

    def gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
        inputs = with_bias(from_input, input_bias).chunk(3, dim=1)
        hiddens = with_bias(from_hidden, hidden_bias).chunk(3, dim=1)
        reset, update = ((inputs[gate] + hiddens[gate]).sigmoid() for gate in (0, 1))
        candidate = (inputs[2] + reset * hiddens[2]).tanh()
        return torch.lerp(candidate, hidden, update), reset

    @torch.no_grad()
    def flatten_parameters(layer):
        weights = layer._flat_weights
        if not all(weight is not None and weight.is_cuda for weight in weights):
            return
        ordered = sorted(weights, key=lambda weight: weight.dim() == 1)  # cuDNN puts biases last
        buffer, offset = torch.cat([weight.flatten() for weight in ordered]).untyped_storage(), 0
        for weight in ordered:
            weight.set_(buffer, offset, weight.shape)
            offset += weight.numel()

    # Above autograd, so that they need no backward kernels. Their last results go unused.
    kernels = torch.cuda.simulated_kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradCUDA")
    kernels.impl("_thnn_fused_gru_cell", gru_cell, "AutogradCUDA")
    torch.nn.RNNBase.flatten_parameters = flatten_parameters
