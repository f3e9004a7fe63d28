"""A pretend GPU: torch's PrivateUse1 device, computing on the CPU under the name cuda or mps.

Its tensors are ordinary ones, so autograd, `.data =` and threads work as on a GPU. It counts
launches, waits and memory. With `dry` it computes nothing, so any size of model runs.

It needs private functions of torch 2.13, and cannot be taken out of a process again. It knows only
the rules of CUDA that are written here: one device, no streams, no NCCL and no allocator.
"""

import re
import sys
import weakref
from collections import Counter
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

# Imported after the disguise, it would look for its CUDA library.
import bitsandbytes  # noqa: F401
import torch
import torch.fx.experimental._config
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import _device, backend_registration

aten = torch.ops.aten

_CPU_KEY = DispatchKeySet(DispatchKey.CPU)
_real_device = torch._C.TensorBase.device.__get__
_COPIES = {"copy_", "_to_copy", "_copy_from"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "equal", "_unique2"}
_NO_LAUNCH = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "resize_"}


class Gpu:
    def __init__(self, kind):
        self.shown, self.real = torch.device(kind, 0), torch.device("pretend", 0)
        self.used, self._shapes = 0, {}
        self.become()

    def become(self, *, gigabytes=80, major=9, dry=False):
        """Another card. `major` is CUDA's compute capability: 7 for a T4, 8 from Ampere on."""
        self.total, self.major, self.dry = self.used + int(gigabytes * 1e9), major, dry
        self.host = torch.device("meta" if dry else "cpu")
        torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = dry
        self.reset()

    def reset(self):
        """`launches` counts by operator, and `waits` by the line that waited."""
        self.launches, self.waits, self.peak = Counter(), Counter(), self.used

    def owns(self, x):
        return isinstance(x, Tensor) and _real_device(x) == self.real

    def take(self, size):
        if size > 0 and self.used + size > self.total:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size:,} bytes")
        self.used += size
        self.peak = max(self.peak, self.used)

    def run(self, op, compute, *args, **kwargs):
        """The kernel of every operator that touches data."""
        ours = []
        try:
            return self._run(op, compute, args, kwargs, ours)
        finally:
            ours.clear()  # The functions below call themselves, so only a collection frees them.

    def _run(self, op, compute, args, kwargs, ours):
        name, strangers = op._opname, []

        def down(x):
            if isinstance(x, list | tuple):
                return [down(each) for each in x]
            if self.owns(x):
                ours.append((x, alias := self._to_host(x), x.shape))
                return alias
            if isinstance(x, Tensor) and x.ndim:
                strangers.append(x)
                return x.to(self.host)
            return self.host if isinstance(x, torch.device) and x.type != "cpu" else x

        def up(x):
            if isinstance(x, list | tuple):
                return [*map(up, x)] if isinstance(x, list) else (*map(up, x),)
            if not isinstance(x, Tensor) or leaves:
                return x
            same = [own for own, alias, _ in ours if alias is x]
            return same[0] if same else self._from_host(x)

        given, named = down(args), {key: down(x) for key, x in kwargs.items()}
        target = kwargs.get("device") or (_real_device(args[0]) if name == "copy_" else self.real)
        leaves = target.type == "cpu"
        if self._waits(op, args, kwargs, strangers, leaves):
            self._count_wait()
        self.launches[name] += name not in _NO_LAUNCH
        if self.dry and name == "_local_scalar_dense":
            return 1
        if self.dry and name == "_to_copy" and leaves:
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if self.dry and name == "_to_copy" and strangers:
            given[0] = given[0].clone()
        is_shaped = self.dry and compute is op
        result = self._shaped(op, given, named) if is_shaped else compute(*given, **named)
        for own, alias, shape in ours:
            if alias.shape != shape:  # An `out` that was resized.
                self._from_host(alias, own)
        return up(result)

    def _waits(self, op, args, kwargs, strangers, leaves):
        """Whether CUDA would wait for the device here. Raises where it refuses a CPU's tensor."""
        name = op._opname
        if name in _COPIES:
            return leaves or (strangers and not (kwargs.get("non_blocking") or any(args[2:])))
        puts_stranger = any(values is stranger for values in args[2:3] for stranger in strangers)
        if name in _INDEXING and self.owns(args[0]) and not puts_stranger:
            return strangers or any(i is not None and i.dtype == torch.bool for i in args[1])
        writes = op._schema.is_mutable and isinstance(args[0], Tensor) and not kwargs
        if strangers or (writes and not self.owns(args[0])):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{self.shown} and cpu! (in {op})"
            )
        return name in _WAITS or (name == "repeat_interleave" and not kwargs.get("output_size"))

    def _count_wait(self):
        frame = sys._getframe()
        while frame.f_back and re.search(r"pretend_gpu\.py|/torch/", frame.f_code.co_filename):
            frame = frame.f_back
        self.waits[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1

    def _to_host(self, x):
        """The same memory, as a tensor of the host."""
        alias = torch.empty(0, dtype=x.dtype, device=self.host)
        return alias.set_(x.untyped_storage().host, x.storage_offset(), x.shape, x.stride())

    def _from_host(self, x, into=None):
        if x.dtype in (torch.float64, torch.complex128) and self.shown.type == "mps":
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        host = x.untyped_storage()
        self.take(size := host.nbytes())
        address = host.data_ptr() or id(host)
        storage = torch._C._construct_storage_from_data_pointer(address, self.real, size)
        storage.host = host
        weakref.finalize(storage, self.take, -size).atexit = False
        into = torch._C._acc.create_empty_tensor((0,), x.dtype) if into is None else into
        place = storage, x.storage_offset(), x.shape, x.stride()
        return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEY, into, *place)

    def _shaped(self, op, given, named):
        """torch's rules for shapes are slow, and every layer asks the same."""
        schema = op._schema
        has_out = named.keys() - {"alpha", "value", "beta"}
        if schema.is_mutable and schema.returns and not has_out and "resize" not in op._opname:
            return given[0]
        if (key := (op, _outline(given), _outline([*named.values()]), *named)) in self._shapes:
            shape, stride, dtype = self._shapes[key]
            return torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        if isinstance(result := op(*given, **named), Tensor) and not schema.is_mutable:
            self._shapes[key] = _outline(result)
        return result


def _outline(x):
    if isinstance(x, Tensor):
        return x.shape, x.stride(), x.dtype
    return tuple(map(_outline, x)) if isinstance(x, list) else x


def _flash(gpu, grad, q, k, v, cu_q, cu_k, max_q, max_k, causal, **options):
    """FlashAttention's checks and contract: a sequence's last query is at its last key."""
    if gpu.major < 8:
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    assert q.dtype == k.dtype == v.dtype in (torch.bfloat16, torch.float16)
    assert all(x.dtype == torch.int32 and x.is_contiguous() for x in (cu_q, cu_k))
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert (q.shape[2] == v.shape[2] <= 256, q.shape[2] % 8, q.shape[1] % k.shape[1]) == (1, 0, 0)
    out, dq, dk, dv = (torch.empty_like(x) for x in (q, q, k, v))
    group, scale = q.shape[1] // k.shape[1], options.get("scale") or q.shape[2] ** -0.5
    left = options.get("window_size_left", -1)
    right = 0 if causal else options.get("window_size_right", -1)
    if grad is not None:  # Its scratch: dq in float32, and dk and dv for every query head.
        gpu.take(scratch := 2 * q.nbytes + (2 * group * k.nbytes if group > 1 else 0))
        gpu.take(-scratch)
    spans = () if gpu.dry else zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True)
    for (a, b), (c, d) in spans:
        assert (b - a <= max_q, d - c <= max_k) == (True, True)
        own = q[a:b].float().transpose(0, 1)
        keys, values = (x[c:d].float().repeat_interleave(group, 1).transpose(0, 1) for x in (k, v))
        ages = torch.arange(d - c - b + a, d - c)[:, None] - torch.arange(d - c)
        masked = (ages > left) & (left >= 0) | (ages < -right) & (right >= 0)
        p = (own @ keys.mT * scale).masked_fill(masked, -torch.inf).softmax(-1)
        if grad is None:
            out[a:b] = (p.to(q.dtype).float() @ values).transpose(0, 1)
            continue
        dp = (g := grad[a:b].float().transpose(0, 1)) @ values.mT
        ds = p * (dp - (dp * p).sum(-1, keepdim=True)) * scale
        dq[a:b] = (ds @ keys).transpose(0, 1)
        for whole, by_head in ((dk, ds.mT @ own), (dv, p.mT @ g)):
            whole[c:d] = by_head.unflatten(0, (-1, group)).sum(1).transpose(0, 1)
    if grad is not None:
        return dq, dk, dv
    logsumexp = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    return out, logsumexp, *(q.new_empty(0) for _ in range(3))


def _sdpa(gpu, q, k, v, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
    """With a mask CUDA takes its memory-efficient kernel. torch copies a mask whose strides are no
    multiples of 8, but not one that only starts at an odd place. That one the kernel refuses.
    """
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -torch.inf)
    fused = gpu.shown.type == "cuda" and q.ndim == 4 and q.shape[-1] == v.shape[-1]
    if fused and mask is not None and gpu.major >= 8:
        is_copied = any(stride % 8 for stride in mask.stride()[:-1])
        if not is_copied and mask.storage_offset() * mask.element_size() % 16:
            raise RuntimeError("CUDA error: misaligned address")
    if fused and q.stride(-1) == 1 and not (mask is not None and mask.requires_grad):
        attend = aten._scaled_dot_product_flash_attention_for_cpu
        return attend(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)[0]
    attend = aten._scaled_dot_product_attention_math
    return attend(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=enable_gqa)[0]


def _autocast(gpu, op, rule, *args, **kwargs):
    def cast(x):
        if isinstance(x, list | tuple):
            return [cast(each) for each in x]
        is_float = gpu.owns(x) and x.is_floating_point() and x.dtype != torch.float64
        return x.to(dtype) if is_float else x

    dtype = torch.get_autocast_dtype(gpu.shown.type)
    has_float32 = any(getattr(x, "dtype", None) == torch.float32 for x in args)
    if rule.startswith("FP32") or (rule == "PROMOTE" and has_float32):
        dtype = torch.float32
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        return op(*cast(args), **{key: cast(x) for key, x in kwargs.items()})


def _operator(name, overload=""):
    return getattr(getattr(aten, name), overload or "default")


def install(kind):
    """Once a process, before any model is loaded."""
    module = backend_registration._DummyBackendModule()
    module.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    backend_registration._setup_privateuseone_for_python_backend("pretend", module)
    gpu = Gpu(kind)
    gpu.libraries = [torch.library.Library(x, "IMPL") for x in ("aten", "_", "bitsandbytes")]
    own, every, four_bits = gpu.libraries
    _register_kernels(gpu, own)
    _register_autocast(gpu, own, every)
    for name in ("quantize_4bit", "dequantize_4bit", "dequantize_blockwise", "gemm_4bit"):
        op = getattr(torch.ops.bitsandbytes, name).default
        four_bits.impl(op, partial(gpu.run, op, op), "PrivateUse1")
    _disguise(gpu, kind)
    return gpu


def _register_kernels(gpu, library):
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    special = {
        # Only CUDA's takes integers.
        "histc": lambda x, *rest: aten.histc(x.float(), *rest).to(x.dtype),
        "_flash_attention_forward": lambda *a, **k: _flash(gpu, None, *a[:7], a[8], **k),
        "_flash_attention_backward": lambda *a, **k: _flash(gpu, *a[:4], *a[6:10], a[11], **k),
    }
    for full in torch._C._dispatch_get_all_op_names():
        space, _, name = full.partition("::")
        own = has(full, "CPU")
        general = any(has(full, f"CompositeExplicitAutograd{x}") for x in ("", "NonFunctional"))
        if space != "aten" or not (own or general or name in special):
            continue
        op = _operator(*name.split("."))
        aliases = op.is_view or name in ("_unsafe_view", "is_set_to") or "unsafe_split" in name
        if aliases or (torch.Tag.inplace_view in op.tags and "resize" not in name):
            if own:  # These touch no data, so the CPU's kernel does for any device.
                library.impl(op, partial(op.redispatch, _CPU_KEY), "PrivateUse1")
            continue
        library.impl(op, kernel := partial(gpu.run, op, special.get(name, op)), "PrivateUse1")
        if any(argument.name == "device" for argument in op._schema.arguments):
            library.impl(op, kernel, gpu.shown.type.upper())
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("scaled_dot_product_attention", partial(_sdpa, gpu), key)
        library.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)


def _register_autocast(gpu, library, every):
    """By CUDA's own lists of what autocast lowers and raises, which differ from the CPU's."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for rule in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        body = re.search(rf"#define AT_FORALL_{rule}\(_\)(.*?)\n\n", header, re.S)[1]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", body):
            op = _operator(name, overload)
            library.impl(op, partial(_autocast, gpu, op, rule), "AutocastPrivateUse1")


def _disguise(gpu, kind):
    """Python sees cuda or mps, and C++ sees the pretend device."""

    def translated(x):
        return gpu.real if isinstance(x, str | torch.device) and str(x).startswith(kind) else x

    def translating(function):
        def call(*args, **kwargs):
            return function(*map(translated, args), **{k: translated(v) for k, v in kwargs.items()})

        return call

    def set_autocast(device, on, original=torch.set_autocast_enabled):
        original(device, on)
        if device == kind:
            original("pretend", on)

    _device._device_constructors()  # It caches the real functions for `with torch.device`.
    for owner, names in ((Tensor, ("to", "new_tensor")), (torch, ("tensor", "as_tensor"))):
        for name in names:
            setattr(owner, name, translating(getattr(owner, name)))
    Tensor.device = property(lambda x: gpu.shown if gpu.owns(x) else _real_device(x))
    setattr(Tensor, f"is_{kind}", property(gpu.owns))
    torch.set_autocast_enabled = set_autocast
    if kind == "mps":
        torch.backends.mps.is_available = lambda: True
        return
    speed = dict(memory_clock_rate=2.6e6, memory_bus_width=5120)
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        is_available=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        synchronize=lambda *_, **__: None,
        is_current_stream_capturing=lambda: False,
        get_device_name=lambda *_, **__: "pretend",
        get_device_properties=lambda *_, **__: SimpleNamespace(major=gpu.major, minor=0, **speed),
        get_device_capability=lambda *_, **__: (gpu.major, 0),
        is_bf16_supported=lambda including_emulation=True: gpu.major >= 8 or including_emulation,
        mem_get_info=lambda *_, **__: (gpu.total - gpu.used, gpu.total),
        memory_reserved=lambda *_, **__: gpu.used,
        memory_allocated=lambda *_, **__: gpu.used,
        max_memory_allocated=lambda *_, **__: gpu.peak,
        reset_peak_memory_stats=lambda *_, **__: gpu.reset(),
    )
