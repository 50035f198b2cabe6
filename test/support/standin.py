"""An accelerator for machines without one: `pytest test/devices --device standin`.

Its numbers live in CPU memory, but it refuses what CUDA refuses: operands from two devices, a generator from
another device, and `.numpy()`. It has its own random state, and autograd runs its backward passes on a device thread.
A non-blocking copy to the CPU holds NaN until an event recorded after it has completed.
It says nothing about speed, memory or the kernels of real hardware.

Importing this changes torch for the whole process, so only the `device` fixture does, and only when asked.
"""

from contextlib import contextmanager
from functools import partial

import torch
from torch.utils import backend_registration

NAME = "standin"
aten = torch.ops.aten
CPU = torch.device("cpu")

TRANSFERS = {aten.copy_, aten._to_copy}
TAKE_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs their result, or its shape, before it can go on.
BLOCKING = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select, aten._unique2}


class Event:
    """It completes after `Backend.latency` further operations, or when the host waits for it."""

    def record(self):
        self.copies, backend.copies = backend.copies, []
        self.done_at = backend.operations + backend.latency

    def query(self):
        assert not backend.capturing, "an event was queried while a graph was captured"
        if backend.operations >= self.done_at:
            while self.copies:
                torch.Tensor.copy_(*self.copies.pop())
        return backend.operations >= self.done_at

    def synchronize(self):
        backend.waits += not self.query()
        self.done_at = 0
        self.query()


class Backend(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    def __init__(self):
        self.generator = torch.Generator()
        self.has_float64 = True
        self.waits = 0  # how often the host would have waited for the device
        self.operations, self.latency = 0, 0
        self.copies = []  # (destination, values) of those that no event follows yet
        self.capturing = False
        self.Event = Event

    def is_current_stream_capturing(self):
        return self.capturing

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device=None):
        self.waits += 1


backend = Backend()
backend_registration._setup_privateuseone_for_python_backend(NAME, backend)
DEVICE = torch.device(NAME, 0)


@contextmanager
def without_float64():
    """As on Apple's MPS."""
    backend.has_float64 = False
    try:
        yield
    finally:
        backend.has_float64 = True


class AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)


class Generator(torch._C.Generator, metaclass=AnyGenerator):
    """A backend written in Python cannot have generators, so these are the CPU's, marked with a device."""

    # By address, since an operation receives its generator as a new Python object.
    on_device = set()  # noqa: RUF012

    def __new__(cls, device=None):
        self = super().__new__(cls)
        (cls.on_device.add if torch.device(device or CPU).type == NAME else cls.on_device.discard)(self._cdata)
        return self

    def __init__(self, device=None):
        pass

    @property
    def device(self):
        return DEVICE if self._cdata in self.on_device else CPU


class DeviceTensor(torch.Tensor):
    """Reports the stand-in as its device, and keeps its numbers in the CPU tensor `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype == torch.float64 and not backend.has_float64:
            raise TypeError(f"Cannot make a float64 tensor, as the {NAME} device doesn't support float64.")
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        self = cls._make_wrapper_subclass(cls, host.shape, **layout, dtype=host.dtype, device=DEVICE)
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return compute(operation, *args, **kwargs or {})

    # torch does these without the dispatcher.

    def tolist(self):
        return self.detach().cpu().tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()

    def __repr__(self):
        return f"{self.host} on {NAME}"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __reduce_ex__(self, protocol):
        return DeviceTensor, (self.host,)

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin


def compute(operation, *args, **kwargs):
    """The result of one of torch's operations that reads from the device or writes to it."""
    family = operation.overloadpacket
    if family is aten._pack_padded_sequence:
        return packed(*args)
    to_cpu = kwargs.get("device") == CPU
    operands = []
    each_tensor(operands.append, (args, tuple(kwargs.values())))
    from_cpu = [tensor for tensor in operands if not isinstance(tensor, DeviceTensor)]
    backend.operations += 1
    is_late = family is aten._to_copy and to_cpu and kwargs.get("non_blocking", False)
    if family in TRANSFERS:
        backend.waits += (to_cpu or bool(from_cpu)) and not is_late
    elif not to_cpu:
        backend.waits += family in BLOCKING
        require_one_device(operation, args, kwargs, from_cpu)

    # An operation in place returns its operand, which must stay the same object.
    owners = {id(on_host(tensor)): tensor for tensor in operands} if operation._schema.is_mutable else {}
    args, kwargs = each_tensor(on_host, args), {key: each_tensor(on_host, value) for key, value in kwargs.items()}
    if kwargs.get("device"):
        kwargs["device"] = CPU
    with torch._C.DisableTorchFunction(), random_state_for(operation, kwargs, to_cpu):
        result = operation(*args, **kwargs)
    if is_late and result.is_floating_point():
        backend.copies.append((torch.full_like(result, torch.nan), result))
        return backend.copies[-1][0]
    if to_cpu:
        return result
    result = each_tensor(partial(on_device, owners), result)
    if operation.is_view:  # torch's own code asks whether a view shares its base's storage
        each_tensor(lambda view: torch._functionalize_unsafe_set(view, operands[0]), result)
    return result


def packed(sequences, lengths, batch_first):
    """Here it is the other way round: lengths and batch sizes must be on the CPU."""
    if isinstance(lengths, DeviceTensor):
        raise RuntimeError(f"'lengths' argument should be a 1D CPU int64 tensor, but got a {NAME} tensor")
    data, batch_sizes = aten._pack_padded_sequence(sequences.host, lengths, batch_first)
    return DeviceTensor(data), batch_sizes


def require_one_device(operation, args, kwargs, from_cpu):
    if operation.overloadpacket in TAKE_CPU_INDICES and isinstance(args[0], DeviceTensor):
        from_cpu = [tensor for tensor in from_cpu if not any(tensor is index for index in args[1])]
    is_factory = kwargs.get("device") is not None  # `zeros_like` and its kin read only the shape
    if not is_factory and any(tensor.ndim for tensor in from_cpu):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {NAME} and cpu.")
    generator = kwargs.get("generator")
    if generator is not None and generator._cdata not in Generator.on_device:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator, but {operation} got 'cpu'.")


@contextmanager
def random_state_for(operation, kwargs, to_cpu):
    """Lend the device's random state to the CPU's kernel, if that draws from the default generator."""
    if to_cpu or torch.Tag.nondeterministic_seeded not in operation.tags or kwargs.get("generator") is not None:
        yield
        return
    generator = torch.default_generator  # inside a kernel, draws are not redirected to a thread's private one
    found = generator.get_state()
    generator.set_state(backend.get_rng_state())
    try:
        yield
        backend.set_rng_state(generator.get_state())
    finally:
        generator.set_state(found)


def each_tensor(function, value):
    """`value` with `function` applied to its tensors. torch's pytree would take most of the tests' time."""
    if type(value) in (list, tuple):
        return type(value)([each_tensor(function, part) for part in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def on_host(value):
    return value.host if isinstance(value, DeviceTensor) else value


def on_device(owners, host):
    owner = owners.get(id(host))
    if owner is None:
        return DeviceTensor(host)
    if (owner.shape, owner.stride()) != (host.shape, host.stride()):  # as after `squeeze_`, or `out=`
        owner.data = DeviceTensor(host)
    return owner


def copy_from(source, destination, non_blocking=False):
    return compute(aten.copy_.default, destination, source)


# These run where no operand is a `DeviceTensor` yet, or where torch bypasses subclasses.
kernels = torch.library.Library("aten", "IMPL")
kernels.impl("empty.memory_format", partial(compute, aten.empty.memory_format), "PrivateUse1")
kernels.impl("empty_strided", partial(compute, aten.empty_strided.default), "PrivateUse1")
kernels.impl("_copy_from", copy_from, "PrivateUse1")
torch.Generator = Generator
# `model.to` cannot put a subclass into a parameter's `.data`; swapping keeps the parameter, and so its ties.
torch.__future__.set_swap_module_params_on_conversion(True)
